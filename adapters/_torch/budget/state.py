"""What a module call began with: its arguments, and its modules' attributes and weights.

A second run works on a copy of all that. So it reads what the first run read, and whatever it
updates is thrown away, be it BatchNorm's statistics or a cache of keys and values.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._saving.packed import Packed
from gradbridge.adapters._saving.policy import Policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget.copies import (
    ARGUMENT_DEPTH,
    ATOMS,
    ATTRIBUTE_DEPTH,
    MODULE_INTERNALS,
    Copier,
)
from gradbridge.adapters._torch.budget.sites import Arguments
from gradbridge.adapters._torch.checkpointing import packing, snapshots
from gradbridge.adapters._torch.checkpointing.memory import (
    WatchedMemory,
    layout_of,
    plain_storage,
    viewed,
)
from gradbridge.adapters._torch.watch import is_transient, watching

_TABLES = *private.MODULE_MEMBERS, *private.FORWARD_HOOKS, *private.HOOK_OPTIONS
_PARAMETERS, _BUFFERS, _ = private.MODULE_MEMBERS


class FrozenTensor:
    """A tensor's values, out of reach of later writes. It refers to no graph.

    A small tensor that `may_be_written` by the call, such as a running mean, is copied before the
    call. Any other gets a copy-on-write snapshot after the call.
    """

    __slots__ = ("_layout", "_memory", "_packed", "_requires_grad", "copied")

    def __init__(self, tensor: torch.Tensor, *, may_be_written: bool = False) -> None:
        self._requires_grad = tensor.requires_grad
        self._packed: Packed | None = None
        storage = plain_storage(tensor) if may_be_written else None
        copy = None if storage is None else snapshots.copy_if_small(tensor, storage)
        self.copied = copy is not None
        if copy is not None:
            self._memory: WatchedMemory = copy

    def take_snapshot(self, tensor: torch.Tensor) -> None:
        """Take the snapshot, which must wait until the call has ended.

        Some kernels ask for a writable pointer only to read, as compiled ones do. While a snapshot
        shares the memory, that makes torch copy it.
        """
        if not self.copied:
            memory = None
            if (storage := plain_storage(tensor)) is not None:
                memory = snapshots.take(tensor, storage, ())
            # Any other tensor is watched, so that a write to it raises in backward.
            self._memory = memory or WatchedMemory(private.alias(tensor), watching(tensor).storage)

    def pack(self, policy: Policy) -> Packed | None:
        """Compress or offload the values, if they are worth it."""
        if self._requires_grad and (packed := packing.packed_input(self._memory, policy)):
            self._packed, self._layout = packed, layout_of(self._memory.tensor)
            del self._memory
        return self._packed

    def thaw(self) -> torch.Tensor:
        """A new leaf with the frozen values."""
        if self._packed is not None:
            tensor = viewed(self._packed.read(), self._layout)
        elif isinstance(self._memory, snapshots.StorageSnapshot):
            tensor = self._memory.read_original()
        else:
            tensor = self._memory.read()
        tensor = tensor.clone() if self.copied else tensor.detach()
        return tensor.requires_grad_(self._requires_grad)


class CallState:
    """Copies of what a call begins with. Make it before the call, and `finish` it after."""

    def __init__(self, modules: Sequence[nn.Module], arguments: Arguments) -> None:
        self._modules, (args, kwargs) = modules, arguments
        self._frozen: list[tuple[torch.Tensor, FrozenTensor]] = []  # until the call has ended
        self._in_attributes = False
        copier = Copier(torch.Tensor, self._freeze)
        self._arguments: Arguments = (
            tuple([copier.copy(each, ARGUMENT_DEPTH) for each in args]),
            {name: copier.copy(each, ARGUMENT_DEPTH) for name, each in kwargs.items()},
        )
        self._in_attributes, replaced_count = True, copier.end_part()
        self._attributes = [_copy_attributes(vars(each), copier) for each in modules]
        # If the attributes hold no tensor and share nothing with the arguments, the last rerun can
        # use them as they are.
        self._attributes_are_plain = copier.replaced_count == replaced_count
        # The first module's own hooks run around its call, and so are no part of a rerun.
        tables = (each[name] for each in self._attributes[1:] for name in private.FORWARD_HOOKS)
        self._uncopied = copier.uncopied + [x for table in tables if table for x in table.values()]
        self._weights = [
            (owner, name, weight)
            for each in self._attributes
            if (owner := each[_PARAMETERS])
            for name, weight in owner.items()
            if weight is not None and not is_transient(weight)
        ]
        self._unwritten = self.shared() + [weight for _, _, weight in self._weights]
        self._versions = list(map(private.version, self._unwritten))

    def _freeze(self, tensor: torch.Tensor) -> FrozenTensor | torch.Tensor:
        # FSDP frees a gathered weight and gathers it again in place. An inference tensor is fixed.
        if is_transient(tensor) or tensor.is_inference():
            return tensor
        is_buffer = self._in_attributes and not isinstance(tensor, nn.Parameter)
        self._frozen.append((tensor, FrozenTensor(tensor, may_be_written=is_buffer)))
        return self._frozen[-1][1]

    def pop_uncopied(self) -> list[object]:
        """What a rerun shares with the first run: hooks, functions and deeply nested objects."""
        uncopied, self._uncopied = self._uncopied, []
        return uncopied

    def shared(self) -> list[torch.Tensor]:
        """The tensors whose memory this keeps alive. The call must not write to them."""
        return [tensor for tensor, frozen in self._frozen if not frozen.copied]

    def copied(self) -> list[torch.Tensor]:
        """The tensors that the call is free to write."""
        return [tensor for tensor, frozen in self._frozen if frozen.copied]

    def finish(self) -> bool:
        """False if the call has written to an argument or a weight, and so cannot be repeated."""
        intact = list(map(private.version, self._unwritten)) == self._versions
        for tensor, frozen in self._frozen:
            frozen.take_snapshot(tensor)
        self._frozen, self._unwritten = [], []
        weights = [weight for _, _, weight in self._weights]
        self._snapshots = snapshots.WeightSnapshots(weights)
        pairs = zip(weights, self._snapshots.copies, strict=True)
        self._watches = [watching(weight) for weight, copy in pairs if copy is None]
        return intact

    def pack(self, policy: Policy) -> dict[int | str, Packed]:
        """Compress or offload the activations that the call was given, by position or keyword."""
        given = {x: at for at, x in by_place(*self._arguments).items() if type(x) is FrozenTensor}
        return {place: packed for x, place in given.items() if (packed := x.pack(policy))}

    def restore(self, undo: Undo, *, last: bool) -> Arguments:
        """Give the modules copies of their earlier attributes, until `undo` is run."""
        for watch in self._watches:
            watch.check()
        for (owner, name, weight), copy in zip(self._weights, self._snapshots.copies, strict=True):
            if copy is not None and private.address(copy) != private.address(weight):  # written
                owner[name] = copy.detach().requires_grad_(weight.requires_grad)
        copier = Copier(FrozenTensor, FrozenTensor.thaw)
        arguments, earlier = copier.copy(self._arguments, ARGUMENT_DEPTH), self._attributes
        if not (last and self._attributes_are_plain):
            earlier = [_copy_attributes(each, copier) for each in earlier]
        undo.append(
            functools.partial(_set_attributes, self._modules, list(map(vars, self._modules)))
        )
        _set_attributes(self._modules, earlier)
        return arguments


def by_place(args: Sequence[object], kwargs: dict[str, object]) -> dict[int | str, object]:
    """A call's arguments, by position or keyword."""
    return dict([*enumerate(args), *kwargs.items()])


def _set_attributes(modules: Sequence[nn.Module], attributes: Sequence[dict[str, Any]]) -> None:
    for module, own in zip(modules, attributes, strict=True):
        object.__setattr__(module, "__dict__", own)


def _copy_attributes(attributes: dict[str, Any], copier: Copier) -> dict[str, Any]:
    result = attributes.copy()
    for name in _TABLES:
        result[name] = attributes[name].copy()
    if attributes[_BUFFERS]:
        result[_BUFFERS] = copier.copy(attributes[_BUFFERS], 0)
    for name in itertools.filterfalse(MODULE_INTERNALS.__contains__, attributes):
        if type(value := attributes[name]) not in ATOMS:
            result[name] = copier.copy(value, ATTRIBUTE_DEPTH)
    return result
