"""Comparisons, masks and `where`."""

from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine.declare import elementwise, op
from gradbridge.autodiff._engine.generic import native_device
from gradbridge.autodiff._tensor import SCALARS, Result
from gradbridge.autodiff._types import Operand

equal = elementwise("equal", x=None, y=None)
not_equal = elementwise("not_equal", x=None, y=None)
greater = elementwise("greater", x=None, y=None)
greater_equal = elementwise("greater_equal", x=None, y=None)
less = elementwise("less", x=None, y=None)
less_equal = elementwise("less_equal", x=None, y=None)

isfinite = elementwise("isfinite", x=None)
isinf = elementwise("isinf", x=None)
isnan = elementwise("isnan", x=None)
signbit = elementwise("signbit", x=None)

logical_and = elementwise("logical_and", x=None, y=None)
logical_or = elementwise("logical_or", x=None, y=None)
logical_xor = elementwise("logical_xor", x=None, y=None)
logical_not = elementwise("logical_not", x=None)

bitwise_and = elementwise("bitwise_and", x=None, y=None)
bitwise_or = elementwise("bitwise_or", x=None, y=None)
bitwise_xor = elementwise("bitwise_xor", x=None, y=None)
bitwise_invert = elementwise("bitwise_invert", x=None)
bitwise_left_shift = elementwise("bitwise_left_shift", x=None, y=None)
bitwise_right_shift = elementwise("bitwise_right_shift", x=None, y=None)


@op(
    x=lambda grad, condition: where(condition, grad, 0),
    y=lambda grad, condition: where(condition, 0, grad),
    memory_bound=True,
    fresh=True,
    sparsity="selection",
)
def where(xp: Namespace, condition: Array, x: Array, y: Array, /) -> Result:
    """`x` where the condition holds, and `y` elsewhere. The other gets a gradient of exactly 0."""
    like = next((each for each in (condition, x, y) if type(each) not in SCALARS), None)
    if like is None:
        return xp.where(condition, x, y)
    if type(condition) in SCALARS:
        condition = xp.asarray(bool(condition), device=native_device(like))
    elif owner_of(condition).dtype_of(condition) != "bool":
        condition = condition != 0
    if type(x) in SCALARS and type(y) in SCALARS:
        x = xp.asarray(type(x + y)(x) if type(x) is not type(y) else x, device=native_device(like))
    return xp.where(condition, x, y)


@op(x=lambda grad, keep: masked(grad, keep), memory_bound=True, fresh=True, sparsity="selection")
def masked(xp: Namespace, x: Array, keep: Array, /) -> Result:
    """`where(keep, x, 0)`, which some libraries can do faster."""
    return owner_of(x).masked(x, keep)


def quotient_or_zero(x: Operand, y: Operand) -> Result:
    """`x / y`, but 0 where both are 0."""
    return x / where((x == 0) & (y == 0), 1, y)


def nonzero_or_one(x: Operand) -> Result:
    """A divisor that is safe where the quotient is going to be masked, or is 0 anyway."""
    return where(x == 0, 1, x)
