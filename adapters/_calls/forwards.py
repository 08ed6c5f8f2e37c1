"""What the first run of a call leaves for its derivatives."""

from collections.abc import Sequence
from typing import NamedTuple

from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._calls.types import Pullback


class Forward(NamedTuple):
    batches: tuple[tuple[bool, ...], ...]  # as a `Step` has them
    wrt: Sequence[int]  # the inputs that the pullback gives gradients for
    pullback: Pullback | None
    outputs: int  # how many there were
    snapshot: Snapshot | None  # the function's state before the run
    generators: object  # the state of the guest's generators before the run, if it drew from them
