"""Preparing the values that a node saved, for its rules to read."""

from typing import Any

from gradbridge.adapters._arrays.dtypes import INEXACT, NARROW
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.generic import cast
from gradbridge.autodiff._engine.graph import Node, OpNode, OutputNode
from gradbridge.autodiff._engine.op import OUT
from gradbridge.autodiff._engine.replay import Recipe, Replays
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand

Saved = dict[str, Any]


def read(node: OpNode, saved: Saved, replays: Replays, *, as_tensors: bool) -> Saved:
    """The saved values, with guards checked and recipes replayed.

    With `as_tensors` each is tracked at its own node, so that the rules can be differentiated.
    """
    for guard in node.guards:
        guard.check()
    if node.replays:
        values = replays.fetch(node.replays, node)
        saved = saved | {name: _with_replayed(saved[name], values) for name, _ in node.plan.arrays}
    if as_tensors:
        saved = saved | {name: _tracked(saved[name], node, i) for name, i in node.plan.arrays}
    return saved


def widened(node: OpNode, saved: Saved, grad: Operand) -> tuple[Saved, Any]:
    """The saved values and the gradient, with half precision in float32."""
    return saved | {name: _widen(saved[name]) for name, _ in node.plan.arrays}, _widen(grad)


def _widen(value: Tensor | Array) -> Result:
    if type(value) is tuple:
        return tuple(map(_widen, value))
    return value if type(value) in SCALARS else cast(value, "float32", only_from=NARROW)


def _with_replayed(value: object, replayed: dict[Recipe, Any]) -> Any:
    if type(value) is tuple:
        return tuple(_with_replayed(each, replayed) for each in value)
    return replayed[value] if type(value) is Recipe else value


def _tracked(value: Operand | None, node: OpNode, index: int) -> Result:
    """A saved operand or result, back in its place in the graph."""

    def tensor(data: Array, place: Node | None) -> Result:
        return data if type(data) in SCALARS else Tensor(data, node.adapter, place, node.guards)

    if type(value) is not tuple:
        return tensor(value, node if index == OUT else node.parents[index])
    if index != OUT:
        return tuple(map(tensor, value, node.parents))
    return tuple(
        tensor(data, OutputNode(data, node, ghost) if ghost.dtype_name in INEXACT else None)
        for data, ghost in zip(value, node.outputs or (), strict=True)
    )
