"""The short way to record a `UnaryNode`. On small arrays, it halves the cost of an op."""

from collections.abc import Callable
from typing import Any

from gradbridge.adapters._contract.events import listeners
from gradbridge.autodiff._engine.graph import UnaryNode, clock
from gradbridge.autodiff._engine.op import OUT, Op
from gradbridge.autodiff._engine.record import record
from gradbridge.autodiff._engine.replay import announce_stored, is_free
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.scope import CURRENT

_DTYPES = frozenset({"float32", "float64"})
_NUMBERS = frozenset({float, int})
_new: Any = object.__new__  # an __init__ is a call, and calls are what this module saves


def with_short_path(op: Op, general: Callable[..., Any]) -> Callable[..., Any]:
    """The op's function: it records a UnaryNode where it can, and leaves all else to `general`."""
    count = len(op.operands)
    if op.variadic or op.defaults or count not in (1, 2) or op.plans[1].slope is None:
        return general
    first, second, forwards = op.plans[1], op.plans[2], op.forwards

    def function(*args: Any, **static: Any) -> Any:
        if static or len(args) != count:
            return general(*args, **static)
        x = number = args[0]
        if count == 1:
            plan = first
        elif type(args[1]) in _NUMBERS:
            plan, number = first, args[1]
        elif type(number) in _NUMBERS and second.slope is not None:
            plan, x = second, args[1]
        else:
            return general(*args)
        if type(x) is not Tensor or (operand := x._node) is None or x._guards:
            return general(*args)
        modes = MODES.get()
        if not modes.grad or modes.balanced or modes.autocast:
            return general(*args)
        if type(operand) is not UnaryNode and (operand.scope or operand.dtype_name not in _DTYPES):
            return general(*args)

        data, adapter = x._data, x._adapter
        parents: tuple[Any, ...]
        if count == 1:
            out, parents = forwards[adapter](data), (operand,)
        elif plan is first:
            out, parents = forwards[adapter](data, number), (operand, None)
        else:
            out, parents = forwards[adapter](number, data), (None, operand)
        if out.dtype is not operand.dtype:
            return record(op, args, {}, out, adapter, (), modes)

        node = _new(UnaryNode)
        node.adapter, node.device, node.shape = adapter, operand.device, operand.shape
        node.dtype, node.dtype_name = operand.dtype, operand.dtype_name
        node.parents, node.order, node.token = parents, clock(), None
        node.operand, node.plan, node.holds = operand, plan, False
        saved = node.saved = {}
        for name, index in plan.arrays:
            if index != OUT and parents[index] is None:
                saved[name] = number
            else:
                saved[name], node.holds = out if index == OUT else data, True
                if listeners and (index == OUT or not is_free(x)):
                    announce_stored(op.name, adapter, saved[name])

        result = _new(Tensor)
        result._data, result._adapter, result._node = out, adapter, node
        result._guards, result._source, result._scope = (), None, CURRENT.get()
        result._alias = None
        return result

    return function
