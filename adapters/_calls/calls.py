"""A wrapped function, and the immutable description of one call of it."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradbridge.adapters._arrays import objects
from gradbridge.adapters._arrays.dtypes import applies
from gradbridge.adapters._arrays.leaf_kinds import is_array
from gradbridge.adapters._arrays.move import device_in
from gradbridge.adapters._calls.placement import REAL_PART, held, promoted
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.snapshots import Snapshot, SnapshotCache
from gradbridge.adapters._calls.types import Spec, StaticArguments, Traits
from gradbridge.adapters._contract import autocast, events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array, Function, Tree

# A weak reference to something that lives for as long as a derivative may come for a call.
Lifetime: TypeAlias = Callable[[], object]

_CACHED = 256


class Changed(BridgeRuntimeError):
    """A function behaved otherwise than it had on an earlier run."""


class Escaped(NamedTuple):
    """A tracked array that a call has left in the function's state. See `escapes.py`."""

    array: Array
    lifetime: Lifetime


@dataclasses.dataclass(eq=False)
class WrappedFunction:
    """What `wrap` was given, and what is cached from call to call."""

    fn: Function
    guest: Adapter
    device: str | None = None
    dtype: str | None = None
    out_shapes: Tree = None
    scaled: bool = False  # its gradient is scaled around each call
    # `fn` itself is a fixed program, like a jitted one: it never sees, keeps or edits a real array.
    compiled: bool = False
    static: StaticArguments = StaticArguments()  # noqa: RUF009 (it is a tuple)
    takes_key: bool = False  # it is `apply`: it draws from a given seed, and returns its state

    def __post_init__(self) -> None:
        self.name: str = getattr(self.fn, "__name__", type(self.fn).__name__)
        self.has_state = not self.compiled
        self.snapshots = SnapshotCache()
        self.cache: dict[Hashable, Any] = {}  # anything here may be dropped at any time
        self.staged: dict[str, Any] = {}  # the steps that compiled graphs refer to by name
        self.escaped: list[Escaped] = []

    def remember(self, key: Hashable, value: object) -> None:
        if len(self.cache) >= _CACHED:
            self.cache.clear()
        self.cache[key] = value


class Outline(NamedTuple):
    """What a call will return and do, as a host that traces a program must know beforehand."""

    result: Skeleton
    outputs: tuple[Spec, ...]  # as the host gets them
    traits: Traits


class Call(NamedTuple):
    """All of one call but the host's arrays, which each run of it is given."""

    function: WrappedFunction
    host: Adapter
    arguments: Skeleton  # of `(args, kwargs)`; its other arrays are in the guest already
    dtypes: Sequence[str]  # of the host's arrays
    autocast: "autocast.Setting" = None
    line: str | None = None  # the user's, if `gb.trace` is listening
    outline: Outline | None = None  # set if the call is staged
    traits: Traits = Traits()  # the outline's, or else those that assume nothing
    seeded: bool = False  # the last of its inputs is a seed for random numbers
    generators: object = None  # the state of the guest's generators, for a rerun to draw from
    runs_as_asked: bool = True  # the host neither skips nor merges the runs in its program
    lifetime: Lifetime | None = None  # by default, that of the pullback of its first run
    uncast: frozenset[int] = frozenset()  # the arguments' leaves that `dtype=` does not apply to

    def __repr__(self) -> str:
        return f"{self.function.guest.name}:{self.function.name}"

    def outlined(self, outline: Outline | None) -> "Call":
        """This call as a program stages it, or with None, as if no trial had shown anything."""
        return self._replace(outline=outline, traits=outline.traits if outline else Traits())

    # The function's state

    def object_slots(self) -> list[int]:
        """The positions of those leaves of the arguments that are neither arrays nor scalars."""
        leaves = enumerate(self.arguments.leaves)
        return [i for i, x in leaves if type(x) not in objects.SCALARS and not is_array(x)]

    def roots(self) -> list[object]:
        """The function, and the objects that every run of this call is given as they are."""
        if not (leaves := self.arguments.leaves):
            return [self.function.fn]
        return [self.function.fn, *(leaves[i] for i in self.object_slots())]

    def snapshot(self) -> Snapshot | None:
        """All that the function can reach now, unless it has no state."""
        return self.function.snapshots.current(self.roots()) if self.function.has_state else None

    # Dtypes and devices

    @property
    def inward(self) -> tuple[str, str]:
        """The libraries that an argument crosses between, as `gb.trace` names them."""
        return self.host.name, self.function.guest.name

    @property
    def outward(self) -> tuple[str, str]:
        return self.function.guest.name, self.host.name

    @property
    def changes_dtypes(self) -> bool:
        """Whether any array may change its dtype, other than by a library that must narrow it."""
        return self.function.dtype is not None or ("int32" in self.dtypes and self._widens_indices)

    @property
    def _widens_indices(self) -> bool:
        return "int32" in self.dtypes and not self.host.holds("int64")

    def leaf_at(self, position: int) -> int | None:
        """The index among the arguments' leaves of the host's array at this position, if any."""
        slots = self.arguments.slots
        return slots[position] if position < len(slots) else None

    def wanted(self, dtype: str, leaf: int | None = None) -> str:
        """The dtype in which the function is to see an argument, if its library has that."""
        chosen = self.function.dtype
        if chosen is not None and applies(chosen, dtype) and leaf not in self.uncast:
            return chosen
        is_index = dtype == "int32" and self._widens_indices
        return self.function.guest.index_dtype if is_index else dtype

    def arrives_as(self, dtype: str, leaf: int | None = None) -> str:
        """The dtype in which the function sees an argument."""
        return held(self.wanted(dtype, leaf), self.function.guest)

    def crosses_as(self, dtype: str, leaf: int | None = None) -> str:
        """`arrives_as` for a foreign step. A real array, like its gradient, crosses as real."""
        arriving = self.arrives_as(dtype, leaf)
        return arriving if dtype in REAL_PART else REAL_PART.get(arriving, arriving)

    def returns_as(self, dtype: str) -> str:
        """The dtype in which an output comes back to the host."""
        if self.function.dtype is not None:
            # What entered uncast may have a new value among the outputs, so none is narrowed then.
            dtype = promoted(dtype, [*self.dtypes, dtype] if self.uncast else self.dtypes)
        return held(dtype, self.host)

    def device_for(self, device: str) -> str:
        """Where the function sees an argument that the host has on this device."""
        return device_in(device, self.host, self.function.guest, self.function.device)

    def crossed(self, specs: Sequence[Spec]) -> list[Spec]:
        """The arguments of a foreign step, once they have crossed."""
        return [
            Spec(x.shape, self.crosses_as(x.dtype, self.leaf_at(i)), self.device_for(x.device))
            for i, x in enumerate(specs)
        ]


def new_call(
    function: WrappedFunction, host: Adapter, arguments: Skeleton, dtypes: Sequence[str]
) -> Call:
    """A call that is being made now, under the caller's settings."""
    line = events.users_line() if events.listeners else None
    if (setting := autocast.current()) is not None:
        autocast.carry_into_reruns()
    return Call(function, host, arguments, dtypes, setting, line)
