"""A transit to or from a GPU, or on one. It lends memory where it can, and waits seldom."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import repeat

from gradbridge.adapters._arrays.batches import crossed_in_packs
from gradbridge.adapters._arrays.loans import loan_between
from gradbridge.adapters._arrays.views import MANY
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.transit import Transit
from gradbridge.adapters._calls.types import Place
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.types import Array


class DeviceTransit(Transit):
    """It serves one pass, since its block and its loan belong to the host's current stream."""

    __slots__ = ("_packs",)

    def __init__(self, guest: Guest, call: Call, home: str) -> None:
        function = call.function
        stays = function.device is None or function.guest.resolve(function.device) == home
        loan = (
            loan_between(call.host, function.guest, home) if stays and function.compiled else None
        )
        super().__init__(guest, call, home, loan.block() if loan else on_hosts_stream(call, home))
        self.loan, self._packs = loan, _each_crossing_waits(call, home, stays=stays)

    def enter(
        self, arrays: Sequence[Array], positions: Sequence[int] = (), only_read: bool = False
    ) -> list[Array]:
        if not self._packs or len(arrays) < MANY or listeners:
            return super().enter(arrays, positions, only_read)
        call, borrower = self._call, self._borrower(only_read)
        positions = positions or range(len(arrays))
        # `dtype=` may cast an argument, but no cotangent and none of a model's statistics.
        routes = ((at < len(call.dtypes), call.leaf_at(at) in call.uncast) for at in positions)
        copies = crossed_in_packs(
            arrays, routes, lambda pack, i: self._enter(pack, positions[i], borrower)
        )
        for array, copy in zip(arrays, copies, strict=True):
            if self.loan and copy is not None:
                self.loan.note_copy(array, copy)
        self._enter_rest(arrays, positions, borrower, copies)
        return copies

    def leave(self, arrays: Sequence[Array], places: Sequence[Place] = ()) -> list[Array]:
        if not self._packs or len(arrays) < MANY or listeners:
            return super().leave(arrays, places)
        devices = self._call.host.devices()  # a pack cannot be sharded as its arrays are
        routes = (x if x[0] in devices else None for x in places) if places else repeat("outputs")
        results = crossed_in_packs(
            arrays, routes, lambda pack, i: self._leave(pack, places[i] if places else None)
        )
        self._leave_rest(arrays, places, results)
        return results


def on_hosts_stream(call: Call, home: str) -> AbstractContextManager[object]:
    """On a GPU, the guest's work joins the host's queue, which orders the use of shared memory."""
    guest, device = call.function.guest, call.function.device
    place = home if device is None else guest.resolve(device)
    return NOTHING if place == "cpu" else guest.on_stream(place, call.host)


def _each_crossing_waits(call: Call, home: str, *, stays: bool) -> bool:
    """Whether packs would save waits: for a transfer, or for a library on a stream of its own."""
    host, guest, device = call.host, call.function.guest, call.function.device
    if stays and host.streams is not None and guest.streams is not None:
        return False
    is_whole = home in host.devices() and (
        stays or guest.resolve(device or home) in guest.devices()
    )
    return is_whole and host.can_pack and guest.can_pack
