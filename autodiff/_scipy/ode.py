"""The rules of `solve_ivp` and `odeint`.

SciPy solves as it was asked to, while an `InputWatch` finds the tracked values that the callback
uses. Backward has two parts. `path.py` solves again, and locates where the rate switches, with
`search.py` and `branches.py`. Then `flow.py` integrates the adjoint equation along that solution,
and adds for each switch the term from `switches.py`.
"""

import functools
import operator

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.callbacks import InputWatch, SolverCallback, with_args
from gradbridge.autodiff._scipy.events import track_events
from gradbridge.autodiff._scipy.flow import Problem, TrackedSolve
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.probes import Probes
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import (
    Dense,
    SciPyObject,
    SciPyValue,
    each_leaf,
    is_tracked,
    plain,
)
from gradbridge.autodiff._types import Operand

_ODEINT_TOLERANCE = 1.49012e-8


def _for_every_state(arranged: Function, callback: Function, t: float, y: Dense) -> Dense:
    """Call a callback that returns one rate for all states, which SciPy would broadcast."""
    return xp.reshape(floating(arranged(callback, t, y)), -1) + np.zeros(len(y))


def _failed(call: SciPyCall, message: str) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"{call.name} failed, so its result has no derivative: {message} Try another method, "
        "other tolerances or a shorter span."
    )


@rule("integrate", calls_back=True)
def solve_ivp(
    call: SciPyCall,
    t_span: SciPyValue,
    y0: Operand,
    t_eval: Operand | None,
    args: SciPyValue,
    options: dict[str, SciPyValue],
    /,
    fun: Function,
    method: SciPyValue,
    dense_output: bool,
    events: SciPyValue,
    vectorized: bool,
) -> SciPyObject:
    args = () if args is None else tuple(args)
    watch, probes = InputWatch(call.name), Probes()
    result = call(
        fun=probes.of(watch.plain(with_args(fun, args))),
        events=each_leaf(lambda event: watch.plain(with_args(event, args)), events),
        options={key: watch.plain(with_args(x, args)) for key, x in options.items()},
        args=None,
    )
    repeat = {"rtol": 1e-3, "atol": 1e-6, "max_step": np.inf, "method": method}
    repeat |= {
        key: plain(x) for key, x in options.items() if key != "jac"
    }  # a jac may be stale by then
    arranged = (lambda f, t, y: f(t, y[:, None])) if vectorized else operator.call
    if probes[0].rate.size < probes[0].y.size:
        arranged = functools.partial(_for_every_state, arranged)
    start, end = t_span
    events = [with_args(x, args) for x in ([events] if callable(events) else events or ())]
    stopper = None
    if result.status == 1:
        stopper = _terminal(events, result.t_events, plain(start))
        end = result.t_events[stopper][-1]
    problem = Problem(SolverCallback(fun, args), arranged, (start, end), floating(y0), repeat)
    if result.success:
        problem.visit_branches(watch, probes)
    if not watch.inputs and not is_tracked((t_span, y0, t_eval)):
        return result
    if not result.success:
        raise _failed(call, result.message)

    flow = TrackedSolve(problem, watch, probes)
    if t_eval is not None:
        result.t = floating(t_eval)[: len(result.t)].copy()
    elif is_tracked((start, end)):  # the steps between count as fixed times
        result.t = xp.concat([floating([start]), result.t[1:-1], floating([end])])
    if len(result.t):
        result.y = flow.at(result.t, result.y)
    if events:
        track_events(flow, events, result)
        flow.guard_stored(problem)
    if stopper is not None and t_eval is None:
        result.t = xp.concat([result.t[:-1], result.t_events[stopper][-1:]])
        result.y = xp.concat([result.y[:, :-1], result.y_events[stopper][-1:].T], 1)
    if dense_output:
        moves = stopper is not None or is_tracked((start, end))
        known = "n_segments" if moves else "n_segments ts t_min t_max"
        result.sol = TrackedObject(result.sol, known, flow=flow, inputs=flow.inputs)
    return result


def _terminal(events: list[Function], times: list[np.ndarray], start: float) -> int:
    """Which of the events ended the solve."""
    ended = [
        index
        for index, event in enumerate(events)
        if len(times[index]) == (getattr(event, "terminal", None) or -1)
    ]
    return max(ended, key=lambda index: abs(times[index][-1] - start))


@rule("integrate", "OdeSolution.__call__")
def _dense_output(call: SciPyCall, self: SciPyObject, t: Operand, /) -> Dense:
    states, t = call(), floating(t)
    if not isinstance(self, TrackedObject):
        raise call.refusal("at a tracked time, for a solve of constants", "Use a CubicSpline")
    original = plain(self)
    if np.any(plain(t) < original.t_min) or np.any(plain(t) > original.t_max):
        raise call.refusal("outside of t_span", "Solve over a longer span")
    columns = self.flow.at(xp.reshape(t, -1), states.reshape(len(states), -1))
    return xp.reshape(columns, states.shape)


@rule("integrate", calls_back=True)
def odeint(
    call: SciPyCall,
    y0: Operand,
    t: Operand,
    args: SciPyValue,
    /,
    func: Function,
    Dfun: Function | None,
    full_output: bool,
    rtol: SciPyValue,
    atol: SciPyValue,
    hmax: float,
    ml: int | None,
    mu: int | None,
    tfirst: bool,
    **_: object,
) -> SciPyValue:
    arranged = operator.call if tfirst else lambda f, t, y: f(y, t)

    if not isinstance(args, tuple):
        return call()  # SciPy raises its own error
    watch, probes = InputWatch(call.name), Probes()
    probed = probes.of(watch.plain(functools.partial(arranged, SolverCallback(func, args))))
    states, report = call(
        func=probed if tfirst else lambda y, t: probed(t, y),
        Dfun=watch.plain(with_args(Dfun, args)),
        args=(),
        full_output=True,
    )
    y0, t = xp.reshape(floating(y0), -1), xp.reshape(floating(t), -1)
    repeat: dict[str, SciPyValue] = {"method": "LSODA", "max_step": hmax or np.inf}
    repeat |= {"rtol": _ODEINT_TOLERANCE, "atol": _ODEINT_TOLERANCE}
    given = {"rtol": rtol, "atol": atol, "lband": ml, "uband": mu}
    repeat |= {key: each for key, each in given.items() if each is not None}
    if not probes:  # no time passes
        if is_tracked(t):
            raise call.refusal("over tracked times that are all the same", "Detach them")
        states = xp.astype(xp.tile(y0, (len(t), 1)), float)
    elif report["message"] == "Integration successful.":
        problem = Problem(SolverCallback(func, args), arranged, (t[0], t[-1]), y0, repeat)
        problem.visit_branches(watch, probes)
        if watch.inputs or is_tracked((y0, t)):
            states = TrackedSolve(problem, watch, probes).at(t, states.T).T
    elif watch.inputs or is_tracked((y0, t)):
        raise _failed(call, report["message"])
    return (states, report) if full_output else states
