"""Telling whether a value is flat: its slope by everything that it depends on is 0.

A squared distance is flat where it is 0, and so the infinite slope of its root does not matter. A
zero gradient cannot show that: `sqrt(x) ** 2` sends one too, and its slope at 0 is 1.
"""

import heapq
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.declare import OPS
from gradbridge.autodiff._engine.graph import Node, OpNode, Read, Write
from gradbridge.autodiff._engine.passes import Pass
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._engine.transfer import TRANSFER
from gradbridge.autodiff._ops.arrays import constant, library, on_host, raw
from gradbridge.autodiff._tensor import Tensor

_REACH = 48  # in nodes. It bounds the cost where a value is not flat.


def is_flat(node: Node, where: Array) -> bool:
    """Whether a gradient for these elements dies out, in a trial pass through the last few ops."""
    seed = on_host(where).astype(float)
    seed[seed != 0] = np.random.default_rng(0).uniform(1, 2, np.count_nonzero(seed))
    trial = Pass(retain_graph=True, create_graph=False)
    trial.add(node, constant(seed, where, node.dtype_name), False)
    waiting: list[tuple[int, Any]] = [(-node.order, node)]
    for _ in range(_REACH):
        if not waiting:
            return True
        node = heapq.heappop(waiting)[1]
        grad = trial.take(node)[0]
        if grad is None or not node.adapter.xp.any(grad != 0):
            continue
        if not _is_ours(node):
            return False
        trial.add(node, node.adapter.clone(grad), True)
        try:
            trial.run([node])
        except BridgeError:
            return False
        for parent in set(node.parents) - {None, *(each for _, each in waiting)}:
            heapq.heappush(waiting, (-parent.order, parent))
    return False


def _is_ours(node: Node) -> bool:
    """Whether its rule can run twice without anyone noticing. A user's vjp might not."""
    if not isinstance(node, OpNode):
        return type(node) in (Read, Write)
    return node.plan.op is TRANSFER or OPS.get(node.plan.op.name) is node.plan.op


def unknown(x: Tensor, refuse: Callable[[], NoReturn]) -> Tensor:
    """Terms that are 0 here, and whose derivative by anything that `x` depends on is unknown."""
    zeros = library(x).zeros(x.shape, raw(x))
    return attach("an unknown term", [x], [zeros], library(x), lambda grads, ghosts: refuse())[0]
