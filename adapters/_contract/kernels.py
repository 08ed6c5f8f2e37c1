"""What the tape needs of a library beyond the array API standard. Every member has a default."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from gradbridge.adapters._contract.arrays import ArrayRole
from gradbridge.adapters._contract.types import Array, Shape


class Guard(Protocol):
    def check(self) -> None:
        """Raise if the memory was written since the guard was made."""


class KernelRole(ArrayRole):
    writes_in_place = False  # `a *= b` and `a += b` reuse the buffer of `a`
    indexes_leading_axes = False  # `a[i]` takes an integer array `i` for fewer axes than `a` has
    has_views = False  # its arrays can be written and share memory: it has the members under Views
    computes_in_numpy = False  # its operators are not the standard's, so NumPy runs the tape's ops
    narrow_matmul = True  # it multiplies half-precision matrices fast, accumulating in float32

    # Computing

    def kernel(self, name: str) -> Callable[..., Any] | None:
        """The library's own version of a function that the standard lacks, such as "erf"."""
        return None

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        """Zeros in the dtype and on the device of an array."""
        return self.xp.zeros(
            shape, dtype=self.native_dtype_of(like), device=self.native_device(like)
        )

    def zeros_like(self, array: Array) -> Array:
        return self.xp.zeros_like(array)

    def add(self, first: Array, second: Array) -> Array:
        """The sum of two gradients, in new memory."""
        return self.xp.add(first, second) if self.computes_in_numpy else first + second

    def masked(self, array: Array, keep: Array) -> Array:
        """A new array with exact zeros outside a boolean mask, even in place of NaN."""
        return self.xp.where(keep, array, 0)

    def get_at(self, array: Array, indices: tuple[Array, ...]) -> Array:
        """`array[indices]`, for integer arrays that index the leading axes."""
        rest = array.shape[len(indices) :]
        if rest and not self.indexes_leading_axes:  # the standard wants an index for every axis
            whole = np.ix_(*map(np.arange, rest))
            leading = [each[(..., *[None] * len(rest))] for each in indices]
            device = self.native_device(array)
            indices = (*leading, *(self.xp.asarray(each, device=device) for each in whole))
        return array[indices]

    def set_at(self, array: Array, key: tuple[Any, ...], values: Array) -> Array:
        """The array with `values` at a basic key. It is the caller's own, and may be reused."""
        if any(each is None for each in key):  # the standard takes new axes only when reading
            key = tuple(each for each in key if each is not None)
            values = self.xp.reshape(values, array[key].shape)
        array[key] = values
        return array

    def add_at(self, array: Array, indices: tuple[Array, ...], values: Array) -> Array:
        """As `set_at`, but adding, at the indices of `get_at`, as often as each is repeated."""
        total = self.to_host(array).copy()  # the standard cannot say this, so NumPy does it
        np.add.at(total, tuple(map(self.to_host, indices)), self.to_host(values))
        return self.from_host(total, self.device_of(array))

    def placed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """`forward`, made to run on its operands' device and in their dtypes, as `xp` does."""
        return forward

    # Views

    def address(self, array: Array) -> int:
        """Where the array's first element lies."""
        raise NotImplementedError

    def strides(self, array: Array) -> tuple[int, ...]:
        """The step along each axis, in bytes."""
        return array.strides

    def strided(self, whole: Array, offset: int, shape: Shape, strides: tuple[int, ...]) -> Array:
        """A view of a row-major array, with its offset and strides counted in elements."""
        raise NotImplementedError

    def copy_in_order(self, array: Array) -> Array:
        """A compact copy. Where the library can, its axes keep their order in memory."""
        return self.clone(array)

    # Keeping values for backward

    def freeze(self, array: Array) -> Array:
        """A view that refuses writes, as far as the library can."""
        return array

    def constant(self, array: Array) -> bool:
        """Whether nobody can write to the array's memory."""
        return self.immutable

    def guard(self, array: Array) -> Guard | None:
        """A check for later writes to the array, or None if the library cannot see them."""
        return None

    def weight_keys(self, arrays: Sequence[Array]) -> dict[int, Hashable]:
        """By position, the address, layout and dtype of each of the arrays that is a weight."""
        return {}

    def held_anyway(self, array: Array) -> bool:
        """Whether the library keeps the array alive through backward, as it does a weight."""
        return False

    def lies_in(self, result: Array, operand: Array) -> bool:
        """Whether a function's result is in its operand's memory."""
        return self.buffer(result)[0] == self.buffer(operand)[0]

    def buffer(self, array: Array) -> tuple[int, int]:
        """The identity and the size of the memory that the array keeps alive."""
        return id(array), self.nbytes(array)
