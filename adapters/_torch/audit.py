"""A trial run of a torch function, which finds its output shapes and what else it does."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.draws import Draws
from gradbridge.adapters._torch.operators import info_for
from gradbridge.adapters._torch.types import Operator


class Audit(Draws):
    """Notes writes to the arguments, and stops any to a tensor that outlives the call."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.restart(0)
        self.wrote = False
        self._inputs = weakref.WeakSet(each.untyped_storage() for each in inputs)
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()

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
        if info is not None or op is torch.ops.aten.lift_fresh.default:
            made = result if isinstance(result, tuple | list) else [result]
            dense = (x for x in made if isinstance(x, torch.Tensor) and private.has_storage(x))
            self._made.update(each.untyped_storage() for each in dense)
        return result

    def _before_write(self, tensor: torch.Tensor) -> None:
        if not private.has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        if storage in self._inputs:
            self.wrote = True
        elif storage not in self._made:
            raise BridgeRuntimeError(
                "The wrapped function writes to a tensor that it was not given, as BatchNorm does "
                "to its statistics. Here it may run any number of times, so it must be pure. Use "
                "gb.wrap_module, which returns a module's new buffers, or call eval() on it."
            )


def _only_reads_statistics(name: str, args: Sequence[Any]) -> bool:
    return name.endswith("batch_norm") and len(args) > 5 and args[5] is False
