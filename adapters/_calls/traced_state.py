"""The state that a staged call runs on, from the moment that it is traced.

The caller's Python runs only while the program is traced, and the function only afterwards. So what
the caller changes between the call and the end of tracing is *pinned*: every run sees the value
that the call would have seen. All else is read at each run, as by a plain call.
"""

import collections
import threading
import types
from collections.abc import Iterator

from gradbridge.adapters._arrays import objects
from gradbridge.adapters._arrays.objects import Contents, Reach
from gradbridge.adapters._calls.snapshots import Pins, Snapshot

# An old snapshot is dropped only while the history exceeds both of these.
_HISTORY_BYTES, _HISTORY_COUNT = 64 << 20, 8


class TracedState:
    """Gives each run of a staged call its snapshot, and keeps recent ones for their reruns.

    Args:
        at_call: The function's state at the call.
        is_deferred: The caller's Python goes on before the function first runs.
    """

    def __init__(self, at_call: Snapshot, *, is_deferred: bool) -> None:
        self._roots = at_call.roots
        self._at_call = at_call.thorough() if is_deferred else None
        self._pins = Pins()
        self._pinned: list[object] = []  # the holders, whose ids no other object may get
        self._latest = at_call
        self.trial_serial = at_call.serial  # of the snapshot with the state that the trial saw
        self._history: collections.deque[tuple[Snapshot, int]] = collections.deque()
        self._weight = 0
        self._lock = threading.Lock()

    def end_of_trace(self) -> None:
        """Pin what has changed since the call, and the variables that the function names.

        A tracing library fixes the value of such a variable for good, and so does `wrap`.
        """
        with self._lock:
            if (at_call := self._at_call) is None:
                return
            changed = at_call.pins(at_call.changes())
            contents = dict(_variables(self._roots[0], at_call.reach))
            for key, pinned in changed.contents.items():
                contents[key] = contents.get(key, {}) | pinned
            self._pinned = [at_call.reach.holders[key].value for key in contents]
            self._pins = Pins(contents, changed.values)
            self._latest = Snapshot(self._roots, self._pins)
            self.trial_serial, self._at_call = self._latest.serial, None

    def snapshot(self) -> Snapshot:
        """The state for a run that starts now."""
        if self._at_call is not None:
            self.end_of_trace()
        if (latest := self._latest).is_current():
            return latest
        self._latest = snapshot = Snapshot(self._roots, self._pins)
        self._retire(latest, latest.weight_beyond(snapshot))
        return snapshot

    def _retire(self, snapshot: Snapshot, weight: int) -> None:
        """A program does not say whether it will run the function again, so only a few are kept."""
        with self._lock:
            self._history.append((snapshot, weight))
            self._weight += weight
            while self._weight > _HISTORY_BYTES and len(self._history) > _HISTORY_COUNT:
                self._weight -= self._history.popleft()[1]


def traced_state(snapshot: Snapshot | None, *, is_deferred: bool) -> TracedState | None:
    """None for a function that has no state, and so no snapshot."""
    return None if snapshot is None else TracedState(snapshot, is_deferred=is_deferred)


def _variables(fn: object, reach: Reach) -> Iterator[tuple[int, Contents]]:
    """The cells and globals that a function, and those that it names, read and never assign."""
    assigned = reach.assigned_variables()
    pending, seen = [fn], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or id(value) not in reach.holders:
            continue
        seen.add(id(value))
        contents = reach.holders[id(value)].contents
        if type(value) is types.FunctionType:
            scope = id(value.__globals__)
            own: Contents = {
                k: x for k, x in contents.items() if type(k) is str and (scope, k) not in assigned
            }
            yield id(value), own
            pending += own.values()
            pending += [x for k, x in contents.items() if type(k) is int]
        elif type(value) is types.CellType and (id(value), 0) not in assigned:
            yield id(value), contents
            pending += contents.values()
        elif type(value) in objects.PARTS or type(value) is tuple:
            pending += contents.values()
