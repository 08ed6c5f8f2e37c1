"""The stored entries of a sparse matrix, and their arithmetic.

An entry stays stored when its value is zero, since its gradient need not be.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gradbridge.adapters._contract.types import Shape
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.indexing import scatter_add
from gradbridge.autodiff._scipy.mechanisms import host_op, picked
from gradbridge.autodiff._scipy.values import Dense, SciPyObject
from gradbridge.autodiff._types import Operand


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where the entries are, in the order of their values. A place may be named twice."""

    coords: tuple[np.ndarray, ...]
    shape: Shape
    distinct: bool = False  # it is known that no place is named twice

    @functools.cached_property
    def T(self) -> "Pattern":
        return Pattern(self.coords[::-1], self.shape[::-1], self.distinct)

    def keys(self, order: str = "C") -> np.ndarray:
        """Each entry's index in the flattened matrix, by rows ("C") or by columns ("F")."""
        step = 1 if order == "C" else -1
        coords, shape = self.coords[::step], self.shape[::step]
        keys = np.asarray(coords[0], np.int64)
        for each, size in zip(coords[1:], shape[1:], strict=True):
            keys = keys * size + each
        return keys

    def holding(self, values: np.ndarray) -> SciPyObject:
        """SciPy's COO array with these plain values at these places."""
        return sparse.coo_array((values, self.coords), shape=self.shape, copy=True)

    def sampled(self, left: Operand, right: Operand) -> Dense:
        """`left @ adjoint(right)`, at these places only."""
        rows, columns = self.coords
        return xp.sum(xp.take(left, rows, 0) * xp.take(xp.conj(right), columns, 0), -1)


class Entries(NamedTuple):
    """A sparse matrix as a vector of values, which may be tracked, and the place of each."""

    values: Dense
    pattern: Pattern

    @classmethod
    def of(cls, matrix: SciPyObject) -> "Entries":
        """A copy of the entries of a plain SciPy matrix."""
        coo = matrix.tocoo(copy=True)
        return cls(coo.data, Pattern(tuple(coo.coords), coo.shape))

    @classmethod
    def from_labels(cls, labels: SciPyObject, elements: Operand) -> "Entries":
        """The `elements` that a SciPy matrix of labels stands for. See `labels_for`."""
        values, pattern = cls.of(labels)
        return cls(picked(elements, values), pattern)

    def labels(self, start: int = 1) -> SciPyObject:
        """A SciPy matrix of this pattern, whose values number the entries from `start`."""
        return self.pattern.holding(np.arange(start, start + len(self.values), dtype=float))

    def summed(self, order: str | None = None) -> "Entries":
        """The entries with duplicates added up, sorted by rows ("C") or columns ("F") if asked."""
        values, pattern = self
        if order is None and pattern.distinct:
            return self
        keys = pattern.keys(order or "C")
        if np.all(keys[1:] > keys[:-1]):
            return Entries(values, Pattern(pattern.coords, pattern.shape, True))
        ranking = np.argsort(keys, kind="stable")
        keys = keys[ranking]
        first = np.append(True, keys[1:] != keys[:-1])
        places = np.empty_like(ranking)
        places[ranking] = np.cumsum(first) - 1
        kept = ranking[first]
        return Entries(
            scatter_add(values, (places,), kept.shape),
            Pattern(tuple(each[kept] for each in pattern.coords), pattern.shape, True),
        )

    def plus(self, other: "Entries") -> "Entries":
        pairs = zip(self.pattern.coords, other.pattern.coords, strict=True)
        pattern = Pattern(tuple(map(np.concatenate, pairs)), self.pattern.shape)
        return Entries(xp.concat([self.values, other.values]), pattern)

    def times(self, other: "Entries") -> "Entries":
        """The elementwise product."""
        (ours, pattern), (theirs, places) = self.summed(), other.summed()
        _, here, there = np.intersect1d(pattern.keys(), places.keys(), True, True)
        coords = tuple(each[here] for each in pattern.coords)
        return Entries(ours[here] * theirs[there], Pattern(coords, pattern.shape, True))

    def matmul(self, other: "Entries") -> "Entries":
        """The matrix product, with an entry for each term. `summed` adds up those at one place."""
        (ours, left), (theirs, right) = self.summed(), other.summed("C")
        (rows, inner), (meets, columns) = left.coords, right.coords
        lengths = np.bincount(meets, minlength=right.shape[0])
        counts = lengths[inner]
        here = np.repeat(np.arange(len(inner)), counts)
        there = np.arange(len(here)) + (np.cumsum(lengths)[inner] - np.cumsum(counts))[here]
        pattern = Pattern((rows[here], columns[there]), (left.shape[0], right.shape[1]))
        return Entries(ours[here] * theirs[there], pattern)

    def kron(self, other: "Entries") -> "Entries":
        axes = list(
            zip(self.pattern.coords, other.pattern.coords, other.pattern.shape, strict=True)
        )
        coords = tuple(np.ravel(a[:, None] * np.int64(size) + b) for a, b, size in axes)
        shape = tuple(np.multiply(self.pattern.shape, other.pattern.shape).tolist())
        return Entries(xp.reshape(self.values[:, None] * other.values, -1), Pattern(coords, shape))

    def dot(self, dense: Dense) -> Dense:
        """The product with a dense vector or matrix."""
        if dense.ndim == 1:
            return self.dot(dense[:, None])[:, 0]
        return _product(self.values, dense, pattern=self.pattern)

    def total(self, *axes: int) -> Dense:
        """The dense sums over all axes but these."""
        coords, shape = self.pattern.coords, self.pattern.shape
        return scatter_add(
            self.values, tuple(coords[a] for a in axes), tuple(shape[a] for a in axes)
        )


def _dense_factor_grad(grad: Dense, values: Operand, pattern: Pattern) -> Dense:
    return _product(xp.conj(values), grad, pattern=pattern.T)


@host_op(
    values=lambda grad, dense, pattern: pattern.sampled(grad, dense),
    dense=_dense_factor_grad,
    sparsity="bilinear",
)
def _product(values: np.ndarray, dense: np.ndarray, /, pattern: Pattern) -> np.ndarray:
    return sparse.coo_array((values, pattern.coords), shape=pattern.shape) @ dense
