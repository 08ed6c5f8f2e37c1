"""A Tensor's binary operators, made from the functions of `gb.xp`."""

from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.apply import apply
from gradbridge.autodiff._engine.declare import OP_OF
from gradbridge.autodiff._engine.unary import with_short_path
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._writes.results import returning_new


def forward(function: Function) -> Function:
    """`x + y`. An operand that opts out of NumPy's ufuncs gets its own turn."""
    op, function = OP_OF.get(function), returning_new(function)

    def operator(x: Tensor, y: Operand) -> Operand:
        if type(y) is not Tensor and _opts_out(y):
            return NotImplemented
        return function(x, y) if op is None else apply(op, (x, y), {})

    return operator if op is None else with_short_path(op, operator)


def _opts_out(operand: object) -> bool:
    return getattr(operand, "__array_ufunc__", True) is None and adapter_of(operand) is None


def reflected(function: Function) -> Function:
    function = returning_new(function)
    return lambda y, x: function(x, y)
