"""A jitted guest's own arrays over a host's small weights, which last from one call to the next.

JAX takes an array of its own in a tenth of the time that it needs for a NumPy view. Such an array
cannot go stale. It shares the weight's memory, so it sees each update. It is found by its address
and layout, and it keeps that memory from being freed, so nothing else can come to lie there.
"""

from collections.abc import Hashable, Sequence

from gradbridge.adapters._arrays import host_memory, views
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._contract.types import Array

_MOST = 1024  # views for one function. Each keeps at most `views.SMALL` bytes alive.


def lasting_views(call: Call, arrays: Sequence[Array]) -> dict[int, Array]:
    """By position, the guest's array for each of the small weights among the arrays."""
    # The last array stays a NumPy view, since the guest reads from its type how the others came.
    keys = call.host.weight_keys(arrays[:-1])
    if not keys:
        return {}
    known: dict[Hashable, Array] = call.function.cache.get(__name__, {})
    try:
        found = dict(zip(keys, map(known.__getitem__, keys.values()), strict=True))
    except KeyError:
        found = {
            i: known[key] if key in known else _view(call, arrays[i]) for i, key in keys.items()
        }
        # Other threads may be reading `known`. Past the limit, it is mostly of replaced weights.
        older = known if len(known) < _MOST else {}
        call.function.cache[__name__] = older | dict(
            zip(keys.values(), found.values(), strict=True)
        )
    return {i: each for i, each in found.items() if each is not None}


def _view(call: Call, weight: Array) -> Array:
    """The guest's array in the weight's own memory, or None if it cannot have one there."""
    guest = call.function.guest
    (view,) = views.views_of([weight], guest, lambda _: False)
    # A complex tensor may be conjugated lazily, which its key would not show.
    if view is None or view.dtype.kind == "c" or guest.import_obstacle(view):
        return None
    if call.host.buffer(weight)[1] > views.SMALL:
        return None
    array = guest.from_host(view, "cpu")
    is_shared = host_memory.address(guest.to_host(array)) == host_memory.address(view)
    return array if is_shared else None
