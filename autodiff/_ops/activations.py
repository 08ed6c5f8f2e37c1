"""Activations and the softmax family. All stay finite and accurate at extreme inputs."""

import math

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array, Axes, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._ops.arithmetic import clip, conj, real
from gradbridge.autodiff._ops.arrays import axes_of, floating, is_complex
from gradbridge.autodiff._ops.elementary import exp
from gradbridge.autodiff._ops.logic import masked
from gradbridge.autodiff._ops.reductions import count_of, sum, with_reduced_axes
from gradbridge.autodiff._ops.special import ndtr
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped


# The mask is `~(out <= 0)`, and not `out > 0`, so that a NaN passes its gradient on, as in torch.
@op(
    x=lambda grad, out: masked(grad, ~(out <= 0)),
    memory_bound=True,
    fresh=True,
    sparsity="selection",
)
def relu(xp: Namespace, x: Array, /) -> Result:
    """`max(x, 0)`. Its slope at 0 is 0."""
    return xp.maximum(x, 0)


@op(x=lambda out: (1 - out, out), memory_bound=True, wide=True)
def sigmoid(xp: Namespace, x: Array, /) -> Result:
    """`1 / (1 + exp(-x))`, which SciPy calls `expit`."""
    x = floating(x)
    if native := owner_of(x).kernel("sigmoid"):
        return native(x)
    if is_complex(x):
        low = xp.real(x) < 0
        small = xp.exp(xp.where(low, x, -x))
        return xp.where(low, small, 1) / (1 + small)
    with np.errstate(over="ignore"):  # an infinite denominator gives the right answer, 0
        return 1 / (xp.exp(-x) + 1)


@op(x=lambda x: sigmoid(x), memory_bound=True, wide=True)
def softplus(xp: Namespace, x: Array, /) -> Result:
    """`log(1 + exp(x))`, without overflow."""
    x = floating(x)
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


@op(x=lambda x: sigmoid(-x), memory_bound=True, wide=True)
def log_sigmoid(xp: Namespace, x: Array, /) -> Result:
    """`log(sigmoid(x))`, accurate in both tails."""
    return -softplus(-x)


def _gated_slope(gate: Shaped, inner: Shaped) -> Shaped:
    """The slope of x * sigmoid(u), given sigmoid(u) and x * du/dx."""
    return gate * (1 + inner * (1 - gate))


@op(x=lambda x: _gated_slope(sigmoid(x), x), memory_bound=True, wide=True)
def silu(xp: Namespace, x: Array, /) -> Result:
    """`x * sigmoid(x)`, also known as swish."""
    return x * sigmoid(x)


# The tanh form of gelu is `x * sigmoid(_LINEAR * x + _CUBIC * x ** 3)`.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_SATURATED = 40.0  # beyond this, both of gelu's gates are exactly 0 or 1


def _gelu_gate(x: Shaped, approximate: str) -> Shaped:
    """What gelu multiplies `x` by: the normal distribution function, or its estimate."""
    if approximate == "none":
        return ndtr(x)
    if approximate != "tanh":
        raise BridgeValueError(f'gelu has no approximate={approximate!r}. Pass "none" or "tanh".')
    x = clip(x, -_SATURATED, _SATURATED)
    return sigmoid(x * (_LINEAR + _CUBIC * x * x))  # (1 + tanh(u)) / 2, without its cancellation


def _gelu_slope(x: Operand, approximate: str) -> Shaped:
    x = clip(x, -_SATURATED, _SATURATED)
    gate = _gelu_gate(x, approximate)
    if approximate == "none":
        return gate + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return _gated_slope(gate, x * (_LINEAR + 3 * _CUBIC * x * x))


@op(x=_gelu_slope, memory_bound=True, wide=True)
def gelu(xp: Namespace, x: Array, /, *, approximate: str = "none") -> Result:
    """`x` times the normal distribution function; with `approximate="tanh"`, GPT-2's form."""
    return x * _gelu_gate(floating(x), approximate)


def _finite_max(xp: Namespace, x: Array, axis: Axes) -> Shaped | int:
    """The maximum, or 0 where that is not finite. Subtracting it keeps `exp` within range."""
    if not count_of(x.shape, axis):
        return 0
    peak = xp.max(real(x), axis=axis, keepdims=True)
    return xp.where(xp.isfinite(peak), peak, 0)


def _softmax_vjp(grad: Shaped, out: Shaped, axis: Axes) -> Shaped:
    out = conj(out)
    return out * (grad - sum(grad * out, axis, keepdims=True))


@op(x=_softmax_vjp, memory_bound=True, wide=True, fresh=True, sparsity="lanes")
def softmax(xp: Namespace, x: Array, /, axis: Axes = -1) -> Result:
    """`exp(x)`, scaled to sum to 1 over `axis`."""
    x = floating(x)
    powers = xp.exp(x - _finite_max(xp, x, axis))
    powers /= xp.sum(powers, axis=axis, keepdims=True)
    return powers


@op(
    x=lambda grad, out, axis: grad - conj(exp(out)) * sum(grad, axis, keepdims=True),
    memory_bound=True,
    wide=True,
    fresh=True,
    sparsity="lanes",
)
def log_softmax(xp: Namespace, x: Array, /, axis: Axes = -1) -> Result:
    """`log(softmax(x, axis))`, without underflow."""
    x = floating(x)
    shifted = x - _finite_max(xp, x, axis)
    with np.errstate(divide="ignore"):  # of an empty axis
        shifted -= xp.log(xp.sum(xp.exp(shifted), axis=axis, keepdims=True))
    return shifted


@op(x=_softmax_vjp, wide=True, fresh=True, sparsity="lanes")
def shares(xp: Namespace, x: Array, /, axis: Axes) -> Result:
    """The slope of `logsumexp`: `softmax`, but infinite maxima share alike, without NaN."""
    if not count_of(x.shape, axis):
        return xp.zeros_like(x)
    peak = xp.max(real(x), axis=axis, keepdims=True)
    powers = xp.exp(masked(x - peak, x != peak))
    powers /= xp.sum(powers, axis=axis, keepdims=True)
    return powers


@op(
    x=lambda grad, x, axis: with_reduced_axes(grad, x.shape, axis) * conj(shares(x, axis)),
    wide=True,
    fresh=True,
    sparsity="lanes",
)
def logsumexp(xp: Namespace, x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """`log(sum(exp(x), axis))`, without overflow."""
    x = floating(x)
    peak = _finite_max(xp, x, axis)
    # A maximum's term is exactly 1, which would swallow the small terms. So `log1p` adds it.
    ones = xp.astype(x == peak, x.dtype)
    rest = xp.sum(xp.exp(x - peak) - ones, axis=axis, keepdims=True)
    with np.errstate(divide="ignore"):  # the logarithm of an empty sum is -inf
        out = xp.log1p(rest + (xp.sum(ones, axis=axis, keepdims=True) - 1)) + peak
    return out if keepdims else xp.squeeze(out, axis=axes_of(axis, x.ndim))
