"""A record of each op's time, and of each allocation's size and lifetime, in one measured step.

A lifetime ends when the model's code drops its last tensor on that storage. The aliases that
autograd and the budget keep for backward do not count, so the planner can add those back for any
choice of what to keep. Time is counted in *ticks*: one for each op, module call and backward node.
"""

import functools
import heapq
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._saving.sizes import format_size
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget.meters import Meter, Moment, estimate_scratch
from gradbridge.adapters._torch.operators import OperatorInfo, info_for
from gradbridge.adapters._torch.types import Operator


class Lifetime:
    """One allocation. A write to a copy-on-write storage ends it, and starts another."""

    def __init__(self, number: int, nbytes: int, born: int, what: str, where: str) -> None:
        self.number, self.nbytes, self.born = number, nbytes, born
        self.what, self.where = what, where  # for messages: the dtype and shape, and the module
        self.dies: int | None = None
        self.kept_since: int | None = None  # the first tick from which backward needs it
        self.moved_to: Lifetime | None = None  # autograd's saves move with the storage
        self.tensors: dict[int, weakref.ref[torch.Tensor]] = {}

    def keep(self, since: int) -> None:
        self.kept_since = since if self.kept_since is None else min(since, self.kept_since)


def total_bytes(lifetimes: Iterable[Lifetime]) -> int:
    return sum(each.nbytes for each in lifetimes)


class Timing(NamedTuple):
    tick: int
    kind: Hashable  # equal for work that takes equally long
    start: Moment
    end: Moment
    replayable: bool = False


class Ledger(private.light_dispatch_mode()):  # type: ignore[misc]
    """The dispatch mode that keeps this record."""

    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self.meter = meter
        self.lifetimes: list[Lifetime] = []
        self.scratch = [0]  # for each tick, the bytes in use that belong to no `Lifetime`
        self.timings: list[Timing] = []
        self.where = "the model's own forward"  # the module or node that is running
        self.timing = True
        self.live = 0  # the bytes of the storages that have not been freed
        self.rerun_bytes = 0  # the bytes of the buffers' copies for the calls that are running
        # By the allocator's own count, where it has one: the step's start, and its peak above that.
        self.baseline, self.highest = (meter.usage() or (0, 0))[0], 0
        self._gathered, self._gathered_at_start = 0, _gathered_bytes()
        # Called before each op of forward that writes to a tensor, or that is a collective.
        self.on_write: Callable[[torch.Tensor, bool], None] | None = None
        self.on_collective: Callable[[], None] | None = None
        self._by_storage: dict[weakref.ref[torch.UntypedStorage], Lifetime] = {}

    @property
    def tick(self) -> int:
        return len(self.scratch) - 1

    def advance(self) -> int:
        self.scratch.append(self._gathered + self.rerun_bytes)
        return self.tick

    def count_gathered_weights(self) -> None:
        """FSDP gathers and frees a module's weights by resizing storages, which no op shows."""
        self._gathered = max(_gathered_bytes() - self._gathered_at_start, 0)

    def end_forward(self) -> None:
        self.on_write, self.on_collective, self.timing = None, None, False

    def uninstall(self) -> None:
        private.set_modes([mode for mode in private.modes() if mode is not self])

    def paused(self) -> Block[None]:
        def start(undo: Undo) -> None:
            undo.append(functools.partial(private.set_modes, private.modes()))
            self.uninstall()

        return Block(start)

    @private.never_compiled
    def __torch_dispatch__(
        self, op: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        info, kwargs = info_for(op), kwargs or {}
        if info is None:
            result = op(*args, **kwargs)
            for tensor in self._dense([result]):
                is_new = op is torch.ops.aten.lift_fresh.default  # the result of `torch.tensor`
                self._follow(tensor, self.add(tensor) if is_new else self.find(tensor))
            return result
        try:
            with info.undisturbed():
                return self._run(op, info, args, kwargs)
        except torch.OutOfMemoryError as error:
            error.add_note(self._explain_shortage())
            raise

    def _explain_shortage(self) -> str:
        largest = heapq.nlargest(3, self._by_storage.values(), key=lambda each: each.nbytes)
        listed = "; ".join(f"{format_size(x.nbytes)} for {x.what} from {x.where}" for x in largest)
        return (
            f"gb.memory_budget was already holding as little as it can, in {self.where}. "
            f"The step's largest tensors are: {listed}. Use a smaller batch."
        )

    def _run(self, op: Operator, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        tick, written = self.advance(), list(info.written(args, kwargs))
        if self.on_collective is not None and "c10d" in getattr(op, "namespace", ""):
            self.on_collective()
        if self.on_write is not None:
            for tensor in written:
                self.on_write(tensor, "out" in kwargs)
        inputs = list(self._dense(args))
        shared = [(x, private.address(x)) for x in inputs if private.is_copy_on_write(x)]
        before, made = self.meter.usage(), self.live
        start = self.meter.now() if self.timing else 0
        result = op(*args, **kwargs)
        end = self.meter.now() if self.timing else 0
        for tensor, address in shared:
            old = self.find(tensor)
            if private.address(tensor) != address and old is not None and old.born < tick:
                self.move_for_write(tensor, old)
        results = list(self._dense([result]))
        for tensor in results:
            is_target = any(tensor is each for each in written)
            self._follow(tensor, self.find(tensor) if is_target else self.add(tensor))
        if self.timing:
            kind = id(op), *((x.shape, x.dtype) for x in inputs)
            self.timings.append(Timing(tick, kind, start, end, info.replayable))
        # cuDNN's first call for a shape tries every algorithm, with all the memory that it finds.
        tuning = "convolution" in info.name and torch.backends.cudnn.benchmark
        if before is None or tuning or (after := self.meter.usage()) is None:
            self.scratch[tick] += estimate_scratch(info, inputs, results)
        else:
            self.scratch[tick] += max(after[1] - before[1] - (self.live - made), 0)
            self.highest = max(self.highest, before[0] + after[1] - before[1] - self.baseline)
        return result

    def _dense(self, values: Iterable[object]) -> Iterator[torch.Tensor]:
        """The tensors among these that own memory on the device, and those inside wrappers."""
        for each in values:
            if isinstance(each, list | tuple):
                yield from self._dense(each)
            elif isinstance(each, torch.Tensor):
                if inner := private.inner_tensors(each):
                    yield from self._dense(inner)
                elif each.device == self.meter.device and _has_plain_memory(each):
                    yield each

    def counts(self, tensor: torch.Tensor) -> bool:
        return next(self._dense([tensor]), None) is not None

    def find(self, tensor: torch.Tensor) -> Lifetime | None:
        dense = next(self._dense([tensor]), None)
        return None if dense is None else self._by_storage.get(weakref.ref(dense.untyped_storage()))

    def add(self, tensor: torch.Tensor, *, new: bool = True) -> Lifetime:
        """The tensor's record, made now if there is none. Only `new` memory has a size."""
        return self.find(tensor) or self._open(tensor, new)

    def follow(self, tensor: torch.Tensor, *, new: bool) -> Lifetime:
        """`add`, and watch for the tensor's end. It is for results of code that no mode sees."""
        self._follow(tensor, lifetime := self.add(tensor, new=new))
        return lifetime

    def _open(self, tensor: torch.Tensor, new: bool) -> Lifetime:
        lifetime = Lifetime(len(self.lifetimes), 0, new * self.tick, "", self.where)
        self.lifetimes.append(lifetime)
        if (dense := next(self._dense([tensor]), None)) is not None:
            storage, dtype = dense.untyped_storage(), str(dense.dtype).removeprefix("torch.")
            lifetime.nbytes, lifetime.what = new * storage.nbytes(), f"{dtype}{list(dense.shape)}"
            self.live += lifetime.nbytes
            freed = functools.partial(_storage_freed, weakref.ref(self))
            self._by_storage[weakref.ref(storage, freed)] = lifetime
        return lifetime

    def move_for_write(self, tensor: torch.Tensor, lifetime: Lifetime) -> None:
        """The storage moves to new memory for a write, and leaves the old to a snapshot."""
        key = weakref.ref(next(self._dense([tensor])).untyped_storage())
        tensors = [each() for each in lifetime.tensors.values()]
        _storage_freed(weakref.ref(self), key)
        successor = lifetime.moved_to = self._open(tensor, new=True)
        successor.kept_since = lifetime.kept_since
        for each in tensors:
            if each is not None:
                self._follow(each, successor)

    def _follow(self, tensor: torch.Tensor, lifetime: Lifetime | None) -> None:
        if lifetime is not None and lifetime.nbytes and id(tensor) not in lifetime.tensors:
            tensor_freed = functools.partial(
                _tensor_freed, weakref.ref(self), lifetime.number, id(tensor)
            )
            lifetime.tensors[id(tensor)], lifetime.dies = weakref.ref(tensor, tensor_freed), None

    def forget_emptied(self) -> None:
        """Leave out the storages that FSDP has freed, which are counted as gathered weights."""
        for key, lifetime in list(self._by_storage.items()):
            if lifetime.nbytes and (storage := key()) is not None and not storage.nbytes():
                lifetime.nbytes = 0


def _gathered_bytes() -> int:
    return sum(each.untyped_storage().nbytes() for each in private.gathered_by_fsdp())


def _has_plain_memory(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or private.is_functorch_tensor(tensor))
        and private.has_storage(tensor)
    )


def _tensor_freed(owner: weakref.ref[Ledger], number: int, tensor_id: int, _: object) -> None:
    if (ledger := owner()) is not None:
        lifetime = ledger.lifetimes[number]
        lifetime.tensors.pop(tensor_id, None)
        # Otherwise it ends with its storage, which torch may hold by aliases that no mode sees.
        if not lifetime.tensors and lifetime.kept_since is not None:
            lifetime.dies = ledger.tick


def _storage_freed(owner: weakref.ref[Ledger], key: weakref.ref[torch.UntypedStorage]) -> None:
    if (ledger := owner()) is not None and (lifetime := ledger._by_storage.pop(key, None)):
        ledger.live -= lifetime.nbytes
        lifetime.tensors.clear()
        if lifetime.dies is None:
            lifetime.dies = ledger.tick
