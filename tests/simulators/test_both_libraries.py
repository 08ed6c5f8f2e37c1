"""Warp and Dr.Jit as guests of every host, against closed forms."""

import ast
import re
from pathlib import Path

import drjit as dr
import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
import warp as wp
import warp_kernels as kernels
from hypothesis import given
from hypothesis.extra import numpy as arrays
from libraries import numpy_memory
from warp_kernels import launched

import gradbridge as gb
from gradbridge.adapters._contract import registry
from gradbridge.testing import check_adapter

pytestmark = pytest.mark.simulators
ROOT = Path(__file__).parents[2]
X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], "float32")
WAVE, SLOPE = X * np.sin(X), np.sin(X) + X * np.cos(X)
WAVES = {
    "warp": lambda x: launched(kernels.product, x, launched(kernels.sine, x)),
    "drjit": lambda x: x * dr.sin(x),
}


@pytest.fixture(params=WAVES)
def library(request):
    return request.param


@pytest.fixture
def wave(library):
    return gb.wrap(WAVES[library], library)


def close(found, expected):
    found = found.detach() if isinstance(found, torch.Tensor) else found
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5, atol=1e-6, strict=False)
    assert np.shape(found) == np.shape(expected)


def leaf(values=X[0]):
    return torch.tensor(values, requires_grad=True)


def test_conformance(library):
    assert check_adapter(library) is None


def compiled_gradient(fn):
    loss = torch.compile(lambda x: fn(x).sum(), backend="aot_eager", fullgraph=True)
    return torch.autograd.grad(loss(x := leaf()), x)[0]


GRADIENTS = {
    "torch": lambda f: torch.autograd.grad(f(x := leaf()).sum(), x)[0],
    "torch.compile": compiled_gradient,
    "torch.func.jacrev": lambda f: torch.func.jacrev(f)(leaf()).sum(0),
    "jax": lambda f: jax.grad(lambda x: f(x).sum())(jnp.array(X[0])),
    "jax.jit": lambda f: jax.jit(jax.grad(lambda x: f(x).sum()))(X[0]),
    "jax.jacrev": lambda f: jax.jit(jax.jacrev(f))(X[0]).sum(0),
    "numpy": lambda f: gb.grad(lambda x: f(x).sum())(X[0]),
    "mlx": lambda f: mx.grad(lambda x: f(x).sum())(mx.array(X[0])),
}


@pytest.mark.parametrize("host", GRADIENTS)
def test_every_host(wave, host):
    close(GRADIENTS[host](wave), SLOPE[0])


def test_batches(wave):
    close(torch.vmap(wave)(torch.tensor(X)), WAVE)
    close(torch.vmap(torch.func.grad(lambda x: wave(x).sum()))(torch.tensor(X)), SLOPE)
    close(jax.jit(jax.grad(lambda x: jax.vmap(wave)(x).sum()))(X), SLOPE)
    close(jax.vmap(jax.vmap(wave))(X[None]), WAVE[None])
    close(jax.grad(lambda x: jax.vmap(jax.vmap(wave))(x).sum())(jnp.array(X)), SLOPE)  # scalars
    assert jax.vmap(wave)(jnp.zeros((0, 3))).shape == (0, 3)


def test_a_loop_in_a_program(wave):
    def loss(fn, x):
        return jax.lax.scan(lambda x, _: (fn(x), None), x, length=3)[0].sum()

    expected = jax.grad(loss, 1)(lambda x: x * jnp.sin(x), X[0])
    close(jax.jit(jax.grad(loss, 1), static_argnums=0)(wave, X[0]), expected)


def test_retain_graph(wave):
    out = wave(x := leaf())
    for scale in (1, 2, 3):
        (scale * out).sum().backward(retain_graph=True)
    close(x.grad, 6 * SLOPE[0])


def test_a_scalar_gets_a_scalar_gradient(wave):
    wave(x := leaf(X[0, 0])).sum().backward()
    close(x.grad, SLOPE[0, 0])


def test_edits_before_backward_change_nothing(wave):
    out = wave(copy := (x := leaf()) * 1)
    copy.zero_()
    out.mul_(2).sum().backward()
    close(x.grad, 2 * SLOPE[0])


def test_a_tied_argument_and_an_identity(library):
    pair = gb.wrap(lambda x, y: {"a": (x, WAVES[library](x)), "b": [y, y]}, library)
    out = pair(x := leaf(), x)
    loss = (sum(out["a"]) + 2 * out["b"][0] + 4 * out["b"][1]).sum()
    for _ in range(2):
        close(torch.autograd.grad(loss, x, retain_graph=True)[0], 7 + SLOPE[0])


def test_an_unused_output_sends_no_gradient(library):
    root = {"warp": lambda x: launched(kernels.root, x), "drjit": dr.sqrt}[library]
    both = gb.wrap(lambda x: (WAVES[library](x), root(x)), library)
    close(jax.jit(jax.grad(lambda x: both(x)[0].sum()))(jnp.zeros(2)), [0, 0])
    both(x := leaf([0.0, 0.0]))[0].sum().backward()
    close(x.grad, [0, 0])


def test_another_dtype(library):
    x = leaf(X[0].astype("float64"))
    (out := gb.wrap(WAVES[library], library, dtype="float32")(x)).sum().backward()
    assert out.dtype == x.grad.dtype == torch.float64
    close(x.grad, SLOPE[0])


def twice_backward(fn):
    (slope,) = torch.autograd.grad(fn(x := leaf()).sum(), x, create_graph=True)
    slope.sum().backward()


HIGHER = {
    "torch": twice_backward,
    "the double-backward trick": lambda f: torch.autograd.functional.jvp(f, leaf(), leaf()),
    "torch.func.jvp": lambda f: torch.func.jvp(f, (leaf(),), (leaf(),)),
    "jax": lambda f: jax.hessian(lambda x: f(x).sum())(jnp.array(X[0])),
    "numpy": lambda f: gb.hessian(lambda x: f(x).sum())(X[0]),
}


@pytest.mark.parametrize("way", HIGHER)
def test_higher_orders_and_forward_mode_raise(wave, way):
    with pytest.raises(Exception, match="first derivatives in reverse mode only"):
        HIGHER[way](wave)


def test_a_backward_frees_what_the_guest_held(wave):
    x, losses = leaf(np.ones(2**18, "float32")), []
    with numpy_memory() as held:  # the guest's copy of each argument is NumPy's
        for _ in range(10):
            losses.append(wave(x).sum())
            losses[-1].backward()
        assert held()[0] < 3 * x.nbytes


@given(
    arrays.arrays("float32", arrays.array_shapes(min_dims=0, max_dims=6, min_side=0, max_side=3))
)
def test_every_shape_crosses_and_gets_its_gradient(values):
    for library in WAVES:
        np.testing.assert_array_equal(
            gb.convert(gb.convert(values, library), "numpy"), values, strict=True
        )
        weights = torch.arange(float(values.size)).reshape(values.shape)
        gb.wrap(lambda x: x, library)(x := leaf(values)).backward(weights)
        assert torch.equal(x.grad, weights)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 2, 1, 3), (2, 1, 2, 1, 3, 2)])
def test_dlpack_which_a_gpu_uses_shares_every_shape(library, shape):
    adapter, source = registry.named(library), torch.randn(shape)
    array = adapter.from_dlpack(source)
    back = torch.from_dlpack(adapter.to_dlpack(array))
    assert adapter.shape_of(array) == shape
    assert torch.equal(back, source) and back.data_ptr() == source.data_ptr()


def test_each_inside_the_other():
    x = wp.array(X[0], requires_grad=True, device="cpu")
    with wp.Tape() as tape:
        out = gb.wrap(WAVES["drjit"], "drjit")(x)
    tape.backward(grads={out: wp.ones(3, device="cpu")})
    close(x.grad.numpy(), SLOPE[0])

    dr.enable_grad(y := dr.llvm.ad.Float(X[0]))
    dr.backward(gb.wrap(WAVES["warp"], "warp")(y))
    close(y.grad, SLOPE[0])


def test_they_use_only_the_public_interface():
    for path in [ROOT / "adapters/_drjit.py", *ROOT.glob("adapters/_warp/*.py")]:
        imports = (
            x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ImportFrom)
        )
        private = {x.module for x in imports if x.module.startswith("gradbridge.adapters._")}
        assert all(x.endswith((".errors", ".types")) or "._warp" in x for x in private), path


def test_the_page_of_the_manual(tmp_path):
    import runpy

    page = (ROOT / "docs/warp-and-drjit.md").read_text()
    blocks = re.findall(r"^```python simulators\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (script := tmp_path / "manual_page.py").write_text("\n".join(blocks))  # Warp reads the source
    assert "wp" in runpy.run_path(str(script), run_name="manual_page")
