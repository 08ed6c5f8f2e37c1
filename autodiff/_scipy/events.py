"""The time and the state of an event of `solve_ivp`, by the implicit function theorem."""

import functools
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._contract.errors import BridgeError, BridgeRuntimeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _modes, xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._scipy.flow import TrackedSolve
from gradbridge.autodiff._scipy.no_derivative import refused_if_used
from gradbridge.autodiff._scipy.path import PiecewiseSolution
from gradbridge.autodiff._scipy.search import SwitchSearch, variable
from gradbridge.autodiff._scipy.switches import gaps_of, surfaces
from gradbridge.autodiff._scipy.systems import System, implicit, outer
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, plain
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import as_value

_NEAR = 1e-10  # of the span. SciPy locates an event far more closely.


def track_events(flow: TrackedSolve, events: Sequence[Function], result: SciPyObject) -> None:
    """Give `t_events` and `y_events` of SciPy's result their derivatives."""
    if not any(map(len, result.t_events)):
        return
    path = flow.path()
    for index, event in enumerate(events):
        times, states = result.t_events[index], result.y_events[index]
        if len(times):
            arrivals = _arrivals(path, event, times)
            fixed = flow.at(arrivals, states.T)
            found = [
                _occurrence(flow, event, t, fixed[:, count], path.slope(arrivals[count]))
                for count, t in enumerate(times)
            ]
            result.t_events[index], result.y_events[index] = map(xp.stack, zip(*found, strict=True))


def _value(event: Function, t: float, y: np.ndarray) -> float:
    with _modes.changed(grad=False):
        return np.ravel(plain(event(t, y)))[0]


def _arrivals(path: PiecewiseSolution, event: Function, times: np.ndarray) -> np.ndarray:
    """The times, but where the rate switches with the event, a time just before that switch.

    The state arrives at the old rate. The new one may be 0, as for a tank that has run empty.
    """
    arrivals = np.array(times, float)
    for count, t in enumerate(times):
        if piece := path.piece_at(t):
            before, after, _ = path.borders[piece - 1]
            signs = [np.sign(_value(event, x, path.solution(x))) for x in (before, after)]
            if signs[0] != signs[1] and np.argmin(np.abs(times - before)) == count:
                arrivals[count] = before
    return arrivals


def _occurrence(
    flow: TrackedSolve, event: Function, t: float, state: Operand, slope: np.ndarray
) -> tuple[Dense, Dense]:
    """The time and the state of one event. `state` has its derivative at a fixed time."""
    name, y = flow.watch.name, np.array(plain(state))
    try:
        surface, lead = _continuous(flow, event, t, y, slope)
        speed = surfaces(surface, t + lead, y + slope * lead)[0].speed(slope)
        if not 0 < abs(speed) < np.inf:
            raise BridgeRuntimeError("Its function touches zero, and does not pass through it.")
        system = System(name, lambda _, b, is_adjoint: b / speed, outer)
        value = surface(variable(np.float64(t + lead)), state + slope * lead)
        time = implicit(system, as_value(xp.reshape(array_of(value), -1)), np.asarray(t))[0]
    except BridgeError as error:  # which matters only if this event is used
        message = f"The event of {name} at t={t:.3g} has no derivative. {error}"
        time = refused_if_used(np.array(t), flow.inputs, message)
    return time, state + slope * (time - t)


def _continuous(
    flow: TrackedSolve, event: Function, t: float, y: np.ndarray, slope: np.ndarray
) -> tuple[Function, float]:
    """A continuous function that passes zero at the event, and how long after that to call it.

    For an event that only compares, as `1 if y[0] < level else -1`, that is the comparison's gap.
    """
    span = flow.span[1] - flow.span[0]
    step = _NEAR * span + np.copysign(16 * np.spacing(t), span)
    search = SwitchSearch(flow.watch.name, event, span)
    sample = functools.partial(search.sample, tracked_time=True)
    near, far = (sample(t + each, y + slope * each) for each in (-step, step))
    if near.branches.agrees_with(far.branches):
        return event, 0.0
    wide = [_value(event, t + each, y + slope * each) for each in (-100 * step, 100 * step)]
    if abs(far.rate[0] - near.rate[0]) <= abs(wide[1] - wide[0]) / 2:  # it has only a kink
        return event, 0.0
    flips = search.flips(near, far, tracked_time=True)
    if len(flips) != 1 or not flips[0].has_gap or flips[0].elements.sum() != 1:
        raise BridgeRuntimeError("Its function jumps past zero. Return a difference instead.")
    return gaps_of(event, flips), -step
