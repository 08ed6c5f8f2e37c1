"""Several processes: averaging the tape's gradients, as DistributedDataParallel does torch's."""

import math
import zlib
from collections.abc import Iterator

from gradbridge._training.leaves import trainable_leaves
from gradbridge.adapters._arrays import dtypes, host_memory
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.ranks import Ranks
from gradbridge.adapters._contract.types import Tree
from gradbridge.autodiff._engine.graph import Leaf

_BUCKET = 32 << 20  # bytes: enough to hide a collective's latency


def connected(group: object) -> tuple[Adapter, Ranks] | None:
    """The ranks of a group, or of the default one, and the library that connects them."""
    for adapter in registry.in_use():
        if (ranks := adapter.ranks(group)) is not None:
            return adapter, ranks
    return None


def average_gradients(leaves: Tree, *, group: object = None) -> None:
    """Replace each Tensor's `.grad` by its mean over the ranks of torch.distributed.

    Every rank calls this after backward, with its own copies of the same leaves in the same order.
    A gradient that a rank lacks counts as zero; one that all of them lack stays None.

    Args:
        leaves: A tree of Tensors of any libraries, devices and dtypes.
        group: A process group. By default it is the whole world.

    Raises:
        BridgeTypeError: An item is not a leaf Tensor. torch averages its own parameters.
        BridgeValueError: There is no leaf, or the ranks' leaves differ in number, shape or dtype.
        BridgeRuntimeError: No process group has been initialised.
    """
    found = trainable_leaves(leaves, "average_gradients")
    if not all(type(leaf) is Leaf for leaf in found):
        raise BridgeTypeError(
            "average_gradients was given a torch parameter, whose gradient is for "
            "DistributedDataParallel or fully_shard to average. Pass only the gb.Tensor leaves."
        )
    if (connection := connected(group)) is None:
        raise BridgeRuntimeError(
            "There are no ranks to average over. Call torch.distributed.init_process_group first, "
            "or leave this call out when there is one process."
        )
    adapter, ranks = connection
    _check_alike(found, ranks)
    anywhere = ranks.largest([leaf.grad is not None for leaf in found])
    used = [leaf for leaf, has_gradient in zip(found, anywhere, strict=True) if has_gradient]
    for (device, dtype), bucket in _buckets(used, ranks):
        _average(bucket, adapter, ranks, device, dtype)


def _check_alike(leaves: list[Leaf], ranks: Ranks) -> None:
    """Ranks that disagree would hang, or add up unrelated gradients."""
    layout = [
        (tuple(leaf.shape), leaf.dtype_name, host_memory.is_host(leaf.device)) for leaf in leaves
    ]
    digest = zlib.crc32(repr(layout).encode())
    if sum(ranks.largest([digest, -digest])):
        raise BridgeValueError(
            "The ranks gave average_gradients leaves that differ in number, shape, dtype or kind "
            "of device. Pass the same tree on every rank, with the leaves that it did not use."
        )


def _buckets(leaves: list[Leaf], ranks: Ranks) -> Iterator[tuple[tuple[str, str], list[Leaf]]]:
    """Group the leaves into all-reduces, each with the device and the dtype that it runs in."""
    filling: dict[tuple[str, str], list[Leaf]] = {}
    sizes: dict[tuple[str, str], int] = {}
    for leaf in leaves:
        dtype = "float32" if leaf.dtype_name in dtypes.NARROW else leaf.dtype_name
        place = ranks.device_for(leaf.device), dtype
        filling.setdefault(place, []).append(leaf)
        sizes[place] = sizes.get(place, 0) + math.prod(leaf.shape) * dtypes.ITEMSIZE[dtype]
        if sizes[place] >= _BUCKET:
            del sizes[place]
            yield place, filling.pop(place)
    yield from filling.items()


def _average(leaves: list[Leaf], adapter: Adapter, ranks: Ranks, device: str, dtype: str) -> None:
    xp, sizes = adapter.xp, [math.prod(leaf.shape) for leaf in leaves]
    flat = xp.zeros(sum(sizes), dtype=adapter.native_dtype(dtype), device=device)
    parts, start = [], 0
    for leaf, size in zip(leaves, sizes, strict=True):
        parts.append(xp.reshape(flat[start : start + size], tuple(leaf.shape)))
        start += size
        if leaf.grad is not None:
            parts[-1][...] = Move(leaf.grad, adapter, device, dtype, quiet=True).array
    flat /= ranks.size  # first, so that a finite mean never overflows on the way
    ranks.add(flat)
    for leaf, part in zip(leaves, parts, strict=True):
        place = leaf.adapter, leaf.device, leaf.dtype_name
        leaf.grad = Move(part, *place, unshared="a part of a bucket", quiet=True).array
