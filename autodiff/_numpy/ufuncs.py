"""NumPy's and scipy.special's ufuncs by name, and their methods. CuPy uses the same names."""

import functools
import math
from typing import Any

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops import arithmetic, elementary, special
from gradbridge.autodiff._ops.arrays import Function, array_of, is_array, to_dtype

_SAME_NAME = """
    add subtract multiply divide negative positive square reciprocal sign floor ceil trunc
    floor_divide remainder copysign nextafter maximum minimum exp expm1 log log1p log2 log10 sqrt
    logaddexp sin cos tan sinh cosh tanh hypot equal not_equal greater greater_equal less less_equal
    isfinite isinf isnan signbit logical_and logical_or logical_xor logical_not bitwise_and
    bitwise_or bitwise_xor matmul vecdot erf erfc gammaln digamma
"""


def _fmod(x: Any, y: Any) -> Any:
    return xp.copysign(xp.remainder(abs(x), abs(y)), 1.0) * xp.sign(x)


def _times_log(x: Any, y: Any, log: Function, neutral: int) -> Any:
    """`x * log(y)`, which is 0 where `x` is, even if the logarithm is not finite."""
    return x * log(xp.where((x == 0) & (y <= neutral - 1), neutral, y))


def _gamma(x: Any) -> Any:
    return xp.where((x < 0) & (xp.floor(x) % 2 == 1), -1, 1) * xp.exp(xp.gammaln(x))


def _betaln(a: Any, b: Any) -> Any:
    return xp.gammaln(a) + xp.gammaln(b) - xp.gammaln(a + b)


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
    "exp2": lambda x: xp.pow(2.0, x),
    "divmod": lambda x, y: (xp.floor_divide(x, y), xp.remainder(x, y)),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    # scipy.special
    "expit": xp.sigmoid,
    "log_expit": xp.log_sigmoid,
    "logit": lambda p: xp.log(p) - xp.log1p(-p),
    "erfinv": special.erfinv,
    "ndtr": special.ndtr,
    "ndtri": special.ndtri,
    "log_ndtr": special.log_ndtr,
}

_REDUCE: dict[str, Function] = {
    "add": xp.sum,
    "multiply": xp.prod,
    "maximum": xp.max,
    "minimum": xp.min,
    "logical_and": xp.all,
    "logical_or": xp.any,
    "logaddexp": xp.logsumexp,
}
_ACCUMULATE: dict[str, Function] = {"add": xp.cumulative_sum, "multiply": xp.cumulative_prod}


@functools.cache
def method_of(name: str, method: str) -> Function | None:
    """A method of the ufunc with this name, which takes the keywords that we support."""
    function = UFUNCS[name]

    def call(*operands: Any, dtype: Any = None) -> Any:
        return function(*(to_dtype(x, dtype) if is_array(x) else x for x in operands))

    def outer(x: Any, y: Any, /, dtype: Any = None) -> Any:
        x, y = array_of(x), array_of(y)
        return call(xp.reshape(x, (*x.shape, *[1] * y.ndim)), y, dtype=dtype)

    def reduce(x: Any, /, axis: Any = 0, dtype: Any = None, keepdims: bool = False) -> Any:
        return _REDUCE[name](to_dtype(x, dtype), axis if x.ndim else None, keepdims=keepdims)

    def accumulate(x: Any, /, axis: int = 0, dtype: Any = None) -> Any:
        return _ACCUMULATE[name](x, axis, dtype)

    methods: dict[str, Function | None] = {
        "__call__": function if name == "vecdot" else call,
        "outer": outer,
        "reduce": reduce if name in _REDUCE else None,
        "accumulate": accumulate if name in _ACCUMULATE else None,
    }
    return methods.get(method)
