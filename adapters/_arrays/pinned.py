"""When a download lands in pinned host memory, which the GPU writes, and reads back, much faster.

The system cannot page such memory out and the libraries' pools never return it, so the results that
are alive at one time share a budget.
"""

import weakref
from typing import Any

SMALLEST = 1 << 20  # below this, a transfer's cost is mostly its latency
_BUDGET = 1 << 30
_held: dict[int, int] = {}


def pays(nbytes: int) -> bool:
    return nbytes >= SMALLEST and nbytes + sum(list(_held.values())) <= _BUDGET


def charge(memory: Any, nbytes: int) -> None:
    """Count the bytes against the budget for as long as the object `memory` lives."""
    _held[id(memory)] = nbytes
    weakref.finalize(memory, _held.pop, id(memory)).atexit = False
