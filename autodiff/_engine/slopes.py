"""Asking, during forward, whether a tracked value changes with the values that it came from."""

import heapq
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.graph import Node
from gradbridge.autodiff._tensor import Tensor

FLAT = 1e-7  # a relative slope below this is rounding, or what is left of an iteration


def moves(tensors: Sequence[Tensor], size: float) -> bool:
    """Whether one tracked Tensor, or the difference of two, has a slope along a random direction.

    `size` is that of the values, beside which the slope may be rounding.
    """
    roots = [node for each in tensors if (node := each._node) is not None]
    weights = np.asarray(np.random.default_rng(0).uniform(1, 2, tensors[0].shape))
    with _modes.changed(grad=False):
        seeds = [sign * weights + 0 * x.detach() for sign, x in zip((1, -1), tensors, strict=False)]
    ends = list(map(backward.placeholder_at, sources_of(roots, meet=len(roots) > 1)))
    found = backward.gradients(list(tensors), seeds, ends, retain_graph=True, create_graph=False)
    return any(x is not None and bool((abs(x) > FLAT * (size or 1)).any()) for x in found)


def check_dropped(zeros: object, whole: np.ndarray, function: str) -> None:
    """Raise if a function drops a part of `whole` that is zero only at this very point."""
    if type(zeros) is not Tensor or zeros._node is None or not _modes.MODES.get().grad:
        return
    if zeros.size and moves([zeros], float(np.abs(whole).max())):
        raise BridgeTypeError(
            f"{function} drops a tracked value because it is zero, which would lose its gradient. "
            "Start that value a little off zero, or detach it."
        )


def sources_of(roots: list[Node], *, meet: bool) -> list[Node]:
    """The nodes that the roots start from. With `meet`, the one in which all paths meet, if any."""
    pending, seen = [(-each.order, each) for each in set(roots)], set(roots)
    heapq.heapify(pending)
    sources: list[Node] = []
    while pending:
        node = heapq.heappop(pending)[1]
        if not any(node.parents) or (meet and not pending and not sources):
            sources.append(node)
            continue
        for parent in set(filter(None, node.parents)) - seen:
            seen.add(parent)
            heapq.heappush(pending, (-parent.order, parent))
    return sources
