"""A wrapped call whose host scales the gradient on its way in, and undoes that on its way out."""

from collections.abc import Sequence
from typing import Any

from gradbridge._wrap import arguments, dispatch
from gradbridge._wrap.direct import library_of
from gradbridge.adapters._arrays import trees
from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.skeletons import BARE, Skeleton
from gradbridge.adapters._contract.types import Array, Tree
from gradbridge.autodiff._tensor import Tensor


def outcome(function: WrappedFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
    """As `dispatch.outcome`. What the function stores in its arguments is scaled like a result."""
    leaves, structure = arguments.flatten(function, dispatch.guest_of(function.guest), args, kwargs)
    library, slots = dispatch.choose_host(leaves, function.guest)
    arrays = [leaves[i] for i in slots]
    host = None if library is None else dispatch.host_of(library, Tensor in map(type, arrays))
    if host is None or not host.scales_stages:  # the foreign step then does the scaling
        return dispatch.outcome(function, args, kwargs)
    given, result = Skeleton.of(structure, leaves, slots), BARE

    def stage(*arrays: Array) -> list[Array]:
        nonlocal result
        found = dispatch.outcome(function, *given.fill(arrays))
        leaves, structure = trees.flatten(found, opens_sparse=True)
        slots = [i for i, leaf in enumerate(leaves) if library_of(leaf) is library]
        result = Skeleton.of(structure, leaves, slots)
        return [leaves[i] for i in slots]

    outputs = host.scale_stage(Call(function, host.adapter, given, ()), stage, arrays)
    return result.fill(outputs)
