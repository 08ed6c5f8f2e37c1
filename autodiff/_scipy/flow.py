"""The derivatives of an ODE's solution, by integrating its adjoint backwards along it.

For `y' = f(t, y, p)`, the state's gradient g follows `g' = -g df/dy`, and jumps at each output.
That of p gathers `g df/dp` on the way. One backward pass of f gives both, for any number of p.
Where f itself jumps, both get the term of `switches.py`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import integrate, sparse

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._scipy.branches import observing
from gradbridge.autodiff._scipy.callbacks import InputWatch, SolverCallback, changed
from gradbridge.autodiff._scipy.linearised import Linearised, split
from gradbridge.autodiff._scipy.mechanisms import linear
from gradbridge.autodiff._scipy.no_derivative import first_order, refused_if_used
from gradbridge.autodiff._scipy.path import LOOSEST, Border, PiecewiseSolution, Rate, unreliable
from gradbridge.autodiff._scipy.probes import Probes
from gradbridge.autodiff._scipy.search import Sample, SwitchSearch
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, SciPyValue, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import as_value, run_inside

_STRIDE = 4  # a step of the adjoint spans at most so many of the solve's, and so misses no pulse


class Problem(NamedTuple):
    """An initial value problem, as it was given to SciPy.

    Attributes:
        arranged: `arranged(callback, t, y)` calls the user's callback.
        options: The keywords of `solve_ivp` that repeat the solve.
    """

    callback: SolverCallback
    arranged: Function
    span: tuple[Dense | float, Dense | float]
    y0: Dense
    options: dict[str, SciPyValue]

    def rate_of(self, callback: SolverCallback) -> Rate:
        def rate(t: float, y: np.ndarray) -> np.ndarray:
            with _modes.changed(grad=False):
                return np.array(plain(self.arranged(callback, t, y))).ravel()

        return rate

    def visit_branches(self, watch: InputWatch, probes: Probes) -> None:
        """Call the callback on the branches that the solver stepped over, such as a short dose.

        A tracked value that only such a branch uses is an input too, and the watch must see it.
        """
        if not watch.inputs and not self.callback.holds_tracked():
            return  # a solve of constants gets no call beyond SciPy's own
        function = functools.partial(self.arranged, self.callback.frozen())
        points = sorted({each.t: each.y for each in probes}.items())
        low, high = sorted(map(float, plain(self.span)))
        points = [(t, y) for t, y in points if low <= t <= high]  # LSODA steps past the end
        if not points:
            return
        points = [(low, points[0][1]), *points, (high, points[-1][1])]
        watched = watch.plain(function, seen_outside=True)
        search = SwitchSearch(watch.name, watched, high - low, tracked_state=False)
        samples = (search.sample(t, y) for t, y in points)
        for start, end in itertools.pairwise(samples):
            if not start.branches:  # then the callback has no branch to step over
                return
            for _ in search.changes(start, end, functools.partial(_interpolated, start, end)):
                pass


def _interpolated(start: Sample, end: Sample, t: float) -> np.ndarray:
    return start.y + (end.y - start.y) * float((t - start.t) / (end.t - start.t))


class TrackedSolve:
    """A finished solve, with what backward needs to repeat it.

    Attributes:
        inputs: The first state, the first time, and the tracked values that the callback used.
        probes: Some of SciPy's calls. With `fingerprint`, one gradient of the callback, they show
            in backward whether the callback is still the same function.
    """

    def __init__(self, problem: Problem, watch: InputWatch, probes: Probes) -> None:
        self.span = float(plain(problem.span[0])), float(plain(problem.span[1]))
        self.y0, self.options = np.array(plain(problem.y0), probes[0].y.dtype), problem.options
        self.watch, self.probes = watch, probes
        self.inputs = [*map(_as_tensor, (problem.y0, problem.span[0])), *watch.tensors()]
        self.guard_stored(problem)
        frozen = problem.callback.frozen()
        self.problem = problem._replace(callback=frozen, span=self.span, y0=self.y0)
        self.fingerprint = run_inside(lambda: self.pulled(self.writable()), [])

    def guard_stored(self, problem: Problem) -> None:
        """Repeat SciPy's last call with a state whose gradient raises.

        The callback may store values, such as `self.flux`. A loss that used one would otherwise
        silently miss its dependence on the state.
        """
        problem.arranged(problem.callback, self.probes[-1].t, self._guarded_state())

    def _guarded_state(self) -> Tensor:
        message = (
            f"A value that the callback of {self.watch.name} stored was used after the solve, and "
            "has no derivative through the state. Compute it again from the solution."
        )
        return refused_if_used(self.probes[-1].y.copy(), self.inputs, message)

    def writable(self) -> Function:
        """The callback as a function of `(t, y)`, with buffers of its own to fill."""
        return functools.partial(self.problem.arranged, self.problem.callback.frozen())

    def path(self) -> PiecewiseSolution:
        name, rate = self.watch.name, self.problem.rate_of(self.problem.callback.frozen())
        search = SwitchSearch(name, self.writable(), self.span[1] - self.span[0])
        with observing(None):
            return PiecewiseSolution(
                self.probes.memoised(rate), search, self.watch, self.span, self.y0, self.options
            )

    def pulled(self, function: Function) -> np.ndarray:
        """One gradient of the callback, which tells apart two inputs that have the same value."""
        t, y, _ = self.probes[-1]
        weights = np.linspace(1, 2, y.size)
        near = Linearised(functools.partial(function, t), self._guarded_state(), self.watch)
        return near.pull(weights)

    def at(self, times: Operand, states: np.ndarray) -> Tensor:
        """`states`, which has a column for each of the times, with its derivatives."""
        inputs = [_as_tensor(times), *self.inputs]
        outputs = np.array(plain(times), float), states.copy(), inputs

        def run(method: Function, vector: np.ndarray) -> np.ndarray:
            return run_inside(lambda: method(_Sensitivities(self, *outputs), vector), [])

        adjoint, tangent = (
            functools.partial(run, x) for x in (_Sensitivities.adjoint, _Sensitivities.tangent)
        )

        def pull(grads: Sequence[Dense], ghosts: Sequence[Ghost | None]) -> list[Dense]:
            flat = linear(grads[0], forward=adjoint, adjoint=tangent)
            return split(first_order(self.watch.name, flat, inputs), inputs)

        return attach(self.watch.name, inputs, [states], NUMPY, pull)[0]


def _as_tensor(x: Operand) -> Tensor:
    x = array_of(x)
    return as_value(x) if type(x) is Tensor else Tensor(np.array(x), NUMPY)


class _Sensitivities:
    """The solution, computed again with its interpolant, and the linear equations along it.

    The inputs are the output times, the first state, the first time, and then the callback's.
    """

    def __init__(
        self, flow: TrackedSolve, times: np.ndarray, states: np.ndarray, inputs: list[Tensor]
    ) -> None:
        self._flow, self._times, self._inputs, self._size = flow, times, inputs, len(states)
        function, name, options = flow.writable(), flow.watch.name, flow.options
        rate = flow.problem.rate_of(flow.problem.callback.frozen())
        same = all(_same(rate(t, y.copy()), was) for t, y, was in flow.probes)
        if not same or not _same(flow.pulled(function), flow.fingerprint):
            raise changed(name)
        self._path = path = flow.path()
        # SciPy's own steps are that inexact across a jump, or at a loose tolerance.
        share = 0.1 if path.borders or path.stops.size or path.is_tighter else 0.01
        slack = share * np.abs(states).max(initial=0) + 100 * np.max(options["atol"])
        self._is_reliable = np.isclose(path.solution(times), states, 0, slack).all(0)  # by time
        self._slope, self._mesh, self._forwards = path.slope, path.mesh, path.direction
        self._dtype = np.result_type(flow.y0, float, *(each.dtype for each in inputs))
        self._near = functools.lru_cache(4)(
            lambda t: Linearised(functools.partial(function, t), path.solution(t), flow.watch)
        )

        rounding = max(np.finfo(x).eps for x in (flow.y0.dtype, *(x.dtype for x in inputs[3:])))
        rtol = float(np.clip(np.min(options["rtol"]), 100 * rounding, max(LOOSEST, 100 * rounding)))
        self._tolerances = {
            "rtol": rtol,
            "atol": max(min(np.min(options["atol"]), rtol / 1e3), 1e-16),
        }
        if path.is_stiff:  # Radau alone starts again at its full order.
            self._method = integrate.BDF if self._dtype.kind == "c" else integrate.Radau
        else:
            self._method = integrate.RK45 if rtol > 1e-8 else integrate.DOP853

    def adjoint(self, grad: np.ndarray) -> np.ndarray:
        """Backward: from the gradient of the states to those of the inputs, in one vector."""
        size, start = self._size, self._flow.span[0]
        state = np.zeros(size + sum(each.size for each in self._inputs[3:]), self._dtype)
        grad_times, scale = np.zeros(len(self._times)), np.abs(grad).max(initial=0)
        if not 0 < scale < np.inf:  # the tolerances are for a gradient of size 1
            return np.full(len(grad_times) + 1 + len(state), scale and np.nan, self._dtype)
        used = np.flatnonzero(np.any(grad, 0))
        if not self._is_reliable[used].all():
            raise unreliable(self._flow.watch.name)
        used = used[np.argsort(-self._forwards * self._times[used])]

        def cross(border: Border) -> None:
            for drop, delay in reversed(border.jumps):
                state[:] += delay * np.vdot(drop, state[:size]).real

        stops = self._march(
            lambda t, x: -self._near(t).pull(x[:size]), cross, state, [*self._times[used], start]
        )
        for index, _ in zip(used, stops, strict=False):
            state[:size] += grad[:, index] / scale
            if self._inputs[0].requires_grad:
                grad_times[index] = np.vdot(self._slope(self._times[index]), grad[:, index]).real
        next(stops)
        state *= scale
        grad_start = -np.vdot(self._slope(start), state[:size]).real
        return np.concatenate([grad_times, state[:size], [grad_start], state[size:]])

    def tangent(self, flat: np.ndarray) -> np.ndarray:
        """Forward mode: from a change of the inputs, in one vector, to that of the states."""
        if not self._is_reliable.all():
            raise unreliable(self._flow.watch.name)
        out, scale = (
            np.zeros((self._size, len(self._times)), self._flow.y0.dtype),
            np.abs(flat).max(),
        )
        if not 0 < scale < np.inf:
            return out + (scale and np.nan)
        shifts, first, delay, *_ = split(flat / scale, self._inputs)
        rest, start = flat[shifts.size + first.size + 1 :] / scale, self._flow.span[0]
        state = np.array(first.ravel() - delay.real * self._slope(start), self._dtype)
        order = np.argsort(self._forwards * self._times)

        def cross(border: Border) -> None:
            for drop, delay in border.jumps:
                state[:] += drop * np.vdot(delay, np.concatenate([state, rest])).real

        stops = self._march(
            lambda t, x: self._near(t).push(np.concatenate([x, rest])),
            cross,
            state,
            [start, *self._times[order]],
        )
        next(stops)
        for index, _ in zip(order, stops, strict=True):
            total = state + shifts[index].real * self._slope(self._times[index])
            out[:, index] = total if np.iscomplexobj(out) else total.real
        return out * scale

    def _march(
        self, rate: Rate, cross: Callable[[Border], None], state: np.ndarray, stops: Sequence[float]
    ) -> Iterator[None]:
        """Integrate `state` in place, and yield at each of the `stops`, the first included.

        `cross` is called to apply the jumps at each switch on the way.
        """
        path, step = self._path, 0.0
        yield
        for start, stop in itertools.pairwise(stops):
            piece, last = path.piece_at(start), path.piece_at(stop)
            while piece != last:
                onwards = piece < last
                border = path.borders[piece if onwards else piece - 1]
                edge, beyond = border[:2] if onwards else border[1::-1]
                step = self._integrate(rate, state, piece, (start, edge), step)
                cross(border)
                start, piece = beyond, piece + (1 if onwards else -1)
            step = self._integrate(rate, state, piece, (start, stop), step)
            yield

    def _integrate(
        self, rate: Rate, state: np.ndarray, piece: int, span: tuple[float, float], step: float
    ) -> float:
        """Integrate within one piece, from a first step or 0. Returns the step to go on with."""

        def inside(t: float, x: np.ndarray) -> np.ndarray:
            return rate(self._path.within(piece, t), x)

        def jacobian(t: float, _: np.ndarray) -> SciPyObject:
            columns = np.array([inside(t, unit) for unit in np.eye(self._size)])
            matrix = sparse.csc_array(
                (columns - inside(t, np.zeros(self._size))).T, dtype=state.dtype
            )
            matrix.resize(len(state), len(state))  # the rest of the state only gathers
            return matrix

        (start, stop), options = span, dict(self._tolerances)
        length = abs(stop - start)
        if length <= 16 * np.spacing(abs(start)):
            return step
        if self._method in (integrate.Radau, integrate.BDF):
            options["jac"] = jacobian
        first = min(step, length) or None
        solver = self._method(inside, start, state.copy(), stop, first_step=first, **options)
        step = step if step > length else 0.0
        while solver.status == "running":
            solver.max_step = self._longest_step(solver.t, solver.direction)
            message = solver.step()
            step = max(step, 2 * (solver.step_size or 0))
        if solver.status == "failed":
            raise BridgeRuntimeError(
                f"The adjoint of {self._flow.watch.name} could not be integrated: "
                f"{message} Look for a point where the callback has no finite derivative."
            )
        state[:] = solver.y
        return step

    def _longest_step(self, t: float, direction: float) -> float:
        """A step may span only a few of the solve's, and pass none of the path's stops."""
        ahead = np.searchsorted(self._mesh, t) + int(direction) * (_STRIDE + 1)
        reach = abs(self._mesh[ahead] - t) if 0 <= ahead < len(self._mesh) else np.inf
        stops = self._path.stops
        beyond = np.searchsorted(stops, t + direction * 32 * np.spacing(abs(t))) - (direction < 0)
        if 0 <= beyond < len(stops):
            reach = min(reach, abs(stops[beyond] - t))
        return min(reach, self._flow.options["max_step"])


def _same(now: np.ndarray, before: np.ndarray) -> bool:
    return np.allclose(now, before, 1e-12, 1e-12 * np.abs(before).max(initial=0), equal_nan=True)
