"""What a library has to say about objects that hold arrays: its pytrees, and its models.

A model crosses as a `PureModel`. One library takes it apart, another assembles it, and neither
knows of the other.
"""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from gradbridge.adapters._contract.arrays import ArrayRole
from gradbridge.adapters._contract.types import Array, Function, Tree


class Attribute(NamedTuple):
    """A step along a path that is spelt `.name`. Any other step is spelt `[step]`."""

    name: str


class Rebuilder(Protocol):
    """An object without its children. Equal ones build alike."""

    def unflatten(self, children: Sequence[Tree], /) -> Tree: ...


class Parts(NamedTuple):
    """An object, taken apart by one level."""

    children: Sequence[Tree]
    steps: Sequence[Hashable]  # the way to each child
    rebuilder: Rebuilder


class Pytrees(abc.ABC):
    """A library's registry of containers."""

    @abc.abstractmethod
    def take_apart(self, node: object) -> Parts | None:
        """The object's parts, or None if its class is not registered."""

    def register(self, cls: type, take_apart: Callable[[Any], Parts]) -> None:  # noqa: B027
        """Add a class, if the library's transformations take and return no others."""

    def is_key(self, array: Array) -> bool:
        """Whether one of the library's arrays is a typed random key, which holds no numbers."""
        return False

    def key_bits(self, key: Array) -> tuple[Array, Rebuilder]:
        """A typed key as integers, and the way back."""
        raise NotImplementedError("only a library that has typed keys is asked")


class PureModel(NamedTuple):
    """A model as a function without state, beside its arrays. These are named by dotted paths."""

    # (params, buffers, *args, **kwargs) -> (output, the buffers that may have changed)
    forward: Function
    params: dict[str, Array]
    buffers: dict[str, Array]


class Models(abc.ABC):
    """A library's neural networks."""

    @abc.abstractmethod
    def owns(self, model: object) -> bool:
        """Whether this is a model of the library."""


class ModelRole(ArrayRole):
    pytrees: Pytrees | None = None

    def models(self) -> Models | None:
        """How the library's models are taken apart or assembled, if it has any."""
        return None
