"""Copy-on-write snapshots of the memory that a replay reads, which no later write can reach.

torch lets two storages share memory until someone asks either for a writable pointer. Every write
needs such a pointer, also one through `.data`, a fused optimizer or a custom kernel. So a snapshot
costs no memory unless its original is written, and a storage that is still marked as copy-on-write
has not been written since it was marked.
"""

import weakref
from collections.abc import Callable, Container, Iterable

import torch

from gradbridge.adapters._contract.edits import SMALL
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.checkpointing.memory import (
    PLAIN_TYPES,
    WatchedMemory,
    layout_of,
    viewed,
)
from gradbridge.adapters._torch.watch import is_exported

StorageKey = weakref.ref[torch.UntypedStorage]
_snapshots_of: dict[StorageKey, set[int]] = {}  # the ids of each storage's live snapshots


def mark(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor | None:
    """Make the storage copy-on-write, and return the tensor's lazy copy. None if it cannot be.

    A write moves a shared storage to a new address. That rules out memory which another library
    views, and torch itself refuses memory that is mapped, pinned or shared between processes.
    """
    return _lazy_copy(tensor, storage, private.lazy_clone)


def _lazy_copy(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    clone: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor | None:
    if not storage.resizable() or is_exported(storage):
        return None
    try:
        return clone(tensor)
    except RuntimeError:
        return None


def unmark(storage: torch.UntypedStorage) -> None:
    """Make the storage an ordinary one again. torch cannot resize one that is copy-on-write."""
    try:  # noqa: SIM105 (`suppress` would take longer than the call)
        storage.data_ptr()
    except RuntimeError:  # its owner has resized it meanwhile
        pass


def unmark_unless_shared(key: StorageKey) -> None:
    if not _snapshots_of.get(key) and (storage := key()) is not None:
        unmark(storage)


def _release(key: StorageKey, snapshot: int, watched: bool) -> None:
    """Forget a snapshot.

    After the last one, unmark its storage, unless the recorder watches that.
    """
    if _snapshots_of and (others := _snapshots_of.get(key)):  # the table is None when Python exits
        others.discard(snapshot)
        if not others:
            _snapshots_of.pop(key, None)
            if not watched and (original := key()) is not None:
                unmark(original)


class StorageSnapshot(WatchedMemory):
    """A copy-on-write copy of a tensor.

    When a storage's last snapshot dies, the storage is unmarked, unless it is among the `watched`.
    Those are the recorder's, which needs the mark to notice writes.
    """

    __slots__ = ("_original", "_watched")

    def __init__(
        self, copy: torch.Tensor, original: torch.UntypedStorage, watched: Container[StorageKey]
    ) -> None:
        self._original, self._watched = weakref.ref(original), watched
        WatchedMemory.__init__(self, copy, None)
        _snapshots_of.setdefault(self._original, set()).add(id(self))

    def read_original(self) -> torch.Tensor:
        """`read`, but on the original storage if that still has these values.

        Once the snapshot is gone, that storage can be written without being copied.
        """
        copy, original = self.read(), self._original()
        if original is None or original.nbytes() != copy.untyped_storage().nbytes():
            return copy
        tensor = viewed(_bytes_of(copy, original), layout_of(copy))
        return tensor if private.address(tensor) == private.address(copy) else copy

    def __del__(self, release: Callable[..., None] = _release) -> None:
        if (key := getattr(self, "_original", None)) is not None:  # unless __init__ was interrupted
            self.tensor = None  # first, or unmarking would copy the memory
            release(key, id(self), key in self._watched)


class WeightSnapshots:
    """Lazy copies of many weights, for less than a `StorageSnapshot` of each would cost.

    Make it under `private.unobserved`. `copies` has None for a weight that cannot be shared.
    """

    __slots__ = ("_keys", "copies")

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self._keys: list[StorageKey] = []
        self.copies: list[torch.Tensor | None] = []
        for weight in weights:
            copy = None
            if type(weight) in PLAIN_TYPES and private.has_storage(weight):
                storage = weight.untyped_storage()
                if (copy := _lazy_copy(weight, storage, private.bare_lazy_clone)) is not None:
                    self._keys.append(key := weakref.ref(storage))
                    _snapshots_of.setdefault(key, set()).add(id(self))
            self.copies.append(copy)

    def __del__(self, release: Callable[..., None] = _release) -> None:
        self.copies = []
        for key in getattr(self, "_keys", ()):
            release(key, id(self), False)


def take(
    tensor: torch.Tensor, storage: torch.UntypedStorage, watched: Container[StorageKey]
) -> WatchedMemory | None:
    """A snapshot, or else a copy. None if the tensor can be neither shared nor cheaply copied."""
    copy = mark(tensor, storage)
    return (
        copy_if_small(tensor, storage) if copy is None else StorageSnapshot(copy, storage, watched)
    )


def copy_if_small(tensor: torch.Tensor, storage: torch.UntypedStorage) -> WatchedMemory | None:
    """An eager copy, with the same layout, of a tensor whose storage cannot be marked."""
    if storage.nbytes() > SMALL:
        return None
    with private.unobserved():
        if tensor.nbytes == storage.nbytes() and tensor.is_contiguous():
            return WatchedMemory(tensor.clone(), None)
        copy = _bytes_of(tensor, storage).clone()
    return WatchedMemory(viewed(copy, layout_of(tensor)), None)


def _bytes_of(like: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return like.new_empty(0, dtype=torch.uint8).set_(storage)
