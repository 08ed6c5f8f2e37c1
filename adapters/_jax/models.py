"""A Flax or Equinox model as its arrays, by name, and a jitted pure function of them."""

import dataclasses
import functools
import inspect
import itertools
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from gradbridge.adapters._arrays.objects import is_code
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._calls.types import with_replaced
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.models import (
    Models,
    SplitModel,
    State,
    StaticArgument,
)
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Function, Tree, TreeLeaf
from gradbridge.adapters._jax import private
from gradbridge.adapters._jax.model_calls import is_key, is_numeric_array, lost_state
from gradbridge.adapters._jax.model_kinds import KINDS, ModelKind, Slot
from gradbridge.adapters._jax.model_methods import LayerPaths


class JaxModels(Models):
    def owns(self, model: object) -> bool:
        return _kind_of(model) is not None

    def split(self, model: object, variables: Tree, vmap: bool | None) -> SplitModel:
        kind = _kind_of(model)
        assert kind is not None
        kind = kind if vmap is None else kind.with_vmap(vmap)
        tree, training = kind.pack(model, variables)
        params: State = {}
        buffers: State = {}
        unsaved_before = set()
        for slot, leaf in _slots_and_arrays(kind, tree):
            if slot.name in params or slot.name in buffers:
                raise BridgeValueError(
                    f"Two arrays of the model would both be named {slot.name!r}. Rename one."
                )
            array = _as_array(leaf)
            is_param = slot.is_param and jnp.issubdtype(array.dtype, jnp.inexact)
            (params if is_param else buffers)[slot.name] = array
            if not is_numeric_array(leaf):
                unsaved_before.add(slot.name)
        layers = LayerPaths(model, kind.library.Module, ties=kind.has_ties)
        pure = JaxModel(type(model).__name__, kind, tree, layers)
        return SplitModel(pure, params, buffers, training, frozenset(unsaved_before))


@stored
class JaxModel:
    """A `PureModel`: the model's pytree, with a `Slot` in place of each array."""

    _layers = LayerPaths()  # for a pickle from 0.2.0

    def __init__(self, name: str, kind: ModelKind, tree: Tree, layers: LayerPaths) -> None:
        self.name, self._kind, self._layers = name, kind, layers
        leaves, treedef = jax.tree.flatten(tree)
        pairs = zip(kind.slots(tree), leaves, strict=True)
        self._tree = treedef.unflatten(_slot_or_leaf(slot, leaf) for slot, leaf in pairs)

    def signature(self) -> inspect.Signature:
        blank = jax.tree.map(lambda x: np.zeros(()) if type(x) is Slot else x, self._tree)
        return self._kind.signature(blank)

    def unbound(self, method: object) -> Hashable:
        return self._layers.unbound(method, self.name)

    def statistic_names(self) -> list[str]:
        return [x.name for x in jax.tree.leaves(self._tree) if type(x) is Slot and x.is_statistic]

    def compile(self) -> Function:
        @functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
        def run(
            training: bool,
            static: tuple[StaticArgument, ...],
            seed: jax.Array,
            params: State,
            buffers: State,
            args: tuple[Tree, ...],
            kwargs: dict[str, Tree],
        ) -> tuple[Tree, State, State, State]:
            fixed = {place: value for place, _, value in static}
            args = tuple(fixed.get(i, each) for i, each in enumerate(args))
            kwargs = {name: fixed.get(name, each) for name, each in kwargs.items()}
            key = jax.random.wrap_key_data(seed.astype(jnp.uint32), impl="threefry2x32")
            tree = self._fill(params | buffers)
            before = {slot.name: leaf for slot, leaf in _slots_and_arrays(self._kind, tree)}
            # An object that is no pytree is shared with the user's own model. So a change to one
            # must be undone, as well as refused.
            shared = Snapshot([[self._tree]], is_leaf=is_code).thorough()
            try:
                out, tree = self._kind.call(tree, training, key, args, kwargs)
            finally:
                undone = shared.roll_back(self.name)
            if any(undone):
                raise lost_state(self.name, "changed a static object that it holds")
            return out, *self._updates(before, tree, buffers)

        def forward(
            training: bool,
            finds_differentiable: bool,
            static: tuple[StaticArgument, ...],
            seed: jax.Array,
            params: State,
            buffers: State,
            *arguments: Tree,
        ) -> tuple[Tree, ...]:
            old = {name: buffers[name] for name in self.statistic_names()}
            others = params, buffers, *arguments

            def run_on(statistics: State, others: Tree) -> tuple[Tree, State, State, State]:
                params, buffers, *arguments = others
                return run(training, static, seed, params, buffers | statistics, *arguments)

            def carried(statistics: State) -> Tree:
                out, _, state, _ = run_on(statistics, others)
                return out, state

            def updated(others: Tree) -> State:
                _, statistics, _, _ = run_on(old, others)
                return statistics

            out, new, state, assigned = run_on(old, others)
            read = _read_by(carried, old)
            differentiable = _with_gradient(updated, others) if finds_differentiable and new else ()
            # Names can leave `jit` only as the keys of a dict.
            return out, new, state, assigned, dict.fromkeys(read), dict.fromkeys(differentiable)

        forward.__name__ = self.name
        return jax.jit(forward, static_argnums=(0, 1, 2))

    def restore(self, params: State, buffers: State, training: bool) -> Tree:
        return self._kind.unpack(self._fill(params | buffers), training)

    def _fill(self, arrays: State) -> Tree:
        """The model's pytree, with the array of its name in each slot."""

        def filled(leaf: TreeLeaf) -> TreeLeaf:
            if type(leaf) is not Slot:
                return leaf
            if leaf.key_impl is None:
                return arrays[leaf.name]
            bits = jax.lax.bitcast_convert_type(arrays[leaf.name], jnp.uint32)
            return jax.random.wrap_key_data(bits, impl=leaf.key_impl)

        return jax.tree.map(filled, self._tree)

    def _updates(self, before: State, tree: Tree, buffers: State) -> tuple[State, State, State]:
        """What a call has assigned to, as a `ModelResult` has it."""
        statistics, state, unchanged, missing = {}, {}, {}, set(before)
        for slot, leaf in _slots_and_arrays(self._kind, tree):
            missing.discard(name := slot.name)
            if before.get(name) is leaf or (slot.is_sown and name not in before):
                continue
            if name not in before:
                raise lost_state(self.name, f"made the new variable {name}")
            if name not in buffers:
                # `nnx.scan` and its kin assign every parameter, so only the values can tell.
                unchanged[name] = jnp.array_equal(leaf, before[name], equal_nan=True)
            elif slot.is_statistic:
                statistics[name] = _as_array(leaf)
            else:
                state[name] = _as_array(leaf)
        if missing:
            raise lost_state(self.name, f"removed its variable {min(missing)}")
        return statistics, state, unchanged

    def __getstate__(self) -> bytes:
        import cloudpickle  # even the libraries' own layers hold lambdas and closures

        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def _kind_of(model: object) -> ModelKind | None:
    imported = (kind for kind in KINDS if sys.modules.get(kind.package))
    return next((kind for kind in imported if isinstance(model, kind.library.Module)), None)


def _read_by(function: Function, arrays: State) -> list[str]:
    """The names of the arrays on which the result of `function(arrays)` depends."""
    if not arrays:
        return []
    used = private.used_inputs(jax.make_jaxpr(function)(arrays).jaxpr)
    return list(itertools.compress(sorted(arrays), used))


def _with_gradient(function: Callable[[Tree], State], arguments: Tree) -> list[str]:
    """The names of those results of `function(arguments)` whose derivative is not always zero."""
    leaves, structure = jax.tree.flatten(arguments)
    floating = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact)]
    names: list[str] = []

    def probe(*given: jax.Array) -> None:
        results = function(structure.unflatten(with_replaced(leaves, floating, given)))
        names.extend(name for name, x in results.items() if not private.is_constant(x, given[0]))

    jax.eval_shape(lambda *given: jax.vjp(probe, *given)[0], *(leaves[i] for i in floating))
    return names


def _slots_and_arrays(kind: ModelKind, tree: Tree) -> Iterator[tuple[Slot, TreeLeaf]]:
    for slot, leaf in zip(kind.slots(tree), jax.tree.leaves(tree), strict=True):
        if slot is not None and _has_numbers(leaf):
            yield slot, leaf


def _slot_or_leaf(slot: Slot | None, leaf: TreeLeaf) -> TreeLeaf:
    if slot is None or not _has_numbers(leaf):
        return leaf
    impl = str(jax.random.key_impl(leaf)) if is_key(leaf) else None
    return dataclasses.replace(slot, key_impl=impl)


def _has_numbers(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float | complex)


def _as_array(leaf: TreeLeaf) -> jax.Array:
    """A key becomes its bits, as signed integers, for which every library has all of its ops."""
    if is_key(leaf):
        return jax.lax.bitcast_convert_type(jax.random.key_data(leaf), jnp.int32)
    return jnp.asarray(leaf)
