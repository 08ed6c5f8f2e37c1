"""A fast forward mode for purely elementwise functions, such as the model of a curve fit.

The Jacobian of a real, elementwise op is diagonal, and so is its own transpose. The op's rules
therefore carry a tangent forward just as they carry a gradient back, with no recorded pass.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.backward import nodes_of
from gradbridge.autodiff._engine.graph import Node, OpNode, Read
from gradbridge.autodiff._engine.op import Rule
from gradbridge.autodiff._tensor import is_tracked
from gradbridge.autodiff._transforms.run import Run

_PLAIN = (np.ndarray, np.float32, np.float64, bool, int, float)


def is_diagonal(run: Run) -> bool:
    """Whether the run only reads from its arguments, and computes elementwise in NumPy's floats."""

    def is_real(node: Node) -> bool:
        return node.adapter is NUMPY and node.dtype_name in ("float32", "float64")

    def follows(node: Node) -> bool:
        if type(node) is Read:
            return node.place.window is None and not node.place.gathers
        if not isinstance(node, OpNode) or node.saved is None or node.replays or node.guards:
            return False
        op, rules = node.plan.op, node.plan.rules
        elementwise = op._forward is None or all(rule.is_slope for _, rule in rules)
        return (
            elementwise and op.joint is None and all(type(x) in _PLAIN for x in node.saved.values())
        )

    inputs = all(map(is_real, nodes_of(run.inputs)))
    return inputs and all(is_real(node) and follows(node) for node in run.route.nodes)


def push(run: Run, columns: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """For each list of a tangent per input, a tangent per output. None stands for zeros."""
    found: list[dict[Node | None, Array]] = [
        {x._node: tangent for x, tangent in zip(run.inputs, column, strict=True)}
        for column in columns
    ]
    with np.errstate(all="ignore"):
        for node in reversed(run.route.nodes):
            if isinstance(node, Read):
                for tangents in found:
                    whole = tangents.get(node.parents[0])
                    if whole is not None and (part := whole[node.place.key]).any():
                        tangents[node] = part
            elif isinstance(node, OpNode):
                for index, rule in node.plan.rules:
                    _carry(node, node.parents[index], rule, found)
    return [[x.get(y._node) if is_tracked(y) else None for y in run.outputs] for x in found]


def _carry(node: Any, parent: Any, rule: Rule, found: list[dict[Node | None, Array]]) -> None:
    """Add what one operand's tangents give to the node's."""
    reached = [tangents for tangents in found if tangents.get(parent) is not None]
    slope = rule.call(node.saved) if reached and rule.is_slope and rule.call else ()
    for tangents in reached if slope is not None else ():
        tangent = tangents[parent]
        if rule.is_slope:
            for factor in slope if type(slope) is tuple else [slope]:
                tangent = tangent * factor
        else:
            given = {"grad": np.broadcast_to(tangent, node.shape), "ghost": parent}
            tangent = rule.call(node.saved | given)
        if tangent.shape != node.shape or tangent.dtype != node.dtype:
            tangent = np.broadcast_to(tangent, node.shape).astype(node.dtype)
        tangents[node] = tangent if node not in tangents else tangents[node] + tangent
