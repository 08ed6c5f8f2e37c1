"""The operators, attributes and methods that a Tensor has in common with an ndarray.

Each calls an op, which it finds through `late`. Editors and type checkers read `_methods.pyi`, and
a test keeps the two files alike.
"""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import numpy as np

from gradbridge.adapters._arrays.dtypes import ITEMSIZE, KIND
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeError, BridgeTypeError
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import (
    Array,
    DeviceLike,
    DTypeLike,
    Function,
    Namespace,
    NativeDevice,
    NativeDType,
    ShapeLike,
)
from gradbridge.autodiff._late import late


class _NoRawMemory(BridgeError, AttributeError):
    """Also an AttributeError, so that `hasattr(tensor, "flags")` is False and does not raise."""


class _Late:
    """A method that is looked up at its first use, and from then on is called directly."""

    def __init__(self, path: str, adapt: Callable[[Any], Any] = lambda function: function) -> None:
        self._path, self._adapt = path, adapt

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        function = self._adapt(late(self._path))
        setattr(ArrayMethods, self._name, function)
        return function.__get__(instance, owner)


def _operator(function: Function) -> Function:
    return late("_writes.operators.forward")(function)


def _reflected(function: Function) -> Function:
    return late("_writes.operators.reflected")(function)


def _binary(name: str, symbol: str) -> tuple[Any, Any, Any]:
    """An operator, its reflection, and its in-place form."""

    def in_place(function: Function) -> Function:
        return late("_writes.operators.augmented")(_operator(function), f"{symbol}=")

    return tuple(_Late(f"xp.{name}", adapt) for adapt in (_operator, _reflected, in_place))


def _equality(name: str) -> Any:
    def adapt(function: object) -> Any:
        def compare(self: object, other: Array) -> Any:
            known = isinstance(other, ArrayMethods | numbers.Number | list | tuple)
            return function(self, other) if known or adapter_of(other) else NotImplemented

        return compare

    return _Late(f"xp.{name}", adapt)


def _numpy(function: object) -> Callable[..., Any]:
    """The method that takes the arguments of NumPy's function."""

    def method(*args: object, **kwargs: object) -> Any:
        return late("_numpy.dispatch.call")(function, args, kwargs)

    method.__name__ = method.__qualname__ = function.__name__
    method.__doc__ = f"As `np.{function.__name__}` of this Tensor."
    return method


def _packed(items: tuple[Any, ...]) -> Any:
    """The shape or axes of a call such as `x.reshape(2, 3)` or `x.reshape((2, 3))`."""
    return items[0] if len(items) == 1 else items


class ArrayMethods:
    __slots__ = ()
    _data: Array
    _adapter: Adapter

    __add__, __radd__, __iadd__ = _binary("add", "+")
    __sub__, __rsub__, __isub__ = _binary("subtract", "-")
    __mul__, __rmul__, __imul__ = _binary("multiply", "*")
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide", "/")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide", "//")
    __mod__, __rmod__, __imod__ = _binary("remainder", "%")
    __pow__, __rpow__, __ipow__ = _binary("pow", "**")
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul", "@")
    __and__, __rand__, __iand__ = _binary("bitwise_and", "&")
    __or__, __ror__, __ior__ = _binary("bitwise_or", "|")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor", "^")
    __lshift__, __rlshift__, __ilshift__ = _binary("bitwise_left_shift", "<<")
    __rshift__, __rrshift__, __irshift__ = _binary("bitwise_right_shift", ">>")
    __lt__, __le__ = _Late("xp.less", _operator), _Late("xp.less_equal", _operator)
    __gt__, __ge__ = _Late("xp.greater", _operator), _Late("xp.greater_equal", _operator)
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __hash__ = object.__hash__  # by identity, as in torch, so that optimisers can key on leaves
    __neg__, __pos__ = _Late("xp.negative"), _Late("xp.positive")
    __abs__, __invert__ = _Late("xp.abs"), _Late("xp.bitwise_invert")
    _backward, _stack = _Late("_engine.backward.backward"), _Late("xp.stack", staticmethod)
    _exported = _Late("_writes.exports.exported")
    __getitem__ = _Late("_ops.indexing.getitem")

    __array_ufunc__ = _Late("_numpy.dispatch.array_ufunc")
    __array_function__ = _Late("_numpy.dispatch.array_function")
    __cupy_override_elementwise_kernel__ = _Late("_numpy.dispatch.cupy_elementwise")
    __cupy_override_reduction_kernel__ = _Late("_numpy.dispatch.cupy_reduction")

    all, any, nonzero = _numpy(np.all), _numpy(np.any), _numpy(np.nonzero)
    argmax, argmin, argsort = _numpy(np.argmax), _numpy(np.argmin), _numpy(np.argsort)
    sum, prod, mean = _numpy(np.sum), _numpy(np.prod), _numpy(np.mean)
    max, min, std, var = _numpy(np.max), _numpy(np.min), _numpy(np.std), _numpy(np.var)
    cumsum, cumprod, dot = _numpy(np.cumsum), _numpy(np.cumprod), _numpy(np.dot)
    diagonal, trace, take = _numpy(np.diagonal), _numpy(np.trace), _numpy(np.take)
    squeeze, swapaxes, repeat = _numpy(np.squeeze), _numpy(np.swapaxes), _numpy(np.repeat)
    clip, round, searchsorted = _numpy(np.clip), _numpy(np.round), _numpy(np.searchsorted)
    ravel = _numpy(np.ravel)
    conj, conjugate = _Late("_writes.functions.conjugate"), _Late("_writes.functions.conjugate")

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(self._adapter.shape_of(self._data))

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        late("_writes.assign.set_shape")(self, shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._adapter.shape_of(self._data))

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._adapter.shape_of(self._data))

    @property
    def dtype(self) -> NativeDType:
        """The dtype, as the Tensor's library spells it."""
        return self._adapter.native_dtype_of(self._data)

    @property
    def device(self) -> NativeDevice:
        """The device, as the Tensor's library spells it."""
        return self._adapter.native_device(self._data)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return ITEMSIZE[self._adapter.dtype_of(self._data)]

    @property
    def nbytes(self) -> int:
        """The bytes in all elements."""
        return self._adapter.nbytes(self._data)

    @property
    def T(self) -> Self:
        """The Tensor with its axes reversed."""
        return late("xp.permute_dims")(self)

    @property
    def mT(self) -> Self:
        """The Tensor with its last two axes swapped."""
        return late("xp.matrix_transpose")(self)

    @property
    def real(self) -> Self:
        """The real part."""
        return late("xp.real")(self)

    @real.setter
    def real(self, values: Array) -> None:
        self.real[...] = values

    @property
    def imag(self) -> Self:
        """The imaginary part."""
        return late("xp.imag")(self)

    @imag.setter
    def imag(self, values: Array) -> None:
        if KIND[self._adapter.dtype_of(self._data)] != "complex":
            raise BridgeTypeError("A real Tensor has no imaginary part to set. Cast it first.")
        self.imag[...] = values

    @property
    def flat(self) -> Self:
        """The elements along one axis."""
        return late("_writes.flat.flat_of")(self)

    @flat.setter
    def flat(self, values: Array) -> None:
        self.flat[:] = values

    @property
    def _mask(self) -> Any:
        """Refuses np.ma, which takes any object's `_data` for its values, but asks for this too."""
        self._leaving("a masked array")  # type: ignore[attr-defined]
        return np.False_

    @property
    def flags(self) -> NoReturn:
        """Refused: code that asks for them, as most of CuPy's does, goes on to the raw memory."""
        raise _NoRawMemory(
            "A Tensor has no flags, since code that reads its memory would drop the gradient. If "
            "this is in a function of CuPy's, decorate your function with gb.differentiable, or "
            "call NumPy's function of the same name, which stays on the GPU."
        )

    @property
    def at(self) -> Any:
        """`x.at[key].set(values)` and `x.at[key].add(values)` return an updated Tensor."""
        return late("_ops.indexing.At")(self)

    def reshape(self, *shape: object, order: str = "C", copy: bool | None = None) -> Self:
        """The same elements in another shape, given as a tuple or as several numbers."""
        return late("_numpy.shapes.reshape")(self, _packed(shape), order, copy)

    def flatten(self, order: str = "C") -> Self:
        """A copy with one axis."""
        return self.copy(order).ravel(order)

    def copy(self, order: str = "C") -> Self:
        """A copy, which writes to this Tensor leave alone."""
        return late("_numpy.shapes.copy")(self, order)

    def view(self) -> Self:
        """Another Tensor over the same memory."""
        return self[...]

    def transpose(self, *axes: object) -> Self:
        """The axes in the given order, or else reversed."""
        return late("xp.permute_dims")(self, _packed(axes) if axes else None)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Self:
        """A differentiable cast. The dtype may be in any library's spelling."""
        return late("_numpy.shapes.astype")(self, dtype, copy=copy)

    def to_device(self, device: DeviceLike, /) -> Self:
        """A differentiable move to another device of the same library."""
        return late("xp.astype")(self, None, copy=False, device=device)

    def __array_namespace__(self, *, api_version: str | None = None) -> Namespace:
        return late("xp")

    def __divmod__(self, other: Array) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Array) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, ndigits: int = 0) -> Self:
        return self.round(ndigits)

    def __len__(self) -> int:
        if not self.ndim:
            raise BridgeTypeError("A Tensor without axes has no length. Use it as one number.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Array) -> bool:
        return bool(late("xp.any")(self == value))

    # Writes

    __setitem__ = _Late("_writes.assign.setitem")
    put = _numpy(np.put)
    fill, sort = _Late("_writes.functions.fill"), _Late("_writes.functions.sort")
    partition = _Late("_writes.functions.partition")

    def resize(self, *args: object, **kwargs: object) -> NoReturn:
        """Refused: use `np.resize` or `reshape`."""
        raise BridgeTypeError(
            "resize would change the size of a Tensor's memory under its views. Use np.resize, "
            "np.pad or reshape, which return a new Tensor."
        )
