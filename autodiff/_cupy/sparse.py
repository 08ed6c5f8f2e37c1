"""Products of a sparse matrix of `cupyx.scipy.sparse` with a tracked, dense array."""

import operator
import sys

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._cupy.arrays import raw_values
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.mechanisms import linear
from gradbridge.autodiff._scipy.values import SciPyObject, SciPyValue, is_tracked
from gradbridge.autodiff._tensor import Tensor


def is_sparse(thing: object) -> bool:
    module = sys.modules.get("cupyx.scipy.sparse")
    return module is not None and bool(module.issparse(thing))


def operate(function: Function, left: SciPyValue, right: SciPyValue) -> SciPyValue:
    """Apply a function of the `operator` module to a sparse matrix and a Tensor."""
    matrix, dense = (left, right) if is_sparse(left) else (right, left)
    is_matrix = isinstance(matrix, sys.modules["cupyx.scipy.sparse"].spmatrix)
    is_product = function is operator.matmul or (function is operator.mul and is_matrix)
    if is_product and matrix.ndim == 2 and type(dense) is Tensor and dense.ndim in (1, 2):
        if matrix is left:
            return _product(matrix, dense)
        return xp.permute_dims(_product(matrix.T, xp.permute_dims(dense)))
    if is_tracked(dense):
        raise unsupported(
            f"operator.{function.__name__} of a CuPy sparse matrix and a tracked value",
            "Only its product with a vector or a matrix has one. Scale that, call toarray()",
        )
    return function(raw_values(left), raw_values(right))


def _product(matrix: SciPyObject, dense: Tensor) -> Tensor:
    matrix = matrix.tocsr(copy=True)  # so that a later edit does not reach backward
    return linear(
        dense, forward=lambda x: matrix @ x, adjoint=lambda grad: (matrix.T @ grad.conj()).conj()
    )
