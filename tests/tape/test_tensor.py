"""What a Tensor promises outside our functions: it never changes, nor drops a gradient."""

import copy
import ctypes
import math
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import torch
from libraries import LIBRARIES, STRATEGIES, address, close, dtype_of, library_of, make

import gradbridge as gb


def tracked(values=(1.0, 2.0), library="numpy", dtype="float32"):
    return gb.tensor(make(library, values, dtype), requires_grad=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_grad_accumulates_and_none_clears_it(library):
    x = tracked(library=library)
    (x * x).sum().backward()
    first = x.grad
    (x * 3.0).backward(make(library, [1, 10]))
    assert (library_of(x.grad), dtype_of(x.grad)) == (library, "float32")
    close(x.grad, [5, 34], 0)
    close(first, [2, 4], 0)
    x.grad = None
    x.sum().backward()
    close(x.grad, [1, 1], 0)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_assigning_data_leaves_recorded_graphs_alone(library, strategy):
    x = tracked(library=library)
    with gb.checkpointing(strategy):
        before = ((x + 0.0) * x).sum()
        x.data = make(library, [10, 20])
        after = ((x + 0.0) * x).sum()
    before.backward()
    close(x.grad, [2, 4], 0)
    after.backward()
    close(x.grad, [22, 44], 0)


def test_data_is_read_only_and_copied_in():
    source = np.ones(2, "float32")
    x = gb.tensor(source, requires_grad=True)
    with pytest.raises(ValueError, match="read-only"):
        x.data[0] = 5
    source[0] = 5
    x.data = update = x.data * np.float64(2)
    update[0] = 5
    assert (x.tolist(), x.dtype) == ([2, 2], np.float32)
    assert address(gb.tensor(source, copy=False)) == address(source)


@pytest.mark.parametrize(
    "wrong", [np.ones(3, "f4"), torch.ones(2), np.ones(2, "c8"), 1.0], ids=repr
)
def test_a_mismatched_assignment_changes_nothing(wrong):
    x = tracked()
    for attribute in ("data", "grad"):
        with pytest.raises(gb.BridgeError):
            setattr(x, attribute, wrong)
    assert (x.tolist(), x.grad) == ([1, 2], None)


def test_only_leaves_take_assignments():
    y = tracked() * 2.0
    for attribute in ("data", "grad"):
        with pytest.raises(RuntimeError, match="leaf"):
            setattr(y, attribute, np.ones(2, "f4"))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("library", LIBRARIES)
def test_raw_operands_may_be_edited_before_backward(strategy, library):
    x, w = tracked(library=library), tracked(library=library)
    factor, offset, index = np.array([3, 4], "f4"), np.zeros(2, "f4"), np.array([1, 1])
    with gb.checkpointing(strategy):
        loss = (x * np.broadcast_to(factor, (1, 2))).sum() + ((x + offset)[index] * w).sum()
    factor[:], offset[:], index[:] = 0, 9, 0
    loss.backward()
    close(x.grad, [3, 7], 0)
    close(w.grad, [2, 2], 0)


@pytest.mark.parametrize(
    "escape",
    [
        np.asarray,
        np.from_dlpack,
        torch.from_dlpack,
        jnp.asarray,
        gb.tensor,
        scipy.linalg.expm,
        lambda x: np.array([x, x]),
        lambda x: math.exp(x[0, 0]),
        lambda x: np.zeros(1).__setitem__(0, x[0, 0]),
        lambda x: pickle.dumps(x * 1.0),
    ],
)
def test_no_way_out_drops_a_gradient(escape):
    with pytest.raises((gb.BridgeError, ValueError)) as caught:
        escape(tracked(np.eye(2)))
    error = caught.value if isinstance(caught.value, gb.BridgeError) else caught.value.__cause__
    assert "gb.primitive" in str(error) and "detach()" in str(error)


def test_values_can_be_read_on_purpose():
    x = tracked([1.5])
    assert (x.item(), x.tolist(), f"{x:.2f}", int(x), bool(x)) == (1.5, [1.5], "1.50", 1, True)
    assert repr(x) == "Tensor(array([1.5], dtype=float32), requires_grad=True)"
    close(np.asarray(x.detach()), [1.5], 0)
    torch.from_dlpack(x.detach()).zero_()
    with gb.no_grad():
        assert float(x) == 1.5
        assert not (x * 2.0).requires_grad


def test_copies():
    x = tracked()
    (copy.copy(x) * copy.deepcopy(x * 1.0)).sum().backward()
    close(x.grad, [2, 4], 0)
    close(gb.grad(lambda x: (copy.deepcopy(x) * x).sum())(np.ones(2)), [2, 2], 0)
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        twin.sum().backward()
        close(twin.grad, [3, 5], 0)
    close(x.grad, [2, 4], 0)


def test_other_libraries_arrays_are_not_taken_silently():
    x = tracked(library="torch")
    for other in (jnp.ones(2), tracked()):
        with pytest.raises(TypeError, match="both torch and"):
            x * other
    with pytest.raises(TypeError, match="recording gradients"):
        x * torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"gb\.wrap"):
        jax.grad(lambda y: tracked(library="jax") * y)(1.0)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: gb.tensor([1, 2], requires_grad=True), "floating dtype"),
        (lambda: gb.tensor(["text"]), "no numbers"),
        (lambda: gb.tensor(torch.ones(1, requires_grad=True)), "AutodiffBridge"),
        (lambda: gb.Tensor(np.ones(1)), r"gb\.tensor"),
        (lambda: gb.tensor(1.0).backward(), "not recording"),
        (lambda: tracked().backward(), "real scalar"),
        (lambda: tracked(1j, dtype="complex64").backward(), "real scalar"),
        (lambda: tracked().backward(np.ones(3)), r"shape \(3,\)"),
        (lambda: tracked().backward(np.ones(2) * 1j), "complex gradient"),
        (lambda: gb.checkpointing("all"), '"balanced" or "none"'),
        (lambda: gb.amp.autocast("float64"), "bfloat16"),
    ],
)
def test_errors_name_the_remedy(attempt, message):
    with pytest.raises(gb.BridgeError, match=message):
        attempt()


def test_freezing_and_unfreezing_a_leaf():
    x, w = tracked(), tracked()
    w.requires_grad = False
    (x * w).sum().backward()
    assert w.grad is None
    w.requires_grad = True
    (x * w).sum().backward()
    close(w.grad, [1, 2], 0)
    with pytest.raises(RuntimeError, match="detach"):
        (x * w).requires_grad = False


def test_a_mode_is_reusable_and_decorates_only_what_it_can_reach():
    x, off = tracked(), gb.no_grad()
    with off:
        with off:
            pass
        assert not (x + x).requires_grad
    assert (x + x).requires_grad and not off(lambda: x + x)().requires_grad

    def generator():
        yield x + x

    with pytest.raises(TypeError, match="with block inside"):
        off(generator)


def test_torch_says_how_to_take_a_tensor():
    with pytest.raises(gb.BridgeError, match="AutodiffBridge"):
        torch.sin(tracked())
    close(torch.ones(2) * tracked(library="torch"), [1, 2], 0)


def locked_after_a_view_was_taken(buffer):
    owner = buffer.copy()
    view, owner.flags.writeable = owner[:], False
    return view, owner[:3]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "read_only",
    [
        lambda buffer: (buffer, np.lib.stride_tricks.sliding_window_view(buffer, 3)[0]),
        lambda buffer: (buffer, np.frombuffer(memoryview(buffer).toreadonly())[:3]),
        locked_after_a_view_was_taken,
    ],
)
def test_a_read_only_operand_is_not_taken_for_constant(read_only, strategy):
    buffer, operand = read_only(np.arange(4.0))
    w = tracked([1, 1, 1], dtype="float64")
    with gb.checkpointing(strategy):
        loss = (operand * w).sum()
    buffer[:] = 9
    loss.backward()
    close(w.grad, [0, 1, 2], 0)


def test_an_operand_that_opts_out_of_ufuncs_gets_its_turn():
    class Operator:
        __array_ufunc__ = None
        __rmatmul__ = __radd__ = __gt__ = __eq__ = lambda self, other: "handled"

        def __array__(self, *args, **kwargs):
            return np.ones(2)

    x, other = tracked(), Operator()
    assert [x @ other, x + other, x < other, x == other] == ["handled"] * 4


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("copy", [None, True, False])
def test_a_capsule_says_whether_it_holds_a_copy(library, copy):
    x = gb.tensor(make(library, [1, 2]))
    capsule = x.__dlpack__(max_version=(1, 0), copy=copy)
    opened = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    flags, data = (ctypes.c_uint64 * 2).from_address(pointer + 24)
    assert bool(flags & 2) == (data != address(x)) == (copy is not False)


def test_the_consumers_stream_reaches_the_library_even_if_it_is_none():
    capsule = torch.ones(2).__dlpack__()
    with mock.patch.object(torch.Tensor, "__dlpack__", return_value=capsule) as export:
        gb.tensor(torch.ones(2)).__dlpack__(stream=None)
    assert export.call_args.kwargs == {"stream": None}
