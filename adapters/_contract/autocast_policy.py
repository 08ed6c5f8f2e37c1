"""The precision that `gb.amp.autocast` gives each op, on the tape and in JAX.

Ops have the tape's names here, and JAX's adapter says which op each of its primitives is. An op
that is not listed runs in the dtype of its operands.
"""

from typing import Literal

# Matrix units are fast in half precision, and they accumulate in float32.
_PRODUCTS = "matmul convolve_valid"

# These overflow float16, lose small terms in either half dtype, or have no half-precision kernel.
_SUMS = "sum mean var std prod cumulative_sum cumulative_prod p_norm"
_POWERS = "square pow"
_EXPONENTIALS = "exp expm1 log log1p log2 log10 logit logaddexp logsumexp softmax log_softmax"
_LINEAR_ALGEBRA = "solve inv pinv det slogdet cofactors matrix_rank cholesky qr svd eig eigh roots"
_TRANSFORMS = "fftn ifftn rfftn irfftn"

# "low" is the block's half dtype, and "full" is float32.
POLICY: dict[str, Literal["low", "full"]] = {
    **dict.fromkeys(_PRODUCTS.split(), "low"),
    **dict.fromkeys(
        f"{_SUMS} {_POWERS} {_EXPONENTIALS} {_LINEAR_ALGEBRA} {_TRANSFORMS}".split(), "full"
    ),
}
