"""Operators and methods of SciPy's own sparse matrices, when the other operand is tracked."""

import abc
import functools
import operator
import sys
from typing import Any

import numpy as np
from scipy import sparse

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.mechanisms import linear
from gradbridge.autodiff._scipy.registry import SciPyCall, register
from gradbridge.autodiff._scipy.sparse.matrix import SparseTensor
from gradbridge.autodiff._scipy.sparse.sources import Sources
from gradbridge.autodiff._scipy.sparse.storage import SHARING
from gradbridge.autodiff._scipy.values import OWN_MATRICES, SciPyObject, SciPyValue
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand

CLASSES = [
    f"{format}_{kind}"
    for format in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
    for kind in ("array", "matrix")
]


def operate(function: Function, left: SciPyValue, right: object, *rest: object) -> SciPyValue:
    """Apply a function of the `operator` module to operands of which at least one is sparse."""
    if function is operator.setitem:
        return function(tracked_in_place(left), right, *rest)
    name = function.__name__.strip("_")
    if not sparse.issparse(left):
        method = getattr(SparseTensor, f"__r{name.removeprefix('i')}__", None)
        if method is None or (name.startswith("i") and np.ndim(left)):
            raise unsupported(f"operator.{name} of an array and a sparse matrix", "Use toarray()")
        return method(SparseTensor.of(right), left)
    if not isinstance(left, SparseTensor) and type(right) is Tensor:
        if name in ("imul", "itruediv") and not right.ndim:
            return function(tracked_in_place(left), right)
        is_product = name == "matmul" or (name == "mul" and isinstance(left, sparse.spmatrix))
        if is_product and left.ndim == 2 and right.ndim in (1, 2):
            # The commonest call needs no list of entries. Only `Entries.dot` keeps a NaN in an
            # unused row out of the gradient.
            matrix = left.tocsr(copy=True)
            if np.isfinite(matrix.data).all():
                return linear(
                    right, forward=matrix.dot, adjoint=lambda grad: (matrix.T @ grad.conj()).conj()
                )
    return function(SparseTensor.of(left), right)


def tracked_in_place(matrix: SciPyObject, data: Tensor | None = None) -> SciPyObject:
    """Turn SciPy's matrix itself into a SparseTensor, so that every reference to it sees writes.

    `data` is the Tensor for the matrix's `data` array, if tracked values have been written to that.
    """
    if isinstance(matrix, SparseTensor):
        return matrix
    if id(matrix) not in OWN_MATRICES or isinstance(matrix, dict):
        raise BridgeTypeError(
            f"A tracked value was written into a {type(matrix).__name__} that cannot hold it: a "
            "dok matrix, or one that others may still use. Write to its copy(), or its tolil()."
        )
    if data is None and matrix.format in SHARING and _shares_data(matrix):
        raise unsupported(
            "Writing to a sparse matrix that shares its values, with its transpose or an array,",
            "Write to its copy()",
        )
    if data is not None:
        if matrix.format not in SHARING:
            raise unsupported(f"Writing to the data of a {matrix.format} matrix", "Call tocsr()")
        matrix.data = np.ones(data.shape)
    state = vars(SparseTensor.of(matrix))
    if data is not None:
        state["_state"] = state["_state"]._replace(values=data)
        state["_sources"] = Sources(viewed=data)
    kind: type = type(matrix)
    matrix.__class__, matrix.__dict__ = _with_layout_of(kind), state
    return matrix


def _shares_data(matrix: SciPyObject) -> bool:
    """Whether anything else holds its values, or a view of them, and would miss a tracked write."""
    if sys.getrefcount(matrix.data) > 2:  # the attribute, and the argument
        return True
    return matrix.data.base is not None and sys.getrefcount(matrix.data.base) > 2


@functools.cache
def _with_layout_of(kind: Any) -> type:
    """A subclass of SparseTensor that an instance of `kind` can take as its `__class__`.

    Python allows that only between classes that get their `__dict__` from the same base.
    """
    while kind.__dictoffset__:
        kind = kind.__base__
    return abc.ABCMeta("SparseTensor", (type("Layout", (kind,), {}), SparseTensor), {})


def _dot(call: SciPyCall, self: SciPyObject, other: object, /) -> SciPyValue:
    return operate(operator.matmul if getattr(other, "ndim", 1) else operator.mul, self, other)


def _multiply(call: SciPyCall, self: SciPyObject, other: object, /) -> SparseTensor:
    return SparseTensor.of(self).multiply(other)


def _setdiag(call: SciPyCall, self: SciPyObject, values: Operand, /, k: int) -> None:
    tracked_in_place(self).setdiag(values, k)


for _class in CLASSES:
    for _name, _body in ("dot", _dot), ("multiply", _multiply), ("setdiag", _setdiag):
        register(f"scipy.sparse's {_name}", getattr(getattr(sparse, _class), _name), _body)
