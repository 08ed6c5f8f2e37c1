"""A half-precision stage's backward, between a scaling of its gradient and the inverse of that."""

from collections.abc import Callable, Sequence

import numpy as np

from gradbridge.adapters._arrays.dtypes import ITEMSIZE
from gradbridge.adapters._arrays.move import Move, on_host
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import LinearMap
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array

# float16 reaches 2**16. These leave room for slopes of 4,000, and for a bias's sum of all elements.
_LARGEST, _TOTAL = 2.0**4, 2.0**13
_EXPONENTS = 120  # the factor and its inverse stay normal in float32


def rescaled(adapter: Adapter, pull: LinearMap, cotangents: Sequence[Array]) -> list[Array]:
    """`pull(cotangents)`, computed on a multiple of them that suits float16. None is zeros."""
    if all(each is None for each in cotangents):
        return list(pull(cotangents))
    factor = factor_for(adapter, cotangents)
    return times(adapter, pull(times(adapter, cotangents, factor)), 1 / factor)


def derivative(
    host: Adapter,
    step: Step,
    arrays: Sequence[Array],
    run: Callable[[Step, Sequence[Array]], list[Array]],
) -> list[Array]:
    """`run(step, arrays)` for a derivative of a scaled stage, which must be its pullback."""
    (is_forward_mode, arity, _, of), *higher = step.derivatives
    if is_forward_mode or higher:
        raise first_order_only()
    before, cotangents, after = arrays[:arity], arrays[arity:][: len(of)], arrays[arity + len(of) :]
    return rescaled(host, lambda scaled: run(step, [*before, *scaled, *after]), cotangents)


def times(adapter: Adapter, arrays: Sequence[Array], factor: Array) -> list[Array]:
    """Each array times the factor, in its own dtype. An overflow shows as inf."""

    def product(array: Array) -> Array:
        dtype = adapter.dtype_of(array)
        if adapter.computes_in_numpy or adapter is NUMPY:
            with np.errstate(all="ignore"):
                wide = np.asarray(on_host(array) * factor[0])  # in float32 at least
                place = adapter.device_of(array), dtype
                return Move(wide, adapter, *place, lent=True, quiet=True).array
        xp = adapter.xp
        wide = xp.astype(array, xp.float32) if ITEMSIZE[dtype] < 4 else array  # or it rounds first
        factors = xp.reshape(_beside(adapter, factor, array), (1,) * max(array.ndim, 1))
        scaled = wide * factors if array.ndim else (wide[None] * factors)[0]
        return xp.astype(scaled, array.dtype, copy=False)

    return [None if each is None else product(each) for each in arrays]


def _beside(adapter: Adapter, factor: Array, array: Array) -> Array:
    here, there = adapter.device_of(factor), adapter.device_of(array)
    return (
        factor if here == there or "traced" in (here, there) else adapter.to_device(factor, there)
    )


@np.errstate(all="ignore")
def factor_for(adapter: Adapter, cotangents: Sequence[Array]) -> Array:
    """A power of two on the gradients' device, which is 1 if one of them is not finite.

    It has the shape (1,), since torch cannot compute with an empty batch of scalars.
    """
    grads, xp = [adapter.detach(each) for each in cotangents if each is not None], adapter.xp
    if adapter.computes_in_numpy:
        grads, xp = list(map(on_host, grads)), NUMPY.xp
    largest = total = None
    for grad in grads:
        sizes = xp.abs(grad)
        sizes = sizes if sizes.dtype in (xp.float32, xp.float64) else xp.astype(sizes, xp.float32)
        own = xp.sum(sizes)[None]
        peak = own if 0 in sizes.shape else xp.max(sizes)[None]
        largest, total = (peak, own) if total is None else (xp.maximum(largest, peak), total + own)
    size = xp.maximum(largest / _LARGEST, total / _TOTAL)  # type: ignore[operator]
    size = xp.where(xp.isfinite(size) & (size > 0), size, xp.ones_like(size))
    return xp.astype(2.0 ** xp.clip(xp.floor(-xp.log2(size)), -_EXPONENTS, _EXPONENTS), xp.float32)


def first_order_only() -> BridgeRuntimeError:
    return BridgeRuntimeError(
        "A stage with scale_gradients=True has only a first derivative in reverse mode: any other "
        "would cross it unscaled, and could vanish. Take those in float32 or bfloat16."
    )
