"""The values that a torch backward will need: what each costs to hold, and how to make it again.

A `Value` is the content of one storage between two writes. It has either memory or a recipe.
It is *held* while a saved tensor, or a held recipe, needs it. Until then it is only a candidate,
which may be forgotten at any time. Every walk is a loop, since chains can be of any length.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.memory import Layout, Memory
from gradbridge.adapters._torch.operators import OperatorInfo

_serial = itertools.count()
_replaying = threading.RLock()  # one backward runs on a thread per device
_passes: weakref.WeakValueDictionary[int, "_Backward"] = (
    weakref.WeakValueDictionary()
)  # by graph task


class Value:
    __slots__ = (
        "__weakref__", "_readers", "free", "holds", "memory", "nbytes", "recipe", "saves", "serial",
        "stamp",
    )  # fmt: skip

    def __init__(self, nbytes: int, stamp: object, recipe: "OperatorCall | None" = None) -> None:
        self.nbytes, self.recipe = nbytes, recipe
        self.stamp = stamp  # the state of the storage when it had this content
        self.memory: Memory | None = None
        self.free = False  # someone else keeps the memory alive
        self.holds = 0  # by saved tensors and by the operands of held recipes
        self.saves = 0  # by saved tensors alone
        self.serial = next(_serial)  # sources come before their readers
        self._readers: set[weakref.ref[Value]] = set()  # a WeakSet takes five times as long
        for source in self.sources():
            source._readers.add(weakref.ref(self, source._readers.discard))

    def readers(self) -> list["Value"]:
        return [reader for each in tuple(self._readers) if (reader := each())]

    def sources(self) -> list["Value"]:
        recipe = self.recipe
        return [] if recipe is None else [operand.value for operand in recipe.operands]

    def forget(self) -> None:
        """Give up the recipe, unless backward counts on it."""
        if not self.holds:
            self.recipe = None


class Argument(NamedTuple):
    """A tensor argument of a recipe."""

    value: Value
    # Memory that was pinned for this argument, or how it lies in a value that will be replayed.
    # Aliases can have version counters of their own, so the value's memory would not do.
    where: Memory | Layout


class OperatorCall(NamedTuple):
    dtype: torch.dtype
    op: Any
    info: OperatorInfo
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[Argument]
    pinned: int = 0  # the bytes that `op` itself keeps alive


def substitute(arguments: Any, kind: type, replace: Callable[[Any], Any]) -> list[Any]:
    """An operator's arguments, with each one of this kind replaced, in lists too."""
    return [
        replace(each)
        if isinstance(each, kind)
        else (substitute(each, kind, replace) if isinstance(each, list) else each)
        for each in arguments
    ]


def cost(value: Value) -> float:
    """The bytes that holding the value would add to what is held; infinite if it is lost."""
    total, seen, stack = 0, {value}, [value]
    while stack:
        value = stack.pop()
        recipe = value.recipe
        if value.holds:
            continue
        if recipe is None:
            if value.memory is None:
                return math.inf
            total += 0 if value.free else value.nbytes
            continue
        total += recipe.pinned
        for source, where in recipe.operands:
            memory = where if isinstance(where, Memory) else source.memory
            if memory is not None and not memory.intact():
                return math.inf
            if source not in seen:
                seen.add(source)
                stack.append(source)
    return total


def hold(value: Value) -> bool:
    """Add a hold. False if a source was released since `cost`, by the collector or a thread."""
    whole, stack = True, [value]
    while stack:
        value = stack.pop()
        value.holds += 1
        if value.holds > 1:
            continue
        stack += value.sources()
        if value.memory is None:
            whole = whole and value.recipe is not None
        elif events.listeners and not value.free:
            key = value.memory.tensor.untyped_storage().data_ptr()
            for listener in events.listeners:
                listener.stored("torch", value.nbytes, key)
    return whole


def release(*values: Value) -> None:
    """Decrement each value's count of holds. At zero, free its memory and recipe."""
    stack = list(values)
    while stack:
        value = stack.pop()
        value.holds -= 1
        if not value.holds:
            stack += value.sources()
            value.recipe = value.memory = None
            for reader in value.readers():
                reader.forget()


def fetch(value: Value) -> Memory:
    """The memory of a held value, for a saved tensor that is being read."""
    with _replaying:
        return value.memory or _Backward.current().fetch(value)


def store_dependents(overwritten: Value) -> None:
    """Before a write to this value's memory, store the saved tensors that would replay from it."""
    saved: list[Value] = []
    seen, stack = set(), [overwritten]
    while stack:
        for reader in stack.pop().readers():
            reader.forget()
            if reader.recipe is not None and reader not in seen:
                seen.add(reader)
                (saved if reader.saves else stack).append(reader)
    with _replaying:
        replay = _Backward(keeps_graph=True)
        for value in sorted(saved, key=lambda value: value.serial):
            try:
                _settle(value, replay.fetch(value))
            except BridgeRuntimeError:
                continue  # spoilt by an earlier write; backward says so if it gets there


def _settle(value: Value, memory: Memory) -> None:
    """Turn a replayed value into a stored one, which frees the sources that only it held."""
    sources = value.sources()
    value.memory, value.recipe = memory, None
    release(*sources)


class _Backward:
    """One backward. It replays each value at most once, and drops it at its last read.

    A backward that frees the graph releases values as it goes, so results are simply settled.
    One that keeps the graph must keep the recipes too, so results wait here, counting reads.
    """

    def __init__(self, keeps_graph: bool) -> None:
        self._keeps_graph = keeps_graph
        self._waiting: dict[Value, tuple[Memory, int]] = {}

    @classmethod
    def current(cls) -> "_Backward":
        task = private.current_graph_task_id()
        if task < 0:  # someone is looking at a node's saved tensors
            return cls(keeps_graph=True)
        running = _passes.get(task)
        if running is None:
            running = _passes[task] = cls(private.graph_task_keeps_graph())
            # The callback is its only owner, so it goes with the backward, even a failed one.
            private.queue_callback(running._finish)
        return running

    def _finish(self) -> None:
        self._waiting.clear()

    def fetch(self, wanted: Value) -> Memory:
        missing, stack = set(), [wanted]
        reads: dict[Value, int] = {}
        while stack:
            value = stack.pop()
            reads[value] = reads.get(value, 0) + 1
            if value in self._waiting:  # a node that reads its saved tensors twice upsets the count
                memory, unread = self._waiting[value]
                self._waiting[value] = memory, max(unread, reads[value])
            elif value.memory is None and reads[value] == 1:
                missing.add(value)
                stack += value.sources()
        # In the order of forward, so that no more intermediates are alive at once than then.
        with torch.inference_mode(False), torch.no_grad(), private.no_autocast():
            for value in sorted(missing, key=lambda value: value.serial):
                if self._keeps_graph:
                    self._waiting[value] = self._replay(value, missing), value.holds
                else:
                    _settle(value, self._replay(value, missing))
        return self._take(wanted)

    def _take(self, value: Value) -> Memory:
        if value.memory is not None:
            return value.memory
        memory, unread = self._waiting.pop(value)
        if unread > 1:
            self._waiting[value] = memory, unread - 1
        return memory

    def _read(self, operand: Argument) -> torch.Tensor:
        value, where = operand
        return where.read() if isinstance(where, Memory) else where.over(self._take(value).read())

    def _replay(self, value: Value, fresh: set[Value]) -> Memory:
        recipe: Any = value.recipe
        args = substitute(recipe.args, Argument, self._read)
        if recipe.info.in_place:
            target = recipe.operands[0].value
            if target not in fresh or target.holds > 1:  # someone else has seen it, or will
                args[0] = Layout.of(args[0]).over_copy(args[0])
        result = recipe.op(*recipe.info.isolated(args), **recipe.kwargs)
        result = result[0] if isinstance(result, tuple) else result
        if result.dtype != recipe.dtype:
            raise BridgeRuntimeError(
                f"Replaying {recipe.info.name} gave {result.dtype}, where forward gave "
                f"{recipe.dtype}. Keep torch's default dtype the same until backward has run."
            )
        if events.listeners:
            for listener in events.listeners:
                listener.replayed(recipe.info.name, value.nbytes)
        return Memory(result)
