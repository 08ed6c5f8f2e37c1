"""Running a step on a host's arrays: the way in, the guest's work, and the way back."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.events import origin
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._steps import purity
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.placement import asked, held
from gradbridge.adapters._steps.roles import NOTHING, Pullback
from gradbridge.adapters._steps.steps import Step

Place = tuple[str, str]  # a device and a dtype


def run(
    step: Step, arrays: Sequence[Array], wrt: Sequence[int] = ()
) -> tuple[list[Any], Pullback | None]:
    """A step's outputs in the host and, if `wrt` names any inputs, the guest's pullback to them."""
    call = step.call
    guest, host = call.guest, call.host
    arrays, samples = step.split(arrays)
    devices = list(map(host.device_of, arrays))
    call.settle(devices)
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
    guest, borrower = call.guest.adapter, call.guest.borrower(call)
    arguments = len(call.dtypes) if arguments is None else arguments
    between, entered = (call.host.name, guest.name), []
    for position, array in enumerate(arrays):
        if array is not None:
            found = owner_of(array).dtype_of(array)
            wanted = call.crosses_as(found) if position < arguments else held(found, guest)
            dtype = wanted if wanted == found else asked(found, wanted)
            if borrower is not None and dtype is not None:
                move = Move(array, borrower, call.device, dtype, lent=True, between=between)
            else:
                unshared = "a function that could change its arguments, or keep them"
                move = Move(array, guest, call.device, dtype, unshared=unshared, between=between)
            array = move.array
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
    between = call.guest.adapter.name, call.host.name
    if call.function.compiled:  # nobody else has seen it
        return Move(array, call.host, device, asked(found, dtype), lent=True, between=between).array
    unshared = None if source.immutable else "a result that the function could still hold"
    return Move(array, call.host, device, asked(found, dtype), unshared=unshared).array
