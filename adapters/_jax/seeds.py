"""A seed for a guest's random numbers, drawn once each time that a program reaches the call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from gradbridge.adapters._contract.types import Shape
from gradbridge.adapters._jax import private
from gradbridge.adapters._steps.roles import Guest

# Not `io_callback` itself, which `jax.checkpoint` and a batched `cond` refuse. A draw too many does
# no harm, and `checkpoint` keeps the result of whatever has an effect.
_draw = Primitive("gradbridge_seed")


def new_seed(guest: Guest, arrays: Sequence[jax.Array]) -> jax.Array:
    """It pretends to depend on the arrays, so that each step and each example gets its own."""
    firsts = (jnp.ravel(jax.lax.stop_gradient(x))[:1].real.astype("float32") for x in arrays)
    return _draw.bind(sum(each.sum() for each in firsts), guest=guest)


def _seeds(guest: Guest, shape: Shape, *_: object) -> np.ndarray:
    seeds = [guest.new_seed() for _ in np.ndindex(shape)]
    return np.array(seeds, np.uint32).reshape(*shape, 2)


@_draw.def_impl
def _now(cue: jax.Array, *, guest: Guest) -> jax.Array:
    return jnp.asarray(_seeds(guest, cue.shape))


@_draw.def_effectful_abstract_eval
def _type(cue: Any, *, guest: Guest) -> tuple[Any, set[Any]]:
    return private.array_type((*cue.shape, 2), np.dtype(np.uint32), [cue]), {private.mild_effect}


def _batch(cues: Sequence[jax.Array], axes: Sequence[int], *, guest: Guest) -> tuple[Any, int]:
    return _draw.bind(cues[0], guest=guest), axes[0]


def _lower(cue: jax.Array, *, guest: Guest) -> jax.Array:
    seeds = jax.ShapeDtypeStruct((*cue.shape, 2), np.uint32)
    return private.io_callback(functools.partial(_seeds, guest, cue.shape), seeds, cue)


private.define_rules(_draw, batch=_batch, lower={None: _lower})
