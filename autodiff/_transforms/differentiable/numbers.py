"""Python's numbers: `float`, `round`, `math` and their kin, none of which a Tensor can hook."""

import cmath
import functools
import math
import operator
import statistics
from collections.abc import Iterable

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import caches, keys
from gradbridge.autodiff._transforms.differentiable.calls import STAND_INS, stands_in_for
from gradbridge.autodiff._transforms.differentiable.classes import (
    BUILT_IN,
    invoke,
    iterated,
    lookup,
    proxied,
)
from gradbridge.autodiff._transforms.differentiable.packages import is_user_module
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import (
    NUMBERS,
    holds_tracked,
    is_scalar,
    mark_as_number,
    plain,
    read_all,
    values_of,
)
from gradbridge.autodiff._writes.buffers import read
from gradbridge.autodiff._writes.calls import as_value


def scalar(value: Value, dtype: str) -> Tensor:
    """The one element of a Tensor, as a scalar of this dtype."""
    if is_scalar(value) and value._data.dtype == dtype:
        return as_value(value)
    if dtype.startswith("float"):
        value = xp.real(value)
    return xp.astype(value, dtype).reshape(())[()]


def number(value: Value, kind: type) -> Value:
    """A Tensor that stands for a Python float or complex."""
    wide = "complex128" if kind is complex else "float64"
    return mark_as_number(scalar(value, wide if value._adapter.holds(wide) else dtype_of(value)))


def item(tensor: Tensor, *index: object) -> Value:
    value = plain(tensor).item(*index)
    if not holds_tracked(tensor):
        return value
    index = index[0] if len(index) == 1 and type(index[0]) is tuple else index
    return number(tensor.ravel()[index] if len(index) == 1 else tensor[index], type(value))


def tolist(tensor: Tensor) -> Value:
    if not holds_tracked(tensor):
        return tensor.tolist()
    return list(map(tolist, tensor)) if tensor.ndim else item(tensor)


def _numeric(original: Function, on_tensors: Function) -> Function:
    """A stand-in that calls `original` for its errors, and `on_tensors` for a tracked result."""
    is_real = original is float or original.__module__ == "math"

    def stand_in(*args: Value, **kwargs: Value) -> Value:
        if NUMBERS.issuperset(map(type, args)):
            return original(*args, **kwargs)
        if is_real and len(args) == 1 and _is_tracked_double(x := args[0]) and not kwargs:
            original(x._data)  # for its errors
            return mark_as_number(on_tensors(x) if original is not float else as_value(x))
        if args and type(args[0]) is str:
            keys.check_parsed(args[0])
        args = tuple(_as_number(each, original) for each in read_all(args))
        value = original(*values_of(args), **kwargs)
        if type(value) not in (float, complex) or not holds_tracked(args):
            return value
        kind = complex if original.__module__ == "cmath" or original is complex else float
        wide = [_widened(each, kind) for each in args]
        return number(on_tensors(*wide, **kwargs), type(value))

    return stand_in


def _is_tracked_double(value: object) -> bool:
    return type(value) is Tensor and type(value._data) is np.float64 and holds_tracked(value)


def _as_number(value: object, function: Function) -> Value:
    """An object's own `__float__`, which may well give a Tensor."""
    if type(value) not in BUILT_IN and type(value) not in (Tensor, np.ndarray):
        is_complex = function is complex or function.__module__ == "cmath"
        for name in ("__complex__", "__float__", "__index__")[not is_complex :]:
            if lookup(type(value), name) is not None:
                return invoke(value, name)
    return value


def _widened(value: object, kind: type) -> Value:
    if type(value) is Tensor and value.size == 1:
        return number(value, complex if np.iscomplexobj(value) else kind)
    return value


def _is_user_object(value: object) -> bool:
    return is_user_module(type(value).__module__)


def _of_iterables(original: Function, stand_in: Function) -> Function:
    """For a function of `math` whose arguments are iterables of numbers."""

    def call(*args: Iterable[Value]) -> Value:
        return stand_in(
            *(
                [_as_number(x, original) if _is_user_object(x) else x for x in iterated(each)]
                for each in args
            )
        )

    return call


def _total(items: list[Value]) -> Value:
    return functools.reduce(operator.add, items)


def _difference(left: Value, right: Value) -> Value:
    caches.note_difference(left, right, result := left - right)
    return result


def _gamma(x: Tensor) -> Value:
    return math.copysign(1, math.gamma(x.item())) * xp.exp(xp.gammaln(x))


_SAME_IN_NUMPY = "exp log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
_ONLY_REAL = "expm1 exp2 log1p log2 cbrt fabs pow atan2 copysign fmod ldexp degrees radians"
_BOTH: dict[str, Function] = {name: getattr(np, name) for name in _SAME_IN_NUMPY.split()} | {
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base)
}
_MATH: dict[str, Function] = (
    _BOTH
    | {name: getattr(np, name) for name in _ONLY_REAL.split()}
    | {
        "erf": xp.erf,
        "erfc": xp.erfc,
        "lgamma": xp.gammaln,
        "gamma": _gamma,
        "hypot": lambda *sides: functools.reduce(np.hypot, sides, 0.0),
        "remainder": lambda x, y: x - y * np.rint(x / y),
        "fma": lambda x, y, z: x * y + z,
    }
)
_MATH_OF_ITERABLES: dict[str, Function] = {
    "fsum": _total,
    "dist": lambda p, q: _MATH["hypot"](*map(_difference, p, q)),
    "sumprod": lambda p, q: _total(list(map(operator.mul, p, q))),
}
_STATISTICS: dict[Function, Function] = {
    statistics.mean: np.mean,
    statistics.fmean: np.mean,
    statistics.pvariance: np.var,
    statistics.pstdev: np.std,
    statistics.variance: functools.partial(np.var, ddof=1),
    statistics.stdev: functools.partial(np.std, ddof=1),
}
_CMATH: dict[str, Function] = _BOTH | {
    "phase": np.angle,
    "rect": lambda r, phi: r * np.exp(1j * phi),
}

for _module, _table in ((math, _MATH | _MATH_OF_ITERABLES), (cmath, _CMATH)):
    for _name, _function in _table.items():
        if _original := getattr(_module, _name, None):  # some are newer than Python 3.11
            _stand_in = _numeric(_original, _function)
            STAND_INS[_original] = (
                _of_iterables(_original, _stand_in) if _name in _MATH_OF_ITERABLES else _stand_in
            )

STAND_INS[float] = _numeric(float, lambda x: x)
STAND_INS[complex] = _numeric(complex, lambda real, imag=0: real + 1j * imag)


@stands_in_for(math.modf)
def _modf(original: Function, x: object) -> Value:
    parts = original(plain(x))
    whole = decided("trunc", (read(x),), {}, parts[1])
    return (number(read(x) - whole, float), whole) if holds_tracked(read(x)) else parts


@stands_in_for(math.frexp)
def _frexp(original: Function, x: object) -> Value:
    mantissa, exponent = original(plain(x))
    return STAND_INS[math.ldexp](x, -exponent) if holds_tracked(read(x)) else mantissa, exponent


@stands_in_for(*_STATISTICS)
def _statistic(
    original: Function, data: Iterable[Value], /, *args: object, **more: object
) -> Value:
    items = read_all(list(iterated(data)))
    if args or more or not holds_tracked(items):
        return original(items, *args, **more)
    original(values_of(items))  # for its errors
    return number(_STATISTICS[original](np.stack(items)), float)


@stands_in_for(cmath.polar)
def _polar(original: Function, z: object) -> Value:
    if not holds_tracked(z := read(z)):
        return original(z)
    return number(abs(z), float), STAND_INS[cmath.phase](z)


@stands_in_for(
    *(math.floor, math.ceil, math.trunc, math.isnan, math.isinf, math.isfinite, int, bool, round),
    *(cmath.isnan, cmath.isinf, cmath.isfinite, hex, bin, chr, range, operator.index),
    *(operator.truth, operator.not_, math.isclose, cmath.isclose),
)
def _decision(original: Function, /, *args: Value, **kwargs: Value) -> Value:
    """For the functions that give an integer or a bool, which has no gradient."""
    if NUMBERS.issuperset(map(type, args)):
        return original(*args, **values_of(kwargs))
    args = read_all(args)
    if original.__name__.startswith("is"):
        args = tuple(_as_number(each, original) for each in args)
    operands = [plain(proxied(x) if original is bool else x) for x in args]
    result = original(*(x if type(x) is np.ndarray else proxied(x) for x in operands), **kwargs)
    if Tensor not in map(type, args):
        return result
    if original.__name__ == "isclose":
        caches.check_match(args[0], args[1], result)
    elif original is round and (args[1:] or [kwargs.get("ndigits") or 0])[0] >= caches.FINE_DIGITS:
        keys.digest(args[0], result)
    return decided(original.__name__, args[: 1 if original is round else None], kwargs, result)
