"""One call of a wrapped function: which library hosts it, and by which route it goes.

Where host and guest can share one graph, the arguments simply cross and the function runs in that
graph. Everywhere else the host's role applies it as a single foreign step.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.adapters import _dtypes, _runs, _trees
from gradbridge.adapters._adapter import Adapter
from gradbridge.adapters._calls import Call, Function, Layout, blame_closure, held, tracked
from gradbridge.adapters._errors import BridgeTypeError
from gradbridge.adapters._move import Move
from gradbridge.adapters._registry import NUMPY, adapter_of, owner_of
from gradbridge.adapters._roles import NOTHING, Guest, Host, closure_error
from gradbridge.autodiff import _join
from gradbridge.autodiff._crossing import cross
from gradbridge.autodiff._fit import dtype_of
from gradbridge.autodiff._roles import TapeGuest, TapeHost
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transfer import transfer

_POSITIONAL = Layout(None, (), ())


@functools.cache
def guest_of(adapter: Adapter) -> Guest:
    return adapter.guest() or TapeGuest(adapter)


@functools.cache
def _host_of(adapter: Adapter, on_tape: bool) -> Host:
    return (None if on_tape else adapter.host()) or TapeHost(adapter)


def call(function: Function, args: Sequence[Any], kwargs: dict[str, Any], key: Any = None) -> Any:
    adapter = adapter_of(args[0]) if args and not kwargs else None
    if adapter is not None and len(set(map(type, args))) == 1:
        layout, arrays, on_tape = _POSITIONAL, args, False
    else:
        leaves, structure = _trees.flatten((args, kwargs))
        adapter, slots = _choose_host(leaves, function.guest.adapter)
        if adapter is None:
            return function.fn(*args, **kwargs)
        layout, arrays = Layout.of(structure, leaves, slots), [leaves[i] for i in slots]
        on_tape = any(type(array) is Tensor for array in arrays)
    host = _host_of(adapter, on_tape)
    dtypes = list(map(dtype_of if on_tape else adapter.dtype_of, arrays))
    this = Call(function, adapter, layout, dtypes)
    if _share_a_graph(host, function.guest, arrays):
        return _call_directly(this, host, arrays, key, on_tape)

    if layout is not _POSITIONAL:
        this.arguments = layout._replace(leaves=tuple(_constant(this, x) for x in layout.leaves))
    if key is not None:
        arrays, this.seeded = [*arrays, _seed(key, adapter)], True
    if type(host) is TapeHost:
        tensors = [each if type(each) is Tensor else _join.enter(each) for each in arrays]
        outputs = [_handed_out(each, on_tape) for each in host.apply(this, tensors)]
    else:
        outputs = host.apply(this, arrays)  # type: ignore[assignment]
    assert this.result is not None
    return this.result.fill(outputs)


def _library(leaf: Any) -> Adapter | None:
    return leaf._adapter if type(leaf) is Tensor else adapter_of(leaf)


def _choose_host(leaves: Sequence[Any], guest: Adapter) -> tuple[Adapter | None, list[int]]:
    """The host, and where its arrays are. Plain NumPy arrays, then the guest's, give way."""
    found = {i: library for i, leaf in enumerate(leaves) if (library := _library(leaf))}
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


def _constant(call: Call, leaf: Any) -> Any:
    """An argument that is not the host's, as the guest gets it."""
    if _library(leaf) is None or isinstance(leaf, np.generic):
        return leaf
    if tracked(leaf):
        raise BridgeTypeError(
            f"An argument of {_library(leaf).name} needs a gradient, but the call is recorded by "  # type: ignore[union-attr]
            f"{call.host.name}, which cannot give it one. Pass it as an array of {call.host.name}, "
            "or detach it."
        )
    array = leaf.data if type(leaf) is Tensor else leaf
    guest, function = call.guest.adapter, call.function
    owner = owner_of(array)
    if owner.dtype_name(array.dtype) is None:  # such as a random key, or an array of strings
        return leaf
    found = owner.dtype_of(array)
    if owner is guest and guest.immutable and (function.device, function.dtype) == (None, None):
        return array
    with call.guest.scope(call):
        dtype = held(call.arrives_as(found), guest) if found in _dtypes.INEXACT else None
        unshared = "an argument that could change before backward"
        return Move(array, guest, function.device, dtype, unshared=unshared).array


def _seed(key: Any, host: Adapter) -> Any:
    """A random key as a vector of uint32 of the host."""
    if isinstance(key, int | np.integer):
        key = np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    owner = adapter_of(key)
    seed = None if owner is None else _host_of(owner, False).seed(key)
    if seed is None or seed.ndim != 1 or owner_of(seed).dtype_of(seed) != "uint32":
        raise BridgeTypeError(
            f"key= takes one JAX random key or an integer, but was given {key!r}. Make one with "
            "jax.random.key, and map over several with jax.vmap."
        )
    return seed if owner is host else Move(seed, host, quiet=True).array


def _share_a_graph(host: Host, guest: Guest, arrays: Sequence[Any]) -> bool:
    on_tape = type(host) is TapeHost
    if host.adapter is guest.adapter and not on_tape:
        return True
    if type(guest) is not TapeGuest and guest.adapter.autograd is None:
        return False
    return on_tape or (host.adapter.autograd is not None and host.is_eager(arrays))


def _call_directly(call: Call, host: Host, arrays: Sequence[Any], key: Any, on_tape: bool) -> Any:
    function, guest = call.function, call.guest
    home = call.home = _runs.home([host.adapter.device_of(_data(each)) for each in arrays])
    native = host.adapter is guest.adapter and type(host) is not TapeHost

    def enter(leaf: Any) -> Any:
        owner = _library(leaf)
        if owner is None or owner.dtype_name(leaf.dtype) is None:
            return leaf
        if isinstance(leaf, np.generic) and host.adapter is not NUMPY:
            return leaf
        found = dtype_of(leaf)
        applies = function.dtype is not None and _dtypes.applies(function.dtype, found)
        dtype = function.dtype if applies else None
        if native and owner is NUMPY and found in _dtypes.INEXACT:
            dtype = dtype or held(found, guest.adapter)
        moved = cross(leaf, guest.adapter, function.device, dtype)
        if type(moved) is Tensor and (native or found not in _dtypes.INEXACT):
            return _handed_out(moved, False)
        return guest.shield(moved) if owner is guest.adapter else moved

    def leave(leaf: Any) -> Any:
        owner = _library(leaf)
        if owner is None or owner.dtype_name(leaf.dtype) is None:
            return leaf
        if owner is not host.adapter and owner.traced(_data(leaf)):
            raise closure_error(f"a {owner.name} array")
        found = dtype_of(leaf)
        place = host.adapter, None if home == "traced" else home, call.returns_as(found)
        if type(host) is not TapeHost:
            moved = cross(leaf, *place)
            return _handed_out(moved, False) if type(moved) is Tensor else moved
        return _handed_out(
            transfer(leaf if type(leaf) is Tensor else _join.enter(leaf), *place), on_tape
        )

    seed = None if key is None else _seed(key, NUMPY)
    with _runs.on_hosts_stream(call), guest.precision(call):
        args, kwargs = _trees.map_leaves(enter, call.unflatten(arrays))
        try:
            with guest.keyed(seed) if function.keyed else NOTHING:
                result = function.fn(*args, **kwargs)
        except (TypeError, RuntimeError) as error:
            blame_closure(error, function)
            raise
        return _trees.map_leaves(leave, result)


def _data(array: Any) -> Any:
    return array._data if type(array) is Tensor else array


def _handed_out(tensor: Tensor, as_tensor: bool) -> Any:
    """A result for a caller who passed raw arrays is raw too, unless that would drop a gradient."""
    if as_tensor or tensor.requires_grad:
        return tensor
    adapter = tensor._adapter
    return tensor._checked() if adapter.immutable else adapter.clone(tensor._checked())
