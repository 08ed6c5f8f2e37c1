"""The branches that one call of a solver's callback takes: its comparisons, signs and roundings.

The tape reports each such decision. Two calls with the same outcomes evaluate the same continuous
expression. So a callback jumps only where an outcome changes, which is a *flip*, or at a
singularity such as 0 / 0, which `roughness.py` looks for.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine.decisions import OBSERVER, Observer
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import as_value


@contextlib.contextmanager
def observing(observer: Observer | None) -> Iterator[None]:
    """Send the tape's decisions to this observer alone. None hides them."""
    token = OBSERVER.set(observer)
    try:
        yield
    finally:
        OBSERVER.reset(token)


@dataclass(frozen=True)
class Decision:
    """One call of a function that has a discrete result, or that jumps."""

    name: str
    operands: Sequence[SciPyValue]
    options: Mapping[str, SciPyValue]
    result: SciPyValue
    outcome: np.ndarray  # constant wherever the result is continuous

    def agrees_with(self, other: "Decision") -> bool:
        return self.name == other.name and np.array_equal(self.outcome, other.outcome, True)

    def is_like(self, other: "Decision") -> bool:
        """Whether the two could come from the same line of the callback."""
        return self.name == other.name and self.outcome.shape == other.outcome.shape


# The outcome of each op whose result is continuous between its jumps.
_OUTCOMES: dict[str, Function] = {
    "abs": lambda x: np.signbit(np.real(x)) & np.isrealobj(x),
    "remainder": np.floor_divide,
    "copysign": lambda x, y: np.signbit(y) | np.zeros(np.shape(x), bool),
    "atan2": lambda y, x: np.signbit(y) | np.zeros(np.shape(x), bool),
}


def _outcome(name: str, operands: Sequence[SciPyValue], result: SciPyValue) -> np.ndarray:
    if name in _OUTCOMES:
        with np.errstate(all="ignore"):
            return np.asarray(_OUTCOMES[name](*plain(operands)))
    with contextlib.suppress(ValueError):  # it is ragged, as lists of neighbours are
        if (outcome := np.array(result)).dtype.kind in "biufc":
            return outcome
    with np.printoptions(threshold=sys.maxsize):
        return np.array(hash(repr(result)))


def _from_integer(x: Operand, old: np.ndarray, new: np.ndarray, below: SciPyValue) -> Dense:
    """For a step function that has the value `old` from `old - below` to `old - below + 1`."""
    return x - (old - below + (new > old))


def _from_edge(edges: Dense, x: Dense, old: np.ndarray, new: np.ndarray) -> Dense:
    return x - np.take(edges, old - (new < old))


def _between_picks(x: Dense, old: np.ndarray, new: np.ndarray, axis: int | None) -> Dense:
    x, axis = (np.ravel(x), 0) if axis is None else (x, axis)
    shape = [-1 if each == axis % x.ndim else size for each, size in enumerate(x.shape)]
    first, second = (np.take_along_axis(x, each.reshape(shape), axis) for each in (old, new))
    return (first - second).reshape(old.shape)


def _each(names: str, gap: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), gap)


_COMPARISONS = ("less", "less_equal", "greater", "greater_equal")

# `gap(old, new, *operands, **options)` is a smooth function of the operands, in the outcome's
# shape, that passes zero where the outcome leaves `old` for `new`.
_GAPS: dict[str, Function] = {
    **dict.fromkeys(
        (*_COMPARISONS, "equal", "not_equal"), lambda old, new, x, y: np.subtract(x, y)
    ),
    **_each("abs sign signbit bool", lambda old, new, x: x),
    "atan2": lambda old, new, y, x: y,
    "copysign": lambda old, new, x, y: y,
    "floor": lambda old, new, x: _from_integer(x, old, new, 0),
    "ceil": lambda old, new, x: _from_integer(x, old, new, 1),
    "round": lambda old, new, x, *digits, **_: _from_integer(x, old, new, 0.5),
    **_each("trunc int", lambda old, new, x: _from_integer(x, old, new, old + new < 0)),
    **_each("floor_divide remainder", lambda old, new, x, y: _from_integer(x / y, old, new, 0)),
    "searchsorted": lambda old, new, edges, x, **_: _from_edge(edges, x, old, new),
    "np.digitize": lambda old, new, x, bins, *right, **_: _from_edge(bins, x, old, new),
    **_each("argmax argmin", lambda old, new, x, axis=None, **_: _between_picks(x, old, new, axis)),
    "argsort": lambda old, new, x, axis=-1, **_: _between_picks(x, old, new, axis),
}


class Flip(NamedTuple):
    """Some elements of a decision, whose outcome differs between two calls."""

    position: int  # among the decisions of a call
    before: Decision
    after: Decision
    elements: np.ndarray  # a mask

    @classmethod
    def of(cls, position: int, before: Decision, after: Decision) -> "Flip":
        differs = before.outcome != after.outcome if before.is_like(after) else True
        return cls(position, before, after, np.asarray(differs))

    @property
    def has_gap(self) -> bool:
        return self.before.name in _GAPS and self.before.is_like(self.after)

    @property
    def is_tracked(self) -> bool:
        return any(type(each) is Tensor and each.requires_grad for each in self.before.operands)

    def gaps(self, operands: Sequence[Operand]) -> Dense:
        """For each element, a smooth function of the decision's operands that is 0 at the flip."""
        old, new = self.before.outcome, self.after.outcome
        with np.errstate(all="ignore"):
            gaps = _GAPS[self.before.name](old, new, *operands, **self.before.options)
        return np.ravel(np.broadcast_to(np.real(gaps), old.shape))[self.elements.ravel()]

    def gaps_at_ends(self) -> tuple[np.ndarray, np.ndarray]:
        before, after = (self.gaps(plain(each.operands)) for each in (self.before, self.after))
        return np.asarray(before), np.asarray(after)

    def reversed(self) -> "Flip":
        return self._replace(before=self.after, after=self.before)

    def forced(self, result: SciPyValue, outcome: np.ndarray) -> SciPyValue:
        """A result of this decision, with the elements on their `after` side."""
        wrong = self.elements & (outcome != self.after.outcome)
        if not wrong.any():
            return result
        return self.after.result if wrong.all() else np.where(wrong, self.after.result, result)


class Branches(list[Decision]):
    """An observer that lists a call's decisions, and can force some of them to another outcome.

    The list has what each decision would have given, whether or not it was forced.
    """

    def __init__(self, forced: Sequence[Flip] = ()) -> None:
        self._forced: dict[int, list[Flip]] = {}
        for flip in forced:
            self._forced.setdefault(flip.position, []).append(flip)

    def __call__(
        self, name: str, operands: Sequence[object], options: Mapping[str, object], result: object
    ) -> object:
        if not any(type(each) is Tensor and dtype_of(each) in INEXACT for each in operands):
            return result  # it only combines earlier decisions
        kept = [each.copy() if type(each) is np.ndarray else as_value(each) for each in operands]
        decision = Decision(name, kept, options, result, _outcome(name, operands, result))
        for flip in self._forced.get(len(self), ()):
            if flip.after.is_like(decision):
                result = flip.forced(result, decision.outcome)
        self.append(decision)
        return result

    def agrees_with(self, other: "Branches") -> bool:
        return len(self) == len(other) and all(map(Decision.agrees_with, self, other))

    def flips_to(self, other: "Branches") -> Iterator[Flip]:
        """The decisions that differ in another call. Only the first is sure to be comparable.

        After it the two calls may have run different lines, unless one was forced by `held`.
        """
        for position, (before, after) in enumerate(zip(self, other, strict=False)):
            if before.name != after.name:
                return
            if not before.agrees_with(after):
                yield Flip.of(position, before, after)

    def held(self) -> list[Flip]:
        """The flips that force another call to take the same branches as this one."""
        return [Flip(position, each, each, np.array(True)) for position, each in enumerate(self)]

    def margins(self) -> np.ndarray:
        """How far each comparison is from its other outcome."""
        compared = [plain(each.operands) for each in self if each.name in _COMPARISONS]
        with np.errstate(all="ignore"):
            return np.abs(np.concatenate([[], *(np.ravel(np.subtract(*x)) for x in compared)]))


def with_branches(
    call: Callable[[], SciPyValue], forced: Sequence[Flip] = ()
) -> tuple[SciPyValue, Branches]:
    """The call's result and its decisions. A branch that is forced and fails gives NaN."""
    branches = Branches(forced)
    with observing(branches), _modes.changed(grad=True, balanced=False, autocast=None):
        if not forced:
            return call(), branches
        with np.errstate(all="ignore"), contextlib.suppress(Exception):
            return call(), branches
    return np.nan, branches


def flips_between(before: Branches, after: Callable[[Sequence[Flip]], Branches]) -> list[Flip]:
    """Every decision that flips on the way to a second call, and not by way of an earlier flip.

    `after(forced)` makes that call. It is held to the first call's branches, so that it makes the
    same decisions in the same order.
    """

    def is_undefined(flip: Flip) -> bool:
        """As after `sqrt(y) if y > 0 else 0`, when that is held at a negative y."""
        return any(type(x) is Tensor and np.isnan(plain(x)).any() for x in flip.after.operands)

    flips = list(before.flips_to(after(before.held())))
    return flips[:1] + [flip for flip in flips[1:] if not is_undefined(flip)]
