"""Warp's arrays, and its roles as a guest and as a host."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import warp as wp

from gradbridge.adapters import HostAdapter
from gradbridge.adapters._calls.types import LinearMap
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.types import Array, NativeDType, Shape
from gradbridge.adapters._warp import memory, tape
from gradbridge.adapters._warp.streams import WarpStreams

_ALWAYS_BACKED_UP = 1 << 16  # bytes, up to which a backup is cheap enough for every call


class WarpAdapter(HostAdapter):
    name = "warp"
    opaque_objects = True
    imports_strides = False
    copies_cotangents = True
    streams = WarpStreams()

    def owns(self, array: object) -> bool:
        return isinstance(array, wp.array)

    def require(self) -> None:
        wp.init()

    # Dtypes, shapes and devices

    def native_dtype(self, name: str) -> NativeDType:
        return memory.DTYPES.get(name)

    def dtype_of(self, array: wp.array) -> str:
        if (name := memory.dtype_name(array.dtype)) is None:
            raise BridgeTypeError(
                "A Warp array of structs holds no numbers that other libraries can read. Put each "
                "field in an array of its own."
            )
        return name

    def shape_of(self, array: wp.array) -> Shape:
        return memory.shape_of(array)

    @functools.cached_property
    def _devices(self) -> tuple[str, ...]:
        return tuple(map(_device_name, wp.get_devices()))

    def devices(self) -> Sequence[str]:
        return self._devices

    def device_name(self, device: object) -> str | None:
        return _device_name(device) if isinstance(device, wp.Device) else None

    def device_of(self, array: wp.array) -> str:
        return _device_name(array.device)

    # Values

    def to_host(self, array: wp.array) -> np.ndarray:
        return memory.on_host(array)

    def peek(self, array: wp.array) -> np.ndarray | None:
        return memory.on_host(array) if array.device.is_cpu else None

    def to_dlpack(self, array: wp.array) -> wp.array:
        return memory.exported(array)

    def compact(self, array: wp.array) -> bool:
        return array.is_contiguous and not (array.ptr or 0) % 64  # as JAX needs it aligned

    def export_obstacle(self, array: wp.array) -> str | None:
        return "negative strides" if array.device.is_cuda and min(array.strides) < 0 else None

    def import_obstacle(self, host: np.ndarray) -> str | None:
        is_plain = host.flags.c_contiguous and host.flags.aligned
        return None if is_plain else "a layout that is not compact and row-major"

    def from_host(self, host: np.ndarray, device: str) -> wp.array:
        array = memory.over_host(host)
        return array if device == "cpu" else self.to_device(array, device)

    def from_dlpack(self, array: Array) -> wp.array:
        kind, index = array.__dlpack_device__()
        stream = None if kind == 1 else self.streams.current(index).handle  # 1 is kDLCPU
        return memory.from_capsule(array.__dlpack__(stream=stream))

    def cast(self, array: wp.array, dtype: str) -> wp.array:
        return memory.cast(array, memory.DTYPES[dtype])

    def clone(self, array: wp.array) -> wp.array:
        return memory.clone(array)

    def to_device(self, array: wp.array, device: str) -> wp.array:
        moved = memory.clone(array, device)
        self.finish(array if device == "cpu" else moved)
        return moved

    def finish(self, array: wp.array) -> None:
        if array.device.is_cuda:
            wp.synchronize_stream(array.device.stream)

    def zeros(self, shape: Shape, like: wp.array) -> wp.array:
        array = memory.laid_out(shape, memory.scalar_type(like.dtype), device=like.device)
        array.zero_()
        return array

    def is_zero(self, array: wp.array) -> bool:
        if array.device.is_cpu:
            return super().is_zero(array)
        return memory.Checksum(array).value == memory.Checksum(self.zeros_like(array)).value

    def edit_mark(self, array: wp.array, *, thorough: bool) -> Hashable:
        return memory.Checksum(array).value if array.size else None

    def backup(self, array: wp.array, *, thorough: bool) -> wp.array | None:
        return memory.clone(array) if thorough or array.capacity <= _ALWAYS_BACKED_UP else None

    def overwrite(self, array: wp.array, backup: wp.array) -> None:
        wp.copy(memory.alias(array), backup)

    # Differentiation

    def recording(self, array: wp.array) -> bool:
        return bool(array.requires_grad) and memory.is_floating(array)

    def traced(self, array: wp.array) -> str | None:
        is_traced = array.requires_grad and tape.active() is not None and self.recording(array)
        return "a Warp array with requires_grad, inside a tape" if is_traced else None

    def detach(self, array: wp.array) -> wp.array:
        return memory.detached(array)

    def snapshot(self, array: wp.array) -> wp.array:
        if isinstance(active := tape.active(), tape.GuestTape) and array in active.unused_leaves:
            active.unused_leaves.remove(array)  # it is the guest's own copy of an argument
            return array
        return self._linked_to_source(memory.clone(array), array)

    def as_annotated(self, array: wp.array, annotation: object) -> wp.array:
        element, axes = getattr(annotation, "dtype", Any), getattr(annotation, "ndim", Any)
        if not type(annotation).__module__.startswith("warp.") or element is Any:
            return array
        if (dtype := memory.dtype_name(element)) is None:
            return array
        shape, inner = memory.shape_of(array), memory.element_shape(element)
        outer = shape[: len(shape) - len(inner)]
        if (*outer, *inner) != shape or axes not in (Any, len(outer) or 1):
            leading = ["N"] * axes if isinstance(axes, int) else ["..."]
            wanted = ", ".join(map(str, [*leading, *inner]))
            raise BridgeValueError(
                f"A Warp array of {wp.types.type_repr(element)} takes shape ({wanted}), but this "
                f"has shape {shape}. Reshape it, or change the annotation."
            )
        if self.traced(array) and "float" not in dtype:
            raise BridgeTypeError(
                f"A Warp array of {dtype} cannot carry this array's gradient. Annotate it with a "
                "floating dtype, or detach it."
            )
        array = self._row_major(self.move_natively(array, self.device_of(array), dtype))
        return array if array.dtype is element else memory.reshaped(array, shape, element)

    def stack(self, arrays: Sequence[wp.array]) -> wp.array:
        first, shape = arrays[0], memory.shape_of(arrays[0])
        if any(memory.shape_of(each) != shape for each in arrays):
            raise BridgeValueError("The examples of a batch gave results of several shapes.")
        scalar = memory.scalar_type(first.dtype)
        stacked = memory.laid_out((len(arrays), *shape), scalar, device=first.device)
        stacked.requires_grad = any(map(self.recording, arrays))
        for index, array in enumerate(arrays):
            row = memory.reshaped(stacked, shape, array.dtype, index)
            wp.copy(memory.alias(row), memory.alias(array))
            tape.record_copy(row, array)
        return stacked

    def unstack(self, array: wp.array) -> list[wp.array]:
        array, (size, *shape) = self._row_major(array), memory.shape_of(array)
        return [memory.reshaped(array, tuple(shape), None, index) for index in range(size)]

    def move_natively(self, array: wp.array, device: str, dtype: str) -> wp.array:
        moved = array if dtype == self.dtype_of(array) else self.cast(array, dtype)
        moved = moved if device == self.device_of(array) else self.to_device(moved, device)
        return array if moved is array else self._linked_to_source(moved, array)

    def vjp(
        self, fn: Callable[..., list[wp.array]], primals: Sequence[wp.array]
    ) -> tuple[Sequence[wp.array], LinearMap]:
        guest_tape = tape.GuestTape(primals)
        outputs = guest_tape.run(fn)
        return list(map(memory.detached, outputs)), functools.partial(guest_tape.pull, outputs)

    def evaluate(
        self, fn: Callable[..., list[wp.array]], inputs: Sequence[wp.array]
    ) -> list[wp.array]:
        if (outer := tape.active()) is None:
            return fn(*inputs)
        guest_tape = tape.GuestTape([])
        outputs = guest_tape.run(functools.partial(fn, *inputs))
        is_tied = guest_tape.uses_gradients_of(outer, outputs)
        return outputs if is_tied else list(map(memory.detached, outputs))

    def attach(
        self, inputs: list[wp.array], outputs: list[wp.array], vjp: LinearMap, jvp: LinearMap
    ) -> Sequence[wp.array]:
        def backward() -> None:
            cotangents = list(map(memory.gradient_of, outputs))
            for array, grad in zip(inputs, vjp(cotangents), strict=True):
                if grad is not None:
                    memory.accumulate(array.grad, grad)
            for output in outputs:  # a kernel's adjoint clears its outputs' gradients too
                if not output.retain_grad:
                    output.grad.zero_()

        for output in outputs:
            output.requires_grad = True
        unrecorded = functools.partial(tape.recorded_on, None, backward)
        tape.active().record_func(unrecorded, [*inputs, *outputs])  # type: ignore[union-attr]
        return outputs

    def _linked_to_source(self, copy: wp.array, source: wp.array) -> wp.array:
        """The copy, recorded on the active tape so that its gradient reaches the source."""
        copy.requires_grad = self.recording(source) and memory.is_floating(copy)
        if memory.is_floating(copy):
            tape.record_copy(copy, source)
        return copy

    def _row_major(self, array: wp.array) -> wp.array:
        return array if array.is_contiguous else self._linked_to_source(memory.clone(array), array)


def _device_name(device: wp.Device) -> str:
    return "cpu" if device.is_cpu else f"cuda:{device.ordinal}"
