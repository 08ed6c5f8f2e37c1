"""Where every call of a wrapped function begins, whether Python makes it or a compiler does."""

from collections.abc import Sequence
from typing import Any

from gradbridge._wrap import dispatch, scaling
from gradbridge._wrap.state import to_store
from gradbridge.adapters._arrays import edits, leaf_kinds, nodes
from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.placement import home_of
from gradbridge.adapters._calls.skeletons import BARE
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array, Tree


class EntryPoint:
    def __init__(self, function: WrappedFunction) -> None:
        self.function = function
        self._outcome = scaling.outcome if function.scaled else dispatch.outcome

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
        return edits.apply(self._outcome(self.function, args, kwargs), (args, kwargs), to_store)

    def without_edits(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
        """The call for a compiler, whose own copy of the arguments no edit must be left in."""
        outcome = self._outcome(self.function, args, kwargs)
        if type(outcome) is edits.Edited and edits.has_changes(outcome):
            raise BridgeRuntimeError(
                f"{self.function.name} makes {outcome.plan}, which a compiled graph cannot. Return "
                "the new values, or allow a graph break."
            )
        return edits.apply(outcome, (args, kwargs), to_store)

    def placed(self, given: Sequence[Array], array: Array, leaving: bool) -> Array:
        """An argument or a result, where it belongs in a call with the guest's own arrays."""
        adapter = self.function.guest
        call = Call(self.function, adapter, BARE, list(map(adapter.dtype_of, given)))
        found = adapter.dtype_of(array)
        if leaving:
            home = home_of(list(map(adapter.device_of, given)))
            return adapter.move_natively(array, home, call.returns_as(found))
        device = call.device_for(adapter.device_of(array))
        moved = adapter.move_natively(array, device, call.arrives_as(found))
        return dispatch.guest_of(adapter).shield(moved)

    def holds_arrays(self, objects: Sequence[object]) -> bool:
        return nodes.find(objects, leaf_kinds.is_array) is not None
