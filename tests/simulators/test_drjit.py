"""What is particular to Dr.Jit: its many array types, and Dr.Jit as a host."""

import itertools

import drjit as dr
import jax
import numpy as np
import pytest
import torch
from drjit.llvm.ad import Array3f, Float, Matrix3f, TensorXf, UInt32

import gradbridge as gb
from gradbridge.adapters._contract import registry

pytestmark = pytest.mark.simulators
X = np.array([0.5, -1.0, 2.0], "float32")


def tracked(values=X, kind=Float):
    dr.enable_grad(array := kind(np.array(values)))
    return array


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("size", [16, 2**16])
def test_a_result_over_another_librarys_memory_is_copied(size):
    table = torch.ones(size)
    result = gb.wrap(lambda x: TensorXf(table), "drjit")(jax.numpy.ones(1))
    table.zero_()
    close(result, 1)


def test_arguments_arrive_as_annotated():
    def shade(points: Array3f, turn: Matrix3f, index: UInt32, gain: Float):
        moved = turn @ points * gain
        return moved, dr.gather(Float, dr.norm(moved), index)

    def in_torch(points, turn, index, gain):
        return (moved := turn @ points * gain), moved.norm(dim=0)[index]

    points, turn, gain = (torch.randn(x, requires_grad=True) for x in [(3, 5), (3, 3), ()])
    results = []
    for fn in gb.wrap(shade, "drjit"), in_torch:
        moved, lengths = fn(points, turn, torch.tensor([4, 4, 0]), gain)
        grads = torch.autograd.grad(moved.sin().sum() + lengths.sum(), [points, turn, gain])
        results.append([moved, lengths, *grads])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    with pytest.raises(gb.BridgeError, match=r"points.*\(3, N\).*\(5, 3\)"):
        gb.wrap(shade, "drjit")(points.T, turn, torch.tensor([0]), gain)


def test_an_annotation_that_would_drop_the_gradient_raises():
    def plain(x: dr.llvm.Float):
        return x

    with pytest.raises(gb.BridgeError, match="cannot carry"):
        gb.wrap(plain, "drjit")(torch.ones(2, requires_grad=True))


def test_a_scatter_reaches_no_other_librarys_array():
    def scatters(x):
        x[0] = 7.0
        return x

    source = jax.numpy.array(X)
    for x in gb.convert(source, "drjit"), gb.wrap(scatters, "drjit")(source), source:
        dr.eval(scatters(x) if isinstance(x, TensorXf) else None)
    close(source, X)
    view = gb.convert(own := TensorXf(X.copy()) + 0.5, "numpy")
    dr.eval(scatters(own))
    close(view, X + 0.5)


def test_a_closed_over_array_gets_its_gradient_or_raises():
    weights = tracked(X + 1, TensorXf)
    fn = gb.wrap(lambda x: x * weights, "drjit")
    fn(torch.tensor(X, requires_grad=True)).sum().backward()
    close(weights.grad, X)
    with pytest.raises(gb.BridgeError, match="closes over"):
        fn(torch.tensor(X))


def test_a_frozen_function_has_its_gradient():
    square = dr.freeze(lambda x: x * x)
    fn = gb.wrap(lambda x: square(x) + x, "drjit")
    fn(torch.tensor(X))  # records it
    fn(x := torch.tensor(X, requires_grad=True)).sum().backward()
    close(x.grad, 2 * X + 1)


def test_a_gradient_through_an_array_from_an_earlier_call_raises():
    state = []
    store = gb.wrap(lambda x: state.append(x * x) or x, "drjit")
    use = gb.wrap(lambda x: x * state[0], "drjit")
    store(x := torch.tensor(X, requires_grad=True))
    with pytest.raises(gb.BridgeError, match="an earlier call"):
        use(x).sum().backward()


def test_a_trial_under_jit_leaves_the_state_alone():
    count = Float(0.0)

    def counts(x):
        count[0] += 1
        return x * x

    close(jax.jit(gb.wrap(counts, "drjit"))(X), X * X)
    close(count, [1])


@pytest.mark.parametrize("guest", ["torch", "jax", "numpy", "drjit", "nested"])
def test_as_a_host_in_both_modes(guest):
    inner = gb.wrap(dr.sin, "drjit")
    sine = {"torch": torch.sin, "jax": jax.numpy.sin, "numpy": np.sin}.get(guest, inner)
    wrapped = gb.wrap(sine, "torch" if guest == "nested" else guest)
    out = wrapped((x := tracked()) * x) * 3
    for count in (1, 2):
        dr.backward(out, dr.ADFlag.ClearVertices)
        close(x.grad, count * 6 * X * np.cos(X * X))
    if guest != "nested":
        out = wrapped((x := tracked()) * x) * 3
        dr.forward(x)
        close(out.grad, 6 * X * np.cos(X * X))


def test_a_torch_network_inside_a_program():
    network, values = torch.nn.Linear(3, 2), np.stack([X, 2 * X], 1)
    apply = gb.wrap(lambda p, x: torch.func.functional_call(network, p, x.T), "torch")
    params = gb.convert({k: x.detach() for k, x in network.named_parameters()}, "drjit")
    dr.enable_grad(params)
    dr.backward(apply(params, points := tracked(values, Array3f)))
    network((x := torch.tensor(values, requires_grad=True)).T).sum().backward()
    close(points.grad, x.grad)
    close(params["weight"].grad, network.weight.grad)


def test_a_symbolic_loop_raises():
    sine = gb.wrap(torch.sin, "torch")
    with pytest.raises(RuntimeError) as caught:
        dr.while_loop(
            (UInt32(0, 1, 2), Float(X)), lambda i, x: i < 3, lambda i, x: (i + 1, sine(x).array)
        )
    assert 'mode="evaluated"' in f"{caught.value} {caught.value.__cause__}"


def test_an_array_with_gradients_does_not_leave_without_them():
    for way in (lambda x: gb.convert(x, "torch"), gb.AutodiffBridge("drjit", "torch").into_target):
        with pytest.raises(gb.BridgeError, match="gradients enabled"):
            way(tracked() * 2)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
def test_a_queued_copy_has_memory_of_its_own(dtype):
    adapter, values = registry.named("drjit"), np.arange(6).reshape(2, 3).astype(dtype)
    source = adapter.from_host(values, "cpu")
    for array in source, adapter.zeros((2, 3), source):
        views = [each.numpy() for each in [array, *map(adapter.queue_copy, [array, array])]]
        for first, second in itertools.combinations(views, 2):
            np.testing.assert_array_equal(first, second, strict=True)
            assert not np.shares_memory(first, second)


LARGE = 2**16 + 3  # floats, whose copies Dr.Jit makes inside its kernels


def test_no_edit_reaches_across_a_large_array():
    weights, kept = tracked(np.full(LARGE, 2, "float32"), TensorXf), []

    def fn(x, y):
        kept.append(dr.detach(x) + 1)  # which is not yet computed when the call returns
        return x * weights + y, dr.exp(y), y

    x, y = (torch.zeros(LARGE, requires_grad=True) for _ in range(2))
    outputs = gb.wrap(fn, "drjit")(given := x + 3, y)
    cotangent = torch.ones(LARGE)
    for each in given, *outputs:
        each.detach().fill_(7)
    for count in (1, 2):
        grads = torch.autograd.grad(outputs, [x, y], [cotangent.fill_(1)] * 3, retain_graph=True)
        close(grads, np.full((2, LARGE), [[2], [3]]))
        for each in cotangent, *grads:
            each.fill_(7)
        close(weights.grad, 3 * count)
    close(kept[0], 4)


def test_a_large_argument_is_copied_even_if_the_call_fails():
    kept, x = [], torch.ones(LARGE)
    with pytest.raises(ZeroDivisionError):
        gb.wrap(lambda x: kept.append(x) or 1 / 0, "drjit")(x)
    x.zero_()
    close(kept[0], 1)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_large_arrays_of_jax(transform):
    sine, x = gb.wrap(dr.sin, "drjit"), jax.numpy.linspace(0, 1, LARGE)
    close(transform(jax.grad(lambda x: sine(x).sum()))(x), np.cos(x))
