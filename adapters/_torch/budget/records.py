"""What a measured step notes of its module calls and of autograd's saves, as they happen."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

from torch import nn

from gradbridge.adapters._torch.budget.ledger import Ledger, Lifetime
from gradbridge.adapters._torch.budget.sites import CallSite
from gradbridge.adapters._torch.budget.techniques import InputPacking, TechniqueTrial


class CallPart(NamedTuple):
    """One saved tensor of a call, or one call inside it that will be run again."""

    held: set[Lifetime]  # until backward
    nbytes: int  # that backward needs at once
    call: "CallRecord | None"


class CallRecord:
    """One call of a module. `start` and `end` are ticks, and `saves` indexes the step's saves."""

    def __init__(self, site: CallSite, number: int, start: int, first_save: int) -> None:
        self.site, self.number = site, number  # how often the site had been called before
        self.start = self.end = start
        self.saves = range(first_save, first_save)
        self.parts: list[CallPart] = []
        self.work_key: Hashable = None  # equal for calls that do the same work
        self.inputs: set[Lifetime] = set()  # all that a second run needs to be kept
        self.given: dict[int | str, Lifetime] = {}  # the arguments that are tensors themselves
        self.writable: set[Lifetime] = set()  # the buffers, of which a second run gets copies
        self.held = 0  # the bytes of those copies
        self.overhead = 0  # the host's nanoseconds for noting what a second run needs
        self.packing: InputPacking | None = None


class SaveRecord:
    """One tensor that autograd saved, with the ticks that `SavedUse` explains."""

    def __init__(self, lifetime: Lifetime, made: int) -> None:
        self.lifetime, self.made = lifetime, made
        self.read: int | None = None
        self.done: int | None = None
        self.released: int | None = None
        self.kept_by_double_backward = False  # it was read under `create_graph`
        self.dropped_by: CallRecord | None = None
        self.watch: object = None  # a weak reference to the slot, which calls `release`

    def release(self, owner: weakref.ref[Ledger], _: object) -> None:
        if (ledger := owner()) is not None:
            self.released = ledger.tick
        self.watch = None


class StepRecord:
    def __init__(self, model: nn.Module, ledger: Ledger) -> None:
        self.model, self.ledger = model, ledger
        self.saves: list[SaveRecord] = []
        self.calls: list[CallRecord] = []  # the calls that could be rerun
        self.reruns: list[CallRecord] = []  # the calls that this step reruns
        self.called: set[CallSite] = set()
        self.pinned: set[Lifetime] = set()  # the inputs of `calls`
        self.trials: dict[Hashable, list[TechniqueTrial]] = {}  # by `CallRecord.work_key`
        self.loss_tick = self.loss_bytes = 0  # what is set aside for a loss outside the model
