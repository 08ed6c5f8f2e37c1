"""`SparseTensor`: what stands for any of SciPy's sparse classes, once its values are tracked."""

import functools
import operator

import numpy as np
from scipy import sparse

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Shape
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.sparse.entries import Entries
from gradbridge.autodiff._scipy.sparse.storage import ORDERS, SparseStorage
from gradbridge.autodiff._scipy.values import Argument, plain
from gradbridge.autodiff._tensor import Operand


class SparseTensor(SparseStorage):
    """Tracked entries, with the arithmetic of one of SciPy's classes."""

    def _computed(self, entries: Entries) -> "SparseTensor":
        """The result of arithmetic between two matrices."""
        format = "csc" if self.format == "csc" else "csr"
        return SparseTensor(entries.summed(ORDERS[format]), format, legacy=self._legacy)

    def sum(self, axis: int | None = None) -> Operand:
        if axis is None or self.ndim == 1:
            return xp.sum(self.entries.values)
        kept = set(range(self.ndim)) - {range(self.ndim)[axis]}
        return self._dense(self.entries.total(*sorted(kept)), "sum with axis=")

    def mean(self, axis: int | None = None) -> Operand:
        return self.sum(axis) / (float(np.prod(self.shape)) if axis is None else self.shape[axis])

    def trace(self, offset: int = 0) -> Operand:
        return xp.sum(self.diagonal(offset))

    def conjugate(self, copy: bool = True) -> "SparseTensor":
        return self.copy()._mapped(xp.conj)

    conj = conjugate
    real = property(lambda self: self._mapped(xp.real))
    imag = property(lambda self: self._mapped(xp.imag))

    def __neg__(self) -> "SparseTensor":
        return self._mapped(xp.negative)

    def __abs__(self) -> "SparseTensor":
        return self._like(self.entries.summed())._mapped(xp.abs)

    def power(self, n: Operand) -> "SparseTensor":
        if np.ndim(n) or not n > 0:
            raise unsupported(f"A sparse matrix to the elementwise power {n}", "Pass one above 0")
        return self._like(self.entries.summed())._mapped(lambda values: values**n)

    def __pow__(self, n: Operand) -> "SparseTensor":
        if not self._legacy:
            return self.power(n)
        if not isinstance(n, int | np.integer) or n < 1:
            raise unsupported(f"A sparse matrix to the power {n}", "Pass a positive integer")
        return functools.reduce(operator.matmul, [self] * (n - 1), self.copy())

    def multiply(self, other: Argument) -> "SparseTensor":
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

    def __mul__(self, other: Argument) -> Argument:
        return self @ other if self._legacy and not _is_scalar(other) else self.multiply(other)

    def __rmul__(self, other: Argument) -> Argument:
        if sparse.issparse(other):
            return SparseTensor.of(other) * self
        return (
            self.__rmatmul__(other)
            if self._legacy and not _is_scalar(other)
            else self.multiply(other)
        )

    def __truediv__(self, other: Operand) -> "SparseTensor":
        if sparse.issparse(other):
            raise unsupported(
                "Dividing by a sparse matrix, which gives a dense one,", "Use toarray()"
            )
        return self.multiply(1 / other if _is_scalar(other) else 1 / array_of(other))

    def _scaled_in_place(self, result: "SparseTensor", other: Operand) -> "SparseTensor":
        if not _is_scalar(other):
            return result
        self._state = result.entries
        return self

    def __imul__(self, other: Operand) -> "SparseTensor":
        return self._scaled_in_place(self * other, other)

    def __itruediv__(self, other: Operand) -> "SparseTensor":
        return self._scaled_in_place(self / other, other)

    def __add__(self, other: Argument) -> Argument:
        if sparse.issparse(other):
            _check_shapes("add", self.shape, other.shape, self.shape == other.shape)
            return self._computed(self.entries.plus(SparseTensor.of(other).entries))
        if not _is_scalar(other):
            return self._dense(self.toarray() + other, "Adding a dense array to the entries")
        if getattr(other, "requires_grad", False) or other != 0:
            raise unsupported("Adding a number to a sparse matrix", "Add a multiple of eye_array")
        return self.copy()

    def __radd__(self, other: Argument) -> Argument:
        return SparseTensor.of(other) + self if sparse.issparse(other) else self + other

    def __sub__(self, other: Argument) -> Argument:
        return self + -(other if sparse.issparse(other) else array_of(other))

    def __rsub__(self, other: Argument) -> Argument:
        return (-self).__radd__(other)

    def __matmul__(self, other: Argument) -> Argument:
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

    def __rmatmul__(self, other: Argument) -> Argument:
        if sparse.issparse(other):
            return SparseTensor.of(other) @ self
        return (self.T @ array_of(other).T).T

    def dot(self, other: Argument) -> Argument:
        return self * other if _is_scalar(other) else self @ other

    def __eq__(self, other: object) -> Argument:
        return self._plain() == plain(other)

    def __ne__(self, other: object) -> Argument:
        return self._plain() != plain(other)


def _is_scalar(x: Argument) -> bool:
    return not sparse.issparse(x) and not array_of(x).ndim


def _check_shapes(verb: str, left: Shape, right: Shape, fits: bool) -> None:
    if not fits:
        raise BridgeValueError(
            f"Cannot {verb} a tracked sparse matrix of shape {left} and an operand of shape "
            f"{right}. Give them shapes that match."
        )
