"""*Decisions*: the points at which a float gives a discrete result, such as a mask or an index.

A derivative does not see how a decision would change with its operands. That matters inside a
solver's callback, since the solution moves with it. A solver's rule therefore sets an observer, and
every way from a Tensor to a discrete result reports to it through `decided`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TypeAlias, TypeVar, cast

R = TypeVar("R")

# Takes the arguments of `decided`, and returns the result that the caller is to go on with.
Observer: TypeAlias = Callable[[str, Sequence[object], Mapping[str, object], object], object]

OBSERVER: ContextVar[Observer | None] = ContextVar("gradbridge decisions", default=None)

# The ops that have a derivative and yet jump, and `abs`, since `x / abs(x)` does. Every op without
# a derivative is a decision too.
JUMPING_OPS = frozenset(
    {"atan2", "ceil", "copysign", "floor", "floor_divide", "remainder", "round", "sign", "trunc"}
) | {"abs"}


def decided(name: str, operands: Sequence[object], options: Mapping[str, object], result: R) -> R:
    """Report the plain `result` of the op or function of this name. Returns the result to use.

    That is `result` itself, unless the observer is trying out the other side of the decision.
    """
    observer = OBSERVER.get()
    return result if observer is None else cast(R, observer(name, operands, options, result))
