"""A Flax or Equinox model as its arrays, by name, and a jitted pure function of them."""

import pickle
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.models import Models, SplitModel, State, StaticArgument
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Function, Tree
from gradbridge.adapters._jax.model_kinds import KINDS, ModelKind, Slot


class JaxModels(Models):
    def owns(self, model: object) -> bool:
        return _kind_of(model) is not None

    def split(self, model: Any, variables: Tree) -> SplitModel:
        kind = _kind_of(model)
        assert kind is not None
        tree, training = kind.open(model, variables)
        params: State = {}
        buffers: State = {}
        for name, is_param, array in _named(kind, tree):
            if name in params or name in buffers:
                raise BridgeValueError(
                    f"Two arrays of the model would both be named {name!r}. Rename one of them."
                )
            is_param = is_param and jnp.issubdtype(array.dtype, jnp.inexact)
            (params if is_param else buffers)[name] = jnp.asarray(array)
        return SplitModel(JaxModel(type(model).__name__, kind, tree), params, buffers, training)


@stored
class JaxModel:
    """A `PureModel`: the model's pytree, with a `Slot` in place of each array."""

    def __init__(self, name: str, kind: ModelKind, tree: Tree) -> None:
        self.name, self._kind = name, kind
        leaves, treedef = jax.tree.flatten(tree)
        pairs = zip(kind.slots(tree), leaves, strict=True)
        self._tree = treedef.unflatten(slot if slot and _is_numeric(x) else x for slot, x in pairs)

    def compile(self) -> Function:
        def forward(
            training: bool,
            constants: tuple[StaticArgument, ...],
            seed: jax.Array,
            params: State,
            buffers: State,
            args: tuple[Tree, ...],
            kwargs: dict[str, Tree],
        ) -> tuple[Tree, State]:
            fixed = {place: value for place, _, value in constants}
            args = tuple(fixed.get(i, each) for i, each in enumerate(args))
            kwargs = {name: fixed.get(name, each) for name, each in kwargs.items()}
            key = jax.random.wrap_key_data(seed.astype(jnp.uint32), impl="threefry2x32")
            out, tree = self._kind.call(self._fill(params | buffers), training, key, args, kwargs)
            return out, jax.lax.stop_gradient(self._updates(tree, params, buffers))

        forward.__name__ = self.name
        return jax.jit(forward, static_argnums=(0, 1))

    def restore(self, params: State, buffers: State, training: bool) -> Any:
        return self._kind.close(self._fill(params | buffers), training)

    def _fill(self, arrays: State) -> Tree:
        return jax.tree.map(lambda x: arrays[x.name] if type(x) is Slot else x, self._tree)

    def _updates(self, tree: Tree, params: State, buffers: State) -> State:
        """The buffers that a call has assigned to. What it has added, as `sow` does, is dropped."""
        updates = {}
        for name, _, array in _named(self._kind, tree):
            if params.get(name, array) is not array:
                raise BridgeRuntimeError(
                    f"{self.name} assigned to its parameter {name} in its forward, which the next "
                    "call would not see. Keep such state in a variable that is no parameter."
                )
            if (old := buffers.get(name, array)) is not array:
                if old.shape != array.shape:
                    raise BridgeRuntimeError(
                        f"{self.name} changed the shape of {name} from {old.shape} to "
                        f"{array.shape}, but a buffer is updated in place. Give it its final shape."
                    )
                updates[name] = array
        return updates

    def __getstate__(self) -> bytes:
        import cloudpickle  # even the libraries' own layers hold lambdas and closures

        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def _kind_of(model: object) -> ModelKind | None:
    imported = (kind for kind in KINDS if sys.modules.get(kind.package))
    return next((kind for kind in imported if isinstance(model, kind.library.Module)), None)


def _named(kind: ModelKind, tree: Tree) -> Iterator[tuple[str, bool, jax.Array]]:
    for slot, leaf in zip(kind.slots(tree), jax.tree.leaves(tree), strict=True):
        if slot is not None and _is_numeric(leaf):
            yield slot.name, slot.is_param, leaf


def _is_numeric(leaf: object) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)  # type: ignore[attr-defined]
