"""Building sparse matrices of tracked values.

SciPy's own constructor runs on labels that number the values (see `labels_for`), which shows where
each value goes.
"""

import numpy as np
import numpy.typing as npt
from scipy import sparse

from gradbridge.adapters._contract.types import Shape
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._scipy.mechanisms import labels_for
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.sparse.matrix import SparseTensor
from gradbridge.autodiff._scipy.sparse.operators import CLASSES
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, plain
from gradbridge.autodiff._types import Operand


def _in_dtype(matrix: SparseTensor, dtype: npt.DTypeLike) -> SparseTensor:
    """The matrix in this dtype. Anything that is no dtype is one of SciPy's ways to give none."""
    given = isinstance(dtype, str | type | np.dtype)
    return matrix.astype(dtype, copy=False) if given else matrix


@rule("sparse", " ".join(CLASSES))
def _construct(
    call: SciPyCall,
    arg1: SciPyValue,
    /,
    shape: Shape | None,
    dtype: npt.DTypeLike,
    copy: bool,
    **_: object,
) -> SparseTensor:
    """The constructor of every sparse class, from a sparse or dense matrix or a tuple of arrays."""
    format, kind = call.function.__name__.split("_")
    if sparse.issparse(arg1):
        call.function(sparse.coo_array(arg1.shape), shape=shape)  # SciPy checks the shape
        matrix = SparseTensor.of(arg1)
        shared = matrix._viewing(matrix.sharing(matrix.entries, matrix.format))
        matrix = matrix.copy() if copy else shared
    elif not isinstance(arg1, tuple):
        (labels,), elements = labels_for([arg1])
        matrix = SparseTensor.from_labels(call(arg1=labels, dtype=None), elements, pruned=True)
    else:
        (labels,), elements = labels_for(arg1[:1])
        # Triplets may repeat a place, and any other format would add up their labels.
        is_triplets = len(arg1) == 2 and format != "dia"
        layout = sparse.coo_array if is_triplets else call.function
        laid_out = layout((labels, *plain(arg1[1:])), shape=shape)
        matrix = SparseTensor.from_labels(laid_out, elements, pruned=format == "dia")
        if not copy and laid_out.format == format:
            indices = arg1[1] if is_triplets else arg1[1:]
            matrix.share_as(laid_out, labels, arg1[0], indices)
    matrix = matrix.asformat(format)
    matrix._is_spmatrix = kind == "matrix"
    return _in_dtype(matrix, dtype)


@rule("sparse", "diags diags_array")
def _diags(
    call: SciPyCall, diagonals: SciPyValue, /, dtype: npt.DTypeLike, **_: object
) -> SparseTensor:
    ragged = isinstance(diagonals, list | tuple) and any(array_of(x).ndim for x in diagonals)
    labels, elements = labels_for(diagonals if ragged else [diagonals])
    laid_out = call(diagonals=labels if ragged else labels[0], dtype=float)
    return _in_dtype(SparseTensor.from_labels(laid_out, elements, pruned=True), dtype)


@rule("sparse")
def spdiags(call: SciPyCall, data: Operand, /, **_: object) -> SparseTensor:
    (labels,), elements = labels_for([data])
    matrix = SparseTensor.from_labels(laid_out := call(data=labels), elements, pruned=True)
    if matrix.format == "dia":
        matrix.share_as(laid_out, labels, data, ())
    return matrix


@rule("sparse", "tril triu")
def _triangle(call: SciPyCall, A: object, /, **_: object) -> SparseTensor:
    return SparseTensor.moved(lambda labels: call(A=labels), [SparseTensor.of(A)])


@rule("sparse", "hstack vstack bmat block_array block_diag")
def _blocks(
    call: SciPyCall, blocks: SciPyValue, mats: SciPyValue, /, dtype: npt.DTypeLike, **_: object
) -> SparseTensor:
    """Every function that joins matrices. SciPy calls its argument `blocks` or `mats`."""
    key, given = ("mats", mats) if blocks is None else ("blocks", blocks)
    depth = 2 if call.function.__name__ in ("bmat", "block_array") else 1
    rows = [list(row) for row in (given if depth == 2 else [given])]
    parts = [SparseTensor.of(each) for row in rows for each in row if each is not None]

    def joined(*labels: object) -> SciPyValue:
        queue = iter(labels)
        filled = [[None if each is None else next(queue) for each in row] for row in rows]
        return call(**{key: filled if depth == 2 else filled[0]}, dtype=None)

    return _in_dtype(SparseTensor.moved(joined, parts), dtype)


def _kronecker(
    call: SciPyCall, a: SparseTensor, b: SparseTensor, format: str | None
) -> SparseTensor:
    if (a.ndim, b.ndim) != (2, 2):
        raise call.refusal(f"of shapes {a.shape} and {b.shape}", "Pass two matrices")
    product = SparseTensor(
        a.entries.kron(b.entries), "coo", is_spmatrix=a._is_spmatrix and b._is_spmatrix
    )
    return product.asformat(format)


@rule("sparse")
def kron(call: SciPyCall, A: object, B: object, /, format: str | None) -> SparseTensor:
    return _kronecker(call, SparseTensor.of(A), SparseTensor.of(B), format)


@rule("sparse")
def kronsum(call: SciPyCall, A: object, B: object, /, format: str | None) -> SparseTensor:
    a, b = SparseTensor.of(A), SparseTensor.of(B)
    left, right = (SparseTensor.of(sparse.identity(x.shape[0], x.dtype)) for x in (b, a))
    total = _kronecker(call, left, a, None) + _kronecker(call, b, right, None)
    total._is_spmatrix = a._is_spmatrix and b._is_spmatrix
    return total.asformat(format)


@rule("sparse")
def find(call: SciPyCall, A: object, /) -> tuple[np.ndarray, np.ndarray, Dense]:
    values = SparseTensor.of(A).entries.summed("C").values
    if not np.all(plain(values)):
        raise call.refusal("for a matrix with tracked zeros", "Use the data of its tocoo()")
    rows, columns, _ = call()
    return rows, columns, values.copy()


@rule("sparse", "issparse isspmatrix isspmatrix_coo isspmatrix_csc isspmatrix_csr")
def _is_of_class(call: SciPyCall, x: object, /) -> bool:
    return call.function(x)
