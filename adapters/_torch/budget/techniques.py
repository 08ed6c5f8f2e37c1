"""The techniques by which a module call can hold less for backward, and trials of them."""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.blocks import Block, Undo, enter
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._saving.policy import Policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget.copies import tensors_in
from gradbridge.adapters._torch.budget.meters import Meter, Moment
from gradbridge.adapters._torch.budget.rerun import Rerun, SavedSlot, start_hooks
from gradbridge.adapters._torch.budget.sites import Arguments, CallSite, Forward
from gradbridge.adapters._torch.checkpointing import blocks

RERUN, RERUN_PACKED = "run again", "run again from packed inputs"
BALANCED, BALANCED_INT8 = '"balanced"', '"balanced" in int8'


class PackingOptions(NamedTuple):
    """The `compress` and `offload` options of a budget."""

    compress: bool
    offload: bool

    def packing_policy(self) -> Policy | None:
        """A new policy for the inputs of one step's reruns, which are offloaded in one queue."""
        if not any(self):
            return None
        return Policy(balanced=False, compress=self.compress, offload=self.offload)


def call_with(
    technique: str,
    site: CallSite,
    forward: Forward,
    arguments: Arguments,
    device: torch.device,
    packing: Policy | None,
) -> object:
    """Make the call under this technique, and return its result."""
    args, kwargs = arguments
    if technique in (BALANCED, BALANCED_INT8):
        with Block(functools.partial(_start_balanced, technique)):
            return forward(*args, **kwargs)
    slots: list[weakref.ref[SavedSlot]] = []
    # Under a dispatch mode, only the slower alias shares the tensor's version counter.
    alias = private.alias if private.modes() else torch.Tensor.detach

    @private.never_compiled
    def pack(tensor: torch.Tensor) -> SavedSlot:
        slots.append(weakref.ref(slot := SavedSlot(tensor, alias(tensor))))
        return slot

    rerun = Rerun(site, forward, arguments, device)
    with Block(functools.partial(start_hooks, pack, SavedSlot.read)):
        result = forward(*args, **kwargs)
    if slots and rerun.finish():
        rerun.drop(slots, tensors_in(result))
        if technique == RERUN_PACKED and packing is not None:
            rerun.pack_inputs(packing)
    return result


def _start_balanced(technique: str, undo: Undo) -> None:
    Policy(balanced=True, compress=technique == BALANCED_INT8, offload=False).start(undo)
    enter(blocks.block(), undo)


class InputPacking(NamedTuple):
    """The bytes and the time that packing a call's inputs took."""

    places: Sequence[int | str]  # of the arguments that were packed
    on_device: int
    offloaded: Sequence[int]  # the bytes of each
    start: Moment
    end: Moment


def pack_inputs(rerun: Rerun, policy: Policy, meter: Meter) -> InputPacking | None:
    start, packed = meter.now(), rerun.pack_inputs(policy)
    if not packed:
        return None
    on_device = sum(each.nbytes - each.offloaded for each in packed.values())
    offloaded = [each.offloaded for each in packed.values()]
    return InputPacking(list(packed), on_device, offloaded, start, meter.now())


class TechniqueTrial(NamedTuple):
    """The bytes that a call held under a technique, and how long it took."""

    technique: str
    held: int
    nanoseconds: int  # of the call's forward


def trials(rerun: Rerun, packing_options: PackingOptions, meter: Meter) -> list[TechniqueTrial]:
    """Run a call's forward again under each strategy of the recorder, only to measure it."""

    def measure(technique: str) -> TechniqueTrial:
        with rerun.restored() as (args, kwargs):
            # The recorder would take a leaf for a weight, which costs nothing.
            args = tuple(map(_as_activation, args))
            kwargs = {name: _as_activation(each) for name, each in kwargs.items()}
            counter, start = _StoreCounter(), meter.now()  # type: ignore[abstract]
            with Block(functools.partial(counter.start, technique)):
                rerun.forward(*args, **kwargs)
            return TechniqueTrial(technique, counter.nbytes, meter.nanoseconds(start, meter.now()))

    # The faster of two runs, as the first fills caches.
    return [
        min(measure(x), measure(x)) for x in (BALANCED, *[BALANCED_INT8] * packing_options.compress)
    ]


def _as_activation(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) and value.requires_grad else value


class _StoreCounter(events.Listener):
    """Adds up what the recorder says that it keeps."""

    nbytes = 0

    def start(self, technique: str, undo: Undo) -> None:
        undo.append(self._stop)
        events.listeners.append(self)
        _start_balanced(technique, undo)

    def _stop(self) -> None:
        if self in events.listeners:
            events.listeners.remove(self)

    def stored(self, op: str, nbytes: int, key: int, array: Array = None) -> None:
        self.nbytes += nbytes

    def packed(self, op: str, nbytes: int, compressed: int, offloaded: int) -> None:
        self.nbytes += nbytes
