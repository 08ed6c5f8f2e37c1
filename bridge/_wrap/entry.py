"""Where every call of a wrapped function begins, whether Python makes it or a compiler does."""

from collections.abc import Sequence
from typing import Any

from gradbridge._wrap import dispatch, scaling
from gradbridge.adapters._arrays import nodes
from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.placement import home_of
from gradbridge.adapters._calls.skeletons import BARE
from gradbridge.adapters._contract.types import Array, Tree


class EntryPoint:
    def __init__(self, function: WrappedFunction) -> None:
        self.function = function

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
        route = scaling.call if self.function.scaled else dispatch.call
        return route(self.function, args, kwargs)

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
        return nodes.find(objects, nodes.is_array) is not None
