"""The recorder, by which backward redoes cheap ops instead of having their results stored.

A dispatch mode notes how each memory-bound result was made. When autograd saves a tensor, a hook
keeps that recipe in its place if the recipe holds fewer bytes. `values.py` defines the terms. The
mode and the hook run for nearly every op of a model, so their common paths make as few calls as
they can.
"""

import collections
import functools
import threading
import weakref
from typing import Any

import torch

from gradbridge.adapters._saving.policy import Policy, current_policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.checkpointing import packing, snapshots, values
from gradbridge.adapters._torch.checkpointing.keeping import SavedView, keep, keep_or_copy
from gradbridge.adapters._torch.checkpointing.memory import (
    PLAIN_TYPES,
    WatchedMemory,
    layout_of,
    plain_storage,
    stamp_of,
    viewed,
)
from gradbridge.adapters._torch.checkpointing.precision import (
    Precision,
    SaveClassifier,
    is_cast_weight,
)
from gradbridge.adapters._torch.checkpointing.replay import current_replay
from gradbridge.adapters._torch.checkpointing.values import StorageValue, TorchRecipe, ValueView
from gradbridge.adapters._torch.operators import OperatorInfo, info_for
from gradbridge.adapters._torch.types import Operator
from gradbridge.adapters._torch.watch import Watch, is_transient, is_weight, watching

# A recipe that nothing holds after this many newer ones is forgotten, with the inputs that it pins.
# That keeps forward-only loops flat, and bounds the walk that prices a recipe.
_MAX_UNHELD_RECIPES = 64

_CONSTANTS = {int, float, bool, type(None)}  # ruled out first, as `isinstance` is slow for them
_NO_KEYWORDS: dict[str, Any] = {}
_operators: dict[int, tuple[Operator, OperatorInfo | None]] = {}  # by id: an op's own hash is slow


class Recorder(private.light_dispatch_mode()):  # type: ignore[misc]
    """The dispatch mode and the saved-tensor hooks for all the open blocks of one thread."""

    def __init__(self) -> None:
        super().__init__()
        self.policies: list[Policy] = []
        self.classifier: SaveClassifier | None = None  # from the first block that compresses
        self._values: dict[weakref.ref[torch.UntypedStorage], StorageValue] = {}
        self._recent: collections.deque[weakref.ref[StorageValue]] = collections.deque()
        self._replaying = threading.RLock()  # one backward runs on a thread per device

    def close(self) -> None:
        for key in tuple(self._values):
            snapshots.unmark_unless_shared(key)
        self._values.clear()

    def in_charge(self) -> bool:
        """Whether the innermost saved-tensor hooks are this recorder's."""
        hooks = private.top_hooks(True)
        return hooks is not None and hooks[0] == self.pack

    @private.never_compiled
    def __torch_dispatch__(
        self, op: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (known := _operators.get(id(op))) is None:
            known = _operators[id(op)] = private.bare(op), info_for(op)
        call, info = known
        if info is None:
            return call(*args, **kwargs) if kwargs else call(*args)
        kwargs, classifier, recipe = kwargs or _NO_KEYWORDS, self.classifier, None
        if classifier is not None:
            classifier.before(info, args)
        if info.replayable and self._may_replay(info):
            recipe = self._recipe_for(info, args, kwargs)
        result = (
            self._call_undisturbed(call, info, args, kwargs)
            if info.disturbed
            else call(*args, **kwargs)
        )
        first = result[0] if type(result) is tuple and result else result
        if recipe is not None and type(first) is torch.Tensor and not first.is_inference():
            recipe.layout = layout_of(first)
            self._remember(first, recipe)
        if classifier is not None:
            classifier.after(info, args, first)
        return result

    def _call_undisturbed(
        self, call: Operator, info: OperatorInfo, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Run an operator that writes, or whose kernel needs what a dispatch mode switches off."""
        with info.undisturbed():
            for tensor in info.written(args, kwargs) if info.writes else ():
                self._before_write(tensor)
            result = call(*args, **kwargs)
        if info.name == "bernoulli_" and self._may_replay(info):
            self.offer(result, packing.drawn_mask(result))
        return result

    def _may_replay(self, info: OperatorInfo) -> bool:
        """Whether the present modes allow a recipe for this operator's result."""
        policy = current_policy()
        if policy is None or not (policy.balanced and torch.is_grad_enabled() and self.in_charge()):
            return False
        return not (policy.compress and info.name == "_softmax")  # it magnifies its input's error

    def _value_of(self, tensor: torch.Tensor) -> StorageValue | None:
        """What the tensor's storage holds now. None for a sparse, nested or subclassed tensor."""
        if type(tensor) not in PLAIN_TYPES or tensor.is_nested:
            return None
        try:
            storage = tensor.untyped_storage()
        except NotImplementedError:  # it is sparse, or opaque
            return None
        if (value := self._values.get(weakref.ref(storage))) is not None:
            if value.marked:
                if private.is_copy_on_write(tensor):
                    return value
            elif value.stamp is None or value.stamp == stamp_of(tensor):
                return value
        elif plain_storage(tensor) is None:
            return None
        value = self._values[weakref.ref(storage, self._values.pop)] = StorageValue(
            storage.nbytes()
        )
        return value

    def _recipe_for(
        self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]
    ) -> TorchRecipe | None:
        """The call as a recipe, which lacks only its layout, or None if there can be none."""
        operands: list[ValueView] = []
        noted = self._with_operands(info.isolated(args) if info.has_statistics else args, operands)
        if noted is None or not operands:
            return None
        if info.in_place and not _can_replay_in_place(operands):
            return None
        if "device" in kwargs:
            if kwargs["device"] != args[0].device and operands[0].value.price:
                return None  # bytes on one device do not pay for bytes on another
            kwargs = {**kwargs, "non_blocking": False} if kwargs.get("non_blocking") else kwargs
        return TorchRecipe(info, noted, kwargs, operands)

    def _with_operands(self, args: Any, operands: list[ValueView]) -> list[Any] | None:
        """The arguments, with each tensor replaced by an operand. None if one cannot be read."""
        noted = []
        for each in args:
            if type(each) is list:
                if (each := self._with_operands(each, operands)) is None:
                    return None
            elif type(each) not in _CONSTANTS and isinstance(each, torch.Tensor):
                if (value := self._value_of(each)) is None:
                    return None
                if value.recipe is not None and (value.holds or not each.is_leaf):
                    each = ValueView(value, layout_of(each))
                elif (each := self._operand(each, value)) is None:
                    return None
                operands.append(each)
            noted.append(each)
        return noted

    def _operand(self, tensor: torch.Tensor, value: StorageValue) -> ValueView | None:
        """A tensor that is a leaf or has no recipe, as an operand that holds a snapshot of it."""
        weight, storage = is_weight(tensor), tensor.untyped_storage()
        if value.recipe is not None and not weight:
            return ValueView(value, layout_of(tensor))
        if is_transient(tensor):
            return None
        if (memory := snapshots.take(tensor, storage, self._values)) is None:
            return None
        value.marked |= type(memory) is snapshots.StorageSnapshot
        if weight:
            value.recipe, value.price = None, 0
        return ValueView(value, memory)

    def _remember(self, result: torch.Tensor, recipe: TorchRecipe) -> None:
        """Keep the recipe that made `result`, if it may hold fewer bytes than the result."""
        storage = result.untyped_storage()
        key = weakref.ref(storage, self._values.pop)
        price: float = recipe.pinned
        depth = 0
        for operand in recipe.operands:
            source = operand.value
            if not source.holds:
                price += source.price
            if source.recipe is not None:
                depth = max(depth, source.depth + (source.saves > 0))
                if source.readers and (same_cast := _same_cast(recipe, source.readers)):
                    if snapshots.mark(result, storage) is not None:
                        self._values[key] = same_cast
                    return
        value = StorageValue(storage.nbytes())
        value.recipe, value.depth = recipe, depth
        value.price = price if price <= value.nbytes else values.cost(value)
        # A tie is kept for now: an input may yet be saved, which would make it free.
        if value.price <= value.nbytes:
            value.marked = snapshots.mark(result, storage) is not None
            if not value.marked:
                value.stamp = stamp_of(result)
            self._values[key] = value
            self._recent.append(weakref.ref(value))
            if len(self._recent) > _MAX_UNHELD_RECIPES and (oldest := self._recent.popleft()()):
                oldest.forget()

    def offer(self, result: torch.Tensor, recipe: TorchRecipe | None) -> None:
        """Note a recipe without operands, for a tensor that no operator of torch's can remake."""
        if recipe is not None and plain_storage(result) is not None:
            self._remember(result, recipe)

    def _before_write(self, tensor: torch.Tensor) -> None:
        """Forget the value of a storage that is about to be written."""
        if not private.has_storage(tensor) or private.is_functorch_tensor(tensor):
            return
        storage = tensor.untyped_storage()
        if (value := self._values.pop(weakref.ref(storage), None)) is None:
            return
        if value.marked:
            snapshots.unmark(storage)  # the write may be a resize
        if value.recipe is not None and value.recipe.packed:
            value.recipe.packed.before_write()

    @private.never_compiled
    def pack(self, tensor: torch.Tensor) -> SavedView | Watch | list[Any]:
        """The saved-tensor hook: what autograd is to keep in place of the tensor."""
        policy = current_policy()
        if policy is None or (value := self._value_of(tensor)) is None:
            return watching(tensor)
        if self.classifier is None:
            return keep(tensor, value, policy, None)
        if not policy.compress:
            return keep(tensor, value, policy, Precision.EXACT)
        if policy.balanced and value.recipe is not None and is_cast_weight(tensor):
            # The cache would hold every weight's cast through the peak. Without it, the gradients
            # of a weight's readers are summed in float32: other bits, so only here.
            torch.clear_autocast_cache()
        return self.classifier.defer(tensor, functools.partial(keep_or_copy, tensor, value, policy))

    @private.never_compiled
    def unpack(self, saved: SavedView | Watch | list[Any]) -> torch.Tensor:
        """The other saved-tensor hook: the tensor again, replayed or unpacked if need be."""
        kept: Any = saved[0] if type(saved) is list else saved
        where: Any = kept.where if type(kept) is SavedView else kept
        if type(where) is not tuple:
            where.check()  # hooks turn torch's own check off
            return where.tensor
        with self._replaying:
            memory = kept.value.memory or current_replay().fetch(kept.value)
        return viewed(memory.read(), where)


def _same_cast(recipe: TorchRecipe, readers: set[StorageValue]) -> StorageValue | None:
    """The held result of an identical cast. Autocast makes one for each reader of a value."""
    if recipe.info.name == "_to_copy":
        for reader in tuple(readers):
            other = reader.recipe
            if (
                other is not None
                and other.info is recipe.info
                and (other.kwargs, other.operands[0].where)
                == (recipe.kwargs, recipe.operands[0].where)
            ):
                return reader
    return None


def _can_replay_in_place(operands: list[ValueView]) -> bool:
    """Whether an in-place op's target can be made again, and no other operand overlaps it."""
    first, *others = operands
    return not isinstance(first.where, WatchedMemory) and all(
        x.value is not first.value for x in others
    )
