"""The short way to record a `UnaryNode`. On small arrays, it halves the cost of an op."""

from collections.abc import Callable
from typing import Any

from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine.binary import for_two_tensors
from gradbridge.autodiff._engine.graph import UnaryNode, clock
from gradbridge.autodiff._engine.op import OUT, Op
from gradbridge.autodiff._engine.record import record
from gradbridge.autodiff._engine.replay import announce_stored, is_free
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import BORROWED, Tensor
from gradbridge.autodiff._writes.scope import CURRENT

_DTYPES = frozenset({"float32", "float64"})
_NUMBERS = frozenset({float, int})
_new: Any = object.__new__  # an __init__ is a call, and calls are what this module saves


def with_short_path(op: Op, general: Callable[..., Any]) -> Callable[..., Any]:
    """The op's function: it records a UnaryNode where it can, and leaves all else to `general`."""
    count = len(op.operands)
    if op.variadic or op.defaults or count not in (1, 2) or not op.plans[1].rules:
        return general
    first, second, forwards = op.plans[1], op.plans[2], op.forwards
    if first.slope is None and not (count == 2 and op.is_elementwise):
        return general
    for_two = for_two_tensors(op, general) if op.is_elementwise else general
    allocates = op.is_elementwise  # in NumPy, so that its result needs no guards
    numbers_after = _NUMBERS if first.slope is not None else ()
    numbers_before = _NUMBERS if second.slope is not None else ()

    def function(*args: Any, **static: Any) -> Any:
        if static or len(args) != count:
            return general(*args, **static)
        x = number = args[0]
        if count == 1:
            plan = first
        elif (kind := type(args[1])) in numbers_after:
            plan, number = first, args[1]
        elif type(number) in numbers_before:
            plan, x = second, args[1]
        elif kind is Tensor and type(x) is Tensor:
            return for_two(x, args[1])
        else:
            return general(*args)
        if type(x) is not Tensor or (operand := x._node) is None:
            return general(*args)
        if (guards := x._guards) and not (guards is BORROWED and x._adapter is NUMPY and allocates):
            return general(*args)
        modes = MODES.get()
        if not modes.grad or modes.balanced or modes.autocast:
            return general(*args)
        if type(operand) is not UnaryNode and (
            operand.scope or operand.dtype_name not in _DTYPES or x._adapter.computes_in_numpy
        ):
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
                saved[name] = out if index == OUT else x._stable() if guards else data
                node.holds = True
                if listeners and (index == OUT or not is_free(x)):
                    announce_stored(op.name, adapter, saved[name])

        result = _new(Tensor)
        result._data, result._adapter, result._node = out, adapter, node
        result._guards, result._source, result._alias = (), None, None
        result._scope = CURRENT.get() or x._scope
        return result

    return function
