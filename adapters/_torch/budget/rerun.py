"""Dropping what autograd saves in a module call, and running the call again when backward asks.

`torch.utils.checkpoint` does the same, but must be chosen before the call, and repeats its side
effects. Here the tensors are dropped after the call, when its size and its writes are known.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget.ambient import Ambient
from gradbridge.adapters._torch.budget.state import Arguments, CallState

Forward = Callable[..., Any]
_swapping = threading.RLock()  # a second run swaps attributes that other calls may share


class SavedSlot:
    """What autograd keeps in place of a tensor."""

    __slots__ = ("__weakref__", "kind", "rerun", "tensor", "version")

    def __init__(self, alias: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = alias
        self.kind, self.version = _kind_of(alias), private.version(alias)
        self.rerun: Rerun | None = None

    def read(self) -> torch.Tensor:
        if self.tensor is None and self.rerun is not None:
            self.rerun.refill()
        tensor: Any = self.tensor
        if private.version(tensor) != self.version:  # hooks turn torch's own check off
            raise BridgeRuntimeError(
                f"A tensor that backward needs ({self.kind[0]}, {self.kind[1]}) has been modified "
                "by an inplace operation. Make the change after backward, or on a clone()."
            )
        if self.rerun is not None and _graph_is_kept():
            self.tensor = None
        return tensor


def _kind_of(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size | None]:
    return tensor.dtype, None if tensor.is_nested else tensor.shape


def _graph_is_kept() -> bool:
    return private.current_graph_task_id() < 0 or private.graph_task_keeps_graph()


def start_hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any], undo: Undo) -> None:
    """Install saved-tensor hooks, as a part of a `Block`."""

    def end() -> None:
        if (hooks := private.top_hooks(True)) is not None and hooks[0] == pack:
            private.pop_hooks()

    undo.append(end)
    private.push_hooks(pack, unpack)


class _Refilled(Exception):
    """Ends a second run at its last saved tensor. Often that spares its last matmul."""


class Rerun:
    """A module call that can be repeated. It is made just before the call."""

    def __init__(
        self,
        name: str,
        forward: Forward,
        modules: Sequence[nn.Module],
        arguments: Arguments,
        device: torch.device,
    ) -> None:
        self._name, self.forward = name, forward
        self._slots: Sequence[weakref.ref[SavedSlot]] = ()
        self.ambient = Ambient(device)
        with private.unobserved():
            self.state = CallState(modules, *arguments)

    def seal(self) -> bool:
        """At the end of the call. False if it turned out not to be repeatable."""
        with private.unobserved():
            self.ambient.forget_unused_generators()
            return self.state.seal()

    def take_over(self, slots: Iterable[weakref.ref[SavedSlot]]) -> None:
        """Empty the slots of the call, which keep this object alive from now on."""
        self._slots = list(slots)
        for reference in self._slots:
            if (slot := reference()) is not None:
                slot.tensor, slot.rerun = None, self

    def restored(self, *, last: bool = False) -> Block[Arguments]:
        """A block in which everything is as it was when the call began. It gives the arguments."""
        return Block(functools.partial(self._restore, last))

    def _restore(self, last: bool, undo: Undo) -> Arguments:
        self.ambient.restore(undo)
        arguments = self.state.restore(undo, last=last)
        if last:
            del self.state  # now, so that no kernel has to copy what the snapshots share
        return arguments

    def refill(self) -> None:
        slots = iter(self._slots)
        left = len(self._slots)

        @private.never_compiled
        def pack(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal left
            alias = tensor.detach()
            if left and (slot := next(slots)()) is not None:
                if slot.kind != (kind := _kind_of(alias)):
                    raise self._changed(f"it saved {kind} where it had saved {slot.kind}")
                slot.tensor, slot.version = alias, private.version(alias)
            if not (left := max(left - 1, 0)):
                raise _Refilled
            return alias

        hooks = Block(functools.partial(start_hooks, pack, _as_it_is))
        with _swapping, self.restored(last=not _graph_is_kept()) as (args, kwargs), hooks:
            try:
                self.forward(*args, **kwargs)
            except Exception:
                if left:  # otherwise it is `_Refilled`, which TorchScript wraps in an error
                    raise
        if left:
            raise self._changed("it saved fewer tensors")

    def _changed(self, how: str) -> BridgeRuntimeError:
        return BridgeRuntimeError(
            f"gb.memory_budget ran {self._name} again in backward, and {how}. It depends on "
            "something that has changed since forward, other than its arguments and attributes. "
            "Keep that global or closure the same until backward, or pass it as an argument."
        )


@private.never_compiled
def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


private.never_compiled(SavedSlot.read)
