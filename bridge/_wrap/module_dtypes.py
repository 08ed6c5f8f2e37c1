"""`wrap_module(dtype=)`: the state that the module keeps in another dtype is never rounded.

A host's array does not show which dtype the module had it in, since all return in the host's. So
a note such as `"total (float32)": None` among the buffers says that, and the array enters uncast.
"""

import re
from collections.abc import Mapping

from gradbridge._wrap import dispatch
from gradbridge.adapters._arrays import dtypes, trees
from gradbridge.adapters._arrays.named_leaves import named_leaves
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.models import State, Uncast
from gradbridge.adapters._contract.types import Tree, TreeLeaf
from gradbridge.autodiff._engine.generic import dtype_of, namespace_of
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.run import is_floating

_NOTE = re.compile(rf"(.+) \(({'|'.join(dtypes.INEXACT)})\)")


def dtype_notes(state: State, dtype: str | None, known: Mapping[str, str]) -> State:
    """A note for each array that `dtype` would change, unless it is `known` to keep its own."""
    leaves = named_leaves(state)[0]
    found = {k: dtype_of(x) for k, x in leaves.items() if k not in known and trees.is_array(x)}
    cast = (k for k, own in found.items() if dtype and own != dtype and dtypes.applies(dtype, own))
    return {f"{name} ({found[name]})": None for name in cast}


def noted_dtypes(state: State) -> dict[str, str]:
    return {match[1]: match[2] for name in state if (match := _NOTE.fullmatch(name))}


def marked(state: State, known: Mapping[str, str]) -> State:
    """The state without its notes, and with an `Uncast` around each noted or `known` array."""
    uncast = {**known, **noted_dtypes(state)}
    arrays = {name: each for name, each in state.items() if not _NOTE.fullmatch(name)}
    leaves, structure = named_leaves(arrays)
    return structure.unflatten(
        Uncast(x, uncast[name]) if name in uncast and trees.is_array(x) else x
        for name, x in leaves.items()
    )


def recast(state: State, guest: Adapter) -> State:
    """In the guest, the state with each `Uncast` replaced by its array."""

    def is_marked(node: object) -> bool:
        return type(node) is Uncast

    def array(leaf: TreeLeaf) -> TreeLeaf:
        if not is_marked(leaf):
            return leaf
        return guest.xp.astype(leaf.array, guest.native_dtype(leaf.dtype), copy=False)

    return trees.map_leaves(array, state, refused=None, is_leaf=is_marked)


def restore_precision(new: Tree, old: Tree, dtype: str) -> Tree:
    """A buffer that was computed in the narrower `dtype`, cast back to the dtype of `old`.

    An element that the module did not change gets its full precision back. Otherwise every call
    would round a constant buffer.
    """
    if not (is_floating(new) and is_floating(old)) or new.shape != old.shape:
        return new
    if not dtypes.applies(dtype, dtype_of(new)):
        return new
    found, before = (dispatch.detached(each) for each in (new, old))
    found, before = (each.data if type(each) is Tensor else each for each in (found, before))
    host = registry.owner_of(found)
    xp, before = host.xp, host.xp.asarray(before)
    # A dtype of 64 bits rounds nothing, and JAX may have none.
    rounded = before if dtype in dtypes.NARROWER else xp.astype(before, host.native_dtype(dtype))
    rounded = xp.astype(rounded, before.dtype)
    is_unchanged, is_finite = found == xp.astype(rounded, found.dtype), xp.isfinite(rounded)
    zeros = xp.zeros_like(before)
    digits = xp.where(is_unchanged & is_finite, before - xp.where(is_finite, rounded, zeros), zeros)
    # Adding the lost digits keeps the gradient of `new`, also where it is equal by chance.
    tracked = namespace_of(new)
    return tracked.where(
        is_unchanged & ~is_finite, before, tracked.astype(new, before.dtype) + digits
    )
