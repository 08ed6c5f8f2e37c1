"""The arrays of one run of a foreign step, on their way into the guest and back out.

Here they go one by one, which works for any array. `cpu_transit.py` and `device_transit.py` move
most of them together, and leave the rest to this. `routes.py` chooses among them.
"""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import NoneType

from gradbridge.adapters._arrays.dtypes import NARROWER
from gradbridge.adapters._arrays.loans import Loan
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._arrays.views import MANY
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.placement import asked, held
from gradbridge.adapters._calls.types import Place
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.events import announce_crossing, listeners
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array

COULD_BE_CHANGED = "a function that could change its arguments, or keep them"


class Transit:
    """A pass, forward or backward. All of it must run inside `block`.

    Args:
        home: The host's device, where the outputs go.
    """

    __slots__ = ("_call", "_changes_dtypes", "_guest", "block", "home", "loan")
    is_reusable = False  # whether it can serve later passes too

    def __init__(
        self,
        guest: Guest,
        call: Call,
        home: str,
        block: AbstractContextManager[object] | None = None,
    ) -> None:
        self._guest, self._call, self._changes_dtypes = guest, call, call.changes_dtypes
        self.home, self.block = home, block or NOTHING
        self.loan: Loan | None = None  # for a fixed program on the GPU of its arguments

    def enter(
        self, arrays: Sequence[Array], positions: Sequence[int] = (), only_read: bool = False
    ) -> list[Array]:
        """The arrays in the guest.

        Args:
            positions: Where each stands among the step's inputs. By default, they are all there.
            only_read: The guest neither writes nor keeps them, whatever its function does.
        """
        entered: list[Array] = [None] * len(arrays)
        self._enter_rest(arrays, positions, self._borrower(only_read), entered)
        return entered

    def leave(self, arrays: Sequence[Array], places: Sequence[Place] = ()) -> list[Array]:
        """The guest's results in the host: in these places, or else where outputs belong."""
        results: list[Array] = [None] * len(arrays)
        self._leave_rest(arrays, places, results)
        return results

    def _borrower(self, only_read: bool) -> Adapter | None:
        return self._call.function.guest if only_read else self._guest.borrower(self._call)

    def _enter_rest(
        self,
        arrays: Sequence[Array],
        positions: Sequence[int],
        borrower: Adapter | None,
        entered: list[Array],
    ) -> None:
        """Fill in the arrays that `entered` lacks."""
        for i, array in enumerate(arrays):
            if entered[i] is None and array is not None:
                entered[i] = self._enter(array, positions[i] if positions else i, borrower)

    def _leave_rest(
        self, arrays: Sequence[Array], places: Sequence[Place], results: list[Array]
    ) -> None:
        """Fill in the results that are missing, and replace those that are not in their places."""
        host = self._call.host
        is_complete = len(places) >= MANY and NoneType not in map(type, results)
        if is_complete and places == [*zip(itertools.repeat(self.home), host.dtypes_of(results))]:
            return
        for i, (ready, place) in enumerate(itertools.zip_longest(results, places)):
            if ready is None or (place and place != (self.home, host.dtype_of(ready))):
                results[i] = None if arrays[i] is None else self._leave(arrays[i], place)

    def _enter(self, array: Array, position: int, borrower: Adapter | None) -> Array:
        call, loan, between = self._call, self.loan, self._call.inward
        guest, device = call.function.guest, call.function.device
        found = owner_of(array).dtype_of(array)
        dtype: str | None = found
        if self._changes_dtypes or found in NARROWER:
            wanted = held(found, guest)
            if position < len(call.dtypes):
                wanted = call.crosses_as(found, call.leaf_at(position))
            dtype = asked(found, wanted)
        if loan and dtype == found and (view := loan.to_guest(array, found)) is not None:
            return _announced(array, view, between) if listeners else view
        if borrower is not None and dtype is not None:
            return Move(array, borrower, device, dtype, lent=True, between=between).array
        return Move(array, guest, device, dtype, unshared=COULD_BE_CHANGED, between=between).array

    def _leave(self, array: Array, place: Place | None) -> Array:
        call, loan, source = self._call, self.loan, owner_of(array)
        if stand_in := source.traced(array):
            raise BridgeTypeError(
                f"{call.function.name} returned {stand_in}: it closes over one, or runs inside a "
                f"transformation of {source.name}, whose derivative would be lost in "
                f"{call.host.name}. Pass such arrays in as arguments, and call it with arrays of "
                "that library."
            )
        found, guest = source.dtype_of(array), call.function.guest
        as_it_is = not self._changes_dtypes and found not in NARROWER
        device, dtype = place or (self.home, found if as_it_is else call.returns_as(found))
        between = call.outward
        in_place = loan and dtype == found and device == self.home and source is guest
        if loan and in_place and (view := loan.to_host(array, dtype)) is not None:
            return _announced(array, view, between) if listeners else view
        wanted = dtype if dtype == found else asked(found, dtype)
        if call.function.compiled:  # nobody else has seen it
            return Move(array, call.host, device, wanted, lent=True, between=between).array
        return Move(
            array, call.host, device, wanted, unshared=why_result_is_copied(source, call.host)
        ).array


def why_result_is_copied(source: Adapter, host: Adapter) -> str | None:
    """Why the host may not share the memory of a result, if it may not."""
    if not source.immutable or source.borrows_memory:
        return "a result that the function could still hold"
    return None if host.honours_read_only else "read-only memory"


def _announced(array: Array, view: Array, between: tuple[str, str]) -> Array:
    announce_crossing(array, view, None, between)
    return view
