"""The arrays of a foreign step, on their way into its guest and back out."""

from collections.abc import Sequence
from typing import Any

from gradbridge.adapters._arrays.dtypes import NARROWER
from gradbridge.adapters._arrays.loans import Loan
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.placement import asked, held

Place = tuple[str, str]  # a device and a dtype


def enter(
    call: Call, arrays: Sequence[Array], arguments: int | None = None, loan: Loan | None = None
) -> list[Any]:
    """Arrays in the guest: so many `arguments` of the call, and then derivatives or None."""
    guest, borrower = call.guest.adapter, call.guest.borrower(call)
    arguments = len(call.dtypes) if arguments is None else arguments
    between, entered = (call.host.name, guest.name), []
    for position, array in enumerate(arrays):
        if array is not None:
            found = owner_of(array).dtype_of(array)
            dtype: str | None = found
            if call.casts or found in NARROWER:
                wanted = call.crosses_as(found) if position < arguments else held(found, guest)
                dtype = asked(found, wanted)
            if loan and dtype == found and (view := loan.to_guest(array, found)) is not None:
                array = _announced(array, view, between) if listeners else view
            elif borrower is not None and dtype is not None:
                array = Move(array, borrower, call.device, dtype, lent=True, between=between).array
            else:
                why = "a function that could change its arguments, or keep them"
                array = Move(array, guest, call.device, dtype, unshared=why, between=between).array
        entered.append(array)
    return entered


def leave(call: Call, array: Array, place: Place | None, loan: Loan | None = None) -> Array:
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
    as_it_is = not call.casts and found not in NARROWER
    device, dtype = place or (call.home, found if as_it_is else call.returns_as(found))
    between = call.guest.adapter.name, call.host.name
    in_place = loan and dtype == found and device == call.home and source is call.guest.adapter
    if loan and in_place and (view := loan.to_host(array, dtype)) is not None:
        return _announced(array, view, between) if listeners else view
    wanted = dtype if dtype == found else asked(found, dtype)
    if call.function.compiled:  # nobody else has seen it
        return Move(array, call.host, device, wanted, lent=True, between=between).array
    unshared = None if source.immutable else "a result that the function could still hold"
    return Move(array, call.host, device, wanted, unshared=unshared).array


def _announced(array: Array, view: Array, between: tuple[str, str]) -> Array:
    for listener in tuple(listeners):
        listener.crossed(array, view, None, between)
    return view
