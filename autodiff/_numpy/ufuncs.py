"""NumPy's and scipy.special's ufuncs by name, and their methods. CuPy uses the same names."""

import functools
import math

import numpy as np

from gradbridge.adapters._contract.types import Axes, DTypeLike, Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy import reductions
from gradbridge.autodiff._ops import arithmetic, elementary, entropy, gamma, special
from gradbridge.autodiff._ops.arrays import (
    constant,
    constant_like,
    default_float,
    floating,
    is_array,
    is_complex,
    on_host,
    to_dtype,
)
from gradbridge.autodiff._ops.indexing import scatter_add
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

_LOG_2 = math.log(2)
_SAME_NAME = """
    add subtract multiply divide negative positive square reciprocal sign floor ceil trunc
    floor_divide remainder copysign nextafter maximum minimum exp expm1 log log1p log2 log10 sqrt
    logaddexp sin cos tan sinh cosh tanh hypot equal not_equal greater greater_equal less less_equal
    isfinite isinf isnan signbit logical_and logical_or logical_xor logical_not bitwise_and
    bitwise_or bitwise_xor matmul vecdot erf erfc gammaln digamma
"""


def _fmod(x: Shaped | float, y: Shaped | float) -> Shaped:
    """The remainder with the sign of `x`, as in C."""
    rest = xp.remainder(xp.where(x < 0, -x, x) if is_array(x) else abs(x), abs(y))
    return xp.where(x < 0, -rest, rest)


def _ldexp(x: Operand, n: Operand) -> Shaped:
    """`x * 2 ** n` in three steps, since the power alone may overflow though the product fits."""
    x = floating(x)
    reach = 3 * (int(xp.finfo(x).maxexp) - 2)
    n = np.clip(on_host(n), -reach, reach)
    for step in range(3):
        x = x * constant_like(np.exp2((n + step) // 3, dtype=float), x)
    return x


def _frexp(x: Operand) -> tuple[Shaped, np.ndarray]:
    powers = decided("np.frexp", (x,), {}, np.frexp(on_host(x))[1])
    return _ldexp(x, -powers), powers


def _in_double_precision(x: Operand) -> Shaped:
    return to_dtype(x, "complex128" if is_complex(x) else default_float(x))


UFUNCS: dict[str, Function] = {name: getattr(xp, name) for name in _SAME_NAME.split()} | {
    "absolute": xp.abs,
    "fabs": xp.abs,
    "conjugate": xp.conj,
    "power": xp.pow,
    "rint": xp.round,
    "arcsin": xp.asin,
    "arccos": xp.acos,
    "arctan": xp.atan,
    "arctan2": xp.atan2,
    "arcsinh": xp.asinh,
    "arccosh": xp.acosh,
    "arctanh": xp.atanh,
    "invert": xp.bitwise_invert,
    "left_shift": xp.bitwise_left_shift,
    "right_shift": xp.bitwise_right_shift,
    "fmax": arithmetic.fmax,
    "fmin": arithmetic.fmin,
    "cbrt": elementary.cbrt,
    "float_power": lambda x, y: xp.pow(
        *(_in_double_precision(z) if is_array(z) else z for z in (x, y))
    ),
    "ldexp": _ldexp,
    "frexp": _frexp,
    "modf": lambda x: (xp.where(xp.isinf(x), 0, x - xp.trunc(x)), xp.trunc(x)),
    "fmod": _fmod,
    "heaviside": lambda x, middle: xp.where(x == 0, middle, (xp.sign(x) + 1) / 2),
    "logaddexp2": lambda x, y: xp.logaddexp(x * _LOG_2, y * _LOG_2) / _LOG_2,
    "matvec": lambda a, x: xp.matmul(a, xp.expand_dims(x, -1))[..., 0],
    "vecmat": lambda x, a: xp.matmul(xp.expand_dims(xp.conj(x), -2), a)[..., 0, :],
    "exp2": lambda x: xp.pow(2.0, x),
    "divmod": lambda x, y: (xp.floor_divide(x, y), xp.remainder(x, y)),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    # scipy.special
    "expit": entropy.expit,
    "log_expit": entropy.log_expit,
    "logit": entropy.logit,
    "xlogy": entropy.xlogy,
    "xlog1py": entropy.xlog1py,
    "entr": entropy.entr,
    "rel_entr": entropy.rel_entr,
    "gamma": gamma.gamma,
    "betaln": gamma.betaln,
    "beta": gamma.beta,
    "erfcx": special.erfcx,
    "erfinv": special.erfinv,
    "ndtr": special.ndtr,
    "ndtri": special.ndtri,
    "log_ndtr": special.log_ndtr,
}

_REDUCE: dict[str, Function] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "maximum": reductions.max,
    "minimum": reductions.min,
    "fmax": reductions.nanmax,
    "fmin": reductions.nanmin,
    "logical_and": reductions.all,
    "logical_or": reductions.any,
    "logaddexp": xp.logsumexp,
}


def _scan(function: Function, x: Operand, axis: int) -> Shaped:
    """`ufunc.accumulate` for an associative function, in a logarithmic number of steps."""
    x, reach = xp.moveaxis(x, axis, 0), 1
    while reach < len(x):
        x, reach = xp.concat([x[:reach], function(x[:-reach], x[reach:])]), 2 * reach
    return xp.moveaxis(x, 0, axis)


_ACCUMULATE: dict[str, Function] = {"add": xp.cumulative_sum, "multiply": xp.cumulative_prod} | {
    name: functools.partial(_scan, UFUNCS[name])
    for name in ("maximum", "minimum", "fmax", "fmin", "logaddexp")
}


def _add_reduceat(x: Operand, indices: Operand, /, axis: int = 0) -> Shaped:
    """`np.add.reduceat`: gather the elements of each segment, and add them into its total."""
    x, starts = xp.moveaxis(x, axis, 0), on_host(indices).astype(int)
    if not ((starts >= 0) & (starts < len(x))).all():
        raise IndexError(f"add.reduceat was given an index outside of 0 to {len(x) - 1}.")
    lengths = np.maximum(np.diff(starts, append=len(x)), 1)
    segments = np.repeat(np.arange(len(starts)), lengths)
    places = np.arange(len(segments)) + (starts + lengths - np.cumsum(lengths))[segments]
    x = xp.astype(x, xp.sum(x[:0]).dtype, copy=False)  # small integers add up as large ones
    totals = scatter_add(
        xp.take(x, places, 0), (constant(segments, x),), (len(starts), *x.shape[1:])
    )
    return xp.moveaxis(totals, 0, axis)


@functools.cache
def method_of(name: str, method: str) -> Function | None:
    """Our version of a ufunc's method, such as "reduce" of "add", or None if we have none."""
    function = UFUNCS[name]

    def call(*operands: Operand, dtype: DTypeLike = None) -> Result:
        return function(*(to_dtype(x, dtype) if is_array(x) else x for x in operands))

    def outer(x: Operand, y: Operand, /, dtype: DTypeLike = None) -> Shaped:
        x, y = array_of(x), array_of(y)
        return call(xp.reshape(x, (*x.shape, *[1] * y.ndim)), y, dtype=dtype)

    def reduce(
        x: Operand, /, axis: Axes = 0, dtype: DTypeLike = None, keepdims: bool = False
    ) -> Shaped:
        x = to_dtype(array_of(x), dtype)
        return _REDUCE[name](x, axis if x.ndim else None, keepdims=keepdims)

    def accumulate(x: Operand, /, axis: int = 0, dtype: DTypeLike = None) -> Shaped:
        return to_dtype(_ACCUMULATE[name](to_dtype(array_of(x), dtype), axis), dtype)

    methods: dict[str, Function | None] = {
        "__call__": function if name == "vecdot" else call,
        "outer": outer,
        "reduce": reduce if name in _REDUCE else None,
        "accumulate": accumulate if name in _ACCUMULATE else None,
        "reduceat": _add_reduceat if name == "add" else None,
    }
    return methods.get(method)
