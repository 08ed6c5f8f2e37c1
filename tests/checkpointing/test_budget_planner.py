"""The planner, on made-up measurements, against a simulation that goes tick by tick."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from gradbridge.adapters._saving.planner import Allocation, Option, Planner, SavedUse, StepProfile

sizes, costs = st.integers(1, 100), st.integers(1, 1000)
# A block is a list of layers. Each has the bytes of its input and of what it saves, and a cost.
blocks = st.lists(st.lists(st.tuples(sizes, sizes, costs), min_size=1, max_size=3), max_size=5)
quick = settings(max_examples=60, deadline=None, derandomize=True)


def chain(blocks, spike=0, packable=False):
    """A step in which each layer, and each block, can be run again from its input."""
    total = 2 * sum(4 * len(block) + 2 for block in blocks) + 4
    allocations, saves, options, least_choice, tick = [], [], [], [], 0
    for block in blocks:
        start, first_save, first_input, inner = (tick := tick + 1), len(saves), len(allocations), []
        for given_bytes, saved_bytes, cost in block:
            number, read = len(allocations), total - tick - 3
            born = start - 1 if number == first_input else tick
            allocations.append(Allocation(given_bytes, born, tick + 3, "", ""))
            allocations.append(Allocation(saved_bytes, tick + 2, tick + 2, "", ""))
            saves.append(SavedUse(number + 1, tick + 2, read, read + 1, read + 1))
            own = range(len(saves) - 1, len(saves))
            inner.append(Option(0, "", tick + 1, tick + 3, own, cost, (number,)))
            tick += 4
        cost, tick = sum(each.nanoseconds for each in inner), tick + 1
        whole = Option(0, "", start, tick, range(first_save, len(saves)), cost, (first_input,))
        least_choice.append(len(options))
        packed = whole._replace(nanoseconds=cost + 5, pinned=(), held=1, unpacked=(first_input,))
        options += [whole, *[packed] * packable, *inner]
    scratch = [0] * total
    scratch[total // 2] = spike
    return StepProfile(allocations, saves, scratch, options, least_choice)


profiles = st.builds(chain, blocks, st.integers(0, 300), st.booleans())


def simulated(profile, choice, tick):
    options = [profile.options[each] for each in choice]
    dropped = {save: option for option in options for save in option.saves}
    alive = {n for n, x in enumerate(profile.allocations) if x.born <= tick <= x.dies}
    for number, save in enumerate(profile.saves):
        if save.made <= tick <= (dropped[number].end if number in dropped else save.released):
            alive.add(save.allocation)
    total = profile.scratch[tick]
    for option in options:
        saves = [profile.saves[each] for each in option.saves]
        first, last = min(x.read for x in saves), max(x.released for x in saves)
        if option.start <= tick <= last:
            alive.update(option.pinned)
            total += option.held
        copies = {x.allocation: x.done for x in saves} | dict.fromkeys(option.unpacked, last)
        total += sum(profile.allocations[n].nbytes for n, x in copies.items() if first < tick <= x)
        if tick == first:
            total += max(
                sum(
                    x.nbytes
                    for n, x in enumerate(profile.allocations)
                    if (n in copies and x.born <= moment)
                    or (option.start <= x.born <= moment <= x.dies)
                )
                for moment in range(option.start, saves[-1].made + 1)
            )
    return total + sum(profile.allocations[each].nbytes for each in alive)


def planned(profile, share):
    """A budget between the frugal peak and the plain one, and the choice for it."""
    planner = Planner(profile)
    least, plain = planner.peak(profile.least_choice), planner.peak([])
    budget = least + share * max(plain - least, 0)
    return planner, budget, planner.choose(budget)


shares = st.floats(0, 1)


@quick
@given(profiles, shares)
def test_a_choice_fits_by_a_simulation_of_each_tick(profile, share):
    planner, budget, choice = planned(profile, share)
    expected = [simulated(profile, choice, tick) for tick in range(len(profile.scratch))]
    assert planner.live(choice).tolist() == expected
    assert max(expected) <= budget


@quick
@given(profiles, shares)
def test_a_choice_has_no_overlap_and_depends_only_on_the_measurements(profile, share):
    planner, budget, choice = planned(profile, share)
    options = [profile.options[each] for each in choice]
    assert all(first.end < second.start for first, second in itertools.pairwise(options))
    planner.choose(budget / 2)
    assert planner.choose(budget) == Planner(profile).choose(budget) == choice


@quick
@given(profiles, shares)
def test_a_choice_has_nothing_to_spare_and_beats_the_fewest_whole_blocks(profile, share):
    planner, budget, choice = planned(profile, share)
    assert all(planner.peak([x for x in choice if x != each]) > budget for each in choice)
    prefixes = (profile.least_choice[:count] for count in range(len(profile.least_choice) + 1))
    rival = next(each for each in prefixes if planner.peak(each) <= budget)
    assert planner.nanoseconds(choice) <= planner.nanoseconds(rival)


@quick
@given(profiles)
def test_the_ends_of_the_range(profile):
    planner = Planner(profile)
    assert planner.choose(planner.peak([])) == []
    assert planner.choose(-1) == profile.least_choice


def test_cheap_layers_go_before_whole_blocks_and_early_ones_before_late():
    profile = chain([[(1, 50, 10), (1, 50, 1000)]] * 6)
    planner = Planner(profile)
    choice = planner.choose(planner.peak([]) - 3 * 49)
    assert choice == [1, 4, 7]
    assert planner.nanoseconds(choice) == 30
