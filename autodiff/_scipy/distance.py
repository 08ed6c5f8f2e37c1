"""`scipy.spatial.distance`. Where two points coincide, their distance has a gradient of zero."""

from collections.abc import Mapping

import numpy as np
from scipy.spatial import distance

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating, is_complex
from gradbridge.autodiff._ops.indexing import scatter_add
from gradbridge.autodiff._scipy.mechanisms import formula, host_op, rearranged
from gradbridge.autodiff._scipy.registry import SciPyCall
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, is_tracked, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand

_POWERS = {"euclidean": 2, "seuclidean": 2, "mahalanobis": 2, "cityblock": 1, "chebyshev": np.inf}
_METRICS = (*_POWERS, "sqeuclidean", "minkowski", "cosine", "correlation")


def _squared_distances_grad(weights: Dense, x: Dense, y: Dense, squares: Operand) -> Dense:
    """The gradient of `x`: the sum over j of `2 * weights[i, j] * (x[i] - y[j])`.

    A matrix product gives it without an array of all the differences. But that cancels for two
    points that are close together and far from the centre, so those few pairs are subtracted
    directly.
    """
    centre = plain(y).mean(0, float) if len(y) else 0
    radii = np.sum(np.square(plain(x) - centre), 1, keepdims=True)
    close = np.ascontiguousarray(plain(squares) < 1e-8 * radii)
    rows, columns = np.unravel_index(np.flatnonzero(close), close.shape)
    if type(weights) is not Tensor:  # as for the diagonal of pdist, there is often nothing to do
        weighted = weights[rows, columns] != 0
        rows, columns = rows[weighted], columns[weighted]
    close_terms = weights[rows, columns][:, None] * (x[rows] - y[columns])
    weights = xp.where(close, 0.0, weights) if len(rows) else weights
    far = xp.sum(weights, 1, keepdims=True) * (x - centre) - weights @ (y - centre)
    return 2 * (far + scatter_add(close_terms, (rows,), x.shape))


@host_op(
    x=lambda grad, x, y, out: _squared_distances_grad(grad, x, y, out),
    y=lambda grad, x, y, out: _squared_distances_grad(grad.T, y, x, out.T),
)
def _squares(x: np.ndarray, y: np.ndarray, /) -> np.ndarray:
    return distance.cdist(x, y, "sqeuclidean")


def _root(total: Operand, power: float) -> Dense:
    """`total ** (1 / power)`, with a gradient of 0 where `total` is 0."""
    zero = plain(total) <= 0
    return xp.where(zero, 0.0, xp.where(zero, 1.0, total) ** (1 / power))


def _all_pairs(
    call: SciPyCall, x: Dense, y: Dense, metric: str, options: Mapping[str, SciPyValue]
) -> Dense:
    """The distance between each row of `x` and each row of `y`.

    `options` are the metric's keywords.
    """
    if metric not in _METRICS:
        raise call.refusal(f"with metric={metric!r}", f"Pass one of {', '.join(_METRICS)}")
    if is_complex(x) or is_complex(y):
        raise call.refusal("of complex numbers", "Use np.linalg.norm")
    power, w = options.get("p", _POWERS.get(metric, 2)), options.get("w")
    if is_tracked(power):
        raise call.refusal("with a tracked p", "Write out the sum of powers")
    if metric in ("seuclidean", "mahalanobis"):
        key = "V" if metric == "seuclidean" else "VI"
        if options.get(key) is None:
            raise call.refusal(f"with metric={metric!r} and no {key}=", "Pass it")
        w = 1 / floating(options[key]) if key == "V" else None
    w = None if w is None else floating(w)
    if metric in ("cosine", "correlation"):
        w = np.ones(x.shape[1]) if w is None else w
        if metric == "correlation":
            x, y = (each - (each @ w / xp.sum(w))[:, None] for each in (x, y))
        x, y = (each / xp.sqrt(each**2 @ w)[:, None] for each in (x, y))
        return 1 - (x * w) @ y.T
    complete = np.isfinite(plain(x)).all() and np.isfinite(plain(y)).all()  # no point is missing
    if power == 2 and w is None and metric != "mahalanobis" and complete:
        total = _squares(x, y)
    else:
        gaps = x[:, None] - y
        if metric == "mahalanobis":
            return _root(xp.sum(gaps @ floating(options["VI"]) * gaps, -1), 2)
        if power == np.inf:
            return xp.max(xp.abs(gaps) * (True if w is None else plain(w) > 0), -1)
        if power == 2:
            terms = gaps * gaps
        else:
            terms = xp.abs(gaps) if power == 1 else _root(xp.abs(gaps), 1 / power)
        total = xp.sum(terms if w is None else terms * w, -1)
    return total if metric == "sqeuclidean" else _root(total, power)


@formula("spatial.distance")
def cdist(
    call: SciPyCall, XA: Operand, XB: Operand, kwargs: Mapping[str, object], /, metric: str
) -> Dense:
    return _all_pairs(call, floating(XA), floating(XB), metric, kwargs)


@formula("spatial.distance")
def pdist(call: SciPyCall, X: Operand, kwargs: Mapping[str, object], /, metric: str) -> Dense:
    x = floating(X)
    return _all_pairs(call, x, x, metric, kwargs)[np.triu_indices(len(x), 1)]


@formula(
    "spatial.distance", "euclidean sqeuclidean cityblock chebyshev minkowski cosine correlation"
)
def _one_pair(
    call: SciPyCall, u: Operand, v: Operand, w: Operand | None, /, p: float | None
) -> Dense:
    options = {"w": w} if p is None else {"w": w, "p": p}
    u, v = xp.broadcast_arrays(floating(u), floating(v))
    return _all_pairs(call, u[None], v[None], call.function.__name__, options)


@formula("spatial.distance")
def squareform(call: SciPyCall, X: Operand, /, force: str, checks: bool) -> Dense:
    return rearranged(lambda labels: distance.squareform(labels, force, checks=False), X)
