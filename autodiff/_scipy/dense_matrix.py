"""The `np.matrix` that `sum(axis)`, `todense` and the like give for a tracked `csr_matrix`."""

import operator
from typing import NoReturn

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.values import Argument, StandIn, plain
from gradbridge.autodiff._tensor import Operand


def as_array(x: Argument) -> Operand:
    return x.A if type(x) is DenseMatrix else array_of(x)


def _elementwise(function: Function) -> tuple[Function, Function]:
    """An operator's method, and the reflected one."""
    return (
        lambda self, other: DenseMatrix(function(self.A, as_array(other))),
        lambda self, other: DenseMatrix(function(as_array(other), self.A)),
    )


class DenseMatrix(StandIn):
    """Only enough of `np.matrix` to add to one, and to get its array out."""

    def __init__(self, array: Operand) -> None:
        self.A, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, 2

    def _tensors(self) -> Operand:
        return self.A

    def _plain(self) -> np.matrix:
        return plain(self.A).view(np.matrix)

    A1 = property(lambda self: self.A.ravel())
    T = property(lambda self: DenseMatrix(self.A.T))
    __add__, __radd__ = _elementwise(operator.add)
    __sub__, __rsub__ = _elementwise(operator.sub)
    __truediv__, __rtruediv__ = _elementwise(operator.truediv)

    def flatten(self) -> "DenseMatrix":
        return DenseMatrix(self.A.flatten()[None])

    def ravel(self) -> "DenseMatrix":
        return DenseMatrix(self.A1[None])

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise unsupported("This use of a tracked np.matrix", "Call np.asarray on it first")

    __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __pow__ = __neg__ = __array__ = _refuse
    __getitem__ = __setitem__ = __iadd__ = __isub__ = __itruediv__ = __eq__ = __ne__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(f"np.matrix has no attribute {name!r}")
        self._refuse()
