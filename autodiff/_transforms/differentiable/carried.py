"""Tracked values that a buffer carries from one wrapped call to the next, as plain numbers.

Until a backward has run, both calls may lie in one graph, from which that path would be missing.
Scratch memory is harmless, and only a gradient tells the two apart. So backward is what refuses.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine.graph import clock
from gradbridge.autodiff._engine.passes import Pass
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._transforms.differentiable import reach
from gradbridge.autodiff._transforms.differentiable.buffers import Buffer, Value, make_buffer


class _Carried(NamedTuple):
    root: weakref.ref[np.ndarray]
    values: np.ndarray  # as the call left them, and NaN where it changed nothing
    since: int

    def still_in(self, root: np.ndarray) -> np.ndarray:
        return root == np.resize(self.values, root.shape)  # its shape can be assigned


_carried: dict[int, _Carried] = {}  # by the id of the root


def note(buffer: Buffer) -> None:
    """Remember what a wrapped call has left in a buffer that it has just released."""
    if (root := buffer.root()) is None or root.dtype != buffer.initial.dtype:
        return
    key, changed = id(root), root != buffer.initial.reshape(root.shape)
    if earlier := _pending(key):
        changed |= earlier.still_in(root)
    alive = weakref.ref(root, lambda _: _carried.pop(key, None))
    _carried[key] = _Carried(alive, np.where(changed, root, np.nan), clock())


def guard(reachable: Value, arguments: Sequence[Tensor]) -> None:
    """Have backward raise if a gradient reaches what an earlier call left within reach."""
    tracked = [each for each in arguments if each.requires_grad]
    if not tracked or not any(map(_pending, list(_carried))):
        return
    found = itertools.islice(reach.references([reachable]), reach.LOOKED_AT)
    roots = (NUMPY.root(each) for each, _ in found if type(each) is np.ndarray)
    for key, root in {id(each): each for each in roots}.items():
        if (earlier := _pending(key)) and root.flags.writeable:
            _guard(root, earlier.still_in(root), tracked)


def _pending(key: int) -> _Carried | None:
    carried = _carried.get(key)
    return carried if carried is not None and carried.since > Pass.latest else None


def _guard(root: np.ndarray, carried: np.ndarray, tracked: Sequence[Tensor]) -> None:
    def refuse(grads: Sequence[Operand], ghosts: Sequence[object]) -> list[None]:
        grad = grads[0]._checked() if type(grads[0]) is Tensor else grads[0]
        if (abs(grad[carried]) > 0).any():
            raise BridgeRuntimeError(
                "A wrapped function read tracked values that an earlier call had left in a plain "
                f"array of shape {carried.shape}, and no gradient can pass that way. Pass the "
                "state in and return it, or put the loop inside the function. If it is meant as a "
                "constant, replace the array by its copy() between the calls."
            )
        return [None] * len(ghosts)

    if carried.any():
        (values,) = attach("carried", tracked, [root.copy()], NUMPY, refuse)
        make_buffer(root)[...] = values
