"""Running a step on a host's arrays: the way in, the guest's work, and the way back."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from gradbridge.adapters._arrays import dtypes, host_memory
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeBufferError, BridgeTypeError
from gradbridge.adapters._contract.events import listeners, origin
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array, DTypeLike
from gradbridge.adapters._steps import purity
from gradbridge.adapters._steps.calls import Call, held
from gradbridge.adapters._steps.roles import NOTHING, Pullback
from gradbridge.adapters._steps.steps import Step

Place = tuple[str, str]  # a device and a dtype

_SMALL = 2**14  # bytes


def run(
    step: Step, arrays: Sequence[Array], wrt: Sequence[int] = ()
) -> tuple[list[Any], Pullback | None]:
    """A step's outputs in the host and, if `wrt` names any inputs, the guest's pullback to them."""
    call = step.call
    guest, host = call.guest, call.host
    arrays, samples = step.split(arrays)
    devices = list(map(host.device_of, arrays))
    call.home = home(devices)
    with on_hosts_stream(call):
        with guest.scope(call):
            outputs, pullback = purity.launch(step, enter(call, arrays), wrt, samples)
        results = []
        for index, output in enumerate(outputs):
            like_input, i = step.origin(index) if step.derivatives else (False, index)
            place = (devices[i], host.dtype_of(arrays[i])) if like_input else None
            results.append(_leave(call, output, place))
    return results, pullback


def pull(
    call: Call,
    pullback: Pullback,
    read: Sequence[Any],
    cotangents: Sequence[Array],
    places: Sequence[Place],
) -> list[Any]:
    """The host's gradients, each in its place. `read` has the inputs that the pullback reads."""
    count = len(read)
    with origin("backward", call.line), on_hosts_stream(call):
        with call.guest.scope(call):
            entered = enter(call, [*read, *cotangents], count)
            saved = [*pullback.residuals, *entered[:count]]
            grads = pullback.function(saved, entered[count:], True)
        return list(map(_leave, itertools.repeat(call), grads, places))


def home(devices: Sequence[str]) -> str:
    """The host's device, where outputs go. Scalars beside device arrays are often on the CPU."""
    for device in devices:
        if device != "cpu" and not host_memory.is_host(device):
            return device
    return devices[0]


def on_hosts_stream(call: Call) -> AbstractContextManager[Any]:
    """On a GPU, the guest's work joins the host's queue, which orders the use of shared memory."""
    guest, device = call.guest.adapter, call.function.device
    place = call.home if device is None else guest.resolve(device)
    return NOTHING if place == "cpu" else guest.on_stream(place, call.host)


def labelled(step: Step) -> AbstractContextManager[None]:
    """Tell `gb.trace` which way a step goes, for a host that has no backward pass to be in."""
    reverse = any(not each.forward for each in step.derivatives)
    return origin("backward" if reverse else "forward", step.call.line)


def enter(call: Call, arrays: Sequence[Array], arguments: int | None = None) -> list[Any]:
    """Arrays in the guest: so many `arguments` of the call, and then derivatives or None."""
    guest, device = call.guest.adapter, call.function.device
    borrower = call.guest.borrower(call)
    arguments = len(call.dtypes) if arguments is None else arguments
    entered = []
    for position, array in enumerate(arrays):
        if array is not None:
            source = owner_of(array)
            found = source.dtype_of(array)
            dtype = call.arrives_as(found) if position < arguments else held(found, guest)
            if found not in dtypes.INEXACT and not guest.holds(found):
                array = Move(array, guest, device).array  # narrowed only if the values fit
            elif borrower is not None:
                array = lend(array, source, borrower, device, dtype)
            else:
                unshared = "a function that could change its arguments, or keep them"
                array = Move(array, guest, device, dtype, unshared=unshared).array
        entered.append(array)
    return entered


def _leave(call: Call, array: Array, place: Place | None) -> Array:
    """A guest's result in the host: in the given place, or else where an output belongs."""
    if array is None:
        return None
    source = owner_of(array)
    if stand_in := source.traced(array):
        raise BridgeTypeError(
            f"{call.function.name} returned {stand_in}: it closes over one, or runs inside a "
            f"transformation of {source.name}, whose derivative would be lost in {call.host.name}. "
            "Pass such arrays in as arguments, and call it with arrays of that library."
        )
    found = source.dtype_of(array)
    device, dtype = place or (call.home, call.returns_as(found))
    asked = dtype if dtype == found or dtype in dtypes.INEXACT else None  # None checks the range
    if call.function.compiled:
        return lend(array, source, call.host, device, asked)  # nobody else has seen it
    unshared = None if source.immutable else "a result that the function could still hold"
    return Move(array, call.host, device, asked, unshared=unshared).array


def lend(
    array: Array, source: Adapter, target: Adapter, device: str | None, dtype: DTypeLike
) -> Array:
    """The array in `target`, in the same memory if that can be. The caller shows it to be safe."""
    if dtype and not listeners and (device == "cpu" or (device is None and _has_cpu(target))):
        view = source.peek(array)
        if view is not None and view.dtype is dtypes.numpy_dtype(dtype):
            if target is NUMPY:
                return view
            if view.nbytes <= _SMALL and not (target.honours_read_only or view.flags.writeable):
                return target.from_host(view.copy(), "cpu")  # for less than taking the flag off
            if target.import_obstacle(view) is None:
                return target.from_host(view, "cpu")
    try:
        return Move(array, target, device, dtype, copy=False).array
    except BridgeBufferError:
        return Move(array, target, device, dtype).array


@functools.cache
def _has_cpu(adapter: Adapter) -> bool:
    return "cpu" in adapter.devices()
