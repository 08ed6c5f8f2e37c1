"""Names for the things that pass through every layer.

The array libraries share no base class, and any of them may be absent, so the names of their
objects say what a value is without restricting it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Array: TypeAlias = Any  # a library's own array, and never a Tensor
Namespace: TypeAlias = Any  # a library's array API namespace
NativeDType: TypeAlias = Any  # a library's own dtype object
NativeDevice: TypeAlias = Any  # a library's own device object
DTypeLike: TypeAlias = str | NativeDType
DeviceLike: TypeAlias = str | NativeDevice

Tree: TypeAlias = Any  # an array, or any nesting of containers
TreeLeaf: TypeAlias = Any  # an array, or any other object that a tree does not open

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None
Index: TypeAlias = Any  # whatever NumPy takes between brackets

Function: TypeAlias = Callable[..., Any]
