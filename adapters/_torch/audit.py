"""A trial run of a torch function, which finds its output shapes and what else it does."""

import logging
import threading
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.draws import Draws
from gradbridge.adapters._torch.operators import info_for
from gradbridge.adapters._torch.types import Operator


class Audit(Draws):
    """Notes writes to the arguments, and stops any to a tensor that outlives the call.

    With `notes`, it also writes down each operator with its arguments.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], notes: list[object] | None = None) -> None:
        super().__init__()
        self.restart(0)
        self.wrote, self.nbytes, self._notes = False, 0, notes
        self._inputs = weakref.WeakSet(each.untyped_storage() for each in inputs)
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._checksums: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._raw: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # given to `set_`
        self._count, self._thread = 0, threading.get_ident()
        for each in inputs:
            self._number(each)

    def __enter__(self) -> "Audit":
        private.FAKE_TENSOR_LOG.addFilter(self._is_another_threads)
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        private.FAKE_TENSOR_LOG.removeFilter(self._is_another_threads)
        super().__exit__(*error)

    def _is_another_threads(self, record: logging.LogRecord) -> bool:
        """torch logs an op that fails without values as an error, but we then try it with some."""
        return record.thread != self._thread

    def kept_inputs(self) -> bool:
        """Whether the memory of an input is still held by anyone."""
        return bool(self._inputs)

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, info = kwargs or {}, info_for(op)
        if info is not None and info.writes and not _only_reads_statistics(info.name, args):
            for tensor in info.written(args, kwargs):
                self._before_write(tensor)
        computes = info is not None or op is torch.ops.aten.lift_fresh.default
        if computes:
            self.note(op, [args, *kwargs.items()])
        if self._raw and op is torch.ops.aten.copy_.default and self._is_raw(args[1]):
            self.note("copied", [_checksum(args[1])])
        result = self.run(op, args, kwargs)
        if computes:
            for each in result if isinstance(result, tuple | list) else [result]:
                if isinstance(each, torch.Tensor) and private.has_storage(each):
                    self._number(each)
        return result

    def note(self, what: object, values: Sequence[object]) -> None:
        if self._notes is not None:
            self._notes.append((what, self._described(values)))

    def _is_raw(self, value: object) -> bool:
        has_storage = isinstance(value, torch.Tensor) and private.has_storage(value)
        return has_storage and value.untyped_storage() in self._raw  # type: ignore[attr-defined]

    def _number(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._numbers:
            self._numbers[storage] = self._count = self._count + 1
            self.nbytes += storage.nbytes()

    def _described(self, value: object) -> object:
        """A tensor of the trial goes by its number, and one from outside by its values."""
        if isinstance(value, tuple | list):
            return list(map(self._described, value))
        if isinstance(value, torch.UntypedStorage):  # as in a deep copy, it may not be filled yet
            self._raw.add(value)
            return value.nbytes()
        if not isinstance(value, torch.Tensor):
            return repr(value)
        if not private.has_storage(value) or value.is_nested:
            return [self._described(each) for each in private.inner_tensors(value)]
        storage = value.untyped_storage()
        view = value.dtype, value.shape, value.stride(), value.storage_offset(), value.is_conj()
        if storage in self._numbers:
            return self._numbers[storage], view
        if isinstance(owner := private.base(value), torch.nn.Parameter):  # too many to read
            return id(owner), private.version(owner), view
        known = self._checksums.setdefault(storage, {})
        return known.get(view) or known.setdefault(view, (_checksum(value), view[:2]))

    def _before_write(self, tensor: torch.Tensor) -> None:
        if not private.has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        if storage in self._inputs:
            self.wrote = True
        elif storage not in self._numbers:
            raise BridgeRuntimeError(
                "The wrapped function writes to a tensor that it was not given, as BatchNorm does "
                "to its statistics. Here it may run any number of times, so it must be pure. Use "
                "gb.wrap_module with such state in buffers, which it returns, or call eval()."
            )


def _checksum(tensor: torch.Tensor) -> int | None:
    if tensor.is_meta or type(tensor) is not torch.Tensor:
        return None
    with private.no_tracing():
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor.detach())
        return zlib.crc32(flat.view(torch.uint8).numpy())


def _only_reads_statistics(name: str, args: Sequence[Any]) -> bool:
    return name.endswith("batch_norm") and len(args) > 5 and args[5] is False
