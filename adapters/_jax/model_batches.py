"""Whether an Equinox model is mapped over its arguments' first axis, which it does not declare.

There are two readings of a call: *as written*, and *mapped* by `jax.vmap`. Tracing shows which of
them fit the arguments' shapes. Where both do, the call is the plain one, unless the model would be
mapped if some size were another. The shapes then cannot tell what its author meant, so it raises.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Function, Tree

_ODD_SIZE = 1009  # a size that no layer's shape matches by chance
_MOST_TRIALS = 64  # other shapes to trace. If all agree, the call is the plain one.


def call_on_batch(
    as_written: Function, strict: Function, mapped: Function, arrays: Tree, key: jax.Array
) -> Tree:
    """The result of the reading that fits.

    Args:
        as_written: Calls the model on `arrays` and `key`.
        strict: The same, with the model's `with_strict_layers`.
        mapped: `as_written` under `jax.vmap`.
        arrays: The arguments that have a leading axis.
        key: The random key.
    """
    if not _fits(strict, arrays, key):
        try:
            return mapped(arrays, key)
        except Exception:  # if this fails too, the traceback shows both errors
            return as_written(arrays, key)
    if _fits(mapped, arrays, key) and any(
        not _fits(as_written, other, key) and _fits(mapped, other, key)
        for other in itertools.islice(_resized(arrays), _MOST_TRIALS)
    ):
        raise BridgeValueError(
            f"The model takes arguments of the shapes {[x.shape for x in jax.tree.leaves(arrays)]} "
            "both as they are and as a batch of examples, since some sizes happen to match. Pass "
            "vmap=True to gb.as_module if the model takes one example, or vmap=False to run it as "
            "it is written."
        )
    return as_written(arrays, key)


def with_strict_layers(model: Tree, layers: tuple[type, ...]) -> Tree:
    """A copy of the model in which these layers, which are documented to take a vector, insist.

    They multiply by `weight @ x`, which accepts a matrix whose length happens to equal its width.
    """

    def strict(layer: object) -> object:
        if not isinstance(layer, layers):
            return layer
        cls: type = type(layer)
        copy: object = object.__new__(_strict_subclass(cls))
        vars(copy).update(vars(layer))
        return copy

    return jax.tree.map(strict, model, is_leaf=lambda x: isinstance(x, layers))


@functools.cache
def _strict_subclass(layer: Any) -> Any:
    if layer.__call__.__module__.partition(".")[0] != "equinox":  # a subclass's own rules hold
        return layer

    def call(self: object, *args: Tree, **kwargs: Tree) -> Tree:
        if any(np.ndim(each) > 1 for each in jax.tree.leaves((args, kwargs))):
            raise ValueError(f"{layer.__name__} takes one vector.")
        return layer.__call__(self, *args, **kwargs)

    return type(layer)(layer.__name__, (layer,), {"__call__": call, "__module__": __name__})


def _resized(arrays: Tree) -> Iterator[Tree]:
    """The arguments' shapes with another size for the batch, and then for other sets of axes."""
    leaves, structure = jax.tree.flatten(arrays)
    sizes = {(i, axis): n for i, x in enumerate(leaves) for axis, n in enumerate(x.shape) if axis}
    groups = [[at for at, n in sizes.items() if n == size] for size in set(sizes.values())]
    subsets = (
        subset
        for count in range(1, len(sizes) + 1)
        for group in groups
        for subset in itertools.combinations(group, count)
    )
    for axes in itertools.chain([[(i, 0) for i in range(len(leaves))]], subsets):
        yield structure.unflatten(
            jax.ShapeDtypeStruct(
                [_ODD_SIZE if (i, axis) in axes else n for axis, n in enumerate(x.shape)], x.dtype
            )
            for i, x in enumerate(leaves)
        )


def _fits(function: Function, arrays: Tree, key: jax.Array) -> bool:
    try:
        jax.eval_shape(function, arrays, key)
    except Exception:  # if the model itself is at fault, the real call will raise again
        return False
    return True
