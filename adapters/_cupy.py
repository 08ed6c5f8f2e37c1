"""The adapter for CuPy."""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import cupy
import cupyx
import numpy as np

from gradbridge.adapters._arrays import cuda, dtypes, host_memory, pinned
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.types import (
    Array,
    DeviceLike,
    DTypeLike,
    Namespace,
    NativeDType,
    Pool,
    Shape,
)
from gradbridge.adapters._cupy_sparse import CuPySparse
from gradbridge.adapters._saving.link import Link

_LACKS = {*dtypes.EXTENDED, "float128", "complex256"} - {"bfloat16"}
_CHUNK, _STAGING = 4 << 20, 64 << 20  # bytes
_MANAGED = 13  # kDLCUDAManaged
# The dtypes that `cupy.add.at` lacks in some release, and one that gives the same sums.
_ADDED_AS = {"bfloat16": "float32", "int64": "uint64"} | dict.fromkeys(
    ("bool", "int8", "int16", "uint8", "uint16"), "int32"
)


class _Borrowed(cupy.cuda.UnownedMemory):
    """GPU memory from another library's allocator. Holding `block` keeps it allocated."""

    lender: cuda.Streams
    block: object


class CuPyLink(Link):
    def __init__(self, index: int) -> None:
        self._index = index
        with cupy.cuda.Device(index):
            self.side = cupy.cuda.Stream(non_blocking=True)

    def current(self) -> cupy.cuda.Stream:
        return cupy.cuda.get_current_stream(self._index)

    def record(self, stream: cupy.cuda.Stream) -> cupy.cuda.Event:
        with cupy.cuda.Device(self._index):
            return _record_event(stream)

    def wait(self, stream: cupy.cuda.Stream, event: cupy.cuda.Event) -> None:
        with cupy.cuda.Device(self._index):  # the null stream is the current GPU's
            stream.wait_event(event)

    def pin(self, nbytes: int) -> np.ndarray | None:
        try:
            return cupyx.empty_pinned((nbytes,), np.uint8)
        except (MemoryError, RuntimeError):
            return None

    def empty(self, nbytes: int, stream: cupy.cuda.Stream) -> cupy.ndarray:
        handle = cuda.handle_of(stream.ptr)
        with cupy.cuda.Device(self._index), CuPyStreams().using(self._index, handle):
            return cupy.empty((nbytes,), np.uint8)

    def download(self, device: cupy.ndarray, host: np.ndarray) -> None:
        with cupy.cuda.Device(self._index):
            device.data.copy_to_host_async(host.ctypes.data, host.nbytes, self.side)

    def upload(self, host: np.ndarray, device: cupy.ndarray) -> None:
        with cupy.cuda.Device(self._index):
            device.data.copy_from_host_async(host.ctypes.data, host.nbytes, self.side)


class CuPyStreams(cuda.Streams):
    takes_capsules = True

    link = staticmethod(functools.cache(CuPyLink))

    def current(self, index: int) -> cuda.Stream:
        stream = cupy.cuda.get_current_stream(index)
        return cuda.Stream(cuda.handle_of(stream.ptr), stream)

    def device(self, index: int) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(index)

    @contextlib.contextmanager
    def using(self, index: int, handle: int) -> Iterator[None]:
        before = cupy.cuda.get_current_stream(index)
        try:
            with before if before.ptr == handle else _stream(index, handle):
                yield
        finally:
            before.use()  # leaving a `with` forgets a stream that was chosen by use()

    def order(self, index: int, first: int, then: int) -> None:
        with cupy.cuda.Device(index):
            _stream(index, then).wait_event(_record_event(_stream(index, first)))

    def drain(self, index: int, handle: int) -> None:
        cupy.cuda.Device(index).use()  # for good: going back to GPU 0 would start a context there
        _record_event(_stream(index, handle), block=True).synchronize()

    def is_on(self, index: int, handle: int) -> bool:
        if cupy.cuda.runtime.getDevice() != index:
            return False
        return cuda.handle_of(cupy.cuda.get_current_stream(index).ptr) == handle

    def allocating_from(
        self, lender: cuda.Streams, index: int, handle: int
    ) -> AbstractContextManager[Any]:
        usual = cupy.cuda.get_allocator()

        def allocate(nbytes: int) -> Any:
            # On any other stream or GPU, the lender would free it out of order.
            found = nbytes and self.is_on(index, handle) and lender.allocate(index, nbytes)
            if not found:
                return usual(nbytes)
            memory = _Borrowed(found[0], nbytes, None, index)
            memory.lender, memory.block = lender, found[1]
            return cupy.cuda.MemoryPointer(memory, 0)

        return cupy.cuda.using_allocator(allocate)

    def block_of(self, array: cupy.ndarray, lender: cuda.Streams) -> object | None:
        memory = array.data.mem
        if type(memory) is not _Borrowed or memory.lender is not lender:
            return None
        return memory.block if array.flags.c_contiguous and array.nbytes == memory.size else None


class CuPyAdapter(Adapter):
    name = "cupy"
    fast_casts = True
    writes_in_place = True
    has_views = True
    can_pack = packs_transfers = True
    sparse = CuPySparse()
    indexes_leading_axes = True
    streams = CuPyStreams()

    @functools.cached_property
    def xp(self) -> Namespace:
        xp = importlib.import_module("array_api_compat.cupy")
        return _Placed(xp) if len(self._devices) > 1 else xp

    def owns(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray)

    def require(self) -> None:
        if not self.devices():
            raise BridgeRuntimeError(
                "CuPy is installed, but it finds no CUDA GPU or no driver for one. "
                'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use "numpy" on this machine.'
            )

    def pools(self) -> list[Pool]:
        pool, found = cupy.get_default_memory_pool(), []
        remedy = "cupy.get_default_memory_pool().free_all_blocks() frees the rest."
        for index, device in enumerate(self.devices()):
            with cupy.cuda.Device(index):  # the pool answers for the current GPU
                found.append(Pool(device, pool.total_bytes(), pool.used_bytes(), remedy))
        return [each for each in found if each.held]

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, cupy.cuda.memory.OutOfMemoryError)

    def native_dtype(self, name: str) -> NativeDType:
        return None if name in _LACKS else dtypes.numpy_dtype(name)

    def dtype_name(self, dtype: DTypeLike) -> str | None:
        return dtypes.numpy_name(dtype) if isinstance(dtype, np.dtype) else None

    @functools.cached_property
    def _devices(self) -> tuple[str, ...]:
        try:
            return tuple(f"cuda:{index}" for index in range(cupy.cuda.runtime.getDeviceCount()))
        except RuntimeError:  # no driver, or no device
            return ()

    def devices(self) -> Sequence[str]:
        return self._devices

    def device_name(self, device: DeviceLike) -> str | None:
        return f"cuda:{device.id}" if isinstance(device, cupy.cuda.Device) else None

    def default_device(self, kind: str = "") -> str | None:
        return f"cuda:{cupy.cuda.runtime.getDevice()}" if "cuda:".startswith(kind) else None

    def export_obstacle(self, array: cupy.ndarray) -> str | None:
        # CuPy would export these as huge strides, or round them down.
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            return "strides that are negative or not whole elements"
        return "managed memory, which other libraries refuse" if _is_managed(array) else None

    def compact(self, array: cupy.ndarray) -> bool:
        return host_memory.is_compact(array.shape, array.strides, array.itemsize, array.data.ptr)

    def owns_memory(self, array: cupy.ndarray) -> bool:
        if array.base is not None or type(array.data.mem) is not _Borrowed:
            return False
        # An array can also be built on another's pointer. One reference is the argument here.
        return sys.getrefcount(array.data) == sys.getrefcount(array.data.mem) == 2

    def to_host(self, array: cupy.ndarray) -> np.ndarray:
        return self.to_host_all([array])[0]

    def to_host_all(self, arrays: Sequence[cupy.ndarray]) -> list[np.ndarray]:
        with arrays[0].device:
            # Made contiguous here, because get() would forget a stream that was chosen by use().
            flat = [each if each.flags.c_contiguous else each.copy() for each in arrays]
            hosts = [each.get(out=_pinned_like(each), blocking=False) for each in flat]
            cupy.cuda.get_current_stream().synchronize()
        return hosts

    def from_host(self, host: np.ndarray, device: str) -> cupy.ndarray:
        return self.from_host_all([host], device)[0]

    def from_host_all(self, hosts: Sequence[np.ndarray], device: str) -> list[cupy.ndarray]:
        def start(host: np.ndarray) -> cupy.ndarray:
            if host.nbytes < 4 * _CHUNK or not host.flags.c_contiguous or _is_pinned(host):
                return cupy.asarray(host, blocking=False)
            return _staged_upload(host)

        with _device(device):
            arrays = list(map(start, hosts))
            cupy.cuda.get_current_stream().synchronize()  # before the host's memory can change
        return arrays

    def from_dlpack(self, array: Array) -> Array:
        return cupy.from_dlpack(array)

    def cast(self, array: cupy.ndarray, dtype: str) -> cupy.ndarray:
        with array.device:
            return array.astype(self.native_dtype(dtype))

    def edit_mark(self, array: cupy.ndarray, *, thorough: bool) -> Hashable:
        """A sum of running sums, which depends on the order of the bytes too."""
        with array.device:
            bits = cupy.ascontiguousarray(array).reshape(-1).view(np.uint8)
            words = bits if bits.size % 4 else bits.view(np.uint32)
            return int(words.cumsum(dtype=np.uint32).sum())

    def clone(self, array: cupy.ndarray) -> cupy.ndarray:
        with array.device:
            if not _is_managed(array):
                return array.copy()
            with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
                return array.copy()

    def to_device(self, array: cupy.ndarray, device: str) -> cupy.ndarray:
        """CuPy copies on the destination's stream, and leaves it to us to order the source's."""
        with array.device:
            array = array if array.flags.c_contiguous else array.copy()
            written = _record_event(cupy.cuda.get_current_stream())
        with _device(device):
            cupy.cuda.get_current_stream().wait_event(written)
            moved = array.copy()
            read = _record_event(cupy.cuda.get_current_stream())
        with array.device:
            cupy.cuda.get_current_stream().wait_event(read)
        return moved

    def finish(self, array: cupy.ndarray) -> None:
        with array.device:
            cupy.cuda.get_current_stream().synchronize()

    def kernel(self, name: str) -> Callable[..., Any] | None:
        special = importlib.import_module("cupyx.scipy.special")
        if name == "polygamma":  # CuPy's takes its order only as an array
            return lambda order, x: special.polygamma(cupy.full_like(x, order), x)
        return getattr(cupy, name, None) or getattr(special, name, None)

    def add_at(
        self, array: cupy.ndarray, indices: tuple[cupy.ndarray, ...], values: cupy.ndarray
    ) -> cupy.ndarray:
        if array.dtype.kind == "c":  # CUDA adds atomically only to real numbers
            cupy.add.at(array.real, indices, values.real)
            cupy.add.at(array.imag, indices, values.imag)
        elif wider := _ADDED_AS.get(array.dtype.name):
            total = array.astype(wider)
            cupy.add.at(total, indices, values.astype(wider))
            array[...] = total.astype(array.dtype)
        else:
            cupy.add.at(array, indices, values)
        return array

    def address(self, array: cupy.ndarray) -> int:
        return array.data.ptr

    def strided(
        self, whole: cupy.ndarray, offset: int, shape: Shape, strides: tuple[int, ...]
    ) -> cupy.ndarray:
        first = whole.reshape(-1)[max(offset, 0) :]  # an empty view's offset may lie anywhere
        steps = tuple(stride * whole.itemsize for stride in strides)
        return cupy.lib.stride_tricks.as_strided(first, shape, steps)

    def buffer(self, array: cupy.ndarray) -> tuple[int, int]:
        # Memory that came through DLPack reports the sum of its axes' lengths for a size.
        whole = array if array.base is None else array.base
        return array.data.mem.ptr, max(array.data.mem.size, whole.nbytes, 1)

    def placed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        return _placed(forward) if len(self._devices) > 1 else forward


class _Placed:
    """A namespace whose functions run on their operands' GPU, or on `device=`, which CuPy drops."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._namespace, name)
        if isinstance(found, types.ModuleType):
            found = _Placed(found)
        elif callable(found) and not isinstance(found, type):
            found = _placed(found)
        setattr(self, name, found)
        return found


def _placed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, made to run on its operands' GPU in place of the current one."""

    def on_their_gpu(*args: Any, **keywords: Any) -> Any:
        operands = (x for arg in args for x in (arg if type(arg) in (list, tuple) else [arg]))
        found = {each.device.id for each in operands if isinstance(each, cupy.ndarray)}
        if len(found) > 1:  # CuPy would read one from the other, on streams that nothing orders
            raise BridgeValueError(
                f"These CuPy arrays are on different GPUs: {sorted(found)}. Move them to one with "
                "gb.AutodiffBridge, or with gb.convert if they need no gradient."
            )
        if isinstance(device := keywords.get("device"), cupy.cuda.Device):
            found = {device.id}
        with cupy.cuda.Device(found.pop() if found else None):
            return function(*args, **keywords)

    return on_their_gpu


def _is_pinned(host: np.ndarray) -> bool:
    found = cupy.cuda.runtime.pointerGetAttributes(host_memory.address(host))
    return found.type == cupy.cuda.runtime.memoryTypeHost


def _pinned_like(array: cupy.ndarray) -> np.ndarray | None:
    """Pinned memory for the array to land in, if that pays."""
    if pinned.pays(array.nbytes):
        with contextlib.suppress(RuntimeError, MemoryError):  # the system will pin no more
            pinned.charge(out := cupyx.empty_pinned(array.shape, array.dtype), array.nbytes)
            return out
    return None


def _staged_upload(host: np.ndarray) -> cupy.ndarray:
    """Upload through pinned chunks, which threads fill while the GPU reads the earlier ones.

    That is far faster than CuPy's own upload of pageable memory.
    """
    result, stream = cupy.empty(host.shape, host.dtype), cupy.cuda.get_current_stream()
    source, target = host.reshape(-1).view(np.uint8), result.reshape(-1).view(np.uint8)
    staging = cupyx.empty_pinned(min(source.size, _STAGING), np.uint8)

    def fill(start: int) -> np.ndarray:
        part = source[start : start + _CHUNK]
        chunk = staging[start % _STAGING :][: part.size]
        chunk[...] = part
        return chunk

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        for first in range(0, source.size, _STAGING):
            starts = range(first, min(first + _STAGING, source.size), _CHUNK)
            for start, chunk in zip(starts, threads.map(fill, starts), strict=True):
                target[start : start + chunk.size].set(chunk, stream=stream)
            stream.synchronize()  # before the staging memory is used again
    return result


def _device(name: str) -> cupy.cuda.Device:
    return cupy.cuda.Device(int(name.removeprefix("cuda:")))


def _is_managed(array: cupy.ndarray) -> bool:
    return array.size > 0 and array.__dlpack_device__()[0] == _MANAGED


@functools.cache  # for good, so that no release of CuPy can destroy the stream with its wrapper
def _stream(index: int, handle: int) -> Any:
    """Any library's stream. Its GPU must be current."""
    if handle == cuda.LEGACY:
        return cupy.cuda.Stream.null
    foreign = types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    return cupy.cuda.Stream.from_external(foreign)


def _record_event(stream: Any, *, block: bool = False) -> Any:
    return stream.record(cupy.cuda.Event(block=block, disable_timing=True))
