"""Detecting writes to a tensor that backward will read, and telling weights from activations.

A tensor is *transient* if its memory will be freed and refilled before backward, as FSDP does with
the weights that it gathers.
"""

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private

FSDP = "torch.distributed.fsdp"  # until this is imported, no tensor is transient


class _Steps:
    """Counts optimizer steps, as fused ones and those that write through `.data` bump no version.

    A step writes the parameters that have a gradient. It may clear them, and so may its hooks, so
    they are looked at before it as well as after it.
    """

    def __init__(self) -> None:
        self.count = 0
        self.last: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self.last = weakref.WeakKeyDictionary()  # the count after the last step that wrote each
        self._due: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()
        self._hooks: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        register_optimizer_step_pre_hook(self._before_hooks)
        register_optimizer_step_post_hook(self._after_hooks)

    def _before_hooks(self, optimizer: Optimizer, *_: object) -> None:
        """Add `_before_step` as the optimizer's last hook, as the others may make gradients."""
        if optimizer not in self._hooks:
            self._hooks[optimizer] = optimizer.register_step_pre_hook(self._before_step)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        """Note the parameters that the step is going to write."""
        closure = any(map(callable, (*args[1:], *kwargs.values())))  # it may make any gradient
        self._due.setdefault(optimizer, set()).update(
            id(each)
            for each in _parameters(optimizer)
            if each.grad is not None or (closure and each.requires_grad)
        )

    def _after_hooks(self, optimizer: Optimizer, *_: object) -> None:
        if hook := self._hooks.pop(optimizer, None):
            hook.remove()
        due = self._due.pop(optimizer, ())
        self.count += 1
        for each in _parameters(optimizer):
            if (id(each) in due or each.grad is not None) and private.has_storage(each):
                self.last[each.untyped_storage()] = self.count


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


_steps = functools.cache(_Steps)


class Watch:
    """Holds a tensor's memory, and notices an in-place write to it by an op or an optimizer."""

    __slots__ = ("_nbytes", "_step", "_version", "storage", "tensor")

    def __init__(self, alias: torch.Tensor, storage: torch.UntypedStorage | None) -> None:
        self.tensor, self.storage, self._version = alias, storage, private.version(alias)
        if storage is not None:
            self._nbytes, self._step = storage.nbytes(), _steps().count

    def intact(self) -> bool:
        if private.version(self.tensor) != self._version:
            return False
        if (storage := self.storage) is None:
            return True
        steps = _steps()
        return storage.nbytes() == self._nbytes and (
            steps.count == self._step or steps.last.get(storage, 0) <= self._step
        )

    def check(self) -> None:
        if not self.intact():
            raise _changed(self.tensor)


class LentWatch(Watch):
    """A `Watch` on memory that another library views by its address.

    `share_memory_()` moves a storage and frees its old memory, even under such a view.
    """

    __slots__ = ("_was_shared",)

    def __init__(self, alias: torch.Tensor, storage: torch.UntypedStorage | None) -> None:
        super().__init__(alias, storage)
        self._was_shared = storage is None or storage.is_shared()

    def check(self) -> None:
        super().check()
        if not self._was_shared and self.storage is not None and self.storage.is_shared():
            raise _moved(self.tensor)


class Weights:
    """Notices a write to any of many parameters, for far less than a `Watch` on each costs."""

    __slots__ = ("_step", "_tensors", "_versions")

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        found = [x for x in tensors if type(x) is torch.nn.Parameter and not x.is_inference()]
        self._tensors = [x for x in found if not is_transient(x)] if any_is_transient() else found
        self._versions, self._step = list(map(private.version, self._tensors)), _steps().count

    def check(self) -> None:
        steps, versions = _steps(), list(map(private.version, self._tensors))
        if versions == self._versions and steps.count == self._step:
            return
        for tensor, before, now in zip(self._tensors, self._versions, versions, strict=True):
            last = steps.last.get(tensor.untyped_storage(), 0) if private.has_storage(tensor) else 0
            if before != now or last > self._step:
                raise _changed(tensor)


def _changed(tensor: torch.Tensor) -> BridgeRuntimeError:
    shape = "" if tensor.is_nested else f" of shape {tuple(tensor.shape)}"
    return BridgeRuntimeError(
        f"A torch tensor{shape} was changed in place while gradbridge still needed its earlier "
        "values. Make the change (or the optimizer step) after backward, or pass in a clone()."
    )


def _moved(tensor: torch.Tensor) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"A torch tensor of shape {tuple(tensor.shape)} was moved to shared memory, by "
        "share_memory_() or a multiprocessing queue, while gradbridge still needed its old memory. "
        "Share it before the forward or after backward, or share a clone()."
    )


def watching(tensor: torch.Tensor, kind: type[Watch] = Watch) -> Watch:
    """A `Watch` on any kind of tensor, which does not keep the tensor's graph alive."""
    storage = tensor.untyped_storage() if private.has_storage(tensor) else None
    return kind(private.alias(tensor), storage)


_exported: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
is_exported = _exported.__contains__


def note_export(tensor: torch.Tensor) -> None:
    """Remember that another library may view this GPU memory, so that it must keep its address.

    Host memory needs no note: it leaves as a NumPy view, which makes its storage unresizable.
    """
    if not tensor.is_cpu:
        _exported.add(tensor.untyped_storage())


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a parameter or another trained leaf, or a view of one."""
    owner = private.base(tensor)
    return owner.is_leaf and (owner.requires_grad or isinstance(owner, torch.nn.Parameter))


def held_anyway(tensor: torch.Tensor) -> bool:
    """Whether the memory outlives backward whatever we do, so that pinning it costs nothing."""
    return is_weight(tensor) and not is_transient(tensor)


def any_is_transient() -> bool:
    """Whether `is_transient` can be true of any tensor."""
    return FSDP in sys.modules and torch.distributed.is_initialized()


def is_transient(tensor: torch.Tensor) -> bool:
    """Whether the owner frees the memory under a live tensor, so that it must not be shared.

    FSDP does so to the parameters that it gathers for one module's forward or backward.
    """
    if not any_is_transient():
        return False
    if private.flattened_by_fsdp(tensor):
        return True
    if not private.base(tensor).is_leaf or not private.has_storage(tensor):
        return False  # an activation, which spares most tensors the search
    storage = tensor.untyped_storage()
    return any(buffer.untyped_storage() is storage for buffer in private.gathered_by_fsdp())
