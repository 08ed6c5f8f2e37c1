"""Flat arrays in fewer bits: floats as int8 with a scale per group, and masks as single bits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays import host_memory
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.types import Array, NativeDType

SMALLEST = 4096  # elements; below this, compressing costs more time than it is worth
GROUP = 32  # neighbouring elements that share one scale
FLOATS = ("bfloat16", "float16", "float32", "float64")
# Codes up to `LEVELS` are fractions of the group's largest magnitude. The other three stand for
# values that would swamp a scale: the dtype's largest, which masks attention, infinity and NaN.
LEVELS = 125
EXTREME, INFINITE, NAN = 126, 127, -128


class Codec(NamedTuple):
    encode: Callable[[Adapter, Array], tuple[Array, ...]]
    decode: Callable[..., Array]  # from the adapter, the size, the dtype and the encoded parts


def _quantize(adapter: Adapter, flat: Array) -> tuple[Array, Array]:
    xp, groups = adapter.xp, _in_rows(adapter, flat, -1, GROUP)
    largest, codes, scales = _largest(adapter.dtype_of(flat)), [], []
    on_host = _on_host(adapter, flat)
    for rows in _chunks(groups, on_host):
        values = xp.astype(groups[rows, :], _wide(adapter, flat.dtype), copy=False)
        size = xp.abs(values)
        if on_host and xp.all((scale := xp.max(size, axis=1, keepdims=True)) < largest):
            code = _levels(adapter, values, scale)
        else:
            ordinary = size < largest
            scale = xp.max(xp.where(ordinary, size, 0.0), axis=1, keepdims=True)
            code = _levels(adapter, xp.where(ordinary, values, 0.0), scale)
            code = xp.where(ordinary, code, xp.sign(values) * EXTREME)
            code = xp.where(size > largest, xp.sign(values) * INFINITE, code)
            code = xp.where(xp.isnan(values), float(NAN), code)
        codes.append(xp.astype(code, xp.int8))
        scales.append(xp.astype(scale, flat.dtype))  # one of the values, so nothing is rounded
    return xp.reshape(xp.concat(codes), (-1,)), xp.reshape(xp.concat(scales), (-1,))


def _levels(adapter: Adapter, values: Array, scale: Array) -> Array:
    """The values as whole numbers from `-LEVELS` to `LEVELS`, where `scale` is the largest."""
    return adapter.xp.round(values / adapter.xp.where(scale > 0, scale, 1.0) * LEVELS)


def _dequantize(
    adapter: Adapter, size: int, dtype: NativeDType, codes: Array, scales: Array
) -> Array:
    xp, largest, chunks = adapter.xp, _largest(adapter.dtype_of(scales)), []
    groups, wide = xp.reshape(codes, (-1, GROUP)), _wide(adapter, dtype)
    on_host = _on_host(adapter, codes)
    ordinary = on_host and xp.min(codes) >= -LEVELS and xp.max(codes) <= LEVELS
    for rows in _chunks(groups, on_host):
        code = xp.astype(groups[rows, :], wide)
        with np.errstate(all="ignore"):
            values = code / LEVELS * xp.astype(scales[rows, None], wide)
            if not ordinary:
                values = xp.where(xp.abs(code) == EXTREME, xp.sign(code) * largest, values)
                values = xp.where(xp.abs(code) == INFINITE, code * math.inf, values)
                values = xp.where(code == NAN, math.nan, values)
            chunks.append(xp.astype(values, dtype, copy=False))
    return xp.reshape(xp.concat(chunks) if len(chunks) > 1 else chunks[0], (-1,))[:size]


def _pack_bits(adapter: Adapter, flat: Array) -> tuple[Array]:
    """Each eighth of the array goes to one bit of every byte, so all accesses are contiguous."""
    xp = adapter.xp
    planes = _in_rows(adapter, xp.astype(xp.astype(flat, xp.bool, copy=False), xp.uint8), 8, -1)
    return (xp.sum(planes << _shifts(adapter, flat), axis=0, dtype=xp.uint8),)


def _unpack_bits(adapter: Adapter, size: int, dtype: NativeDType, bits: Array) -> Array:
    planes = (bits >> _shifts(adapter, bits)) & 1
    return adapter.xp.astype(adapter.xp.reshape(planes, (-1,))[:size], dtype)


INT8 = Codec(_quantize, _dequantize)
BITS = Codec(_pack_bits, _unpack_bits)  # whatever is not 0 comes back as 1


def _shifts(adapter: Adapter, like: Array) -> Array:
    xp = adapter.xp
    return xp.arange(8, dtype=xp.uint8, device=adapter.native_device(like))[:, None]


def _in_rows(adapter: Adapter, flat: Array, rows: int, columns: int) -> Array:
    """The array as a matrix with one given extent, filled up with zeros."""
    if missing := -flat.shape[0] % max(rows, columns):
        flat = adapter.xp.concat([flat, adapter.zeros((missing,), flat)])
    return adapter.xp.reshape(flat, (rows, columns))


def _on_host(adapter: Adapter, array: Array) -> bool:
    """Whether we may look at values to skip the work for special ones. A GPU would make us wait."""
    return host_memory.is_host(adapter.device_of(array))


def _chunks(groups: Array, on_host: bool) -> list[slice]:
    """Ranges of rows whose temporaries fit a CPU's cache, or add little to a GPU's peak."""
    rows = groups.shape[0]
    step = (1 << 16 if on_host else 1 << 22) // GROUP
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _wide(adapter: Adapter, dtype: NativeDType) -> NativeDType:
    return dtype if adapter.dtype_name(dtype) == "float64" else adapter.xp.float32


def _largest(dtype: str) -> float:
    return (2 - 2**-7) * 2.0**127 if dtype == "bfloat16" else float(np.finfo(dtype).max)
