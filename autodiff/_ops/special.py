"""Special functions. The standard has none, so each runs the library's own kernel."""

import math

import numpy as np

from gradbridge.adapters._contract.errors import BridgeImportError
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array, Function, Namespace
from gradbridge.autodiff._engine.declare import Unary, op
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._ops.arithmetic import clip, real
from gradbridge.autodiff._ops.arrays import (
    constant_like,
    floating,
    is_complex,
    on_host,
    unsupported,
)
from gradbridge.autodiff._ops.elementary import exp
from gradbridge.autodiff._ops.logic import where
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)
FAR = 12.0  # from this magnitude on, `bell_tail` is exact to float64's precision


def _lgamma(x: float) -> float:
    """`math.lgamma`, with SciPy's infinity at the poles in place of an error."""
    return math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x)


_TAKE_COMPLEX = ("erf", "erfc", "erfcx", "log_ndtr")  # SciPy has them and their slopes
_WITHOUT_SCIPY: dict[str, Function] = {"erf": math.erf, "erfc": math.erfc, "gammaln": _lgamma}


def kernel(name: str, x: Operand, *leading: int | Array) -> Array:
    """Compute the special function of this name on raw arrays. `x` is its last argument.

    The library's own kernel is used if it has one, or else SciPy's or Python's on the host. The
    result has the dtype of `x`.
    """
    x = floating(x)
    if is_complex(x) and name not in _TAKE_COMPLEX:
        raise unsupported(f"{name} of a complex number", "Pass a real one")
    if not is_complex(x) and (native := owner_of(x).kernel(name)):
        return cast(native(*leading, x), dtype_of(x))
    function = NUMPY.kernel(name)
    if function is None and name in _WITHOUT_SCIPY and not is_complex(x):
        function = np.vectorize(_WITHOUT_SCIPY[name], otypes=[float])
    if function is None:
        raise BridgeImportError(
            f"{owner_of(x).name} has no {name} for {dtype_of(x)}, and SciPy, which has one, cannot "
            "be imported. Install scipy with pip, or supply the function with gb.primitive."
        )
    return constant_like(function(*map(on_host, (*leading, x))), x)


def _special_op(name: str, doc: str, slope: Function) -> Unary:
    """Declare an op of one argument whose forward is the `kernel` of this name."""

    def forward(xp: Namespace, x: Array, /) -> Result:
        return kernel(name, x)

    forward.__name__, forward.__qualname__, forward.__doc__ = name, name, doc
    return op(x=slope, memory_bound=True, wide=True)(forward)


def bell(x: Shaped) -> Result:
    """The bell curve `exp(-x ** 2)`. A real `x` is clipped first, so its square cannot overflow."""
    x = x if is_complex(x) else clip(x, -40.0, 40.0)
    return exp(-(x * x))


def bell_tail(step: Shaped) -> Result:
    """The asymptotic series of `2 x dawsn(x) - 1`, in `step = 1 / x ** 2`, for `x` beyond `FAR`.

    The slopes of `erfcx`, `dawsn` and `wofz` are each such a difference, whose terms cancel there.
    """
    series: Result = 1.0
    for k in range(9, 0, -1):
        series = 1 + (k + 0.5) * step * series
    return step * series / 2


def _erfcx_slope(x: Shaped, out: Shaped) -> Shaped:
    far = (abs(x) > FAR) & (real(x) >= 0)
    series = bell_tail(-((1 / where(far, x, FAR)) ** 2)) * (2 / _ROOT_PI)
    return where(far, series, 2 * where(far, 0, x) * out - 2 / _ROOT_PI)


def _log_ndtr_slope(x: Shaped, out: Shaped) -> Shaped:
    if is_complex(x):
        return exp(-x * x / 2 - out) / (_ROOT_2 * _ROOT_PI)
    # In the lower tail the density and the distribution both vanish, but their ratio is erfcx's.
    upper = bell(x / _ROOT_2) * exp(-clip(out, -1.0, None)) / (_ROOT_2 * _ROOT_PI)
    return where(x < 0, (_ROOT_2 / _ROOT_PI) / erfcx(clip(x, None, 0.0) / -_ROOT_2), upper)


erf = _special_op("erf", "The error function.", lambda x: (bell(x), 2 / _ROOT_PI))
erfc = _special_op(
    "erfc", "`1 - erf(x)`, accurate for large `x`.", lambda x: (bell(x), -2 / _ROOT_PI)
)
erfcx: Unary = _special_op("erfcx", "`exp(x * x) * erfc(x)`", _erfcx_slope)
erfinv = _special_op("erfinv", "The inverse of `erf`.", lambda out: (exp(out * out), _ROOT_PI / 2))
ndtri = _special_op(
    "ndtri", "The inverse of `ndtr`.", lambda out: (exp(out * out / 2), _ROOT_2 * _ROOT_PI)
)
log_ndtr = _special_op("log_ndtr", "`log(ndtr(x))`, accurate in both tails.", _log_ndtr_slope)
gammaln = _special_op("gammaln", "`log(abs(gamma(x)))`, for real `x`.", lambda x: digamma(x))
digamma: Unary = _special_op("digamma", "The derivative of `gammaln`.", lambda x: polygamma(x, 1))


@op(x=lambda x, order: polygamma(x, order + 1), memory_bound=True, wide=True)
def polygamma(xp: Namespace, x: Array, /, order: int) -> Result:
    return kernel("polygamma", x, order)


def ndtr(x: Shaped, /) -> Result:
    """The standard normal distribution function."""
    return erfc(x * (-1 / _ROOT_2)) * 0.5  # 1 + erf would cancel in the lower tail
