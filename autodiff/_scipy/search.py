"""Finding the times within a solver's step at which an ODE's callback changes its branches."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.graph import Node, clock
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._scipy.branches import Branches, Flip, flips_between, with_branches
from gradbridge.autodiff._scipy.values import plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand

# These three are fractions of the solver's step.
_BRACKET = 1e-11  # the width to which a change is located
_WINDOW = 1e-4  # the shortest interval that is split on suspicion of a flip and its return
_CROWDED = 1e-6  # two changes this close may be rounding noise

_ROUNDING = {"float32": 1e-5, "complex64": 1e-5, "float16": 1e-2}  # after a cast to each
_SUSPICIONS = 30  # intervals that are split on suspicion, between one change and the next
_MOST_CROWDED = 1000  # changes in a row


class Sample(NamedTuple):
    """One call of the callback, with the branches that it took."""

    t: float
    y: np.ndarray
    rate: np.ndarray
    branches: Branches
    rounding: float  # the relative change of the rate that its casts to less precision explain


def variable(value: np.ndarray | np.generic) -> Tensor:
    """A tracked Tensor that depends on nothing else."""
    return backward.argument(Tensor(value.copy(), NUMPY))


class SwitchSearch:
    """Locates the changes of branches in a callback, `function(t, y)`.

    It calls the function on Tensors, so that the tape reports each decision on the time or the
    state.

    Args:
        span: The length of the whole solve.
        tracked_state: If false, the state is passed as a plain array.
    """

    def __init__(
        self, name: str, function: Function, span: float, *, tracked_state: bool = True
    ) -> None:
        self.name, self.function, self.span = name, function, abs(span) or 1.0
        self._tracked_state, self._time_as_tensor, self._noisy = tracked_state, True, False
        self._largest_rate: np.ndarray | float = 0.0  # of each component, at the ends of the step

    def sample(
        self, t: float, y: np.ndarray, forced: Sequence[Flip] = (), *, tracked_time: bool = False
    ) -> Sample:
        """Call the callback once. The decisions in `forced` take their `after` side."""

        def at(time: Operand) -> Sample:
            state = variable(y) if self._tracked_state else y.copy()
            since = clock()
            rate, branches = with_branches(lambda: array_of(self.function(time, state)), forced)
            rounding = _rounding_in(rate._node if type(rate) is Tensor else None, since)
            return Sample(t, y, np.array(plain(rate)).ravel(), branches, rounding)

        if tracked_time:
            return at(variable(np.float64(t)))
        if self._time_as_tensor:
            try:
                return at(Tensor(np.float64(t), NUMPY))
            except Exception:  # compiled code needs a float. That hides only jumps at fixed times.
                self._time_as_tensor = False
        return at(t)

    def flips(self, near: Sample, far: Sample, *, tracked_time: bool = False) -> list[Flip]:
        """The decisions whose outcomes differ between two samples."""

        def after(forced: Sequence[Flip]) -> Branches:
            return self.sample(far.t, far.y, forced, tracked_time=tracked_time).branches

        return flips_between(near.branches, after)

    def have_one_rate(self, first: Sample, second: Sample) -> bool:
        """Whether two samples' rates differ by no more than rounding, or than a kink explains."""
        rounding = 100 * np.finfo(np.result_type(first.rate, first.y, 1.0)).eps
        rounding = max(min(rounding, _ROUNDING["float16"]), first.rounding)
        size = np.maximum(self._largest_rate, np.abs(first.rate)) + np.abs(first.y) / self.span
        return bool(np.all(np.abs(first.rate - second.rate) <= rounding * size))

    def changes(
        self, start: Sample, end: Sample, state_at: Callable[[float], np.ndarray]
    ) -> Iterator[tuple[Sample, Sample]]:
        """A sample just before and one just after each change of branches in a step, in order."""
        step, self._largest_rate = abs(end.t - start.t), np.fmax(abs(start.rate), abs(end.rate))
        width = max(_BRACKET * step, 4 * np.spacing(max(abs(start.t), abs(end.t))))
        # `near` advances through the step. `ahead` is a stack of later samples, the nearest on top.
        near, ahead, lengths = start, [end], [np.inf, np.inf]
        suspicions, crowded, previous = _SUSPICIONS, 0, np.inf
        while ahead:
            far = ahead[-1]
            length, middle = abs(far.t - near.t), (near.t + far.t) / 2
            if not self._differ(near, far):
                if suspicions and length > _WINDOW * step and near.branches.margins().size:
                    between = self.sample(middle, state_at(middle))
                    if self._may_hide_a_window(near, between, far):
                        ahead.append(between)
                        suspicions -= 1
                        continue
            elif length > width:
                stalled = length > lengths[-2] / 2
                t = middle if stalled else _secant(near, far, 0.1 * length**2 / step + width / 3)
                lengths.append(length)
                ahead.append(self.sample(t, state_at(t)))
                continue
            else:
                yield near, far
                crowded = crowded + 1 if abs(far.t - previous) < _CROWDED * step else 0
                self._note_crowding(crowded, far.t)
                suspicions, previous, lengths = _SUSPICIONS, far.t, [np.inf, np.inf]
            near = ahead.pop()

    def _note_crowding(self, count: int, t: float) -> None:
        self._noisy = self._noisy or count > 0
        if count > _MOST_CROWDED:
            raise BridgeRuntimeError(
                f"The callback of {self.name} keeps changing its branch near t={t:.3g}, so the "
                "solution has no reliable derivative. Look for a comparison of two values that "
                "differ only by rounding."
            )

    def _differ(self, near: Sample, far: Sample) -> bool:
        """Whether two samples took different branches, other than by rounding noise.

        A flux limiter on a flat stretch flips with every rounding error, without end. So once such
        noise has shown, a flip counts only if the time causes it, or if it changes the rate.
        """
        if near.branches.agrees_with(far.branches):
            return False
        if not self._noisy or not near.branches.agrees_with(self.sample(far.t, near.y).branches):
            return True
        flips = self.flips(near, far)
        forced = (self.sample(near.t, near.y, flips[: count + 1]) for count in range(len(flips)))
        return not all(self.have_one_rate(near, each) for each in forced)

    def _may_hide_a_window(self, near: Sample, between: Sample, far: Sample) -> bool:
        """Whether a comparison such as `abs(t - peak) < width` may flip and flip back.

        It may if a parabola through its margins at the ends reaches zero, with four times the sag
        that the middle shows.
        """
        if not all(between.branches.agrees_with(each.branches) for each in (near, far)):
            return self._differ(near, between)
        first, middle, last = (each.branches.margins() for each in (near, between, far))
        with np.errstate(invalid="ignore"):
            sag = (first + last) / 2 - middle
            return bool(np.any(16 * sag > (np.sqrt(first) + np.sqrt(last)) ** 2))


def _rounding_in(result: Node | None, since: int) -> float:
    """`Sample.rounding`, from the part of a result's graph that was recorded after `since`."""
    pending, seen, rounding = [result], set[Node](), 1e-9
    while pending:
        if (node := pending.pop()) is not None and node.order >= since and node not in seen:
            seen.add(node)
            pending += node.parents
            if (name := node.dtype_name) in _ROUNDING and any(
                each is not None and each.dtype_name != name for each in node.parents
            ):
                rounding = max(rounding, _ROUNDING[name])
    return rounding


def _secant(near: Sample, far: Sample, overshoot: float) -> float:
    """Where the first flip should be, moved towards the middle so that both ends close in."""
    share, flip = 0.5, next(near.branches.flips_to(far.branches), None)
    if flip is not None and flip.has_gap:
        before, after = flip.gaps_at_ends()
        crosses = np.isfinite(before) & np.isfinite(after) & (np.sign(before) != np.sign(after))
        if crosses.any():
            share = np.min(before[crosses] / (before[crosses] - after[crosses]))
    length = far.t - near.t
    share += np.clip(0.5 - share, -overshoot / abs(length), overshoot / abs(length))
    return float(near.t + np.float64(share) * length)
