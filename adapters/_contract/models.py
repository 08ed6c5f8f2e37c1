"""What a library has to say about objects that hold arrays: its pytrees, and its models.

One library splits a model into a pure function and its arrays. Another may assemble a module from
those, and neither knows of the other.
"""

import abc
import inspect
import struct
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from gradbridge.adapters._contract.arrays import ArrayRole
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.sparse import SparseKind
from gradbridge.adapters._contract.types import Array, Function, Tree


class Attribute(NamedTuple):
    """A step along a path that is spelt `.name`. Any other step is spelt `[step]`."""

    name: str


class Rebuilder(Protocol):
    """An object without its children. Equal rebuilders build equal objects."""

    def unflatten(self, children: Sequence[Tree], /) -> Tree: ...


class NodeParts(NamedTuple):
    """An object, taken apart by one level."""

    children: Sequence[Tree]
    steps: Sequence[Hashable]  # the attribute, key or index of each child
    rebuilder: Rebuilder
    static: Collection[object] = ()  # what the rebuilder keeps, and gives to each object it builds


class Pytrees(abc.ABC):
    """A library's registry of containers, and its typed random keys."""

    @abc.abstractmethod
    def take_apart(self, node: object) -> NodeParts | None:
        """The object's parts, or None if its class is not registered."""

    def register(self, cls: type, take_apart: Callable[[Any], NodeParts]) -> None:  # noqa: B027
        """Register a class, if the library's transformations take only registered classes."""

    def is_state(self, node: object) -> bool:
        """Whether this is a part of a model that the model updates as it runs."""
        return False

    def uncast_parts(self, node: object) -> Sequence[Tree]:
        """The node or those of its children that are a model's state, which must not be rounded."""
        return ()

    def bridged(self, state: object, moved: object, *, stays: bool) -> object:
        """What a bridge's copy of a model has for this state, so that no update is lost in silence.

        `moved` is the state's own copy, with its arrays across the bridge. `stays` says that they
        are in the same library and on the same device as before.
        """
        return moved

    def check_writable(self, node: object) -> None:  # noqa: B027
        """Raise the library's own error if the object may not be changed at this point."""

    def may_be_key(self, array: Array) -> bool:
        """Whether arrays of this class can be typed random keys: a cheap test before `is_key`."""
        return False

    def is_key(self, array: Array) -> bool:
        """Whether one of the library's arrays is a typed random key, which holds no numbers."""
        return False

    def key_bits(self, key: Array) -> tuple[Array, Rebuilder]:
        """A typed key as integers, and a rebuilder that makes a key of such integers."""
        raise NotImplementedError("only a library that has typed keys is asked")


State: TypeAlias = dict[str, Tree]  # a model's arrays, or trees of them, by their dotted paths


@stored
class Number(NamedTuple):
    """A Python number among a module's state, as an array that no host can round.

    A float is its 64 bits as two int32. `item()` gives the number.
    """

    array: Array

    @staticmethod
    def encoded(value: float) -> float | tuple[int, int]:
        """What the array of this number holds."""
        return struct.unpack("<2i", struct.pack("<d", value)) if type(value) is float else value

    def item(self) -> float:
        if not self.array.shape:
            return self.array.item()
        return struct.unpack("<d", struct.pack("<2i", *(each.item() for each in self.array)))[0]


@stored
class Text(NamedTuple):
    """A string among a module's state. `item()` gives it.

    It is the key of a dict without leaves, so every host keeps it in its tree's structure.
    """

    as_key: dict[str, None]

    def item(self) -> str:
        return next(iter(self.as_key))


class Uncast(NamedTuple):
    """An array among the arguments of `apply` that `dtype=` does not apply to."""

    array: Array
    dtype: str  # the one that the module gets it in


class StatelessModule(Protocol):
    """A module as a function without state, which `wrap_module` hands to another library."""

    __name__: str
    parameters: State
    buffers: State
    frozen: frozenset[str]  # the parameters that its owner does not train
    shared_objects: list[object]  # its classes, functions and other objects that no call copies
    statistics: frozenset[str]  # the buffers for which its library has no gradient
    uncast: dict[str, str]  # the dtypes of the arrays that keep theirs when the module is cast

    def __call__(
        self,
        shared_objects: list[object],
        params: State,
        buffers: State,
        /,
        *args: Tree,
        **kwargs: Tree,
    ) -> tuple[Tree, State]:
        """The module's output, and its new state.

        The state has the buffers, and whatever else a call has changed. A parameter that is given
        among the buffers may be written, and is then returned too. `shared_objects` is the
        attribute of that name or, for a repeated run, a snapshot's copy of it.
        """


class StaticArgument(NamedTuple):
    """An argument of a model that holds no array."""

    place: int | str  # its position or its keyword
    kind: str  # its type, since 1, 1.0 and True are equal
    value: Hashable


class ModelResult(NamedTuple):
    """What a call of a `PureModel` returns. The dicts are keyed by the arrays' names."""

    out: Tree
    statistics: State  # the running statistics that it has assigned to
    state: State  # the other buffers that it has assigned to
    assigned_params: State  # for each parameter that it has assigned to, whether it is the same
    read: dict[str, None]  # the statistics that `out` or `state` was computed from
    differentiable: dict[str, None]  # the new statistics that have a gradient, if asked for


class PureModel(Protocol):
    """A model without its arrays, which `as_module` hands to another library. It can be pickled."""

    name: str

    def signature(self) -> inspect.Signature:
        """The parameters of the model's call."""

    def unbound(self, method: object) -> Hashable:
        """A static value for `method=`, in place of a bound method or a layer of the model."""

    def statistic_names(self) -> list[str]:
        """The names of the buffers that are running statistics."""

    def compile(self) -> Function:
        """The model as a jitted function.

        It takes `training, finds_differentiable, static, seed, params, buffers, args, kwargs`.
        `static` has each `StaticArgument` as a plain tuple, and None stands in its place among the
        arguments. `seed` is two int32. The function returns a `ModelResult` as a plain tuple.
        """

    def restore(self, params: State, buffers: State, training: bool) -> Tree:
        """The model as its own library knows it, with these arrays."""


class SplitModel(NamedTuple):
    """A model, separated into its code and its arrays."""

    pure: PureModel
    params: State
    buffers: State
    training: bool
    unsaved_before: frozenset[str]  # those made of numbers or keys, which 0.2.0 did not save


class Models(abc.ABC):
    """How a library's neural networks are taken apart or assembled."""

    @abc.abstractmethod
    def owns(self, model: object) -> bool:
        """Whether this is a model of the library."""

    def purify(self, module: Any) -> StatelessModule | None:
        """The module as a pure function, for `wrap_module`. None if that is not supported."""
        return None

    def split(self, model: object, variables: Tree, vmap: bool | None) -> SplitModel | None:
        """The model's code and arrays, for `as_module`. None if that is not supported."""
        return None

    def assemble(self, model: SplitModel) -> Any:
        """One of the library's own modules, around a model that takes the library's arrays."""
        raise NotImplementedError("only a library that has modules is asked")


class ModelRole(ArrayRole):
    pytrees: Pytrees | None = None
    sparse: SparseKind | None = None

    def models(self) -> Models | None:
        """How the library's models are taken apart or assembled, if it has any."""
        return None
