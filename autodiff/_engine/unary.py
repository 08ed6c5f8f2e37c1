"""A fast path that records a `UnaryNode`. On small arrays, it halves the cost of an op.

It does what `apply` and `record` would, with the constructors inlined.
"""

from typing import Any

import numpy as np

from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine import findings
from gradbridge.autodiff._engine.binary import for_two_arrays
from gradbridge.autodiff._engine.graph import Node, UnaryNode, clock
from gradbridge.autodiff._engine.op import OUT, Op
from gradbridge.autodiff._engine.record import record
from gradbridge.autodiff._engine.replay import announce_stored, is_free
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import BORROWED, Tensor

_DTYPES = frozenset({"float32", "float64"})
_NUMBERS = frozenset({float, int})
_ARRAYS = frozenset({Tensor, np.ndarray})
_ABSENT = object()
_new: Any = object.__new__  # an __init__ is a call, and calls are what this module saves


def with_short_path(op: Op, general: Function) -> Function:
    """The op's function: it records a UnaryNode where it can, and leaves all else to `general`."""
    count = len(op.operands)
    if op.variadic or op.defaults or op.decides or count not in (1, 2) or not op.plans[1].rules:
        return general
    # The plans for a call in which only the first operand is tracked, or only the second.
    first, second, forwards = op.plans[1], op.plans[2], op.forwards
    has_pair_path = count == 2 and (op.is_elementwise or op.name == "matmul")
    if first.slope is None and not has_pair_path:
        return general
    for_two = for_two_arrays(op, general) if has_pair_path else general
    numbers_after = _NUMBERS if count == 2 and first.slope is not None else ()
    numbers_before = _NUMBERS if second.slope is not None else ()

    def function(a: Any = _ABSENT, b: Any = _ABSENT, /, *more: object, **static: object) -> Any:
        if (kind := type(b)) in numbers_after:
            plan, x, number = first, a, b
        elif b is _ABSENT and count == 1:
            plan, x = first, a
        elif type(a) in numbers_before:
            plan, x, number = second, b, a
        elif kind in _ARRAYS and type(a) in _ARRAYS and not (more or static):
            return for_two(a, b)
        else:
            x = None
        modes = MODES.get()
        if (
            type(x) is not Tensor
            or more
            or static
            or (operand := x._known_node or x._node) is None
            or not modes.grad
            or modes.balanced
            or modes.autocast
            or modes.packing
            or ((guards := x._guards) and not (guards is BORROWED and _allocates(op, operand)))
            or (type(operand) is not UnaryNode and not _is_plain(operand))
        ):
            args = (a, b, *more) if b is not _ABSENT else () if a is _ABSENT else (a,)
            return general(*args, **static)

        data, adapter = x._data, operand.adapter
        if count == 1:
            out = forwards[adapter](data)
        elif plan is first:
            out = forwards[adapter](data, number)
        else:
            out = forwards[adapter](number, data)
        if (dtype := operand.dtype) is not out.dtype:
            return record(op, (a, b)[:count], {}, out, adapter, (), modes)

        node = _new(UnaryNode)
        node.adapter, node.device, node.shape = adapter, operand.device, operand.shape
        node.dtype, node.dtype_name = dtype, operand.dtype_name
        node.order, node.token, node.scope = clock(), None, operand.scope and adapter.scope(out)
        node.operand, node.plan, node.holds = operand, plan, False
        if listeners:
            findings.LINES[node] = findings.computed(op, (a, b)[:count], {}, out, adapter)
        saved = node.saved = {}
        for name, index in plan.arrays:
            if index == (1 if plan is first else 0):
                saved[name] = number
            else:
                saved[name] = out if index == OUT else x._stable() if guards else data
                node.holds = True
                if listeners and (index == OUT or not is_free(x)):
                    announce_stored(op.name, adapter, saved[name])

        result = _new(Tensor)
        result._data, result._adapter, result._known_node = out, adapter, node
        result._guards, result._source, result._alias = (), None, None
        result._created_at, result._is_leaf, result._argument = node.order, False, None
        return result

    return function


def _is_plain(node: Node) -> bool:
    """Whether an elementwise op on this node can be a UnaryNode."""
    return node.dtype_name in _DTYPES and not node.adapter.computes_in_numpy


def _allocates(op: Op, node: Node) -> bool:
    """Whether the result is sure to have memory of its own, and so needs no guards."""
    return op.is_elementwise and node.adapter is NUMPY
