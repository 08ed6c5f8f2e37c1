"""JAX's registry of pytrees, and its typed random keys."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax import tree_util

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.models import Attribute, NodeParts, Pytrees, Rebuilder


class JaxPytrees(Pytrees):
    def take_apart(self, node: object) -> NodeParts | None:
        # JAX also opens each namedtuple, which it would rebuild through its constructor.
        if not tree_util.is_tree_node(type(node)) or _is_builtin_container(node):
            return None
        pairs, treedef = tree_util.tree_flatten_with_path(node, lambda each: each is not node)
        steps = [step_of(path[0]) for path, _ in pairs]
        _, static = treedef.node_data() or (None, None)
        return NodeParts([x for _, x in pairs], steps, treedef, [static])

    def register(self, cls: type, take_apart: Callable[[Any], NodeParts]) -> None:
        def flatten(node: object) -> tuple[list[Any], Rebuilder]:
            children, steps, rebuilder, _ = take_apart(node)
            return list(zip(map(_key_of, steps), children, strict=True)), rebuilder

        with contextlib.suppress(ValueError):  # it is registered already
            tree_util.register_pytree_with_keys(cls, flatten, lambda x, rest: x.unflatten(rest))

    def is_state(self, node: object) -> bool:
        nnx = _nnx()
        return (
            nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
        )

    def uncast_parts(self, node: object) -> Sequence[object]:
        if isinstance(node, Mapping) and "batch_stats" in node:  # linen's variables
            return [node["batch_stats"]]
        if self.is_state(node):  # a cache only holds results, and must have their dtype
            return () if isinstance(node, _nnx().Cache) else [node]
        if dataclasses.is_dataclass(node) and hasattr(node, "batch_stats"):  # as a TrainState has
            return [node.batch_stats]
        equinox = sys.modules.get("equinox")
        return [node] if equinox is not None and isinstance(node, equinox.nn.State) else ()

    def bridged(self, state: object, moved: Any, *, stays: bool) -> object:
        pairs = zip(tree_util.tree_leaves(state), tree_util.tree_leaves(moved), strict=True)
        is_uncast = stays and all(a is b or a.dtype == b.dtype for a, b in pairs)
        if is_uncast or (stays and isinstance(state, _nnx().BatchStat)):
            return state
        if not moved.has_metadata("on_set_value"):
            moved.set_metadata("on_set_value", _refuse_update)
        elif _refuse_update not in (hooks := _as_tuple(moved.get_metadata("on_set_value"))):
            moved.set_metadata("on_set_value", (_refuse_update, *hooks))
        return moved

    def check_writable(self, node: object) -> None:
        if (nnx := _nnx()) is not None and isinstance(node, nnx.Variable):
            node.set_raw_value(node.get_raw_value())  # which fails at another level of tracing

    def may_be_key(self, array: jax.Array) -> bool:
        return isinstance(array, jax.core.Tracer) or self.is_key(array)

    def is_key(self, array: jax.Array) -> bool:
        return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)

    def key_bits(self, key: jax.Array) -> tuple[jax.Array, Rebuilder]:
        return jax.random.key_data(key), _KeyType(jax.random.key_impl(key))


class _KeyType(NamedTuple):
    """Rebuilds a typed random key from its bits."""

    implementation: Any

    def unflatten(self, children: Sequence[jax.Array]) -> jax.Array:
        return jax.random.wrap_key_data(children[0], impl=self.implementation)


def _nnx() -> Any:
    """Flax's NNX module, or None if the user has not imported it."""
    return sys.modules.get("flax.nnx")


def _as_tuple(hooks: object) -> tuple[object, ...]:
    return hooks if isinstance(hooks, tuple) else (hooks,)


def _refuse_update(variable: object, value: object) -> NoReturn:
    """A hook for an NNX variable in a bridge's copy of a model, where an update would be lost."""
    raise BridgeTypeError(
        f"The model updates a {type(variable).__name__} in a bridge's copy of it, so the original "
        "would never see that. Pass the model itself to a function from gb.wrap, which takes "
        "dtype= and device=, and brings its updates back."
    )


def step_of(key: object) -> Hashable:
    """An entry of a JAX key path, as a step of our own paths: an index, a key or an `Attribute`."""
    if isinstance(key, tree_util.GetAttrKey):
        return Attribute(key.name)
    return key.idx if isinstance(key, tree_util.SequenceKey) else getattr(key, "key", key)


def _key_of(step: Hashable) -> Any:
    return tree_util.GetAttrKey(step.name) if type(step) is Attribute else tree_util.DictKey(step)


def _is_builtin_container(node: object) -> bool:
    builtin = type(node).__module__ in ("builtins", "collections")
    return builtin or (isinstance(node, tuple) and hasattr(node, "_fields"))
