"""An ODE solved again for its derivative, step by step, in pieces on which the rate is smooth."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import integrate

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.autodiff._scipy.callbacks import InputWatch
from gradbridge.autodiff._scipy.hidden_jumps import refuse_hidden_jump
from gradbridge.autodiff._scipy.search import Sample, SwitchSearch
from gradbridge.autodiff._scipy.switches import Jump, jumps_between
from gradbridge.autodiff._scipy.values import SciPyObject, SciPyValue

Rate = Callable[[float, np.ndarray], np.ndarray]

_RETAKES = 4  # how often a step across a jump is taken again. Each time locates the jump better.
_LOOSEST = 1e-5  # the relative tolerance of a solve that has a jump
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
    jump, and the solver starts afresh after it.

    Attributes:
        solution: The state as a function of the time.
        borders: In the order of the solve.
        mesh: The solver's times, in ascending order.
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

        self._options = dict(options)
        method = self._options.pop("method")
        self._method = getattr(integrate, method) if isinstance(method, str) else method
        start = search.sample(self._start, y0)
        reached, end, retakes = start, self._end, 0
        while reached.t != self._end or not self._interpolants:
            reached, jump = self._solve(reached, end, may_drop=retakes < _RETAKES)
            if jump is not None and np.max(self._options["rtol"]) > _LOOSEST:
                # An earlier step may have been spoilt too, by a stage that lay past the jump.
                self._options["rtol"] = np.minimum(self._options["rtol"], _LOOSEST)
                self.borders, self._times, self._interpolants = [], self._times[:1], []
                reached = start
            elif jump is not None:
                end, retakes = jump, retakes + 1
            else:
                end, retakes = self._end, retakes if reached.t == end else 0
        self.solution = integrate.OdeSolution(self._times, self._interpolants)
        self.mesh = np.sort(self._times)

    def _solve(self, last: Sample, end: float, *, may_drop: bool) -> tuple[Sample, float | None]:
        """Solve until `end`, or until just after a jump. Returns how far it got.

        If it has dropped a step that crossed a jump, it also returns the time of that jump.
        """
        solver = self._method(self._rate, last.t, last.y.copy(), end, **self._options)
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
            for near, far in changes:
                refuse_hidden_jump(self._search, first, near, state_at)
                self._add_border(near, far)
                first = far
            refuse_hidden_jump(self._search, first, last, state_at)
            self._times.append(last.t)
            self._interpolants.append(state_at)
            if jump is not None:
                break
        return last, None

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
