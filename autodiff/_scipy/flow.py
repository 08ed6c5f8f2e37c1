"""The derivatives of an ODE's solution, by integrating its adjoint backwards along it.

For `y' = f(t, y, p)`, the state's gradient g follows `g' = -g df/dy`, and jumps at each output.
That of p gathers `g df/dp` on the way. One backward pass of f gives both, for any number of p.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import integrate, sparse

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._scipy.callbacks import (
    InputWatch,
    Linearised,
    Probe,
    SolverCallback,
    changed,
    first_order,
    refused_if_used,
    split,
)
from gradbridge.autodiff._scipy.jumps import Rate, reaches_tracked, refuse_moving_jumps
from gradbridge.autodiff._scipy.mechanisms import linear
from gradbridge.autodiff._scipy.values import Argument, SciPyObject, plain
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._writes.calls import as_value, run_inside

_LOOSEST = 1e-6  # the adjoint's relative tolerance, unless the solve's was tighter
_STRIDE = 4  # a step of the adjoint spans at most so many of the solve's, and so misses no pulse


class Problem(NamedTuple):
    """An initial value problem, as it was given to SciPy.

    Attributes:
        arranged: `arranged(callback, t, y)` calls the user's callback.
        options: The keywords of `solve_ivp` that repeat the solve.
    """

    callback: SolverCallback
    arranged: Function
    span: tuple[Operand, Operand]
    y0: Operand
    options: dict[str, Argument]

    def rate_of(self, callback: SolverCallback) -> Rate:
        def rate(t: float, y: np.ndarray) -> np.ndarray:
            with _modes.changed(grad=False):
                return np.array(plain(self.arranged(callback, t, y))).ravel()

        return rate

    def solved_again(self, name: str, *, tracked_state: bool = True) -> SciPyObject:
        """SciPy's result, with its interpolant."""
        callback, (span, y0) = self.callback.frozen(), plain((self.span, self.y0))
        rate = self.rate_of(callback)
        again = integrate.solve_ivp(rate, span, y0, dense_output=True, **self.options)
        if again.success:
            refuse_moving_jumps(name, callback, self.rate_of, again, tracked_state)
        return again

    def check_constant(self, name: str) -> None:
        """No tracked value is in any rate. One may still decide when the rate jumps."""
        if reaches_tracked(self.callback):
            self.solved_again(name, tracked_state=False)


class Flow:
    """A solve that has been done, with what is needed to do it again in backward.

    The probes show whether the callback is still the same function by then.
    """

    def __init__(self, problem: Problem, watch: InputWatch, probes: list[Probe]) -> None:
        self.span = float(plain(problem.span[0])), float(plain(problem.span[1]))
        self.y0, self.options = np.array(plain(problem.y0), probes[0].y.dtype), problem.options
        self.watch, self.probes = watch, probes
        self.inputs = [*map(_as_tensor, (problem.y0, problem.span[0])), *watch.tensors()]
        # The last call is repeated, so that what the callback stores of the state refuses backward.
        problem.arranged(problem.callback, probes[-1].t, self._guarded_state())
        frozen = problem.callback.frozen()
        self.problem = problem._replace(callback=frozen, span=self.span, y0=self.y0)
        self.fingerprint = run_inside(lambda: self.pulled(self.writable()), [])

    def _guarded_state(self) -> Tensor:
        message = (
            f"A value that the callback of {self.watch.name} stored was used after the solve, and "
            "has no derivative through the state. Compute it again from the solution."
        )
        return refused_if_used(self.probes[-1].y.copy(), self.inputs, message)

    def writable(self) -> Function:
        """The callback as a function of `(t, y)`, with buffers of its own to fill."""
        return functools.partial(self.problem.arranged, self.problem.callback.frozen())

    def pulled(self, function: Function) -> np.ndarray:
        """One gradient of the callback. Two inputs with the same value differ in this."""
        t, y, _ = self.probes[-1]
        weights = np.linspace(1, 2, y.size)
        near = Linearised(functools.partial(function, t), self._guarded_state(), self.watch)
        return near.pull(weights)

    def at(self, times: Operand, states: np.ndarray) -> Tensor:
        """`states`, which has a column for each of the times, with its derivatives."""
        inputs = [_as_tensor(times), *self.inputs]
        outputs = np.array(plain(times), float), states.copy(), inputs

        def run(method: Function, vector: np.ndarray) -> np.ndarray:
            return run_inside(lambda: method(_Trajectory(self, *outputs), vector), [])

        adjoint, tangent = (
            functools.partial(run, x) for x in (_Trajectory.adjoint, _Trajectory.tangent)
        )

        def pull(grads: Argument, ghosts: Argument) -> list[Operand]:
            flat = linear(grads[0], forward=adjoint, adjoint=tangent)
            return split(first_order(self.watch.name, flat, inputs), inputs)

        return attach(self.watch.name, inputs, [states], NUMPY, pull)[0]


def _as_tensor(x: Operand) -> Tensor:
    x = array_of(x)
    return as_value(x) if type(x) is Tensor else Tensor(np.array(x), NUMPY)


class _Trajectory:
    """The solution, computed again with its interpolant, and the linear equations along it.

    The inputs are the output times, the first state, the first time, and then the callback's.
    """

    def __init__(
        self, flow: Flow, times: np.ndarray, states: np.ndarray, inputs: list[Tensor]
    ) -> None:
        self._flow, self._times, self._inputs, self._size = flow, times, inputs, len(states)
        function, name, options = flow.writable(), flow.watch.name, flow.options
        rate = flow.problem.rate_of(flow.problem.callback.frozen())
        same = all(_same(rate(t, y.copy()), was) for t, y, was in flow.probes)
        if not same or not _same(flow.pulled(function), flow.fingerprint):
            raise changed(name)
        again = flow.problem.solved_again(name)
        slack = 1e-2 * np.abs(states).max(initial=0) + 100 * np.max(options["atol"])
        if not again.success or not np.allclose(again.sol(times), states, 0, slack):
            raise BridgeRuntimeError(
                f"The solution from {name} depends on its steps, so it has no reliable derivative. "
                "Tighten the tolerances, or limit the step."
            )
        self._rate, self._solution, self._mesh = rate, again.sol, np.sort(again.t)
        self._forwards = 1 if flow.span[1] >= flow.span[0] else -1
        self._dtype = np.result_type(flow.y0, float, *(each.dtype for each in inputs))
        self._near = functools.lru_cache(4)(
            lambda t: Linearised(functools.partial(function, t), again.sol(t), flow.watch)
        )

        rounding = max(np.finfo(x).eps for x in (flow.y0.dtype, *(x.dtype for x in inputs[3:])))
        rtol = float(
            np.clip(np.min(options["rtol"]), 100 * rounding, max(_LOOSEST, 100 * rounding))
        )
        self._tolerances = {
            "rtol": rtol,
            "atol": max(min(np.min(options["atol"]), rtol / 1e3), 1e-16),
        }
        if again.njev or again.nlu:  # it is stiff. Radau alone starts again at its full order.
            self._method = integrate.BDF if self._dtype.kind == "c" else integrate.Radau
        else:
            self._method = integrate.RK45 if rtol > 1e-8 else integrate.DOP853

    def adjoint(self, grad: np.ndarray) -> np.ndarray:
        """From the gradient of the states to those of the inputs, in one vector."""
        size, start = self._size, self._flow.span[0]
        state = np.zeros(size + sum(each.size for each in self._inputs[3:]), self._dtype)
        to_times, scale = np.zeros(len(self._times)), np.abs(grad).max(initial=0)
        if not 0 < scale < np.inf:  # the tolerances are for a gradient of size 1
            return np.full(len(to_times) + 1 + len(state), scale and np.nan, self._dtype)
        used = np.flatnonzero(np.any(grad, 0))
        used = used[np.argsort(-self._forwards * self._times[used])]
        stops = self._march(
            lambda t, x: -self._near(t).pull(x[:size]), state, [*self._times[used], start]
        )
        for index, _ in zip(used, stops, strict=False):
            state[:size] += grad[:, index] / scale
            if self._inputs[0].requires_grad:
                to_times[index] = np.vdot(self._slope(self._times[index]), grad[:, index]).real
        next(stops)
        state *= scale
        to_start = -np.vdot(self._slope(start), state[:size]).real
        return np.concatenate([to_times, state[:size], [to_start], state[size:]])

    def tangent(self, flat: np.ndarray) -> np.ndarray:
        """The adjoint of `adjoint`: from changes of the inputs to that of the states."""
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
        stops = self._march(
            lambda t, x: self._near(t).push(np.concatenate([x, rest])),
            state,
            [start, *self._times[order]],
        )
        next(stops)
        for index, _ in zip(order, stops, strict=True):
            total = state + shifts[index].real * self._slope(self._times[index])
            out[:, index] = total if np.iscomplexobj(out) else total.real
        return out * scale

    def _slope(self, t: float) -> np.ndarray:
        return self._rate(t, self._solution(t))

    def _march(self, rate: Rate, state: np.ndarray, stops: Sequence[float]) -> Iterator[None]:
        """Integrate `state` in place, and pause at each of the times, the first included."""

        def jacobian(t: float, _: np.ndarray) -> SciPyObject:
            columns = np.array([rate(t, unit) for unit in np.eye(self._size)])
            matrix = sparse.csc_array(
                (columns - rate(t, np.zeros(self._size))).T, dtype=state.dtype
            )
            matrix.resize(len(state), len(state))  # the rest of the state only gathers
            return matrix

        options = dict(self._tolerances)
        if self._method in (integrate.Radau, integrate.BDF):
            options["jac"] = jacobian
        yield
        step = None
        for start, stop in itertools.pairwise(stops):
            if start != stop:
                first = step and min(step, abs(stop - start))
                solver = self._method(rate, start, state.copy(), stop, first_step=first, **options)
                step = 0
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
            yield

    def _longest_step(self, t: float, direction: float) -> float:
        ahead = np.searchsorted(self._mesh, t) + int(direction) * (_STRIDE + 1)
        reach = abs(self._mesh[ahead] - t) if 0 <= ahead < len(self._mesh) else np.inf
        return min(reach, self._flow.options["max_step"])


def _same(now: np.ndarray, before: np.ndarray) -> bool:
    return np.allclose(now, before, 1e-12, 1e-12 * np.abs(before).max(initial=0), equal_nan=True)
