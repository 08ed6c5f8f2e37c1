"""A wrapped call whose host scales the gradient on its way in, and undoes that on its way out."""

from collections.abc import Sequence
from typing import Any

from gradbridge._wrap import arguments, dispatch
from gradbridge._wrap.direct import library_of
from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._steps.calls import LONE, Skeleton, WrappedFunction
from gradbridge.autodiff._interop import scaling
from gradbridge.autodiff._tensor import Operand, Tensor


def call(function: WrappedFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
    leaves, structure = arguments.flatten(function, args, kwargs)
    host, slots = dispatch.choose_host(leaves, function.guest.adapter)
    if host is None:
        return function.fn(*args, **kwargs)
    given, result = Skeleton.of(structure, leaves, slots), LONE

    def stage(*arrays: Operand) -> list[Operand]:
        nonlocal result
        leaves, structure = trees.flatten(dispatch.call(function, *given.fill(arrays)))
        slots = [i for i, leaf in enumerate(leaves) if library_of(leaf) is host]
        result = Skeleton.of(structure, leaves, slots)
        return [leaves[i] for i in slots]

    arrays = [leaves[i] for i in slots]
    if Tensor in map(type, arrays) or host.host() is None:
        outputs = scaling.scale_gradients(stage, arrays)
    else:
        outputs = host.scale_gradients(stage, arrays, native=function.guest.adapter is host)
    return result.fill(outputs)
