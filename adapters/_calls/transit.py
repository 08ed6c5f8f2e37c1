"""The arrays of one run of a foreign step, on their way into the guest and back out."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import NoneType

from gradbridge.adapters._arrays.batches import crossed_in_packs
from gradbridge.adapters._arrays.dtypes import NARROWER
from gradbridge.adapters._arrays.loans import Loan, loan_between
from gradbridge.adapters._arrays.move import Move, move_all
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.placement import asked, held
from gradbridge.adapters._calls.types import NOTHING, Place
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array

_COULD_BE_CHANGED = "a function that could change its arguments, or keep them"
_MANY = 8  # the fewest arrays for which packing and splitting them saves time


class Transit:
    """One pass, forward or backward. All of it must run inside `block`.

    Most arrays cross together, by `move_all` or in packs. The rest go one by one. On the
    CPU a transit has no state, so it can serve any number of passes.

    Args:
        home: The host's device, where the outputs go.
        on_stream: The caller has already put the guest on the host's stream.
    """

    __slots__ = (
        "_call", "_changes_dtypes", "_guest", "_inward", "_outward", "_packs", "_queue", "block",
        "home", "is_on_cpu", "loan",
    )  # fmt: skip

    def __init__(self, guest: Guest, call: Call, home: str, *, on_stream: bool = False) -> None:
        function = call.function
        self._guest, self._call, self.home = guest, call, home
        self._changes_dtypes = call.changes_dtypes
        self._inward = call.host.name, function.guest.name  # the libraries, for `gb.trace`
        self._outward = self._inward[::-1]
        self.loan: Loan | None = None  # for a fixed program on the GPU of its arguments
        self.block: AbstractContextManager[object] = NOTHING
        self._packs = False  # small arrays share a crossing
        self.is_on_cpu = home == "cpu" and function.device is None
        self._queue = guest.copy_queue if self.is_on_cpu and not on_stream else None
        if self._queue is not None:
            self.block = self._queue
        elif not (self.is_on_cpu or on_stream):
            stays = function.device is None or function.guest.resolve(function.device) == home
            if stays and function.compiled:
                self.loan = loan_between(call.host, function.guest, home)
            self.block = self.loan.block() if self.loan else on_hosts_stream(call, home)
            self._packs = _each_crossing_waits(call, home, stays=stays)

    def enter(
        self, arrays: Sequence[Array], positions: Sequence[int] = (), only_read: bool = False
    ) -> list[Array]:
        """The arrays in the guest.

        Args:
            positions: Where each stands among the step's inputs. By default, they are all there.
            only_read: The guest neither writes nor keeps them, whatever its function does.
        """
        guest = self._call.function.guest
        borrower = guest if only_read else self._guest.borrower(self._call)
        if self.is_on_cpu:
            entered = move_all(
                arrays,
                borrower or guest,
                self._inward,
                self._enters_as_it_is,
                unshared=None if borrower else _COULD_BE_CHANGED,
                casts=self._changes_dtypes,
                queue=self._queue.copy if self._queue and not borrower else None,
            )
        elif self._packs and len(arrays) >= _MANY and not listeners:
            entered = self._enter_in_packs(arrays, positions or range(len(arrays)), borrower)
        else:
            entered = [None] * len(arrays)
        if NoneType in map(type, entered):
            for i, array in enumerate(arrays):
                if entered[i] is None and array is not None:
                    entered[i] = self._enter(array, positions[i] if positions else i, borrower)
        return entered

    def _enter_in_packs(
        self, arrays: Sequence[Array], positions: Sequence[int], borrower: Adapter | None
    ) -> list[Array]:
        call = self._call
        routes = ((at < len(call.dtypes), call.leaf_at(at) in call.uncast) for at in positions)
        copies = crossed_in_packs(
            arrays, routes, lambda x, i: self._enter(x, positions[i], borrower)
        )
        for array, copy in zip(arrays, copies, strict=True):
            if self.loan and copy is not None:
                self.loan.note_copy(array, copy)
        return copies

    def _leave_in_packs(
        self, arrays: Sequence[Array], places: Sequence[Place | None]
    ) -> list[Array]:
        devices = self._call.host.devices()  # a pack cannot be sharded as its arrays are
        routes = (() if x is None else x if x[0] in devices else None for x in places)
        return crossed_in_packs(arrays, routes, lambda pack, i: self._leave(pack, places[i]))

    def _enter(self, array: Array, position: int, borrower: Adapter | None) -> Array:
        call, loan, between = self._call, self.loan, self._inward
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
        return Move(array, guest, device, dtype, unshared=_COULD_BE_CHANGED, between=between).array

    def leave(self, arrays: Sequence[Array], places: Sequence[Place] = ()) -> list[Array]:
        """The guest's results in the host: in these places, or else where outputs belong."""
        call = self._call
        host, guest = call.host, call.function.guest
        unshared = None if call.function.compiled else _why_copied(guest, host)
        if self.is_on_cpu and (
            call.function.compiled
            or (unshared and not any(map(guest.traced, filter(guest.owns, arrays))))
        ):
            # The caller goes on holding outputs, to compare them with a second run's.
            may_hand_over = unshared and (places or host.immutable or guest.immutable)
            own = may_hand_over and not listeners and self._guest.exclusive(arrays)
            results = move_all(
                [own.get(i, each) for i, each in enumerate(arrays)] if own else arrays,
                host,
                self._outward,
                self._leaves_as_it_is,
                unshared=unshared,
                casts=self._changes_dtypes,
                exclusive=own or (),
            )
        elif self._packs and len(arrays) >= _MANY and not listeners:
            results = self._leave_in_packs(arrays, places or [None] * len(arrays))
        else:
            results = [None] * len(arrays)
        if places or NoneType in map(type, results):
            for i, (ready, place) in enumerate(itertools.zip_longest(results, places)):
                if ready is None or (place and place != (self.home, host.dtype_of(ready))):
                    results[i] = None if arrays[i] is None else self._leave(arrays[i], place)
        return results

    def _enters_as_it_is(self, dtype: str) -> bool:
        return self._call.crosses_as(dtype) == dtype == held(dtype, self._call.function.guest)

    def _leaves_as_it_is(self, dtype: str) -> bool:
        return self._call.returns_as(dtype) == dtype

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
        between = self._outward
        in_place = loan and dtype == found and device == self.home and source is guest
        if loan and in_place and (view := loan.to_host(array, dtype)) is not None:
            return _announced(array, view, between) if listeners else view
        wanted = dtype if dtype == found else asked(found, dtype)
        if call.function.compiled:  # nobody else has seen it
            return Move(array, call.host, device, wanted, lent=True, between=between).array
        return Move(array, call.host, device, wanted, unshared=_why_copied(source, call.host)).array


def _each_crossing_waits(call: Call, home: str, *, stays: bool) -> bool:
    """Whether packs would save waits: for a transfer, or for a library on a stream of its own."""
    host, guest, device = call.host, call.function.guest, call.function.device
    if stays and host.streams is not None and guest.streams is not None:
        return False
    is_whole = home in host.devices() and (
        stays or guest.resolve(device or home) in guest.devices()
    )
    return is_whole and host.can_pack and guest.can_pack


def _why_copied(source: Adapter, host: Adapter) -> str | None:
    """Why the host may not share the memory of a result, if it may not."""
    if not source.immutable:
        return "a result that the function could still hold"
    return None if host.honours_read_only else "read-only memory"


def on_hosts_stream(call: Call, home: str) -> AbstractContextManager[object]:
    """On a GPU, the guest's work joins the host's queue, which orders the use of shared memory."""
    guest, device = call.function.guest, call.function.device
    place = home if device is None else guest.resolve(device)
    return NOTHING if place == "cpu" else guest.on_stream(place, call.host)


def _announced(array: Array, view: Array, between: tuple[str, str]) -> Array:
    for listener in tuple(listeners):
        listener.crossed(array, view, None, between)
    return view
