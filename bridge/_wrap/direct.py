"""A wrapped call where host and guest can share one graph: the arguments cross, and the results.

The function then runs exactly once, whatever is differentiated later, and a tracked array that it
closes over is part of that graph too.
"""

from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays import dtypes, trees, unknown
from gradbridge.adapters._arrays.objects import SCALARS
from gradbridge.adapters._calls import closures, invocations
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.device_transit import on_hosts_stream
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import Host
from gradbridge.adapters._calls.placement import asked, home_of
from gradbridge.adapters._calls.types import with_replaced
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._interop import join
from gradbridge.autodiff._interop.crossing import cross
from gradbridge.autodiff._interop.roles import TapeGuest, TapeHost
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand


def is_possible(host: Host, guest: Guest, arrays: Sequence[Array]) -> bool:
    on_tape = type(host) is TapeHost
    if host.adapter is guest.adapter and not on_tape:
        return True
    if type(guest) is not TapeGuest and guest.adapter.autograd is None:
        return False
    return on_tape or (host.adapter.autograd is not None and host.is_eager(arrays))


def run(call: Call, host: Host, guest: Guest, arrays: Sequence[Array], given_tensors: bool) -> Tree:
    function = call.function
    home = home_of([call.host.device_of(_data(each)) for each in arrays])

    def enter(numbered: tuple[int, TreeLeaf]) -> TreeLeaf:
        index, leaf = numbered
        owner = library_of(leaf)
        if owner is None or (isinstance(leaf, np.generic) and call.host is not NUMPY):
            return leaf
        found = dtype_of(leaf)
        dtype = asked(found, call.arrives_as(found, index))
        moved = cross(leaf, guest.adapter, function.device, dtype)
        if type(moved) is Tensor and not (type(guest) is TapeGuest and found in dtypes.INEXACT):
            return handed_out(moved, False)
        return guest.shield(moved) if owner is guest.adapter else moved

    def leave(leaf: TreeLeaf) -> TreeLeaf:
        if (owner := library_of(leaf)) is None:
            return leaf
        if owner is not call.host and owner.traced(_data(leaf)):
            raise closures.error(f"a {owner.name} array")
        device = None if home == "traced" else home
        found = dtype_of(leaf)
        place = call.host, device, asked(found, call.returns_as(found))
        on_tape = type(host) is TapeHost
        if on_tape and owner is guest.adapter and owner is not call.host:
            leaf = guest.shield(leaf)  # the function may hold this memory, and write to it again
        moved = transfer(as_tensor(leaf), *place) if on_tape else cross(leaf, *place)
        return handed_out(moved, given_tensors) if type(moved) is Tensor else moved

    def refused(array: Array) -> bool:  # the host's own are where they belong
        return guest.owns(array) and not call.host.owns(array)

    with on_hosts_stream(call, home), guest.precision(call):
        structure, leaves, slots = call.arguments
        given = arrays if structure is None else with_replaced(leaves, slots, arrays)
        if structure is None:
            entered = list(map(enter, enumerate(given)))
        else:
            entered = trees.mapped(enter, enumerate(given), structure)

        def invoke(*leaves: TreeLeaf) -> Tree:
            return invocations.invoke(guest, call, function.fn, structure, leaves)

        result = guest.run(invoke, entered, given if call.host is guest.adapter else None)
        outputs, returned = trees.flatten(result, refused=refused, opens_sparse=True)
        if guest.adapter.autograd is not None and guest.adapter is not call.host:
            guest.joined(*(list(filter(guest.owns, each)) for each in (entered, outputs)))
        return returned.unflatten(trees.mapped(leave, outputs, returned))


def library_of(leaf: TreeLeaf) -> Adapter | None:
    """The library of an array of numbers. A random key, or an array of strings, passes through."""
    if type(leaf) is Tensor:
        return leaf._adapter
    if (owner := adapter_of(leaf)) is None:
        if type(leaf) not in SCALARS:
            unknown.refuse_recording(leaf)
        return None
    try:
        return owner if owner.dtype_of(leaf) else None
    except BridgeTypeError:
        return None


def as_tensor(array: Operand) -> Tensor:
    return array if type(array) is Tensor else join.enter(array)


def handed_out(tensor: Tensor, given_tensors: bool) -> Result:
    """A result for a caller who passed raw arrays is raw too, unless that would drop a gradient."""
    if given_tensors or tensor.requires_grad:
        return tensor
    adapter = tensor._adapter
    return tensor._checked() if adapter.immutable else adapter.clone(tensor._checked())


def _data(array: Operand) -> Array:
    return array._data if type(array) is Tensor else array
