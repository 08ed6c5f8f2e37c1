"""What Flax NNX, Flax linen and Equinox each do their own way: state, modes and random keys."""

import abc
import collections
import dataclasses
import importlib
import inspect
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from gradbridge.adapters._arrays.objects import Reach, is_code
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.models import Attribute
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Function, Tree
from gradbridge.adapters._jax.model_calls import (
    Args,
    Kwargs,
    chosen_method,
    for_a_batch,
    is_numeric,
    missing,
    signature_of,
    unchanged,
    with_state,
)
from gradbridge.adapters._jax.pytrees import step_of

# The flags that models use for their mode, with the value of each in training.
_FLAGS = dict.fromkeys(("train", "training", "is_training"), True)
_FLAGS |= dict.fromkeys(("deterministic", "use_running_average", "inference"), False)
_LAYER_FLAGS = ("deterministic", "use_running_average")  # those of Flax's own layers


@stored
@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of an array in a model."""

    name: str
    is_param: bool
    is_statistic: bool = False  # its library declares that no gradient flows through its updates
    is_sown: bool = False  # it is an extra output, and no state
    key_impl: str | None = None  # set if the array is the bits of a typed random key


class ModelKind(abc.ABC):
    """Each kind keeps a model and all of its state in one pytree."""

    package: str

    @property
    def library(self) -> Any:
        return importlib.import_module(self.package)

    @abc.abstractmethod
    def open(self, model: Any, variables: Tree) -> tuple[Tree, bool]:
        """The pytree, as it is in training, and whether the model was given in that mode."""

    @abc.abstractmethod
    def slots(self, tree: Tree) -> list[Slot | None]:
        """For each leaf, what it is called if it holds numbers, or None if it is no state."""

    @abc.abstractmethod
    def signature(self, tree: Tree) -> inspect.Signature:
        """The parameters that a caller of the model may pass."""

    @abc.abstractmethod
    def call(
        self, tree: Tree, training: bool, key: jax.Array, args: Args, kwargs: Kwargs
    ) -> tuple[Tree, Tree]:
        """The output, and the pytree after the call."""

    @abc.abstractmethod
    def close(self, tree: Tree, training: bool) -> Any:
        """What `open` was given."""


@stored
class Nnx(ModelKind):
    package = "flax.nnx"

    def open(self, model: Any, variables: Tree) -> tuple[Tree, bool]:
        if variables is not None:
            raise BridgeTypeError("An NNX model holds its own variables. Pass the model alone.")
        self._refuse_links(model)
        model = self.library.clone(model)
        parts = [x for _, x in self.library.iter_graph(model) if isinstance(x, self.library.Module)]
        off = [vars(part)[name] for part in parts for name in _LAYER_FLAGS if name in vars(part)]
        if all(off) or not any(off):  # else some layers are meant to stay as they are
            model.train()
        return self.library.split(model), not (off and all(off))

    def _refuse_links(self, model: Any) -> None:
        """A function is static, so one that holds a layer would go on reading the original's."""
        nnx, found = self.library, list(self.library.iter_graph(model))
        state = [path for path, x in found if isinstance(x, nnx.Variable)]
        owners = {path[:size] for path in state for size in range(len(path) + 1)}
        originals = {id(x) for path, x in found if path in owners}
        nodes = {id(x) for _, x in found if isinstance(x, nnx.Pytree | nnx.Variable)}

        def is_leaf(value: object) -> bool:
            return id(value) in nodes or (is_code(value) and not inspect.isfunction(value))

        for path, value in found:
            is_function = callable(value) and not is_leaf(value)
            if is_function and not originals.isdisjoint(Reach([[value]], is_leaf=is_leaf).leaves):
                raise BridgeValueError(
                    f"{'.'.join(map(str, path))} is a closure or a bound method that holds a part "
                    "of the model, so it would ignore the module's parameters. Make it a method, "
                    "or hold that layer itself."
                )

    def slots(self, tree: Tree) -> list[Slot | None]:
        nnx, (graph, state) = self.library, tree
        slots: list[Slot | None] = [None] * len(jax.tree.leaves(graph))
        for path, held in jax.tree.leaves_with_path(state, lambda x: isinstance(x, nnx.Variable)):
            for inner, _ in jax.tree.leaves_with_path(held):
                roles = (isinstance(held, x) for x in (nnx.Param, nnx.BatchStat, nnx.Intermediate))
                slot = Slot(_dotted([*path, *inner[1:]]), *roles)  # type: ignore[arg-type]
                slots.append(None if isinstance(held, nnx.RngState) else slot)
        return slots

    def signature(self, tree: Tree) -> inspect.Signature:
        return signature_of(self.close(tree, True), [*_FLAGS, "rngs"])

    def _attributes(self, model: Any) -> dict[str, object]:
        """The leaves of the model that are neither variables nor arrays."""
        nnx = self.library
        kinds = nnx.Pytree, nnx.Variable, jax.Array, np.ndarray, list, tuple, dict
        found = ((".".join(map(str, path)), x) for path, x in nnx.iter_graph(model))
        return {k: x for k, x in found if not isinstance(x, kinds) and "_pytree__" not in k}

    def call(
        self, tree: Tree, training: bool, key: jax.Array, args: Args, kwargs: Kwargs
    ) -> tuple[Tree, Tree]:
        nnx, model = self.library, self.close(tree, training)
        streams = [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.RngKey)]
        key, *keys = jax.random.split(key, len(streams) + 1)
        for stream, fresh in zip(streams, keys, strict=True):
            stream.set_value(jax.random.split(fresh, stream.get_value().shape))
        offered = _mode(training) | {"rngs": nnx.Rngs(key)}
        method, kwargs = chosen_method(model, kwargs)
        with unchanged(model, self._attributes):
            out = method(*args, **kwargs, **missing(method, args, kwargs, offered))
        return out, nnx.split(model)

    def close(self, tree: Tree, training: bool) -> Any:
        model = self.library.merge(*tree)
        if not training:
            model.eval()
        return model


@stored
class Linen(ModelKind):
    package = "flax.linen"

    def open(self, model: Any, variables: Tree) -> tuple[Tree, bool]:
        if variables is None and model.scope is not None:
            model, variables = model.unbind()
        if not hasattr(variables, "values") or any(map(_has_no_collection, variables.items())):
            raise BridgeTypeError(
                "A linen model needs its variables, by collection. Pass what model.init returned, "
                'or {"params": params}.'
            )
        on = [value == _FLAGS[name] for name, value in _set_flags(model).items()]
        return (_Opaque(model), variables), not on or any(on)

    def slots(self, tree: Tree) -> list[Slot | None]:
        paths = [path for path, _ in jax.tree.leaves_with_path(tree[1])]
        uses = collections.Counter(_dotted(path[1:]) for path in paths)
        # The collection is part of a name only where it must be.
        names = [_dotted(path[1:] if uses[_dotted(path[1:])] == 1 else path) for path in paths]
        slots: list[Slot | None] = [None]
        for name, (collection, *_, last) in zip(names, paths, strict=True):
            kind = step_of(collection)
            is_sown = kind == "intermediates" or type(last) is jax.tree_util.SequenceKey
            slots.append(Slot(name, kind == "params", kind == "batch_stats", is_sown))
        return slots

    def signature(self, tree: Tree) -> inspect.Signature:
        return signature_of(tree[0].value, _FLAGS)

    def call(
        self, tree: Tree, training: bool, key: jax.Array, args: Args, kwargs: Kwargs
    ) -> tuple[Tree, Tree]:
        model, variables = self.close(tree, training)
        method = chosen_method(model, kwargs)[0]  # `apply` takes the keyword itself
        offered = {name: x for name, x in _mode(training).items() if name not in _set_flags(model)}
        flags = missing(method, args, kwargs, offered)
        is_told = len(flags) < len(missing(method, (), {}, offered))  # by the caller
        mutable = set(variables) - (
            {"params"} if training or is_told else {"params", "batch_stats"}
        )
        streams = ["params", "dropout"] if training else ["params"]  # the first serves any name
        rngs = dict(zip(streams, jax.random.split(key), strict=False))

        def in_mode(run: Function, args: Args, kwargs: Kwargs, context: Any) -> Tree:
            """Flax's layers take their flag as a field or as an argument, and refuse both."""
            layer = context.module
            if context.method_name != "__call__" or is_told:
                return run(*args, **kwargs)
            bound = inspect.signature(context.orig_method).bind_partial(*args, **kwargs)
            for name in _LAYER_FLAGS:
                if name in vars(layer) and name in bound.signature.parameters:
                    unset = vars(layer)[name] is None and bound.arguments.get(name) is None
                    if unset or not training:
                        vars(layer)[name], bound.arguments[name] = None, not training
            return run(*bound.args, **bound.kwargs)

        with self.library.intercept_methods(in_mode):
            out, new = model.apply(variables, *args, **kwargs, **flags, rngs=rngs, mutable=mutable)
        return out, (tree[0], {**variables, **new})

    def close(self, tree: Tree, training: bool) -> Any:
        model, variables = tree[0].value, tree[1]
        return model.clone(**{name: _mode(training)[name] for name in _set_flags(model)}), variables


@stored
class Equinox(ModelKind):
    package = "equinox"

    def open(self, model: Any, variables: Tree) -> tuple[Tree, bool]:
        nn = self.library.nn
        indices = [index for _, index in self._indices(model)]
        if variables is None and indices and all(jax.tree.leaves(x.init) for x in indices):
            model, variables = nn.make_with_state(lambda: model)()
        if not isinstance(variables, nn.State) and (indices or variables is not None):
            raise BridgeTypeError(
                "An Equinox model takes the eqx.nn.State of its stateful layers, and no other "
                "variables. Pass both results of eqx.nn.make_with_state."
            )
        leaves = jax.tree.leaves_with_path(model)
        off = [x for path, x in leaves if step_of(path[-1]) == Attribute("inference")]
        training = not (off and all(off))
        return (model if training else nn.inference_mode(model, False), variables), training

    def slots(self, tree: Tree) -> list[Slot | None]:
        model, state = tree
        fields = jax.tree.leaves_with_path(model)
        slots = [Slot(_dotted(path), True) if is_numeric(x) else None for path, x in fields]
        norms = _parts(model, (self.library.nn.BatchNorm, self.library.nn.SpectralNorm))
        of_norms = {tuple(path) for path, _ in norms}
        leaves, treedef = jax.tree.flatten(state)
        numbered, names = treedef.unflatten(range(len(leaves))), {}
        for path, index in self._indices(model):
            for inner, number in jax.tree.leaves_with_path(numbered.get(index)):
                names[number] = Slot(_dotted([*path, *inner]), False, path[:-1] in of_norms)
        return [*slots, *map(names.get, range(len(leaves)))]

    def signature(self, tree: Tree) -> inspect.Signature:
        return signature_of(tree[0], [*_FLAGS, "key"], () if tree[1] is None else ["state"])

    def call(
        self, tree: Tree, training: bool, key: jax.Array, args: Args, kwargs: Kwargs
    ) -> tuple[Tree, Tree]:
        model, state = self._in_mode(tree[0], training), tree[1]
        method, kwargs = chosen_method(model, kwargs)
        arrays, rest = self.library.partition((args, kwargs), lambda x: np.ndim(x) > 0)
        offered = _mode(training)
        if "inference" in inspect.signature(method).parameters:
            del offered["deterministic"]  # its deprecated name

        def as_written(arrays: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            args, kwargs = self.library.combine(arrays, rest)
            if state is not None:
                fresh = jax.tree.map(lambda x: x, state)  # a State serves only once
                args, kwargs = with_state(method, args, kwargs, fresh)
            flags = missing(method, args, kwargs, offered | {"key": key})
            return self._without_state(method(*args, **kwargs, **flags))

        def mapped(arrays: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            keys = jax.random.split(key, len(jax.tree.leaves(arrays)[0]))
            axis = self._axis_name(model)
            return jax.vmap(as_written, out_axes=(0, None), axis_name=axis)(arrays, keys)

        with unchanged(model, lambda x: {_dotted(k): v for k, v in jax.tree.leaves_with_path(x)}):
            out, updated = for_a_batch(as_written, mapped, arrays, key)
        return out, (tree[0], state if updated is None else updated)

    def close(self, tree: Tree, training: bool) -> Any:
        model = self._in_mode(tree[0], training)
        return model if tree[1] is None else (model, tree[1])

    def _without_state(self, result: Tree) -> tuple[Tree, Tree]:
        """A call's output, and the State that came with it, if one did."""
        parts = result if type(result) is tuple else ()
        state = next((x for x in parts if isinstance(x, self.library.nn.State)), None)
        if state is None:
            return result, None
        rest = tuple(x for x in parts if x is not state)
        return rest[0] if len(rest) == 1 else rest, state

    def _in_mode(self, model: Any, training: bool) -> Any:
        return model if training else self.library.nn.inference_mode(model)

    def _indices(self, model: Any) -> list[tuple[Any, Any]]:
        return _parts(model, self.library.nn.StateIndex)

    def _axis_name(self, model: Any) -> Any:
        """What the model's BatchNorm layers call the batch."""
        names = [layer.axis_name for _, layer in _parts(model, self.library.nn.BatchNorm)]
        return next(iter(jax.tree.leaves(names)), "batch")


KINDS = Nnx(), Linen(), Equinox()


@stored
class _Opaque:
    """A leaf, whatever its value is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _mode(training: bool) -> dict[str, Any]:
    return {name: value == training for name, value in _FLAGS.items()}


def _set_flags(model: Any) -> dict[str, bool]:
    return {name: x for name, x in vars(model).items() if name in _FLAGS and type(x) is bool}


def _has_no_collection(item: tuple[str, Tree]) -> bool:
    """Whether this is a layer's name with its arrays, as `variables["params"]` has them."""
    name, collection = item
    return not hasattr(collection, "keys") or (name != "params" and "kernel" in collection)


def _parts(model: Any, cls: type | tuple[type, ...]) -> list[tuple[Any, Any]]:
    found = jax.tree.leaves_with_path(model, lambda each: isinstance(each, cls))
    return [(path, each) for path, each in found if isinstance(each, cls)]


def _dotted(path: Iterable[Any]) -> str:
    steps = map(step_of, path)
    return ".".join(step.name if type(step) is Attribute else str(step) for step in steps)
