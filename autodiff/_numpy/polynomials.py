"""NumPy's polynomial functions, whose coefficients start with the highest power's."""

import functools

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.slopes import check_dropped
from gradbridge.autodiff._numpy.signals import convolve
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops import polynomials
from gradbridge.autodiff._ops.arrays import constant_like, floating, on_host
from gradbridge.autodiff._ops.shapes import along, ravel
from gradbridge.autodiff._types import Operand, Shaped


@numpy
def polyval(p: Operand, x: Operand) -> Shaped:
    terms = p if isinstance(p, list | tuple) else xp.unstack(getattr(p, "coeffs", p))
    return polynomials.horner(terms, array_of(x))


@numpy
def vander(x: Operand, N: int | None = None, increasing: bool = False) -> Shaped:
    x = array_of(x)
    powers = range(len(x) if N is None else N)
    return xp.stack([x**power for power in (powers if increasing else reversed(powers))], 1)


@numpy
def polyfit(
    x: Operand, y: Operand, deg: int, rcond: float | None = None, w: Operand | None = None
) -> Shaped:
    powers, y = vander(floating(x), deg + 1), floating(y)
    if w is not None:
        powers, y = powers * along(floating(w), 0, 2), y * along(floating(w), 0, y.ndim)
    scale = xp.linalg.vector_norm(powers, axis=0)  # columns of one length are better conditioned
    fitted = xp.linalg.pinv(powers / scale, rtol=rcond) @ y
    return fitted / along(scale, 0, fitted.ndim)


def _repetitions(m: int) -> range:
    """One step for each order of a derivative or an integral."""
    if m < 0:
        raise BridgeValueError(f"There is no derivative or integral of order {m}. Pass 0 or more.")
    return range(m)


@numpy
def polyder(p: Operand, m: int = 1) -> Shaped:
    return functools.reduce(lambda p, _: polynomials.derivative(p), _repetitions(m), array_of(p))


@numpy
def polyint(p: Operand, m: int = 1, k: Operand | None = None) -> Shaped:
    p, constants = floating(p), ravel(0.0 if k is None else k)
    for step in _repetitions(m):
        powers = constant_like(np.arange(len(p), 0, -1), p)
        p = xp.concat([p / powers, constants[step if len(constants) > 1 else 0, None]])
    return p


def _aligned(*polynomials: Operand) -> list[Shaped]:
    """The coefficients, with zeros in front so that all have one length."""
    vectors = [ravel(each) for each in polynomials]
    return [xp.pad(each, (max(map(len, vectors)) - len(each), 0)) for each in vectors]


@numpy
def poly(seq_of_zeros: Operand) -> Shaped:
    zeros = floating(seq_of_zeros)
    zeros = xp.linalg.eigvals(zeros) if zeros.ndim == 2 else ravel(zeros)
    p = constant_like([1], zeros)
    for zero in zeros:
        p = xp.pad(p, (0, 1)) - zero * xp.pad(p, (1, 0))
    values = on_host(zeros)
    return xp.real(p) if np.array_equal(np.sort(values), np.sort(values.conj())) else p


@numpy
def polymul(a1: Operand, a2: Operand) -> Shaped:
    return convolve(*(_without_leading_zeros(ravel(each)) for each in (a1, a2)))


def _without_leading_zeros(p: Shaped) -> Shaped:
    values = on_host(p)
    first = int(np.argmax(values != 0)) if values.any() else len(values) - 1
    check_dropped(p[:first], values, "np.polymul, unlike np.convolve,")
    return p[first:]


FUNCTIONS.update(
    polyadd=lambda a1, a2: xp.add(*_aligned(a1, a2)),
    polysub=lambda a1, a2: xp.subtract(*_aligned(a1, a2)),
    roots=lambda p: polynomials.roots(floating(p)),
)
