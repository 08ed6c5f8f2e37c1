"""Refusing an ODE whose rate jumps at a time that depends on the state or on a parameter.

The solution moves with such a jump, and the adjoint equation, which sees only slopes, misses that.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.autodiff._scipy.callbacks import SolverCallback
from gradbridge.autodiff._scipy.values import Argument, SciPyObject, each_leaf, is_tracked, plain
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._transforms.differentiable import reach

Rate = Callable[[float, np.ndarray], np.ndarray]

_SMALLEST = 1e-3  # a jump that counts, over the largest value of that component of the rate
_NUDGE = 1e-5  # relative. It moves a jump further than the width that its search ends at.
_HALVINGS = 40
_LOOKED_AT = 5000  # objects that the callback can reach


def refuse_moving_jumps(
    name: str,
    callback: SolverCallback,
    rate_of: Callable[[SolverCallback], Rate],
    solution: SciPyObject,
    tracked_state: bool,
) -> None:
    """See whether a nudge takes the rate across any of its jumps along a dense solution."""
    for t, value, size in _jumps(rate_of(callback), solution):
        for by in _NUDGE, -_NUDGE:
            with _nudging(callback, by) as nudged:
                y = _nudged(solution(t), by) if tracked_state else solution(t)
                if np.any(np.abs(rate_of(nudged)(t, y) - value) > size / 2):
                    raise BridgeRuntimeError(
                        f"The callback of {name} jumps at t={t:.6g}, a time that depends on the "
                        "state or on a tracked value, and the gradient would miss that. Smooth "
                        "the jump, as with tanh, or solve up to it and on from it."
                    )


def _jumps(rate: Rate, solution: SciPyObject) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """A time on each side of each, the rate there, and its size. That is inf where it is small."""
    samples = [(t, rate(t, solution(t))) for t in solution.ts]
    scale = np.max([np.abs(value) for _, value in samples], 0) + np.finfo(float).tiny
    for ends in itertools.pairwise(samples):
        gap = np.max(np.abs(ends[0][1] - ends[1][1]) / scale)
        for _ in range(_HALVINGS):  # over half of the time, a smooth rate changes half as much
            t = (ends[0][0] + ends[1][0]) / 2
            middle = t, rate(t, solution(t))
            gaps = [np.max(np.abs(value - middle[1]) / scale) for _, value in ends]
            if not max(gaps) > max(0.6 * gap, _SMALLEST):
                break
            gap, ends = max(gaps), (ends[int(np.argmax(gaps))], middle)
        else:
            size = np.abs(ends[0][1] - ends[1][1])
            size = np.where(size > gap * scale / 2, size, np.inf)
            yield from ((t, value, size) for t, value in ends)


def _nudged(x: Operand, by: float) -> Operand:
    """Each element by another share, so that no comparison of two stays as it was."""
    shares = np.random.default_rng(x.size).uniform(0.5, 1.5, x.shape)
    sizes = np.abs(plain(x))
    return x + (by * shares * (sizes + 1e-3 * (sizes.max(initial=0) or 1))).astype(sizes.dtype)


def _within_reach(callback: SolverCallback) -> Iterator[Argument]:
    return itertools.islice(reach.references([tuple(callback)]), _LOOKED_AT)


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
        yield each_leaf(moved, callback)
