"""Special functions. The standard has none, so each runs the library's own kernel."""

import math

import numpy as np

from gradbridge.adapters._contract.errors import BridgeImportError
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array, Function, Namespace
from gradbridge.autodiff._engine.declare import Unary, op
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._ops.arithmetic import clip, real
from gradbridge.autodiff._ops.arrays import constant, floating, is_complex, on_host, unsupported
from gradbridge.autodiff._ops.elementary import exp
from gradbridge.autodiff._ops.logic import where
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)
FAR = 12.0


def _lgamma(x: float) -> float:
    return math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x)


_COMPLEX = ("erf", "erfc", "erfcx", "log_ndtr")  # SciPy has these, and their derivatives
_WITHOUT_SCIPY: dict[str, Function] = {"erf": math.erf, "erfc": math.erfc, "gammaln": _lgamma}


def kernel(name: str, x: Operand, *leading: int | Array) -> Array:
    """The library's function of this name, or else SciPy's or Python's, on the host.

    `x` is its last argument, and decides the dtype.
    """
    x = floating(x)
    if is_complex(x) and name not in _COMPLEX:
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
    return constant(function(*map(on_host, (*leading, x))), x, dtype_of(x))


def _special(name: str, doc: str, slope: Function) -> Unary:
    def forward(xp: Namespace, x: Array, /) -> Result:
        return kernel(name, x)

    forward.__name__, forward.__qualname__, forward.__doc__ = name, name, doc
    return op(x=slope, memory_bound=True, wide=True)(forward)


def bell(x: Shaped) -> Result:
    """exp(-x ** 2), without squaring what is far too large to matter."""
    x = x if is_complex(x) else clip(x, -40.0, 40.0)
    return exp(-(x * x))


def bell_tail(step: Shaped) -> Result:
    """The asymptotic series of `2 x dawsn(x) - 1`, in `step = 1 / x ** 2`. It is exact from FAR on.

    The slopes of `erfcx`, `dawsn` and `wofz` are each such a difference, whose terms cancel.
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


erf = _special("erf", "The error function.", lambda x: (bell(x), 2 / _ROOT_PI))
erfc = _special("erfc", "`1 - erf(x)`, accurate for large `x`.", lambda x: (bell(x), -2 / _ROOT_PI))
erfcx: Unary = _special("erfcx", "`exp(x * x) * erfc(x)`", _erfcx_slope)
erfinv = _special("erfinv", "The inverse of `erf`.", lambda out: (exp(out * out), _ROOT_PI / 2))
ndtri = _special(
    "ndtri", "The inverse of `ndtr`.", lambda out: (exp(out * out / 2), _ROOT_2 * _ROOT_PI)
)
log_ndtr = _special("log_ndtr", "`log(ndtr(x))`, accurate in both tails.", _log_ndtr_slope)
gammaln = _special("gammaln", "`log(abs(gamma(x)))`, for real `x`.", lambda x: digamma(x))
digamma: Unary = _special("digamma", "The derivative of `gammaln`.", lambda x: polygamma(x, 1))


@op(x=lambda x, order: polygamma(x, order + 1), memory_bound=True, wide=True)
def polygamma(xp: Namespace, x: Array, /, order: int) -> Result:
    return kernel("polygamma", x, order)


def ndtr(x: Shaped, /) -> Result:
    return erfc(x * (-1 / _ROOT_2)) * 0.5  # 1 + erf would cancel in the lower tail
