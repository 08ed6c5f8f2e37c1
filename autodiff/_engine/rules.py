"""Running a call's rules."""

from collections.abc import Sequence

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.generic import dtype_of, namespace_of
from gradbridge.autodiff._engine.graph import Node, OpNode
from gradbridge.autodiff._engine.saved import Saved
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand

_COMPLEX = frozenset(name for name, kind in KIND.items() if kind == "complex")


def run_rules(
    node: OpNode,
    saved: Saved,
    grad: Operand,
    parents: Sequence[Node | None],
    used: Operand | None = None,
) -> list[Result]:
    """The gradient for each parent, or None. It is not yet fitted, and `grad` is left unchanged.

    `Pass._differentiate` has a faster form of this, which reuses the memory of `grad`.
    """
    if (joint := node.plan.op.joint) is not None:
        given = {**saved, "grad": grad, "used": used, "ghosts": tuple(parents), "node": node}
        grads = node.adapter.placed(joint.call)(given)
        return [parent and each for parent, each in zip(parents, grads, strict=True)]
    found: list[Result] = [None] * len(parents)
    for index, rule in node.plan.rules:
        if parents[index] is None:
            continue
        if not rule.is_slope:
            given = {**saved, "grad": grad, "used": used, "ghost": parents[index]}
            found[index] = node.adapter.placed(rule.call)(given)
        else:
            found[index] = (
                grad if rule.call is None else times_slope(grad, rule.call(saved), node, False)
            )
    return found


def times_slope(grad: Tensor | Array, slope: Tensor | Array, node: OpNode, owned: bool) -> Result:
    """The gradient times a slope or a tuple of factors. An `owned` gradient is changed in place."""
    if slope is None:  # zero, even where the gradient is not finite
        return namespace_of(grad).zeros_like(grad)
    if type(slope) is tuple:
        for factor in slope:
            grad, owned = times_slope(grad, factor, node, owned), True
        return grad
    if node.dtype_name in _COMPLEX:
        if type(slope) in SCALARS:
            slope = slope.conjugate()
        elif dtype_of(slope) in _COMPLEX:
            slope = namespace_of(slope).conj(slope)
    if not owned or type(grad) is Tensor:
        return grad * slope
    grad *= slope
    return grad
