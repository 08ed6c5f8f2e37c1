"""The adapter for PyTorch."""

import functools
import importlib
import itertools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from gradbridge.adapters._arrays import dtypes, handover, host_memory
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import AutogradAdapter, Host
from gradbridge.adapters._contract.autograd import BudgetPlan
from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.events import Listener
from gradbridge.adapters._contract.kernels import Guard
from gradbridge.adapters._contract.types import Namespace, NativeDType, Pool, Shape
from gradbridge.adapters._torch import autocast, cuda, edits, private, watch
from gradbridge.adapters._torch.graph import TorchAutograd
from gradbridge.adapters._torch.pytrees import TorchPytrees
from gradbridge.adapters._torch.sparse import TorchSparse
from gradbridge.adapters._torch.types import Context

_PLACEHOLDERS = ("int2", "int4", "uint2", "uint4")  # torch names them, but cannot compute with them
_DTYPES = {
    name: getattr(torch, name)
    for name in dtypes.KIND
    if hasattr(torch, name) and name not in _PLACEHOLDERS
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_INTEGER_OF_WIDTH = {1: "uint8", 2: "int16", 4: "int32"}
_is_builtin_and_writable = operator.attrgetter("dtype.isbuiltin", "flags.writeable")
_dtype, _size = operator.attrgetter("dtype"), operator.attrgetter("size")
_shape_and_dtype = operator.attrgetter("shape", "dtype")
_E4M3FN_OVERFLOW = 464  # the last value that rounds down to the largest, 448
_is_cpu, _numpy = operator.attrgetter("is_cpu"), operator.methodcaller("numpy", force=True)


class TorchAdapter(AutogradAdapter):
    name = "torch"
    fast_casts = True
    can_pack = packs_transfers = True
    writes_in_place = True
    has_views = True
    indexes_leading_axes = True
    index_dtype = "int64"  # losses and gathers take no other
    autograd = TorchAutograd()
    pytrees = TorchPytrees()
    sparse = TorchSparse()
    streams = cuda.TorchStreams()

    @functools.cached_property
    def xp(self) -> Namespace:
        return importlib.import_module("array_api_compat.torch")

    def owns(self, array: object) -> bool:
        return isinstance(array, torch.Tensor)

    def native_dtype(self, name: str) -> NativeDType:
        return _DTYPES.get(name)

    def dtype_name(self, dtype: Any) -> str | None:
        return _NAMES.get(dtype) if isinstance(dtype, torch.dtype) else None

    @functools.cached_property
    def _devices(self) -> tuple[str, ...]:
        accelerator = torch.accelerator.current_accelerator()
        count = 0 if accelerator is None else torch.accelerator.device_count()
        return ("cpu", *(f"{accelerator.type}:{index}" for index in range(count)))

    def devices(self) -> Sequence[str]:
        return self._devices

    def device_name(self, device: Any) -> str | None:
        if not isinstance(device, torch.device):
            return None
        return "cpu" if device.type == "cpu" else str(device)

    def device_of(self, array: torch.Tensor) -> str:
        return "cpu" if array.is_cpu else str(array.device)

    def devices_of(self, arrays: Sequence[torch.Tensor]) -> list[str]:
        return ["cpu"] * len(arrays) if all(map(_is_cpu, arrays)) else super().devices_of(arrays)

    def dtypes_of(self, arrays: Sequence[torch.Tensor]) -> list[str]:
        try:
            return list(map(_NAMES.__getitem__, map(_dtype, arrays)))
        except KeyError:
            return super().dtypes_of(arrays)  # which says why

    def default_device(self, kind: str = "") -> str | None:
        if kind == "cuda:" and "cuda:0" in self._devices:
            return f"cuda:{torch.cuda.current_device()}"
        return super().default_device(kind)

    def pools(self) -> list[Pool]:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        remedy = "torch.cuda.empty_cache() frees the rest."
        return [
            Pool(f"cuda:{index}", held, torch.cuda.memory_allocated(index), remedy)
            for index in gpus
            if (held := torch.cuda.memory_reserved(index))
        ]

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def recording(self, array: torch.Tensor) -> bool:
        return array.requires_grad and torch.is_grad_enabled()

    def traced(self, array: torch.Tensor) -> str | None:
        if private.is_functorch_tensor(array) or private.is_legacy_batched(array):
            return "a tensor inside torch.func or a batched backward"
        if private.is_tracing():
            return "a tensor in a function that is being traced"
        return "a forward-mode dual tensor" if private.has_tangent(array) else None

    def values(self, array: torch.Tensor) -> torch.Tensor:
        if type(array) is not torch.Tensor:
            array = private.waited_for(array)
        if problem := _without_dense_values(array):
            raise BridgeTypeError(problem)
        if private.is_zero_tensor(array):  # a gradient with a null pointer, such as sgn's
            return self.clone(array)
        if watch.FSDP in sys.modules and private.flattened_by_fsdp(array):
            return array.detach().clone()  # once it is detached, nothing shows that FSDP frees it
        # Detached even when frozen: module.half() swaps a parameter's memory under its exports.
        plain = array.detach()
        return plain if type(plain) is torch.Tensor else plain.as_subclass(torch.Tensor)

    def export_obstacle(self, array: torch.Tensor) -> str | None:
        watch.note_export(array)
        if array.is_conj() or array.is_neg():
            return "a pending conjugation or negation"
        return "memory that FSDP is about to free" if watch.is_transient(array) else None

    def to_host(self, array: torch.Tensor) -> np.ndarray:
        # numpy() pins the storage's size, so that no resize_ can leave the view dangling.
        name, array = _NAMES[array.dtype], array if array.is_cpu else cuda.download(array)
        if name not in dtypes.EXTENDED:
            return array.numpy()
        bits = array.view(_DTYPES[_INTEGER_OF_WIDTH[array.itemsize]])
        return bits.numpy().view(dtypes.numpy_dtype(name))

    def to_host_all(self, arrays: Sequence[torch.Tensor]) -> list[np.ndarray]:
        return list(map(self.to_host, cuda.download_all(arrays)))

    def from_host(self, host: np.ndarray, device: str) -> torch.Tensor:
        if host.dtype.isbuiltin == 1:
            array = torch.from_numpy(host if host.flags.writeable else host_memory.unlocked(host))
        else:
            bits = host_memory.unlocked(host.view(_INTEGER_OF_WIDTH.get(host.itemsize, "int64")))
            array = torch.from_numpy(bits).view(_DTYPES[host.dtype.name])
        return array if device == "cpu" else cuda.upload(array, device)

    def from_host_all(self, hosts: Sequence[np.ndarray], device: str) -> list[torch.Tensor]:
        if set(map(_is_builtin_and_writable, hosts)) == {(1, True)}:
            tensors = list(map(torch.from_numpy, hosts))
        else:
            tensors = [self.from_host(each, "cpu") for each in hosts]
        return tensors if device == "cpu" else cuda.upload_all(tensors, device)

    def packed(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        return private.flattened(arrays) if len(arrays) > 1 else arrays[0].flatten().clone()

    def unpacked(self, flat: torch.Tensor, shapes: Sequence[Shape]) -> list[torch.Tensor]:
        parts = torch.split_with_sizes_copy(flat, list(map(math.prod, shapes)))  # in one kernel
        # Resized, since autograd restricts the writes to a view.
        return [part.resize_(shape) for part, shape in zip(parts, shapes, strict=True)]

    def copy_all(self, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
        private.copy_each(list(targets), list(sources))

    def compact(self, array: torch.Tensor) -> bool:
        return host_memory.is_compact(array.shape, array.stride(), 1, array.data_ptr())

    def from_dlpack(self, array: torch.Tensor) -> torch.Tensor:
        return torch.from_dlpack(array)

    def memory(self, array: torch.Tensor) -> Any:
        return array.untyped_storage()

    def cast(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        if private.is_zero_tensor(array):
            array = self.clone(array)
        if dtype == "float8_e4m3fn":
            # torch would clamp, and so hide the overflow that every other library shows as NaN.
            array = array.float()
            array = torch.where(array.abs() > _E4M3FN_OVERFLOW, torch.nan, array)
        return array.to(_DTYPES[dtype])

    def clone(self, array: torch.Tensor) -> torch.Tensor:
        if private.is_zero_tensor(array):
            return torch.zeros(array.shape, dtype=array.dtype, device=array.device)
        return array.clone(memory_format=torch.contiguous_format)

    def to_device(self, array: torch.Tensor, device: str) -> torch.Tensor:
        if array.is_cpu:
            return cuda.upload(array, device)
        return cuda.download(array) if device == "cpu" else array.to(device)

    def finish(self, array: torch.Tensor) -> None:
        if array.is_cuda:
            torch.cuda.current_stream(array.device).synchronize()

    def kernel(self, name: str) -> Callable[..., Any] | None:
        return getattr(torch.special, name, None) or getattr(torch, name, None)

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def strides(self, array: torch.Tensor) -> tuple[int, ...]:
        return tuple(stride * array.itemsize for stride in array.stride())

    def strided(
        self, whole: torch.Tensor, offset: int, shape: Shape, strides: tuple[int, ...]
    ) -> torch.Tensor:
        return whole.as_strided(shape, strides, whole.storage_offset() + max(offset, 0))

    def add_at(
        self, array: torch.Tensor, indices: tuple[torch.Tensor, ...], values: torch.Tensor
    ) -> torch.Tensor:
        return array.index_put_(indices, values, accumulate=True)

    def placed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def outside_autocast(*args: Any, **kwargs: Any) -> Any:
            if not private.any_autocast():
                return forward(*args, **kwargs)
            with private.no_autocast():  # the tape has its own, which its rules know about
                return forward(*args, **kwargs)

        return outside_autocast

    def guard(self, array: torch.Tensor) -> Guard | None:
        if array.is_inference() or watch.is_transient(array):
            return None
        return watch.watching(array, watch.LentWatch)

    def edit_mark(self, array: torch.Tensor, *, thorough: bool) -> Hashable:
        return edits.mark(array, thorough)

    def backup(self, array: torch.Tensor, *, thorough: bool) -> torch.Tensor | None:
        return edits.backup(array)

    def overwrite(self, array: torch.Tensor, backup: torch.Tensor) -> None:
        array.data.copy_(backup)

    def weight_keys(self, arrays: Sequence[torch.Tensor]) -> dict[int, Hashable]:
        if torch.nn.Parameter not in map(type, arrays):
            return {}
        positions = [i for i, cls in enumerate(map(type, arrays)) if cls is torch.nn.Parameter]
        weights = list(map(arrays.__getitem__, positions))
        layouts = map(torch.Tensor.stride, weights), map(_shape_and_dtype, weights)
        keys = zip(map(torch.Tensor.data_ptr, weights), *layouts, strict=True)
        return dict(zip(positions, keys, strict=True))

    def held_anyway(self, array: torch.Tensor) -> bool:
        return watch.held_anyway(array)

    def buffer(self, array: torch.Tensor) -> tuple[int, int]:
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def checkpointing(self, strategy: str) -> AbstractContextManager[Any]:
        from gradbridge.adapters._torch.checkpointing import blocks

        return blocks.block()

    def memory_budget(
        self, model: object, nbytes: int | None, compress: bool, offload: bool
    ) -> BudgetPlan | None:
        if not isinstance(model, torch.nn.Module):
            return None
        from gradbridge.adapters._torch.budget import plan, techniques

        return plan.MemoryPlan(model, nbytes, techniques.PackingOptions(compress, offload))

    def offer(self, array: torch.Tensor, remake: Callable[[], Any], nbytes: int) -> None:
        from gradbridge.adapters._torch.checkpointing import blocks

        blocks.offer(array, remake, nbytes)

    def detach(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach()

    def peek(self, array: torch.Tensor) -> np.ndarray | None:
        if watch.is_transient(array):
            return None
        try:
            plain = array.detach() if array.requires_grad and torch.is_grad_enabled() else array
            view = plain.numpy()  # first, since it refuses a fake tensor without a warning
            return view if array.data_ptr() or not view.size else None
        except (TypeError, RuntimeError):
            return None

    def peek_all(self, arrays: Sequence[torch.Tensor]) -> list[np.ndarray | None]:
        try:
            if all(map(_is_cpu, arrays)) and not watch.any_is_transient():
                views = list(map(_numpy, arrays))
                addresses = list(map(torch.Tensor.data_ptr, arrays))
                if all(addresses):
                    return views
                # An empty tensor has none, and nor have some gradients of zeros.
                if not any(map(_size, itertools.compress(views, map(operator.not_, addresses)))):
                    return views
        except (AttributeError, TypeError, RuntimeError):  # one of them is unusual
            pass
        return super().peek_all(arrays)

    def ranks(self, group: Any) -> Any:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        from gradbridge.adapters._torch.ranks import TorchRanks

        return TorchRanks(group)

    def guest(self) -> Guest:
        from gradbridge.adapters._torch.guest import TorchGuest

        return TorchGuest(self)

    def host(self) -> Host:
        from gradbridge.adapters._torch.host import TorchHost

        return TorchHost(self)

    def models(self) -> Any:
        from gradbridge.adapters._torch.models import TorchModels

        return TorchModels()

    def autocast(self, dtype: str | None, undo: Undo) -> None:
        autocast.start(self._kinds, None if dtype is None else _DTYPES[dtype], undo)

    def open_checkpoints(self) -> list[object]:
        return private.open_checkpoints()

    def rerun_under(self, checkpoint: object, block: AbstractContextManager[None]) -> bool:
        return autocast.rerun_under(checkpoint, block, self._kinds)

    @functools.cached_property
    def _kinds(self) -> list[str]:
        return list(dict.fromkeys(device.partition(":")[0] for device in self._devices))

    def watch_layers(self, model: object, listener: Listener, undo: Undo) -> bool:
        from gradbridge.adapters._torch import layers

        if is_module := isinstance(model, torch.nn.Module):
            layers.watch(model, listener, undo)
        return is_module

    def move_natively(self, array: torch.Tensor, device: str, dtype: str) -> torch.Tensor:
        found = self.dtype_of(array)
        if not array.is_cpu or device != "cpu":
            handover.refuse_under_capture(self, self, self.device_of(array), device, waits=False)
        if found != dtype and "float8_e4m3fn" in (found, dtype):
            return _CheckedCast.apply(array, self, dtype).to(device)
        if dtypes.ITEMSIZE[dtype] > dtypes.ITEMSIZE[found]:
            return array.to(device).to(_DTYPES[dtype])  # the narrower dtype travels
        return array.to(_DTYPES[dtype]).to(device)


class _CheckedCast(torch.autograd.Function):
    """`TorchAdapter.cast` in both directions, where torch's own cast would clamp."""

    generate_vmap_rule = True

    @staticmethod
    def forward(array: torch.Tensor, adapter: TorchAdapter, dtype: str) -> Any:
        return adapter.cast(array, dtype)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        array, ctx.adapter, _ = inputs
        ctx.origin = _NAMES[array.dtype]

    @staticmethod
    def backward(ctx: Context, grad: torch.Tensor) -> tuple[Any, None, None]:
        return _CheckedCast.apply(grad, ctx.adapter, ctx.origin), None, None


def _without_dense_values(array: torch.Tensor) -> str | None:
    if array.is_nested:
        return "A nested tensor has no single shape. Pad it with to_padded_tensor, or unbind it."
    if array.layout is not torch.strided:
        return (
            f"A tensor of layout {array.layout} has no dense values. COO, CSR, CSC and BSR tensors "
            "cross in gb.convert, bridges, gb.wrap and gb.grad; change any other with to_sparse()."
        )
    if array.is_meta:
        return "A meta tensor has no values. Materialise it on a real device first."
    if array.is_quantized:
        return "A quantized tensor would lose its scale. Call dequantize() first."
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if isinstance(array, private.FakeTensor):
            return (
                "A FakeTensor has no values. A wrapped function that fills a library's cache from "
                "its arguments leaves one there in the trial that finds its shapes. Clear that "
                "cache, and call the function once before it is traced, or pass out_shapes=."
            )
        return (
            f"A {type(array).__name__} has no plain memory of its own. Pass the ordinary tensor "
            "behind it, such as full_tensor() or to_local() of a DTensor."
        )
    if (
        array.untyped_storage().nbytes() == 0
        and array.numel()
        and not private.is_zero_tensor(array)
    ):
        return "This tensor's memory has been freed. Pass it while it is gathered or allocated."
    return None
