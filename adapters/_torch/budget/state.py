"""What a module call began with: its arguments, and its modules' attributes and weights.

A second run works on a copy of all that. So it reads what the first run read, and whatever it
updates is thrown away, be it BatchNorm's statistics or a cache of keys and values.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._saving.packed import Packed
from gradbridge.adapters._saving.policy import Policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget.copies import ARGUMENT_DEPTH, ATOMS, ATTRIBUTE_DEPTH, Copier
from gradbridge.adapters._torch.checkpointing import packing, snapshots
from gradbridge.adapters._torch.checkpointing.memory import Memory, layout_of, plain_storage, viewed
from gradbridge.adapters._torch.watch import is_transient, watching

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# What every module has, and no forward changes: its dicts of hooks.
_MACHINERY = frozenset(vars(nn.Module())) - set(private.MODULE_MEMBERS) | {"forward"}
_PARAMETERS, _BUFFERS, _MODULES = private.MODULE_MEMBERS


class FrozenTensor:
    """A tensor's values, out of reach of later writes. Once it is sealed, it pins no graph."""

    __slots__ = ("_layout", "_memory", "_packed", "_requires_grad", "copied")

    def __init__(self, tensor: torch.Tensor, *, may_be_written: bool = False) -> None:
        self._requires_grad = tensor.requires_grad
        self._packed: Packed | None = None
        storage = plain_storage(tensor) if may_be_written else None
        copy = None if storage is None else snapshots.copy_if_small(tensor, storage)
        self.copied = copy is not None
        if copy is not None:
            self._memory: Memory = copy

    def seal(self, tensor: torch.Tensor) -> "FrozenTensor":
        """Take the snapshot, after the call.

        Some kernels ask for a writable pointer only to read, as compiled ones do. While a snapshot
        shares the memory, that makes torch copy it.
        """
        if not self.copied:
            memory = None
            if (storage := plain_storage(tensor)) is not None:
                memory = snapshots.take(tensor, storage, ())
            # Any other tensor is watched, so that a write to it raises in backward.
            self._memory = memory or Memory(private.alias(tensor), watching(tensor).storage)
        return self

    def pack(self, policy: Policy) -> Packed | None:
        """Compress or offload the values, if they are worth it."""
        if self._requires_grad and (packed := packing.packed_input(self._memory, policy)):
            self._packed, self._layout = packed, layout_of(self._memory.tensor)
            del self._memory
        return self._packed

    def differs_from(self, original: torch.Tensor) -> bool:
        """Whether the original may have been written. Raises if its earlier values are lost."""
        kept = self._memory.read()
        if not isinstance(self._memory, snapshots.StorageSnapshot):
            return self._memory.storage is None and plain_storage(kept) is not None
        return private.address(kept) != private.address(original)

    def thaw(self) -> torch.Tensor:
        if self._packed is not None:
            tensor = viewed(self._packed.read(), self._layout)
        elif isinstance(self._memory, snapshots.StorageSnapshot):
            tensor = self._memory.read_original()
        else:
            tensor = self._memory.read()
        tensor = tensor.clone() if self.copied else tensor.detach()
        return tensor.requires_grad_(self._requires_grad)


class CallState:
    """Made when a call starts, and completed by `seal` when it has ended."""

    def __init__(self, modules: Sequence[nn.Module], args: Any, kwargs: dict[str, Any]) -> None:
        self._modules = modules
        self._frozen: list[tuple[torch.Tensor, FrozenTensor]] = []  # until the call has ended
        self._weights: list[tuple[dict[str, Any], str, FrozenTensor]] = []
        self._in_attributes = False
        copier = Copier(torch.Tensor, self._freeze)
        self._arguments: Arguments = (
            tuple([copier.copy(each, ARGUMENT_DEPTH) for each in args]),
            {name: copier.copy(each, ARGUMENT_DEPTH) for name, each in kwargs.items()},
        )
        self._in_attributes = True
        self._attributes = [_copy_attributes(vars(each), copier) for each in modules]
        self._unwritten = [
            (tensor, private.version(tensor)) for tensor in (*self.shared(), *self._parameters())
        ]
        self.nbytes = sum(tensor.nbytes for tensor, frozen in self._frozen if frozen.copied)

    def _freeze(self, tensor: torch.Tensor) -> FrozenTensor | torch.Tensor:
        # FSDP frees a gathered weight and gathers it again in place. An inference tensor is fixed.
        if is_transient(tensor) or tensor.is_inference():
            return tensor
        self._frozen.append((tensor, FrozenTensor(tensor, may_be_written=self._in_attributes)))
        return self._frozen[-1][1]

    def _parameters(self) -> list[torch.Tensor]:
        return [x for each in self._attributes for x in each[_PARAMETERS].values() if x is not None]

    def shared(self) -> list[torch.Tensor]:
        """The tensors whose memory this keeps alive. The call must not write to them."""
        return [tensor for tensor, frozen in self._frozen if not frozen.copied]

    def copied(self) -> list[torch.Tensor]:
        """The tensors that the call is free to write."""
        return [tensor for tensor, frozen in self._frozen if frozen.copied]

    def seal(self) -> bool:
        """False if the call has written to an argument or a weight, and so cannot be repeated."""
        intact = all(private.version(tensor) == was for tensor, was in self._unwritten)
        for tensor, frozen in self._frozen:
            frozen.seal(tensor)
        self._frozen, self._unwritten = [], []
        self._weights = [
            (each[_PARAMETERS], name, FrozenTensor(weight).seal(weight))
            for each in self._attributes
            for name, weight in each[_PARAMETERS].items()
            if weight is not None and not is_transient(weight)
        ]
        return intact

    def pack(self, policy: Policy) -> dict[int | str, Packed]:
        """Compress or offload the activations that the call was given, by position or keyword."""
        given = {x: at for at, x in by_place(*self._arguments).items() if type(x) is FrozenTensor}
        return {place: packed for x, place in given.items() if (packed := x.pack(policy))}

    def restore(self, undo: Undo) -> Arguments:
        """Give the modules copies of their earlier attributes, until `undo` is run."""
        for parameters, name, frozen in self._weights:
            if frozen.differs_from(parameters[name]):
                parameters[name] = frozen.thaw()
        copier = Copier(FrozenTensor, FrozenTensor.thaw)
        arguments = copier.copy(self._arguments, ARGUMENT_DEPTH)
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            undo.append(functools.partial(object.__setattr__, module, "__dict__", vars(module)))
            object.__setattr__(module, "__dict__", _copy_attributes(attributes, copier))
        return arguments


def by_place(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    """A call's arguments, by position or keyword."""
    return dict([*enumerate(args), *kwargs.items()])


def _copy_attributes(attributes: dict[str, Any], copier: Copier) -> dict[str, Any]:
    result = attributes.copy()
    for name in attributes.keys() - _MACHINERY:
        if type(value := attributes[name]) not in ATOMS:
            is_shallow = name in (_PARAMETERS, _MODULES) or (name == _BUFFERS and not value)
            result[name] = value.copy() if is_shallow else copier.copy(value, ATTRIBUTE_DEPTH)
    return result
