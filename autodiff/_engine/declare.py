"""Declaring ops. `docs/adding-an-op.md` has worked examples."""

import functools
import inspect
from collections.abc import Callable
from typing import (
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from gradbridge.adapters._contract.autocast_policy import POLICY
from gradbridge.adapters._contract.types import Function, Namespace
from gradbridge.autodiff._engine.apply import apply
from gradbridge.autodiff._engine.op import Op, Sparsity
from gradbridge.autodiff._engine.unary import with_short_path
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand

P = ParamSpec("P")
R = TypeVar("R")
Slope = Function | float | None  # an operand's rule

OPS: dict[str, Op] = {}
OP_OF: dict[Function, Op] = {}  # by the function that calls it


class _Flags(TypedDict, total=False):
    wide: bool
    fresh: bool
    view: bool
    sparsity: Sparsity


class Unary(Protocol):
    def __call__(self, x: Operand, /) -> Result: ...


class Binary(Protocol):
    def __call__(self, x: Operand, y: Operand, /) -> Result: ...


def op(
    *,
    joint: Function | None = None,
    memory_bound: bool = False,
    wide: bool = False,
    fresh: bool = False,
    view: bool = False,
    sparsity: Sparsity | None = None,
    **rules: Slope,
) -> Callable[[Callable[Concatenate[Namespace, P], R]], Callable[P, R]]:
    """Declare an op from `forward(xp, operand, ..., /, static, ...)`, which gets raw arrays.

    Each of `rules` is named after an operand, and gives its gradient. The rule's parameters say
    what it reads, and nothing else is kept: `grad`, `out`, any operand, any static argument, or
    `ghost`, the operand's shape and dtype. Without `grad`, it returns the slope of a holomorphic,
    elementwise function, or a tuple of factors to apply in turn; a number is a constant slope,
    and a slope of None gives zeros whatever the gradient.
    The engine undoes broadcasting and promotion. Rules are written with operators and other ops,
    so that they work on raw arrays, and on Tensors for higher orders.

    Args:
        joint: One rule for all operands, which returns a gradient or None for each. It may also
            read `ghosts`, which has None for each operand that needs no gradient.
        memory_bound: The result is cheap to redo. Every op that can return a view sets this.
        wide: The forward and the rules compute half precision in float32.
        fresh: The rules return newly allocated arrays, which backward may then write into.
        view: A result that lies in the first operand's memory is a view: it shares its writes.
        sparsity: Which elements of the operands go into an element of the result. Backward needs
            that to keep an unused element's NaN out of the gradient. See `Sparsity` in `op.py`.

    A forward that returns a tuple has several outputs. `grad` and `out` are then tuples too, and
    the gradient of an unused output is None.
    """

    def declare(forward: Function) -> Function:
        name = forward.__name__.lstrip("_")
        flags: dict[str, Any] = {"memory_bound": memory_bound, "wide": wide, "fresh": fresh}
        declared = Op(name, forward, rules, joint=joint, view=view, sparsity=sparsity, **flags)
        assigned = ("__module__", "__name__", "__qualname__", "__doc__")
        function = functools.update_wrapper(_register(declared), forward, assigned)
        del function.__wrapped__  # whose signature starts with `xp`
        function.__signature__ = inspect.signature(functools.partial(forward, None))  # type: ignore[attr-defined]
        return function

    return declare


@overload
def elementwise(name: str, *, x: Slope, **flags: Unpack[_Flags]) -> Unary: ...
@overload
def elementwise(name: str, *, x: Slope, y: Slope, **flags: Unpack[_Flags]) -> Binary: ...
def elementwise(
    name: str,
    *,
    wide: bool = True,
    fresh: bool = False,
    view: bool = False,
    sparsity: Sparsity | None = None,
    **rules: object,
) -> Function:
    """Declare the library's own function `name`, with a rule or None for each operand in turn."""
    flags: dict[str, Any] = {"wide": wide, "fresh": fresh, "view": view}
    declared = Op(name, None, rules, memory_bound=True, sparsity=sparsity, **flags)
    function: Any = _register(declared)
    operands = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_ONLY) for each in rules]
    function.__signature__ = inspect.Signature(operands)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The array API's elementwise `{name}`, for Tensors and plain arrays."
    return function


def _register(declared: Op) -> Function:
    if OPS.setdefault(declared.name, declared) is not declared:
        raise ValueError(f"An op named {declared.name} is declared already.")
    count, declared.is_built_in = len(declared.operands), True
    declared.autocast = POLICY.get(declared.name)

    def function(*args: object, **static: object) -> Any:
        if static or len(args) != count:
            args = declared.bind(args, static)
        return apply(declared, args, static)

    result = with_short_path(declared, function)
    OP_OF[result] = declared
    return result
