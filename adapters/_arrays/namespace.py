"""An array API namespace for a library that has none."""

import functools
import types
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.dtypes import KIND, NARROWER
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Function, Namespace, Tree, TreeLeaf


class NumPyNamespace:
    """An adapter's `xp`, in which NumPy computes each function on the library's arrays.

    The library does not differentiate these functions, so they refuse an array that it is tracing.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._module: Namespace = NUMPY.xp

    def from_dlpack(self, array: object) -> Array:
        if type(self._adapter).from_dlpack is Adapter.from_dlpack:  # the default calls `xp`
            raise BridgeTypeError(
                f"The adapter of {self._adapter.name} has no way to make an array. Give it xp, "
                "from_dlpack or from_host."
            )
        return self._adapter.from_dlpack(array)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._module, name)
        if isinstance(found, types.ModuleType):
            found, module = NumPyNamespace(self._adapter), found
            found._module = module
        elif name in KIND:
            if type(self._adapter).native_dtype is Adapter.native_dtype:  # it too calls `xp`
                raise BridgeTypeError(
                    f"The adapter of {self._adapter.name} names no dtypes. Give it xp or "
                    "native_dtype."
                )
            found = self._adapter.native_dtype(name)
        elif callable(found):
            found = self._computing(found)
        return vars(self).setdefault(name, found)

    def _computing(self, function: Function) -> Function:
        """A function of NumPy's arrays and dtypes, as a function of the library's."""
        adapter = self._adapter

        def call(*args: Tree, device: object = None, **kwargs: Tree) -> Tree:
            devices = [adapter.device_name(device)] if device is not None else []

            def entering(value: TreeLeaf) -> TreeLeaf:
                if adapter.owns(value):
                    if stand_in := adapter.traced(value):
                        raise BridgeTypeError(
                            f"NumPy's {function.__name__} was given {stand_in}, whose derivative "
                            f"it would lose. Use a function of {adapter.name}, or gb.wrap."
                        )
                    devices.append(adapter.device_of(value))
                    return adapter.to_host(adapter.values(value))
                dtype = adapter.dtype_name(value)
                return value if dtype is None else NUMPY.native_dtype(dtype)

            args, kwargs = trees.map_leaves(entering, (args, kwargs), refused=None)
            with np.errstate(all="ignore"):  # only NumPy warns of inf and NaN
                result = function(*args, **kwargs)
            leaving = functools.partial(self._leaving, device=devices[0] if devices else None)
            return trees.map_leaves(leaving, result, refused=None)

        return call

    def _leaving(self, value: TreeLeaf, device: str | None) -> TreeLeaf:
        adapter = self._adapter
        if isinstance(value, np.dtype):
            return adapter.native_dtype(value.name)
        if not NUMPY.owns(value):
            return value
        dtype = NUMPY.dtype_of(value)
        dtype = dtype if adapter.holds(dtype) else NARROWER.get(dtype, dtype)
        return Move(value, adapter, device, dtype, constant=True, quiet=True).array
