"""What Flax NNX, Flax linen and Equinox each do their own way: state, modes and random keys."""

import abc
import collections
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from gradbridge.adapters._arrays.objects import Reach, is_code
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.models import Attribute
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Function, Tree
from gradbridge.adapters._jax.model_batches import call_on_batch, with_strict_layers
from gradbridge.adapters._jax.model_calls import (
    Args,
    Kwargs,
    is_numeric_array,
    refusing_changes,
    signature_of,
    unfilled,
    with_state,
)
from gradbridge.adapters._jax.model_methods import chosen_method
from gradbridge.adapters._jax.pytrees import step_of

KeyPath = tuple[Hashable, ...]  # as `jax.tree.leaves_with_path` gives it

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
    is_statistic: bool = False  # a running statistic, which the module updates in place
    is_sown: bool = False  # it is an extra output, and no state
    key_impl: str | None = None  # set if the array is the bits of a typed random key


class ModelKind(abc.ABC):
    """One library's models. Each is packed into one pytree, together with all of its state."""

    package: str
    has_ties = False  # a layer that stands at two places of a model stays one layer

    @property
    def library(self) -> Any:
        return importlib.import_module(self.package)

    def with_vmap(self, vmap: bool) -> "ModelKind":
        """The kind of a model for which `as_module` was given this option."""
        if vmap:
            raise BridgeTypeError(
                "vmap=True is for an Equinox model. A Flax model runs as it is written, so call "
                "nnx.vmap or nn.vmap in it."
            )
        return self

    @abc.abstractmethod
    def pack(self, model: Any, variables: Tree) -> tuple[Tree, bool]:
        """The pytree in training mode, and whether the model was in that mode already."""

    @abc.abstractmethod
    def slots(self, tree: Tree) -> list[Slot | None]:
        """A slot for each leaf of the pytree, or None for a leaf that is no state."""

    @abc.abstractmethod
    def signature(self, tree: Tree) -> inspect.Signature:
        """The parameters that a caller of the model may pass."""

    @abc.abstractmethod
    def call(
        self, tree: Tree, training: bool, key: jax.Array, args: Args, kwargs: Kwargs
    ) -> tuple[Tree, Tree]:
        """The output, and the pytree after the call."""

    @abc.abstractmethod
    def unpack(self, tree: Tree, training: bool) -> Tree:
        """What `pack` was given, with the pytree's arrays and in the given mode."""


@stored
class Nnx(ModelKind):
    package = "flax.nnx"
    has_ties = True

    def pack(self, model: Any, variables: Tree) -> tuple[Tree, bool]:
        if variables is not None:
            raise BridgeTypeError("An NNX model holds its own variables. Pass the model alone.")
        self._refuse_closures(model)
        model = self.library.clone(model)
        in_eval = self._eval_flags(model)
        if all(in_eval) or not any(in_eval):  # else some layers are meant to stay in eval mode
            model.train()
        return self.library.split(model), not (in_eval and all(in_eval))

    def _eval_flags(self, model: Any) -> list[bool]:
        """For each layer that has a mode, whether it is in eval mode."""
        parts = [x for _, x in self.library.iter_graph(model) if isinstance(x, self.library.Module)]
        return [vars(part)[name] for part in parts for name in _LAYER_FLAGS if name in vars(part)]

    def _refuse_closures(self, model: Any) -> None:
        """Raise for a stored function that holds a layer: it would read the original's arrays."""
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
        return signature_of(self.unpack(tree, True), [*_FLAGS, "rngs"])

    def _attributes(self, model: Any) -> dict[str, object]:
        """The leaves of the model that are neither variables nor arrays."""
        nnx = self.library
        kinds = nnx.Pytree, nnx.Variable, jax.Array, np.ndarray, list, tuple, dict
        found = ((".".join(map(str, path)), x) for path, x in nnx.iter_graph(model))
        return {k: x for k, x in found if not isinstance(x, kinds) and "_pytree__" not in k}

    def call(
        self, tree: Tree, training: bool, key: jax.Array, args: Args, kwargs: Kwargs
    ) -> tuple[Tree, Tree]:
        nnx, model = self.library, self.unpack(tree, training)
        streams = [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.RngKey)]
        key, *keys = jax.random.split(key, len(streams) + 1)
        for stream, fresh in zip(streams, keys, strict=True):
            stream.set_value(jax.random.split(fresh, stream.get_value().shape))
        method, kwargs = chosen_method(model, kwargs)
        offered = _mode_arguments(method, training, self._eval_flags(model))
        offered["rngs"] = nnx.Rngs(key)
        with refusing_changes(model, self._attributes):
            out = method(*args, **kwargs, **unfilled(method, args, kwargs, offered))
        return out, nnx.split(model)

    def unpack(self, tree: Tree, training: bool) -> Tree:
        model = self.library.merge(*tree)
        if not training:
            model.eval()
        return model


@stored
class Linen(ModelKind):
    package = "flax.linen"

    def pack(self, model: Any, variables: Tree) -> tuple[Tree, bool]:
        if variables is None and model.scope is not None:
            model, variables = model.unbind()
        if not hasattr(variables, "values") or any(map(_has_no_collection, variables.items())):
            raise BridgeTypeError(
                "A linen model needs its variables, by collection. Pass what model.init returned, "
                'or {"params": params}.'
            )
        return (_Opaque(model), variables), self._is_training(model)

    def slots(self, tree: Tree) -> list[Slot | None]:
        paths = [path for path, _ in jax.tree.leaves_with_path(tree[1])]
        uses = collections.Counter(_dotted(path[1:]) for path in paths)
        # The collection is part of a name only where it must be.
        names = [_dotted(path[1:] if uses[_dotted(path[1:])] == 1 else path) for path in paths]
        slots: list[Slot | None] = [None]
        for name, path in zip(names, paths, strict=True):
            kind = step_of(path[0])
            slots.append(
                Slot(name, kind == "params", kind == "batch_stats", kind == "intermediates")
            )
        return slots

    def signature(self, tree: Tree) -> inspect.Signature:
        return signature_of(tree[0].value, _FLAGS)

    def call(
        self, tree: Tree, training: bool, key: jax.Array, args: Args, kwargs: Kwargs
    ) -> tuple[Tree, Tree]:
        model, variables = self.unpack(tree, training)
        # The layers that `setup` makes exist only in a model that is bound to its variables.
        is_own = type(name := kwargs.get("method")) is not tuple and (
            not isinstance(name, str) or inspect.isfunction(getattr(type(model), name, None))
        )
        method = chosen_method(model if is_own else model.bind(variables), kwargs)[0]
        offered = {
            name: x for name, x in _mode(training).items() if name not in _field_flags(model)
        }
        flags = unfilled(method, args, kwargs, offered)
        caller_set_mode = len(flags) < len(unfilled(method, (), {}, offered))
        mutable = set(variables) - (
            {"params"} if training or caller_set_mode else {"params", "batch_stats"}
        )
        # linen falls back to the "params" stream for any name that it was not given.
        streams = ["params", "dropout"] if training else ["params"]
        rngs = dict(zip(streams, jax.random.split(key), strict=False))

        sown: set[KeyPath] = set()

        def sow(layer: Any, col: str, name: str, *args: Tree, **kwargs: Tree) -> Tree:
            sown.add((col, *layer.path, name))
            return type(layer).sow(layer, col, name, *args, **kwargs)

        def run_method(bound: Any) -> Tree:
            vars(bound)["sow"] = functools.partial(sow, bound)
            method, others = chosen_method(bound, kwargs)
            return method(*args, **others, **flags)

        def in_mode(run: Function, args: Args, kwargs: Kwargs, context: Any) -> Tree:
            """Pass a layer the mode as an argument. Flax refuses that if its field is also set."""
            layer = context.module
            vars(layer)["sow"] = functools.partial(sow, layer)
            if context.method_name != "__call__" or caller_set_mode:
                return run(*args, **kwargs)
            bound = inspect.signature(context.orig_method).bind_partial(*args, **kwargs)
            for name in _LAYER_FLAGS:
                if name in vars(layer) and name in bound.signature.parameters:
                    unset = vars(layer)[name] is None and bound.arguments.get(name) is None
                    if unset or not training:
                        vars(layer)[name], bound.arguments[name] = None, not training
            return run(*bound.args, **bound.kwargs)

        with self.library.intercept_methods(in_mode):
            out, new = model.apply(variables, method=run_method, rngs=rngs, mutable=mutable)
        return out, (tree[0], _without_sown({**variables, **new}, variables, sown))

    def unpack(self, tree: Tree, training: bool) -> Tree:
        model, variables = tree[0].value, tree[1]
        if training and self._is_training(model):  # some of its flags may be meant to stay in eval
            return model.clone(), variables
        return model.clone(
            **{name: _mode(training)[name] for name in _field_flags(model)}
        ), variables

    def _is_training(self, model: object) -> bool:
        """A model is in eval mode only if it has flags among its fields, and all of them say so."""
        in_training = [value == _FLAGS[name] for name, value in _field_flags(model).items()]
        return not in_training or any(in_training)


@stored
class Equinox(ModelKind):
    package = "equinox"
    _vmap: bool | None = None  # whether its models take one example, if the user has said

    def with_vmap(self, vmap: bool) -> ModelKind:
        kind = Equinox()
        kind._vmap = vmap
        return kind

    def pack(self, model: Any, variables: Tree) -> tuple[Tree, bool]:
        nn = self.library.nn
        indices = [index for _, index in self._indices(model)]
        if variables is None and indices and all(jax.tree.leaves(x.init) for x in indices):
            model, variables = nn.make_with_state(lambda: model)()
        if not isinstance(variables, nn.State) and (indices or variables is not None):
            raise BridgeTypeError(
                "An Equinox model takes the eqx.nn.State of its stateful layers, and no other "
                "variables. Pass both results of eqx.nn.make_with_state."
            )
        in_eval = self._eval_flags(model)
        training = not (in_eval and all(in_eval))
        return (model if training else nn.inference_mode(model, False), variables), training

    def slots(self, tree: Tree) -> list[Slot | None]:
        model, state = tree
        fields = jax.tree.leaves_with_path(model)
        slots = [Slot(_dotted(path), True) if is_numeric_array(x) else None for path, x in fields]
        norms = _layers(model, (self.library.nn.BatchNorm, self.library.nn.SpectralNorm))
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
        nn = self.library.nn
        strict_model = with_strict_layers(model, (nn.Linear, nn.GRUCell, nn.LSTMCell))
        strict_method = chosen_method(strict_model, kwargs)[0]
        method, kwargs = chosen_method(model, kwargs)
        arrays, rest = self.library.partition((args, kwargs), lambda x: np.ndim(x) > 0)
        offered = _mode_arguments(method, training, self._eval_flags(model))
        if "inference" in inspect.signature(method).parameters:
            offered.pop("deterministic", None)  # its deprecated name

        def run(method: Function, arrays: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            args, kwargs = self.library.combine(arrays, rest)
            if state is not None:
                fresh = jax.tree.map(
                    lambda x: x, state
                )  # Equinox lets a State be updated only once
                args, kwargs = with_state(method, args, kwargs, fresh)
            flags = unfilled(method, args, kwargs, offered | {"key": key})
            return self._without_state(method(*args, **kwargs, **flags))

        as_written, strict = functools.partial(run, method), functools.partial(run, strict_method)

        def mapped(arrays: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            keys = jax.random.split(key, len(jax.tree.leaves(arrays)[0]))
            axis = self._axis_name(model)
            return jax.vmap(as_written, out_axes=(0, None), axis_name=axis)(arrays, keys)

        with refusing_changes(
            model, lambda x: {_dotted(k): v for k, v in jax.tree.leaves_with_path(x)}
        ):
            if self._vmap is None:
                out, updated = call_on_batch(as_written, strict, mapped, arrays, key)
            else:
                out, updated = (mapped if self._vmap else as_written)(arrays, key)
        return out, (tree[0], state if updated is None else updated)

    def unpack(self, tree: Tree, training: bool) -> Tree:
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

    def _eval_flags(self, model: Tree) -> list[bool]:
        """For each layer that has a mode, whether it is in eval mode."""
        leaves = jax.tree.leaves_with_path(model)
        return [x for path, x in leaves if step_of(path[-1]) == Attribute("inference")]

    def _in_mode(self, model: Any, training: bool) -> Any:
        return model if training else self.library.nn.inference_mode(model)

    def _indices(self, model: Tree) -> list[tuple[KeyPath, Tree]]:
        return _layers(model, self.library.nn.StateIndex)

    def _axis_name(self, model: Tree) -> Hashable:
        """What the model's BatchNorm layers call the batch."""
        names = [layer.axis_name for _, layer in _layers(model, self.library.nn.BatchNorm)]
        return next(iter(jax.tree.leaves(names)), "batch")


KINDS = Nnx(), Linen(), Equinox()


@stored
class _Opaque:
    """Hides a linen model from JAX's tree functions, so that it stays one leaf."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _without_sown(after: Tree, before: Tree, sown: set[KeyPath], path: KeyPath = ()) -> Tree:
    """linen's variables, without what `sow` has added at these paths. A sum that it keeps stays."""
    if path in sown:
        return after if jax.tree.structure(after) == jax.tree.structure(before) else before
    if not any(each[: len(path)] == path for each in sown):
        return after
    before = before or {}
    return {k: _without_sown(x, before.get(k), sown, (*path, k)) for k, x in after.items()}


def _mode_arguments(method: Function, training: bool, layers_in_eval: list[bool]) -> Kwargs:
    """The flags that the method may be passed.

    A flag that defaults to None leaves the mode to each layer. It is not passed while some layers
    are meant to stay in eval mode, since it would override them.
    """
    if not (training and any(layers_in_eval)):
        return _mode(training)
    parameters = inspect.signature(method).parameters.values()
    optional = {x.name for x in parameters if x.default is None}
    return {name: value for name, value in _mode(training).items() if name not in optional}


def _mode(training: bool) -> Kwargs:
    """The value of every flag in this mode."""
    return {name: value == training for name, value in _FLAGS.items()}


def _field_flags(model: object) -> dict[str, bool]:
    """The flags that a linen model has as fields."""
    return {name: x for name, x in vars(model).items() if name in _FLAGS and type(x) is bool}


def _has_no_collection(item: tuple[str, Tree]) -> bool:
    """Whether this is a layer's name with its arrays, as `variables["params"]` has them."""
    name, collection = item
    return not hasattr(collection, "keys") or (name != "params" and "kernel" in collection)


def _layers(model: Tree, cls: type | tuple[type, ...]) -> list[tuple[KeyPath, Tree]]:
    """The path of each layer of this class, and the layer."""
    found = jax.tree.leaves_with_path(model, lambda each: isinstance(each, cls))
    return [(path, each) for path, each in found if isinstance(each, cls)]


def _dotted(path: Iterable[Hashable]) -> str:
    steps = map(step_of, path)
    return ".".join(step.name if type(step) is Attribute else str(step) for step in steps)
