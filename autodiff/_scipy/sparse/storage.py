"""How a tracked sparse matrix stores its entries: formats, indexing and assignment.

`matrix.py` adds the arithmetic. Much here mirrors which of SciPy's matrices share their values, so
that a write reaches the same matrices as in the plain call, or else is refused.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn, Self, cast

import numpy as np
import numpy.typing as npt
from scipy import sparse

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Function, Index, ShapeLike
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.mechanisms import picked
from gradbridge.autodiff._scipy.sparse.edits import Draft
from gradbridge.autodiff._scipy.sparse.entries import Entries, Pattern
from gradbridge.autodiff._scipy.sparse.sources import Sources
from gradbridge.autodiff._scipy.values import (
    Dense,
    MatrixResult,
    SciPyObject,
    SciPyValue,
    StandIn,
    plain,
)
from gradbridge.autodiff._types import Operand

ORDERS = {"csr": "C", "csc": "F"}
SHARING = "csr", "csc", "coo"  # these have `data`, and a transpose shares it


def _converter(format: str) -> Function:
    return lambda self, copy=False: self.asformat(format, copy)


def _rearranging_method(name: str) -> Function:
    """Our version of a method of SciPy's that only moves entries about."""

    def method(self: "SparseStorage", *args: object, **kwargs: object) -> SciPyValue:
        args, kwargs = plain((args, kwargs))
        return self.moved(lambda labels: getattr(labels, name)(*args, **kwargs), [self])

    return method


class SparseStorage(StandIn):
    """Tracked entries, in the format of one of SciPy's classes.

    Args:
        is_spmatrix: It stands for a `*_matrix` class, whose `*` is the matrix product.
        pruned: SciPy would have dropped the zeros that are stored here for their gradients.
    """

    def __init__(
        self, entries: Entries, format: str, *, is_spmatrix: bool, pruned: bool = True
    ) -> None:
        self._state: Entries | Draft = entries
        self.format, self.shape, self._is_spmatrix = format, entries.pattern.shape, is_spmatrix
        self.ndim, self._pruned = len(self.shape), pruned
        self._sharers: list[weakref.ref[SparseStorage]] = []  # the matrices that share its values
        self._sources = Sources()

    @classmethod
    def of(cls, matrix: SciPyValue) -> Self:
        """Any sparse or dense matrix. Every element of a dense one is stored."""
        if isinstance(matrix, SparseStorage):
            return cast(Self, matrix)
        if sparse.issparse(matrix):
            is_spmatrix = isinstance(matrix, sparse.spmatrix)
            return cls(Entries.of(matrix), matrix.format, is_spmatrix=is_spmatrix, pruned=False)
        dense = np.atleast_2d(array_of(matrix))
        kept = (
            np.ones(dense.shape, bool)
            if getattr(dense, "requires_grad", False)
            else plain(dense) != 0
        )
        pattern = Pattern(kept.nonzero(), dense.shape, True)
        return cls(Entries(dense[pattern.coords], pattern), "coo", is_spmatrix=True)

    @classmethod
    def moved(cls, function: Function, matrices: Sequence["SparseStorage"]) -> SciPyValue:
        """`function(*matrices)`, for a function of SciPy's that only moves entries about."""
        parts = [each.entries.summed() for each in matrices]
        starts = np.cumsum([1, *(len(each.values) for each in parts)])
        labels = [
            m.__class__(part.labels(at))
            for m, part, at in zip(matrices, parts, starts, strict=False)
        ]
        elements = xp.concat([np.zeros(1, bool), *(each.values for each in parts)])
        return cls.from_labels(
            function(*labels), elements, pruned=any(each._pruned for each in matrices)
        )

    @classmethod
    def from_labels(cls, labels: SciPyValue, elements: Operand, *, pruned: bool) -> SciPyValue:
        """The tracked result for what SciPy made of labels: a matrix or a number."""
        if isinstance(labels, np.matrix):
            return MatrixResult(picked(elements, labels))
        if not sparse.issparse(labels):
            return picked(elements, labels)
        entries, is_spmatrix = (
            Entries.from_labels(labels, elements),
            isinstance(labels, sparse.spmatrix),
        )
        return cls(entries, labels.format, is_spmatrix=is_spmatrix, pruned=pruned)

    def share_as(
        self, model: SciPyObject, labels: np.ndarray, data: object, indices: object
    ) -> None:
        """Share the constructor's arguments as SciPy's own matrix would. See `Sources.like`."""
        self._sources = Sources.like(model, labels, data, indices, can_view=self.format in SHARING)
        if (viewed := self._sources.viewed) is not None:
            self._state = self.entries._replace(values=viewed)

    def _viewing(self, result: Self) -> Self:
        """Note that SciPy's `result` would share its values with this matrix."""
        result._sources = self._sources
        return result

    @property
    def entries(self) -> Entries:
        self._sources.refuse_if_written(self.__class__)
        if isinstance(self._state, Draft):
            self._state = self._state.finished().summed(ORDERS.get(self.format, "C"))
        return self._state

    def _tensors(self) -> SciPyValue:
        return self._state.chunks if isinstance(self._state, Draft) else self._state.values

    def _plain(self) -> SciPyObject:
        return self.__class__(self.entries.pattern.holding(plain(self.entries.values)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return getattr(sparse, f"{self.format}_{'matrix' if self._is_spmatrix else 'array'}")

    def _like(self, entries: Entries, format: str | None = None) -> Self:
        return type(self)(
            entries, format or self.format, is_spmatrix=self._is_spmatrix, pruned=self._pruned
        )

    def _mapped(self, function: Function) -> Self:
        """The same matrix, with a function applied to its vector of values."""
        return self._like(Entries(function(self.entries.values), self.entries.pattern))

    def sharing(self, entries: Entries, format: str) -> Self:
        """A matrix of the same values, which sees writes to them where SciPy's would."""
        sharer = self._like(entries, format)
        if format not in SHARING:
            return sharer.copy()
        sharer._sources = self._sources
        sharer._sharers = [
            weakref.ref(self),
            *(each for each in self._sharers if each() is not None),
        ]
        self._sharers = [weakref.ref(sharer), *sharer._sharers[1:]]
        return sharer

    def _dense(self, result: Dense) -> Dense | MatrixResult:
        """A dense result, which for a `*_matrix` class is an `np.matrix`."""
        return MatrixResult(result) if self._is_spmatrix else result

    def _entries_for_attribute(self, name: str, *formats: str) -> Entries:
        """The entries, to read the attribute `name`, which only these formats have."""
        if self.format not in formats:
            raise unsupported(f"{name} of a tracked {self.format} matrix", f"Call to{formats[0]}()")
        if self._pruned and not np.all(plain(self.entries.values)):
            raise unsupported(
                f"{name} of a sparse matrix with tracked zeros, which SciPy would have dropped,",
                "Use the matrix's own methods",
            )
        return self.entries

    @property
    def data(self) -> Dense:
        return self._entries_for_attribute("data", *SHARING).values

    @data.setter
    def data(self, values: Operand) -> None:
        old, pattern = self._entries_for_attribute("data", *SHARING)
        self._state, self._pruned = Entries(xp.reshape(array_of(values), old.shape), pattern), False
        self._sources = self._sources.with_own_values()

    dtype = property(lambda self: self.entries.values.dtype)
    nnz = size = property(lambda self: len(self._entries_for_attribute("nnz", self.format).values))
    coords = property(
        lambda self: tuple(
            map(_read_only, self._entries_for_attribute("coords", "coo").pattern.coords)
        )
    )
    row, col = property(lambda self: self.coords[-2]), property(lambda self: self.coords[-1])

    @property
    def indices(self) -> np.ndarray:
        coords = self._entries_for_attribute("indices", "csr", "csc").pattern.coords
        return _read_only(coords[self.format == "csr"])

    @property
    def indptr(self) -> np.ndarray:
        coords, major = (
            self._entries_for_attribute("indptr", "csr", "csc").pattern.coords,
            self.format == "csc",
        )
        return _read_only(np.searchsorted(coords[major], np.arange(self.shape[major] + 1)))

    def asformat(self, format: str | None, copy: bool = False) -> Self:
        if format in (None, self.format):
            return self.copy() if copy else self
        if not hasattr(sparse, f"{format}_array"):
            raise BridgeValueError(f'There is no sparse format {format!r}. Pass one such as "csr".')
        if format == "coo" and self.format in ORDERS and not copy:
            return self.sharing(self.entries, format)
        entries = self.entries if format == "coo" else self.entries.summed(ORDERS.get(format, "C"))
        result = self._like(entries, format).copy()
        is_view = (self.format, format) == ("bsr", "coo") and not copy
        return self._viewing(result) if is_view else result

    def tocoo(self, copy: bool | None = None) -> Self:
        if copy is None:  # the default goes by the format, and by SciPy's version
            kind: SciPyObject = self.__class__
            copy = inspect.signature(kind.tocoo).parameters["copy"].default
        return self.asformat("coo", copy)

    tocsr, tocsc = _converter("csr"), _converter("csc")
    tolil, todok, todia = _converter("lil"), _converter("dok"), _converter("dia")

    def sum_duplicates(self) -> None:
        self._rearrange(self.entries.summed(ORDERS.get(self.format, "C")))

    def sort_indices(self) -> None:
        values, pattern = self.entries
        keys = pattern.keys(ORDERS.get(self.format, "C"))
        if np.any(keys[1:] < keys[:-1]):
            order = np.argsort(keys, kind="stable")
            coords = tuple(each[order] for each in pattern.coords)
            self._rearrange(Entries(values[order], Pattern(coords, self.shape, pattern.distinct)))

    def eliminate_zeros(self) -> None:
        self._pruned = True
        if self.format == "coo" or not np.all(plain(self.entries.values)):
            self._rearrange(self.copy().entries)

    def _rearrange(self, entries: Entries) -> None:
        """Replace the entries by rearranged ones. SciPy does that in place, except for COO."""
        if self.format == "coo":
            entries, self._sources = entries._replace(values=entries.values.copy()), Sources()
        elif entries.values is not self.entries.values:
            self._sources = self._sources.with_copied_values()
        self._state = entries

    def copy(self) -> Self:
        return self._mapped(lambda values: values.copy())

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def astype(self, dtype: npt.DTypeLike, casting: str = "unsafe", copy: bool = True) -> Self:
        if not copy and np.dtype(dtype) == self.dtype:
            return self
        return self._mapped(lambda values: xp.astype(values, dtype))

    def toarray(self, order: str | None = None) -> Dense:
        dense = self.entries.total(*range(self.ndim))
        return dense.copy("F") if order == "F" else dense

    def todense(self, order: str | None = None) -> Dense | MatrixResult:
        return self._dense(self.toarray(order))

    def nonzero(self) -> tuple[np.ndarray, ...]:
        return self._plain().nonzero()

    # Moving entries

    def transpose(self, axes: Sequence[int] | None = None, copy: bool = False) -> Self:
        if axes is not None and tuple(axes) != tuple(reversed(range(self.ndim))):
            return self._with_coords(lambda labels: labels.transpose(axes), copy)
        format = {"csr": "csc", "csc": "csr"}.get(self.format, self.format)
        flipped = self.sharing(Entries(self.entries.values, self.entries.pattern.T), format)
        return flipped.copy() if copy else flipped

    def reshape(self, *shape: ShapeLike, order: str = "C", copy: bool = False) -> Self:
        shape = plain(shape)
        if sparse.coo_array(self.shape).reshape(*shape).shape == self.shape:
            return self.copy() if copy else self
        if self.format == "lil":
            return _rearranging_method("reshape")(self, *shape, order=order)
        return self._with_coords(lambda labels: labels.reshape(*shape, order=order), copy)

    def _with_coords(self, move: Function, copy: bool) -> Self:
        """The same values in the same order, at the places to which `move` takes a COO array's."""
        coo = self.asformat("coo", copy)
        moved = move(coo.entries.labels())
        return coo.sharing(Entries(coo.entries.values, Pattern(moved.coords, moved.shape)), "coo")

    T, diagonal = property(transpose), _rearranging_method("diagonal")
    getrow, getcol = _rearranging_method("getrow"), _rearranging_method("getcol")

    def __getitem__(self, key: Index) -> SciPyValue:
        single = type(key) is tuple and all(isinstance(each, int | np.integer) for each in key)
        if single and isinstance(self._state, Draft):
            return self._state.item(key)
        return _rearranging_method("__getitem__")(self, key)

    def _assign(self, new: SciPyValue, assign: Callable[[SciPyObject, SciPyValue], None]) -> None:
        """Have `assign(labels, new_labels)` make an assignment to the labels of a `Draft`."""
        if any(each() is not None for each in self._sharers) or self._sources.copied is not None:
            raise unsupported(
                "Assigning to a sparse matrix that shares its values, as with its transpose,",
                "Assign to its copy()",
            )
        new = self.of(new).entries if sparse.issparse(new) else array_of(new)
        before = self._state if isinstance(self._state, Draft) else self.entries
        draft = before if isinstance(before, Draft) else Draft(before)
        assign(draft.labels, draft.labelled(new))
        self._pruned = self._pruned or self.format in ("lil", "dok")
        if self.format == "coo":  # SciPy gives it new arrays
            self._state, self._sources = draft, Sources()
        elif isinstance(before, Entries) and self._sources.viewed is not None:
            self._write_through(before, draft)
        else:
            self._state = draft

    def _write_through(self, before: Entries, draft: Draft) -> None:
        """As SciPy does, assign to stored entries in place, and copy only to add an entry."""
        if len(before.summed().values) < len(before.values):
            self._state, self._sources = draft, self._sources.with_copied_values()
            return
        labels = sparse.csr_array(draft.labels)[before.pattern.coords]
        before.values[...] = picked(xp.concat(draft.chunks), labels)
        if draft.labels.nnz > np.count_nonzero(labels):
            self._state, self._sources = draft, Sources()

    def __setitem__(self, key: Index, new: object) -> None:
        self._assign(new, lambda labels, given: labels.__setitem__(plain(key), given))

    def setdiag(self, values: Operand, k: int = 0) -> None:
        self._assign(values, lambda labels, given: labels.setdiag(given, k))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__} has no attribute {name!r}")
        raise unsupported(f"scipy.sparse.{self.__class__.__name__}.{name}", "Use another method")

    def __repr__(self) -> str:
        return f"<tracked {self.__class__.__name__} of shape {self.shape}>"


def _read_only(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array, array.shape)
