"""The table in which the forward runs of a staged call wait for their backward.

A compiled program passes only arrays from forward to backward, so forward puts out a key. Nothing
depends on finding its entry: a backward whose graph was dropped, or used, runs the function again.
"""

import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._calls.forwards import Forward
from gradbridge.adapters._contract.types import Shape

# For each example: the tag of its table, a serial number, and that of the run's snapshot.
KEY_DTYPE, KEY_SIZE = "int32", 3
TAG, SERIAL, SNAPSHOT = range(KEY_SIZE)

_FIRST_BYTES, _FIRST_COUNT = 32 << 20, 256  # the capacity before any backward has asked for more
_COPIES = 1 << 30  # bytes of copied arguments, beyond which running again is the better bargain
_tags = itertools.count(1)


class SavedGraph(NamedTuple):
    forward: Forward
    device: str
    addresses: Mapping[int, int]  # by position: where inputs lay that the host may overwrite
    borrowed: Sequence[int]  # those of them that the pullback reads there, and not from a copy


class SavedGraphs:
    """The graphs of one call in one program. They end with that program at the latest.

    A host that can tell when a key dies `tie`s the graph to it. Any other graph waits for its
    backward in a queue of limited capacity, from which the oldest is dropped. The capacity grows
    only when a loop's backward comes for dropped graphs, so forwards alone cannot fill memory.

    Args:
        needs_outputs: A second run might give other outputs, so derivatives take the first ones.
    """

    def __init__(self, *, needs_outputs: bool) -> None:
        self.needs_outputs, self.tag = needs_outputs, next(_tags) % 2**31
        self.has_backward = False  # a host that traces each derivative may note that here
        self._lock = threading.Lock()
        self._serial = 0
        self._waiting: dict[bytes, SavedGraph] = {}
        self._tied: dict[bytes, SavedGraph] = {}
        self._capacity = self._copied = 0
        self._dropped = -1  # the serial number that a loop's backward would miss next
        self._steady: dict[int, bool] = {}

    def new_key(self, leading: Shape, snapshot: int) -> np.ndarray:
        """The key of a run with these batch axes."""
        with self._lock:
            serial = self._serial = (self._serial + 1) % 2**31
        key = np.array((self.tag, serial, snapshot), np.int32)
        if leading:
            key = np.tile(key, (*leading, 1))
            examples = np.arange(key[..., SERIAL].size).reshape(leading)  # so that a shuffle shows
            key[..., SERIAL] = (serial + examples) % 2**31
        return key

    def is_steady(self, position: int) -> bool:
        """Whether every backward so far has found this input where its forward had."""
        return self._steady.get(position, False)

    @property
    def is_sized(self) -> bool:
        return self._capacity > 0

    def size(self, nbytes: int) -> None:
        """Set the first capacity, for graphs of about `nbytes` each."""
        self._capacity = max(1, min(_FIRST_COUNT, _FIRST_BYTES // (nbytes or 1)))

    def make_room(self, copied: int) -> None:
        """For a graph that will hold so many bytes of copied arguments."""
        self._copied = copied
        if len(self._waiting) < self._capacity:
            return
        with self._lock:
            while self._waiting and len(self._waiting) >= self._capacity:
                oldest = next(iter(self._waiting))
                self._dropped = int(np.frombuffer(oldest, np.int32)[SERIAL])
                del self._waiting[oldest]

    def add(self, key: np.ndarray, graph: SavedGraph) -> None:
        with self._lock:
            self._waiting[key.tobytes()] = graph

    def tie(self, key: np.ndarray, holder: object) -> None:
        """Keep a graph for as long as `holder` lives, and for any number of backwards."""
        name = key.tobytes()
        with self._lock:
            if (graph := self._waiting.pop(name, None)) is not None:
                self._tied[name] = graph
                weakref.finalize(holder, self._tied.pop, name, None).atexit = False

    def take(self, key: np.ndarray, addresses: Mapping[int, int]) -> tuple[SavedGraph | None, bool]:
        """The key's graph if it is still sound, and whether it may be asked for again.

        An input that the host now has at its old address has its old values there too.
        """
        name = key.tobytes()
        if (graph := self._tied.get(name)) is not None:
            return graph, True
        with self._lock:
            graph = self._waiting.pop(name, None)
            if graph is None:
                if key.size and key.flat[SERIAL] == self._dropped:
                    self._dropped -= 1
                    if self._capacity * self._copied < _COPIES:
                        self._capacity += 1
                return None, False
            for i, address in graph.addresses.items():
                self._steady[i] = self._steady.get(i, True) and addresses.get(i) == address
        for i in graph.borrowed:
            if addresses.get(i) != graph.addresses[i]:
                return None, False
        return graph, False
