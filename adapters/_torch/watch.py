"""Whether a tensor's memory still holds what it held, and whether it will go on holding it."""

import functools
import sys
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private

FSDP = "torch.distributed.fsdp"  # until this is imported, no tensor is transient

# Fused optimizers, and those that write through `.data`, bump no version, so steps are counted
# here, for each watched storage.
_steps: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def _count_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            stepped = parameter.grad is not None and private.has_storage(parameter)
            if stepped and (count := _steps.get(parameter.untyped_storage())):
                count[0] += 1


@functools.cache
def _hear_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


class Watch:
    """Holds a tensor's memory, and notices an in-place write to it by an op or an optimizer."""

    __slots__ = ("_state", "_steps", "storage", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        _hear_optimizers()
        self.tensor = private.alias(tensor)  # pins no graph
        self.storage = tensor.untyped_storage() if private.has_storage(tensor) else None
        self._steps = [0] if self.storage is None else _steps.setdefault(self.storage, [0])
        self._state = self._read()

    def _read(self) -> tuple[int, int, int]:
        nbytes = 0 if self.storage is None else self.storage.nbytes()
        return private.version(self.tensor), self._steps[0], nbytes

    def intact(self) -> bool:
        return self._read() == self._state

    def check(self) -> None:
        if not self.intact():
            shape = "" if self.tensor.is_nested else f" of shape {tuple(self.tensor.shape)}"
            raise BridgeRuntimeError(
                f"A torch tensor{shape} was changed in place while gradbridge still needed its "
                "earlier values. Make the change (or the optimizer step) after backward, or pass "
                "in a clone()."
            )


def held_anyway(tensor: torch.Tensor) -> bool:
    """Whether the memory outlives backward whatever we do, so that pinning it costs nothing."""
    owner = private.base(tensor)
    trained = isinstance(owner, torch.nn.Parameter) or (owner.is_leaf and owner.requires_grad)
    return trained and not is_transient(tensor)


def is_transient(tensor: torch.Tensor) -> bool:
    """Whether the owner frees the memory under a live tensor, so that it must not be shared.

    FSDP does so to the parameters that it gathers for one module's forward or backward.
    """
    if FSDP not in sys.modules or not torch.distributed.is_initialized():
        return False
    if private.flattened_by_fsdp(tensor):
        return True
    if not private.base(tensor).is_leaf or not private.has_storage(tensor):
        return False  # an activation, which spares most tensors the search
    storage = tensor.untyped_storage()
    return any(buffer.untyped_storage() is storage for buffer in private.gathered_by_fsdp())
