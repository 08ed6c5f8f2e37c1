"""The "balanced" strategy: keeping a value's recipe in its place, and replaying it in backward.

A recipe *pins* the arrays that it reads, and that nothing else is sure to keep alive. A result gets
a recipe only if all its pins are no larger than the result, and if the pins that no node has kept
yet are smaller. So "balanced" never holds more than "none".
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gradbridge.adapters._arrays import host_memory
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.graph import Leaf, OpNode
from gradbridge.autodiff._engine.op import Op
from gradbridge.autodiff._engine.operands import snapshot
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import BORROWED, Tensor
from gradbridge.autodiff._types import Operand

_UNTRACKED_DEPTH = 8  # no backward frees these recipes, so a loop must not chain them for ever
_clock = itertools.count().__next__


class Stored:
    """A value that is held as an array, and from which recipes start."""

    __slots__ = (
        "adapter", "data", "device", "exact", "free", "guards", "kept", "key", "lossy", "nbytes",
        "scope", "unpack",
    )  # fmt: skip

    def __init__(self, tensor: Tensor, free: bool) -> None:
        self.data, self.adapter, self.guards = tensor._data, tensor._adapter, tensor._guards
        self.key, self.nbytes = self.adapter.buffer(self.data)
        self.scope = self.adapter.scope(self.data)  # its stream must wait for whoever reads it
        self.free = free  # a weight, or kept by its own node: it outlives any recipe that reads it
        self.kept = False  # some node has kept it, though perhaps on a branch that will die
        self.device = self.adapter.device_of(self.data)
        self.unpack: Callable[[], Array] | None = None  # in place of `data`, once it is packed
        self.exact = False  # it must not be compressed, as it is made of weights
        self.lossy = False  # it has been compressed

    @property
    def pins(self) -> dict[int, "Stored"]:
        return {} if self.free else {self.key: self}

    def read(self) -> Array:
        for guard in self.guards:
            guard.check()
        return self.data if self.unpack is None else self.unpack()


class Recipe:
    """How to make a value again. `pins` is what that keeps alive beyond what is held anyway."""

    __slots__ = (
        "__weakref__", "adapter", "depth", "exact", "lossy", "op", "order", "pins", "readers",
        "scope", "scopes", "sources", "static",
    )  # fmt: skip

    def __init__(
        self,
        result: Tensor,
        op: Op,
        sources: list[Any],
        static: dict[str, object],
        pins: dict[int, Stored],
    ) -> None:
        self.op, self.sources, self.static, self.pins = op, sources, static, pins
        self.adapter, self.scope = result._adapter, result._adapter.scope(result._data)
        # A transfer reads on its source's stream. The recipe's own comes last, to be current.
        others = {getattr(source, "scope", None) for source in sources} - {None, self.scope}
        self.scopes: list[Any] = [*others, self.scope] if self.scope else list(others)
        self.order, self.exact, self.lossy = _clock(), False, False
        self.readers: set[weakref.ref[object]] = set()  # the calls and recipes that need the value
        self.depth: int = 1 + max((source.depth for source in self.recipes()), default=0)
        for source in self.recipes():
            source.add_reader(self)

    def recipes(self) -> list["Recipe"]:
        return [source for source in self.sources if type(source) is Recipe]

    def add_reader(self, reader: object) -> None:
        self.readers.add(weakref.ref(reader, self.readers.discard))


def is_free(tensor: Tensor) -> bool:
    """Whether the Tensor's memory is held through backward whatever else reads it."""
    return type(tensor._node) is Leaf or (type(tensor._source) is Stored and tensor._source.free)


def source_of(tensor: Tensor) -> Stored | Recipe:
    """How a recipe would get the Tensor's value: by its own recipe, or else as it is stored."""
    if tensor._source is None:
        tensor._source = Stored(tensor, is_free(tensor))
    elif tensor._source.lossy and not ((policy := MODES.get().packing) and policy.compress):
        tensor._source = Stored(tensor, False)  # approximations stay in the blocks that allow them
    return tensor._source


def recipe_for(
    result: Tensor, op: Op, args: Sequence[Operand], static: dict[str, Any], read: Sequence[Operand]
) -> Recipe | None:
    """The result's recipe, if that is the smaller thing to keep.

    `read` has the operands that the result's own node keeps anyway, which so cost nothing.
    """
    if not op.memory_bound or any(type(arg) is Tensor and arg._guards is BORROWED for arg in args):
        return None
    sources = [source_of(arg) if type(arg) is Tensor else arg for arg in args]
    pins: dict[int, Stored] = {}
    for source in sources:
        pins.update(getattr(source, "pins", ()))
    for arg in read:
        for key in source_of(arg).pins if type(arg) is Tensor else ():
            pins.pop(key, None)
    if (charged := payable(pins, result._adapter, result._data)) is None:
        return None
    own = result._adapter.buffer(result._data)[1]
    at_worst = sum(pin.nbytes for pin in charged.values())
    if at_worst > own or sum(pin.nbytes for pin in charged.values() if not pin.kept) >= own:
        return None
    recipe = Recipe(result, op, sources, snapshot(static), charged)
    return recipe if result._node is not None or recipe.depth <= _UNTRACKED_DEPTH else None


def payable(pins: dict[int, Stored], adapter: Adapter, data: Array) -> dict[int, Stored] | None:
    """The pins that count against dropping `data`, or None if dropping it cannot pay for them.

    Accelerator memory is the scarce kind: it is worth any amount of host memory.
    """
    scarce = {key: pin for key, pin in pins.items() if not host_memory.is_host(pin.device)}
    if host_memory.is_host(adapter.device_of(data)):
        return None if scarce else pins
    return scarce


def hold(tensor: Tensor, node: OpNode) -> Recipe | None:
    """Note that `node` will read the Tensor's value, and return its recipe if it has one."""
    source = source_of(tensor)
    for pin in source.pins.values():
        pin.kept = True
        if events.listeners and pin.unpack is None:
            announce_stored(node.plan.op.name, pin.adapter, pin.data)
    if isinstance(source, Recipe):
        source.add_reader(node)
        return source
    source.free = source.free or tensor._node is node
    return None


def announce_stored(op: str, adapter: Adapter, data: Array) -> None:
    key, nbytes = adapter.buffer(data)
    for listener in tuple(events.listeners):
        listener.stored(op, nbytes, key, data)


class Replays:
    """One backward's replayed values. Each is made once, and dropped at its last read."""

    def __init__(self) -> None:
        self._waiting: dict[Recipe, tuple[Any, set[weakref.ref[object]]]] = {}

    def fetch(self, wanted: Sequence[Recipe], reader: object) -> dict[Recipe, Array]:
        """The values of these recipes, replayed in the order of forward, for one reader."""
        missing: set[Recipe] = set()
        stack = list(wanted)
        while stack:
            recipe = stack.pop()
            if recipe not in missing and recipe not in self._waiting:
                missing.add(recipe)
                stack += recipe.recipes()
        for recipe in sorted(missing, key=lambda recipe: recipe.order):  # the order of forward
            self._waiting[recipe] = self._replay(recipe), recipe.readers.copy()
        return self._take(wanted, reader)

    def _take(self, recipes: Sequence[Recipe], reader: object) -> dict[Recipe, Array]:
        """Hand replayed values to a reader, and drop each one that has no reader left."""
        values = {recipe: self._waiting[recipe][0] for recipe in recipes}
        for recipe in values:
            unread = self._waiting[recipe][1]
            unread.discard(weakref.ref(reader))
            if not unread:
                del self._waiting[recipe]
        return values

    def _replay(self, recipe: Recipe) -> Array:
        replayed = self._take(recipe.recipes(), recipe)
        values = [
            source.read() if type(source) is Stored else replayed.get(source, source)
            for source in recipe.sources
        ]
        forward = recipe.op.forwards[recipe.adapter]
        if not recipe.scopes:
            value = forward(*values, **recipe.static)
        else:
            with contextlib.ExitStack() as stack:
                for scope in recipe.scopes:
                    stack.enter_context(scope())
                value = forward(*values, **recipe.static)
        for listener in () if recipe.op.name == "unpack" else tuple(events.listeners):
            listener.replayed(recipe.op.name, recipe.adapter.nbytes(value))
        return value
