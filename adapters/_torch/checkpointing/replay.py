"""Making held values again from their recipes, when backward reads them."""

import weakref
from typing import Any

import torch

from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.checkpointing.memory import (
    DTYPE,
    WatchedMemory,
    layout_of,
    viewed,
    whole,
)
from gradbridge.adapters._torch.checkpointing.values import (
    StorageValue,
    TorchRecipe,
    ValueView,
    replace_recipe,
)

_HALVES = torch.float16, torch.bfloat16


class Replay:
    """The replays of one backward. Each value is made at most once, and dropped at its last read.

    If backward frees the graph, a result replaces its recipe and is freed with its saved tensor.
    If it keeps the graph, the recipes must stay, so results wait here until their reads are done.
    """

    def __init__(self, keeps_graph: bool) -> None:
        self._keeps_graph = keeps_graph
        self._waiting: dict[StorageValue, WatchedMemory] = {}
        self._unread: dict[StorageValue, int] = {}

    def fetch(self, wanted: StorageValue) -> WatchedMemory:
        """The memory of a held value that has a recipe, for one read."""
        if wanted in self._waiting:
            memory = self._waiting[wanted]
        elif private.any_autocast() or torch.is_inference_mode_enabled():
            with torch.inference_mode(False), private.no_autocast():
                memory = self._make(wanted)
        else:
            memory = self._make(wanted)
        if self._keeps_graph:
            self._count_read(wanted)
        return memory

    def _make(self, wanted: StorageValue) -> WatchedMemory:
        """Run the recipe of `wanted`, after those of the sources that it lacks."""
        stack, waiting = [wanted], self._waiting
        reusable: set[StorageValue] = set()  # results with one reader, which may overwrite them
        while True:
            value = stack[-1]
            recipe: Any = value.recipe
            # The oldest first, so that no more intermediates are alive at once than in forward.
            missing = None
            for operand in recipe.operands:
                source = operand.value
                absent = source.memory is None and source not in waiting
                if absent and (missing is None or source.serial < missing.serial):
                    missing = source
            if missing is not None:
                stack.append(missing)
                continue
            stack.pop()
            if stack and value.holds == 1 and (cast := _fused_cast(recipe, stack[-1])):
                value, result = stack.pop(), self._run(recipe, reusable, cast)
            else:
                result = self._run(recipe, reusable, None)
            if events.listeners and not recipe.packed:
                for listener in events.listeners:
                    listener.replayed(recipe.info.name, value.nbytes)
            memory = WatchedMemory(result, None)
            if self._keeps_graph:
                waiting[value], self._unread[value] = memory, value.holds
                for operand in recipe.operands:
                    self._count_read(operand.value)
            else:
                replace_recipe(value, memory)
            if not stack:
                return memory
            # A scalar may be on the CPU, though its reader is on a GPU.
            if value.holds == 1 and recipe.operands and result.ndim:
                reusable.add(value)

    def _count_read(self, value: StorageValue) -> None:
        if self._unread.get(value, 0) > 1:
            self._unread[value] -= 1
        else:
            self._waiting.pop(value, None)

    def _read(self, operand: ValueView) -> torch.Tensor:
        where = operand.where
        if isinstance(where, WatchedMemory):
            return where.read()
        return viewed((operand.value.memory or self._waiting[operand.value]).read(), where)

    def _run(
        self, recipe: TorchRecipe, reusable: set[StorageValue], cast: TorchRecipe | None
    ) -> torch.Tensor:
        """Run one recipe, in a `reusable` operand's memory if it can, and in `cast`'s dtype."""
        info, args, out = recipe.info, recipe.args.copy(), None
        for position, argument in enumerate(args):
            if type(argument) is ValueView:
                args[position] = tensor = self._read(argument)
                if argument.value in reusable and argument.where == recipe.layout:
                    out = tensor  # it is needed no more, and lies as the result will
            elif type(argument) is list:
                args[position] = [self._read(x) if type(x) is ValueView else x for x in argument]
        if cast is not None:
            like = next(each for each in args if isinstance(each, torch.Tensor) and each.ndim)
            out = like.new_empty_strided(*cast.layout[:2], dtype=cast.layout[DTYPE])
            return info.call(*args, **recipe.kwargs, out=out)
        if info.takes_out and out is not None:
            return info.call(*args, **recipe.kwargs, out=out)
        if info.name == "_to_copy" and len(recipe.kwargs) == 1 and "dtype" in recipe.kwargs:
            return tensor.to(recipe.layout[DTYPE], copy=True)  # a third of the operator's host time
        if info.in_place and recipe.operands[0].value not in reusable:
            args[0] = viewed(whole(args[0], torch.uint8).clone(), layout_of(args[0]))
        result = info.call(*(info.isolated(args) if info.has_statistics else args), **recipe.kwargs)
        result = result[0] if type(result) is tuple else result
        if result.dtype != recipe.layout[DTYPE]:
            raise BridgeRuntimeError(
                f"Replaying {info.name} gave {result.dtype}, where forward gave "
                f"{recipe.layout[DTYPE]}. Keep torch's default dtype the same until backward."
            )
        return result

    def clear(self) -> None:
        self._waiting.clear()


def _fused_cast(recipe: TorchRecipe, reader: StorageValue) -> TorchRecipe | None:
    """The reader's recipe, if that only casts this float32 sum or product to half precision.

    The kernel can then write the half result directly, with the same rounding.
    """
    cast: Any = reader.recipe
    fuses = (
        cast.info.name == "_to_copy"
        and recipe.info.takes_out
        and recipe.info.name in ("add", "mul")
        and len(recipe.layout[0]) > 0  # so that an operand with axes shows the device
        and recipe.layout[DTYPE] is torch.float32
        and cast.layout[DTYPE] in _HALVES
        and cast.operands[0].where == recipe.layout
        and cast.layout[:DTYPE] == recipe.layout[:DTYPE]
        and "device" not in cast.kwargs
    )
    return cast if fuses else None


_FREEING = Replay(keeps_graph=False)  # which has no state
_keeping: weakref.WeakValueDictionary[int, Replay] = weakref.WeakValueDictionary()  # by graph task


def current_replay() -> Replay:
    """The `Replay` of the backward that is running on this thread."""
    task = private.current_graph_task_id()
    if task < 0:  # someone is looking at a node's saved tensors
        return Replay(keeps_graph=True)
    if not private.graph_task_keeps_graph():
        return _FREEING
    if (running := _keeping.get(task)) is None:
        running = _keeping[task] = Replay(keeps_graph=True)
        # The callback is its only owner, so it goes with the backward, even a failed one.
        private.queue_callback(running.clear)
    return running
