"""Dropping what autograd saves in a module call, and running the call again when backward asks.

`torch.utils.checkpoint` does the same, but must be chosen before the call, and repeats its side
effects. Here the tensors are dropped after the call, when its size and its writes are known.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from gradbridge.adapters._contract.blocks import Block, Undo, shared_lock
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._saving.packed import Packed
from gradbridge.adapters._saving.policy import Policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget import fingerprints
from gradbridge.adapters._torch.budget.copies import tensors_in
from gradbridge.adapters._torch.budget.fingerprints import Fingerprints
from gradbridge.adapters._torch.budget.global_settings import GlobalSettings
from gradbridge.adapters._torch.budget.meters import host_time
from gradbridge.adapters._torch.budget.outer_state import OuterState
from gradbridge.adapters._torch.budget.sites import Arguments, CallSite, Forward
from gradbridge.adapters._torch.budget.state import CallState
from gradbridge.adapters._torch.operators import info_for
from gradbridge.adapters._torch.types import Operator
from gradbridge.adapters._torch.watch import is_weight

T = TypeVar("T")
_LAST = 3  # a factor among so many of a call's last tensors may reach no other that it saves
_rerunning = shared_lock()  # a rerun swaps attributes and globals that other calls may share


class SavedSlot:
    """What autograd keeps in place of a tensor. A `Rerun` can empty it, and fill it again."""

    __slots__ = ("__weakref__", "is_weight", "leaf", "rerun", "spec", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, alias: torch.Tensor) -> None:
        """`alias` shares the tensor's memory and version counter, but not its graph."""
        self.tensor: torch.Tensor | None = alias
        self.spec, self.version = _spec_of(alias), private.version(alias)
        self.rerun: Rerun | None = None
        base = private.base(tensor)
        self.leaf = weakref.ref(base) if base.is_leaf else None  # None for an activation
        self.is_weight = self.leaf is not None and is_weight(base)

    def is_intact(self) -> bool:
        return self.tensor is None or private.version(self.tensor) == self.version

    def refill(self, tensor: torch.Tensor, alias: torch.Tensor) -> None:
        self.tensor = alias
        # If both runs saved the same tensor, such as a global, a write between them must raise.
        if self.leaf is None or self.leaf() is not private.base(tensor):
            self.version = private.version(alias)

    def read(self) -> torch.Tensor:
        if self.tensor is None and self.rerun is not None:
            self.rerun.refill()
        tensor = self.tensor
        assert tensor is not None
        if not self.is_intact():  # hooks turn torch's own check off
            raise BridgeRuntimeError(
                f"A tensor that backward needs ({self.spec[0]}, {self.spec[1]}) has been modified "
                "by an inplace operation. Make the change after backward, or on a clone()."
            )
        if self.rerun is not None and _graph_is_kept():
            self.tensor = None
        return tensor


def _spec_of(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size | None]:
    return tensor.dtype, None if tensor.is_nested else tensor.shape


def _graph_is_kept() -> bool:
    return private.current_graph_task_id() < 0 or private.graph_task_keeps_graph()


def start_hooks(
    pack: Callable[[torch.Tensor], T], unpack: Callable[[T], torch.Tensor], undo: Undo
) -> None:
    """Install saved-tensor hooks, as a part of a `Block`."""

    def end() -> None:
        if (hooks := private.top_hooks(True)) is not None and hooks[0] == pack:
            private.pop_hooks()

    undo.append(end)
    private.push_hooks(pack, unpack)


class _IdleMode(private.light_dispatch_mode()):  # type: ignore[misc]
    """A dispatch mode that does nothing. Under any mode, `ctc_loss` saves other tensors."""

    def start(self, undo: Undo) -> None:
        undo.append(functools.partial(private.set_modes, private.modes()))
        private.push_mode(self)

    @private.never_compiled
    def __torch_dispatch__(
        self, op: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with contextlib.nullcontext() if (info := info_for(op)) is None else info.undisturbed():
            return op(*args, **kwargs or {})


class _Refilled(Exception):
    """Ends a rerun at its last saved tensor, which often spares the module's last matmul."""


class Rerun:
    """A module call that can be repeated. Make it just before the call, and `finish` it after."""

    def __init__(
        self, site: CallSite, forward: Forward, arguments: Arguments, device: torch.device
    ) -> None:
        self._path, self.forward, self._device = site.path, forward, device
        self._slots: Sequence[weakref.ref[SavedSlot]] = ()
        # A rerun must save the `_exact` tensors again. The `_doubtful` ones have no graph, and may
        # be a kernel's workspace. So if one of those differs, the call's `_results` decide.
        self._exact: Fingerprints | None = None
        self._doubtful: Fingerprints | None = None
        self._results: Fingerprints | None = None
        self._had_mode = bool(private.modes())
        self._failure = ""  # how a rerun differed from the first run
        began = host_time()
        self._settings = GlobalSettings(device)  # outside `unobserved`, which hides autocast
        with private.unobserved():
            self.state = CallState(site.members, arguments)
            self.overhead = host_time() - began  # without the outer state, which later steps reuse
            self.outer = OuterState(site, self.state.pop_uncopied())

    def finish(self) -> bool:
        """At the end of the call. Returns False if it has turned out not to be repeatable."""
        with private.unobserved():
            self._settings.forget_unused_generators()
            return self.state.finish()

    def drop(self, slots: Iterable[weakref.ref[SavedSlot]], results: list[torch.Tensor]) -> None:
        """Empty the call's slots, which keep this object alive from now on."""
        self._slots = list(slots)
        alive = {at: slot for at, each in enumerate(self._slots) if (slot := each()) is not None}
        with private.unobserved():
            self._take_fingerprints(alive, results)
        for slot in alive.values():
            slot.tensor, slot.rerun = None, self

    def _take_fingerprints(self, slots: dict[int, SavedSlot], results: list[torch.Tensor]) -> None:
        exact: dict[int, torch.Tensor] = {}
        doubtful: dict[int, torch.Tensor] = {}
        positions = {id(slot): position for position, slot in slots.items()}
        # A call inside this one has dropped its tensors already.
        for inner in {slot.rerun for slot in slots.values() if slot.rerun is not None}:
            for rows, known in (exact, inner._exact), (doubtful, inner._doubtful):
                for each in known.positions if known else ():
                    if known and (position := positions.get(id(inner._slots[each]()))) is not None:
                        rows[position] = known.row(each)
        seen: set[tuple[int, int]] = set()  # several ops may save one tensor
        for position, slot in slots.items():
            tensor = slot.tensor
            if slot.rerun is not None or tensor is None or slot.is_weight or not slot.is_intact():
                continue
            if not fingerprints.can_take(tensor, self._device):
                continue
            if (memory := (private.address(tensor), tensor.nbytes)) in seen:
                continue
            is_last = position >= len(self._slots) - _LAST
            if slot.leaf is None or (is_last and fingerprints.could_scale(tensor, results)):
                exact[position] = fingerprints.take(tensor)
            elif tensor.is_cpu:  # a GPU could not say in time whether the rerun has to go on
                doubtful[position] = fingerprints.take(tensor)
            else:
                continue
            seen.add(memory)
        self._exact = Fingerprints(exact) if exact else None
        taken = (x for x in enumerate(results) if fingerprints.can_take(x[1], self._device))
        if doubtful and (rows := {at: fingerprints.take(each) for at, each in taken}):
            self._doubtful, self._results = Fingerprints(doubtful), Fingerprints(rows)

    def pack_inputs(self, policy: Policy) -> dict[int | str, Packed]:
        """Compress or offload the activations that the call was given, by position or keyword."""
        packed = self.state.pack(policy)
        if any(each.compressed for each in packed.values()):
            self._exact = self._doubtful = None  # a rerun from rounded inputs is meant to differ
        return packed

    def restored(self, *, last: bool = False) -> Block[Arguments]:
        """A block in which everything is as it was when the call began. It gives the arguments."""
        return Block(functools.partial(self._restore, last))

    def _restore(self, last: bool, undo: Undo) -> Arguments:
        self._settings.restore(undo)
        self.outer.restore(undo)
        arguments = self.state.restore(undo, last=last)
        if last:
            del self.state, self.outer  # now, so that no kernel has to copy what snapshots share
        return arguments

    def refill(self) -> None:
        """Run the call again, as far as its last saved tensor, and put those in the slots."""
        if self._failure:
            self._fail(self._failure)
        saved: list[torch.Tensor] = []
        is_in_doubt, results = False, None

        @private.never_compiled
        def pack(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal is_in_doubt
            alias = tensor.detach()
            if len(saved) < len(self._slots):
                saved.append(alias)
                if (slot := self._slots[len(saved) - 1]()) is not None:
                    if slot.spec != (spec := _spec_of(alias)):
                        self._fail(f"it saved {spec} where it had saved {slot.spec}")
                    slot.refill(tensor, alias)
            if len(saved) == len(self._slots) and not is_in_doubt:
                is_in_doubt = self._doubtful is not None and bool(self._doubtful.changed_in(saved))
                if not is_in_doubt:
                    raise _Refilled
            return alias

        def start(undo: Undo) -> None:
            if self._had_mode and not private.modes():
                _IdleMode().start(undo)
            start_hooks(pack, _as_it_is, undo)

        with _rerunning, self.restored(last=not _graph_is_kept()) as (args, kwargs), Block(start):
            try:
                results = tensors_in(self.forward(*args, **kwargs))
            except Exception:
                # After the last save it is `_Refilled`, which TorchScript wraps in another error.
                if self._failure or is_in_doubt or len(saved) < len(self._slots):
                    raise
            if len(saved) < len(self._slots):
                self._fail("it saved fewer tensors")
            fail = functools.partial(self._fail, "it computed other values")
            if self._exact is not None:
                fingerprints.check(self._exact.changed_in(saved), fail)
            if is_in_doubt and self._results is not None and results is not None:
                fingerprints.check(self._results.changed_in(results), fail)
        saved.clear()  # the graph of the rerun, if anything has kept it, refers to `pack`

    def _fail(self, how: str) -> NoReturn:
        self._failure = how
        for reference in self._slots:  # so that a second backward raises too
            if (slot := reference()) is not None:
                slot.tensor = None
        raise BridgeRuntimeError(
            f"gb.memory_budget ran {self._path} again in backward, and {how}, so this step's "
            "gradients must not be used. The module depends on state that cannot be rewound, such "
            "as a clock, an iterator, an unseeded generator or a large array that was edited. "
            "Compute that value outside the module, and pass it in as an argument."
        )


@private.never_compiled
def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


private.never_compiled(SavedSlot.read)
