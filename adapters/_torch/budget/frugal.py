"""How a step that has not been measured decides, as each call ends, whether to run it again.

The rule aims at the lowest peak, and does not look at the budget. So the peak of a measured step is
the least budget that can be met from the first step on.
"""

import collections

from gradbridge.adapters._torch.budget.ledger import Lifetime, total_bytes
from gradbridge.adapters._torch.budget.records import CallRecord


def reruns_whole(call: CallRecord, saved: set[Lifetime], held: set[Lifetime], others: int) -> bool:
    """Whether the call is better run again as a whole than as has been decided for its parts.

    As a whole it holds less until backward, namely `held`, but then needs all of `saved` at once.
    Each of the model's `others` modules of its kind will gain the former too, while the peak pays
    for the latter only once.
    """

    def own_bytes(lifetimes: set[Lifetime]) -> int:
        """Without what is kept for an earlier call anyway, such as its entries in a cache."""
        return total_bytes(
            x for x in lifetimes if x.kept_since is None or x.kept_since >= call.start
        )

    held_by_parts: set[Lifetime] = set()
    peak_by_parts = 0
    for part in call.parts:
        peak_by_parts = max(peak_by_parts, total_bytes((held_by_parts | part.held) & saved))
        if part.call is not None:
            peak_by_parts = max(peak_by_parts, total_bytes(held_by_parts & saved) + part.nbytes)
        held_by_parts |= part.held
    reruns = [part.call for part in call.parts if part.call is not None]
    freed = own_bytes(held_by_parts) + sum(x.held for x in reruns) - own_bytes(held) - call.held
    rise = total_bytes(saved) - peak_by_parts
    if freed <= 0:
        return False
    if max(collections.Counter(x.site.kind for x in reruns).values(), default=0) > 1:
        return rise < freed * others / 2  # a stack of blocks, such as a ResNet's stage
    # A block also costs less host time as one call than as several, which is worth a small rise.
    largest = max(part.nbytes for part in call.parts)
    return rise <= max(freed * others, largest * (1.5 if others else 0.75))
