"""The values that a torch backward will need, and what each costs to hold.

A *value* is the content of one storage between two writes, and its *recipe* is the op call that
made it. A value is *held* while a saved tensor, or the recipe of a held value, needs it. It then
has either memory or a recipe. Until then a recipe is only a candidate, which may be forgotten at
any time. No function here recurses, since a chain of recipes can be of any length.
"""

import itertools
import math
from typing import Any

import torch

from gradbridge.adapters._saving.packed import Packed
from gradbridge.adapters._torch.checkpointing.memory import Layout, WatchedMemory, layout_of
from gradbridge.adapters._torch.operators import OperatorInfo

_serial = itertools.count().__next__
_UNKNOWN: Layout = torch.Size(), (), 0, torch.uint8, False, False


class ValueView:
    """A tensor as a view of a value: one that a recipe reads, or that autograd saved."""

    __slots__ = ("value", "where")

    def __init__(self, value: "StorageValue", where: WatchedMemory | Layout) -> None:
        self.value = value
        # The memory itself (for a recipe, a snapshot), or its layout in a value that is replayed.
        self.where = where


class TorchRecipe:
    """The op call that made a value.

    `args` has each of the `operands` in the place of its tensor.
    """

    __slots__ = ("args", "info", "kwargs", "layout", "operands", "packed", "pinned")

    def __init__(
        self,
        info: OperatorInfo,
        args: list[Any],
        kwargs: dict[str, Any],
        operands: list[ValueView],
        layout: Layout = _UNKNOWN,
    ) -> None:
        self.info, self.args, self.kwargs, self.operands = info, args, kwargs, operands
        self.layout = layout  # of the result, which the recorder fills in after the op has run
        self.pinned = 0  # the bytes that `info.call` itself keeps alive
        self.packed: Packed | None = None  # what `info.call` reads, if it only unpacks


class StorageValue:
    """The content of one storage between two writes."""

    __slots__ = (
        "__weakref__", "depth", "holds", "lossy", "marked", "memory", "nbytes", "price", "readers",
        "recipe", "saves", "serial", "stamp",
    )  # fmt: skip

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        # A cached upper bound on `cost`, from when the value was made. It is 0 for a weight.
        self.price: float = nbytes
        self.recipe: TorchRecipe | None = None
        self.memory: WatchedMemory | None = None
        # How a write to the storage shows: its copy-on-write mark goes, or else its stamp changes.
        self.marked = False
        self.stamp: tuple[int, bool] | None = None
        self.lossy = False  # backward will get an approximation
        self.holds = 0  # by saved tensors and by the operands of held recipes
        self.saves = 0  # by saved tensors alone
        self.depth = 0  # the longest chain of saved values that replaying it would bring back
        self.readers: set[StorageValue] | None = None  # the held values whose recipes read it
        self.serial = _serial()  # sources come before their readers

    def forget(self) -> None:
        """Give up the recipe, unless backward counts on it."""
        if not self.holds:
            self.recipe, self.price, self.depth = None, self.nbytes, 0


def cost(value: StorageValue) -> float:
    """The bytes that holding the value would add; infinite if one of its sources has been freed."""
    total, seen, stack = 0.0, {value}, [value]
    while stack:
        value = stack.pop()
        if value.holds:
            continue
        if (recipe := value.recipe) is None:
            total += value.price
            continue
        total += recipe.pinned
        for operand in recipe.operands:
            source = operand.value
            if not (source.holds or source.recipe or isinstance(operand.where, WatchedMemory)):
                return math.inf
            if source not in seen:
                seen.add(source)
                stack.append(source)
    return total


def hold(value: StorageValue, stored: list[StorageValue]) -> bool:
    """Hold a value by its recipe, and add the values that this pins to `stored`.

    False if a source has been lost. The hold must then be released.
    """
    value.holds += 1
    complete, stack = True, [value] if value.holds == 1 else []
    while stack:
        reader = stack.pop()
        if (recipe := reader.recipe) is None:
            complete = False
            continue
        if recipe.packed:
            stored.append(reader)
        for operand in recipe.operands:
            source, where = operand.value, operand.where
            source.holds += 1
            if source.readers is None:
                source.readers = {reader}
            else:
                source.readers.add(reader)
            if not isinstance(where, WatchedMemory):
                if source.holds == 1:
                    stack.append(source)
            elif source.holds == 1:
                source.memory, source.recipe = where, None
                stored.append(source)
            elif source.recipe is not None:  # it has been packed since this operand pinned it
                operand.where = layout_of(where.tensor)
    return complete


def release(value: StorageValue) -> None:
    """Decrement the value's count of holds. At zero, free its memory and recipe."""
    value.holds -= 1
    if not value.holds:
        replace_recipe(value, None)


def replace_recipe(value: StorageValue, memory: WatchedMemory | None) -> None:
    """Give a value memory in place of its recipe, which frees the sources that only it held."""
    value.memory, value.depth, stack = memory, 0, [value]
    while stack:
        reader = stack.pop()
        if (recipe := reader.recipe) is None:
            continue
        reader.recipe, reader.price = None, reader.nbytes
        for operand in recipe.operands:
            source = operand.value
            source.holds -= 1
            if not source.holds:
                source.memory = source.readers = None
                stack.append(source)
            elif source.readers:
                source.readers.discard(reader)
