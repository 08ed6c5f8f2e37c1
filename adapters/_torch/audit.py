"""A trial run of a torch function, which shows what it writes, keeps, draws and allocates."""

import logging
import threading
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.draws import Draws
from gradbridge.adapters._torch.operators import info_for
from gradbridge.adapters._torch.types import Operator

ON_STAND_INS = ContextVar("gradbridge stand-ins", default=False)  # a trial's values are made up


class Audit(Draws):
    """Notes writes to the arguments, and stops any to a tensor that outlives the call."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.draw_from(0)
        self.wrote, self._thread = False, threading.get_ident()
        self._inputs = weakref.WeakSet(each.untyped_storage() for each in inputs)
        self._owned = weakref.WeakSet(self._inputs)  # and all that the trial allocates
        self.nbytes = sum(each.nbytes() for each in self._owned)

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
        result = self.run(op, args, kwargs)
        if info is not None or op is torch.ops.aten.lift_fresh.default:  # which is no view
            for each in result if isinstance(result, tuple | list) else [result]:
                if isinstance(each, torch.Tensor) and private.has_storage(each):
                    self._allocated(each.untyped_storage())
        return result

    def _allocated(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._owned:
            self._owned.add(storage)
            self.nbytes += storage.nbytes()

    def _before_write(self, tensor: torch.Tensor) -> None:
        if not private.has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        if storage in self._inputs:
            self.wrote = True
        elif storage not in self._owned:
            raise BridgeRuntimeError(
                "The wrapped function writes to a tensor that it was not given, as BatchNorm does "
                "to its statistics. Here it may run any number of times, so it must be pure. Use "
                "gb.wrap_module with such state in buffers, which it returns, or call eval()."
            )


def _only_reads_statistics(name: str, args: Sequence[Any]) -> bool:
    return name.endswith("batch_norm") and len(args) > 5 and args[5] is False
