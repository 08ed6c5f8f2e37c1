"""The arguments of SciPy's functions: finding the tracked values in them, and taking those out."""

import abc
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Tensor

# SciPy runs on the host, so a rule computes with NumPy's arrays and scalars, or Tensors of them.
Dense: TypeAlias = Tensor | np.ndarray
SciPyValue: TypeAlias = Any  # whatever a function of SciPy's takes or returns
SciPyObject: TypeAlias = Any  # an instance of one of SciPy's classes

# The sparse matrices that differentiable code has made, by id. Only these may become tracked.
OWN_MATRICES: "weakref.WeakValueDictionary[int, SciPyObject]" = weakref.WeakValueDictionary()


class StandIn(abc.ABC):
    """What takes the place of a SciPy object, such as a spline, that was built from Tensors."""

    __array_ufunc__ = None  # NumPy's operators leave the call to ours

    @abc.abstractmethod
    def _tensors(self) -> SciPyValue:
        """The Tensors that it was built from, in any nesting of containers."""

    @abc.abstractmethod
    def _plain(self) -> SciPyObject:
        """SciPy's own object, with the same values."""

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise BridgeTypeError(
            f"A {type(self._plain()).__name__} made of tracked values was turned into a plain "
            "array, which would drop their gradients. Use its own methods, such as toarray()."
        )


class MatrixResult(StandIn):
    """A tracked result that SciPy would give as an `np.matrix`, as from `csr_matrix.todense()`.

    `gb.differentiable` turns it into a real `np.matrix`. Any other code would use such a matrix
    without its gradient, so it gets this object, which has no arithmetic.
    """

    def __init__(self, array: Dense) -> None:
        self.A = array

    def _tensors(self) -> Dense:
        return self.A

    def _plain(self) -> np.matrix:
        return plain(self.A).view(np.matrix)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise BridgeTypeError(
            f"An np.matrix of tracked values has its {name} only inside gb.differentiable. Use "
            "its attribute A, which is a Tensor."
        )


class CopiedArray:
    """Detects a write to an array that SciPy's object would share, but a stand-in has copied."""

    def __init__(self, array: Dense) -> None:
        self.array, self._values = array, np.array(plain(array))

    def refuse_if_written(self, kind: type) -> None:
        if not np.array_equal(plain(self.array), self._values, equal_nan=True):
            raise BridgeRuntimeError(
                f"A {kind.__name__} made of tracked values was used after a write to the array "
                "that it was built on. Build it again after the write."
            )


def is_tracked(value: object) -> bool:
    """Whether a gradient is being recorded for anything in the value."""
    if type(value) is Tensor:
        return value.requires_grad and MODES.get().grad
    if isinstance(value, tuple | list):
        return any(map(is_tracked, value))
    if type(value) is dict:
        return any(map(is_tracked, value.values()))
    return isinstance(value, StandIn) and is_tracked(value._tensors())


def tensors_in(value: object) -> list[Tensor]:
    """The Tensors in the value, and those that its stand-ins were made of."""
    found: list[Tensor] = []

    def note(leaf: object) -> SciPyValue:
        if isinstance(leaf, StandIn):
            found.extend(tensors_in(leaf._tensors()))
        elif type(leaf) is Tensor:
            found.append(leaf)
        return leaf

    each_leaf(note, value)
    return found


def each_leaf(function: Callable[[SciPyValue], SciPyValue], value: object) -> SciPyValue:
    """Map over tuples, lists and dicts. One in which nothing changes is returned itself."""
    if type(value) is dict:
        mapped = {key: each_leaf(function, each) for key, each in value.items()}
        return value if all(mapped[key] is each for key, each in value.items()) else mapped
    if not isinstance(value, tuple | list):
        return function(value)
    items = [each_leaf(function, each) for each in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(value, "_make", type(value))(items)


def plain(value: object) -> SciPyValue:
    """The value with read-only arrays for its Tensors, and SciPy's objects for its stand-ins."""

    def lowered(leaf: object) -> SciPyValue:
        if type(leaf) is Tensor:
            array = leaf.detach().data if leaf._adapter is NUMPY else np.asarray(leaf.detach())
            return array if array.ndim else array[()]
        return leaf._plain() if isinstance(leaf, StandIn) else leaf

    return each_leaf(lowered, value)


def copied(value: object) -> SciPyValue:
    """The value as it is now, safe from later writes to its arrays and Tensors."""
    return each_leaf(lambda x: x.copy() if isinstance(x, Tensor | np.ndarray) else x, value)


def over_numpy(value: object, name: str) -> SciPyValue:
    """The value with each Tensor moved to NumPy, for SciPy's function of this name."""

    def moved(leaf: object) -> SciPyValue:
        if type(leaf) is not Tensor or leaf._adapter is NUMPY:
            return leaf
        if (device := leaf._adapter.device_of(leaf._data)) != "cpu":
            raise BridgeTypeError(
                f"{name} runs only on the host, but was given a Tensor on {device}. Move that to "
                "NumPy first, with gb.AutodiffBridge."
            )
        return transfer(leaf, NUMPY, None, None)

    return each_leaf(moved, value)
