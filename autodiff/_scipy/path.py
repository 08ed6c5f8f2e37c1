"""An ODE solved again for its derivative, step by step, in pieces on which the rate is smooth."""

import bisect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import integrate

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.autodiff._scipy.callbacks import InputWatch
from gradbridge.autodiff._scipy.roughness import roughness_between
from gradbridge.autodiff._scipy.search import Sample, SwitchSearch
from gradbridge.autodiff._scipy.switches import Jump, jumps_between
from gradbridge.autodiff._scipy.values import SciPyObject, SciPyValue

Rate = Callable[[float, np.ndarray], np.ndarray]

_RETAKES = 4  # how often a step across a jump is taken again. Each time locates the jump better.
# The relative tolerance, unless the solve's was tighter. A derivative needs more than a value does:
# at 1e-3, a stiff oscillator's value is right to three digits, and its gradient off by a factor 3.
LOOSEST = 1e-6
_OF_A_PART = 1e-5  # the tolerance for a part of a step, relative to how far the state moves in it
_SHRUNK = 1e-2  # of the longest step so far
_EARLY = 1e-3  # a jump within this share of its step leaves the interpolant no time to go wrong


class Border(NamedTuple):
    """Where the callback changes its branches: the end of one piece, and the start of the next."""

    before: float
    after: float
    jumps: list[Jump]


def unreliable(name: str) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"The solution from {name} depends on its steps, so it has no reliable derivative. "
        "Tighten the tolerances, or limit the step."
    )


class PiecewiseSolution:
    """The solution of an ODE, computed so that no step crosses a jump of the rate.

    Such a step is far less accurate than the solver estimates. So it is taken again, up to the
    jump, and the solver starts afresh after it. A step across a steep change is taken again in
    parts.

    Attributes:
        solution: The state as a function of the time.
        borders: In the order of the solve.
        mesh: The solver's times, in ascending order.
        stops: Times around the rate's abrupt changes, in ascending order. An integrator that steps
            over none of them cannot miss a pulse in the rate's derivative.
        is_tighter: It was solved to a tighter tolerance than SciPy was given.
    """

    def __init__(
        self,
        rate: Rate,
        search: SwitchSearch,
        watch: InputWatch,
        span: tuple[float, float],
        y0: np.ndarray,
        options: dict[str, SciPyValue],
    ) -> None:
        self._rate, self._search, self._watch = rate, search, watch
        self._start, self._end = span
        self.direction, self.is_stiff = 1 if self._end >= self._start else -1, False
        self.borders: list[Border] = []
        self._times, self._interpolants = [self._start], list[SciPyObject]()
        self._stops, self._longest = set[float](), 0.0
        self._parts: list[float] = []  # where the parts of a dropped step end, the next one last

        excess = np.maximum(np.divide(options["rtol"], LOOSEST), 1)
        self.is_tighter = bool(np.any(excess > 1))
        self._options = options | {key: options[key] / excess for key in ("rtol", "atol")}
        method = self._options.pop("method")
        self._method = getattr(integrate, method) if isinstance(method, str) else method
        reached, end, retakes = search.sample(self._start, y0), self._end, 0
        while reached.t != self._end or not self._interpolants:
            self._parts = [t for t in self._parts if (t - reached.t) * self.direction > 0]
            nearest = min([end, *self._parts[-1:]], key=lambda t: t * self.direction)
            reached, jump = self._solve(reached, nearest, may_drop=retakes < _RETAKES)
            if jump is not None:
                end, retakes = jump, retakes + 1
            else:
                end, retakes = self._end, retakes if reached.t == end else 0
        self.solution = integrate.OdeSolution(self._times, self._interpolants)
        self.mesh, self.stops = np.sort(self._times), np.sort([*self._stops])

    def _solve(self, last: Sample, end: float, *, may_drop: bool) -> tuple[Sample, float | None]:
        """Solve until `end`, or until just after a jump. Returns how far it got.

        If it has dropped a step that crossed a jump, it also returns the time of that jump.
        """
        options = self._options | (self._for_a_part(last, end) if self._parts else {})
        solver = self._method(self._rate, last.t, last.y.copy(), end, **options)
        self._options.pop("first_step", None)
        while solver.status == "running":
            solver.step()
            if solver.status == "failed":
                raise unreliable(self._search.name)
            self.is_stiff = self.is_stiff or bool(solver.njev or solver.nlu)
            if solver.t == last.t and (self._interpolants or end != self._end):
                continue
            first, last = last, self._search.sample(solver.t, solver.y.copy())
            state_at, changes, jump = solver.dense_output(), [], None
            for near, far in self._search.changes(first, last, state_at):
                changes.append((near, far))
                if not self._search.have_one_rate(near, far):
                    last, jump = far, near.t
                    break
            if may_drop and jump is not None and abs(jump - first.t) > _EARLY * solver.step_size:
                return first, jump
            # Only a step that has shrunk counts, since a stiff rate looks inexact in any long one.
            self._longest = max(self._longest, solver.step_size or 0)
            is_short = abs(last.t - first.t) < _SHRUNK * self._longest
            edges = [first, *itertools.chain(*changes), last]
            for before, after in zip(edges[::2], edges[1::2], strict=True):
                step = first, last
                cuts, is_steep, is_inexact = roughness_between(
                    self._search, before, after, state_at, step
                )
                if is_steep or (is_inexact and is_short and not self._parts):
                    # The interpolant passes through that change at the wrong speed.
                    self._parts += reversed([before.t, *cuts, after.t])
                    return first, None
                if cuts or self._parts:
                    self._stops.update([before.t, *cuts, after.t])
            for near, far in changes:
                self._add_border(near, far)
            self._times.append(last.t)
            self._interpolants.append(state_at)
            if jump is not None:
                break
        return last, None

    def _for_a_part(self, start: Sample, end: float) -> dict[str, SciPyValue]:
        """Tolerances relative to how far the state moves, which may be less than the solve's."""
        speed = np.abs(start.rate) + np.abs(start.y) / self._search.span
        moved = (speed + (1e-3 * speed.max() or 1)) * abs(end - start.t)
        allowed = self._options["atol"] + self._options["rtol"] * np.abs(start.y)
        return {"rtol": 1e-13, "atol": np.minimum(_OF_A_PART * moved, allowed)}

    def _add_border(self, near: Sample, far: Sample) -> None:
        if near.t == self._times[0]:  # the solve starts on the switch, and so counts as past it
            self._start = far.t
        else:
            jumps = jumps_between(self._search, self._watch, near, far)
            self.borders.append(Border(near.t, far.t, jumps))

    def piece_at(self, t: float) -> int:
        """How many borders the solve has passed at this time."""
        sign = self.direction
        return bisect.bisect_right(self.borders, sign * t, key=lambda border: sign * border.after)

    def within(self, piece: int, t: float) -> float:
        """The nearest time at which the callback takes the branches of this piece."""
        first = self.borders[piece - 1].after if piece else self._start
        last = self.borders[piece].before if piece < len(self.borders) else self._end
        return min(max(t, min(first, last)), max(first, last))

    def slope(self, t: float) -> np.ndarray:
        t = self.within(self.piece_at(t), t)
        return self._rate(t, self.solution(t))
