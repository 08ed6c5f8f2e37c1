"""The short way to record an elementwise op on two of NumPy's Tensors, as `unary` does for one."""

from collections.abc import Callable
from typing import Any

from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine import findings
from gradbridge.autodiff._engine.graph import OpNode, clock
from gradbridge.autodiff._engine.op import OUT, Op
from gradbridge.autodiff._engine.record import record
from gradbridge.autodiff._engine.replay import announce_stored, is_free
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import BORROWED, Operand, Tensor

_UNCHECKED = frozenset(BORROWED)
_new: Any = object.__new__


def for_two_tensors(op: Op, general: Callable[..., Operand]) -> Callable[..., Operand]:
    """The op's function of two Tensors, which leaves all that is unusual to `general`."""
    if op.differentiable != 0b11:
        return general
    plans, forwards = op.plans, op.forwards

    def function(x: Tensor, y: Tensor) -> Operand:
        first, second = x._known_node or x._node, y._known_node or y._node
        like, modes = first or second, MODES.get()
        if like is None or not modes.grad or modes.balanced or modes.autocast or modes.packing:
            return general(x, y)
        if like.adapter is not NUMPY or (y if first else x)._adapter is not NUMPY:
            return general(x, y)
        if (guarded := x._guards + y._guards) and not _UNCHECKED.issuperset(guarded):
            return general(x, y)
        out = forwards[NUMPY](x._data, y._data)
        if out.dtype is not like.dtype:
            return record(op, (x, y), {}, out, NUMPY, (), modes)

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
            saved[name] = out if index == OUT else kept._stable() if guarded else kept._data
            if listeners and (index == OUT or not is_free(kept)):
                announce_stored(op.name, NUMPY, saved[name])
        node.holds = bool(saved)

        result = _new(Tensor)
        result._data, result._adapter, result._known_node = out, NUMPY, node
        result._guards, result._source, result._alias = (), None, None
        result._born, result._is_leaf, result._argument = node.order, False, None
        return result

    return function
