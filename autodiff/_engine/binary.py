"""A fast path that records an elementwise op or `matmul` on two NumPy arrays.

It does what `apply` and `record` would, with the constructors inlined. On small arrays, Python's
calls are most of an op's cost.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT, NARROW
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine import findings
from gradbridge.autodiff._engine.graph import OpNode, clock
from gradbridge.autodiff._engine.op import OUT, Op
from gradbridge.autodiff._engine.operands import as_operand_of
from gradbridge.autodiff._engine.record import record
from gradbridge.autodiff._engine.replay import announce_stored, is_free
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import BORROWED, Result, Tensor

_UNCHECKED = frozenset(BORROWED)
_new: Any = object.__new__


def for_two_arrays(op: Op, general: Callable[..., Result]) -> Callable[..., Result]:
    """The op's function of two Tensors, or of a Tensor and an `np.ndarray`.

    It calls `general` for any other library, dtype or mode.
    """
    if op.differentiable != 0b11:  # both operands must have a rule
        return general
    plans, forwards = op.plans, op.forwards if op.is_elementwise else {NUMPY: np.matmul}
    dtypes = INEXACT if op.is_elementwise else INEXACT - NARROW

    def function(x: Tensor | Array, y: Tensor | Array) -> Result:
        if type(x) is Tensor:
            first, left, guarded = x._known_node or x._node, x._data, x._guards
        else:
            first, left, guarded = None, x, BORROWED
        if type(y) is Tensor:
            second, right, guarded = y._known_node or y._node, y._data, guarded + y._guards
        else:
            second, right, guarded = None, y, guarded + BORROWED
        like, modes = first or second, MODES.get()
        if like is None or not modes.grad or modes.balanced or modes.autocast or modes.packing:
            return general(x, y)
        if like.adapter is not NUMPY or like.dtype_name not in dtypes:
            return general(x, y)
        if type(other := y if first else x) is not Tensor:
            if other.dtype is not like.dtype or listeners:
                return general(x, y)
        elif other._adapter is not NUMPY or (
            left.dtype is not right.dtype and not op.is_elementwise
        ):
            return general(x, y)
        if guarded and not _UNCHECKED.issuperset(guarded):
            return general(x, y)
        out = forwards[NUMPY](left, right)
        if out.dtype is not like.dtype:
            operands = [as_operand_of(each, x if first else y, op.name) for each in (x, y)]
            return record(op, operands, {}, out, NUMPY, (), modes)

        node = _new(OpNode)
        node.adapter, node.device, node.scope, node.shape = NUMPY, like.device, None, out.shape
        node.dtype, node.dtype_name = like.dtype, like.dtype_name
        node.parents, node.order, node.token = (first, second), clock(), None
        plan = node.plan = plans[3 if first and second else 1 if first else 2]
        node.guards, node.replays, node.outputs, node.result = (), (), None, None
        if listeners:
            findings.LINES[node] = findings.computed(op, (x, y), {}, out, NUMPY)
        saved = node.saved = {}
        for name, index in plan.arrays:
            kept = y if index == 1 else x
            if index == OUT:
                saved[name] = out
            elif type(kept) is Tensor:
                saved[name] = kept._stable() if guarded else kept._data
            else:
                saved[name] = kept.copy("K")  # its owner may write to it
            if listeners and (index == OUT or not is_free(kept)):
                announce_stored(op.name, NUMPY, saved[name])
        node.holds = bool(saved)

        result = _new(Tensor)
        result._data, result._adapter, result._known_node = out, NUMPY, node
        result._guards, result._source, result._alias = (), None, None
        result._created_at, result._is_leaf, result._argument = node.order, False, None
        return result

    return function
