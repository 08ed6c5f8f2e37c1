"""`primitive` and `check_grads`."""

import numpy as np
import pytest
from libraries import LIBRARIES, STRATEGIES, close, make, numpy_memory

import gradbridge as gb
from gradbridge import xp

X = np.array([0.5, -1.5, 2.0])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_inputs_keywords_and_several_outputs(library, strategy):
    def forward(x, label, y, *, power):
        assert not isinstance(x, gb.Tensor) and label == "text"
        return x**power * y, x + y, x > 0

    def vjp(grad, out, x, label, y, *, power):
        assert all(isinstance(each, gb.Tensor) for each in (*grad, *out, x, y))
        return grad[0] * power * out[0] / x + grad[1], None, grad[0] * x**power + grad[1]

    op = gb.primitive(forward, vjp, memory_bound=True)
    x, y = make(library, X), make(library, 2)
    with gb.checkpointing(strategy):
        by_x, by_y = gb.grad(lambda x, y: op(x, "text", y, power=3)[0].sum(), (0, 1))(x, y)
    close(by_x, 6 * X**2)
    close(by_y, (X**3).sum())
    close(op(x, "text", y, power=1)[1], X + 2)


def test_a_vjp_made_of_ops_can_be_differentiated_again():
    sine = gb.primitive(np.sin, lambda grad, out, x: grad * np.cos(x), reads=("inputs",))
    exponential = gb.primitive(np.exp, lambda grad, out, x: (grad * out,), reads="output")
    gb.check_grads(lambda x: sine(exponential(x)), (X,), order=3)


def test_a_vjp_that_reads_raw_data_has_no_silent_second_derivative():
    sine = gb.primitive(np.sin, lambda grad, out, x: grad * np.cos(x.data))
    close(gb.grad(sine)(1.0), np.cos(1))
    with pytest.raises(gb.BridgeError, match="cannot be differentiated again"):
        gb.grad(gb.grad(sine))(1.0)
    ramp = gb.primitive(lambda x: x * (x > 0), lambda grad, out, x: grad * (x.detach().data > 0))
    assert gb.grad(gb.grad(lambda x: ramp(x) ** 2))(1.0) == 2


def test_what_is_not_read_is_a_ghost_and_is_not_kept():
    def vjp(grad, out, x):
        assert (x.shape, x.dtype, out.ndim, out.size) == ((2**14,), np.float64, 1, 2**14)
        with pytest.raises(TypeError, match='"inputs" to reads='):
            grad * x
        with pytest.raises(TypeError, match='"output" to reads='):
            np.sin(out)
        return 2 * grad

    double = gb.primitive(lambda x: 2 * x, vjp, reads=())
    x = gb.tensor(np.ones(2**14), requires_grad=True)
    with numpy_memory() as memory:
        loss = double(x + 1.0).sum()
        assert memory()[0] < x.data.nbytes / 4
    loss.backward()
    assert (x.grad == 2).all()


def test_forward_cannot_write_to_its_inputs():
    op = gb.primitive(lambda x: np.negative(x, out=x), lambda grad, *_: -grad)
    with pytest.raises(ValueError, match="read-only"):
        op(gb.tensor(X, requires_grad=True))


def test_buffers_that_the_user_reuses():
    workspace, scale = np.zeros(3), np.ones(3)

    def vjp(grad, out, x, *, scale):
        return np.multiply(grad.data, scale, out=workspace)

    op = gb.primitive(lambda x, *, scale: x * scale, vjp)
    x = gb.tensor(X, requires_grad=True)
    loss = (op(x, scale=scale) * 2.0 + op(x, scale=scale) * 5.0).sum()
    scale[:] = 0
    loss.backward()
    close(x.grad, [7, 7, 7], 0)


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda grad, out, x: (grad, grad), "2 gradients for 1 inputs"),
        (lambda grad, out, x: grad[:, None] * x, r"shape \(3, 3\) for an input of shape \(3,\)"),
        (lambda grad, out, x: None, "returned nothing"),
        (lambda grad, out, x: 1.0, "returned a float"),
    ],
)
def test_a_malformed_gradient_is_refused(vjp, message):
    with pytest.raises(gb.BridgeError, match=message):
        gb.grad(lambda x: gb.primitive(np.sin, vjp)(x).sum())(X)


def test_no_tracked_tensor_slips_in_unseen():
    w = gb.tensor(X, requires_grad=True)
    op = gb.primitive(lambda x, extra=None: x * 2, lambda grad, *_, **__: grad)
    for attempt in (lambda: op(w, extra=w), lambda: op(w, [w]), lambda: op([w])):
        with pytest.raises(gb.BridgeError, match="static argument"):
            attempt()
    with pytest.raises(gb.BridgeError, match="pass in as inputs"):
        gb.primitive(lambda x: x * w, lambda grad, *_: grad)(w)
    with pytest.raises(ValueError, match="reads="):
        gb.primitive(np.sin, np.sin, reads=("input",))


@pytest.mark.parametrize(
    ("dtype", "error"), [("float64", 1e-3), ("float32", 0.1), ("complex128", 1e-3)]
)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_check_grads_tells_right_from_wrong(dtype, error, scale):
    def sine(factor):
        return gb.primitive(
            lambda x: scale * np.sin(x), lambda g, out, x: g * xp.conj(np.cos(x)) * scale * factor
        )

    args = {"x": X.astype(dtype), "n": 2}
    gb.check_grads(lambda args: sine(1.0)(args["x"]), (args,), order=2)
    with pytest.raises(AssertionError, match=r"order 1 .* args\[0\]\['x'\]"):
        gb.check_grads(lambda args: sine(1 + error)(args["x"]), (args,))


def test_check_grads_finds_a_wrong_second_derivative_and_a_missing_conjugate():
    sine = gb.primitive(np.sin, lambda grad, out, x: grad * np.cos(x.detach()))
    gb.check_grads(sine, (X,))
    with pytest.raises(AssertionError, match="order 2"):
        gb.check_grads(sine, (X,), order=2)
    with pytest.raises(AssertionError, match="order 1"):
        gb.check_grads(sine, (X + 1j,))
    with pytest.raises(AssertionError, match="nan"):
        gb.check_grads(gb.primitive(np.sin, lambda grad, *_: grad * np.nan), (X,))


def test_check_grads_at_a_flat_point_blames_its_differences_only_for_their_own_error():
    gb.check_grads(lambda x: x**3, (np.zeros(2),))
    wrong = gb.primitive(lambda x: x**3, lambda grad, out, x: grad * (3 * x**2 + 1e-9))
    with pytest.raises(AssertionError, match="order 1"):
        gb.check_grads(wrong, (np.zeros(2),))


def test_check_grads_refuses_to_check_nothing():
    for args, options in (((X,), {"order": 0}), (X, {}), ((1,), {}), ((X.astype("f2"),), {})):
        with pytest.raises(gb.BridgeError):
            gb.check_grads(np.sin, args, **options)


def test_a_large_output_does_not_hide_a_wrong_derivative_of_another():
    wrong = gb.primitive(np.sin, lambda grad, out, x: 0 * grad)
    with pytest.raises(AssertionError, match="order 1 is wrong"):
        gb.check_grads(lambda x: (x * 1e8, wrong(x)), (np.array([0.5, 2.0]),))
