"""Item assignment to a sparse matrix, at a cost that does not grow with the matrix."""

import bisect

import numpy as np
from scipy import sparse

from gradbridge.adapters._contract.types import Index
from gradbridge.autodiff import xp
from gradbridge.autodiff._scipy.sparse.entries import Entries
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, is_tracked, plain


class Draft:
    """A matrix that is being assigned to.

    SciPy makes the assignments in a matrix of labels, as `labels_for` describes them. The values
    that the labels stand for are only appended to `chunks`, and are put in order by `finished`.
    """

    def __init__(self, entries: Entries) -> None:
        entries = entries.summed()
        self.labels, self.dtype = sparse.lil_array(entries.labels()), entries.values.dtype
        self.chunks: list[Dense] = [np.zeros(1, self.dtype), entries.values.copy()]
        self._starts = [0, 1, 1 + len(entries.values)]

    def labelled(self, new: Dense | Entries) -> SciPyValue:
        """Keep some new values, and return what to assign to the labels in their place."""
        start = self._starts[-1]
        if isinstance(new, Entries):
            new = new.summed()
            values, labels = new.values, new.labels(start)
        else:
            values = xp.reshape(new, -1)
            labels = np.arange(start, start + new.size, dtype=float).reshape(new.shape)
            if not is_tracked(new):  # a constant zero is not stored, so `A[i] = 0` stays sparse
                labels = labels * (plain(new) != 0)
        self.chunks.append(xp.astype(values, self.dtype))
        self._starts.append(start + len(values))
        return labels

    def item(self, key: Index) -> Dense:
        """The value of one element, without finishing the matrix."""
        label = int(self.labels[key])
        chunk = bisect.bisect(self._starts, label) - 1
        return self.chunks[chunk][label - self._starts[chunk]]

    def finished(self) -> Entries:
        return Entries.from_labels(self.labels, xp.concat(self.chunks))
