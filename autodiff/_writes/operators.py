"""A Tensor's binary operators, such as `+` and `+=`, made from the functions of `gb.xp`."""

from collections.abc import Callable

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.apply import apply
from gradbridge.autodiff._engine.declare import OP_OF
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.unary import with_short_path
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._ops.arithmetic import negative
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes import permissions
from gradbridge.autodiff._writes.assign import adopts_memory, check_cast, store, write
from gradbridge.autodiff._writes.memory import is_written
from gradbridge.autodiff._writes.results import returning_new


def forward(function: Function) -> Function:
    """The method for `x + y`. An operand that opts out of NumPy's ufuncs gets its own turn."""
    op, function = OP_OF.get(function), returning_new(function)

    def operator(x: Tensor, y: Operand) -> Result:
        if type(y) is not Tensor and _opts_out(y):
            return NotImplemented
        return function(x, y) if op is None else apply(op, (x, y), {})

    return operator if op is None else with_short_path(op, operator)


def _opts_out(operand: object) -> bool:
    return getattr(operand, "__array_ufunc__", True) is None and adapter_of(operand) is None


def reflected(function: Function) -> Function:
    """The method for `y + x`, such as `__radd__`."""
    function = returning_new(function)
    return lambda y, x: function(x, y)


def augmented(binary: Callable[..., Tensor], symbol: str) -> Callable[[Tensor, Result], Tensor]:
    """The in-place form of a binary operator, such as "+="."""

    def in_place(x: Tensor, y: Operand) -> Tensor:
        if not permissions.is_writable(x):  # a scalar, or an array of JAX's kind, is rebound
            return _update_leaf(x, binary, y, symbol) if x._is_leaf else binary(x, y)
        permissions.check_unprotected(x, symbol)
        if x._alias is not None and symbol in ("+=", "-=") and _adds_directly(x, y):
            write(x, ..., y if symbol == "+=" else negative(y), adds=True)
            return x
        if (result := binary(x, y)) is NotImplemented:
            return result
        return x if adopts_memory(x, result) else store(x, result, symbol)

    return in_place


def _update_leaf(leaf: Tensor, binary: Callable[..., Tensor], y: Operand, symbol: str) -> Tensor:
    """Give new data to a leaf over an immutable array. Rebinding would lose an optimizer's step."""
    permissions.check_unprotected(leaf, symbol)
    result = binary(leaf, y)
    check_cast(dtype_of(result), dtype_of(leaf), symbol)
    leaf.data = result
    return leaf


def _adds_directly(x: Tensor, y: Operand) -> bool:
    """Whether a sum can go straight into `x`'s memory, with nothing to cast or to broadcast."""
    return (
        type(y) is Tensor
        and is_written(x)
        and y._adapter is x._adapter
        and (y._data.shape, y._data.dtype) == (x._data.shape, x._data.dtype)
        and KIND[dtype_of(x)] != "bool"
        and x._alias.tracks
        and MODES.get().grad
    )
