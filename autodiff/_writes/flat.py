"""`x.flat`, for a Tensor that can be written."""

from collections.abc import Collection
from typing import Any

import numpy as np

from gradbridge.adapters._contract.errors import BridgeIndexError
from gradbridge.adapters._contract.types import Array, Function, Index
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._methods import ArrayMethods
from gradbridge.autodiff._ops.arrays import on_host
from gradbridge.autodiff._ops.indexing import take
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes import permissions


def flat_of(x: Tensor) -> "Tensor | Flat":
    return Flat(x) if permissions.is_writable(x) else x.ravel()


class Flat(ArrayMethods):
    """A Tensor's elements in row-major order. Reading them copies, and assignment writes to it."""

    __slots__ = ("_adapter", "base")

    def __init__(self, base: Tensor) -> None:
        self.base, self._adapter = base, base._adapter

    def __getitem__(self, key: Index) -> Tensor:
        return self._with_an_axis()[self._key(self._positions(key))]

    def __setitem__(self, key: Index, values: Operand) -> None:
        put(self.base, self._positions(key), values, "assignment to flat")

    def _positions(self, key: Index) -> np.ndarray:
        size = self.base.size
        if key is ... or type(key) is slice:
            return np.arange(*(slice(None) if key is ... else key).indices(size))
        key = on_host(key)
        return np.flatnonzero(key) if key.dtype == bool else key

    def _with_an_axis(self) -> Tensor:
        return self.base if self.base.ndim else self.base[None]

    def _key(self, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        return unravelled(positions, self._with_an_axis())

    # For every other use, it behaves as the flattened Tensor.

    @property
    def _data(self) -> Array:
        return self._adapter.xp.reshape(self.base._data, (-1,))

    def __len__(self) -> int:
        return self.base.size

    def flatten(self, order: str = "C") -> Tensor:
        return self.base.flatten()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.flatten(), name)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self.flatten().__array__(*args, **kwargs)

    def __array_function__(
        self,
        function: Function,
        types: Collection[type],
        args: tuple[Operand, ...],
        kwargs: dict[str, Operand],
    ) -> Any:
        return function(*map(_flattened, args), **{k: _flattened(x) for k, x in kwargs.items()})

    def __array_ufunc__(self, ufunc: object, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)


def _flattened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_flattened, value))
    return value.flatten() if type(value) is Flat else value


def unravelled(positions: np.ndarray, x: Tensor) -> tuple[np.ndarray, ...]:
    """The key for positions in row-major order. Negative ones count from the end."""
    if not positions.size:
        return (positions.astype(np.intp),) * x.ndim
    if positions.min() < -x.size or positions.max() >= x.size:
        raise BridgeIndexError(
            f"A position from {positions.min()} to {positions.max()} is out of bounds for "
            f"{x.size} elements. Use those from {-x.size} to {x.size - 1}."
        )
    return np.unravel_index(positions % x.size, x.shape)


def put(x: Tensor, positions: np.ndarray, values: Operand, what: str) -> None:
    """Write at positions in row-major order. The values start over if there are too few."""
    permissions.check_writable(x, what)
    values, positions = array_of(values), positions.ravel()
    if count := int(np.prod(values.shape)):
        x = x if x.ndim else x[None]
        x[unravelled(positions, x)] = take(values, np.arange(positions.size) % count)
