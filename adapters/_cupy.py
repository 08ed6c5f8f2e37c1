"""The adapter for CuPy."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from gradbridge.adapters import _dtypes
from gradbridge.adapters._adapter import Adapter
from gradbridge.adapters._errors import BridgeRuntimeError

_LACKS = {*_dtypes.EXTENDED, "float128", "complex256"} - {"bfloat16"}


class CuPyAdapter(Adapter):
    name = "cupy"
    fast_casts = True
    writes_in_place = True

    @functools.cached_property
    def xp(self) -> Any:
        return importlib.import_module("array_api_compat.cupy")

    def owns(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray)

    def require(self) -> None:
        if not self.devices():
            raise BridgeRuntimeError(
                "CuPy is installed, but it finds no CUDA GPU or no driver for one. "
                'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use "numpy" on this machine.'
            )

    def native_dtype(self, name: str) -> Any:
        return None if name in _LACKS else _dtypes.numpy_dtype(name)

    def dtype_name(self, dtype: Any) -> str | None:
        return _dtypes.numpy_name(dtype) if isinstance(dtype, np.dtype) else None

    @functools.cached_property
    def _devices(self) -> tuple[str, ...]:
        try:
            return tuple(f"cuda:{index}" for index in range(cupy.cuda.runtime.getDeviceCount()))
        except RuntimeError:  # no driver, or no device
            return ()

    def devices(self) -> Sequence[str]:
        return self._devices

    def device_name(self, device: Any) -> str | None:
        return f"cuda:{device.id}" if isinstance(device, cupy.cuda.Device) else None

    def default_device(self, kind: str = "") -> str | None:
        return f"cuda:{cupy.cuda.runtime.getDevice()}" if "cuda:".startswith(kind) else None

    def export_obstacle(self, array: Any) -> str | None:
        # CuPy would export them as huge positive strides.
        return "negative strides" if any(stride < 0 for stride in array.strides) else None

    def to_host(self, array: Any) -> np.ndarray:
        with array.device:
            return array.get()

    def from_host(self, host: np.ndarray, device: str) -> Any:
        with _device(device):
            return cupy.asarray(host, blocking=True)

    def from_dlpack(self, array: Any) -> Any:
        with cupy.cuda.Device(array.__dlpack_device__()[1]):
            return cupy.from_dlpack(array)

    def cast(self, array: Any, dtype: str) -> Any:
        with array.device:
            return array.astype(self.native_dtype(dtype))

    def clone(self, array: Any) -> Any:
        with array.device:
            return array.copy(order="C")

    def to_device(self, array: Any, device: str) -> Any:
        with _device(device):
            return array.copy()

    def finish(self, array: Any) -> None:
        with array.device:
            cupy.cuda.get_current_stream().synchronize()

    def kernel(self, name: str) -> Callable[..., Any] | None:
        special = importlib.import_module("cupyx.scipy.special")
        return getattr(cupy, name, None) or getattr(special, name, None)

    def buffer(self, array: Any) -> tuple[int, int]:
        return array.data.mem.ptr, max(array.data.mem.size, 1)


def _device(name: str) -> Any:
    return cupy.cuda.Device(int(name.removeprefix("cuda:")))
