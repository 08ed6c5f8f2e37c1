"""The array API namespace for Tensors, plus the activations and a few special functions.

Given Tensors, a function records and returns Tensors. Given only plain arrays, it just computes.
"""

# ruff: noqa: I001, RUF022 (these would give each name a line of its own)

from math import e, inf, nan, pi

from numpy import broadcast_shapes

from gradbridge.autodiff._ops import creation as _creation
from gradbridge.autodiff._ops.dtypes import DType as _DType
from gradbridge.autodiff._ops.activations import (
    gelu, log_sigmoid, log_softmax, logsumexp, relu, sigmoid, silu, softmax, softplus,
)  # fmt: skip
from gradbridge.autodiff._ops.arithmetic import (
    abs, add, ceil, clip, copysign, divide, floor, floor_divide, imag, maximum, minimum,
    multiply, negative, nextafter, positive, real, reciprocal, remainder, round, sign, square,
    subtract, trunc,
)  # fmt: skip
from gradbridge.autodiff._ops.creation import (
    arange, asarray, astype, eye, from_dlpack, full, full_like, linspace, ones, ones_like, zeros,
    zeros_like,
)  # fmt: skip
from gradbridge.autodiff._ops.dtypes import can_cast, finfo, iinfo, isdtype, result_type
from gradbridge.autodiff._ops.einsum import einsum
from gradbridge.autodiff._ops.elementary import (
    acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, exp, expm1, hypot, log, log1p, log2,
    log10, logaddexp, pow, sin, sinh, sqrt, tan, tanh,
)  # fmt: skip
from gradbridge.autodiff._ops.indexing import take, take_along_axis
from gradbridge.autodiff._ops.joining import concat, pad, repeat, roll, stack, tile, unstack
from gradbridge.autodiff._ops.logic import (
    bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor,
    equal, greater, greater_equal, isfinite, isinf, isnan, less, less_equal, logical_and,
    logical_not, logical_or, logical_xor, not_equal, signbit, where,
)  # fmt: skip
from gradbridge.autodiff._ops.products import conjugate as conj, dot, matmul, tensordot, vecdot
from gradbridge.autodiff._ops.reductions import (
    all, any, cumulative_prod, cumulative_sum, diff, max, mean, min, prod, std, sum, var,
)  # fmt: skip
from gradbridge.autodiff._ops.shapes import (
    broadcast_arrays, broadcast_to, expand_dims, flip, matrix_transpose, meshgrid, moveaxis,
    permute_dims, reshape, squeeze, tril, triu,
)  # fmt: skip
from gradbridge.autodiff._ops.sorting import (
    argmax, argmin, argsort, count_nonzero, isin, nonzero, searchsorted, sort, unique_all,
    unique_counts, unique_inverse, unique_values,
)  # fmt: skip
from gradbridge.autodiff._ops.special import digamma, erf, erfc, gammaln
from gradbridge.autodiff.xp import fft, linalg, special

__array_api_version__ = "2025.12"
__array_namespace_info__ = _creation.namespace_info

newaxis = None
expit = sigmoid
empty, empty_like = zeros, zeros_like

bool = _DType("bool")
int8, int16, int32, int64 = map(_DType, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(_DType, ("uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, float64 = map(_DType, ("float16", "bfloat16", "float32", "float64"))
complex64, complex128 = map(_DType, ("complex64", "complex128"))

__all__ = [
    "abs", "acos", "acosh", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "asarray",
    "asin", "asinh", "astype", "atan", "atan2", "atanh", "bfloat16", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "can_cast", "ceil", "clip",
    "complex128", "complex64", "concat", "conj", "copysign", "cos", "cosh", "count_nonzero",
    "cumulative_prod", "cumulative_sum", "diff", "digamma", "divide", "dot", "e", "einsum", "empty",
    "empty_like", "equal", "erf", "erfc", "exp", "expand_dims", "expit", "expm1", "eye", "fft",
    "finfo", "flip", "float16", "float32", "float64", "floor", "floor_divide", "from_dlpack",
    "full", "full_like", "gammaln", "gelu", "greater", "greater_equal", "hypot", "iinfo", "imag",
    "inf", "int16", "int32", "int64", "int8", "isdtype", "isfinite", "isin", "isinf", "isnan",
    "less", "less_equal", "linalg", "linspace", "log", "log10", "log1p", "log2", "log_sigmoid",
    "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min",
    "minimum", "moveaxis", "multiply", "nan", "negative", "newaxis", "nextafter", "nonzero",
    "not_equal", "ones", "ones_like", "pad", "permute_dims", "pi", "positive", "pow", "prod",
    "real", "reciprocal", "relu", "remainder", "repeat", "reshape", "result_type", "roll", "round",
    "searchsorted", "sigmoid", "sign", "signbit", "silu", "sin", "sinh", "softmax", "softplus",
    "sort", "special", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum", "take",
    "take_along_axis", "tan", "tanh", "tensordot", "tile", "tril", "triu", "trunc", "uint16",
    "uint32", "uint64", "uint8", "unique_all", "unique_counts", "unique_inverse", "unique_values",
    "unstack", "var", "vecdot", "where", "zeros", "zeros_like",
]  # fmt: skip
