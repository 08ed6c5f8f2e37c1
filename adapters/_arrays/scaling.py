"""The factor by which a half-precision stage scales its incoming gradient."""

from collections.abc import Sequence

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array, Namespace

# float16 reaches 2**16. These leave room for slopes of 4,000, and for a bias's sum of all elements.
_LARGEST, _TOTAL = 2.0**4, 2.0**13
_EXPONENTS = 120  # the factor and its inverse stay normal in float32


def factor_for(grads: Sequence[Array], xp: Namespace) -> Array:
    """A power of two, as an array on the gradients' device. It is 1 if one is not finite."""
    largest = total = None
    for grad in grads:
        sizes = xp.abs(grad)
        sizes = sizes if sizes.dtype in (xp.float32, xp.float64) else xp.astype(sizes, xp.float32)
        own = xp.sum(sizes)
        peak = own if 0 in sizes.shape else xp.max(sizes)
        largest, total = (peak, own) if total is None else (xp.maximum(largest, peak), total + own)
    size = xp.maximum(largest / _LARGEST, total / _TOTAL)  # type: ignore[operator]
    size = xp.where(xp.isfinite(size) & (size > 0), size, xp.ones_like(size))
    return xp.astype(2.0 ** xp.clip(xp.floor(-xp.log2(size)), -_EXPONENTS, _EXPONENTS), xp.float32)


def first_order_only() -> BridgeRuntimeError:
    return BridgeRuntimeError(
        "A stage with scale_gradients=True has only a first derivative in reverse mode: any other "
        "would cross it unscaled, and could vanish. Take those in float32 or bfloat16."
    )


def left_by_the_side() -> BridgeRuntimeError:
    return BridgeRuntimeError(
        "A value left a stage with scale_gradients=True by a list, an attribute or a hook, so its "
        "gradient would not be scaled. Return it with the stage's other results."
    )
