"""The adapter for Dr.Jit. It plays the roles that any outside adapter can.

A Dr.Jit array is a handle on values. A scatter points the handle at new values, and reuses the old
memory if no other handle has it, so gradbridge holds handles of its own. Every kind of array
crosses as the tensor of its shape: an `Array3f` of N points is a tensor of shape (3, N).
"""

from __future__ import annotations

import functools
import importlib
import math
import threading
from collections.abc import Callable, Hashable, Sequence

import drjit as dr
import numpy as np

from gradbridge.adapters import HostAdapter
from gradbridge.adapters._calls.types import LinearMap
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.types import Array, NativeDType, Shape

_SUFFIXES = {  # of the tensor type of each dtype
    **{"bool": "b", "float16": "f16", "float32": "f", "float64": "f64"},
    **{"int8": "i8", "int32": "i", "int64": "i64", "uint8": "u8", "uint32": "u", "uint64": "u64"},
}
_DTYPES = {x.name.lower(): x for x in dr.VarType if x.name.lower() in _SUFFIXES}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_DEVICES = {dr.JitBackend.LLVM: "cpu", dr.JitBackend.CUDA: "cuda:0", dr.JitBackend.Metal: "metal"}
_BACKENDS = {device: backend for backend, device in _DEVICES.items()}
_REPEATABLE = dr.ADFlag.ClearVertices  # the edges stay, for another backward
_LEGACY_STREAM = 1  # CUDA orders Dr.Jit's own stream with this one
_FROM_AN_EARLIER_CALL = (
    "The Dr.Jit function uses an array that an earlier call has computed from its arguments, which "
    "would not get this part of their gradient. Return that array, and pass it in again."
)
_SYMBOLIC = (
    "Dr.Jit is recording a symbolic loop, branch or call, or a frozen function, from where it "
    'cannot reach another library. Use mode="evaluated", or make the call outside.'
)


class DrJitAdapter(HostAdapter):
    name = "drjit"
    immutable = True
    borrows_memory = True
    opaque_objects = True
    queues_copies = True

    def owns(self, array: object) -> bool:
        return isinstance(array, dr.ArrayBase) and dr.is_jit_v(array)

    def require(self) -> None:
        if not self._devices:
            raise BridgeRuntimeError(
                "Dr.Jit found neither LLVM nor a GPU to compile for. Install LLVM (on Debian, the "
                "package libllvm19), or set DRJIT_LIBLLVM_PATH to its shared library."
            )

    # Dtypes, shapes and devices

    def native_dtype(self, name: str) -> NativeDType:
        return _DTYPES.get(name)

    def dtype_of(self, array: dr.ArrayBase) -> str:
        if (name := _dtype_name(array.__class__)) is None:
            raise BridgeTypeError(
                f"A Dr.Jit {type(array).__name__} holds no numbers that other libraries can read."
            )
        return name

    def shape_of(self, array: dr.ArrayBase) -> Shape:
        return array.shape

    @functools.cached_property
    def _devices(self) -> tuple[str, ...]:
        return tuple(name for backend, name in _DEVICES.items() if dr.has_backend(backend))

    def devices(self) -> Sequence[str]:
        return self._devices

    def device_name(self, device: object) -> str | None:
        return _DEVICES.get(device) if isinstance(device, dr.JitBackend) else None

    def native_device(self, array: dr.ArrayBase) -> dr.JitBackend:
        return dr.backend_v(array)

    def device_of(self, array: dr.ArrayBase) -> str:
        return _device_of(array.__class__)

    # Values

    def values(self, array: dr.ArrayBase) -> dr.ArrayBase:
        return dr.detach(_tensor(array))

    freeze = values

    def to_dlpack(self, array: dr.ArrayBase) -> dr.ArrayBase:
        if self.staging():
            raise BridgeValueError(_SYMBOLIC)
        return dr.detach(_tensor(array))

    def to_host(self, array: dr.ArrayBase) -> np.ndarray:
        host = self.to_dlpack(array).numpy()
        host.setflags(write=False)
        return host

    def peek(self, array: dr.ArrayBase) -> np.ndarray | None:
        return self.to_host(array) if _device_of(array.__class__) == "cpu" else None

    def import_obstacle(self, host: np.ndarray) -> str | None:
        is_plain = host.flags.c_contiguous and host.flags.aligned
        return None if is_plain else "a layout that is not compact and row-major"

    def from_host(self, host: np.ndarray, device: str) -> dr.ArrayBase:
        kind = _tensor_type(device, _numpy_name(host.dtype))
        return kind(host) if host.size else kind(dr.array_t(kind)(), host.shape)

    def from_dlpack(self, array: Array) -> dr.ArrayBase:
        on_gpu = array.__dlpack_device__()[0] != 1  # kDLCPU
        capsule = array.__dlpack__(stream=_LEGACY_STREAM) if on_gpu else array.__dlpack__()
        return dr.detail.import_tensor(capsule, True)

    def cast(self, array: dr.ArrayBase, dtype: str) -> dr.ArrayBase:
        return self.move_natively(self.values(array), self.device_of(array), dtype)

    def clone(self, array: dr.ArrayBase) -> dr.ArrayBase:
        if self.device_of(array) == "cpu":  # NumPy needs no kernel compiled
            return self.from_host(self.to_host(array).copy(), "cpu")
        dr.eval(copy := self.queue_copy(array))
        return copy

    def queue_copy(self, array: dr.ArrayBase) -> dr.ArrayBase:
        """The copy is fused into the next kernel, where it takes a tenth of the time."""
        if not len((tensor := self.values(array)).array):
            return tensor
        # Dr.Jit has no call that copies, but it cannot simplify a choice by an opaque condition.
        always, never_chosen = _opaque_pair(tensor.array.__class__)
        dr.detail.new_scope(dr.backend_v(tensor))  # or two copies of one array would be merged
        copy = type(tensor)(dr.select(always, tensor.array, never_chosen), tensor.shape)
        dr.schedule(copy)
        return copy

    def flush(self) -> None:
        dr.eval()
        dr.sync_thread()

    def to_device(self, array: dr.ArrayBase, device: str) -> dr.ArrayBase:
        return self.from_host(self.to_host(array).copy(), device)

    def finish(self, array: dr.ArrayBase) -> None:
        dr.schedule(array)
        self.flush()

    def zeros(self, shape: Shape, like: dr.ArrayBase) -> dr.ArrayBase:
        kind = type(_tensor(like))
        return kind(dr.zeros(dr.array_t(kind), math.prod(shape)), shape)

    def is_zero(self, array: dr.ArrayBase) -> bool:
        return not dr.any(self.values(array).array != 0)

    def edit_mark(self, array: dr.ArrayBase, *, thorough: bool) -> Hashable:
        """The indices of the array's variables. A write changes them while a backup exists."""
        return tuple(dr.detail.collect_indices(array))

    def backup(self, array: dr.ArrayBase, *, thorough: bool) -> dr.ArrayBase:
        return self.snapshot(array)

    def overwrite(self, array: dr.ArrayBase, backup: dr.ArrayBase) -> None:
        array[:] = backup

    # Differentiation

    def traced(self, array: dr.ArrayBase) -> str | None:
        return "a Dr.Jit array that has gradients enabled" if dr.grad_enabled(array) else None

    def detach(self, array: dr.ArrayBase) -> dr.ArrayBase:
        return dr.detach(array)

    def snapshot(self, array: dr.ArrayBase) -> dr.ArrayBase:
        return dr.copy(array)

    def as_annotated(self, array: dr.ArrayBase, annotation: object) -> dr.ArrayBase:
        if not (isinstance(annotation, type) and dr.is_jit_v(annotation)):
            return array
        if type(array) is annotation:
            return array
        found, device = (self.dtype_of(array), array.shape), self.device_of(array)
        axes = len(found[1]) if dr.is_tensor_v(annotation) else dr.depth_v(annotation)
        sizes = () if dr.is_tensor_v(annotation) else _fixed_sizes(annotation)
        shape = (*found[1], 1) if len(found[1]) == axes - 1 else found[1]  # one element
        fits = len(shape) == axes and all(
            n in (m, dr.Dynamic) for n, m in zip(sizes, shape, strict=False)
        )
        if not fits:
            wanted = ", ".join("N" if n == dr.Dynamic else str(n) for n in sizes)
            raise BridgeValueError(
                f"A Dr.Jit {annotation.__name__} takes an array of shape ({wanted}), with the "
                f"elements along the last axis, but this has shape {found[1]}. Transpose it."
            )
        if _device_of(annotation) != device:
            raise BridgeValueError(
                f"The array is on {device}, but its annotation is of {annotation.__module__}. Pass "
                "gb.wrap that backend's device=."
            )
        if dr.grad_enabled(array) and not (dr.is_diff_v(annotation) and dr.is_float_v(annotation)):
            raise BridgeTypeError(
                f"{annotation.__module__}.{annotation.__name__} cannot carry the array's gradient. "
                "Annotate it with a floating type of an `ad` module, or detach the array."
            )
        tensor = self.move_natively(array, device, _dtype_name(annotation) or found[0])
        return annotation(type(tensor)(tensor.array, shape))

    def stack(self, arrays: Sequence[dr.ArrayBase]) -> dr.ArrayBase:
        return dr.stack(list(map(_tensor, arrays)))

    def unstack(self, array: dr.ArrayBase) -> list[dr.ArrayBase]:
        tensor = _tensor(array)
        return [tensor[i] for i in range(len(tensor))]

    def move_natively(self, array: dr.ArrayBase, device: str, dtype: str) -> dr.ArrayBase:
        if device != (here := self.device_of(array)):
            moved = self.to_device(array, device)
            if dr.grad_enabled(array):  # Dr.Jit's graph has no edge between two backends
                (moved,) = self.attach(
                    [array],
                    [moved],
                    lambda cotangents: [self.to_device(cotangents[0], here)],
                    lambda tangents: [self.to_device(tangents[0], device)],
                )
            array = moved
        if dtype == self.dtype_of(array):
            return self.snapshot(array)
        return _tensor_type(device, dtype)(_tensor(array))

    def vjp(
        self, fn: Callable[..., list[dr.ArrayBase]], primals: Sequence[dr.ArrayBase]
    ) -> tuple[Sequence[dr.ArrayBase], LinearMap]:
        backend = dr.backend_v(primals[0])
        leaves = list(map(self.values, primals))
        run = _GuestRun()
        dr.detail.new_scope(backend)  # orders this thread's variables after any other thread's
        # The results of a frozen function have no gradient, so it runs as a plain function here.
        with dr.resume_grad(), dr.scoped_set_flag(dr.JitFlag.KernelFreezing, False):
            dr.enable_grad(leaves)
            arguments = dr.custom(_Arguments, leaves, run)
            outputs = list(map(_tensor, fn(*arguments)))
            probe = _EdgeProbe(self.device_of(primals[0]))
        dr.schedule(outputs)  # so that one kernel computes them all

        def pullback(cotangents: Sequence[dr.ArrayBase]) -> Sequence[dr.ArrayBase]:
            dr.detail.new_scope(backend)
            run.awaits_backward = False
            with dr.resume_grad():
                if probe.is_postponed():  # so record the function again, in the present scope
                    return self.vjp(fn, primals)[1](cotangents)
                dr.clear_grad(leaves)
                for output, cotangent in zip(outputs, cotangents, strict=True):
                    if cotangent is not None and dr.grad_enabled(output):
                        dr.accum_grad(output, cotangent)
                        dr.enqueue(dr.ADMode.Backward, output)
                _reached.earlier_run = False
                dr.traverse(dr.ADMode.Backward, _REPEATABLE)
                # Dr.Jit enables no gradient for an empty array, which serves as its own.
                grads = [dr.grad(x) if dr.grad_enabled(x) else x for x in leaves]
                dr.clear_grad(leaves)
            if _reached.earlier_run:
                raise BridgeRuntimeError(_FROM_AN_EARLIER_CALL)
            return grads

        return dr.detach(outputs), pullback

    def evaluate(
        self, fn: Callable[..., list[dr.ArrayBase]], inputs: Sequence[dr.ArrayBase]
    ) -> list[dr.ArrayBase]:
        dr.schedule(outputs := fn(*inputs))
        return outputs

    def attach(
        self,
        inputs: list[dr.ArrayBase],
        outputs: list[dr.ArrayBase],
        vjp: LinearMap,
        jvp: LinearMap,
    ) -> Sequence[dr.ArrayBase]:
        return dr.custom(_ForeignOp, list(map(_tensor, inputs)), lambda: (outputs, vjp, jvp))

    def staging(self) -> bool:
        return dr.flag(dr.JitFlag.SymbolicScope) or dr.flag(dr.JitFlag.FreezingScope)

    def callback(self, fn: Callable[..., list[np.ndarray]], *_: object) -> Sequence[dr.ArrayBase]:
        raise BridgeValueError(_SYMBOLIC)


class _GuestRun:
    """One differentiated run of a guest."""

    awaits_backward = True


_reached = threading.local()  # `earlier_run`: a backward came to a run that still awaits its own


class _Arguments(dr.CustomOp):
    """The identity on a guest's arguments, which notices the backward of a later run."""

    def eval(self, leaves: list[dr.ArrayBase], run: _GuestRun) -> list[dr.ArrayBase]:
        self._run = run
        return leaves

    def backward(self) -> None:
        if self._run.awaits_backward:
            _reached.earlier_run = True
        self.set_grad_in("leaves", self.grad_out())

    def forward(self) -> None:
        self.set_grad_out(self.grad_in("leaves"))


class _ForeignOp(dr.CustomOp):
    """A call of another library in Dr.Jit's graph. Its rules are first order and record nothing."""

    def eval(
        self,
        inputs: list[dr.ArrayBase],
        step: Callable[[], tuple[list[dr.ArrayBase], LinearMap, LinearMap]],
    ) -> list[dr.ArrayBase]:
        outputs, self._vjp, self._jvp = step()
        self._inputs = inputs
        return outputs

    def backward(self) -> None:
        cotangents = self.grad_out()
        with dr.suspend_grad():
            pairs = zip(self._vjp(cotangents), self._inputs, strict=True)
            grads = [dr.zeros(type(like), like.shape) if x is None else x for x, like in pairs]
        self.set_grad_in("inputs", grads)

    def forward(self) -> None:
        tangents = self.grad_in("inputs")
        with dr.suspend_grad():
            pushed = list(self._jvp(tangents))
        self.set_grad_out(pushed)


class _EdgeProbe:
    """An edge of Dr.Jit's graph, made beside a guest's, to test whether backward can reach those.

    Inside `dr.isolate_grad`, and so inside any custom backward, Dr.Jit postpones the edges that
    were made before the block began. Their gradients then read as zero.
    """

    def __init__(self, device: str) -> None:
        self._source = dr.array_t(_tensor_type(device, "float32"))(1)
        dr.enable_grad(self._source)
        self._target = self._source * 2

    def is_postponed(self) -> bool:
        dr.clear_grad(self._source)
        dr.backward_from(self._target, _REPEATABLE)
        return dr.grad(self._source)[0] == 0


def _tensor(array: dr.ArrayBase) -> dr.ArrayBase:
    """A new handle, as the differentiable tensor of the array's shape."""
    return _tensor_type_of(array.__class__)(array)


@functools.cache
def _opaque_pair(kind: type[dr.ArrayBase]) -> tuple[dr.ArrayBase, dr.ArrayBase]:
    """True, and a zero of this type, whose values Dr.Jit's compiler does not know."""
    return dr.opaque(dr.mask_t(kind), True), dr.opaque(kind, dr.scalar_t(kind)(0))


@functools.cache
def _device_of(cls: type) -> str:
    return _DEVICES[dr.backend_v(cls)]


@functools.cache
def _tensor_type(device: str, dtype: str) -> type[dr.ArrayBase]:
    module = importlib.import_module(f"drjit.{_BACKENDS[device].name.lower()}.ad")
    return getattr(module, f"TensorX{_SUFFIXES[dtype]}")


@functools.cache
def _tensor_type_of(cls: type) -> type[dr.ArrayBase]:
    return _tensor_type(_device_of(cls), _dtype_name(cls))


@functools.cache
def _dtype_name(cls: type) -> str | None:
    is_pointer = hasattr(dr.leaf_t(cls), "Domain")  # which Dr.Jit stores as integers
    return None if is_pointer else _DTYPE_NAMES.get(dr.type_v(cls))


@functools.cache
def _numpy_name(dtype: np.dtype) -> str:
    return dtype.name  # cached, since NumPy takes microseconds to build it


def _fixed_sizes(cls: type[dr.ArrayBase]) -> Shape:
    """The length of each axis of a nested array type, with `dr.Dynamic` for any length."""
    return (dr.size_v(cls), *_fixed_sizes(dr.value_t(cls))) if dr.is_array_v(cls) else ()
