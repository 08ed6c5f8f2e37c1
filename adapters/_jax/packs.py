"""A program's many small results as a few large ones, since XLA spends microseconds on each.

The arguments are not packed. Slicing them apart in the program would make each layer's kernel
another one to compile, and would save far less.
"""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradbridge.adapters._arrays.views import SMALL
from gradbridge.adapters._contract.types import Shape

_FEW = 8  # results, which are not worth a pack


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Packing:
    """Where each result is among the arrays that a program returns."""

    sources: list[int]  # the array that holds it
    items: list[slice | EllipsisType]  # its part of that array
    shapes: list[Shape]

    def unpacked(self, arrays: Sequence[Any]) -> list[Any]:
        """The results, as parts of those arrays."""
        parts = map(operator.getitem, map(arrays.__getitem__, self.sources), self.items)
        reshape: Any = np.ndarray.reshape if type(arrays[0]) is np.ndarray else jnp.reshape
        return list(map(reshape, parts, self.shapes))


def packed(results: Sequence[jax.Array]) -> tuple[Sequence[jax.Array], Packing | None]:
    """The results of a function that is being traced, with the small ones of each dtype joined."""
    small = [i for i, x in enumerate(results) if x.size * x.dtype.itemsize <= SMALL]
    if len(small) <= _FEW:
        return results, None
    groups = collections.defaultdict(list)
    for i in small:
        groups[results[i].dtype].append(i)
    arrays: list[jax.Array] = []
    sources, items = [-1] * len(results), list[slice | EllipsisType]([...] * len(results))
    for group in groups.values():
        start = 0
        for i in group:
            end = start + results[i].size
            sources[i], items[i], start = len(arrays), slice(start, end), end
        # Without the barrier, XLA fuses whatever computes them into one huge kernel.
        members = jax.lax.optimization_barrier(
            [results[i] for i in group if results[i].size] or [results[group[0]]]
        )
        arrays.append(joined(members))
    for i, result in enumerate(results):
        if sources[i] < 0:
            sources[i] = len(arrays)
            arrays.append(result)
    return arrays, Packing(sources, items, [x.shape for x in results])


@jax.jit
def joined(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([each.reshape(-1) for each in arrays])


@functools.partial(jax.jit, static_argnums=1)
def split(flat: jax.Array, shapes: tuple[Shape, ...]) -> list[jax.Array]:
    parts = jax.lax.split(flat, list(map(math.prod, shapes)))
    return list(map(jnp.reshape, parts, shapes))
