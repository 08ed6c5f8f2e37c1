"""Dtypes by name, the one spelling that all libraries share."""

import functools
from typing import Literal

import numpy as np

from gradbridge.adapters._contract.types import NativeDType

Kind = Literal["bool", "integer", "real", "complex"]

# In the order of DLPack's type codes.
FLOAT8_LAYOUTS = (
    "e3m4",
    "e4m3",
    "e4m3b11fnuz",
    "e4m3fn",
    "e4m3fnuz",
    "e5m2",
    "e5m2fnuz",
    "e8m0fnu",
)

# NumPy gets these from ml_dtypes. They leave and arrive as integers of the same width.
EXTENDED: dict[str, tuple[Kind, int]] = {
    "bfloat16": ("real", 2),
    **{f"float8_{layout}": ("real", 1) for layout in FLOAT8_LAYOUTS},
    "float4_e2m1fn": ("real", 1),
    **dict.fromkeys(("int2", "int4", "uint2", "uint4"), ("integer", 1)),
    "complex32": ("complex", 4),
}

_ALL: dict[str, tuple[Kind, int]] = {
    "bool": ("bool", 1),
    **{f"{sign}int{8 * size}": ("integer", size) for sign in ("", "u") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": ("real", size) for size in (2, 4, 8, 16)},
    **{f"complex{8 * size}": ("complex", size) for size in (8, 16, 32)},
    **EXTENDED,
}

KIND = {name: kind for name, (kind, _) in _ALL.items()}
ITEMSIZE = {name: size for name, (_, size) in _ALL.items()}
INEXACT = frozenset(name for name, kind in KIND.items() if kind in ("real", "complex"))
NARROW = frozenset(name for name, kind in KIND.items() if kind == "real" and ITEMSIZE[name] < 4)
# What stands for each 64-bit dtype in a library that has those switched off.
NARROWER = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}
ALIASES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


@functools.cache
def numpy_dtype(name: str) -> NativeDType:
    """NumPy's dtype of this name, or None where this build has none."""
    if name in EXTENDED:
        import ml_dtypes  # on first use, because its import can take a second

        scalar = getattr(ml_dtypes, name, None)
    else:
        scalar = getattr(np, name, None)
    return None if scalar is None else np.dtype(scalar)


def numpy_name(dtype: NativeDType) -> str | None:
    """The name of a NumPy dtype or scalar type, or None if it is not a number that we know."""
    try:
        return _name_of(np.dtype(dtype))
    except (TypeError, ValueError):
        return None


@functools.lru_cache(256)
def _name_of(dtype: np.dtype) -> str | None:
    """NumPy works a dtype's name out in Python each time."""
    return dtype.name if dtype.name in KIND else None


def in_usual_dtype(host: np.ndarray) -> np.ndarray:
    """The array with the one dtype object that other libraries know by its dtype's name.

    An unpickled dtype equals that, as does an alias such as `np.ulonglong`, but neither is it.
    """
    usual = _usual(host.dtype)
    return host if host.dtype is usual else host.view(usual)


@functools.cache
def _usual(dtype: np.dtype) -> np.dtype:
    return numpy_dtype(dtype.name) if dtype.isnative else dtype


def applies(wanted: str, found: str) -> bool:
    """Whether a backend's dtype changes an array of dtype `found`. Labels and masks keep theirs."""
    return KIND[wanted] == KIND[found] or (KIND[wanted], KIND[found]) == ("complex", "real")
