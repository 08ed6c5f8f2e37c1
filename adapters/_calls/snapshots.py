"""Everything that a function can reach, as it is at one moment.

This is the one way in which `wrap` notices that a function's state has changed. A snapshot can undo
the changes, which is how a run on stand-in values leaves no trace. It can also give the function as
it was, which is how a later run sees the state that the call saw.
"""

import copy
import functools
import gc
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from gradbridge.adapters._arrays import objects
from gradbridge.adapters._arrays.objects import ABSENT, Contents, Reach
from gradbridge.adapters._calls import saved_values
from gradbridge.adapters._calls.replicas import CannotReplicate, Replica
from gradbridge.adapters._calls.saved_values import SavedValue
from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._contract.errors import BridgeError, BridgeRuntimeError
from gradbridge.adapters._contract.models import Attribute
from gradbridge.adapters._contract.registry import adapter_of

T = TypeVar("T")

_UNCHANGING = (tuple, types.CellType, *objects.PARTS)  # but for a cell that a function assigns to
_serials = itertools.count(1)
BY_SERIAL: "weakref.WeakValueDictionary[int, Snapshot]" = weakref.WeakValueDictionary()


class Pins(NamedTuple):
    """Old values that stand in for the present ones, by the `id` of what has changed."""

    contents: Mapping[int, Contents] = types.MappingProxyType({})
    values: Mapping[int, SavedValue] = types.MappingProxyType({})


class Changes(NamedTuple):
    """What differs from a snapshot, by `id`."""

    holders: dict[int, Contents]  # with what each holds now
    values: list[int]  # arrays and random generators


class Snapshot:
    """What some roots lead to. The first is a function, and the others are its arguments."""

    def __init__(
        self,
        roots: Sequence[object],
        pins: Pins = Pins(),  # noqa: B008
        *,
        is_leaf: Callable[[object], bool] | None = None,
        is_watched: Callable[[object], bool] | None = None,
    ) -> None:
        """`is_watched` picks the leaves whose edits in place are noticed. By default all are."""
        self.roots, self._pins, self._is_watched = roots, pins, is_watched
        self.reach = Reach(roots, pins.contents, is_leaf=is_leaf)
        self._saved = self._save(thorough=False)
        self._contents = _ContentsCheck(self.reach)
        # Whether a pinned value is not the present one, so the function must `run` on a copy.
        self.differs = bool(pins.values or (pins.contents and self._changed_holders()))
        self._touched: set[int] = set()  # the holders that a run on this state is known to change
        self.itself: Snapshot | None = None  # see `SnapshotCache`
        self.serial = next(_serials) % 2**31
        BY_SERIAL[self.serial] = self

    def thorough(self) -> Self:
        """The same snapshot, which also sees the writes that a library does not count.

        It reads every array, and keeps a copy of each of NumPy's.
        """
        detailed = copy.copy(self)
        detailed.itself, detailed._saved = None, self._save(thorough=True)
        return detailed

    def _save(self, *, thorough: bool) -> dict[int, SavedValue]:
        watched = self._is_watched
        leaves = [(k, x) for k, x in self.reach.leaves.items() if watched is None or watched(x)]
        pinned = self._pins.values
        found = ((k, pinned.get(k) or saved_values.save(x, thorough=thorough)) for k, x in leaves)
        return {key: each for key, each in found if each is not None}

    def note_run(self) -> bool:
        """After a run of the function: whether that has changed any holder.

        A replay gets copies of those, even if the caller has since put their old contents back.
        """
        if self._contents.is_unchanged():
            return False
        self._touched.update(self._changed_holders())
        return True

    def is_current(self) -> bool:
        """Whether a new snapshot would be the same. This costs far less than taking one."""
        if not self._contents.is_unchanged():
            return False
        pinned = self._pins.values
        return not self._saved or all(k in pinned or x.is_current() for k, x in self._saved.items())

    def changes(self) -> Changes:
        is_same = not self.differs and self._contents.is_unchanged()
        holders = {} if is_same else self._changed_holders()
        return Changes(holders, [key for key, x in self._saved.items() if not x.is_current()])

    def _changed_holders(self) -> dict[int, Contents]:
        holders = {}
        for key, (holder, before) in self.reach.holders.items():
            now = self.reach.contents(holder)
            if isinstance(holder, types.ModuleType) and now is not None:
                now = {name: now[name] for name in before if name in now}  # not new imports
            if now is not None and not _is_same(before, now):
                holders[key] = now
        return holders

    def roll_back(self, name: str) -> Changes:
        """Undo every change since the snapshot, and say what was undone."""
        changes = self.changes()
        for key, now in changes.holders.items():
            holder, before = self.reach.holders[key]
            objects.write(holder, now, before)
        for saved in (self._saved[key] for key in changes.values):
            if saved.backup is None:
                raise BridgeRuntimeError(
                    f"{name} wrote to an array that it was not given. It was running on stand-in "
                    "values, so that array is now wrong. Pass it in, and return the new one."
                )
            saved.roll_back()
        return changes

    def rewind(self, undo: Undo) -> None:
        """Go back to the snapshot in place, until `undo` is run.

        That also discards the changes that are made meanwhile. Each watched value needs a backup.
        """
        present = self.changes()
        edited = [saved_values.save(self._saved[x].value, thorough=False) for x in present.values]

        def come_back() -> None:
            self.roll_back("A function")
            for key, contents in present.holders.items():
                holder, before = self.reach.holders[key]
                objects.write(holder, before, contents)
            for saved in filter(None, edited):
                saved.roll_back()

        undo.append(come_back)
        if any(present):
            self.roll_back("A function")

    def only_appends(self, changes: Changes) -> bool:
        """Whether all that has happened is that lists have grown."""
        for key, now in changes.holders.items():
            holder, before = self.reach.holders[key]
            if type(holder) is not list or before.keys() & objects.differences(before, now):
                return False
        return not changes.values

    def could_change(self) -> bool:
        """Whether the function can reach anything that it could change."""
        holders = self.reach.holders.values()
        # Every function has a `__dict__` and every partial has keywords, which count once filled.
        implicit = {
            id(each)
            for holder, contents in holders
            if type(holder) in (types.FunctionType, functools.partial)
            for key, each in contents.items()
            if type(key) is Attribute and type(each) is dict and not each
        }
        is_mutable = (
            not (type(x) in _UNCHANGING or objects.is_code(x) or id(x) in implicit)
            for x, _ in holders
        )
        return bool(self._saved or any(is_mutable) or self.reach.assigned_variables())

    def pins(self, changes: Changes) -> Pins:
        """The values that these changes have replaced."""
        contents = {}
        for key, now in changes.holders.items():
            before = self.reach.holders[key].contents
            contents[key] = {k: before.get(k, ABSENT) for k in objects.differences(before, now)}
        return Pins(contents, {key: self._saved[key] for key in changes.values})

    def run(self, action: Callable[[Sequence[Any]], T], name: str) -> T:
        """`action(roots)` with the pinned values in place. What it changes is changed for good."""
        changes = self.changes()
        replica, roots = self._replica([*changes.holders, *changes.values], name)
        copies = [saved_values.save(replica.of(self._saved[key].value)) for key in changes.values]
        result = action(roots)
        for each in copies:
            if each is not None and not each.is_current():
                raise _changed_by_both(name, each.value)
        for original, (twin, before) in replica.filled:
            after = self.reach.contents(twin) or {}
            if written := objects.differences(before, after):
                self._pass_on(original, {key: after.get(key, ABSENT) for key in written}, name)
        return result

    def replay(
        self,
        action: Callable[[Sequence[Any]], T],
        name: str,
        substitutes: Mapping[int, object] | None = None,
    ) -> T:
        """`action(roots)` on the state as it was, for a function that has already run on it.

        Whatever that run changed is copied, so this one changes only the copies. `substitutes`
        has, by `id`, leaves to be replaced by others.
        """
        changes = self.changes()
        changed = [*self._touched, *changes.holders, *changes.values]
        if not (changed or substitutes):
            return action(self.roots)
        changed += self._arrays_beside(set(changes.values))
        return action(self._replica(changed, name, substitutes)[1])

    def _arrays_beside(self, edited: set[int]) -> Iterator[int]:
        """The arrays that share a holder with an edited one.

        They may have been edited unnoticed: BatchNorm counts its batches, but its kernel writes the
        running statistics past the library's version counter.
        """
        saved = self._saved
        for _, contents in self.reach.holders.values() if edited else ():
            if not edited.isdisjoint(held := set(map(id, contents.values()))):
                yield from (key for key in held & saved.keys() if saved[key].backup is not None)

    def _replica(
        self, changed: Sequence[int], name: str, substitutes: Mapping[int, object] | None = None
    ) -> tuple[Replica, list[Any]]:
        replica = Replica(self.reach, self._saved, changed, substitutes or {})
        try:
            return replica, list(map(replica.of, self.roots))
        except CannotReplicate as error:
            raise BridgeRuntimeError(
                f"{name} has to run later than its call, but {error} that it can reach has changed "
                "since, and has no copy. Pass what changes in as an argument, or keep it out of "
                "the function's reach."
            ) from error.__cause__

    def _pass_on(self, original: object, written: Contents, name: str) -> None:
        """Make the writes that the function has made to the copy of a holder."""
        pinned = self._pins.contents.get(id(original), {})
        if not pinned.keys().isdisjoint(written):
            raise _changed_by_both(name, original)
        now = self.reach.contents(original) or {}
        objects.write(original, now, {k: x for k, x in (now | written).items() if x is not ABSENT})

    def weight_beyond(self, later: "Snapshot") -> int:
        """About how many bytes this snapshot keeps alive, which a later one does not."""
        leaves = (x for key, x in self.reach.leaves.items() if key not in later.reach.leaves)
        backups = (x.backup for key, x in self._saved.items() if later._saved.get(key) is not x)
        return self._contents.nbytes + sum(map(_nbytes, (*leaves, *backups)))


class SnapshotCache:
    """A function's latest snapshot, which serves until something changes."""

    def __init__(self) -> None:
        self._latest: Callable[[], Snapshot | None] = lambda: None

    def current(self, roots: Sequence[object]) -> Snapshot:
        latest = self._latest()
        if latest is not None:
            same = len(roots) == len(latest.roots) and all(map(operator.is_, roots, latest.roots))
            if same and latest.is_current():
                return latest
            latest.itself = None
        snapshot = Snapshot(roots)
        if len(roots) == 1:
            self._latest = lambda: snapshot
        else:
            # The function must not keep its arguments alive, as a method would its object. So only
            # a reference to itself keeps such a snapshot, until the garbage collector next runs.
            snapshot.itself, self._latest = snapshot, weakref.ref(snapshot)
        return snapshot


class _ContentsCheck:
    """Tells whether any holder has changed, in a few loops that mostly run in C."""

    def __init__(self, reach: Reach) -> None:
        self._plain: list[Any] = []  # the garbage collector can list what these hold
        self._getters: list[Callable[[str], object]] = []
        self._names: list[Hashable] = []  # one for each getter
        for holder, contents in reach.holders.values():
            if objects.is_namespace(holder):
                self._watch(vars(holder), list(contents))
                continue
            if type(holder) is types.FunctionType:
                self._watch(holder.__globals__, list(reach.globals_of(holder)))
            elif issubclass(type(holder), types.SimpleNamespace):
                self._plain.append(vars(holder))
            self._plain.append(holder)
        self._dicts = [each for each in self._plain if issubclass(type(each), dict)]
        self._sized = [each for each in self._plain if type(each) in objects.SEQUENCES]
        self._references, self._sizes = self._read(), list(map(len, self._sized))
        self.nbytes = 64 * len(self._references) + 256 * len(reach.holders)

    def _watch(self, scope: Mapping[str, object], names: list[Hashable]) -> None:
        self._getters += [scope.get] * len(names)
        self._names += names

    def _read(self) -> list[object]:
        references = gc.get_referents(*self._plain)
        references += map(operator.call, self._getters, self._names)  # type: ignore[arg-type]
        for each in self._dicts:
            references += dict.keys(each)
        return references

    def is_unchanged(self) -> bool:
        now, before = self._read(), self._references
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            return False
        return not self._sized or list(map(len, self._sized)) == self._sizes


def _changed_by_both(name: str, changed: object) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"{name} changes a {type(changed).__name__} that its caller also changed after the call "
        "was traced, so the order of those changes is lost. Pass that state in as an argument, and "
        "return the new one."
    )


def _nbytes(leaf: object) -> int:
    owner = adapter_of(leaf)
    try:
        return 0 if owner is None else owner.nbytes(leaf)
    except BridgeError:  # it holds no numbers
        return 0


def _is_same(before: Contents, now: Contents) -> bool:
    same_values = all(map(operator.is_, before.values(), now.values()))
    if len(before) == len(now) and same_values and list(before) == list(now):
        return True
    return not objects.differences(before, now)
