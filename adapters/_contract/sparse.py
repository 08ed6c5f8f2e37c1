"""A library's sparse arrays: how each is taken apart into dense ones, and built again."""

import abc
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradbridge.adapters._contract.errors import BridgeBufferError
from gradbridge.adapters._contract.types import Array, Shape

SparseArray: TypeAlias = Any


class SparseLayout(NamedTuple):
    """All of a sparse array but its dense arrays.

    The axes of `shape` are the batch axes, then the sparse ones, then the dense ones. The values
    have the batch axes, one axis of entries, a block's two axes in "bsr", and the dense axes.

    | format | index arrays, each with the batch axes first |
    |---|---|
    | "coo" | one for each sparse axis, or one in which they are stacked along `index_axis` |
    | "csr", "csc", "bsr" | where each row or column starts, then each entry's other index |
    """

    format: str
    shape: Shape
    batch_axes: int = 0
    dense_axes: int = 0
    index_axis: int | None = None
    is_sorted: bool = False  # it is known that the entries are in the format's own order
    is_unique: bool = False  # it is known that no place has two
    is_padded: bool = False  # an entry may lie out of bounds, and then stands for nothing
    scipy_class: str = ""  # the name of its class, if it came from SciPy
    must_share: bool = False  # the values may not be copied
    treedef: Hashable = None  # how JAX builds it again, if it is one of JAX's older classes

    @property
    def sparse_shape(self) -> Shape:
        return self.shape[self.batch_axes : len(self.shape) - self.dense_axes]

    @property
    def minor_size(self) -> int:
        """In "csr" or "csc", the length of the axis that each entry's own index counts along."""
        return self.sparse_shape[self.format != "csc"]

    @property
    def is_canonical(self) -> bool:
        return self.is_sorted and self.is_unique

    def check_may_copy(self, reason: str) -> None:
        """Raise if the values must be shared. `reason` says why they would have to be copied."""
        if self.must_share:
            raise BridgeBufferError(
                f"The sparse array's memory cannot be shared, because of {reason}. "
                "Leave copy= unset to allow a copy."
            )


class SparseParts(NamedTuple):
    layout: SparseLayout
    values: Array
    indices: Sequence[Array]


class SparseKind(abc.ABC):
    """One library's sparse arrays.

    `take_apart` and `build` are differentiable for the values, and change none of their inputs.
    """

    shares_classes = False  # the adapter's own `owns` is true of its sparse arrays too

    @abc.abstractmethod
    def owns(self, value: object) -> bool:
        """Whether this is one of the library's sparse arrays."""

    def owns_any(self, arrays: Iterable[object]) -> bool:
        """Whether any of these arrays of the library is sparse."""
        return any(map(self.owns, arrays))

    @abc.abstractmethod
    def take_apart(self, array: SparseArray) -> SparseParts:
        """The layout, the values and the indices. They share the array's memory where possible."""

    @abc.abstractmethod
    def build(self, parts: SparseParts) -> SparseArray:
        """An array in this format, or else the nearest, from the library's own dense arrays."""
