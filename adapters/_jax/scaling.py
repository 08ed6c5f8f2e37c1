"""A scaled stage in JAX: a `custom_vjp` that scales the gradient around its pullback."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero

from gradbridge.adapters._calls.scaling import first_order_only, rescaled
from gradbridge.adapters._calls.types import Flat, with_replaced
from gradbridge.adapters._contract.registry import named
from gradbridge.adapters._contract.types import Function
from gradbridge.adapters._jax import private


def scale_stage(stage: Flat, arrays: Sequence[jax.Array], *, native: bool) -> list[jax.Array]:
    """Call the stage so that its backward runs on scaled gradients.

    `native` says that it is JAX code.
    """
    if native:  # what it closes over becomes an argument, and is unscaled like the others
        stage, closed_over = jax.closure_convert(stage, *arrays)
        arrays = [*arrays, *closed_over]

    def forward(*primals: Any) -> tuple[list[jax.Array], Function]:
        values, wrt = [x.value for x in primals], [i for i, x in enumerate(primals) if x.perturbed]
        outputs, pullback = jax.vjp(
            lambda *chosen: stage(*with_replaced(values, wrt, chosen)), *(values[i] for i in wrt)
        )
        return outputs, jax.tree_util.Partial(
            functools.partial(_scaled_pullback, len(values), wrt), pullback
        )

    scaled = jax.custom_vjp(lambda *arrays: stage(*arrays))
    scaled.defvjp(forward, lambda pull, grads: pull(grads), symbolic_zeros=True)
    return scaled(*arrays)


def _scaled_pullback(
    arity: int, wrt: list[int], pullback: Function, grads: Sequence[jax.Array]
) -> tuple[jax.Array, ...]:
    """The gradient of each of the `arity` arguments, of which those in `wrt` are differentiated."""
    used = [i for i, x in enumerate(grads) if type(x) is not SymbolicZero and x.dtype != jax.float0]
    if not used:
        return (None,) * arity
    # Symbolic zeros, since real ones would turn an unused infinite slope into NaN.
    zeros = [private.Zero(x.aval if type(x) is SymbolicZero else jax.typeof(x)) for x in grads]
    given = [grads[i] for i in used]
    found = rescaled(named("jax"), lambda x: pullback(with_replaced(zeros, used, x)), given)
    return tuple(with_replaced([None] * arity, wrt, list(map(_first_order_only, found))))


@jax.custom_jvp
def _first_order_only(grad: jax.Array) -> jax.Array:
    """The identity, which raises if it is differentiated."""
    return grad


@_first_order_only.defjvp
def _(primals: object, tangents: object) -> NoReturn:
    raise first_order_only()
