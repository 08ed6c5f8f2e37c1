"""The names of JAX's primitives by kind, for autocast and for choosing what to recompute."""

from gradbridge.adapters._contract.autocast_policy import POLICY


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# For each op of `POLICY`, the primitives that implement it. JAX builds the policy's other ops from
# these: a mean is a sum and a division, and a softmax is an exponential, a sum and a division.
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
# Elementwise too, but left out of `MEMORY_BOUND`, so their results are stored and not recomputed.
OTHER_ARITHMETIC = _names(
    "acos acosh asin asinh atan2 atanh ceil digamma erf_inv floor lgamma rem round"
)
PREDICATES = _names("and eq ge gt is_finite le lt ne not or")
REDUCTIONS = _names("reduce_max reduce_min reduce_prod reduce_sum")
JOINS = _names("concatenate pad stack tile unstack")

# These pick or order the elements of an operand, and compute no new value.
SELECTIONS = _names(
    """argmax argmin cummax cummin dynamic_slice gather reduce_window_max reduce_window_min sort
    top_k"""
)
# Reductions over a named axis, and `pvary`, which JAX inserts around them in a `shard_map`.
COLLECTIVES = _names("pmax pmin psum psum_invariant pvary")

# The derivative of each of these reads no value, so JAX stores nothing for it.
LINEAR = REARRANGEMENTS | SLICES | JOINS
LINEAR |= _names("add add_any convert_element_type iota neg reduce_sum sub")
LINEAR |= _names("sharding_constraint stop_gradient")

# XLA fuses these into the op that reads them, for less than it costs to write and read a result.
ELEMENTWISE = ARITHMETIC | PREDICATES | _names("conj convert_element_type")
MEMORY_BOUND = ELEMENTWISE | LINEAR | REDUCTIONS
