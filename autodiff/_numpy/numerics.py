"""NumPy's elementwise functions that are no ufuncs, `np.emath`, spaced sequences, and `take`."""

import functools
import math

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import DTypeLike, Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.slopes import check_dropped
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops import elementary
from gradbridge.autodiff._ops.arrays import (
    axes_of,
    floating,
    is_complex,
    on_host,
    to_dtype,
    unsupported,
)
from gradbridge.autodiff._ops.joining import arrays_of
from gradbridge.autodiff._ops.polynomials import horner
from gradbridge.autodiff._ops.reductions import count_of
from gradbridge.autodiff._types import Operand, Shaped


@numpy
def clip(
    a: Operand,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    min: Operand | None = None,
    max: Operand | None = None,
) -> Shaped:
    return xp.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


@numpy
def round(a: Operand, decimals: int = 0) -> Shaped:
    if not decimals:
        return xp.round(a)
    a, scale = array_of(a), 10.0 ** abs(decimals)
    return to_dtype(
        xp.round(a * scale) / scale if decimals > 0 else xp.round(a / scale) * scale, a.dtype
    )


@numpy
def angle(z: Operand, deg: bool = False) -> Shaped:
    return elementary.angle(z) * (180 / math.pi) if deg else elementary.angle(z)


@numpy
def sinc(x: Operand) -> Shaped:
    y = floating(x) * math.pi
    near = abs(y) < 0.1  # where the quotient's derivatives would cancel, its series serves
    far, square = xp.where(near, 1, y), xp.square(xp.where(near, y, 0))
    series = horner([(-1) ** n / math.factorial(2 * n + 1) for n in range(5, -1, -1)], square)
    return xp.where(near, series, xp.sin(far) / far)


@numpy
def nan_to_num(
    x: Operand, nan: float = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Shaped:
    if dtype_of(x := array_of(x)) not in INEXACT:
        return x
    if is_complex(x):
        real, imag = (nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag))
        return real + imag * 1j
    largest = float(xp.finfo(x).max)
    out = xp.where(x == math.inf, largest if posinf is None else posinf, x)
    out = xp.where(x == -math.inf, -largest if neginf is None else neginf, out)
    return xp.where(xp.isnan(x), nan, out)


@numpy
def real_if_close(a: Operand, tol: float = 100) -> Shaped:
    if not is_complex(a := array_of(a)):
        return a
    limit = tol * float(xp.finfo(a).eps) if tol > 1 else tol
    if not xp.all(abs(xp.imag(a)) < limit):
        return a
    check_dropped(xp.imag(a), on_host(a), "np.real_if_close")
    return xp.real(a)


def _as_in_emath(function: Function, x: Operand) -> Shaped:
    """As in `np.emath`, one number outside its real domain makes all complex."""
    if not is_complex(x := floating(x)):
        outside = abs(x) > 1 if function in (xp.asin, xp.acos, xp.atanh) else x < 0
        x = x + 0j if xp.any(outside) else x
    return function(x)


def _logn(n: Operand, x: Operand) -> Shaped:
    return _as_in_emath(xp.log, x) / _as_in_emath(xp.log, n)


def _power(x: Operand, p: Operand) -> Shaped:
    return _as_in_emath(lambda base: xp.pow(base, p), x)


@numpy
def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike = None,
    axis: int = 0,
) -> Shaped | tuple[Shaped, Shaped | float]:
    points = xp.moveaxis(xp.linspace(start, stop, num, dtype=dtype, endpoint=endpoint), 0, axis)
    steps = num - 1 if endpoint else num
    if not retstep:
        return points
    return points, xp.subtract(stop, start) / steps if steps > 0 else math.nan


@numpy
def logspace(
    start: Operand, stop: Operand, num: int = 50, endpoint: bool = True, base: Operand = 10.0
) -> Shaped:
    if array_of(base).ndim:
        raise unsupported("np.logspace with several bases", "Raise them to np.linspace")
    return base ** xp.linspace(start, stop, num, endpoint=endpoint)


@numpy
def geomspace(start: Operand, stop: Operand, num: int = 50, endpoint: bool = True) -> Shaped:
    start, stop = arrays_of([start, stop])
    if xp.any(start == 0) or xp.any(stop == 0):
        raise BridgeValueError("A geometric sequence cannot include zero. Pass other ends.")
    turn = xp.sign(start)
    return turn * logspace(xp.log10(start / turn), xp.log10(stop / turn), num, endpoint)


@numpy
def rollaxis(a: Operand, axis: int, start: int = 0) -> Shaped:
    ndim = array_of(a).ndim
    (axis,), start = axes_of(axis, ndim), start + ndim if start < 0 else start
    if not 0 <= start <= ndim:
        raise BridgeValueError(f"rollaxis has no such start. Pass one from {-ndim} to {ndim}.")
    return xp.moveaxis(a, axis, start - 1 if axis < start else start)


@numpy
def take(a: Operand, indices: Operand, axis: int | None = None, mode: str = "raise") -> Shaped:
    if mode not in ("raise", "wrap", "clip"):
        raise BridgeValueError(f'take has no mode {mode!r}. Pass "raise", "wrap" or "clip".')
    if mode != "raise":
        count, indices = count_of(array_of(a).shape, axis), array_of(indices)
        indices = indices % count if mode == "wrap" else xp.clip(indices, 0, count - 1)
    return xp.take(a, indices, axis)


@numpy
def trim_zeros(filt: Operand, trim: str = "fb") -> Shaped:
    values = on_host(filt)
    shape, places = np.trim_zeros(values, trim).shape, np.argwhere(values)  # type: ignore[arg-type]
    starts = places.min(0) if len(places) and "f" in trim.lower() else [0] * values.ndim
    kept = tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))
    if shape != values.shape:
        (is_dropped := np.ones(values.shape, bool))[kept] = False
        check_dropped(array_of(filt)[is_dropped], values, "np.trim_zeros, which np.poly1d calls,")
    return array_of(filt)[kept]


FUNCTIONS.update(around=round, fix=xp.trunc)
FUNCTIONS.update({"lib.scimath.logn": _logn, "lib.scimath.power": _power})
FUNCTIONS.update(
    (f"lib.scimath.{name}", functools.partial(_as_in_emath, function))
    for name, function in {
        "sqrt": xp.sqrt, "log": xp.log, "log2": xp.log2, "log10": xp.log10,
        "arcsin": xp.asin, "arccos": xp.acos, "arctanh": xp.atanh,
    }.items()
)  # fmt: skip
