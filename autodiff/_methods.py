"""The operators, attributes and methods that a Tensor has in common with an ndarray."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from gradbridge import autodiff  # the ops are built on Tensor, so they are looked up when called


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(autodiff.xp, name)(*args, **kwargs)


def _binary(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """An operator and its reflection. There is no in-place form, so `x += y` rebinds."""
    return (
        lambda self, other: getattr(autodiff.xp, name)(self, other),
        lambda self, other: getattr(autodiff.xp, name)(other, self),
    )


class ArrayMethods:
    __slots__ = ()
    _data: Any

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __pow__, __rpow__ = _binary("pow")
    __matmul__, __rmatmul__ = _binary("matmul")
    __gt__, __lt__ = _binary("greater")
    __neg__ = _operator("negative")
    sum, mean = _operator("sum"), _operator("mean")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._data.shape)

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def size(self) -> int:
        return math.prod(self._data.shape)

    @property
    def dtype(self) -> Any:
        return self._data.dtype

    @property
    def device(self) -> Any:
        return self._data.device

    @property
    def T(self) -> Any:
        return autodiff.xp.permute_dims(self, tuple(reversed(range(self.ndim))))

    def reshape(self, *shape: Any) -> Any:
        return autodiff.xp.reshape(self, shape[0] if isinstance(shape[0], tuple | list) else shape)

    def astype(self, dtype: Any) -> Any:
        return autodiff.xp.astype(self, dtype)

    def __getitem__(self, key: Any) -> Any:
        return autodiff.xp.getitem(self, key)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = {"power": "pow"}.get(ufunc.__name__, ufunc.__name__)
        return getattr(autodiff.xp, name)(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return getattr(autodiff.xp, function.__name__)(*args, **kwargs)
