"""The interface behind which each array library stands."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gradbridge.adapters._arrays import cuda, dtypes, host_memory
from gradbridge.adapters._contract.autograd import Autograd
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError

if TYPE_CHECKING:
    from gradbridge.adapters._contract.ranks import Ranks
    from gradbridge.adapters._steps.roles import Guest, Host


class Guard(Protocol):
    def check(self) -> None:
        """Raise if the memory was written since the guard was made."""


class Adapter(abc.ABC):
    """One array library.

    A library that follows the array API standard needs only `name`, `xp` and `owns`; every other
    default is written against the standard. Dtypes and devices are named by strings here, such as
    "bfloat16" and "cuda:0". Names that start with "cpu" mean host memory.
    """

    name: str
    immutable = False  # its arrays promise never to change
    honours_read_only = False  # it never writes to memory that arrived read-only
    fast_casts = False  # worth handing a cast to
    writes_in_place = False  # `a *= b` and `a += b` reuse the buffer of `a`
    indexes_leading_axes = False  # `a[i]` takes an integer array `i` for fewer axes than `a` has
    narrow_matmul = True  # it multiplies half-precision matrices fast, accumulating in float32
    autograd: Autograd | None = None  # set if its arrays carry a graph of their own
    streams: cuda.Streams | None = None  # set if its user chooses the CUDA stream
    imports_strides = True  # `from_dlpack` takes more than `compact` arrays

    @property
    @abc.abstractmethod
    def xp(self) -> Any:
        """The library's array API namespace."""

    @abc.abstractmethod
    def owns(self, array: object) -> bool:
        """Whether this is one of the library's arrays. The answer is cached by type."""

    def require(self) -> None:  # noqa: B027
        """Raise a `BridgeError` if the library is installed but cannot run here."""

    # Dtypes

    def native_dtype(self, name: str) -> Any:
        """The library's dtype of this name, or None if it has none."""
        return getattr(self.xp, name, None)

    def dtype_name(self, dtype: Any) -> str | None:
        """The name of one of the library's dtypes, or None for any other object."""
        for name in dtypes.KIND:
            native = self.native_dtype(name)
            if native is not None and type(native) is type(dtype) and native == dtype:
                return name
        return None

    def holds(self, dtype: str) -> bool:
        """Whether the library can make arrays of this dtype now."""
        return self.native_dtype(dtype) is not None

    def admit(self, dtype: str, array: Any, *, asked: bool) -> str:
        """The dtype in which `array`, of any library, arrives if it is to have `dtype`."""
        if not self.holds(dtype):
            raise BridgeTypeError(f"{self.name} has no {dtype}. Pass a dtype= that it has.")
        return dtype

    @functools.cached_property
    def _dtype_names(self) -> dict[Any, str]:
        return {}

    def dtype_of(self, array: Any) -> str:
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

    # Devices

    def devices(self) -> Sequence[str]:
        """Every device that the library can use here."""
        return ("cpu",)

    def device_name(self, device: Any) -> str | None:
        """The name of one of the library's device objects, or None for any other object."""
        return None

    def device_of(self, array: Any) -> str:
        return self.device_name(array.device) or "cpu"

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

    def recording(self, array: Any) -> bool:
        """Whether the library is now recording gradients for this array."""
        return False

    def traced(self, array: Any) -> str | None:
        """What to call the array if it is a stand-in inside a transformation, else None."""
        return None

    def values(self, array: Any) -> Any:
        """The plain array, without a graph or a subclass. Raises if it has no dense values."""
        return array

    def export_obstacle(self, array: Any) -> str | None:
        """Why the array's memory cannot leave as it is. `clone` must remove the cause."""
        return None

    def read_only(self, array: Any) -> bool:
        return self.immutable

    def to_host(self, array: Any) -> np.ndarray:
        """A NumPy view of an array in host memory, or a finished download of any other."""
        if not host_memory.is_host(self.device_of(array)):
            array = self.to_device(array, "cpu")
        return np.from_dlpack(array)

    def compact(self, array: Any) -> bool:
        """Whether the array is known to lie in memory as a new row-major one would."""
        return False

    # Arriving

    def import_obstacle(self, host: np.ndarray) -> str | None:
        """Why the library cannot share this host memory. A compact, aligned copy must do."""
        return host_memory.stride_obstacle(host)

    def from_host(self, host: np.ndarray, device: str) -> Any:
        """An array that shares `host` if `device` is host memory, or else a finished upload."""
        array = self.xp.from_dlpack(host_memory.unlocked(host))
        return array if self.device_of(array) == device else self.to_device(array, device)

    def from_dlpack(self, array: Any) -> Any:
        """An array that shares the accelerator memory of another library's array."""
        return self.xp.from_dlpack(array)

    def memory(self, array: Any) -> Any:
        """An object that lives as long as any view of what `from_dlpack` returned."""
        return array

    def drain(self, device: str) -> None:
        """Wait for the work queued on a device. A library without `streams` has just one queue."""
        self.finish(self.clone(self.from_host(np.zeros(1, np.float32), device)))

    # Within the library

    def cast(self, array: Any, dtype: str) -> Any:
        return self.xp.astype(array, self.native_dtype(dtype))

    def clone(self, array: Any) -> Any:
        """A compact copy on the same device."""
        return self.xp.asarray(array, copy=True)

    def to_device(self, array: Any, device: str) -> Any:
        """A copy on another of `devices()`."""
        raise NotImplementedError(f"{type(self).__name__} lists several devices without to_device.")

    def finish(self, array: Any) -> None:  # noqa: B027
        """Wait until the array's values are written."""

    # For the tape

    def kernel(self, name: str) -> Callable[..., Any] | None:
        """The library's own version of a function that the standard lacks, such as "erf"."""
        return None

    def masked(self, array: Any, keep: Any) -> Any:
        """A new array with exact zeros outside a boolean mask, even in place of NaN."""
        return self.xp.where(keep, array, 0)

    def get_at(self, array: Any, indices: tuple[Any, ...]) -> Any:
        """`array[indices]`, for integer arrays that index the leading axes."""
        rest = array.shape[len(indices) :]
        if rest and not self.indexes_leading_axes:  # the standard wants an index for every axis
            whole = np.ix_(*map(np.arange, rest))
            leading = [each[(..., *[None] * len(rest))] for each in indices]
            indices = (*leading, *(self.xp.asarray(each, device=array.device) for each in whole))
        return array[indices]

    def set_at(self, array: Any, key: tuple[Any, ...], values: Any) -> Any:
        """The array with `values` at a basic key. It is the caller's own, and may be reused."""
        if any(each is None for each in key):  # the standard takes new axes only when reading
            key = tuple(each for each in key if each is not None)
            values = self.xp.reshape(values, array[key].shape)
        array[key] = values
        return array

    def add_at(self, array: Any, indices: tuple[Any, ...], values: Any) -> Any:
        """As `set_at`, but adding, at the indices of `get_at`, as often as each is repeated."""
        total = self.to_host(array).copy()  # the standard cannot say this, so NumPy does it
        np.add.at(total, tuple(map(self.to_host, indices)), self.to_host(values))
        return self.from_host(total, self.device_of(array))

    def freeze(self, array: Any) -> Any:
        """A view that refuses writes, as far as the library can."""
        return array

    def constant(self, array: Any) -> bool:
        """Whether nobody can write to the array's memory."""
        return self.immutable

    def guard(self, array: Any) -> Guard | None:
        """A check for later writes to the array, or None if the library cannot see them."""
        return None

    def held_anyway(self, array: Any) -> bool:
        """Whether the library keeps the array alive through backward, as it does a weight."""
        return False

    def nbytes(self, array: Any) -> int:
        return math.prod(array.shape) * dtypes.ITEMSIZE[self.dtype_of(array)]

    def buffer(self, array: Any) -> tuple[int, int]:
        """The identity and the size of the memory that the array keeps alive."""
        return id(array), self.nbytes(array)

    def scope(self, array: Any) -> Callable[[], AbstractContextManager[Any]] | None:
        """How to restore, on any thread, the device and stream that `array` was just made on."""
        if self.streams is None or (index := cuda.index_of(self.device_of(array))) is None:
            return None
        return self.streams.scope(index, self.streams.current(index))

    def placed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """`forward`, made to run on its operands' device and in their dtypes, as `xp` does."""
        return forward

    def checkpointing(self, strategy: str) -> AbstractContextManager[Any]:
        """Apply a checkpointing strategy to the library's own autograd."""
        return contextlib.nullcontext()

    def offer(self, array: Any, remake: Callable[[], Any], nbytes: int) -> None:  # noqa: B027
        """Let the library's autograd keep `remake`, which pins `nbytes`, in place of `array`."""

    def detach(self, array: Any) -> Any:
        """The same array or stand-in, cut off from the library's own differentiation."""
        return array

    def move_natively(self, array: Any, device: str, dtype: str) -> Any:
        """A cast or device move that the library differentiates itself, or None if it cannot."""
        return None

    def ranks(self, group: Any) -> "Ranks | None":
        """The processes of a group, or of the default one, if the library has connected any."""
        return None

    # For `wrap`

    def peek(self, array: Any) -> np.ndarray | None:
        """A shortcut: `to_host` of an ordinary array on "cpu", or None if anything is unusual."""
        return None

    def guest(self) -> "Guest | None":
        """How a function of the library is differentiated, or None if the tape does that."""
        return None

    def host(self) -> "Host | None":
        """How a foreign step joins the library's autograd, or None if it joins the tape."""
        return None

    def on_stream(self, device: str, host: "Adapter | int") -> AbstractContextManager[Any]:
        """A block that runs on a GPU, in order, on a host's current stream or on a given handle."""
        index = cuda.index_of(device)
        if self.streams is None or index is None or device not in self.devices():
            return contextlib.nullcontext()
        if isinstance(host, int):
            return self.streams.scope(index, cuda.Stream(cuda.handle_of(host)))()
        reaches = host.streams is not None and device in host.devices()
        streams: Any = host.streams if reaches else self.streams
        return self.streams.scope(index, streams.current(index))()

    def __repr__(self) -> str:
        return f"<{self.name} adapter>"
