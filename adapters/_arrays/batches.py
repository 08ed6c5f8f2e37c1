"""Moving all the arrays of a tree together, with the results that a `Move` of each would give.

The route is chosen once for all arrays of one library, device and dtype. Memory that occurs twice
crosses once. Between the host and a GPU, small arrays travel packed into larger ones, and all
transfers of one direction are queued before the one wait for them. Small arrays are also packed
between two libraries on one GPU, if each would otherwise be copied and waited for.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays import cuda, dtypes, handover, host_memory, pinned
from gradbridge.adapters._arrays.move import Move, casts_after, destination, may_stay_tied
from gradbridge.adapters._arrays.views import MANY, SMALL
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.registry import adapter_of, owner_of
from gradbridge.adapters._contract.types import Array, TreeLeaf

_PACK_BYTES = 16 << 20  # a pack is closed at this size, since one of its arrays keeps all alive


class _Route(NamedTuple):
    """How all arrays of one library, device and dtype reach the target."""

    here: str  # the source's device
    there: str  # the target's
    dtype: np.dtype  # in which the values travel
    cast_before: str | None
    cast_after: str | None
    must_copy: bool  # the result may not share the source's memory
    needs_writable: bool  # the result may share the source's memory only if that is writable


class _Pending:
    """An array that has not arrived. `array` is the source's, then NumPy's, then the target's."""

    __slots__ = ("array", "route")

    def __init__(self, array: Array, route: _Route) -> None:
        self.array, self.route = array, route


class Batch:
    """Arrays on their way to one library. `add` takes each, and `finished` gives the results."""

    def __init__(self, target: Adapter, device: str | None, copy: bool | None) -> None:
        self._target, self._device, self._copy = target, device, copy
        # `Move` has the errors for memory that cannot be shared, and tells `gb.trace` its reasons.
        self._one_by_one = copy is False or bool(listeners) or cuda.capturer() is not None
        # Views of one memory that is shared stay tied by themselves.
        self._can_share = device is None and not (target.immutable or target.imports_by_copy)
        self._devices = target.devices()
        # Whether the target's own arrays can stay just as they are, if they are not cast.
        self._keeps_own = not (device or copy or self._one_by_one) and target.honours_read_only
        self._routes: dict[Hashable, _Route | None] = {}
        self._seen: dict[Hashable, tuple[Array, Array]] = {}  # the source, kept alive, and result
        self._downloads: dict[tuple[Adapter, str], list[_Pending]] = {}
        self._arrivals: dict[str, list[_Pending]] = {}
        self._on_one_gpu: list[_Pending] = []

    def add(self, array: Array, source: Adapter, dtype: str | None) -> TreeLeaf:
        """The array in the target, or a placeholder that `finished` replaces."""
        plain = source.values(array)
        if source is self._target and dtype is None and self._keeps_own:
            source.dtype_of(plain)  # which refuses strings and objects, as any move does
            return plain
        if self._copy or not may_stay_tied(source, self._target):
            return self._start(array, plain, source, dtype)
        shares = dtype is None and self._can_share and source.device_of(plain) in self._devices
        key = (None if shares else _memory_of(plain, source)) or id(array)
        if key not in self._seen:
            self._seen[key] = (array, plain), self._start(array, plain, source, dtype)
        return self._seen[key][1]

    def finished(self, leaves: Sequence[TreeLeaf]) -> list[TreeLeaf]:
        """The leaves, with the moved array in the place of each placeholder."""
        target = self._target
        for (source, _), waiting in self._downloads.items():
            hosts = _download(source, [each.array for each in waiting])
            for each, host in zip(waiting, hosts, strict=True):
                each.array = self._importable(host)
        for there, waiting in self._arrivals.items():
            arrived = _upload(target, [each.array for each in waiting], there)
            for each, array in zip(waiting, arrived, strict=True):
                cast = each.route.cast_after
                each.array = array if cast is None else target.cast(array, cast)
            for each in waiting if self._copy else ():
                if each.route.cast_after or host_memory.is_host(there):
                    target.finish(each.array)
        if self._on_one_gpu:
            self._cross_on_one_gpu(self._on_one_gpu)
        return [each.array if type(each) is _Pending else each for each in leaves]

    def _cross_on_one_gpu(self, waiting: Sequence[_Pending]) -> None:
        arrays, routes = [each.array for each in waiting], [each.route for each in waiting]

        def cross(array: Array, i: int) -> Array:
            dtype = routes[i].cast_before or routes[i].cast_after
            return Move(array, self._target, self._device, dtype, copy=self._copy).array

        packed = crossed_in_packs(arrays, routes, cross) if len(arrays) >= MANY else []
        for i, (each, copy) in enumerate(itertools.zip_longest(waiting, packed)):
            each.array = cross(arrays[i], i) if copy is None else copy
            if copy is not None and self._copy:
                self._target.finish(copy)

    def _start(self, array: Array, plain: Array, source: Adapter, dtype: str | None) -> TreeLeaf:
        """Queue the array on its route, or else move it now. `plain` is its `values`."""
        target, route = self._target, None
        peeks = dtype is None and source is not target and not self._one_by_one
        view = source.peek(plain) if peeks else None
        if view is not None or not (self._one_by_one or source.export_obstacle(plain)):
            here = source.device_of(plain) if view is None else "cpu"
            key = source, source.native_dtype_of(plain), here, dtype
            if key not in self._routes:
                self._routes[key] = self._route_of(plain, source, dtype)
            route = self._routes[key]
        if route is None or (view is not None and view.dtype is not route.dtype):
            return Move(array, target, self._device, dtype, copy=self._copy).array
        if route.here == route.there != "cpu":
            self._on_one_gpu.append(pending := _Pending(plain, route))
            return pending
        pending = _Pending(
            source.cast(plain, route.cast_before) if route.cast_before else plain, route
        )
        self._arrivals.setdefault(route.there, []).append(pending)
        if route.here != "cpu":
            self._downloads.setdefault((source, route.here), []).append(pending)
            return pending
        view = dtypes.in_usual_dtype(source.to_host(pending.array)) if view is None else view
        if route.must_copy or (route.needs_writable and source.read_only(plain)):
            # Aligning a small copy costs more than the copy, and few libraries insist on it.
            is_quick = view.nbytes <= SMALL and not target.immutable
            view = view.copy() if is_quick else host_memory.aligned_copy(view)
        pending.array = self._importable(view)
        return pending

    def _route_of(self, array: Array, source: Adapter, dtype: str | None) -> _Route | None:
        """The way for all arrays like this one. None leaves each to `Move`."""
        target, here, found = self._target, source.device_of(array), source.dtype_of(array)
        if not target.holds(dtype or found):  # integers that are narrowed are checked one by one
            return None
        there, wanted = destination(array, source, target, self._device, dtype)
        on_cpu = here == there == "cpu"
        other = there if here == "cpu" else here
        is_transfer = "cpu" in (here, there) and cuda.index_of(other) is not None  # of one GPU
        gpu = cuda.index_of(here) if here == there else None
        on_other_stream = (
            gpu is not None and target.can_pack and not handover.together(source, target, gpu)
        )
        if not (is_transfer or ((on_cpu or on_other_stream) and source is not target)):
            return None
        after = wanted != found and casts_after(source, target, here, there, found, wanted)
        # A transfer gives new memory. So does a cast, but in an immutable source that is read-only.
        is_new = not on_cpu or after or target.imports_by_copy
        is_private = is_new or (wanted != found and not source.immutable)
        could_change = target.immutable and not source.immutable
        return _Route(
            here,
            there,
            dtypes.numpy_dtype(found if after else wanted),
            cast_before=wanted if wanted != found and not after else None,
            cast_after=wanted if after else None,
            must_copy=not is_private and bool(self._copy or could_change),
            needs_writable=not is_private and not target.honours_read_only,
        )

    def _importable(self, host: np.ndarray) -> np.ndarray:
        return host_memory.aligned_copy(host) if self._target.import_obstacle(host) else host


def _memory_of(array: Array, source: Adapter) -> Hashable:
    """What two arrays have in common if they are the same view of the same memory, or None."""
    if not source.has_views or source.export_obstacle(array) or not (at := source.address(array)):
        return None
    layout = source.shape_of(array), source.strides(array), source.native_dtype_of(array)
    return source, source.device_of(array), at, layout, source.read_only(array)


def _download(source: Adapter, arrays: Sequence[Array]) -> list[np.ndarray]:
    """The arrays of one GPU in host memory, in as few transfers as pays."""
    if not source.packs_transfers:
        return list(map(dtypes.in_usual_dtype, source.to_host_all(arrays)))
    xp, packs = source.xp, list(grouped(arrays, list(map(source.compact, arrays))))
    concat = source.placed(xp.concat)
    hosts = source.to_host_all(
        [
            concat([arrays[i].reshape(-1) for i in pack]) if len(pack) > 1 else arrays[pack[0]]
            for pack in packs
        ]
    )
    found: dict[int, np.ndarray] = {}
    for pack, host in zip(packs, map(dtypes.in_usual_dtype, hosts), strict=True):
        shapes = [tuple(arrays[i].shape) for i in pack]
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        parts = map(np.reshape, np.split(host, ends[:-1]), shapes) if len(pack) > 1 else [host]
        found.update(zip(pack, parts, strict=True))
    return [found[i] for i in range(len(arrays))]


def _upload(target: Adapter, hosts: Sequence[np.ndarray], device: str) -> Sequence[Array]:
    """NumPy's arrays as the target's on this device, in as few transfers as pays."""
    if host_memory.is_host(device) or not target.packs_transfers:
        return target.from_host_all(hosts, device)
    packs = list(grouped(hosts, [each.flags.c_contiguous for each in hosts]))
    arrays = target.from_host_all(
        [np.concatenate([hosts[i] for i in x], None) if len(x) > 1 else hosts[x[0]] for x in packs],
        device,
    )
    found: dict[int, Array] = {}
    for pack, array in zip(packs, arrays, strict=True):
        parts = target.unpacked(array, [hosts[i].shape for i in pack]) if len(pack) > 1 else [array]
        found.update(zip(pack, parts, strict=True))
    return [found[i] for i in range(len(hosts))]


def crossed_in_packs(
    arrays: Sequence[Array],
    routes: Iterable[Hashable],
    cross: Callable[[Array, int], Array],
) -> list[Array]:
    """Copies of the small arrays, which have crossed in a few packs, and None for the others.

    Args:
        arrays: Of any libraries and devices. Some may be None.
        routes: For each array, a value that differs if it goes another way. None leaves it out.
        cross: `cross(pack, i)` moves a pack in the way that the array at `i` would go.
    """
    alike: dict[Hashable, dict[int, Array]] = collections.defaultdict(dict)
    for i, (array, route) in enumerate(zip(arrays, routes, strict=False)):
        source = None if array is None or route is None else adapter_of(array)
        if source is not None and source.can_pack and not source.traced(array):
            plain = source.values(array)
            if plain.nbytes and not source.export_obstacle(plain):
                alike[source, source.device_of(plain), route][i] = plain
    found: list[Array] = [None] * len(arrays)
    for members in alike.values():
        indices, plains = list(members), list(members.values())
        for group in (x for x in grouped(plains, [True] * len(plains)) if len(x) > 1):
            parts = [plains[k] for k in group]
            arrived = cross(owner_of(parts[0]).packed(parts), indices[group[0]])
            copies = owner_of(arrived).unpacked(arrived, [tuple(x.shape) for x in parts])
            for k, copy in zip(group, copies, strict=True):
                found[indices[k]] = copy
    return found


def grouped(arrays: Sequence[Array], packable: Sequence[bool]) -> Iterator[list[int]]:
    """The indices of the arrays, grouped by transfer. Small ones of one dtype share a transfer."""
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, array in enumerate(arrays):
        if not packable[index] or array.nbytes >= pinned.SMALLEST:
            yield [index]
            continue
        pack, size = filling.pop(array.dtype, ([], 0))
        pack.append(index)
        if size + array.nbytes < _PACK_BYTES:
            filling[array.dtype] = pack, size + array.nbytes
        else:
            yield pack
    yield from (pack for pack, _ in filling.values())
