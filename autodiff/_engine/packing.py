"""Compressing and offloading what the tape stores for backward. *Packing* means either.

A `Stored` value is packed in place, so every node and recipe that reads it shares one packed copy.
A node holds a recipe whose only step is to unpack, which backward runs as it does any other.
"""

import functools
from collections.abc import Callable, Sequence

from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._saving import codecs
from gradbridge.adapters._saving.packed import Packed, host_pool
from gradbridge.adapters._saving.policy import Policy
from gradbridge.autodiff._engine.graph import OpNode
from gradbridge.autodiff._engine.op import Op
from gradbridge.autodiff._engine.operands import snapshot
from gradbridge.autodiff._engine.replay import Recipe, Stored, announce_stored, source_of
from gradbridge.autodiff._tensor import BORROWED, Tensor
from gradbridge.autodiff._types import Operand

# The derivative of `max` compares its input with its result, that of `log` divides by its input,
# and that of `sin` needs its phase. A small error ruins each, as it does a small probability whose
# logarithm is taken. Only these ops get approximations.
_SMOOTH = {"multiply", "square", "tanh", "softplus", "gelu", "silu", "erf"}
_TOLERATES_ROUNDING = _SMOOTH | {"matmul", "einsum"}
# Only these are replayed from approximations, whose error they do not magnify.
_STABLE_UNDER_REPLAY = _SMOOTH | {
    "add", "subtract", "negative", "relu", "sigmoid", "transfer", "astype", "concat", "stack",
}  # fmt: skip

_UNPACK = Op("unpack", lambda xp, x, /: x, {"x": 1}, memory_bound=True)


def note(
    result: Tensor, op: Op, args: Sequence[Operand], static: dict[str, object], policy: Policy
) -> None:
    """Mark a new result as exact or approximate, and let a view share its base's packed copy."""
    tensors = [arg for arg in args if type(arg) is Tensor]
    if not op.memory_bound or not tensors or any(x._guards is BORROWED for x in tensors):
        return
    sources = list(map(source_of, tensors))
    view = len(args) == 1 and _is_whole_view(result, tensors[0])
    if view and result._source is None:
        result._source = Recipe(result, op, sources, snapshot(static), sources[0].pins)
    if all(map(_is_made_of_weights, sources)):
        source_of(result).exact = True
    elif policy.compress and type(result._source) is Recipe:
        steady = view or (op.name in _STABLE_UNDER_REPLAY and _dtype(result) in codecs.FLOATS)
        result._source.lossy = True
        result._source = result._source if steady else None


def keep(node: OpNode, tensor: Tensor, policy: Policy) -> Recipe | None:
    """What `node` holds in place of the Tensor's value, or None if it is to hold the value."""
    op, source = node.plan.op.name, source_of(tensor)
    approximate = policy.compress and op in _TOLERATES_ROUNDING
    if policy.compress and op == "relu" and tensor.size >= codecs.SMALLEST:
        source = Stored(tensor, False)  # not shared: other readers need more than the signs
        source.data = tensor._adapter.xp.astype(tensor._data > 0, tensor._data.dtype)
        _pack(op, source, codecs.BITS, policy)
    elif isinstance(source, Recipe) and source.lossy and not approximate:
        source = tensor._source = Stored(tensor, False)
    elif isinstance(source, Stored) and source.lossy and not approximate:
        source.data, source.guards, source.unpack = tensor._data, tensor._guards, None
        source.lossy = source.kept = source.free = False  # for its earlier readers too
    for pin in source.pins.values():
        if not pin.kept and pin.unpack is None:
            _pack(op, pin, _codec(pin, approximate, policy), policy)
        pin.kept = True
    if isinstance(source, Stored):
        source.free = source.free or tensor._node is node
        if source.unpack is None:
            return None
        source = Recipe(tensor, _UNPACK, [source], {}, {})
    source.add_reader(node)
    return source


def _codec(stored: Stored, approximate: bool, policy: Policy) -> codecs.Codec | None:
    """The codec for a stored value, or None if it must stay as it is."""
    dtype = stored.adapter.dtype_of(stored.data)
    if dtype == "bool" and policy.compress:
        return codecs.BITS
    in_rows = stored.data.ndim and stored.data.shape[-1] > 1  # not one statistic for each row
    floats = approximate and dtype in codecs.FLOATS and in_rows and not stored.exact
    return codecs.INT8 if floats else None


def _pack(op: str, stored: Stored, codec: codecs.Codec | None, policy: Policy) -> None:
    """Replace a stored value's array by a packed copy, if that saves enough memory."""
    adapter, data, guards = stored.adapter, stored.read(), stored.guards
    size = adapter.nbytes(data) // data.dtype.itemsize
    # Another layout could change the order of a sum, and so the bits.
    offloads = policy.offloader and host_pool(adapter, data) and adapter.compact(data)
    broadcast = adapter.nbytes(data) > stored.nbytes and codec is not codecs.BITS
    if size >= codecs.SMALLEST and (codec or offloads) and not (broadcast or adapter.traced(data)):
        packed = Packed(adapter, adapter.xp.reshape(data, (-1,)), codec, policy.offloader, guards)
        if packed.independent:
            stored.unpack = functools.partial(_unpack, adapter.xp.reshape, packed, data.shape)
            stored.data, stored.guards, stored.lossy = None, (), codec is codecs.INT8
            packed.announce(op)
            return
    if events.listeners:
        announce_stored(op, adapter, data)


def _unpack(reshape: Callable[..., Array], packed: Packed, shape: tuple[int, ...]) -> Array:
    return reshape(packed.read(), shape)


def _is_made_of_weights(source: Stored | Recipe) -> bool:
    return source.exact or (isinstance(source, Stored) and source.free and not source.kept)


def _is_whole_view(result: Tensor, base: Tensor) -> bool:
    """Whether the result is the same memory as `base`, in another shape or order."""
    alike = (result._adapter, result.size, _dtype(result)) == (
        base._adapter,
        base.size,
        _dtype(base),
    )
    return alike and base._adapter.buffer(result._data)[0] == base._adapter.buffer(base._data)[0]


def _dtype(tensor: Tensor) -> str:
    return tensor._adapter.dtype_of(tensor._data)
