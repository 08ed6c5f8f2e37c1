"""Taking the memory of an object that no adapter owns, through DLPack alone."""

import contextlib

import numpy as np

from gradbridge.adapters._arrays import capsules, dtypes
from gradbridge.adapters._contract.types import Array

# From dlpack.h: the code and the width of each dtype that NumPy cannot import.
_EXTENDED = {
    (4, 16): "bfloat16",
    (5, 32): "complex32",
    **{(code, 8): f"float8_{layout}" for code, layout in enumerate(dtypes.FLOAT8_LAYOUTS, 7)},
}
_UNSIGNED = 1


class Producer:
    """Stands for a foreign array, and passes `copy=False` on to its `__dlpack__`."""

    def __init__(self, array: Array, copy: bool | None) -> None:
        self._array, self._copy = array, copy

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: object) -> object:
        if self._copy is False:
            with contextlib.suppress(TypeError):  # one that predates the keyword never copies
                return self._array.__dlpack__(**options | {"copy": False})
        return self._array.__dlpack__(**options)


class HostProducer(Producer):
    """A producer in host memory. NumPy refuses bfloat16 and its kin, so they pass as integers."""

    _dtype: str | None = None

    def __dlpack__(self, **options: object) -> object:
        capsule = super().__dlpack__(**options)
        if (dtype := capsules.dtype_field(capsule)) is not None:
            self._dtype = _EXTENDED.get((dtype[0], dtype[1]))
            if self._dtype:
                dtype[0] = _UNSIGNED
        return capsule

    def view(self) -> np.ndarray:
        host = np.from_dlpack(self)  # type: ignore[arg-type]
        return host.view(dtypes.numpy_dtype(self._dtype)) if self._dtype else host
