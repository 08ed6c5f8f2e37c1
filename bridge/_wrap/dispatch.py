"""One call of a wrapped function: which library hosts it, and by which route it goes.

Where host and guest can share one graph, it goes directly. Everywhere else the host's role applies
it as a single foreign step.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge._seeds import seed_of
from gradbridge._wrap import arguments, direct
from gradbridge._wrap.direct import library_of
from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._arrays.objects import SCALARS
from gradbridge.adapters._calls import closures
from gradbridge.adapters._calls.calls import Call, WrappedFunction, new_call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import AutogradAdapter, Host
from gradbridge.adapters._calls.placement import asked
from gradbridge.adapters._calls.skeletons import BARE, Skeleton
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, left_as_written, owner_of
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._interop import kernels
from gradbridge.autodiff._interop.roles import TapeGuest, TapeHost
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand


@functools.cache
def guest_of(adapter: Adapter) -> Guest:
    return adapter.guest() if isinstance(adapter, AutogradAdapter) else TapeGuest(adapter)


@functools.cache
def host_of(adapter: Adapter, on_tape: bool) -> Host:
    own = adapter.host() if isinstance(adapter, AutogradAdapter) and not on_tape else None
    return own or TapeHost(adapter)


@left_as_written
def outcome(
    function: WrappedFunction, args: Sequence[Any], kwargs: dict[str, Any], key: Array = None
) -> Tree:
    """The function's result, as an `edits.Edited` if it has changed its arguments.

    `key` is the random key of a function that takes one.
    """
    guest = guest_of(function.guest)
    adapter = adapter_of(args[0]) if args and not kwargs else None
    if adapter is not None and (dtypes := _dtypes_if_all_arrays(args, adapter)):
        skeleton, arrays, on_tape = BARE, args, False
    else:
        leaves, structure = arguments.flatten(function, guest, args, kwargs)
        adapter, slots, dtypes = _hosted(leaves, function.guest)
        if adapter is None:  # no argument holds an array
            return function.fn(*args, **kwargs)
        skeleton, arrays = Skeleton.of(structure, leaves, slots), [*map(leaves.__getitem__, slots)]
        on_tape = Tensor in map(type, arrays)

    host = host_of(adapter, on_tape)
    # A seed and a scaled gradient need a foreign step, even where the two could share a graph.
    needs_step = function.takes_key or (function.scaled and not host.scales_stages)
    # So does a lone `gb.primitive`, which is far quicker as one step than on the tape.
    kernel = None if on_tape or adapter.autograd is None else kernels.as_kernel(guest, function)
    if kernel and _are_operands(args, arrays, skeleton) and host.is_eager(arrays):
        guest, function, needs_step = kernel, kernel.function, True
    call = new_call(function, adapter, skeleton, dtypes)
    if function.dtype in NARROW and skeleton is not BARE:
        call = call._replace(uncast=arguments.statistics((args, kwargs), leaves))
    if not needs_step and direct.is_possible(host, guest, arrays):
        return direct.run(call, host, guest, arrays, on_tape)

    if skeleton is not BARE and not SCALARS.issuperset(map(type, skeleton.leaves)):
        constants = trees.mapped(
            functools.partial(_constant, guest, call), enumerate(skeleton.leaves), structure
        )
        call = call._replace(arguments=skeleton._replace(leaves=tuple(constants)))
    if key is not None:
        arrays, call = [*arrays, seed_of(key, adapter)], call._replace(seeded=True)
    if type(host) is not TapeHost:
        outputs, result = host.apply(guest, call, arrays)
        return result.fill(outputs)
    tensors, result = host.apply(guest, call, list(map(direct.as_tensor, arrays)))
    return result.fill([direct.handed_out(each, on_tape) for each in tensors])


def _are_operands(args: Sequence[Any], arrays: Sequence[Array], skeleton: Skeleton) -> bool:
    """Whether the host's arrays are all positional arguments themselves, and the only arrays."""
    if skeleton is BARE:
        return True
    positional = sum(adapter_of(x) is not None and not trees.is_sparse(x) for x in args)
    return positional == len(arrays) and not any(map(library_of, skeleton.leaves))


def _dtypes_if_all_arrays(args: Sequence[Any], adapter: Adapter) -> list[str] | None:
    """The dtypes, if all arguments are dense arrays of one class. Such a call needs no tree."""
    if len(args) > 1 and len(set(map(type, args))) > 1:
        return None
    if (kind := adapter.sparse) is not None and kind.shares_classes and any(map(kind.owns, args)):
        return None
    try:
        return list(map(adapter.dtype_of, args))
    except BridgeTypeError:
        return None


def _hosted(leaves: Sequence[Any], guest: Adapter) -> tuple[Adapter | None, list[int], list[str]]:
    """`choose_host`, and the arrays' dtypes. In most trees, all arrays are of one library."""
    examples = dict(zip(map(type, leaves), leaves, strict=True))
    owners = {cls: adapter_of(leaf) for cls, leaf in examples.items() if cls not in SCALARS}
    host, *others = set(owners.values()) or {None}
    if host is not None and host is not NUMPY and not others:
        slots = list(
            itertools.compress(itertools.count(), map(owners.__contains__, map(type, leaves)))
        )
        with contextlib.suppress(BridgeTypeError):  # at a random key
            return host, slots, host.dtypes_of(list(map(leaves.__getitem__, slots)))
    host, slots = choose_host(leaves, guest)
    return host, slots, [dtype_of(leaves[i]) for i in slots]


def choose_host(leaves: Sequence[Any], guest: Adapter) -> tuple[Adapter | None, list[int]]:
    """The host, and the indices of its arrays among the leaves.

    Beside another library's arrays, NumPy's count as constants, and then the guest's do.
    """
    found = {i: library for i, leaf in enumerate(leaves) if (library := library_of(leaf))}
    if any(not isinstance(leaves[i], np.generic) for i in found):  # else they are all there is
        found = {i: each for i, each in found.items() if not isinstance(leaves[i], np.generic)}
    libraries = {each for i, each in found.items() if not isinstance(leaves[i], np.ndarray)}
    if len(libraries) > 1:
        libraries.discard(guest)
    if len(libraries) > 1:
        names = " and ".join(sorted(each.name for each in libraries))
        raise BridgeTypeError(
            f"The arguments hold arrays of both {names}, so it is not clear whose the result "
            "should be. Move them to one library with gb.convert or gb.AutodiffBridge."
        )
    host = libraries.pop() if libraries else NUMPY if found else None
    return host, [i for i, library in found.items() if library is host]


def _constant(role: Guest, call: Call, numbered: tuple[int, TreeLeaf]) -> TreeLeaf:
    """An argument that is not the host's, as the guest gets it."""
    index, leaf = numbered
    owner = library_of(leaf)
    if owner is None or isinstance(leaf, np.generic):
        return leaf
    if closures.tracked(leaf):
        raise BridgeTypeError(
            f"An argument of {owner.name} needs a gradient, but the call is recorded by "
            f"{call.host.name}, which cannot give it one. Pass it as an array of {call.host.name}, "
            "or detach it."
        )
    array = leaf.data if type(leaf) is Tensor else leaf
    guest, function = role.adapter, call.function
    found = owner.dtype_of(array)
    if owner is guest and guest.immutable and (function.device, function.dtype) == (None, None):
        return guest.values(array)
    with role.precision(call):
        dtype = asked(found, call.arrives_as(found, index))
        unshared = "an argument that could change before backward"
        return Move(array, guest, function.device, dtype, unshared=unshared).array


def detached(array: Operand) -> Result:
    """A host's array or Tensor, dense or sparse, outside its graph."""
    if trees.is_sparse(array):
        leaves, structure = trees.flatten(array, opens_sparse=True)
        return structure.unflatten(map(detached, leaves))
    return array.detach() if type(array) is Tensor else owner_of(array).detach(array)
