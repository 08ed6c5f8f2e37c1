"""How a step that has not been measured decides, as each call ends, whether to run it again.

The rule aims at the lowest peak, and does not look at the budget. So the peak of a measured step is
the least budget that can be met from the first step on.
"""

import collections

from gradbridge.adapters._torch.budget.ledger import Lifetime, total_bytes
from gradbridge.adapters._torch.budget.records import CallRecord


def reruns_whole(call: CallRecord, saved: set[Lifetime], held: set[Lifetime], others: int) -> bool:
    """Whether to rerun the call as a whole, in place of the reruns chosen for the calls inside it.

    A whole rerun holds less until backward, but then needs all of its saved tensors at once. Each
    block of a model gains the former, while the peak pays for the latter only once.

    Args:
        call: The call that has just ended.
        saved: The memory that autograd saved in it.
        held: The memory that a whole rerun would hold until backward.
        others: How many more modules of this kind the model has.
    """

    def own_bytes(lifetimes: set[Lifetime]) -> int:
        """Their bytes, less those that an earlier call keeps anyway, such as a cache's."""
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
