"""Refusing an ODE whose rate jumps with no decision behind it, as `v / sqrt(v * v)` does.

The tape cannot see such a jump, so this looks at the rate's values along each step. The sixth
difference of seven evenly spaced values all but cancels a smooth change, and is at least as large
as a jump between any two of them. An interval with a large one is halved until the cause shows.
"""

from collections.abc import Callable

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.autodiff._scipy.search import Sample, SwitchSearch

_SMALLEST = 1e-4  # the smallest jump that is looked for, relative to the size of the rate
_SIXTH_DIFFERENCE = np.array([1, -6, 15, -20, 15, -6, 1])
_HALVINGS = 34
_STEADY = 12  # a jump keeps half of its height over so many halvings, and a cusp does not


def refuse_hidden_jump(
    search: SwitchSearch,
    rate: Callable[[float, np.ndarray], np.ndarray],
    start: Sample,
    end: Sample,
    state_at: Callable[[float], np.ndarray],
) -> None:
    """Raise if the rate jumps between two samples that took the same branches."""
    size = np.maximum(np.abs(start.rate), np.abs(end.rate)) + np.abs(start.y) / search.span
    size = size + (1e-6 * size.max(initial=0) or 1)  # or a rate that is only rounding would jump

    def scaled_rate(t: float) -> np.ndarray:
        return rate(t, state_at(t)) / size

    with np.errstate(all="ignore"):
        bracket = _locate_jump(scaled_rate, start.t, end.t)
    if bracket is None:
        return
    low, high = bracket
    try:  # a schedule of constants shows its decisions only to a tracked time
        near, far = (search.sample(t, state_at(t), tracked_time=True) for t in bracket)
        explained = not near.branches.agrees_with(far.branches)
    except Exception:  # the callback refuses a tracked time, so a jump in time alone cannot move
        by_state = np.abs(rate(high, state_at(low)) / size - scaled_rate(high)).max()
        explained = by_state < np.abs(scaled_rate(high) - scaled_rate(low)).max() / 2
    if not explained:
        raise BridgeRuntimeError(
            f"The callback of {search.name} jumps at t={low:.3g} with no comparison to show why, "
            "as where it divides by a value that passes 0. The gradient would miss how that moves. "
            "Write the jump with np.sign or <."
        )


def _locate_jump(
    function: Callable[[float], np.ndarray], start: float, end: float
) -> tuple[float, float] | None:
    """Two close times between which the function jumps, or None if no jump shows."""
    shortest = 100 * np.spacing(max(abs(start), abs(end)))
    times = np.linspace(start, end, 7)
    values = np.array([_beside_nan(function, t, shortest / 25) for t in times])
    heights = []  # after each halving, the largest change between two neighbours
    for _ in range(_HALVINGS):
        if not _roughness(values) > _SMALLEST:  # it is smooth, or NaN beyond its domain
            return None
        heights.append(np.abs(np.diff(values, axis=0)).max())
        if abs(times[-1] - times[0]) < shortest:
            break
        middles = (times[:-1] + times[1:]) / 2
        between = np.array([_beside_nan(function, t, shortest / 25) for t in middles])
        times, values = _interleaved(times, middles), _interleaved(values, between)
        half = slice(7) if _roughness(values[:7]) > _roughness(values[6:]) else slice(6, None)
        times, values = times[half], values[half]
    if heights[-1] < max(_SMALLEST, heights[-_STEADY:][0] / 2) or len(heights) < 2:
        return None
    return float(times[0]), float(times[-1])


def _beside_nan(function: Callable[[float], np.ndarray], t: float, nudge: float) -> np.ndarray:
    """The function at `t`, or just after it if `t` is the very point where it is 0 / 0."""
    value = function(t)
    return function(t + nudge) if np.isnan(value).any() else value


def _roughness(values: np.ndarray) -> float:
    return np.abs(_SIXTH_DIFFERENCE @ values).max(initial=0)


def _interleaved(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    return np.insert(outer, range(1, len(outer)), inner, axis=0)
