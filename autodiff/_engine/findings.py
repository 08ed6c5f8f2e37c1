"""Reporting to `gb.trace` the ops that make a NaN, overflow or underflow.

These functions are called only while a trace is listening.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.graph import Node, OpNode
from gradbridge.autodiff._engine.op import Op
from gradbridge.autodiff._tensor import data_of
from gradbridge.autodiff._types import Operand

LINES: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()  # of each forward call
_rule = threading.local()  # `clean`: the gradient that the running rule was given had no NaN


def computed(
    op: Op,
    args: Sequence[Operand],
    static: dict[str, Any],
    out: Array | tuple[Array, ...],
    adapter: Adapter,
) -> str:
    """Report a NaN or a loss of range in an op's result. Returns the user's line for the op."""
    line = events.users_line()
    if events.IN_BACKWARD.get():  # part of a rule, whose result is checked as a whole
        return line
    # A cast's NaN is an overflow, which its crossing reports.
    if op.name != "transfer" and (count := _count_nans(out)) and not _count_nans(tuple(args)):
        for listener in tuple(events.listeners):
            listener.made_nan(events.Site("forward", op.name, line), count)
    if op.is_built_in and type(out) is not tuple and adapter.dtype_of(out) in events.SHORT_RANGE:
        values = [data_of(each) for each in args]
        widened = [adapter.cast(x, "float32") if _has_short_range(x) else x for x in values]
        with np.errstate(all="ignore"):
            exact = op.forwards[adapter](*widened, **static)
        for listener in tuple(events.listeners):
            listener.narrowed(events.Site("forward", op.name, line), exact, out)
    return line


def received(grad: Operand) -> None:
    """Note whether the gradient that a node's rules are about to get is free of NaN."""
    _rule.clean = not _count_nans(grad)


def sent(node: OpNode, grad: Operand) -> None:
    """Report a rule that was given a gradient without NaN, and returned `grad` with one."""
    if getattr(_rule, "clean", False) and (count := _count_nans(grad)):
        _rule.clean = False
        for listener in tuple(events.listeners):
            listener.made_nan(_site(node), count)


def rounded(node: OpNode, exact: Operand, result: Operand) -> None:
    """Report what a rule's `result` lost, against the `exact` value in a wider dtype."""
    arrays = [data_of(each) for each in (exact, result)]
    for listener in tuple(events.listeners):
        listener.narrowed(_site(node), *arrays)


def _site(node: OpNode) -> events.Site:
    return events.Site("backward", node.plan.op.name, LINES.get(node, ""))


def _has_short_range(value: Array) -> bool:
    """Whether this is an array of float16 or float8, which overflow easily."""
    return (owner := adapter_of(value)) is not None and owner.dtype_of(value) in events.SHORT_RANGE


def _count_nans(value: Operand) -> int:
    if isinstance(value, tuple):
        return sum(map(_count_nans, value))
    data = data_of(value)
    if (owner := adapter_of(data)) is None:
        return int(isinstance(data, float | complex) and data != data)
    if owner.dtype_of(data) not in INEXACT:
        return 0
    data = owner.cast(data, "float32") if _has_short_range(data) else data
    return int(owner.xp.count_nonzero(owner.xp.isnan(data)))
