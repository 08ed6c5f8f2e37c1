"""What a jump in an ODE's rate adds to the derivative, if the time of the jump can move.

A decision flips where its gap `g(t, y, p)` is zero. A change of the state or of a parameter delays
that by `-(g_y dy + g_p dp) / (g_t + g_y f)`. For so long the old rate `f` holds in place of the
new, so the state changes by their difference times the delay.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.errors import BridgeError, BridgeRuntimeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._scipy.branches import Flip, with_branches
from gradbridge.autodiff._scipy.callbacks import InputWatch
from gradbridge.autodiff._scipy.linearised import Linearised
from gradbridge.autodiff._scipy.search import Sample, SwitchSearch
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._types import Operand


class Jump(NamedTuple):
    """A jump of the rate, at a time that moves."""

    drop: np.ndarray  # the rate before, less the rate after
    delay: np.ndarray  # the gradient of the jump's time, for the state and then the inputs


class Surface(NamedTuple):
    """The gradient of a gap or an event's function, at a point where that function is zero."""

    by_time: float
    by_rest: np.ndarray  # by the state, and then by the callback's inputs

    def speed(self, rate: np.ndarray) -> float:
        """How fast the function changes along the solution."""
        state = self.by_rest[: len(rate)]
        return self.by_time + np.sum(state.conj() * rate, where=state != 0).real

    def delay(self, rate: np.ndarray) -> np.ndarray:
        """The gradient of the time at which the solution crosses the surface."""
        return -self.by_rest / self.speed(rate)


def surfaces(
    function: Function, t: float, y: np.ndarray, watch: InputWatch | None = None
) -> list[Surface]:
    """The gradient of each element of `function(t, y)`."""

    def of_point(point: Dense) -> Dense:
        return function(xp.real(point[0]), xp.astype(point[1:], y.dtype))

    near = Linearised(of_point, np.append(np.float64(t), y), watch)
    gradients = (near.pull(row) for row in np.eye(near.value.size, dtype=near.value.dtype))
    return [Surface(each[0].real, each[1:]) for each in gradients]


def gaps_of(function: Function, flips: Sequence[Flip]) -> Function:
    """From a callback, the function of `(t, y)` whose elements are zero where these flip."""

    def gaps(t: Operand, y: Operand) -> Dense:
        branches = with_branches(lambda: function(t, y))[1]
        return xp.concat([flip.gaps(branches[flip.position].operands) for flip in flips])

    return gaps


def jumps_between(search: SwitchSearch, watch: InputWatch, near: Sample, far: Sample) -> list[Jump]:
    """The jumps at one change of branches. There are several if switches fall together."""
    flips = search.flips(near, far)
    if not any(flip.is_tracked for flip in flips):
        return []
    if not search.have_one_rate(near, far):
        return _Change(search, watch, near, far).jumps()
    if sum(flip.elements.sum() for flip in flips) > 1:  # one dose may end as another starts
        with contextlib.suppress(BridgeError):
            return _Change(search, watch, near, far).jumps()
    return []  # a kink


class _Switch(NamedTuple):
    """The flips that move together, such as `t < onset` and `t >= onset`."""

    surface: Surface
    flips: list[Flip]


class _Change:
    """One change of branches, with the time tracked too, so that no decision is hidden."""

    def __init__(self, search: SwitchSearch, watch: InputWatch, near: Sample, far: Sample) -> None:
        self._search, self._watch, self._far = search, watch, far
        self._near = search.sample(near.t, near.y, tracked_time=True)

    def jumps(self) -> list[Jump]:
        """A Jump for each switch. Those that coincide are taken in turn, for a one-sided slope."""
        switches, rate, jumps = self._switches(), self._near.rate, []
        for count, (surface, _) in enumerate(switches, 1):
            after = self._rate_after(switches[:count], switches[count:])
            arriving, leaving = surface.speed(rate), surface.speed(after)
            if not arriving * surface.speed(self._near.rate) > 0:
                raise self._coinciding()
            if leaving / arriving < -1e-6:
                raise self._refusal(
                    "and its new rate drives the state back across the switch, so that the "
                    "solution chatters",
                    "Smooth the jump, as with tanh",
                )
            jumps.append(Jump(rate - after, surface.delay(rate)))
            rate = after
        return jumps

    def _switches(self) -> list[_Switch]:
        """Group the flips by their surface, with the callback's last decision first.

        Forcing a late decision leaves the earlier ones as they were.
        """
        near, far, search = self._near, self._far, self._search
        flips = search.flips(near, far, tracked_time=True)[::-1]
        if unknown := [flip.before.name for flip in flips if not flip.has_gap]:
            raise self._refusal(
                f"where the result of {unknown[0]} changes, and that does not tell how the jump "
                "moves",
                "Write the condition with < or >",
            )
        if not flips:
            return []
        found = iter(surfaces(gaps_of(search.function, flips), near.t, near.y, self._watch))
        switches: list[_Switch] = []
        for flip in flips:
            before, after = flip.gaps_at_ends()
            for element, rise in zip(np.flatnonzero(flip.elements), after - before, strict=True):
                surface = next(found)
                if not 0 < np.sign(rise * (far.t - near.t)) * surface.speed(near.rate) < np.inf:
                    raise self._refusal(
                        "where the solution touches the switch without passing through it",
                        "Tighten the tolerances, or smooth the jump, as with tanh",
                    )
                alone = np.arange(flip.elements.size).reshape(flip.elements.shape) == element
                self._switch_on(surface, switches).flips.append(flip._replace(elements=alone))
        return switches

    def _switch_on(self, surface: Surface, switches: list[_Switch]) -> _Switch:
        delay = surface.delay(self._near.rate)
        for switch in switches:
            difference = np.abs(switch.surface.delay(self._near.rate) - delay)
            if np.all(difference <= 1e-6 * np.abs(delay)):
                return switch
        switches.append(_Switch(surface, []))
        return switches[-1]

    def _rate_after(self, passed: list[_Switch], ahead: list[_Switch]) -> np.ndarray:
        """The rate between two switches. Forced from either side, it must be the same."""
        near, far, sample = self._near, self._far, self._search.sample
        if not ahead:
            return far.rate
        forwards = [flip for switch in passed for flip in switch.flips]
        backwards = [flip.reversed() for switch in ahead for flip in switch.flips]
        between = sample(near.t, near.y, forwards, tracked_time=True)
        other = sample(far.t, far.y, backwards, tracked_time=True)
        if not self._search.have_one_rate(between, other):
            raise self._coinciding()
        return between.rate

    def _coinciding(self) -> BridgeRuntimeError:
        return self._refusal(
            "where several switches fall together and depend on each other", "Move them apart"
        )

    def _refusal(self, where: str, remedy: str) -> BridgeRuntimeError:
        return BridgeRuntimeError(
            f"The callback of {self._search.name} jumps at t={self._near.t:.3g}, {where}. The "
            f"solution has no derivative here. {remedy}, or solve up to that time and on from it."
        )
