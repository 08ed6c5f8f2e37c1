"""What `wrap` takes and returns: options, trees, hosts, and the tape as host."""

import collections
import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
import optree
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from libraries import close, dtype_of, leaf, library_of, make, numpy_memory, run_python
from wrap_routes import (
    SLOPE,
    X,
    array,
    check_gradient,
    each_guest,
    each_kind_of_route,
    evaluate,
    grad,
    library,
    smooth,
    total,
    values,
    wrapped,
)

import gradbridge as gb
from gradbridge.adapters._arrays import views
from gradbridge.adapters._contract import registry


def test_as_a_decorator_of_functions_and_methods():
    @gb.wrap("jax")
    def double(x, *, by=2):
        """Twice x."""
        return jnp.multiply(x, by)

    class Scaler:
        factor = 3

        @gb.wrap(written_in="torch", dtype="float64")
        def scale(self, x):
            assert x.dtype == torch.float64
            return x * self.factor

    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert list(inspect.signature(double).parameters) == ["x", "by"]
    close(double(torch.ones(1)), [2])
    close(jax.jit(Scaler().scale)(jnp.ones(1)), [3])


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("which library", lambda: gb.wrap(np.sin)),
        ("takes a function", lambda: gb.wrap(np.ones(1), "numpy")),
        ("no library named", lambda: gb.wrap(np.sin, "theano")),
        ("floating dtype", lambda: gb.wrap(np.sin, "numpy", dtype="int32")),
        ("no device", lambda: gb.wrap(np.sin, "numpy", device="cuda")),
        ("both jax and torch", lambda: gb.wrap(np.add, "numpy")(jnp.ones(1), torch.ones(1))),
        ("describes no array", lambda: jax.jit(gb.wrap(np.sin, "numpy", out_shapes=3))(X)),
        ("to_sparse", lambda: gb.wrap(jax.jit(jnp.sin), "jax")(torch.ones(1, 1).to_mkldnn())),
        ("do not fit", lambda: gb.wrap(jax.jit(jnp.abs), "jax")(torch.tensor([2**40]))),
    ],
)
def test_misuse(message, call):
    with pytest.raises(gb.BridgeError, match=message):
        call()


@each_kind_of_route
def test_changing_shapes(host, guest):
    f = wrapped(guest, smooth)
    for x in np.float32(0.5), np.ones((0, 2)), np.stack([X, X]):
        found = grad(host, lambda x: f(x).sum())(array(host, x))
        np.testing.assert_allclose(values(found), np.tanh(x) + x / np.cosh(x) ** 2, rtol=1e-5)
        assert found.shape == x.shape


@each_kind_of_route
def test_dtype_is_for_floats_and_outputs_return_to_the_promoted_dtype(host, guest):
    def fn(xp, x, half, index):
        assert (dtype_of(x), dtype_of(half)) == ("bfloat16",) * 2 and "int" in dtype_of(index)
        return x * half, index

    f = wrapped(guest, fn, dtype="bfloat16")
    x, half, index = array(host, X), array(host, [2], "float16"), array(host, [1], "int32")
    assert [*map(dtype_of, evaluate(host, f, x, half, index))] == ["float32", "int32"]
    grads = grad(host, lambda both: f(*both, index)[0].sum())((x, half))
    assert [*map(dtype_of, grads)] == ["float32", "float16"]
    np.testing.assert_allclose([*values(grads[0]), *values(grads[1])], [2, 2, 2, -0.1], atol=1e-2)


@each_kind_of_route
def test_a_complex_dtype(host, guest):
    f = wrapped(guest, lambda xp, x: xp.real(xp.sqrt(x) * -1j), dtype="complex64")
    close(values(grad(host, lambda x: f(x).sum())(array(host, [-4.0]))), [-0.25])


@pytest.mark.parametrize("host", ["torch", "torch.func", "jax", "numpy"])
@pytest.mark.parametrize("guest", ["torch", "numpy"])
def test_a_librarys_own_autocast_reaches_only_a_guest_of_the_hosts_library(host, guest):
    seen = set()
    f = wrapped(guest, lambda xp, x: seen.add(dtype_of(x @ x)) or x)
    with torch.autocast("cpu", torch.bfloat16):
        grad(host, lambda x: f(x).sum())(array(host, np.eye(2)))
    assert seen == {"bfloat16" if library(host) == guest == "torch" else "float32"}


def test_float64_for_jax_under_jax_with_x64_off():
    f = gb.wrap(lambda x: ((x + 1e-10) - x) * 1e10 * x, "jax", dtype="float64")
    x = array("jax", X)
    assert f(x).dtype == jnp.float32
    close(jax.jit(jax.grad(lambda x: f(x).sum()))(x), [1, 1, 1], 1e-4)


@pytest.mark.parametrize("host", ["torch", "numpy", "jax"])
def test_device(host):
    def fn(x):
        assert x.devices() == {jax.devices("cpu")[1]}
        return x * 2

    y = gb.wrap(fn, gb.Backend("jax", device="cpu:1"))(array(host, X))
    assert library_of(y) == host and y.device == array(host, X).device
    check_gradient(host, "jax.jit", smooth, total, X, device="cpu:1")


@pytest.mark.parametrize("guest", ["torch", "numpy"])
def test_outputs_return_to_the_hosts_device(guest):
    x, f = jax.device_put(array("jax", X), jax.devices("cpu")[1]), wrapped(guest, smooth)
    for each in f, jax.jit(f), jax.grad(lambda x: f(x).sum()):
        assert each(x).devices() == x.devices()


@each_kind_of_route
def test_numpy_arrays_and_the_guests_own_may_come_beside_the_hosts(host, guest):
    f = wrapped(guest, lambda xp, x, a, b, c: x * a * b * c)
    own = array(guest, [2, 2, 2])
    found = grad(host, lambda x: f(x, np.float32([1, 2, 3]), own, np.float32(5)).sum())(
        array(host, X)
    )
    assert values(found).tolist() == [10, 20, 30]


@pytest.mark.parametrize("guest", ["jax", "jax.jit"])
def test_a_jax_key_passes_through(guest):
    f = wrapped(guest, lambda xp, key, x: x * jax.random.normal(key, x.shape))
    for seed in (0, 1):
        f(key := jax.random.key(seed), x := leaf("torch", X)).sum().backward()
        close(x.grad, jax.random.normal(key, (3,)))
        close(jax.jit(f)(key, jnp.ones(3)), x.grad)


@pytest.mark.parametrize(("host", "guest"), [("torch", "jax"), ("jax.jit", "torch")])
def test_arrays_inside_another_kind_of_object_raise(host, guest):
    f = wrapped(guest, lambda xp, x: types.SimpleNamespace(y=x * 2))
    with pytest.raises(gb.BridgeError, match="dict, list or tuple"):
        grad(host, lambda x: f(x).y.sum())(array(host, X))


def test_static_arguments_of_a_jitted_function():
    f = gb.wrap(jax.jit(lambda x, shape, n: x.reshape(shape) * n, static_argnums=(1, 2)), "jax")
    x = torch.arange(4, dtype=torch.int32)
    assert f(x, (2, 2), 1).shape == (2, 2) and f(x, shape=(4, 1), n=1).shape == (4, 1)
    assert [f(x, (4,), n).dtype for n in (1, 1.0)] == [torch.int32, torch.float32]


def test_a_jitted_function_with_an_effect_or_a_donation():
    calls = []

    def fn(x):
        jax.experimental.io_callback(lambda: calls.append(1), None)
        return smooth(jnp, x)

    x = leaf("torch", X)
    gb.wrap(jax.jit(fn, donate_argnums=0), "jax")(x).sum().backward()
    jax.effects_barrier()
    close(x.grad, SLOPE)
    close(x, X)
    assert calls == [1]


@each_kind_of_route
def test_constants_and_no_arrays_at_all(host, guest):
    f = wrapped(guest, lambda xp, x: (np.float32([7]), x))
    constant, same = evaluate(host, f, array(host, X))
    assert library_of(constant) == library_of(same) and values(constant) == [7]
    assert values(grad(host, lambda x: sum(f(x)).sum())(array(host, X))).tolist() == [1, 1, 1]
    assert evaluate(host, wrapped(guest, lambda xp, x: None), array(host, X)) is None
    assert wrapped(guest, lambda xp, n: n + 1)(1) == 2


Pair = collections.namedtuple("Pair", "first second")
TREES = st.recursive(
    st.sampled_from([1.0, 2.0, None, "text"]),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.sampled_from("zyx"), inner),
    ),
    max_leaves=5,
)


@settings(max_examples=40)
@given(
    TREES, st.sampled_from(["torch", "jax", "numpy"]), st.sampled_from(["torch", "jax", "numpy"])
)
def test_any_tree_comes_back_with_its_gradients(tree, host, guest):
    def each_array(function, tree):
        return optree.tree_map(lambda x: x if isinstance(x, str) else function(x), tree)

    f = gb.wrap(lambda scale, *, tree: each_array(lambda x: x * x * scale, tree), guest)

    def loss(scale):
        out = f(scale, tree=each_array(lambda x: array(host, x), tree))
        assert repr(each_array(lambda _: 0, out)) == repr(each_array(lambda _: 0, tree))
        return sum((x for x in optree.tree_leaves(out) if not isinstance(x, str)), scale)

    expected = 1 + sum(x * x for x in optree.tree_leaves(tree) if not isinstance(x, str))
    assert values(grad(host, loss)(array(host, 3.0))) == expected


# The tape as host


@pytest.mark.parametrize("guest", ["torch", "jax", "jax.jit"])
def test_scipy_minimises_a_wrapped_objective_in_float64(guest):
    rosenbrock = wrapped(
        guest, lambda xp, x: xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    )
    start = np.array([-1.2, 1.0, 0.5])
    value, slope = gb.value_and_grad(rosenbrock)(start)
    assert value.dtype == slope.dtype == np.float64
    np.testing.assert_allclose(slope, scipy.optimize.rosen_der(start), rtol=1e-14)
    curvature = gb.grad(lambda x: gb.grad(rosenbrock)(x) @ start)(start)
    np.testing.assert_allclose(curvature, scipy.optimize.rosen_hess_prod(start, start), rtol=1e-13)
    result = scipy.optimize.minimize(gb.value_and_grad(rosenbrock), start, jac=True, tol=1e-12)
    np.testing.assert_allclose(result.x, 1, atol=1e-9)


@each_guest
@pytest.mark.parametrize("data", ["numpy", "torch", "jax"])
def test_tensors_of_any_library_give_tensors(guest, data):
    x = gb.tensor(make(data, X), requires_grad=True)
    y = wrapped(guest, smooth)(x)
    assert isinstance(y, gb.Tensor) and library_of(y) == data
    y.sum().backward()
    close(x.grad, SLOPE)
    with gb.no_grad():
        assert not wrapped(guest, smooth)(x).requires_grad


@each_guest
def test_plain_numpy_gives_plain_numpy_of_its_own(guest):
    x = array("numpy", X)
    y = wrapped(guest, lambda xp, x: x)(x)
    y += 1
    assert type(y) is np.ndarray and x.tolist() == array("numpy", X).tolist()


@pytest.mark.parametrize("guest", ["torch", "jax", "jax.jit"])
def test_check_grads_on_the_tape(guest):
    f = wrapped(guest, lambda xp, a, b: xp.sin(a) * xp.conj(b))
    gb.check_grads(f, (X + 0.5j, X), order=2)


@pytest.mark.parametrize("guest", ["jax", "jax.jit"])
def test_the_tapes_backward_frees_what_was_saved(guest):
    f = wrapped(guest, lambda xp, x: xp.sum(xp.tanh(x @ x)))
    x = leaf("numpy", np.full((200, 200), 0.001))
    f(x).backward()
    with numpy_memory() as memory:
        before, losses = len(jax.live_arrays()), [f(x * 1) for _ in range(20)]
        for loss in losses:
            loss.backward()
        assert memory()[0] < 6 * x.data.nbytes and len(jax.live_arrays()) < before + 25


def test_dropout_in_a_torch_guest_has_one_mask_at_every_order():
    f, x = gb.wrap(lambda x: torch.dropout(x * x, 0.5, True), "torch"), np.ones(32)
    seen = []
    curvature = gb.grad(lambda x: gb.grad(lambda x: seen.append(f(x)) or seen[0].sum())(x).sum())(x)
    close(curvature, 2 * seen[0].data)


@each_kind_of_route
def test_trace_hears_both_directions(host, guest):
    f = wrapped(guest, smooth, dtype="float16")
    with gb.trace() as report:
        jax.block_until_ready(grad(host, lambda x: (f(x) ** 2).sum())(array(host, X)))
    heard = {
        (each.direction, each.source.library, each.target.library, each.target.dtype)
        for each in report.crossings
    }
    there, back = (library(host), library(guest)), (library(guest), library(host))
    if there == ("jax", "jax"):
        assert not heard  # casts that a transformation traces have no values
    else:
        assert {("forward", *there, "float16"), ("forward", *back, "float32")} <= heard
        assert ("backward", *back, "float32") in heard


@pytest.mark.parametrize(("host", "guest"), [("torch", "jax.jit"), ("jax.jit", "torch")])
def test_trace_does_not_change_the_moves_that_it_hears(host, guest, monkeypatch):
    moves, torch_adapter = [], registry.named("torch")

    def noting(move):
        def noted(arrays, *args):
            found = move(arrays, *args)
            moves.extend((move.__name__, each.shape) for each in found if each is not None)
            return found

        return noted

    f = wrapped(guest, smooth)
    slope, x = grad(host, lambda x: f(x).sum()), array(host, X)
    slope(x)
    monkeypatch.setattr(views, "peeked", noting(views.peeked))
    monkeypatch.setattr(torch_adapter, "from_host_all", noting(torch_adapter.from_host_all))
    slope(x)
    unheard = moves.copy()
    with gb.trace() as report:
        slope(x)
    assert moves == 2 * unheard and len(report.crossings) == len(unheard) >= 4


def test_only_the_libraries_in_a_call_are_loaded():
    run_python("""
        import sys, numpy as np, gradbridge as gb

        assert gb.grad(gb.wrap(np.sin, "numpy"))(0.0) == 1
        assert not {"torch", "jax", "cupy"} & set(sys.modules)
    """)
