"""The adapter for TensorFlow. It uses only what an adapter from outside has.

Its GPUs keep TensorFlow's own names, such as "GPU:0". TensorFlow takes no part in DLPack's
ordering of streams, so no other library's device may be taken for the same place, and values
cross through host memory.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pkgutil
import zlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from gradbridge.adapters import HostAdapter
from gradbridge.adapters._calls.types import LinearMap, PartialShape
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.types import NativeDevice, NativeDType, Pool
from gradbridge.adapters._tensorflow_sparse import TensorFlowSparse

_ALIGNMENT = 64  # its kernels abort the process on memory that is aligned to less
_CARRIED = (  # by DLPack
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_EAGER = tf.__internal__.EagerTensor
_NOT_DENSE = tf.SparseTensor, tf.RaggedTensor
# The last is what a Keras variable is, on this backend.
_KINDS = tf.Tensor, tf.Variable, tf.IndexedSlices, *_NOT_DENSE, tf.__internal__.types.Tensor
_RULE_LOST = (
    "The gradient of a function of gb.wrap was dropped, as tf.vectorized_map drops every custom "
    "gradient. Take the gradient inside the mapped function, use tf.map_fn, or pass "
    "experimental_use_pfor=False to the inner jacobian."
)


class TensorFlowAdapter(HostAdapter):
    name = "tensorflow"
    immutable = True  # a variable is read into a tensor, and copies its memory before it writes
    honours_read_only = True
    higher_order = True
    opaque_objects = True
    sparse = TensorFlowSparse()

    def owns(self, array: object) -> bool:
        return isinstance(array, _KINDS)

    # Dtypes and devices

    @functools.cached_property
    def _dtypes(self) -> dict[str, tf.DType]:
        return {name: tf.as_dtype(name) for name in (*_CARRIED, "bfloat16", *_FLOAT8)}

    def native_dtype(self, name: str) -> NativeDType:
        return self._dtypes.get(name)

    def dtype_name(self, dtype: NativeDType) -> str | None:
        known = isinstance(dtype, tf.DType) and self.holds(dtype.name)
        return dtype.name if known else None

    def dtype_of(self, array: tf.Tensor) -> str:
        dtype = array.dtype  # a Keras variable's is a name
        name = dtype if type(dtype) is str else dtype.name
        return name if name in self._dtypes else super().dtype_of(array)

    @functools.cached_property
    def _devices(self) -> tuple[str, ...]:
        _allocate_on_demand()
        return tuple(_device_name(each.name) for each in tf.config.list_logical_devices())

    def pools(self) -> list[Pool]:
        devices = vars(self).get("_devices", ())  # listing them would start TensorFlow
        grows = os.environ.get(_GROWTH) == "true" or any(
            map(tf.config.experimental.get_memory_growth, tf.config.get_visible_devices("GPU"))
        )
        remedy = (
            "" if grows else f"It holds nearly all of the GPU. Set {_GROWTH}=true before it starts."
        )
        return [
            Pool(each, None, tf.config.experimental.get_memory_info(each)["current"], remedy)
            for each in devices
            if each.startswith("GPU")
        ]

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def devices(self) -> Sequence[str]:
        return self._devices

    def device_name(self, device: NativeDevice) -> str | None:
        return _device_name(device.name) if isinstance(device, tf.config.LogicalDevice) else None

    def native_device(self, array: tf.Tensor) -> NativeDevice:
        place = _placement(self.device_of(array))
        return tf.config.LogicalDevice(place, tf.DeviceSpec.from_string(place).device_type)

    def device_of(self, array: tf.Tensor) -> str:
        return _device_name(getattr(array, "device", ""))

    def scope(self, array: tf.Tensor) -> Callable[[], AbstractContextManager[None]]:
        return _device_scope(self.device_of(array))  # an op does not follow its operands there

    # Values

    def values(self, array: tf.Tensor) -> tf.Tensor:
        return self.snapshot(array)

    def to_host(self, array: tf.Tensor) -> np.ndarray:
        if not self.device_of(array).startswith("cpu"):
            return np.asarray(array.numpy())
        if self.dtype_of(array) in _CARRIED:
            return np.asarray(array)
        view = np.asarray(array if array.ndim else array.numpy())  # such a scalar has no view
        view.flags.writeable = False
        return view

    def peek(self, array: tf.Tensor) -> np.ndarray | None:
        plain = type(array) is _EAGER and self.device_of(array) == "cpu"
        return self.to_host(array) if plain else None

    def import_obstacle(self, host: np.ndarray) -> str | None:
        if host.itemsize == 1 and host.dtype.name in _FLOAT8:
            return "a dtype that TensorFlow takes only by copying"
        if not host.flags.c_contiguous:
            return "a layout that is not compact and row-major"
        if host.size and host.__array_interface__["data"][0] % _ALIGNMENT:
            return f"memory that is not aligned to {_ALIGNMENT} bytes"
        return None

    def from_host(self, host: np.ndarray, device: str) -> tf.Tensor:
        if host.dtype.isbuiltin == 1:
            if device == "cpu" and host.flags.writeable:
                return tf.experimental.dlpack.from_dlpack(host.__dlpack__())
            return super().from_host(host, device)
        with tf.init_scope(), tf.device(_placement(device)):  # now, even inside tf.function
            if host.dtype.name in _FLOAT8:
                return tf.constant(host)
            return tf.bitcast(super().from_host(host.view(np.uint16), device), tf.bfloat16)

    def from_dlpack(self, array: Any) -> tf.Tensor:
        if array.__dlpack_device__()[0] != 1:  # kDLCPU
            raise BridgeValueError("TensorFlow cannot wait for the stream of a device's memory")
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

    def cast(self, array: tf.Tensor, dtype: str) -> tf.Tensor:
        return super().cast(self.detach(array), dtype)

    def clone(self, array: tf.Tensor) -> tf.Tensor:
        return super().clone(self.detach(array))

    def to_device(self, array: tf.Tensor, device: str) -> tf.Tensor:
        with tf.init_scope(), tf.device(_placement(device)):
            return tf.raw_ops.DeepCopy(x=array)

    def edit_mark(self, array: tf.Tensor, *, thorough: bool) -> Hashable:
        """Only a variable can be edited. A dense one moves if a backup holds its old memory."""
        if not hasattr(array, "assign"):
            return None
        host = self.to_host(self.backup(array, thorough=thorough))
        shared = self.device_of(array) == "cpu" and host.ndim and not thorough
        return host.ctypes.data if shared else zlib.crc32(host.tobytes())

    def backup(self, array: tf.Tensor, *, thorough: bool) -> tf.Tensor:
        with tf.init_scope(), _private("eager.record.stop_recording")():
            return tf.convert_to_tensor(array)

    def overwrite(self, array: tf.Variable, backup: tf.Tensor) -> None:
        with tf.init_scope():
            array.assign(backup)

    # Differentiation

    def traced(self, array: tf.Tensor) -> str | None:
        if type(array) is not _EAGER and self.staging():
            return "a symbolic tensor or a variable inside tf.function"
        if self.staging() and (array.dtype.is_floating or array.dtype.is_complex):
            return "captured inside tf.function, where a tape may watch it at any later call"
        if isinstance(array, _NOT_DENSE):
            array = array.values
        tensor = self.snapshot(array)  # reading a variable is what has it watched
        watched = _private("ops.gradients_util.PossibleTapeGradientTypes")([tensor])
        return "a tensor that a GradientTape or a ForwardAccumulator watches" if watched else None

    def detach(self, array: tf.Tensor) -> tf.Tensor:
        array = self.snapshot(array)
        return tf.stop_gradient(array) if self.traced(array) else array

    def snapshot(self, array: tf.Tensor) -> tf.Tensor:
        if type(array) is _EAGER:
            return array
        if isinstance(array, tf.Tensor):
            # A graph that differentiates this one reaches this one's tensors, and no others.
            return tf.identity(array) if self.staging() else array
        if isinstance(array, _NOT_DENSE):
            raise BridgeTypeError(
                f"A {type(array).__name__} has no dense values that another library could read. "
                "Call tf.sparse.to_dense or to_tensor() on it first."
            )
        return tf.convert_to_tensor(array)

    def stack(self, arrays: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.stack(arrays)

    def move_natively(self, array: tf.Tensor, device: str, dtype: str) -> tf.Tensor:
        if dtype != self.dtype_of(array):
            array = tf.cast(array, dtype)
        if device == self.device_of(array):
            return array
        with tf.device(_placement(device)):
            return tf.identity(array)

    def vjp(
        self, fn: Callable[..., list[tf.Tensor]], primals: Sequence[tf.Tensor]
    ) -> tuple[Sequence[tf.Tensor], LinearMap]:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(_lone(primals))
            outputs = list(map(self.snapshot, fn(*primals)))
        if outputs and (variables := tape.watched_variables()):
            for variable, grad in zip(variables, tape.gradient(outputs, variables), strict=True):
                if grad is not None:
                    raise BridgeTypeError(
                        f"The wrapped function closes over the tf.Variable {variable.name!r}, "
                        "which needs a gradient and cannot get one from here. Pass it in as an "
                        "argument, or read it through tf.stop_gradient. For a Keras model, frozen "
                        "or not, hand its weights to stateless_call in either way."
                    )

        def pullback(cotangents: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            used = [(y, x) for y, x in zip(outputs, cotangents, strict=True) if x is not None]
            roots, seeds = map(_lone, zip(*used, strict=True))
            grads = tape.gradient(roots, _lone(primals), seeds)
            grads = [grads] if len(primals) == 1 else grads
            return [None if grad is None else self.snapshot(grad) for grad in grads]

        return outputs, pullback

    def attach(
        self, inputs: list[tf.Tensor], outputs: list[tf.Tensor], vjp: LinearMap, jvp: LinearMap
    ) -> Sequence[tf.Tensor]:
        if self.staging():
            # A ForwardAccumulator that saw tf.custom_gradient here would find a tangent of zero.
            with _private("eager.record.stop_recording")():
                outputs = _with_gradient_in_graph(inputs, outputs, vjp)
        # For the tapes. That is all that tf.custom_gradient does eagerly, in ten times as long.
        _private("eager.record.record_operation")("Wrapped", outputs, inputs, lambda *x: vjp(x))
        return outputs

    # tf.function

    def staging(self) -> bool:
        return not tf.executing_eagerly()

    def needs_gradient(self, array: tf.Tensor) -> bool:
        return self.staging() or super().needs_gradient(array)  # a tape may be around the function

    def callback(
        self,
        fn: Callable[..., list[np.ndarray]],
        inputs: Sequence[tf.Tensor],
        outputs: Sequence[tuple[PartialShape, str]],
    ) -> Sequence[tf.Tensor]:
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise BridgeValueError(
                "XLA cannot compile a call of a wrapped function, which runs in Python. Pass "
                "jit_compile=False to tf.function, or to the Keras model's compile."
            )
        results = tf.numpy_function(fn, inputs, [tf.as_dtype(dtype) for _, dtype in outputs])
        for result, (shape, _) in zip(results, outputs, strict=True):
            result.set_shape(shape)
        return results


def _with_gradient_in_graph(
    inputs: list[tf.Tensor], outputs: list[tf.Tensor], vjp: LinearMap
) -> list[tf.Tensor]:
    guarded = [tf.raw_ops.PreventGradient(input=each, message=_RULE_LOST) for each in outputs]

    def backward(*cotangents: tf.Tensor) -> list[tf.Tensor]:
        return [*vjp(cotangents), *[None] * len(cotangents)]

    # With the outputs among the arguments, TensorFlow seeks no variables behind them.
    return tf.custom_gradient(lambda *_: (guarded, backward))(*inputs, *guarded)


def _lone(tensors: Sequence[tf.Tensor]) -> tf.Tensor | list[tf.Tensor]:
    """A tape takes one tensor much faster than a list of one."""
    return tensors[0] if len(tensors) == 1 else list(tensors)


@functools.cache
def _private(path: str) -> Callable[..., Any]:
    """A function without a public name. A program that does not need it runs without."""
    try:
        return pkgutil.resolve_name(f"tensorflow.python.{path}")
    except (AttributeError, ImportError) as error:
        raise BridgeRuntimeError(
            f"TensorFlow {tf.__version__} lacks {path}, which gradbridge needs. Install "
            "TensorFlow 2.22, or upgrade gradbridge."
        ) from error


@functools.cache
def _allocate_on_demand() -> None:
    """TensorFlow takes nearly all of each GPU when it starts, unless it is told not to."""
    gpus, config = tf.config.list_physical_devices("GPU"), tf.config.experimental
    if _GROWTH in os.environ or any(
        config.get_memory_growth(each) is not None
        or tf.config.get_logical_device_configuration(each)
        for each in gpus
    ):
        return  # the user has chosen
    with contextlib.suppress(RuntimeError):  # it has started already
        for each in gpus:
            config.set_memory_growth(each, True)


@functools.cache
def _device_name(placement: str) -> str:
    spec = tf.DeviceSpec.from_string(placement)
    kind, index = spec.device_type or "CPU", spec.device_index or 0
    return f"{kind}:{index}" if kind != "CPU" else f"cpu:{index}" if index else "cpu"


@functools.cache
def _device_scope(device: str) -> Callable[[], AbstractContextManager[None]]:
    return functools.partial(tf.device, _placement(device))


def _placement(device: str) -> str:
    kind, _, index = device.partition(":")
    return f"/device:{kind.upper()}:{index or 0}"
