"""Which calls of a model to redo, so that its step fits a budget in the least time.

Everything here is a pure function of a `StepProfile`, the record of one real step. Its clock is the
*tick*, which advances at each op, module call and backward node. Intervals include both ends.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Allocation(NamedTuple):
    """A block of memory, and the ticks between which the model's code uses it."""

    nbytes: int
    born: int
    dies: int  # when the program lets go of it. A save or an option can keep it for longer.
    what: str  # for the user: its dtype and shape, or its role
    where: str  # the module or backward node that made it


class SavedUse(NamedTuple):
    """Autograd's hold on an allocation, from forward until backward releases it."""

    allocation: int
    made: int
    read: int  # after the last tick, if backward never reads it
    done: int  # when the reader had finished. This is `released`, unless the graph was retained.
    released: int


class Option(NamedTuple):
    """One technique by which one call can drop the tensors that autograd saves in it."""

    call: int  # the caller's own number for the call
    technique: str
    start: int
    end: int
    saves: range
    nanoseconds: int  # what it adds to the step
    pinned: tuple[int, ...] = ()  # the allocations that it keeps as they are: the call's inputs
    held: int = 0  # the bytes that it keeps besides
    unpacked: tuple[int, ...] = ()  # the inputs that it keeps in `held`, and restores in backward


class StepProfile(NamedTuple):
    allocations: Sequence[Allocation]
    saves: Sequence[SavedUse]  # in the order in which they were made
    scratch: Sequence[int]  # for each tick, the bytes in use that are not among the allocations
    options: Sequence[Option]  # by their start. Two of them are nested, or do not overlap.
    # The options that the measured step took, to hold as little as it could. They enclose the rest.
    least_choice: Sequence[int]


class Planner:
    """Predicts the peak and the cost of a choice, and searches for a good one.

    A *choice* is a sorted list of the numbers of options that do not overlap.
    """

    def __init__(self, profile: StepProfile) -> None:
        self.profile = profile
        self._nbytes, self._born, self._dies = _columns((x[:3] for x in profile.allocations), 3)
        self._saved, _, _, _, self._released = _columns(profile.saves, 5)
        self._scratch = np.array(profile.scratch, np.int64)
        self._starts, self._ends, self._costs = _columns(
            ((x.start, x.end, x.nanoseconds) for x in profile.options), 3
        )
        self._effects = [self._effect_of(option) for option in profile.options]
        self._reliefs = _columns(self._estimate_reliefs(), 4)

    def live(self, choice: Sequence[int]) -> Integers:
        """The bytes that are in use at each tick."""
        own = self._born, self._last_ticks(choice), self._nbytes
        spans = np.concatenate([own, *(self._effects[each].spans for each in choice)], axis=1)
        return _in_use(spans, len(self._scratch)) + self._scratch

    def peak(self, choice: Sequence[int]) -> int:
        return int(self.live(choice).max())

    def nanoseconds(self, choice: Sequence[int]) -> int:
        return int(self._costs[list(choice)].sum())

    def choose(self, budget: float) -> list[int]:
        """A cheap choice whose peak is within the budget, or else `least_choice`.

        This is a knapsack problem with a constraint for each tick, so the search is greedy. Its
        result has nothing to spare, and costs no more than the fewest whole blocks that fit.
        """
        found = (self._greedy(budget), self._fewest_blocks(budget))
        fitting = [self._pruned(choice, budget) for choice in found if choice is not None]
        return min(fitting, key=self.nanoseconds, default=list(self.profile.least_choice))

    def at_peak(self, choice: Sequence[int]) -> list[Allocation]:
        """The allocations that are alive at the peak. The rest of it is scratch, or is remade."""
        tick = self.live(choice).argmax()
        alive = (self._born <= tick) & (tick <= self._last_ticks(choice)) & (self._nbytes > 0)
        return [self.profile.allocations[each] for each in np.flatnonzero(alive).tolist()]

    def _last_ticks(self, choice: Sequence[int]) -> Integers:
        last, released = self._dies.copy(), self._released.copy()
        for number in choice:
            option = self.profile.options[number]
            released[option.saves.start : option.saves.stop] = option.end
            np.maximum.at(last, list(option.pinned), self._effects[number].last)
        np.maximum.at(last, self._saved, released)
        return last

    def _effect_of(self, option: Option) -> "_Effect":
        saves = self.profile.saves[option.saves.start : option.saves.stop]
        first, last = min(x.read for x in saves), max(x.released for x in saves)
        remade: dict[int, int] = {}  # until when backward keeps each allocation's second copy
        for save in saves:
            remade[save.allocation] = max(save.done, remade.get(save.allocation, 0))
        remade |= dict.fromkeys(option.unpacked, max(remade.values()))
        for each in option.pinned:
            remade.pop(each, None)
        # The second run takes one tick, and stops at the call's last save.
        length = saves[-1].made - option.start + 1
        inside = (option.start <= self._born) & (self._born < option.start + length)
        born, dies = self._born - option.start, np.minimum(self._dies - option.start, length - 1)
        inside[list(remade)], dies[list(remade)] = True, length - 1
        again = np.array([born.clip(0, length - 1), dies, self._nbytes])[:, inside]
        rerun = _in_use(again, length) + self._scratch[option.start : option.start + length]
        spans = [(option.start, last, option.held), (first, min(first, last), rerun.max())]
        spans += [(first + 1, done, self._nbytes[each]) for each, done in remade.items()]
        return _Effect(first, last, _columns(spans, 3))

    def _estimate_reliefs(self) -> Iterable[tuple[int, int, int, int]]:
        """Rows of (option, from, until, bytes freed), for each option taken alone."""
        saves_of = collections.Counter(self._saved.tolist())
        pinned_from: dict[int, int] = {}  # the earliest end of an option that pins each allocation
        for option in self.profile.options:
            for each in option.pinned:
                pinned_from[each] = min(option.end, pinned_from.get(each, option.end))
        for number, option in enumerate(self.profile.options):
            first, last, _ = self._effects[number]
            own = collections.Counter(self._saved[option.saves.start : option.saves.stop].tolist())
            for each, count in own.items():
                if count == saves_of[each] and each not in option.pinned:
                    freed = max(self._dies[each], option.end) + 1
                    yield number, freed, first - 1, self._nbytes[each]
            for each in option.pinned:
                # An input that many calls share, such as a mask, is charged to the first of them.
                if each not in saves_of and pinned_from[each] > option.start:
                    yield number, self._dies[each] + 1, last, -self._nbytes[each]
            yield number, option.start, last, -option.held

    def _greedy(self, budget: float) -> list[int] | None:
        """Lower the highest tick, again and again, by the option that does so at the least cost.

        An option replaces those inside it, so both its relief and its cost are net of theirs.
        """
        choice, untried = np.zeros(0, np.int64), np.ones(len(self._costs), bool)
        number, since, until, freed = self._reliefs
        while (live := self.live(choice.tolist())).max() > budget:
            tick = live.argmax()
            reliefs = np.bincount(number, freed * (since <= tick) * (tick <= until), len(untried))
            # For each option, the chosen ones inside it are choice[lowest:highest].
            lowest = np.searchsorted(self._starts[choice], self._starts)
            highest = np.searchsorted(self._starts[choice], self._ends)
            totals = np.pad(np.cumsum([reliefs[choice], self._costs[choice]], 1), ((0, 0), (1, 0)))
            gains, costs = [reliefs, self._costs] - (totals[:, highest] - totals[:, lowest])
            worth = np.minimum(gains, live[tick] - budget) / np.maximum(costs, 1) * untried
            if worth.max(initial=0) <= 0:
                return None
            best = worth.argmax()  # of equals the earliest, whose relief lasts longest
            choice = np.r_[choice[: lowest[best]], best, choice[highest[best] :]]
            untried[best] = False
            untried[(self._starts > self._starts[best]) & (self._ends < self._ends[best])] = False
        return choice.tolist()

    def _fewest_blocks(self, budget: float) -> list[int] | None:
        """What a checkpoint on the fewest whole blocks would do."""
        least_choice = list(self.profile.least_choice)
        prefixes = (least_choice[:count] for count in range(len(least_choice) + 1))
        return next((choice for choice in prefixes if self.peak(choice) <= budget), None)

    def _pruned(self, choice: list[int], budget: float) -> list[int]:
        """The choice without the options that it does not need, the costliest and latest first."""
        for number in sorted(choice, key=lambda each: (self._costs[each], each), reverse=True):
            rest = [each for each in choice if each != number]
            if self.peak(rest) <= budget:
                choice = rest
        return choice


class _Effect(NamedTuple):
    """What taking an option adds to backward."""

    first: int  # the tick at which the call is run again
    last: int  # the tick at which its last saved tensor is released
    spans: Integers  # rows of first ticks, last ticks and bytes


def _columns(rows: Iterable[Sequence[int]], width: int) -> Integers:
    return np.array(list(rows), np.int64).reshape(-1, width).T


def _in_use(spans: Integers, ticks: int) -> Integers:
    since, until, nbytes = spans[:, spans[0] <= spans[1]]
    changes = np.bincount(since, nbytes, ticks + 1) - np.bincount(until + 1, nbytes, ticks + 1)
    return np.cumsum(changes[:ticks]).astype(np.int64)
