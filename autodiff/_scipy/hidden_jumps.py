"""Refusing an ODE whose rate jumps with no decision behind it, as `v / sqrt(v * v)` does.

Only a singular op can cause that, at a pole or a branch cut. The graph of the rate shows which of
those the callback runs, and `singularities.py` reads from each a value that is large or jumps at
that point, however little it moves the rate. A callback without any needs no search.

The sixth difference of seven evenly spaced values all but cancels a smooth change, and is at least
as large as a jump between any two of them. Each interval in which that is large, for such a
value and for the rate, is halved until the cause shows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.autodiff._scipy.search import Sample, SwitchSearch

_SIXTH_DIFFERENCE = np.array([1, -6, 15, -20, 15, -6, 1])
_ROUGH = 1e-4  # the sixth difference that marks a pole or a cut, relative to the op's value
_HALVINGS = 34
_STEADY = 12  # a jump keeps half of its height over so many halvings, and a cusp does not
_MOST_INTERVALS = 8  # of one length. Where noise makes all of them rough, the roughest are kept.


class _Interval(NamedTuple):
    samples: Sequence[Sample]  # seven, evenly spaced
    heights: Sequence[float]  # of it and each interval around it: the rate's largest single change


def refuse_hidden_jump(
    search: SwitchSearch, start: Sample, end: Sample, state_at: Callable[[float], np.ndarray]
) -> None:
    """Raise if the rate jumps between two samples that took the same branches."""
    if not start.singular.values.size and not start.singular.is_opaque:
        return
    size = np.maximum(np.abs(start.rate), np.abs(end.rate)) + np.abs(start.y) / search.span
    size = np.nan_to_num(size, nan=0)
    size = size + (1e-6 * size.max(initial=0) or 1)  # or a rate that is only rounding would jump
    with np.errstate(all="ignore"):
        jumps = _JumpSearch(search, state_at, size).between(start, end)
    for near, far in jumps:
        if not _is_explained(search, near, far, size):
            raise BridgeRuntimeError(
                f"The callback of {search.name} jumps at t={near.t:.3g} with no comparison to show "
                "why, as where it divides by a value that passes 0. The gradient would miss how "
                "that moves. Write the jump with np.sign or <."
            )


def _is_explained(search: SwitchSearch, near: Sample, far: Sample, size: np.ndarray) -> bool:
    """Whether a schedule makes the jump. That shows its decisions only to a tracked time."""
    try:
        before, after = (search.sample(x.t, x.y, tracked_time=True) for x in (near, far))
    except Exception:  # the callback refuses a tracked time, so a jump in time alone cannot move
        by_state = np.abs((search.sample(far.t, near.y).rate - far.rate) / size).max()
        return bool(by_state < np.abs((far.rate - near.rate) / size).max() / 2)
    return not before.branches.agrees_with(after.branches)


class _JumpSearch:
    """Finds the jumps within one step. `size` is that of each component of the rate."""

    def __init__(
        self, search: SwitchSearch, state_at: Callable[[float], np.ndarray], size: np.ndarray
    ) -> None:
        self._search, self._state_at, self._size = search, state_at, size

    def between(self, start: Sample, end: Sample) -> list[tuple[Sample, Sample]]:
        """For each jump, a sample just before it and one just after."""
        shortest = 100 * np.spacing(max(abs(start.t), abs(end.t)))
        nudge, times = shortest / 25, np.linspace(start.t, end.t, 7)
        known = {0: start, 3: self._sample(times[3], nudge), 6: end}
        first = start.singular
        if not first.is_opaque and all(
            np.array_equal(each.singular.values, first.values) for each in known.values()
        ):
            return []  # it only divides by a parameter
        known = {at: x for at, x in known.items() if not np.isnan(x.rate).any()}
        samples = [known.get(at) or self._sample(t, nudge) for at, t in enumerate(times)]
        intervals = self._rough([_Interval(samples, [])])
        for _ in range(_HALVINGS):
            if (
                not intervals
                or abs(intervals[0].samples[6].t - intervals[0].samples[0].t) < shortest
            ):
                break
            intervals = self._rough([x for each in intervals for x in self._halves(each, nudge)])
        return [
            (samples[0], samples[6])
            for samples, heights in intervals
            if len(heights) > 1 and heights[-1] > heights[-_STEADY:][0] / 2
        ]

    def _sample(self, t: float, nudge: float) -> Sample:
        """The callback at `t`, or just after it if `t` is the very point where it is 0 / 0."""
        sample = self._search.sample(t, self._state_at(t))
        if np.isnan(sample.rate).any():
            return self._search.sample(t + nudge, self._state_at(t + nudge))
        return sample

    def _halves(self, interval: _Interval, nudge: float) -> list[_Interval]:
        samples = [interval.samples[0]]
        for each in interval.samples[1:]:
            samples += self._sample((samples[-1].t + each.t) / 2, nudge), each
        return [_Interval(half, interval.heights) for half in (samples[:7], samples[6:])]

    def _rough(self, intervals: list[_Interval]) -> list[_Interval]:
        """The intervals that may hold a jump, each with its own height added."""
        found: list[tuple[float, _Interval]] = []
        for samples, heights in intervals:
            rates = np.array([each.rate for each in samples]) / self._size
            roughness = np.abs(_SIXTH_DIFFERENCE @ rates).max(initial=0)
            height = np.abs(np.diff(rates, axis=0)).max(initial=0)
            # Both are NaN beyond the callback's domain.
            if min(roughness, height) > samples[0].singular.rounding and self._is_singular(samples):
                found.append((roughness, _Interval(samples, [*heights, height])))
        found.sort(key=lambda each: -each[0])
        return [interval for _, interval in found[:_MOST_INTERVALS]]

    def _is_singular(self, samples: Sequence[Sample]) -> bool:
        """Whether a singular op may have a pole or a jump among the samples."""
        smallest, first = max(_ROUGH, samples[0].singular.rounding), samples[0].singular
        is_aligned = all(x.singular.values.shape == first.values.shape for x in samples)
        if first.is_opaque or not is_aligned:
            rates = np.array([each.rate for each in samples]) / self._size
            if np.abs(_SIXTH_DIFFERENCE @ rates).max() > smallest:
                return np.abs(np.diff(rates, axis=0)).max() > smallest
            if not is_aligned:
                return False
        values = np.array([each.singular.values for each in samples])
        is_finite = np.isfinite(values)
        if np.any(is_finite.any(0) & ~is_finite.all(0)):  # a sample lies on the pole
            return True
        return bool(np.any(np.abs(_SIXTH_DIFFERENCE @ values) > smallest * np.abs(values).max(0)))
