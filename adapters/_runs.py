"""Running a step on a host's arrays: the way in, the guest's work, and the way back."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters import _dtypes, _host
from gradbridge.adapters._adapter import Adapter
from gradbridge.adapters._calls import Call, Changed, held
from gradbridge.adapters._errors import BridgeBufferError, BridgeTypeError
from gradbridge.adapters._events import IN_BACKWARD, listeners
from gradbridge.adapters._move import Move
from gradbridge.adapters._registry import NUMPY, owner_of
from gradbridge.adapters._roles import Pullback
from gradbridge.adapters._steps import Step

_SMALL = 2**14  # bytes


@functools.cache
def _keeps_cpu(target: Adapter, device: str | None) -> bool:
    return device is None and "cpu" in target.devices()


def lend(array: Any, target: Adapter, device: str | None, dtype: str | None = None) -> Any:
    """The array in `target`, in the same memory if that can be. The caller shows it to be safe."""
    if dtype is not None and not listeners and (device == "cpu" or _keeps_cpu(target, device)):
        view = owner_of(array).peek(array)
        if view is not None and view.dtype is _dtypes.numpy_dtype(dtype):
            if view.nbytes <= _SMALL and not (target.honours_read_only or view.flags.writeable):
                view = view.copy()  # costs less than taking the flag off
            if target.import_obstacle(view) is None:
                return target.from_host(view, "cpu")
    try:
        return Move(array, target, device, dtype, copy=False).array
    except BridgeBufferError:
        return Move(array, target, device, dtype).array


def enter(call: Call, array: Any, position: int) -> Any:
    """A host's array in the guest. `position` is its place among the inputs of a step."""
    guest, device = call.guest, call.function.device
    found = owner_of(array).dtype_of(array)
    if position < len(call.dtypes):
        dtype = call.arrives_as(found)
    else:
        dtype = held(found, guest.adapter)
    if dtype == found and dtype not in _dtypes.INEXACT and not guest.adapter.holds(dtype):
        return Move(array, guest.adapter, device).array  # narrowed only if the values fit
    if (borrower := guest.borrower(call)) is not None:
        return lend(array, borrower, device, dtype)
    unshared = "a function that could change its arguments, or keep them"
    return Move(array, guest.adapter, device, dtype, unshared=unshared).array


def leave(call: Call, array: Any, device: str, dtype: str) -> Any:
    """A guest's result in the host."""
    source = owner_of(array)
    if stand_in := source.traced(array):
        raise BridgeTypeError(
            f"{call.function.name} returned {stand_in}: it closes over one, or runs inside a "
            f"transformation of {source.name}, whose derivative would be lost in {call.host.name}. "
            "Pass such arrays in as arguments, and call it with arrays of that library."
        )
    asked = dtype if dtype in _dtypes.INEXACT else None
    if call.function.compiled:
        return lend(array, call.host, device, asked)  # nobody else has seen it
    unshared = None if source.immutable else "a result that the function could still hold"
    return Move(array, call.host, device, asked, unshared=unshared).array


def home(devices: Sequence[str]) -> str:
    """The host's device, where outputs go. Scalars beside device arrays are often on the CPU."""
    return next((device for device in devices if not _host.is_host(device)), devices[0])


def run(
    step: Step, arrays: Sequence[Any], wrt: Sequence[int] = ()
) -> tuple[list[Any], Pullback | None]:
    """A step's outputs in the host and, if `wrt` names any inputs, the guest's pullback to them."""
    call = step.call
    guest, host = call.guest, call.host
    with guest.scope(call):
        if call.witness:
            _confirm(call)
        inputs = [enter(call, array, i) for i, array in enumerate(arrays)]
        outputs, pullback = guest.launch(step, inputs, wrt)
        if call.witness is None and not (call.staged or call.function.compiled):
            call.witness = step.batches, step.derivatives, inputs, outputs
    devices = [host.device_of(array) for array in arrays]
    results = []
    for index, output in enumerate(outputs):
        like_input, i = step.origin(index)
        if like_input:
            place = devices[i], host.dtype_of(arrays[i])
        else:
            place = home(devices), call.returns_as(owner_of(output).dtype_of(output))
        results.append(leave(call, output, *place))
    return results, pullback


def pull(
    call: Call,
    pullback: Pullback,
    read: Sequence[Any],
    cotangents: Sequence[Any],
    places: Sequence[tuple[str, str]],
    keep: bool,
) -> list[Any]:
    """The host's gradients, each on the device and in the dtype that `places` gives for it.

    `read` has the host's inputs at the positions that the pullback reads.
    """
    with call.guest.scope(call):
        saved = [enter(call, array, i) for array, i in zip(read, pullback.reads, strict=True)]
        given = [
            None if each is None else enter(call, each, len(call.dtypes)) for each in cotangents
        ]
        grads = pullback.function([*pullback.residuals, *saved], given, keep)
    return [
        None if grad is None else leave(call, grad, *place)
        for grad, place in zip(grads, places, strict=True)
    ]


@contextlib.contextmanager
def labelled(step: Step) -> Iterator[None]:
    """Tell `gb.trace` which way a step goes, for a host that has no backward pass to be in."""
    phase = IN_BACKWARD.set(any(not each.forward for each in step.derivatives))
    try:
        yield
    finally:
        IN_BACKWARD.reset(phase)


def _confirm(call: Call) -> None:
    """Before a call runs a second time, see that this gives what the caller got the first time."""
    batches, derivatives, inputs, outputs = call.witness
    again, _ = call.guest.launch(Step(call, batches, derivatives), inputs, ())
    if not all(map(agree, outputs, again)):
        raise Changed(
            f"{call.function.name} must run again for this derivative, but gave other values "
            "than the first time, so the result would be wrong. Pass in as arguments its random "
            "numbers and whatever else changes between calls."
        )
    call.witness = ()


def agree(first: Any, second: Any) -> bool:
    """Whether two arrays are equal, but for the order in which a kernel happened to add."""
    a, b = (Move(each, NUMPY, quiet=True).array for each in (first, second))
    dtype = NUMPY.dtype_of(a)
    if a.shape != b.shape or dtype not in _dtypes.INEXACT:
        return np.array_equal(a, b)
    if dtype in _dtypes.NARROW:
        a, b, tolerance = a.astype(np.float32), b.astype(np.float32), 2e-2
    else:
        tolerance = 100 * float(np.finfo(a.dtype).eps)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))
