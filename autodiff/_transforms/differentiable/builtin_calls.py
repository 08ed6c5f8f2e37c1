"""What stands in for the functions of `builtins`, `math` and `cmath`, which no Tensor can hook."""

import builtins
import cmath
import functools
import math
import operator
import statistics
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.fit import dtype_of
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.buffers import Value, read
from gradbridge.autodiff._transforms.differentiable.values import (
    as_number,
    is_scalar,
    is_tracked,
    plain,
    read_all,
    values_of,
)
from gradbridge.autodiff._writes.calls import as_value

STAND_INS: dict[Function, Function] = {}


def rows(value: Value) -> Value:
    """An iterable for `value`. A plain array may become a buffer while its loop is running."""
    if type(value) is Tensor and not value.ndim:
        iter(plain(value))  # raises Python's own error
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "fc":
        return (read(value)[index] for index in range(len(value)))
    return value


def scalar(value: Value, dtype: str) -> Tensor:
    """The one element of a Tensor, which `+=` rebinds."""
    if is_scalar(value) and value._data.dtype == dtype:
        return as_value(value)
    if dtype.startswith("float"):
        value = xp.real(value)
    return xp.astype(value, dtype).reshape(())[()]


def number(value: Value, kind: type) -> Value:
    """A Tensor that stands for a Python float or complex."""
    wide = "complex128" if kind is complex else "float64"
    return as_number(scalar(value, wide if value._adapter.holds(wide) else dtype_of(value)))


def item(tensor: Tensor, *index: Value) -> Value:
    value = plain(tensor).item(*index)
    if not is_tracked(tensor):
        return value
    index = index[0] if len(index) == 1 and type(index[0]) is tuple else index
    return number(tensor.ravel()[index] if len(index) == 1 else tensor[index], type(value))


def tolist(tensor: Tensor) -> Value:
    if not is_tracked(tensor):
        return tensor.tolist()
    return list(map(tolist, tensor)) if tensor.ndim else item(tensor)


def _numeric(original: Function, on_tensors: Function) -> Function:
    """Python's function checks the arguments and the domain. Ours then gives the Tensor."""

    def stand_in(*args: Value, **kwargs: Value) -> Value:
        args = read_all(args)
        value = original(*values_of(args), **kwargs)
        if type(value) not in (float, complex) or not is_tracked(args):
            return value
        kind = complex if original.__module__ == "cmath" or original is complex else float
        wide = [_widened(each, kind) for each in args]
        return number(on_tensors(*wide, **kwargs), type(value))

    return stand_in


def _widened(value: Value, kind: type) -> Value:
    if type(value) is Tensor and value.size == 1:
        return number(value, complex if np.iscomplexobj(value) else kind)
    return value


def _of_iterables(function: Function) -> Function:
    return lambda *args, **kwargs: function(*(list(rows(each)) for each in args), **kwargs)


def _total(items: list[Value]) -> Value:
    return functools.reduce(operator.add, items)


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
    "dist": lambda p, q: _MATH["hypot"](*map(operator.sub, p, q)),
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
                _of_iterables(_stand_in) if _name in _MATH_OF_ITERABLES else _stand_in
            )

STAND_INS[float] = _numeric(float, lambda x: x)
STAND_INS[complex] = _numeric(complex, lambda real, imag=0: real + 1j * imag)


def _stands_in_for(*originals: Function) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        STAND_INS.update({each: functools.partial(function, each) for each in originals})
        return function

    return declare


@_stands_in_for(math.modf)
def _modf(original: Function, x: Value) -> Value:
    parts = original(plain(x))
    whole = decided("trunc", (read(x),), {}, parts[1])
    return (number(read(x) - whole, float), whole) if is_tracked(read(x)) else parts


@_stands_in_for(math.frexp)
def _frexp(original: Function, x: Value) -> Value:
    mantissa, exponent = original(plain(x))
    return STAND_INS[math.ldexp](x, -exponent) if is_tracked(read(x)) else mantissa, exponent


@_stands_in_for(*_STATISTICS)
def _statistic(original: Function, data: Iterable[Value], /, *args: Value, **more: Value) -> Value:
    items = read_all(list(rows(data)))
    if args or more or not is_tracked(items):
        return original(items, *args, **more)
    original(values_of(items))  # for its errors
    return number(_STATISTICS[original](np.stack(items)), float)


@_stands_in_for(cmath.polar)
def _polar(original: Function, z: Value) -> Value:
    if not is_tracked(z := read(z)):
        return original(z)
    return number(abs(z), float), STAND_INS[cmath.phase](z)


@_stands_in_for(
    *(math.floor, math.ceil, math.trunc, math.isnan, math.isinf, math.isfinite, math.isclose),
    *(cmath.isnan, cmath.isinf, cmath.isfinite, cmath.isclose, int, bool, hex, bin, chr),
)
def _decision(original: Function, *args: Value, **kwargs: Value) -> Value:
    """The result is an integer or a truth, which has no gradient."""
    result = _on_values(original, *args, **kwargs)
    return decided(original.__name__, read_all(args), kwargs, result)


@_stands_in_for(
    *(print, str, repr, ascii, format, np.array_str, np.array_repr, np.format_float_positional),
)
def _on_values(original: Function, *args: Value, **kwargs: Value) -> Value:
    """The result is a text, which has no gradient."""
    return original(*values_of(args), **values_of(kwargs))


@_stands_in_for(round)
def _round(original: Function, number: Value, ndigits: int | None = None) -> Value:
    return decided("round", (read(number),), {}, original(plain(number), ndigits))


@_stands_in_for(len, hasattr, np.isscalar, np.iterable)
def _asked(original: Function, *args: Value, **kwargs: Value) -> Value:
    """A question about the kind of an object."""
    if args and type(args[0]) is Tensor:
        args = (plain(args[0]), *args[1:])
    return original(*args, **kwargs)


@_stands_in_for(isinstance)
def _isinstance(original: Function, value: Value, kinds: Value) -> bool:
    if type(value) is not Tensor:
        return original(value, kinds)
    asks_for_tensor = Tensor in (
        kinds if type(kinds) is tuple else getattr(kinds, "__args__", [kinds])
    )
    return asks_for_tensor or original(plain(value), kinds)


@_stands_in_for(type)
def _type(original: Function, *args: Value, **kwargs: Value) -> type:
    return type_of(*args) if len(args) == 1 else original(*args, **kwargs)


def type_of(value: Value) -> type:
    return type(plain(value) if type(value) is Tensor else value)


@_stands_in_for(sum, math.prod)
def _fold(original: Function, items: Iterable[Value], /, *args: Value, **kwargs: Value) -> Value:
    return original(map(read, rows(items)), *read_all(args), **read_all(kwargs))


@_stands_in_for(enumerate, zip, list, tuple, iter, any, all)
def _over_rows(original: Function, *args: Value, **kwargs: Value) -> Value:
    return original(*map(rows, args), **kwargs)


@_stands_in_for(reversed)
def _reversed(original: Function, sequence: Value) -> Iterator[Value]:
    if type(sequence) is np.ndarray and sequence.ndim:
        return iter(rows(sequence[::-1]))
    return original(sequence)


@_stands_in_for(builtins.set, frozenset)
def _set(original: Function, items: Iterable[Value] = (), /) -> Value:
    """Tensors hash by identity, so equal ones would all be kept."""
    distinct: dict[Value, Value] = {}
    for each in rows(items):
        distinct.setdefault(plain(each), each)
    return original(distinct.values())
