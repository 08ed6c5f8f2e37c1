"""When a download lands in pinned host memory, which the GPU writes, and reads back, much faster.

The system cannot page such memory out and the libraries' pools never return it, so the results that
are alive at one time share a budget.
"""

import weakref

SMALLEST = 1 << 20  # below this, a transfer's cost is mostly its latency
_BUDGET = 1 << 30
_held: dict[int, int] = {}  # the bytes of each live pinned result, by its `id`


def pays(nbytes: int) -> bool:
    """Whether a download of this size should be pinned: it is large, and fits the budget."""
    return nbytes >= SMALLEST and nbytes + sum(list(_held.values())) <= _BUDGET


def charge(memory: object, nbytes: int) -> None:
    """Count the bytes against the budget for as long as the object `memory` lives."""
    _held[id(memory)] = nbytes
    weakref.finalize(memory, _held.pop, id(memory)).atexit = False
