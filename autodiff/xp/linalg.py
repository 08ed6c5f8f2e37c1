"""The array API's linear algebra, for Tensors."""

# ruff: noqa: I001 (these would give each name a line of its own)

from gradbridge.autodiff._ops.decompositions import (
    cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals,
)  # fmt: skip
from gradbridge.autodiff._ops.linalg import (
    cross, det, matrix_power, matrix_rank, pinv, slogdet, trace,
)  # fmt: skip
from gradbridge.autodiff._ops.norms import matrix_norm, norm, vector_norm
from gradbridge.autodiff._ops.products import matmul, outer, tensordot, vecdot
from gradbridge.autodiff._ops.shapes import matrix_transpose
from gradbridge.autodiff._ops.solves import diagonal, inv, solve

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
