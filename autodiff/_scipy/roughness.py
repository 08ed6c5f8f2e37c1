"""Finding where an ODE's rate changes abruptly within a step, with no decision behind it.

A steep change, as of `tanh(1000 * v)`, has a narrow pulse for its derivative, which the adjoint's
integrator would step over. A jump, as of `v / sqrt(v * v)`, has no derivative, and is refused.

The sixth difference of seven evenly spaced values all but cancels a smooth change, and is at least
as large as a jump between any two of them. Each interval in which that is large is halved, until
its parts are smooth or a jump shows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.autodiff._scipy.search import Sample, SwitchSearch

_SIXTH_DIFFERENCE = np.array([1, -6, 15, -20, 15, -6, 1])
# The smallest change that is looked into, relative to the size of the rate. Ordinary code has
# harmless jumps below that, as a flux limiter has where it divides by `slope + 1e-12`.
_ROUGH = 1e-4
_STEEP = 8  # a slope that is so many times the mean over its step was not resolved by the solver
_INEXACT = 3e-3  # the relative error that one step may add to the derivative
_HALVINGS = 34
_STEADY = 12  # a jump keeps half of its height over so many halvings, and a cusp does not
_MOST_INTERVALS = 8  # of one length. Where noise makes all of them rough, the roughest are kept.


class Roughness(NamedTuple):
    """What the rate does between two times."""

    cuts: list[float]  # times, in the order of the solve, between which it is smooth
    is_steep: bool  # much of its change over the step lies in a small part of that
    is_inexact: bool  # it changes much, while the state does not move at that rate


class _Interval(NamedTuple):
    samples: Sequence[Sample]  # seven, evenly spaced
    heights: Sequence[float]  # of it and each interval around it: the rate's largest single change


def roughness_between(
    search: SwitchSearch,
    start: Sample,
    end: Sample,
    state_at: Callable[[float], np.ndarray],
    step: tuple[Sample, Sample],
) -> Roughness:
    """For two samples within a step that took the same branches. Raises if the rate jumps."""
    with np.errstate(all="ignore"):
        return _Halving(search, start, end, state_at).run(step)


class _Halving:
    def __init__(
        self,
        search: SwitchSearch,
        start: Sample,
        end: Sample,
        state_at: Callable[[float], np.ndarray],
    ) -> None:
        self._search, self._start, self._end, self._state_at = search, start, end, state_at
        size = np.fmax(np.abs(start.rate), np.abs(end.rate)) + np.abs(start.y) / search.span
        size = np.nan_to_num(size, nan=0)
        # Of each component of the rate. The floor keeps one that is only rounding from jumping.
        self._size = size + (1e-6 * size.max(initial=0) or 1)
        self._shortest = 100 * np.spacing(max(abs(start.t), abs(end.t)))

    def run(self, step: tuple[Sample, Sample]) -> Roughness:
        start, end = self._start, self._end
        first, last = (self._sample(x.t) if np.isnan(x.rate).any() else x for x in (start, end))
        samples = [first, *map(self._sample, np.linspace(start.t, end.t, 7)[1:-1]), last]
        intervals, cuts = self._rough([_Interval(samples, [])]), list[float]()
        parts = [samples]  # all that were looked at
        for depth in range(_HALVINGS):
            if not intervals or abs(end.t - start.t) / 2**depth < self._shortest:
                break
            cuts += [each.samples[3].t for each in intervals]
            halves = [half for each in intervals for half in self._halves(each)]
            parts += [list(each.samples) for each in halves]
            intervals = self._rough(halves)
        jumps = [x for x, h in intervals if len(h) > 1 and h[-1] > h[-_STEADY:][0] / 2]
        for around in jumps:
            self._refuse_unless_scheduled(around[0], around[6])
        if jumps:
            return Roughness([], False, False)
        cuts.sort(reverse=bool(end.t < start.t))
        return Roughness(cuts, self._has_steep(parts, step), self._is_inexact(samples))

    def _is_inexact(self, samples: list[Sample]) -> bool:
        """A solver allows that where the state moves by little more than its tolerance.

        The derivative along the state is then off by about the product of the two.
        """
        rates, states = (np.array(x) for x in zip(*((x.rate, x.y) for x in samples), strict=True))
        if abs(length := samples[2].t - samples[0].t) < 1e3 * self._shortest:
            return False
        simpson = (rates[:-2] + 4 * rates[1:-1] + rates[2:]) / 6
        defect = np.abs((states[2:] - states[:-2]) / length - simpson).max(0) / self._size
        return bool(np.any(defect * np.abs(rates - rates[0]).max(0) / self._size > _INEXACT))

    def _has_steep(self, parts: list[list[Sample]], step: tuple[Sample, Sample]) -> bool:
        """Whether the rate changes in one of the parts far faster than over the whole step."""
        length, noise = abs(step[1].t - step[0].t), _noise_in(step[0])
        short = [x for x in parts if self._shortest < abs(x[6].t - x[0].t) < length / _STEEP]
        whole = np.ptp(self._scaled([*step, *parts[0]]), axis=0) if short else 0
        for part in short:
            change, share = np.ptp(self._scaled(part), axis=0), abs(part[6].t - part[0].t) / length
            if np.any((change > noise) & (change > _STEEP * share * whole)):
                return True
        return False

    def _sample(self, t: float) -> Sample:
        """The callback at `t`, or just after it if `t` is the very point where it is 0 / 0."""
        sample = self._search.sample(t, self._state_at(t))
        if np.isnan(sample.rate).any():
            t += self._shortest / 25
            return self._search.sample(t, self._state_at(t))
        return sample

    def _scaled(self, samples: Sequence[Sample]) -> np.ndarray:
        """A row of real numbers for each sample's rate, relative to the rate's size."""
        rates = np.array([each.rate for each in samples]) / self._size
        return np.hstack([rates.real, rates.imag]) if np.iscomplexobj(rates) else rates

    def _halves(self, interval: _Interval) -> list[_Interval]:
        samples = [interval.samples[0]]
        for each in interval.samples[1:]:
            samples += self._sample((samples[-1].t + each.t) / 2), each
        return [_Interval(half, interval.heights) for half in (samples[:7], samples[6:])]

    def _rough(self, intervals: list[_Interval]) -> list[_Interval]:
        """The intervals that need a closer look, each with its own height added."""
        found: list[tuple[float, _Interval]] = []
        for samples, heights in intervals:
            rates = self._scaled(samples)
            roughness = np.abs(_SIXTH_DIFFERENCE @ rates).max(initial=0)
            height = np.abs(np.diff(rates, axis=0)).max(initial=0)
            if min(roughness, height) > _noise_in(samples[0]):  # not where the rate is NaN
                found.append((roughness, _Interval(samples, [*heights, height])))
        found.sort(key=lambda each: -each[0])
        return [interval for _, interval in found[:_MOST_INTERVALS]]

    def _refuse_unless_scheduled(self, near: Sample, far: Sample) -> None:
        """A schedule of constants shows its decisions only to a tracked time."""
        search = self._search
        try:
            before, after = (search.sample(x.t, x.y, tracked_time=True) for x in (near, far))
            is_scheduled = not before.branches.agrees_with(after.branches)
        except Exception:  # the callback refuses a tracked time, so a jump in time cannot move
            by_state, whole = (
                np.ptp(self._scaled([x, far]), axis=0).max()
                for x in (search.sample(far.t, near.y), near)
            )
            is_scheduled = by_state < whole / 2
        if not is_scheduled:
            raise BridgeRuntimeError(
                f"The callback of {search.name} jumps at t={near.t:.3g} with no comparison to show "
                "why, as where it divides by a value that passes 0. The gradient would miss how "
                "that moves. Write the jump with np.sign or <."
            )


def _noise_in(sample: Sample) -> float:
    """The largest change that is ignored. Cancellation can magnify the rounding of a cast."""
    return max(_ROUGH, min(1e3 * sample.rounding, 0.1))
