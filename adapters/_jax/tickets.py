"""An input that a program must fetch anew each time that it reaches a call.

JAX takes a foreign step for pure, so it may merge two runs, move one out of a loop, or reorder
them. A function that draws random numbers or changes its state is therefore given a *ticket*: two
integers from a callback with an effect. For random numbers, the ticket is their seed.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._contract.types import Shape
from gradbridge.adapters._jax import private

# The primitive's one input is a number whose value is ignored: the ticket just has to wait for it.
# `io_callback` would not do, as `jax.checkpoint` and a batched `cond` refuse it. Both are safe
# here: an extra ticket does no harm, and `checkpoint` keeps the result of whatever has an effect.
_ticket = Primitive("gradbridge_ticket")


def draw(arrays: Sequence[jax.Array], seeds: Guest | None, in_order: bool) -> jax.Array:
    """A ticket that waits for the arrays, so that each step and each example gets its own.

    Args:
        seeds: If the ticket is to be a seed, the guest whose global generator draws it.
        in_order: The ticket also waits for each earlier one in the program that has this flag.
    """
    firsts = (jnp.ravel(jax.lax.stop_gradient(x))[:1].real.astype("float32") for x in arrays)
    return _ticket.bind(sum(each.sum() for each in firsts), seeds=seeds, in_order=in_order)


def _ticket_values(shape: Shape, *, seeds: Guest | None, in_order: bool) -> np.ndarray:
    """A ticket for each element of `shape`, which has the axes of any enclosing `vmap`."""
    if seeds is None:
        return np.zeros((*shape, 2), np.uint32)
    return np.array([seeds.new_seed() for _ in np.ndindex(shape)], np.uint32).reshape(*shape, 2)


@_ticket.def_impl
def _draw_eagerly(awaited: jax.Array, **params: Any) -> jax.Array:
    return jnp.asarray(_ticket_values(awaited.shape, **params))


@_ticket.def_effectful_abstract_eval
def _abstract_eval(awaited: Any, *, seeds: Guest | None, in_order: bool) -> tuple[Any, set[object]]:
    effect = private.ordered_effect() if in_order else private.mild_effect
    return private.array_type((*awaited.shape, 2), np.dtype(np.uint32), [awaited]), {effect}


def _batch(
    awaited: Sequence[jax.Array], axes: Sequence[int], **params: object
) -> tuple[jax.Array, int]:
    return _ticket.bind(awaited[0], **params), axes[0]


private.define_rules(_ticket, batch=_batch, lower={})
private.define_callback(_ticket, _ticket_values)
