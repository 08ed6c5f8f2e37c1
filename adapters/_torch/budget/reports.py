"""What a budget tells the user: its plan, or why it has none."""

import collections
import re
from collections.abc import Sequence

from gradbridge.adapters._saving.sizes import format_size
from gradbridge.adapters._torch.budget.profiles import GRADIENTS, Measurement

_LISTED = 4  # of the things that take the least peak
_INDEX = re.compile(r"(?<![^.])\d+(?![^.\[])|\[\d+:\d+\]")


def describe(measurement: Measurement, choice: Sequence[int], budget: int) -> str:
    planner = measurement.planner
    # A step takes about three times as long as its forward.
    share = planner.nanoseconds(choice) / max(3 * measurement.forward_nanoseconds, 1)
    lines = [
        f"Memory budget of {format_size(budget)}: the expected peak is "
        f"{format_size(planner.peak(choice))}, against {format_size(planner.peak([]))} with "
        "nothing redone."
    ]
    if not choice:
        return f"{lines[0]} Nothing is redone."
    groups = collections.Counter(
        (option.technique, _INDEX.sub(_wildcard, site.path), type(site.module).__name__)
        for option in (planner.profile.options[each] for each in choice)
        for site in [measurement.calls[option.call][0]]
    )
    lines += [
        f"  {technique}: {n} x {path} ({kind})" for (technique, path, kind), n in groups.items()
    ]
    lines.append(
        f"That adds about {planner.nanoseconds(choice) / 1e6:.3g} ms, or {share:.0%} of a step. "
        f"The least budget for this step is {format_size(measurement.least, up=True)}."
    )
    return "\n".join(lines)


def _wildcard(index: re.Match[str]) -> str:
    return "[*]" if index[0].startswith("[") else "*"


def refusal(measurement: Measurement, budget: int, remedies: Sequence[str]) -> str:
    planner = measurement.planner
    groups = collections.defaultdict(list)  # a tensor, its views and its gradient have one size
    for each in planner.at_peak(planner.profile.least_choice):
        groups[None if each.what == GRADIENTS else each.nbytes].append(each)
    sizes = {key: sum(each.nbytes for each in group) for key, group in groups.items()}
    largest = collections.Counter(sizes).most_common(_LISTED)
    lines = [
        f"This step cannot fit a memory budget of {format_size(budget)}. The least that it "
        f"needs is {format_size(measurement.least, up=True)}, of which:"
    ]
    for key, nbytes in largest:
        group = groups[key]
        places = (_INDEX.sub(_wildcard, x.where) for x in group)
        origins = ", ".join(list(dict.fromkeys(places))[:3])
        detail = f"{len(group)} x {group[0].what}, made in {origins}" if key else GRADIENTS
        lines.append(f"  {format_size(nbytes)}: {detail}")
    rest = measurement.least - sum(nbytes for _, nbytes in largest)
    lines.append(
        f"  {format_size(max(rest, 0))}: the rest, with any module that is being run again"
    )
    return "\n".join([*lines, f"{', or '.join(remedies)}."])
