"""Whether a tensor's memory still holds what it held, and whether it will go on holding it."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradbridge.adapters._errors import BridgeRuntimeError
from gradbridge.adapters._torch import private

# Fused optimizers write parameters without bumping their version, so their steps are counted here.
_fused_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _count_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        if group.get("fused"):
            for parameter in group["params"]:
                if parameter.untyped_storage() in _fused_steps:
                    _fused_steps[parameter.untyped_storage()] += 1


@functools.cache
def _hear_optimizers() -> None:
    register_optimizer_step_pre_hook(_count_step)


class Watch:
    """Notices an in-place write to a tensor, by an op or by an optimizer."""

    __slots__ = ("_state", "_tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        _hear_optimizers()
        self._tensor = tensor.detach()  # shares the version counter, and pins no graph
        _fused_steps.setdefault(tensor.untyped_storage(), 0)
        self._state = self._read()

    def _read(self) -> tuple[int, int]:
        return private.version(self._tensor), _fused_steps[self._tensor.untyped_storage()]

    def check(self) -> None:
        if self._read() != self._state:
            raise BridgeRuntimeError(
                f"A torch tensor of shape {tuple(self._tensor.shape)} was changed in place while "
                "gradbridge still needed its earlier values. Make the change (or the optimizer "
                "step) after backward, or pass in a clone()."
            )


def held_anyway(tensor: torch.Tensor) -> bool:
    """Whether the memory outlives backward whatever we do, so that pinning it costs nothing."""
    owner = private.base(tensor)
    return isinstance(owner, torch.nn.Parameter) or (owner.is_leaf and owner.requires_grad)


def is_transient(tensor: torch.Tensor) -> bool:
    """Whether the owner frees the memory under a live tensor, so that it must not be shared."""
    return False
