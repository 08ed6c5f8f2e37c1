"""Turning the record of a measured step into the planner's plain numbers."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._saving.offload import WINDOW
from gradbridge.adapters._saving.planner import Allocation, Option, Planner, SavedUse, StepProfile
from gradbridge.adapters._torch.budget import techniques
from gradbridge.adapters._torch.budget.records import CallRecord, StepRecord
from gradbridge.adapters._torch.budget.sites import CallSite

# The host's nanoseconds around the kernels, which the measured step's own overhead would hide.
_PER_OP, _PER_SAVE, _PER_REPLAYED_OP, _PER_CALL = 10_000, 15_000, 30_000, 200_000
_BYTES_PER_NANOSECOND = 20  # between a GPU and pinned memory
_UNTRACKED_BYTES = 6 << 10  # bytes, for scalars and for reading the generator's state

GRADIENTS = "the parameters' gradients"  # what such allocations are called


class Measurement(NamedTuple):
    """All that is kept of a measured step."""

    planner: Planner
    least: int  # the peak of the measured step, which is the least budget
    calls: list[tuple[CallSite, int]]  # for each `Option.call`, its site and its number there
    called: set[CallSite]
    forward_nanoseconds: int


def measurement_of(record: StepRecord) -> Measurement:
    ledger = record.ledger
    last, clock = ledger.advance(), _Clock(record)
    allocations = [
        Allocation(x.nbytes, x.born, last if x.dies is None else x.dies, x.what, x.where)
        for x in ledger.lifetimes
    ]
    saves = []
    for save in record.saves:
        released = last if save.released is None else save.released
        read = last + 1 if save.read is None else save.read
        done = min(released, save.done or last)
        lifetime = save.lifetime
        while lifetime.moved_to is not None:
            lifetime = lifetime.moved_to
        saves.append(SavedUse(lifetime.number, save.made, read, done, released))
    calls = sorted(
        (x for x in record.calls if any(y.start <= x.start <= y.end for y in record.reruns)),
        key=lambda call: call.start,
    )
    options = [x for at, call in enumerate(calls) for x in _options(at, call, record, clock)]
    numbers = {(calls[option.call], option.technique): at for at, option in enumerate(options)}
    least_choice = [
        numbers[x, techniques.RERUN_PACKED if x.packing else techniques.RERUN]
        for x in record.reruns
    ]
    # The newest offloaded arrays stay on the GPU, and as many are reloaded ahead.
    offloaded = [size for call in calls if call.packing for size in call.packing.offloaded]
    scratch = np.array(ledger.scratch) + (WINDOW + 1) * max(offloaded, default=0)
    profile = StepProfile(allocations, saves, scratch.tolist(), options, least_choice)
    expected = Planner(profile).peak(least_choice)
    least = max(expected, ledger.highest) + _UNTRACKED_BYTES
    scratch += least - expected  # what the allocator counted, and no op showed
    scratch[record.loss_tick] += record.loss_bytes
    planner = Planner(profile._replace(scratch=scratch.tolist()))
    sites = [(call.site, call.number) for call in calls]
    return Measurement(planner, least, sites, record.called, clock.between(0, last))


class _Clock:
    """The times of forward's ops. Each op counts as the fastest like it, to leave out warm-up."""

    def __init__(self, record: StepRecord) -> None:
        ledger = record.ledger
        fastest: dict[Hashable, int] = {}
        for each in ledger.timings:
            _lower(fastest, each.kind, ledger.meter.nanoseconds(each.start, each.end))
        every, replayable = np.zeros((2, ledger.tick + 2), np.int64)
        for each in ledger.timings:
            every[each.tick + 1] = fastest[each.kind] + _PER_OP
            replayable[each.tick + 1] = each.replayable * (fastest[each.kind] + _PER_REPLAYED_OP)
        self._every, self._replayable = every.cumsum(), replayable.cumsum()
        self._packing: dict[Hashable, int] = {}
        self._overhead: dict[Hashable, int] = {}
        for call in record.calls:
            _lower(self._overhead, call.work_key, call.overhead)
            if packing := call.packing:
                taken = ledger.meter.nanoseconds(packing.start, packing.end)
                taken += sum(packing.offloaded) // _BYTES_PER_NANOSECOND
                _lower(self._packing, call.work_key, taken)

    def between(self, first: int, last: int) -> int:
        return int(self._every[last + 1] - self._every[first])

    def replaying(self, call: CallRecord) -> int:
        return int(self._replayable[call.end + 1] - self._replayable[call.start])

    def packing(self, call: CallRecord) -> int:
        return 2 * self._packing[call.work_key]  # there and back

    def overhead(self, call: CallRecord) -> int:
        return 2 * self._overhead[call.work_key]  # noting the call's state, and restoring it


def _lower(fastest: dict[Hashable, int], kind: Hashable, taken: int) -> None:
    fastest[kind] = min(taken, fastest.get(kind, taken))


def _options(at: int, call: CallRecord, record: StepRecord, clock: _Clock) -> Iterator[Option]:
    cost = clock.between(call.start, record.saves[call.saves[-1]].made) + _PER_CALL
    cost += _PER_SAVE * len(call.saves) + clock.overhead(call)
    inputs = tuple(sorted(each.number for each in call.inputs if each.nbytes))
    rerun = Option(at, techniques.RERUN, call.start, call.end, call.saves, cost, inputs, call.held)
    yield rerun
    if packing := call.packing:
        packed = tuple(call.given[place].number for place in packing.places)
        yield rerun._replace(
            technique=techniques.RERUN_PACKED,
            nanoseconds=cost + clock.packing(call),
            pinned=tuple(each for each in inputs if each not in packed),
            held=call.held + packing.on_device,
            unpacked=packed,
        )
    for trial in record.trials.get(call.work_key, ()):
        cost = max(trial.nanoseconds - clock.between(call.start, call.end), 0)
        cost *= (
            2 if trial.technique == techniques.BALANCED_INT8 else 1
        )  # unpacking takes as long as packing
        cost += clock.replaying(call) + _PER_CALL
        yield rerun._replace(
            technique=trial.technique, nanoseconds=cost, pinned=(), held=trial.held
        )
