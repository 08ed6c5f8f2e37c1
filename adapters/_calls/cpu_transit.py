"""A transit on the CPU, where most arrays cross together, as NumPy views."""

import itertools
from collections.abc import Callable, Sequence
from types import NoneType

from gradbridge.adapters._arrays import views
from gradbridge.adapters._calls import weight_views
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.placement import held
from gradbridge.adapters._calls.transit import COULD_BE_CHANGED, Transit, why_result_is_copied
from gradbridge.adapters._calls.types import Place, with_replaced
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.events import announce_crossing, listeners
from gradbridge.adapters._contract.types import Array


class CpuTransit(Transit):
    """Moves the arrays of one call. It has no state, so it can serve all of that call's passes.

    Args:
        may_queue: The pass runs inside `block`, so the guest may delay its copies until it ends.
    """

    __slots__ = ("_queue",)
    is_reusable = True

    def __init__(self, guest: Guest, call: Call, may_queue: bool) -> None:
        self._queue = guest.copy_queue if may_queue else None
        super().__init__(guest, call, "cpu", self._queue)

    def enter(
        self, arrays: Sequence[Array], positions: Sequence[int] = (), only_read: bool = False
    ) -> list[Array]:
        call = self._call
        guest, borrower = call.function.guest, self._borrower(only_read)
        if borrower is None and call.host is guest:
            return super().enter(arrays, positions)
        target = borrower or guest
        is_many = len(arrays) >= views.MANY
        if not (is_many and (entered := self._with_weights(arrays, target))):
            found = views.views_of(arrays, target, self._enters_as_it_is, self._changes_dtypes)
            if borrower is not None:
                entered = views.all_lent(found, target)
            elif self._queue is None:
                entered = list(map(views.copied, found, itertools.repeat(target)))
            else:
                entered = [_copied_unless_large(each, target, self._queue.copy) for each in found]
            if listeners:
                unshared = None if borrower else COULD_BE_CHANGED
                views.announce(arrays, found, entered, target, call.inward, unshared)
        if NoneType in map(type, entered):
            self._enter_rest(arrays, positions, borrower, entered)
        return entered

    def _with_weights(self, arrays: Sequence[Array], target: Adapter) -> list[Array]:
        """For a jitted guest, its `lasting_views` of the weights and NumPy views of the rest.

        The list is empty if there are no such weights, or the guest takes no NumPy views.
        """
        call = self._call
        if target is call.function.guest or self._changes_dtypes or listeners:
            return []
        if not (lasting := weight_views.lasting_views(call, arrays)):
            return []
        entered = list(map(lasting.get, range(len(arrays))))
        rest = [i for i, each in enumerate(entered) if each is None]
        found = views.views_of([arrays[i] for i in rest], target, self._enters_as_it_is)
        return with_replaced(entered, rest, found)

    def leave(self, arrays: Sequence[Array], places: Sequence[Place] = ()) -> list[Array]:
        host = self._call.host
        if self._call.function.compiled:  # nobody else has seen its results, so they are lent
            found = views.views_of(arrays, host, self._leaves_as_it_is, self._changes_dtypes)
            results = views.all_lent(found, host)
            if listeners:
                views.announce(arrays, found, results, host, self._call.outward)
        else:
            results = self._copied_out(arrays, are_gradients=bool(places))
        if places or NoneType in map(type, results):
            self._leave_rest(arrays, places, results)
        return results

    def _copied_out(self, arrays: Sequence[Array], *, are_gradients: bool) -> list[Array]:
        """Copies of results that Python code may have kept, or None where `Move` must decide."""
        call = self._call
        host, guest = call.host, call.function.guest
        unshared = why_result_is_copied(guest, host)
        if not unshared or host is guest or any(map(guest.traced, filter(guest.owns, arrays))):
            return [None] * len(arrays)
        # The caller goes on holding outputs, to compare them with a second run's.
        may_hand_over = not listeners and (are_gradients or host.immutable or guest.immutable)
        own = self._guest.exclusive(arrays, are_gradients=are_gradients) if may_hand_over else None
        given = [own.get(i, each) for i, each in enumerate(arrays)] if own else arrays
        found = views.views_of(given, host, self._leaves_as_it_is, self._changes_dtypes)
        if own:
            return [
                _copied_unless_large(each, host, _as_it_is)
                if i in own
                else views.copied(each, host)
                for i, each in enumerate(found)
            ]
        results = list(map(views.copied, found, itertools.repeat(host)))
        if listeners:
            views.announce(arrays, found, results, host, call.outward, unshared)
        return results

    def _enters_as_it_is(self, dtype: str) -> bool:
        return self._call.crosses_as(dtype) == dtype == held(dtype, self._call.function.guest)

    def _leaves_as_it_is(self, dtype: str) -> bool:
        return self._call.returns_as(dtype) == dtype


class BufferTransit(CpuTransit):
    """Lends a program's own buffers to the guest, and asks nothing about each.

    They are compact NumPy arrays, whose dtypes `routes.py` has checked once for all runs.
    """

    __slots__ = ()

    def enter(
        self, arrays: Sequence[Array], positions: Sequence[int] = (), only_read: bool = False
    ) -> list[Array]:
        entered = self._guest.adapter.from_host_all(arrays, "cpu")
        if listeners:
            for array, lent in zip(arrays, entered, strict=True):
                announce_crossing(array, lent, None, self._call.inward)
        return entered


def _copied_unless_large(
    view: views.View, target: Adapter, take_over: Callable[[Array], Array]
) -> Array:
    """A copy by NumPy. For a large array, what `take_over` makes of the target's view of it."""
    lent = views.lent(view, target) if view is not None and view.nbytes >= views.LARGE else None
    return views.copied(view, target) if lent is None else take_over(lent)


def _as_it_is(array: Array) -> Array:
    return array
