"""The quickest route between libraries: a NumPy view of an ordinary array on "cpu".

Each function gives None for an array that needs more care, and takes None for one. `Move` handles
those arrays, and uses this route itself where it can.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import NoneType
from typing import TypeAlias

import numpy as np

from gradbridge.adapters._arrays import dtypes, host_memory
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.events import announce_crossing, listeners
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Array

View: TypeAlias = np.ndarray | None

SMALL = 2**14  # bytes, up to which a copy costs less than any bookkeeping
LARGE = 2**18  # bytes, from which on avoiding a copy is worth some bookkeeping
MANY = 8  # arrays, from which on it pays to handle them together

_nbytes, _copy = operator.attrgetter("nbytes"), operator.methodcaller("copy")


def peeked(arrays: Sequence[Array]) -> list[View]:
    """A view of each of one library's arrays."""
    source = adapter_of(arrays[-1]) or adapter_of(arrays[0]) if arrays else None
    return [None] * len(arrays) if source is None else source.peek_all(arrays)


def views_of(
    arrays: Sequence[Array], target: Adapter, stays: Callable[[str], bool], casts: bool = False
) -> list[View]:
    """A view of each of one library's arrays that will keep its dtype in `target`.

    `stays` says whether a dtype is kept. Unless the caller `casts`, it is not asked about the
    dtypes that the target always has.
    """
    if (always_held := _always_held(target)) is None:
        return [None] * len(arrays)
    views = peeked(arrays)
    for each in views:
        if each is not None and (casts or id(each.dtype) not in always_held):
            break
    else:
        return views
    names = map(dtypes.numpy_name, {each.dtype for each in views if each is not None})
    unchanged = {id(dtypes.numpy_dtype(name)) for name in names if name and stays(name)}
    return [None if each is None or id(each.dtype) not in unchanged else each for each in views]


def lent(view: View, target: Adapter) -> Array:
    """The target's array for memory that is safe to share, or None if it cannot take that."""
    if view is None or target is NUMPY:
        return view
    if why_copied(view, target):
        return target.from_host(view.copy(), "cpu")
    if target.imports_by_copy or target.import_obstacle(view) is not None:
        return None
    return target.from_host(view, "cpu")


def all_lent(views: Sequence[View], target: Adapter) -> list[Array]:
    """`lent` of each. Many small arrays are all copied, which costs less than asking about each."""
    if target is NUMPY:
        return list(views)
    is_many = len(views) >= MANY and not (target.honours_read_only or listeners)
    if is_many and NoneType not in map(type, views) and max(map(_nbytes, views)) <= SMALL:
        return target.from_host_all(list(map(_copy, views)), "cpu")
    return [lent(each, target) for each in views]


def why_copied(view: np.ndarray, target: Adapter) -> str | None:
    """Why `lent` copies this view, if it does.

    A copy of a small read-only array costs less than a writable view of it.
    """
    is_shared = view.flags.writeable or target.honours_read_only or view.nbytes > SMALL
    return None if is_shared else "read-only memory"


def copied(view: View, target: Adapter) -> Array:
    """The target's array with these values, in memory of its own."""
    if view is None:
        return None
    if not target.imports_by_copy or target.import_obstacle(view):
        view = host_memory.aligned_copy(view)
    return target.from_host(view, "cpu")


def announce(
    arrays: Sequence[Array],
    views: Sequence[View],
    moved: Sequence[Array],
    target: Adapter,
    between: tuple[str, str],
    unshared: str | None = None,
) -> None:
    """Tell `gb.trace` of those arrays that have moved through their views."""
    for array, view, result in zip(arrays, views, moved, strict=True):
        if view is not None and result is not None:
            announce_crossing(array, result, unshared or why_copied(view, target), between)


def always_holds(adapter: Adapter, found: Iterable[np.dtype]) -> bool:
    """Whether the library has these dtypes on "cpu" under every setting."""
    held = _always_held(adapter)
    return held is not None and held.issuperset(map(id, found))


@functools.cache
def has_cpu(adapter: Adapter) -> bool:
    return "cpu" in adapter.devices()


@functools.cache
def _always_held(adapter: Adapter) -> set[int] | None:
    """The `id` of each NumPy dtype that the library has under every setting.

    None if the library has no "cpu".
    """
    names = filter(adapter.holds, dtypes.KIND.keys() - {*dtypes.NARROWER, *dtypes.EXTENDED})
    return set(map(id, map(dtypes.numpy_dtype, names))) if has_cpu(adapter) else None
