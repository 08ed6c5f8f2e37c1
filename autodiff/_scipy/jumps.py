"""Refusing an ODE whose rate jumps at a time that depends on the state or on a parameter.

The solution moves with such a jump, and the adjoint equation, which sees only slopes, misses that.
So does the implicit function theorem, where a bracket closes on a jump in place of a root.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.autodiff._scipy.callbacks import Probe, SolverCallback
from gradbridge.autodiff._scipy.values import Argument, SciPyObject, each_leaf, is_tracked, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import reach

Rate = Callable[[float, np.ndarray], np.ndarray]

_SMALLEST = 1e-3  # a jump that counts, over the largest value of that component of the rate
_NUDGE = 1e-5  # relative. It moves a jump further than the width that its search ends at.
_HALVINGS = 40
_ROUNDING = 1e-5  # over a function's range. A smaller step past zero may be float32's.
_LOOKED_AT = 5000  # objects that the callback can reach


def refuse_moving_jumps(
    name: str,
    callback: SolverCallback,
    rate_of: Callable[[SolverCallback], Rate],
    result: SciPyObject,
    tracked_state: bool,
) -> None:
    """See whether a nudge takes the rate across any of its jumps between a solve's steps."""

    def nudged(point: Probe, by: float) -> np.ndarray:
        with _nudging(callback, by) as moved:
            return rate_of(moved)(point.t, _nudged(point.y, by) if tracked_state else point.y)

    for point, size in _jumps(rate_of(callback), result):
        bend = nudged(point, _NUDGE) + nudged(point, -_NUDGE) - 2 * point.rate
        if np.any(np.abs(bend) > size / 2):
            raise BridgeRuntimeError(
                f"The callback of {name} jumps at t={point.t:.3g}, a time that depends on the "
                "state or on a tracked value, and the gradient would miss that. Smooth the jump, "
                "as with tanh, or solve up to it and on from it."
            )


def _jumps(rate: Rate, result: SciPyObject) -> Iterator[tuple[Probe, np.ndarray]]:
    """A point on each side of each jump, and its size: inf in the components that it is not in."""

    def probe(t: float, y: np.ndarray) -> Probe:
        return Probe(t, y, rate(t, y.copy()))

    steps = list(map(probe, result.t, result.y.T))
    scale = np.max([np.abs(each.rate) for each in steps], 0)
    typical = scale.max() + np.abs(result.y).max() / (np.ptp(result.t) or 1)
    scale = scale + (1e-6 * typical or 1)  # or a rate that is only rounding would seem to jump

    def gaps(a: Probe, b: Probe) -> np.ndarray:
        return np.abs(a.rate - b.rate) / scale

    for near, far in itertools.pairwise(steps):
        gap = gaps(near, far).max()
        for _ in range(_HALVINGS):  # over half of the way, a smooth rate changes half as much
            middle = probe((near.t + far.t) / 2, (near.y + far.y) / 2)
            near, far = middle, max(near, far, key=lambda end: gaps(middle, end).max())
            gap, before = gaps(near, far).max(), gap
            if not gap > max(0.6 * before, _SMALLEST):
                break
        else:
            size = np.where(gaps(near, far) > gap / 2, np.abs(near.rate - far.rate), np.inf)
            yield from ((near, size), (far, size))


def ends_at_jump(tried: dict[float, float]) -> bool:
    """Whether these values of a function differ as much over its last bracket as far around it."""
    points, values = np.array(sorted(tried.items()), float).reshape(-1, 2).T
    crossings = np.flatnonzero(np.diff(values > 0))
    if not crossings.size or not values.all():
        return False
    at = crossings[np.argmin(np.diff(points)[crossings])]
    far = np.flatnonzero(np.abs(points - points[at]) > 100 * (points[at + 1] - points[at]))
    before, after = values[far[far < at]][-1:], values[far[far > at]][:1]
    around = np.ptp([*before, values[at], values[at + 1], *after])
    gap = abs(values[at + 1] - values[at])
    return bool(far.size and gap > max(around / 2, _ROUNDING * np.ptp(values[np.isfinite(values)])))


def _nudged(x: Argument, by: float) -> Argument:
    """Each element by another share, so that no comparison of two stays as it was."""
    shares = np.random.default_rng(x.size).uniform(0.5, 1.5, x.shape)
    sizes = np.abs(plain(x))
    return x + (by * shares * (sizes + 1e-3 * (sizes.max(initial=0) or 1))).astype(sizes.dtype)


def _within_reach(callback: SolverCallback) -> Iterator[Argument]:
    return itertools.islice(reach.references([callback.function, callback.args]), _LOOKED_AT)


def reaches_tracked(callback: SolverCallback) -> bool:
    return any(type(value) is Tensor and is_tracked(value) for value, _ in _within_reach(callback))


@contextlib.contextmanager
def _nudging(callback: SolverCallback, by: float) -> Iterator[SolverCallback]:
    """The callback, while every tracked value that it can reach is a little off."""

    def moved(leaf: Argument) -> Argument:
        return _nudged(leaf, by) if type(leaf) is Tensor and leaf.requires_grad else leaf

    with contextlib.ExitStack() as undo:
        for value, put in list(_within_reach(callback)):
            new = each_leaf(moved, value) if isinstance(value, Tensor | tuple) else value
            if put and new is not value:
                undo.callback(put, value)
                put(new)
        yield callback.mapped(moved)
