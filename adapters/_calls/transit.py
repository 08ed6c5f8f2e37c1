"""The arrays of one run of a foreign step, on their way into the guest and back out."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import NoneType
from typing import Any

from gradbridge.adapters._arrays.dtypes import NARROWER
from gradbridge.adapters._arrays.loans import Loan, loan_between
from gradbridge.adapters._arrays.move import MANY, Move, lent_all
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.placement import asked, held
from gradbridge.adapters._calls.types import NOTHING, Place
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array


class Transit:
    """One pass, forward or backward. All of it must run inside `block`.

    Args:
        home: The host's device, where the outputs go.
        on_stream: The caller has already put the guest on the host's stream.
    """

    __slots__ = ("_call", "_changes_dtypes", "_guest", "_is_on_cpu", "block", "home", "loan")

    def __init__(self, guest: Guest, call: Call, home: str, *, on_stream: bool = False) -> None:
        self._guest, self._call, self.home = guest, call, home
        self._changes_dtypes = call.changes_dtypes
        self.loan: Loan | None = None  # for a fixed program on the GPU of its arguments
        self.block: AbstractContextManager[Any] = NOTHING
        function = call.function
        self._is_on_cpu = home == "cpu" and function.device is None
        if not (self._is_on_cpu or on_stream):
            stays = function.device is None or function.guest.resolve(function.device) == home
            if stays and function.compiled:
                self.loan = loan_between(call.host, function.guest, home)
            self.block = self.loan.block() if self.loan else on_hosts_stream(call, home)

    def enter(
        self, arrays: Sequence[Array], positions: Iterable[int], *, only_read: bool = False
    ) -> list[Array]:
        """In the guest, the arrays that stand at these positions among a step's inputs.

        `only_read` says that the guest neither writes nor keeps them, whatever its function does.
        """
        call, loan, entered = self._call, self.loan, []
        borrower = call.function.guest if only_read else self._guest.borrower(call)
        between = call.host.name, call.function.guest.name
        lent = self._lent(arrays, borrower, between, self._enters_as_it_is)
        if NoneType not in map(type, lent):
            return lent
        guest, device, arguments = call.function.guest, call.function.device, len(call.dtypes)
        for position, array, ready in zip(positions, arrays, lent, strict=False):
            if ready is not None:
                array = ready
            elif array is not None:
                found = owner_of(array).dtype_of(array)
                dtype: str | None = found
                if self._changes_dtypes or found in NARROWER:
                    wanted = held(found, guest)
                    if position < arguments:
                        wanted = call.crosses_as(found, call.leaf_at(position))
                    dtype = asked(found, wanted)
                if loan and dtype == found and (view := loan.to_guest(array, found)) is not None:
                    array = _announced(array, view, between) if listeners else view
                elif borrower is not None and dtype is not None:
                    array = Move(array, borrower, device, dtype, lent=True, between=between).array
                else:
                    why = "a function that could change its arguments, or keep them"
                    array = Move(array, guest, device, dtype, unshared=why, between=between).array
            entered.append(array)
        return entered

    def enter_all(self, arrays: Sequence[Array]) -> list[Array]:
        return self.enter(arrays, range(len(arrays)))

    def leave_all(
        self, arrays: Sequence[Array], places: Sequence[Place | None] = ()
    ) -> list[Array]:
        """`leave` of each. A place, if given, is where that result belongs."""
        call = self._call
        target = call.host if call.function.compiled else None
        between = call.function.guest.name, call.host.name
        results = self._lent(arrays, target, between, self._leaves_as_it_is)
        for i, (ready, place) in enumerate(itertools.zip_longest(results, places)):
            if ready is None or (place and place != (self.home, call.host.dtype_of(ready))):
                results[i] = self.leave(arrays[i], place)
        return results

    def _lent(
        self,
        arrays: Sequence[Array],
        target: Adapter | None,
        between: tuple[str, str],
        stays: Callable[[str], bool],
    ) -> list[Array]:
        """The arrays that can be lent to `target` by the quickest route, and None for the others.

        `stays` tells the dtypes that cross as they are.
        """
        if target is not None and self._is_on_cpu:
            if len(arrays) >= MANY:
                return lent_all(arrays, target, between, stays)
            if not self._changes_dtypes:
                return lent_all(arrays, target, between)
        elif target is not None and (loan := self.loan) is not None and not listeners:
            lend = loan.small_to_host if target is self._call.host else loan.small_to_guest
            return list(lend(arrays, stays))
        return [None] * len(arrays)

    def _enters_as_it_is(self, dtype: str) -> bool:
        return self._call.crosses_as(dtype) == dtype == held(dtype, self._call.function.guest)

    def _leaves_as_it_is(self, dtype: str) -> bool:
        return self._call.returns_as(dtype) == dtype

    def leave(self, array: Array, place: Place | None = None) -> Array:
        """A guest's result in the host: in the given place, or else where an output belongs."""
        if array is None:
            return None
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
        between = guest.name, call.host.name
        in_place = loan and dtype == found and device == self.home and source is guest
        if loan and in_place and (view := loan.to_host(array, dtype)) is not None:
            return _announced(array, view, between) if listeners else view
        wanted = dtype if dtype == found else asked(found, dtype)
        if call.function.compiled:  # nobody else has seen it
            return Move(array, call.host, device, wanted, lent=True, between=between).array
        unshared = None if source.immutable else "a result that the function could still hold"
        return Move(array, call.host, device, wanted, unshared=unshared).array


def on_hosts_stream(call: Call, home: str) -> AbstractContextManager[Any]:
    """On a GPU, the guest's work joins the host's queue, which orders the use of shared memory."""
    guest, device = call.function.guest, call.function.device
    place = home if device is None else guest.resolve(device)
    return NOTHING if place == "cpu" else guest.on_stream(place, call.host)


def _announced(array: Array, view: Array, between: tuple[str, str]) -> Array:
    for listener in tuple(listeners):
        listener.crossed(array, view, None, between)
    return view
