"""Compressing and offloading the tensors that torch stores for backward.

A packed value has a recipe like any other (see `values.py`), whose one step is to unpack it.
"""

import dataclasses
import operator

import torch

from gradbridge.adapters._contract import events, registry
from gradbridge.adapters._saving import codecs
from gradbridge.adapters._saving.packed import Packed, host_pool
from gradbridge.adapters._saving.policy import Policy, current_policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.checkpointing import precision
from gradbridge.adapters._torch.checkpointing.fused import int8_codec
from gradbridge.adapters._torch.checkpointing.memory import (
    DTYPE,
    WatchedMemory,
    layout_of,
    plain_storage,
    stamp_of,
    whole,
)
from gradbridge.adapters._torch.checkpointing.precision import Precision
from gradbridge.adapters._torch.checkpointing.values import StorageValue, TorchRecipe, ValueView
from gradbridge.adapters._torch.operators import OperatorInfo
from gradbridge.adapters._torch.watch import is_transient

_FLOATS = [getattr(torch, name) for name in codecs.FLOATS]
_SLICE = 8  # a storage is not packed for the sake of a view that is this many times smaller

# The result of `exactness` if a replay must be exact, but would read a value that is rounded.
IMPOSSIBLE: dict[StorageValue, bool] = {}


def exactness(value: StorageValue, wanted: Precision) -> dict[StorageValue, bool]:
    """The values that holding this one would add, each with whether it must be stored exactly.

    `IMPOSSIBLE` if the replay has to be exact, but one of its sources is rounded already.
    """
    found: dict[StorageValue, bool] = {}
    stack = [(value, wanted is not Precision.APPROXIMATE)]
    while stack:
        value, exact = stack.pop()
        if value.holds:
            if exact and value.lossy:
                return IMPOSSIBLE
        elif value not in found or exact > found[value]:
            found[value] = exact
            if (recipe := value.recipe) is not None and recipe.operands:
                errors_stay_small = precision.keeps_errors_small(
                    recipe.info, recipe.args, recipe.layout[1]
                )
                exact = exact or not (errors_stay_small and recipe.layout[DTYPE] in _FLOATS)
                stack += [(x.value, exact or _dtype(x) not in _FLOATS) for x in recipe.operands]
    return found


def _dtype(operand: ValueView) -> torch.dtype:
    where = operand.where
    return where.tensor.dtype if isinstance(where, WatchedMemory) else where[DTYPE]


def has_masks(stored: list[StorageValue]) -> bool:
    """Whether any of the values is a boolean tensor, which can be packed into bits without loss."""
    for value in stored:
        if value.memory is not None and value.memory.tensor.dtype is torch.bool:
            return True
    return False


def store(
    saved: ValueView,
    stored: list[StorageValue],
    exact: dict[StorageValue, bool] | None,
    policy: Policy,
) -> None:
    """Pack the values that a save has just pinned, if the policy asks for that. Tell `gb.trace`."""
    for value in stored:
        if value.memory is not None and value.price:  # weights cost nothing
            _pack(value, value.memory, saved, policy, exact is None or exact[value])
        if value.recipe is not None and value.recipe.packed:
            value.recipe.packed.announce("torch")
        elif value.memory is not None and value.price:
            for listener in events.listeners:
                listener.stored("torch", value.nbytes, value.serial)
    for value in sorted(exact or (), key=operator.attrgetter("serial")):
        if value.recipe is not None and value.recipe.operands:
            value.lossy = any(operand.value.lossy for operand in value.recipe.operands)


def _pack(
    value: StorageValue, memory: WatchedMemory, saved: ValueView, policy: Policy, exact: bool
) -> None:
    """Replace a value's memory by a packed copy, if a codec or offloading applies to it."""
    tensor, adapter = memory.tensor, registry.owner_of(memory.tensor)
    if not _is_worth_packing(tensor):
        return
    codec = None
    if tensor.dtype is torch.bool:
        # The rest of a larger storage may be of another dtype.
        fills = tensor.nbytes >= value.nbytes
        codec = codecs.BITS if fills and (policy.balanced or policy.compress) else None
    elif policy.compress and not exact and _can_be_grouped(tensor):
        codec = int8_codec(tensor)
    if codec is None and not (policy.offloader and host_pool(adapter, tensor)):
        return
    recipe = _packed_recipe(tensor, codec, policy, memory)
    if recipe.packed is None or not recipe.packed.independent:
        return
    value.recipe, value.memory = recipe, None
    value.lossy = codec not in (None, codecs.BITS)
    if not value.marked:
        value.stamp = stamp_of(tensor)
    readers = [each.recipe for each in value.readers or () if each.recipe is not None]
    for argument in (saved, *(operand for each in readers for operand in each.operands)):
        if argument.value is value and isinstance(argument.where, WatchedMemory):
            argument.where = layout_of(argument.where.tensor)


def _is_worth_packing(tensor: torch.Tensor) -> bool:
    """Whether the tensor is worth packing, with all of its storage, and torch alone owns that."""
    storage = plain_storage(tensor)
    return (
        storage is not None
        and tensor.numel() >= codecs.SMALLEST
        and storage.resizable()
        and storage.nbytes() >= codecs.SMALLEST * tensor.itemsize
        and storage.nbytes() <= _SLICE * tensor.nbytes
        and storage.nbytes() % tensor.itemsize == 0
        and not (tensor.is_meta or is_transient(tensor))
    )


def _can_be_grouped(tensor: torch.Tensor) -> bool:
    """Whether int8 suits the tensor: it is an activation, and no group would include a gap."""
    if tensor.dtype not in _FLOATS or tensor.shape[-1] == 1 or precision.is_made_of_weights(tensor):
        return False
    if tensor.nbytes == tensor.untyped_storage().nbytes():
        return True
    # What lies between its rows may be uninitialised, and must not share a group with them.
    axes = sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if s and n > 1)
    run = 1
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    edges = run, tensor.storage_offset(), *(stride for stride, _ in axes)
    return not any(edge % codecs.GROUP for edge in edges)


def _packed_recipe(
    tensor: torch.Tensor, codec: codecs.Codec | None, policy: Policy, *guards: WatchedMemory
) -> TorchRecipe:
    """The recipe of a packed copy of the tensor's whole storage."""
    with private.unobserved():
        flat = whole(tensor.detach(), tensor.dtype)
        if flat.is_cuda and policy.offloader:  # it is freed later than its owner may think
            flat.record_stream(torch.accelerator.current_stream(flat.get_device()))
        packed = Packed(registry.owner_of(flat), flat, codec, policy.offloader, guards)
    recipe = TorchRecipe(OperatorInfo("unpack", packed.read), [], {}, [], layout_of(flat))
    recipe.packed, recipe.pinned = packed, packed.nbytes
    return recipe


def packed_input(memory: WatchedMemory, policy: Policy) -> Packed | None:
    """The whole storage of a checkpointed call's input, packed if the policy has a use for that."""
    tensor = memory.tensor
    if not _is_worth_packing(tensor):
        return None
    codec = int8_codec(tensor) if policy.compress and _can_be_grouped(tensor) else None
    packed = _packed_recipe(tensor, codec, policy, memory).packed
    return packed if packed is not None and packed.independent else None


def signs(tensor: torch.Tensor, policy: Policy) -> StorageValue | None:
    """A ReLU's result as one bit per element, zero or not: that is all that its backward reads."""
    if not _is_worth_packing(tensor):
        return None
    value = StorageValue(tensor.untyped_storage().nbytes())
    value.recipe = _packed_recipe(tensor, codecs.BITS, policy)
    value.price = value.recipe.pinned
    return value


def drawn_mask(tensor: torch.Tensor) -> TorchRecipe | None:
    """A recipe of bits for a mask that `bernoulli_` has just drawn, as the CPU's dropout does."""
    policy = current_policy()
    if policy is None or not _is_worth_packing(tensor) or tensor.is_conj() or tensor.is_neg():
        return None
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        return None
    recipe = _packed_recipe(tensor, codecs.BITS, policy)
    recipe.info = dataclasses.replace(recipe.info, name="bernoulli_")
    return recipe
