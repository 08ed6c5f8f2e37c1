"""Retro-forward for torch: backward redoes cheap ops instead of having their results stored.

A dispatch mode notes how each memory-bound result was made. When autograd saves a tensor, a hook
keeps that recipe in its place if the recipe holds fewer bytes.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradbridge.adapters._torch import private, recipes
from gradbridge.adapters._torch.memory import Layout, Memory, is_plain
from gradbridge.adapters._torch.operators import TRANSFER, OperatorInfo, info_for
from gradbridge.adapters._torch.recipes import Argument, OperatorCall, Value
from gradbridge.adapters._torch.types import Operator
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


def offer(tensor: torch.Tensor, remake: Callable[[], torch.Tensor], nbytes: int) -> None:
    """Tell an enclosing block that `remake`, which pins `nbytes`, gives this new tensor again."""
    recorder = _recorder_in_charge()
    if recorder is None or not is_plain(tensor):
        return
    layout, size = Layout.of(tensor), tensor.untyped_storage().nbytes()

    def laid_out_alike() -> torch.Tensor:
        again = remake()
        if Layout.of(again) == layout and again.untyped_storage().nbytes() == size:
            return again
        return layout.over(again.new_empty(size, dtype=torch.uint8)).copy_(again)

    recorder.remember(tensor, laid_out_alike, TRANSFER, [], {}, [], nbytes)


def _recorder_in_charge() -> "_Recorder | None":
    hooks = private.top_hooks(True)
    return hooks[0].__self__ if hooks and hooks[1] is _unpack else None


def _survives_its_write(operands: list[Argument], target: torch.Tensor) -> bool:
    """Whether an in-place op's target can be made again, and no other operand overlaps it."""
    (value, where), *others = operands
    storage = target.untyped_storage()
    return isinstance(where, Layout) and not any(
        other is value or (isinstance(there, Memory) and there.storage is storage)
        for other, there in others
    )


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

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        info = info_for(op)
        if info is None:
            return op(*args, **kwargs)
        described = None
        if info.replayable and torch.is_grad_enabled() and _recorder_in_charge() is self:
            described = self._describe(info, args, kwargs)
        with info.undisturbed():
            if info.writes:
                for tensor in info.written(args, kwargs):
                    self._before_write(tensor)
            result = op(*args, **kwargs)
        if described is not None:
            first = result[0] if isinstance(result, tuple) else result
            if isinstance(first, torch.Tensor) and is_plain(first):
                self.remember(first, op, info, *described)
        return result

    @torch.compiler.disable
    def pack(self, tensor: torch.Tensor) -> _Saved | Watch:
        if not is_plain(tensor):
            return Watch(tensor)
        value, free = self._value_of(tensor), held_anyway(tensor)
        if value.recipe and not free and recipes.cost(value) < value.nbytes:
            saved = _Saved(value, Layout.of(tensor))
            if saved.whole:
                return saved
            del saved
        return _Saved(value, self._pin(value, tensor, free))

    def _value_of(self, tensor: torch.Tensor) -> Value:
        storage, version = tensor.untyped_storage(), private.version(tensor)
        known = self._values.get(storage)
        value = known() if known else None
        # What we know is void after a write that the mode did not see, or could not: a storage
        # stops being resizable when NumPy gets a view of it.
        if value is None or not (value.memory or value.stamp == (version, storage.resizable())):
            value = Value(storage.nbytes(), (version, storage.resizable()))
            self._values[storage] = weakref.ref(value)
            self._owned.pop(storage, None)
        return value

    def _pin(self, value: Value, tensor: torch.Tensor, free: bool) -> Memory:
        """Settle on the tensor's own memory as the way to get this value."""
        memory = Memory(tensor)
        value.forget()
        if value.recipe is None and value.memory is None:
            value.memory, value.free = memory, free
            self._owned.pop(memory.storage, None)
        return memory

    def _operand(self, tensor: torch.Tensor) -> Argument | None:
        if not is_plain(tensor):
            return None
        value, free = self._value_of(tensor), held_anyway(tensor)
        if value.recipe and (value.holds or (not free and recipes.cost(value) <= value.nbytes)):
            return Argument(value, Layout.of(tensor))
        # Another library's memory can change unseen. We rely on it only where torch does too.
        foreign = not (free or value.saves or tensor.untyped_storage().resizable())
        if foreign or (not free and is_transient(tensor)):
            return None
        return Argument(value, self._pin(value, tensor, free))

    def _describe(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """A recipe's arguments, keywords and operands, or None if there can be no recipe."""
        operands: list[Any] = []

        def note(tensor: torch.Tensor) -> Argument | None:
            operands.append(self._operand(tensor))
            return operands[-1]

        described = recipes.substitute(info.isolated(args), torch.Tensor, note)
        if not operands or None in operands:
            return None
        if info.in_place and not _survives_its_write(operands, args[0]):
            return None
        if "device" in kwargs and kwargs["device"] != args[0].device and not operands[0].value.free:
            return None  # bytes on one device do not pay for bytes on another
        if kwargs.get("non_blocking"):
            kwargs = {**kwargs, "non_blocking": False}
        return described, kwargs, operands

    def remember(self, result: torch.Tensor, op: Operator, info: OperatorInfo, *rest: Any) -> None:
        """Keep the recipe that made `result`, if it could pay."""
        storage = result.untyped_storage()
        version = private.version(result) + info.in_place  # torch bumps it after we return
        recipe = OperatorCall(result.dtype, op, info, *rest)
        value = Value(storage.nbytes(), (version, storage.resizable()), recipe)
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
            recipes.store_dependents(value)
        self._owned.pop(storage, None)
