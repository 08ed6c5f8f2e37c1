"""Stochastic rounding: up or down, each as often as makes the mean exact.

It works on a float's bits, so that a device that flushes subnormals cannot bias it. The random bits
are a hash of the key and the element's position, and so the same in every library.
"""

import contextlib
import math
import secrets

import ml_dtypes
import numpy as np

from gradbridge._seeds import seed_of
from gradbridge.adapters._arrays import dtypes, host_memory
from gradbridge.adapters._arrays.move import Move, destination
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array

_CHUNK = 2**15  # elements: NumPy's many passes then stay in the cache


class StochasticRounding:
    """The rounding in one call of `convert`. Each array of the tree gets other random bits."""

    def __init__(self, rounding: str, key: int | Array | None, dtype: str | None) -> None:
        if rounding != "stochastic":
            raise BridgeValueError(
                f'rounding={rounding!r} takes no key, or is unknown. Pass "stochastic", or '
                '"nearest" without key=.'
            )
        if dtype not in dtypes.NARROW or dtype == "float8_e8m0fnu":
            raise BridgeValueError(
                f"Stochastic rounding was asked for with dtype={dtype!r}. Pass bfloat16, float16 "
                "or a float8 type with a sign."
            )
        self._key, self._dtype, self._count = key, dtype, 0

    def moved(self, array: Array, target: Adapter, device: str | None, copy: bool | None) -> Array:
        """The array in `target`. It is first rounded on its own device, so the cast is exact."""
        owner = owner_of(array)
        found, self._count = owner.dtype_of(array), self._count + 1
        device = destination(array, owner, target, device, self._dtype)[0]
        if found != self._dtype and copy is not False:  # with copy=False, `Move` refuses the cast
            if host_memory.is_host(owner.device_of(array)) or not hasattr(array, "view"):
                wide = Move(array, NUMPY, None, _working_dtype(found), quiet=True).array
                array = self._on_host(wide)
            else:
                wide = Move(array, owner, None, _working_dtype(found), quiet=True).array
                with (owner.scope(wide) or contextlib.nullcontext)():
                    array = self._on_device(wide, owner)
        between = owner.name, target.name
        return Move(array, target, device, self._dtype, copy=copy, between=between).array

    @staticmethod
    def can_trace(array: Array, device: str | None) -> bool:
        """Whether this is a tracer of a library that can trace the rounding, as JAX can."""
        owner = owner_of(array)
        follows = owner.autograd is None and not owner.computes_in_numpy
        return device is None and follows and bool(owner.traced(array))

    def traced(self, array: Array) -> Array:
        """A tracer, rounded, with a derivative of 1 like any cast. Integers and masks stay."""
        owner = owner_of(array)
        found, here, xp = owner.dtype_of(array), owner.device_of(array), owner.xp
        if dtypes.KIND[found] != "real":
            return array
        if self._key is None:
            raise BridgeTypeError(
                "A function that is being traced would keep its first random bits for ever. Pass "
                "key=, from an argument of that function."
            )
        self._count += 1
        array = owner.move_natively(array, here, _working_dtype(found))
        values = owner.detach(array)
        rounded = self._on_device(values, owner)
        return owner.move_natively(
            rounded - xp.where(xp.isfinite(values), values - array, 0), here, self._dtype
        )

    def _on_host(self, array: np.ndarray) -> np.ndarray:
        """Round a NumPy array in chunks.

        The result keeps its dtype, for the caller to cast exactly.
        """
        flat, salts = array.reshape(-1), self._salts(NUMPY, "cpu")
        result = np.empty_like(flat)
        with np.errstate(all="ignore"):
            for start in range(0, flat.size, _CHUNK):
                part = flat[start : start + _CHUNK]
                noise = _noise(np.arange(start, start + part.size).astype(np.int32), salts)
                result[start : start + _CHUNK] = _rounded(part, noise, self._dtype, NUMPY)
        return result.reshape(array.shape)

    def _on_device(self, array: Array, owner: Adapter) -> Array:
        """As `_on_host`, with the ops of the array's own library, so that the bits are the same."""
        xp, flat = owner.xp, owner.xp.reshape(array, (-1,))
        traced = owner.traced(array)
        device = {} if traced else {"device": owner.native_device(array)}
        positions = xp.arange(math.prod(array.shape), dtype=xp.int32, **device)
        noise = _noise(positions, self._salts(owner, None if traced else owner.device_of(array)))
        return xp.reshape(_rounded(flat, noise, self._dtype, owner), array.shape)

    def _salts(self, library: Adapter, device: str | None) -> tuple[Array, Array]:
        """Two int32 that depend on every bit of the key, and on the array's place in the tree."""
        seed = seed_of(secrets.randbits(64) if self._key is None else self._key, library)
        words = seed.view(library.native_dtype("int32"))
        if device is not None:
            words = Move(words, library, device, quiet=True).array
        salt = words[:1] * 0 + self._count
        for index in range(words.shape[0]):
            salt = _hashed(_hashed(salt) ^ words[index : index + 1])
        return salt, _hashed(salt + words[-1:] + 1)


def _working_dtype(dtype: str) -> str:
    """The dtype whose bits are rounded: float32 if that holds the values, and else float64."""
    return "float32" if dtype == "float32" or dtype in dtypes.NARROW else "float64"


def _hashed(x: Array) -> Array:
    """A permutation of int32 that mixes all bits, with the constants of the lowbias32 hash."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * (0x846CA68B - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def _noise(positions: Array, salts: tuple[Array, Array]) -> Array:
    """31 random bits for each position."""
    return _hashed(_hashed(positions + salts[0]) ^ salts[1]) & 0x7FFFFFFF


def _rounded(x: Array, noise: Array, dtype: str, library: Adapter) -> Array:
    """`x`, still in its own dtype, rounded at random to values that the narrow `dtype` holds.

    Random bits are added below the last bit that is kept, and then cut off, so a carry is as
    likely as the dropped fraction. A value that is too large or not finite is left for the cast.
    """
    xp, found = library.xp, library.dtype_of(x)
    wide, narrow = np.finfo(found), ml_dtypes.finfo(dtypes.numpy_dtype(dtype))
    integer = library.native_dtype(f"int{wide.bits}")

    def bits_of(number: float) -> int:
        return int(np.array(number, found).view(f"int{wide.bits}"))

    bits, noise = x.view(integer), xp.astype(noise, integer)
    magnitude = bits & (2 ** (wide.bits - 1) - 1)
    # Below the narrow dtype's normal range, one more bit is dropped for each halving.
    exponent = xp.clip(magnitude >> wide.nmant, 1, None)
    below = xp.clip((narrow.minexp - wide.minexp + 1) - exponent, 0, narrow.nmant)
    dropped = below + (wide.nmant - narrow.nmant)
    chance = noise >> (31 - dropped) if wide.nmant < 31 else (noise << 31) >> (62 - dropped)
    rounded = (magnitude + chance) >> dropped << dropped
    if narrow.minexp > wide.minexp:  # a value below the least subnormal becomes that or zero
        least = float(narrow.smallest_subnormal)
        rises = xp.astype(noise, x.dtype) < xp.abs(x) / least * 2.0**31
        rounded = xp.where(
            magnitude < bits_of(least), xp.astype(rises, integer) * bits_of(least), rounded
        )
    rounded = xp.where(magnitude > bits_of(float(narrow.max)), magnitude, rounded)
    return ((bits ^ magnitude) | rounded).view(x.dtype)
