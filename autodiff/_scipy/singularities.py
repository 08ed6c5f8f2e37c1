"""The ops in a callback's graph that can make its result jump without a decision."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradbridge.autodiff._engine.graph import Node, OpNode

# These have poles. Each saves its result, which grows without bound there.
_POLES = {"reciprocal", "tan", "solve", "inv", "pinv"}
# These have branch cuts, for complex operands. Each saves only its operand.
_CUTS = {
    "log": np.log, "log1p": np.log1p, "log2": np.log2, "log10": np.log10, "asin": np.arcsin,
    "acos": np.arccos, "atan": np.arctan, "asinh": np.arcsinh, "acosh": np.arccosh,
    "atanh": np.arctanh,
}  # fmt: skip
# These change a sign or an order, or have poles, and what they save does not show where.
_OPAQUE = {
    "eig", "eigh", "svd", "qr", "slogdet", "roots", "gamma", "beta", "digamma", "polygamma"
}  # fmt: skip


class Singularities(NamedTuple):
    """What one call's graph shows of the points where its result could jump."""

    values: np.ndarray  # each is smooth, except at a pole or a branch cut of its op
    is_opaque: bool  # an op could jump unseen, as a user's primitive or SciPy's function could
    rounding: float  # the relative change that rounding explains, in the narrowest dtype used


def singularities_of(result: Node | None, since: int) -> Singularities:
    """For the graph that leads to `result`, as far as it was recorded after the time `since`."""
    values, is_opaque, rounding = [np.zeros(0)], False, 1e-9
    for node in _recorded(result, since):
        if node.dtype_name in ("float32", "complex64", "float16"):
            rounding = max(rounding, 1e-2 if node.dtype_name == "float16" else 1e-5)
        if isinstance(node, OpNode):
            op = node.plan.op
            is_opaque |= op.name in _OPAQUE or not (op.is_built_in or op.name == "transfer")
            if op.is_built_in and (value := _singular_value(node)) is not None:
                values.append(np.ravel(value))
    return Singularities(np.concatenate(values), is_opaque, rounding)


def _recorded(result: Node | None, since: int) -> Iterator[Node]:
    pending, seen = [result], set[Node]()
    while pending:
        if (node := pending.pop()) is not None and node.order >= since and node not in seen:
            seen.add(node)
            pending += node.parents
            yield node


def _singular_value(node: OpNode) -> np.ndarray | None:
    name, saved = node.plan.op.name, node.saved or {}
    is_complex = node.dtype_name.startswith("complex")
    with np.errstate(all="ignore"):
        if name == "divide" and node.parents[1] is not None:
            return np.divide(1.0, saved["y"])
        if name == "pow" and node.parents[0] is not None:
            is_singular = is_complex or np.any(saved["y"] < 0)
            return np.power(saved["x"], saved["y"]) if is_singular else None
        if name in _POLES or (name == "sqrt" and is_complex):
            return saved.get("out")
        return _CUTS[name](saved["x"]) if is_complex and name in _CUTS else None
