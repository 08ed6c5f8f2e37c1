"""The adapter for JAX."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from gradbridge.adapters._arrays import dtypes, host_memory
from gradbridge.adapters._arrays.pinned import charge, pays
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import AutogradAdapter, Host
from gradbridge.adapters._contract import autocast
from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import (
    Array,
    Namespace,
    NativeDevice,
    NativeDType,
    Pool,
    Shape,
)
from gradbridge.adapters._jax import nesting, packs, pool, private
from gradbridge.adapters._jax.pytrees import JaxPytrees
from gradbridge.adapters._jax.shardings import ShardedDevice
from gradbridge.adapters._jax.sparse import JaxSparse

# JAX 0.12 names complex32, but cannot make an array of it.
_HELD = {name for name in dtypes.KIND if hasattr(jnp, name)} - {"complex32"}
_SUB_BYTE = ("int2", "int4", "uint2", "uint4", "float4_e2m1fn")


class JaxAdapter(AutogradAdapter):
    name = "jax"
    immutable = True
    honours_read_only = True
    indexes_leading_axes = True
    imports_strides = False
    can_pack = True
    pytrees = JaxPytrees()
    sparse = JaxSparse()

    @property
    def xp(self) -> Namespace:
        return jnp

    def owns(self, array: object) -> bool:
        return isinstance(array, jax.Array | jax.core.Tracer)

    def native_dtype(self, name: str) -> NativeDType:
        return dtypes.numpy_dtype(name) if name in _HELD else None

    def dtype_name(self, dtype: NativeDType) -> str | None:
        return dtypes.numpy_name(dtype) if isinstance(dtype, np.dtype) else None

    def holds(self, dtype: str) -> bool:
        return dtype in _HELD and (dtype not in dtypes.NARROWER or jax.config.jax_enable_x64)

    def admit(self, dtype: str, array: jax.Array, *, asked: bool) -> str:
        if dtype not in dtypes.NARROWER or jax.config.jax_enable_x64:
            return super().admit(dtype, array, asked=asked)
        narrow = dtypes.NARROWER[dtype]
        if asked or dtype in dtypes.INEXACT:
            raise BridgeTypeError(
                f"JAX would narrow {dtype} to {narrow}, because x64 is off. "
                f'Pass dtype="{narrow}" to accept that, or set jax_enable_x64.'
            )
        source, limits = owner_of(array), np.iinfo(narrow)
        values = source.for_export(array) if source.export_obstacle(array) else array
        # On a GPU, only the two extremes come to the host. torch cannot find those of uint64.
        if dtype == "uint64" or not source.device_of(values).startswith("cuda"):
            values = source.to_host(values)
        low, high = (0, 0) if 0 in values.shape else (int(values.min()), int(values.max()))
        if not limits.min <= low <= high <= limits.max:
            raise BridgeValueError(
                f"JAX would narrow {dtype} to {narrow}, because x64 is off, and values from "
                f"{low} to {high} do not fit. Set jax_enable_x64."
            )
        return narrow

    @functools.cached_property
    def _devices(self) -> dict[str, Any]:
        pool.start()
        found = {}
        for backend in (None, "cpu"):  # the default first
            try:
                devices = jax.local_devices(backend=backend)
            except RuntimeError:  # JAX_PLATFORMS rules it out
                continue
            for index, device in enumerate(devices):
                if device.platform == "gpu":
                    found[f"cuda:{device.local_hardware_id}"] = device
                else:
                    found[f"{device.platform}:{index}".replace("cpu:0", "cpu")] = device
        return found

    @functools.cached_property
    def _names(self) -> dict[Any, str]:
        return {device: name for name, device in self._devices.items()}

    @functools.cached_property
    def _accelerated(self) -> bool:
        return not all(map(host_memory.is_host, self._devices))

    def devices(self) -> Sequence[str]:
        return tuple(self._devices)

    def device_name(self, device: NativeDevice) -> str | None:
        if isinstance(device, jax.sharding.Sharding):  # its name differs from that of any array
            return ShardedDevice(f"{self._joined(device.device_set)}+{device}", device, None)
        if not isinstance(device, jax.Device):
            return None
        return self._names.get(device) or ("cpu" if device in nesting.SPARES else None)

    def _device(self, name: str) -> NativeDevice:
        if (spare := nesting.current()) is None:
            return self._devices[name]
        if not host_memory.is_host(name):
            raise nesting.refuse(name)
        return spare

    def device_of(self, array: jax.Array) -> str:
        """A sharded array is on all of its devices at once, as in "cpu+cpu:1"."""
        if isinstance(array, jax.core.Tracer):
            return "traced"
        name = self._joined(array.devices())
        return ShardedDevice(name, array.sharding, array.shape) if "+" in name else name

    def _joined(self, devices: Iterable[NativeDevice]) -> str:
        return "+".join(sorted(self.device_name(device) or "remote" for device in devices))

    def resolve(self, device: str) -> str:
        return device if type(device) is ShardedDevice else super().resolve(_first(device))

    def _place(self, device: str, shape: Shape) -> NativeDevice:
        """What `jax.device_put` takes, to put an array of this shape on the device."""
        if type(device) is ShardedDevice and nesting.current() is None:
            return device.sharding_for(shape)
        return self._device(_first(device))

    def traced(self, array: jax.Array) -> str | None:
        return "a JAX tracer" if isinstance(array, jax.core.Tracer) else None

    def values(self, array: jax.Array) -> jax.Array:
        if array.is_deleted():
            raise BridgeValueError(
                "This JAX array has been deleted or donated, so its values are gone. "
                "Convert it before that, or use the result that replaced it."
            )
        if (spare := nesting.current()) is not None and array.devices() != {spare}:
            return jax.device_put(array, self._device(_first(self.device_of(array))))
        return array

    def export_obstacle(self, array: jax.Array) -> str | None:
        if _offloaded(array):
            return "memory that is offloaded to the host"
        return "sharding over several devices" if len(array.devices()) > 1 else None

    def for_export(self, array: jax.Array) -> jax.Array:
        if len(array.devices()) == 1:
            return self.clone(array)
        return self.to_device(_on_device(array), _first(self.device_of(array)))

    def to_host(self, array: jax.Array) -> np.ndarray:
        if not self._accelerated or array.device.platform == "cpu":
            return np.asarray(array)
        return self.to_host_all([array])[0]

    def to_host_all(self, arrays: Sequence[jax.Array]) -> list[np.ndarray]:
        started = list(map(_start_download, arrays))
        # JAX keeps a plain download for itself, and would hand that memory out again.
        return [
            host_memory.aligned_copy(np.asarray(array)) if pinned is None else pinned()
            for array, pinned in zip(arrays, started, strict=True)
        ]

    def import_obstacle(self, host: np.ndarray) -> str | None:
        if not host.flags.c_contiguous:
            return host_memory.stride_obstacle(host) or "a layout that is not compact and row-major"
        if host.size and host_memory.address(host) % host_memory.ALIGNMENT:
            return f"memory that is not aligned to {host_memory.ALIGNMENT} bytes"
        packed = host.itemsize == 1 and host.dtype.name in _SUB_BYTE
        return "a dtype that JAX packs into less than a byte" if packed else None

    def from_host(self, host: np.ndarray, device: str) -> jax.Array:
        place = self._place(device, host.shape)
        with jax.ensure_compile_time_eval():  # a real array, even while a function is being traced
            array = jax.device_put(host, place if _commits(place) else None, may_alias=True)
        return array if host_memory.is_host(device) else array.block_until_ready()

    def from_host_all(self, hosts: Sequence[np.ndarray], device: str) -> list[jax.Array]:
        if _under_mesh() or device not in self._devices:
            return super().from_host_all(hosts, device)
        # This is the last step of `jax.device_put`, whose other steps cost three times as much.
        place, types = self._device(device), functools.cache(jax.core.ShapedArray)
        whole, commits = make_single_device_sharding(place), _commits(place)
        put = private.put_on
        arrays = [put(types(x.shape, x.dtype), whole, [x], [place], commits) for x in hosts]
        return arrays if host_memory.is_host(device) else jax.block_until_ready(arrays)

    def packed(self, arrays: Sequence[jax.Array]) -> jax.Array:
        with _at_once():
            return packs.joined(arrays)

    def unpacked(self, flat: jax.Array, shapes: Sequence[Shape]) -> list[jax.Array]:
        with _at_once():
            return packs.split(flat, tuple(shapes))

    def from_dlpack(self, array: jax.Array) -> jax.Array:
        if nesting.current() is not None:
            raise nesting.refuse("an accelerator")
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(array)

    def borrow(self, array: Array, device: str) -> jax.Array:
        return private.view_on_gpu(array, self._device(device))

    def exportable(self, array: jax.Array, device: str) -> jax.Array | None:
        return array if array.sharding == self._whole_on[device] else None

    @functools.cached_property
    def _whole_on(self) -> dict[str, jax.sharding.Sharding]:
        return {name: make_single_device_sharding(x) for name, x in self._devices.items()}

    def cast(self, array: jax.Array, dtype: str) -> jax.Array:
        with _at_once(array):
            result = array.astype(self.native_dtype(dtype))
        # Waited for on the host, where the memory that it reads may be another library's.
        return result.block_until_ready() if host_memory.is_host(self.device_of(array)) else result

    def clone(self, array: jax.Array) -> jax.Array:
        array = _on_device(array)
        if len(array.devices()) > 1:
            return self.to_device(array, self.device_of(array))
        with _at_once():
            return jnp.array(array, copy=True)

    def to_device(self, array: jax.Array, device: str) -> jax.Array:
        if type(device) is ShardedDevice:
            with jax.ensure_compile_time_eval():
                return jax.device_put(array, self._place(device, array.shape), may_alias=False)
        if _under_mesh() and len(array.devices()) > 1:  # JAX's gather would keep the mesh's type
            return self.from_host(host_memory.aligned_copy(np.asarray(array)), device)
        with _at_once():
            moved = jax.device_put(array, self._device(device))
            # A gather, or a move between CPU devices, may alias its source.
            aliased = host_memory.is_host(device) or len(array.devices()) > 1
            return jnp.array(moved, copy=True) if aliased else moved

    def pools(self) -> list[Pool]:
        return pool.pools()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)

    def finish(self, array: jax.Array) -> None:
        array.block_until_ready()

    def kernel(self, name: str) -> Callable[..., Any] | None:
        special = importlib.import_module("jax.scipy.special")
        return getattr(jnp, name, None) or getattr(special, name, None)

    def set_at(self, array: jax.Array, key: tuple[Any, ...], values: jax.Array) -> jax.Array:
        return array.at[key].set(values)

    def add_at(
        self, array: jax.Array, indices: tuple[jax.Array, ...], values: jax.Array
    ) -> jax.Array:
        return array.at[indices].add(values, mode="clip")  # as a read out of bounds does

    def checkpointing(self, strategy: str) -> AbstractContextManager[Any]:
        return Block(functools.partial(_start_block, balanced=strategy == "balanced"))

    def autocast(self, dtype: str | None, undo: Undo) -> None:
        _start_block(undo, autocast=dtype or "suspended")

    def watch(self, undo: Undo) -> None:
        _start_block(undo, watched=True)
        undo.append(jax.effects_barrier)  # programs that are still running have yet to report

    def placed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def outside_autocast(*args: Any, **kwargs: Any) -> Any:
            if autocast.current() is None:
                return forward(*args, **kwargs)
            # The tape has its own, which its rules know about.
            with autocast.entered(None):
                return forward(*args, **kwargs)

        return outside_autocast

    def detach(self, array: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(array)

    def peek(self, array: jax.Array) -> np.ndarray | None:
        if isinstance(array, jax.core.Tracer) or array.is_deleted():
            return None
        # The usual sharding is quicker to compare than the device is to find.
        is_usual = array.sharding == self._whole_on.get("cpu")
        return np.asarray(array) if is_usual or array.device is self._devices.get("cpu") else None

    def guest(self) -> Guest:
        from gradbridge.adapters._jax.guest import JaxGuest

        return JaxGuest(self)

    def host(self) -> Host:
        from gradbridge.adapters._jax.host import JaxHost

        return JaxHost(self)

    def models(self) -> Any:
        from gradbridge.adapters._jax.models import JaxModels

        return JaxModels()

    def move_natively(self, array: jax.Array, device: str, dtype: str) -> jax.Array:
        from gradbridge.adapters._jax import replay

        if dtype != self.dtype_of(array):
            array = replay.cast(array, self.native_dtype(dtype))
        if device != self.device_of(array):
            array = jax.device_put(array, self._place(device, array.shape))
        return array


def _commits(place: NativeDevice) -> bool:
    """Whether an array that arrives here is committed to it, and so cannot meet a sharded one.

    On the default device it need not be, as one from `jnp.array` is not.
    """
    default = jax.config.jax_default_device or jax.local_devices()[0]
    return place is not default or nesting.current() is not None


def _first(device: str) -> str:
    return device.partition("+")[0]


def _start_download(array: jax.Array) -> Callable[[], np.ndarray] | None:
    """Queue the copy to the host. If it lands in pinned memory, return what waits for that."""
    if array.device.platform != "gpu" or not pays(array.nbytes):
        array.copy_to_host_async()
        return None
    # Its plain download, into fresh pageable memory, is twenty times slower.
    with jax.ensure_compile_time_eval():
        place = make_single_device_sharding(array.device, memory_kind="pinned_host")
        pinned = jax.device_put(array, place)

    def finish() -> np.ndarray:
        host = np.asarray(pinned.block_until_ready())
        bits = host_memory.unlocked(host.view(f"V{host.itemsize}"))  # nobody else has seen it
        charge(bits, host.nbytes)
        return bits.view(host.dtype)

    charge(finish, array.nbytes)  # until then, so that a whole tree keeps to the budget
    return finish


def _start_block(undo: Undo, **changes: object) -> None:
    from gradbridge.adapters._jax import blocks

    blocks.start(undo, **changes)


def _under_mesh() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


def _at_once(array: jax.Array | None = None) -> AbstractContextManager[object]:
    """A block that makes real arrays, even while a function is being traced or a mesh is set."""
    if not _under_mesh() or (array is not None and len(array.devices()) > 1):
        return jax.ensure_compile_time_eval()
    return _without_mesh()


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    with jax.ensure_compile_time_eval(), contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # a function that is being traced keeps its mesh
            stack.enter_context(jax.set_mesh(None))
        yield


def _on_device(array: jax.Array) -> jax.Array:
    if not _offloaded(array):
        return array
    with jax.ensure_compile_time_eval():
        return jax.device_put(array, array.sharding.with_memory_kind("device"))


def _offloaded(array: jax.Array) -> bool:
    return array.sharding.memory_kind == "pinned_host"
