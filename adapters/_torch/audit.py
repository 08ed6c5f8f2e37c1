"""Watching a trial run of a torch function, for what it writes, keeps, draws and allocates."""

import logging
import threading
import weakref
from collections.abc import Sequence
from contextvars import ContextVar

import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.draws import Draws
from gradbridge.adapters._torch.operators import info_for
from gradbridge.adapters._torch.types import Operator

# True while a trial runs on made-up values, because the real arguments are not known yet.
ON_STAND_INS = ContextVar("gradbridge stand-ins", default=False)
# True while `apply` runs, if a trial without values has shown that it only reads its arguments.
ONLY_READS = ContextVar("gradbridge only reads", default=False)


class Audit(Draws):
    """A dispatch mode that notes writes to the inputs, and refuses writes to any older tensor.

    Attributes:
        wrote: Whether the function wrote to an input.
        nbytes: The size of the inputs and of all that the function allocated.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.draw_from(0)
        self.wrote, self._thread = False, threading.get_ident()
        self._inputs = weakref.WeakSet(each.untyped_storage() for each in inputs)
        self._owned = weakref.WeakSet(self._inputs)  # the inputs, and later each allocation
        self.nbytes = sum(each.nbytes() for each in self._owned)

    def __enter__(self) -> "Audit":
        private.FAKE_TENSOR_LOG.addFilter(self._is_from_another_thread)
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        private.FAKE_TENSOR_LOG.removeFilter(self._is_from_another_thread)
        super().__exit__(*error)

    def _is_from_another_thread(self, record: logging.LogRecord) -> bool:
        """Filter out torch's log of an op that fails on fake tensors, since we then retry."""
        return record.thread != self._thread

    def kept_inputs(self) -> bool:
        """Whether an input's storage is still alive, after the caller has dropped the inputs."""
        return bool(self._inputs)

    def __torch_dispatch__(
        self,
        op: Operator,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs, info = kwargs or {}, info_for(op)
        if info is not None and info.writes and not _only_reads_statistics(info.name, args):
            for tensor in info.written(args, kwargs):
                self._before_write(tensor)
        result = self.run(op, args, kwargs)
        # `torch.tensor` ends in `lift_fresh`, which is declared as a view but has new storage.
        if info is not None or op is torch.ops.aten.lift_fresh.default:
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


def _only_reads_statistics(name: str, args: Sequence[object]) -> bool:
    """Whether this is a batch norm whose sixth argument, `training`, is False."""
    return name.endswith("batch_norm") and len(args) > 5 and args[5] is False
