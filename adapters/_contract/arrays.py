"""The role that every adapter plays: naming a library's arrays, and moving their values."""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import dtypes, host_memory
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.types import (
    Array,
    DeviceLike,
    DTypeLike,
    Namespace,
    NativeDevice,
    NativeDType,
    Shape,
)


class ArrayRole(abc.ABC):
    """Dtypes and devices are strings, such as "bfloat16" and "cuda:0". "cpu..." is host memory."""

    name: str
    immutable = False  # its arrays promise never to change
    borrows_memory = False  # though immutable, its constructors share memory that others write
    honours_read_only = False  # it never writes to memory that arrived read-only
    imports_by_copy = False  # `from_host` never shares memory
    fast_casts = False  # worth handing a cast to
    can_pack = False  # `packed` and `unpacked` work on its arrays
    packs_transfers = False  # on a GPU, small arrays move faster when they are joined

    @property
    @abc.abstractmethod
    def xp(self) -> Namespace:
        """The library's array API namespace."""

    @abc.abstractmethod
    def owns(self, array: object) -> bool:
        """Whether this is one of the library's arrays. The answer is cached by type."""

    def require(self) -> None:  # noqa: B027
        """Raise a `BridgeError` if the library is installed but cannot run here."""

    def shape_of(self, array: Array) -> Shape:
        """The length of every axis, those of a vector element included."""
        return array.shape

    # Dtypes

    def native_dtype_of(self, array: Array) -> NativeDType:
        """An array's dtype, as the library spells it."""
        return array.dtype

    def native_dtype(self, name: str) -> NativeDType:
        """The library's dtype of this name, or None if it has none."""
        return getattr(self.xp, name, None)

    def dtype_name(self, dtype: DTypeLike) -> str | None:
        """The name of one of the library's dtypes, or None for any other object."""
        for name in dtypes.KIND:
            native = self.native_dtype(name)
            if native is not None and type(native) is type(dtype) and native == dtype:
                return name
        return None

    def holds(self, dtype: str) -> bool:
        """Whether the library can make arrays of this dtype now."""
        return self.native_dtype(dtype) is not None

    def admit(self, dtype: str, array: Array, *, asked: bool) -> str:
        """The dtype in which `array`, of any library, arrives if it is to have `dtype`."""
        if not self.holds(dtype):
            raise BridgeTypeError(f"{self.name} has no {dtype}. Pass a dtype= that it has.")
        return dtype

    @functools.cached_property
    def _dtype_names(self) -> dict[Any, str]:
        return {}

    def dtype_of(self, array: Array) -> str:
        """The name of an array's dtype."""
        try:
            return self._dtype_names[array.dtype]
        except KeyError:
            name = self.dtype_name(array.dtype)
        if name is None:
            raise BridgeTypeError(
                f"A {self.name} array of dtype {array.dtype} holds no numbers that other libraries "
                "can read. Convert it to a boolean, integer, floating or complex dtype first."
            )
        self._dtype_names[array.dtype] = name
        return name

    def dtypes_of(self, arrays: Sequence[Array]) -> list[str]:
        """`dtype_of` each. Override it to take less time for many."""
        return list(map(self.dtype_of, arrays))

    def nbytes(self, array: Array) -> int:
        return math.prod(self.shape_of(array)) * dtypes.ITEMSIZE[self.dtype_of(array)]

    # Devices

    def devices(self) -> Sequence[str]:
        """Every device that the library can use here."""
        return ("cpu",)

    def device_name(self, device: DeviceLike) -> str | None:
        """The name of one of the library's device objects, or None for any other object."""
        return None

    def native_device(self, array: Array) -> NativeDevice:
        """What the functions of `xp` take as `device=`, to make an array beside this one."""
        return array.device

    def device_of(self, array: Array) -> str:
        return self.device_name(self.native_device(array)) or "cpu"

    def devices_of(self, arrays: Sequence[Array]) -> list[str]:
        """`device_of` each. Override it to take less time for many."""
        return list(map(self.device_of, arrays))

    def default_device(self, kind: str = "") -> str | None:
        """The current device, or the current one of a kind such as "cuda"."""
        return next((name for name in self.devices() if name.startswith(kind)), None)

    def resolve(self, device: str) -> str:
        """The full name of a device that the user asked for."""
        known = self.devices()
        found = device if ":" in device or device in known else self.default_device(device + ":")
        if found is None or found not in known:
            raise BridgeValueError(
                f"{self.name} has no device {device!r} here. Use one of: {', '.join(known)}."
            )
        return found

    # Leaving

    def values(self, array: Array) -> Array:
        """The plain array, without a graph or a subclass. Raises if it has no dense values."""
        return array

    def export_obstacle(self, array: Array) -> str | None:
        """Why the array's memory cannot leave as it is. `for_export` must remove the cause."""
        return None

    def for_export(self, array: Array) -> Array:
        """A copy whose memory can leave."""
        return self.clone(array)

    def read_only(self, array: Array) -> bool:
        return self.immutable

    def to_host(self, array: Array) -> np.ndarray:
        """A NumPy view of an array in host memory, or a finished download of any other."""
        if not host_memory.is_host(self.device_of(array)):
            array = self.to_device(array, "cpu")
        return np.from_dlpack(self.to_dlpack(array))

    def to_dlpack(self, array: Array) -> Any:
        """An object whose `__dlpack__` hands over the array's memory."""
        return array

    def to_host_all(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """`to_host` of several arrays on one GPU. Override it to wait only once."""
        return list(map(self.to_host, arrays))

    def peek(self, array: Array) -> np.ndarray | None:
        """A shortcut: `to_host` of an ordinary array on "cpu", or None if anything is unusual."""
        return None

    def peek_all(self, arrays: Sequence[Array]) -> list[np.ndarray | None]:
        """`peek` of each, or a copy. Anything that is no array of this library gives None."""
        return [self.peek(each) if self.owns(each) else None for each in arrays]

    # Arriving

    def import_obstacle(self, host: np.ndarray) -> str | None:
        """Why the library cannot share this host memory. A compact, aligned copy must do."""
        return host_memory.stride_obstacle(host)

    def from_host(self, host: np.ndarray, device: str) -> Array:
        """An array that shares `host` if `device` is host memory, or else a finished upload."""
        array = self.xp.from_dlpack(host_memory.unlocked(host))
        return array if self.device_of(array) == device else self.to_device(array, device)

    def from_host_all(self, hosts: Sequence[np.ndarray], device: str) -> list[Array]:
        """`from_host` of several arrays. Override it to wait only once."""
        return [self.from_host(each, device) for each in hosts]

    def packed(self, arrays: Sequence[Array]) -> Array:
        """A new flat array in which these, of one dtype and device, lie end to end."""
        return self.xp.concat([each.reshape(-1) for each in arrays])

    def unpacked(self, flat: Array, shapes: Sequence[Shape]) -> list[Array]:
        """The arrays of these shapes that lie end to end in `flat`, each in memory of its own."""
        starts = [0, *itertools.accumulate(map(math.prod, shapes))]
        parts = zip(starts, starts[1:], shapes, strict=False)
        return [self.clone(flat[start:end].reshape(shape)) for start, end, shape in parts]

    def copy_all(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        """Write each source into its target, which is like it. Override it to launch less."""
        for source, target in zip(sources, targets, strict=True):
            target[...] = source

    def from_dlpack(self, array: Array) -> Array:
        """An array that shares the accelerator memory of another library's array."""
        return self.xp.from_dlpack(array)

    # Within the library

    def cast(self, array: Array, dtype: str) -> Array:
        return self.xp.astype(array, self.native_dtype(dtype))

    def clone(self, array: Array) -> Array:
        """A compact copy on the same device."""
        return self.xp.asarray(array, copy=True)

    def to_device(self, array: Array, device: str) -> Array:
        """A copy on another of `devices()`."""
        raise NotImplementedError(f"{type(self).__name__} lists several devices without to_device.")

    def finish(self, array: Array) -> None:  # noqa: B027
        """Wait until the array's values are written."""
