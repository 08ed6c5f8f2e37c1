"""Names for the things that pass through every layer.

The array libraries share no base class, and any of them may be absent. Where our code only passes a
library's object on, its type is `object`, so that the checker refuses any other use of it.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeAlias

# A library's own array, and never a Tensor. No protocol fits them all: Warp's arrays have no
# operators, and Dr.Jit's no `dtype`. Code that serves every library asks the array's adapter.
Array: TypeAlias = Any

NativeDType: TypeAlias = Any  # a library's own dtype object
NativeDevice: TypeAlias = object  # a library's own device object
DTypeLike: TypeAlias = object  # a name, or any library's dtype object; `parse_dtype` reads it
DeviceLike: TypeAlias = str | NativeDevice

Tree: TypeAlias = Any  # an array, or any nesting of containers
TreeLeaf: TypeAlias = Any  # an array, or any other object that a tree does not open

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None
Index: TypeAlias = Any  # whatever NumPy takes between brackets; no narrower type suits its stubs

Function: TypeAlias = Callable[..., Any]


class Pool(NamedTuple):
    """The memory of one GPU that a library has taken for itself."""

    device: str
    held: int | None  # bytes, if the library tells
    used: int  # the bytes of those that its arrays take
    remedy: str = ""  # how to make it hold less


class Functions(Protocol):
    """A module, or an object, with the functions of the array API standard."""

    def __getattr__(self, name: str, /) -> "Member": ...


class Member(Protocol):
    """A function of a namespace, or a namespace within it, such as `linalg`."""

    def __getattr__(self, name: str, /) -> Function: ...
    def __call__(self, *args: object, **kwargs: object) -> Array: ...


Namespace: TypeAlias = Functions | SimpleNamespace  # the second has only a few of them
