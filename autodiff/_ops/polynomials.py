"""Polynomials, whose coefficients start with the highest power's."""

import functools
from collections.abc import Iterable

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._ops.arithmetic import conj
from gradbridge.autodiff._ops.arrays import constant, constant_like, on_host
from gradbridge.autodiff._ops.creation import zeros_like
from gradbridge.autodiff._ops.dtypes import finfo
from gradbridge.autodiff._ops.joining import stack, unstack
from gradbridge.autodiff._ops.reductions import sum
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped


def horner(terms: Iterable[Operand], x: Operand) -> Result:
    """The polynomial with these coefficients at `x`, by Horner's scheme."""
    return functools.reduce(lambda total, term: total * x + term, terms, zeros_like(x))


def derivative(p: Shaped) -> Result:
    """The coefficients of the polynomial's derivative."""
    return p[:-1] * constant_like(np.arange(p.shape[0] - 1, 0, -1), p)


def _roots_vjp(grad: Shaped, p: Shaped, out: Shaped) -> Shaped:
    """By the implicit function theorem, which needs a nonzero slope at each root."""
    slopes = horner(unstack(derivative(p)), out)
    terms = np.polyval(np.abs(on_host(derivative(p))), np.abs(on_host(out)))
    if (np.abs(on_host(slopes)) <= terms * float(finfo(p).eps) ** 0.5 * 8).any():
        raise BridgeRuntimeError(
            "The polynomial has a repeated root, or too nearly so, and that has no derivative. "
            "Give the whole calculation its derivative with gb.primitive."
        )
    powers = stack([out**power for power in reversed(range(p.shape[0]))])
    return -sum(conj(powers / slopes) * grad, -1)


@op(p=_roots_vjp, wide=True, fresh=True)
def roots(xp: Namespace, p: Array, /) -> Result:
    """`np.roots`, computed on the host. The result has a real dtype if every root is real."""
    return constant(np.roots(on_host(p)), p)
