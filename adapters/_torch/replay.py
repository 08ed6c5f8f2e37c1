"""Retro-forward for torch: backward redoes cheap ops instead of having their results stored.

A dispatch mode notes how each memory-bound result was made. When autograd saves a tensor, a hook
keeps that recipe in its place if the recipe holds fewer bytes.
"""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gradbridge.adapters._torch import private, recipes
from gradbridge.adapters._torch.memory import Layout, Memory, is_plain
from gradbridge.adapters._torch.recipes import Operand, Recipe, Value
from gradbridge.adapters._torch.rules import Rule, rule_for
from gradbridge.adapters._torch.watch import Watch, held_anyway, is_transient

# A recipe that nothing holds after this many newer ones is forgotten, with the inputs that it pins.
# That keeps forward-only loops flat, and bounds the walk that prices a recipe.
_PATIENCE = 64


@contextlib.contextmanager
def balanced() -> Iterator[None]:
    """Replay, in backward, the memory-bound results that this thread computes in the block."""
    # Whoever already decides what is saved stays in charge: the compiler, torch.func, an outer
    # block of ours, torch.utils.checkpoint or save_on_cpu.
    if torch.compiler.is_compiling() or not private.hooks_allowed() or private.top_hooks(True):
        yield
        return
    recorder = _Recorder()
    try:
        with recorder, torch.autograd.graph.saved_tensors_hooks(recorder.pack, _unpack):
            yield
    finally:
        recorder.close()


@contextlib.contextmanager
def none() -> Iterator[None]:
    """Suspend an enclosing `balanced` block. Its mode stays, to see writes."""
    if torch.compiler.is_compiling() or _recorder_in_charge() is None:
        yield
        return
    hooks = private.top_hooks(True)
    private.pop_hooks()
    try:
        yield
    finally:
        private.push_hooks(*hooks)


def _recorder_in_charge() -> "_Recorder | None":
    hooks = private.top_hooks(True)
    return hooks[0].__self__ if hooks and hooks[1] is _unpack else None


class _Saved:
    """What autograd keeps in place of a tensor. It holds the value for as long as it lives."""

    __slots__ = ("value", "where", "whole")

    def __init__(self, value: Value, where: Memory | Layout) -> None:
        self.value, self.where = value, where
        value.saves += 1
        self.whole = recipes.hold(value)

    def __del__(self, release: Any = recipes.release) -> None:  # bound early, for interpreter exit
        self.value.saves -= 1
        release(self.value)


@torch.compiler.disable
def _unpack(saved: _Saved | Watch) -> torch.Tensor:
    if isinstance(saved, _Saved) and isinstance(saved.where, Layout):
        return saved.where.over(recipes.fetch(saved.value).read())
    stored: Any = saved.where if isinstance(saved, _Saved) else saved
    stored.check()  # hooks turn torch's own check off
    return stored.tensor


class _Recorder(private.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would quietly run eagerly

    def __init__(self) -> None:
        super().__init__()
        # By storage. A value with a recipe is owned here, and so lives as long as its tensors.
        # One with memory is owned by those who read it, or it would keep its own key alive.
        self._values: weakref.WeakKeyDictionary[Any, weakref.ref[Value]]
        self._values = weakref.WeakKeyDictionary()
        self._owned: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()
        self._recent: collections.deque[weakref.ref[Value]] = collections.deque()

    def close(self) -> None:
        self._values.clear()
        self._owned.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = rule_for(op)
        if rule is None:
            return op(*args, **kwargs)
        recipe = None
        if rule.replayable and torch.is_grad_enabled() and _recorder_in_charge() is self:
            recipe = self._describe(op, rule, args, kwargs)
        with rule.undisturbed():
            if rule.writes:
                for tensor in rule.written(args, kwargs):
                    self._before_write(tensor)
            result = op(*args, **kwargs)
        if recipe is not None:
            self._remember(recipe, result[0] if isinstance(result, tuple) else result)
        return result

    @torch.compiler.disable
    def pack(self, tensor: torch.Tensor) -> _Saved | Watch:
        if not is_plain(tensor):
            return Watch(tensor)
        value = self._value_of(tensor)
        if value.recipe and not held_anyway(tensor) and recipes.cost(value) < value.nbytes:
            saved = _Saved(value, Layout.of(tensor))
            if saved.whole:
                return saved
            del saved
        return _Saved(value, self._pin(value, tensor))

    def _value_of(self, tensor: torch.Tensor) -> Value:
        storage, version = tensor.untyped_storage(), private.version(tensor)
        known = self._values.get(storage)
        value = known() if known else None
        # What we know is void after a write that the mode did not see, or could not: a storage
        # stops being resizable when NumPy gets a view of it.
        if value is None or not (
            value.memory or (value.version == version and storage.resizable())
        ):
            value = Value(storage.nbytes(), version)
            self._values[storage] = weakref.ref(value)
            self._owned.pop(storage, None)
        return value

    def _pin(self, value: Value, tensor: torch.Tensor) -> Memory:
        """Settle on the tensor's own memory as the way to get this value."""
        memory = Memory(tensor)
        value.forget()
        if value.recipe is None and value.memory is None:
            value.memory, value.free = memory, held_anyway(tensor)
            self._owned.pop(tensor.untyped_storage(), None)
        return memory

    def _operand(self, tensor: torch.Tensor) -> Operand | None:
        if not is_plain(tensor):
            return None
        value, free = self._value_of(tensor), held_anyway(tensor)
        if value.recipe and (value.holds or (not free and recipes.cost(value) <= value.nbytes)):
            return Operand(value, Layout.of(tensor))
        # Another library's memory can change unseen. We rely on it only where torch does too.
        foreign = not (free or value.saves or tensor.untyped_storage().resizable())
        if foreign or (not free and is_transient(tensor)):
            return None
        return Operand(value, self._pin(value, tensor))

    def _describe(self, op: Any, rule: Rule, args: Any, kwargs: dict[str, Any]) -> Recipe | None:
        operands: list[Any] = []

        def note(tensor: torch.Tensor) -> Operand | None:
            operands.append(self._operand(tensor))
            return operands[-1]

        described = recipes.substitute(rule.isolated(args), torch.Tensor, note)
        if not operands or None in operands:
            return None
        if rule.in_place and any(
            isinstance(where, Memory) and where.storage is args[0].untyped_storage()
            for _, where in operands
        ):
            return None  # an input is about to be lost
        if "device" in kwargs and kwargs["device"] != args[0].device and not operands[0].value.free:
            return None  # bytes on one device do not pay for bytes on another
        if kwargs.get("non_blocking"):
            kwargs = {**kwargs, "non_blocking": False}
        return Recipe(op, rule, described, kwargs, operands, None)

    def _remember(self, recipe: Recipe, result: Any) -> None:
        if not isinstance(result, torch.Tensor) or not is_plain(result):
            return
        storage = result.untyped_storage()
        version = private.version(result) + recipe.rule.in_place  # torch bumps it after we return
        value = Value(storage.nbytes(), version, recipe._replace(dtype=result.dtype))
        # A tie is kept for now: an input may yet be saved, which would make it free.
        if recipes.cost(value) <= value.nbytes:
            self._owned[storage] = value
            self._values[storage] = weakref.ref(value)
            self._recent.append(weakref.ref(value))
            if len(self._recent) > _PATIENCE and (oldest := self._recent.popleft()()):
                oldest.forget()

    def _before_write(self, tensor: torch.Tensor) -> None:
        if not private.has_storage(tensor) or private.is_functorch_tensor(tensor):
            return
        storage = tensor.untyped_storage()
        known = self._values.pop(storage, None)
        if known and (value := known()) and value.memory is not None:
            recipes.rescue(value)
        self._owned.pop(storage, None)
