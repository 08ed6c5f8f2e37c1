"""Taking the memory of an object that no adapter owns, through DLPack alone."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._contract.types import Array

# From dlpack.h: the codes and widths of the dtypes that NumPy cannot import, and where each kind of
# capsule has its dtype.
_EXTENDED = {
    (4, 16): "bfloat16",
    (5, 32): "complex32",
    **{(code, 8): f"float8_{layout}" for code, layout in enumerate(dtypes.FLOAT8_LAYOUTS, 7)},
}
_UNSIGNED = 1
_DTYPE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer:
    """Stands for a foreign array, and tells it if it must not copy."""

    def __init__(self, array: Array, copy: bool | None) -> None:
        self._array, self._copy = array, copy

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> object:
        if self._copy is False:
            with contextlib.suppress(TypeError):  # one that predates the keyword never copies
                return self._array.__dlpack__(**options | {"copy": False})
        return self._array.__dlpack__(**options)


class HostProducer(Producer):
    """One in host memory. bfloat16 and its kin pass NumPy's importer as integers of their width."""

    _dtype: str | None = None

    def __dlpack__(self, **options: Any) -> object:
        capsule = super().__dlpack__(**options)
        name = _name_of(capsule)
        if name in _DTYPE_OFFSET:
            dtype = (ctypes.c_uint8 * 2).from_address(
                _pointer_of(capsule, name) + _DTYPE_OFFSET[name]
            )
            self._dtype = _EXTENDED.get((dtype[0], dtype[1]))
            if self._dtype:
                dtype[0] = _UNSIGNED
        return capsule

    def view(self) -> np.ndarray:
        host = np.from_dlpack(self)  # type: ignore[arg-type]
        return host.view(dtypes.numpy_dtype(self._dtype)) if self._dtype else host
