"""The caller's arrays that a sparse matrix was built on.

SciPy's constructors keep the arrays that they are given, so a later write to one changes the
matrix. A tracked matrix views the array of values where it can. Any other array it copies, and it
refuses to be used after a write to that array.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradbridge.autodiff._scipy.values import CopiedArray, SciPyObject, SciPyValue, plain
from gradbridge.autodiff._tensor import Tensor


class Sources(NamedTuple):
    """What SciPy's own matrix would share with the caller."""

    viewed: Tensor | None = None  # the values, if the tracked matrix shares them too
    copied: CopiedArray | None = None  # the values, if it does not
    indices: tuple[CopiedArray, ...] = ()

    @classmethod
    def like(
        cls,
        model: SciPyObject,
        labels: np.ndarray,
        data: object,
        indices: SciPyValue,
        *,
        can_view: bool,
    ) -> "Sources":
        """Find which of a constructor's arguments SciPy keeps.

        Args:
            model: What the constructor made of `labels`, in place of `data`, and of `indices`.
            indices: The index arrays, as a sequence or as the rows of one array.
            can_view: The tracked matrix stores its values in the order of `data`.
        """
        names = "indices", "indptr", "offsets"
        kept = [getattr(model, name) for name in names if hasattr(model, name)]
        kept += getattr(model, "coords", ())
        watched = tuple(
            CopiedArray(each)
            for each in indices
            if isinstance(each, Tensor | np.ndarray)
            and any(np.may_share_memory(plain(each), array) for array in kept)
        )
        if type(data) is not Tensor or not np.may_share_memory(labels, model.data):
            return cls(indices=watched)
        if can_view:  # SciPy ignores values beyond the last one that `indptr` counts
            return cls(
                viewed=data if len(data) == model.nnz else data[: model.nnz], indices=watched
            )
        return cls(copied=CopiedArray(data), indices=watched)

    def refuse_if_written(self, kind: type) -> None:
        for each in (self.copied, *self.indices):
            if each is not None:
                each.refuse_if_written(kind)

    def with_own_values(self) -> "Sources":
        """For a matrix whose `data` was replaced."""
        return Sources(indices=self.indices)

    def with_copied_values(self) -> "Sources":
        """For a matrix that has copied its values, where SciPy's rearranges them in place."""
        if self.viewed is None:
            return self
        return Sources(copied=CopiedArray(self.viewed), indices=self.indices)

    def scaled(self, scale: Callable[[SciPyValue], SciPyValue]) -> "Sources":
        """Apply `matrix *= number` to the caller's array too, which SciPy would share."""
        if self.copied is None:
            return self
        array = self.copied.array
        array[...] = scale(array)
        return self._replace(copied=CopiedArray(array))
