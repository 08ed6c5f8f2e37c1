"""JAX's primitives by kind, for autocast and for "balanced"."""

from gradbridge.adapters._contract.autocast_policy import POLICY


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The op of the policy's table that each primitive is. JAX builds the others from these: a mean is a
# sum and a division, and a softmax is an exponential, a sum and a division.
_OPS = {
    "matmul": "dot_general ragged_dot_general",
    "convolve_valid": "conv_general_dilated",
    "sum": "reduce_sum reduce_window_sum",
    "prod": "reduce_prod",
    "cumulative_sum": "cumsum",
    "cumulative_prod": "cumprod",
    "square": "square",
    "pow": "pow integer_pow",
    "exp": "exp exp2",
    "expm1": "expm1",
    "log": "log",
    "log1p": "log1p",
    "log2": "log2",
    "logsumexp": "cumlogsumexp",
    "solve": "lu triangular_solve tridiagonal_solve",
    "cholesky": "cholesky",
    "qr": "qr geqrf householder_product",
    "svd": "svd",
    "eig": "eig",
    "eigh": "eigh",
}
PRECISION = {name: POLICY[op] for op, names in _OPS.items() for name in names.split()}

REARRANGEMENTS = _names("broadcast_in_dim copy reshape rev squeeze transpose")
SLICES = _names("slice split")
ARITHMETIC = _names(
    """abs add add_any atan cbrt clamp cos cosh div erf erfc exp exp2 expm1 fma integer_pow log
    log1p log2 logistic max min mul neg one_minus_square polynomial pow rsqrt select_n sign sin sinh
    sqrt square stop_gradient sub tan tanh"""
)
REDUCTIONS = _names("reduce_max reduce_min reduce_prod reduce_sum")

# The derivative of each of these reads no value.
LINEAR = REARRANGEMENTS | SLICES
LINEAR |= _names("add add_any concatenate convert_element_type iota neg pad reduce_sum sub")
LINEAR |= _names("sharding_constraint stack stop_gradient tile unstack")

# XLA fuses these into their reader, for less than it costs to write and read their results.
MEMORY_BOUND = LINEAR | ARITHMETIC | REDUCTIONS
MEMORY_BOUND |= _names("and eq ge gt is_finite le lt ne not or")
