"""`SparseTensor`: what stands for any of SciPy's sparse classes, once its values are tracked."""

import functools
import math
import operator

import numpy as np
import numpy.typing as npt
from scipy import sparse

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Axes, Function, Shape
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import axes_of, unsupported
from gradbridge.autodiff._scipy.sparse.entries import Entries
from gradbridge.autodiff._scipy.sparse.storage import ORDERS, SparseStorage
from gradbridge.autodiff._scipy.values import Dense, MatrixResult, SciPyValue, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand


def _comparison(name: str) -> Function:
    """A comparison operator. Its result has no gradient, so SciPy computes it on plain values."""
    return lambda self, other: getattr(operator, name)(self._plain(), plain(other))


class SparseTensor(SparseStorage):
    """Tracked entries, with the arithmetic of one of SciPy's classes."""

    def _computed(self, entries: Entries) -> "SparseTensor":
        """The result of arithmetic between two matrices."""
        format = "csc" if self.format == "csc" else "csr"
        return SparseTensor(entries.summed(ORDERS[format]), format, is_spmatrix=self._is_spmatrix)

    def sum(
        self, axis: Axes = None, dtype: npt.DTypeLike | None = None, out: None = None
    ) -> Dense | MatrixResult:
        if out is not None:
            raise unsupported("A sparse matrix's sum with out=", "Leave that out")
        entries = self.entries if dtype is None else self.astype(dtype).entries
        summed = axes_of(axis, self.ndim)
        if not (kept := [each for each in range(self.ndim) if each not in summed]):
            return xp.sum(entries.values)
        total = entries.total(*kept)
        return self._dense(xp.expand_dims(total, summed) if self._is_spmatrix else total)

    def mean(
        self, axis: Axes = None, dtype: npt.DTypeLike | None = None, out: None = None
    ) -> Dense | MatrixResult:
        count = math.prod(self.shape[each] for each in axes_of(axis, self.ndim))
        return (self / count).sum(axis, dtype, out)

    def trace(self, offset: int = 0) -> Dense:
        return xp.sum(self.diagonal(offset))

    def conjugate(self, copy: bool = True) -> "SparseTensor":
        return self.copy()._mapped(xp.conj) if copy or self.dtype.kind == "c" else self

    def getH(self) -> "SparseTensor":
        return self.conjugate().T

    conj = conjugate
    real = property(lambda self: self._viewing(self._mapped(xp.real)))
    imag = property(lambda self: self._viewing(self._mapped(xp.imag)))

    def __neg__(self) -> "SparseTensor":
        return self._mapped(xp.negative)

    def __abs__(self) -> "SparseTensor":
        return self._like(self.entries.summed())._mapped(xp.abs)

    def power(self, n: Dense | float) -> "SparseTensor":
        if np.ndim(n) or not n > 0:
            raise unsupported(f"A sparse matrix to the elementwise power {n}", "Pass one above 0")
        return self._like(self.entries.summed())._mapped(lambda values: values**n)

    def sqrt(self) -> "SparseTensor":
        return self.power(0.5)

    def __pow__(self, n: Dense | float) -> "SparseTensor":
        if not self._is_spmatrix:
            return self.power(n)
        if not isinstance(n, int | np.integer) or n < 1:
            raise unsupported(f"A sparse matrix to the power {n}", "Pass a positive integer")
        return functools.reduce(operator.matmul, [self] * (n - 1), self.copy())

    def multiply(self, other: SciPyValue) -> "SparseTensor":
        if sparse.issparse(other) and other.shape != self.shape and 1 in other.shape:
            return self.multiply(other.toarray()).tocsr()
        if sparse.issparse(other):
            _check_shapes("multiply", self.shape, other.shape, self.shape == other.shape)
            return self._computed(self.entries.times(SparseTensor.of(other).entries))
        other = other if isinstance(other, int | float | complex) else array_of(other)
        if np.ndim(other):
            fits = np.broadcast_shapes(self.shape, other.shape) == self.shape
            _check_shapes("multiply", self.shape, other.shape, fits)
            factors = xp.broadcast_to(other, self.shape)[self.entries.pattern.coords]
            return self._mapped(lambda values: values * factors).tocoo()
        return self._mapped(lambda values: values * other)

    def __mul__(self, other: SciPyValue) -> SciPyValue:
        return self @ other if self._is_spmatrix and not _is_scalar(other) else self.multiply(other)

    def __rmul__(self, other: object) -> SciPyValue:
        if sparse.issparse(other):
            return SparseTensor.of(other) * self
        return (
            self.__rmatmul__(other)
            if self._is_spmatrix and not _is_scalar(other)
            else self.multiply(other)
        )

    def __truediv__(self, other: Dense | complex) -> "SparseTensor":
        if sparse.issparse(other):
            raise unsupported(
                "Dividing by a sparse matrix, which gives a dense one,", "Use toarray()"
            )
        return self.multiply(1 / other if _is_scalar(other) else 1 / array_of(other))

    def _scaled_in_place(self, scale: Function, other: Operand) -> "SparseTensor":
        """`*=` or `/=`. As in SciPy, only scaling by a number happens in place."""
        result = scale(self, other)
        if not _is_scalar(other):
            return result
        self._sources = self._sources.scaled(lambda array: scale(array, other))
        if type(values := self.entries.values) is Tensor:
            values[...] = result.entries.values  # for whatever shares them
        else:
            self._state = result.entries
        return self

    def __imul__(self, other: SciPyValue) -> "SparseTensor":
        return self._scaled_in_place(operator.mul, other)

    def __itruediv__(self, other: Dense | complex) -> "SparseTensor":
        return self._scaled_in_place(operator.truediv, other)

    def __add__(self, other: SciPyValue) -> SciPyValue:
        if sparse.issparse(other):
            _check_shapes("add", self.shape, other.shape, self.shape == other.shape)
            return self._computed(self.entries.plus(SparseTensor.of(other).entries))
        if not _is_scalar(other):
            return self._dense(self.toarray() + array_of(other))
        if getattr(other, "requires_grad", False) or other != 0:
            raise unsupported("Adding a number to a sparse matrix", "Add a multiple of eye_array")
        return self.copy()

    def __radd__(self, other: object) -> SciPyValue:
        return SparseTensor.of(other) + self if sparse.issparse(other) else self + other

    def __sub__(self, other: SciPyValue) -> SciPyValue:
        return self + -(other if sparse.issparse(other) else array_of(other))

    def __rsub__(self, other: object) -> SciPyValue:
        return (-self).__radd__(other)

    def __matmul__(self, other: SciPyValue) -> SciPyValue:
        other = SparseTensor.of(other) if sparse.issparse(other) else array_of(other)
        fits = self.ndim <= 2 and other.ndim in (1, 2) and self.shape[-1] == other.shape[0]
        _check_shapes("multiply", self.shape, other.shape, fits)
        if self.ndim == 1:
            return (self.reshape(1, -1) @ other)[0]
        if not isinstance(other, SparseTensor):
            return self.entries.dot(other)
        if other.ndim == 1:
            return (self @ other.reshape(-1, 1)).reshape(-1)
        return self._computed(self.entries.matmul(other.entries))

    def __rmatmul__(self, other: SciPyValue) -> SciPyValue:
        if sparse.issparse(other):
            return SparseTensor.of(other) @ self
        return (self.T @ array_of(other).T).T

    def dot(self, other: object) -> SciPyValue:
        return self * other if _is_scalar(other) else self @ other

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, ("eq", "ne", "lt", "le", "gt", "ge")
    )


def _is_scalar(x: SciPyValue) -> bool:
    return not sparse.issparse(x) and not array_of(x).ndim


def _check_shapes(verb: str, left: Shape, right: Shape, fits: bool) -> None:
    if not fits:
        raise BridgeValueError(
            f"Cannot {verb} a tracked sparse matrix of shape {left} and an operand of shape "
            f"{right}. Give them shapes that match."
        )
