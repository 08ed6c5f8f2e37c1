"""A wrapped function under `torch.compile(fullgraph=True)`."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from libraries import close, run_python
from torch.fx.experimental.proxy_tensor import make_fx
from wrap_routes import SLOPE, TORCH_XP, X, check_gradient, smooth, wrapped

import gradbridge as gb
from gradbridge.adapters._calls import sizes as _sizes


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(fn, **options):
    """`fn` compiled, and a list that grows by one with each compilation."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(fn, fullgraph=True, backend=backend, **options), graphs


@pytest.mark.parametrize("guest", ["torch", "jax", "jax.jit", "numpy"])
def test_trees_keywords_and_unused_outputs(guest):
    def fn(xp, tree, nothing, *, mode, scale):
        assert mode == "fast" and nothing is None
        a, b = tree["a"], tree["b"]
        return {"y": a * b * scale, "root": xp.sqrt(a - 0.3), "mask": b > 0, "none": None}

    def loss(xp, f, tree):
        out = f(tree, None, mode="fast", scale=3)
        assert out["none"] is None
        return (out["y"] * out["mask"]).sum()

    tree = {"a": np.array([0.3, 1, 2]), "b": X}
    check_gradient("torch.compile", guest, fn, loss, tree, "float64", static_argnames="mode")


@pytest.mark.parametrize("guest", ["jax.jit", "numpy"])
def test_complex_values(guest):
    def loss(xp, f, z):
        return (f(z) * (2 - 3j)).real.sum()

    check_gradient("torch.compile", guest, lambda xp, z: z * z, loss, X + 1j, "complex64")


@pytest.mark.parametrize("guest", ["torch", "jax.jit", "numpy"])
def test_dtype(guest):
    f, _ = compiled(wrapped(guest, lambda xp, x: x + 1e-4, dtype="float16"))
    y = f(torch.ones(2))
    assert y.dtype == torch.float32 and y.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float64", "complex64"])
def test_a_compiled_call_has_the_dtypes_and_the_overflow_of_an_eager_one(dtype):
    f = gb.wrap(lambda *arguments: arguments, "torch", dtype=dtype)
    given = torch.tensor([1e3]), torch.ones(1).half(), torch.ones(1).bfloat16(), torch.arange(2)
    torch.testing.assert_close(compiled(f)[0](*given), f(*given), equal_nan=True)


def test_a_torch_guest_keeps_the_parameters_that_it_closes_over():
    layer = torch.nn.Linear(3, 1)
    compiled(gb.wrap(layer, "torch"))[0](torch.tensor(X).float()).sum().backward()
    close(layer.weight.grad[0], X)


SHAPES = {
    "kept": smooth,
    "flattened": lambda xp, x: xp.reshape(x, (-1,))[1:],
    "reduced": lambda xp, x: xp.sum(x * x, axis=0),
}


@pytest.mark.parametrize(("guest", "name"), [("jax", "flattened"), *(("numpy", x) for x in SHAPES)])
def test_many_sizes_share_one_graph(guest, name):
    f, graphs = compiled(wrapped(guest, SHAPES[name]))
    for rows in range(2, 13 if name == "kept" else 5):
        x = torch.randn(rows, rows + 1, requires_grad=True)
        found, expected = f(x), SHAPES[name](TORCH_XP, x)
        close(found, expected)
        close(*(torch.autograd.grad((y * y).sum(), x)[0] for y in (found, expected)))
    assert len(graphs) == 2


@pytest.mark.parametrize("fn", [lambda x: x[::2], lambda x: x[:50], lambda x: x * len(x)])
def test_sizes_without_a_simple_formula_are_still_right(fn):
    f, _ = compiled(gb.wrap(fn, "jax"), dynamic=True)
    for size in (4, 7, 80):
        close(f(torch.ones(size)), fn(torch.ones(size)))


def test_a_formula_that_stops_holding_raises_and_out_shapes_mends_it():
    f, _ = compiled(gb.wrap(lambda x: x[:50], "numpy"), dynamic=True)
    f(torch.ones(4))
    with pytest.raises(gb.BridgeError, match="out_shapes="):
        f(torch.ones(80))
    mended = gb.wrap(lambda x: x[:50], "numpy", out_shapes=lambda x: (min(x.shape[0], 50),))
    f, _ = compiled(mended, dynamic=True)
    assert [len(f(torch.ones(size))) for size in (4, 80)] == [4, 50]


@given(st.lists(st.integers(2, 9), min_size=2, max_size=2), st.integers(1, 4), st.integers(-2, 5))
def test_formulas_are_recovered(now, slope, offset):
    def sizes(values):
        return [slope * values[0] * values[1] + offset, values[1] + offset, 7]

    assert [each([31, 17]) for each in _sizes.fit(sizes, now, free=False)] == sizes([31, 17])


def test_many_functions_do_not_share_a_recompile_limit():
    for scale in range(3):
        f = gb.wrap(lambda x, scale=scale: x * scale, "numpy")
        with torch._dynamo.config.patch(recompile_limit=2):
            close(torch.compile(f, fullgraph=True, backend="eager")(torch.ones(2)), [scale] * 2)


def test_vmap_and_grad_inside():
    f = wrapped("jax.jit", smooth)
    g, _ = compiled(torch.vmap(torch.func.grad(f)))
    close(g(torch.tensor(X).float()), SLOPE)


def test_an_exception_keeps_its_message():
    def fn(x):
        raise ValueError("the mesh is inside out")

    with pytest.raises(Exception, match="the mesh is inside out"):
        compiled(gb.wrap(fn, "jax"))[0](torch.ones(2))
    with pytest.raises(ValueError, match="the mesh is inside out"):
        torch.compile(gb.wrap(fn, "jax"), backend="aot_eager")(torch.ones(2))


# After any graph break, torch itself looks at the .grad of results.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_without_fullgraph_what_cannot_be_traced_runs_eagerly():
    f, x = gb.wrap(jnp.multiply, "jax"), torch.ones(3, requires_grad=True)
    factor = jnp.asarray(X, "float32")
    torch.compile(lambda x: f(x, factor).sum(), backend="aot_eager")(x).backward()
    close(x.grad, X)
    weight = gb.tensor(np.ones(3, "float32"), requires_grad=True)
    g = gb.wrap(lambda x: (x * weight, None), "numpy")
    y, nothing = torch.compile(g, backend="aot_eager")(x)
    y.sum().backward()
    assert weight.grad.tolist() == [1, 1, 1] and nothing is None


@pytest.mark.parametrize("guest", ["jax", "jax.jit", "numpy"])
def test_other_tracers_record_the_call(guest):
    f, x = wrapped(guest, smooth), torch.tensor(X).float()
    close(make_fx(lambda x: torch.func.grad(lambda x: f(x).sum())(x))(torch.ones(3))(x), SLOPE)
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: f(x)})()
    close(torch.export.export(module, (torch.ones(3),)).module()(x), np.tanh(X) * X)


if hasattr(torch.jit, "trace"):  # the newest torch has none

    @pytest.mark.parametrize("guest", ["jax", "jax.jit", "numpy"])
    @pytest.mark.filterwarnings("ignore:`torch.jit.trace`")
    def test_jit_trace_raises(guest):
        f = wrapped(guest, smooth)
        with pytest.raises(gb.BridgeError, match=r"torch\.export"):
            torch.jit.trace(lambda x: f(x), torch.ones(3))


def test_inductor_where_the_first_call_of_all_is_compiled():
    run_python("""
        import jax, jax.numpy as jnp, torch, gradbridge as gb

        f = gb.wrap(jax.jit(lambda x: jnp.tanh(x).T), "jax")
        x = torch.randn(2, 3, requires_grad=True)
        torch.compile(f, fullgraph=True)(x).backward(torch.ones(3, 2))
        torch.testing.assert_close(x.grad, 1 - x.tanh() ** 2)
    """)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("on_tape", [False, True])
def test_the_compiler_stays_out_of_a_backward_that_compiled_code_starts(on_tape):
    compiling = []

    def rule(grad, out, x):
        compiling.append(torch.compiler.is_dynamo_compiling())
        return np.cos(x.data) * grad.data

    kernel = gb.primitive(np.sin, rule, reads="inputs")
    f = torch.compiler.disable(gb.wrap((lambda x: kernel(x)) if on_tape else kernel, "numpy"))
    x = torch.tensor(X, requires_grad=True)
    torch.compile(lambda x: f(x).sum().backward(), backend="aot_eager")(x)
    close(x.grad, np.cos(X))
    assert compiling == [False]
