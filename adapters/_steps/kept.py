"""What the forward runs of a staged call keep for their backward, which a key finds again.

A compiled program passes only arrays from forward to backward, so forward puts out a key. Nothing
depends on finding it: a backward whose record has been dropped, or used, runs the function again.
"""

import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.types import Shape
from gradbridge.adapters._steps.roles import Pullback

KEY_DTYPE, KEY_SIZE = "int32", 2  # for each example: the tag of its `Kept`, and a serial number

_TRUSTED_BYTES, _TRUSTED_COUNT = 32 << 20, 256  # the room before any backward has asked for more
_COPIES = 1 << 30  # bytes of copied arguments, beyond which running again is the better bargain
_tags = itertools.count(1)


class Record(NamedTuple):
    """One forward run."""

    pullback: Pullback
    wrt: tuple[int, ...]
    batches: tuple[tuple[bool, ...], ...]
    outputs: int
    addresses: Mapping[int, int]  # by position: where inputs lay that the host may overwrite
    borrowed: Sequence[int]  # those of them that the pullback reads there, and not from a copy
    device: str


class Kept:
    """The records of one call in one program. They end with that program at the latest.

    A host that can tell when a key dies `tie`s the record to it. Any other record waits for its
    backward in a room of limited size, from which the oldest is dropped. The room grows for a loop
    whose backward comes for the dropped ones, so a forward that has no backward cannot fill memory.
    """

    def __init__(self) -> None:
        self.tag = next(_tags) % 2**31
        self._lock = threading.Lock()
        self._serial = 0
        self._waiting: dict[bytes, Record] = {}
        self._tied: dict[bytes, Record] = {}
        self._room = self._copied = 0
        self._dropped = -1  # the serial number that a loop's backward would miss next
        self._steady: dict[int, bool] = {}

    def new_key(self, leading: Shape) -> np.ndarray:
        """The key of a run with these batch axes."""
        with self._lock:
            serial = self._serial = (self._serial + 1) % 2**31
        if not leading:
            return np.array((self.tag, serial), np.int32)
        key = np.full((*leading, KEY_SIZE), self.tag, np.int32)
        examples = np.arange(key[..., 1].size).reshape(leading)  # so that a shuffle shows
        key[..., 1] = (serial + examples) % 2**31
        return key

    def is_steady(self, position: int) -> bool:
        """Whether every backward so far has found this input where its forward had."""
        return self._steady.get(position, False)

    @property
    def is_sized(self) -> bool:
        return self._room > 0

    def size(self, nbytes: int) -> None:
        """Set the first room, for records of about `nbytes` each."""
        self._room = max(1, min(_TRUSTED_COUNT, _TRUSTED_BYTES // (nbytes or 1)))

    def make_room(self, copied: int) -> None:
        """For a record that will hold so many bytes of copied arguments."""
        with self._lock:
            self._copied = copied
            while self._waiting and len(self._waiting) >= self._room:
                oldest = next(iter(self._waiting))
                self._dropped = int(np.frombuffer(oldest, np.int32)[1])
                del self._waiting[oldest]

    def add(self, key: np.ndarray, record: Record) -> None:
        with self._lock:
            self._waiting[key.tobytes()] = record

    def tie(self, key: np.ndarray, holder: object) -> None:
        """Keep a record for as long as `holder` lives, and for any number of backwards."""
        name = key.tobytes()
        with self._lock:
            if (record := self._waiting.pop(name, None)) is not None:
                self._tied[name] = record
                weakref.finalize(holder, self._tied.pop, name, None).atexit = False

    def take(self, key: np.ndarray, addresses: Mapping[int, int]) -> tuple[Record | None, bool]:
        """The key's record if it is still sound, and whether it may be asked for again.

        An input that the host now has at its old address has its old values there too.
        """
        name = key.tobytes()
        if (record := self._tied.get(name)) is not None:
            return record, True
        with self._lock:
            record = self._waiting.pop(name, None)
            if record is None:
                if key.size and key.flat[1] == self._dropped:
                    self._dropped -= 1
                    self._room += self._room * self._copied < _COPIES
                return None, False
            for i, address in record.addresses.items():
                self._steady[i] = self._steady.get(i, True) and addresses.get(i) == address
        for i in record.borrowed:
            if addresses.get(i) != record.addresses[i]:
                return None, False
        return record, False
