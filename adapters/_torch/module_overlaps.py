"""Tensors of a module's state that share memory, although each crosses as an array of its own.

Each has a `Placement`, by which the next call lays them out in one memory again. A write through
one then shows in the others, as it does in torch.
"""

import collections
import itertools
import types
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.parameters import has_same_values

Tensors = dict[str, torch.Tensor]


class Extent(NamedTuple):
    """The bytes that an array's elements occupy."""

    space: Hashable  # the device or the storage in which `start` counts
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor, space: Hashable, start: int) -> Self:
        strides = tuple(step * tensor.itemsize for step in tensor.stride())
        return cls(space, start, tuple(tensor.shape), strides, tensor.itemsize)

    def as_array(self) -> np.ndarray:
        """An array for NumPy's tests of overlap, which never read it. Its address is never null."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}"}
        interface = layout | {"data": (self.start + 1, True), "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def extent_on_device(value: object) -> Extent | None:
    """Where a tensor's values or a NumPy array's are, or None for any other object."""
    if isinstance(value, np.ndarray):
        return Extent("cpu", value.ctypes.data, value.shape, value.strides, value.itemsize)
    if not isinstance(value, torch.Tensor):
        return None
    if inner := private.inner_tensors(value):
        return extent_on_device(inner[0])
    has_memory = _is_strided(value) and private.has_storage(value) and value.data_ptr()
    return Extent.of(value, str(value.device), value.data_ptr()) if has_memory else None


def extent_in_storage(tensor: torch.Tensor) -> Extent | None:
    """Where a tensor is, in terms that also hold for one without values, or inside `vmap`."""
    plain = torch.func.debug_unwrap(tensor)
    if not (_is_strided(plain) and private.has_storage(plain)):
        return None
    return Extent.of(tensor, plain.untyped_storage(), plain.storage_offset() * plain.itemsize)


def overlapping(extents: Mapping[str, Extent | None]) -> Iterator[tuple[str, str]]:
    """Each pair that has a byte in common. Columns of one matrix have none."""
    spaces = collections.defaultdict(list)
    for name, extent in extents.items():
        if extent is not None and all(extent.shape):
            spaces[extent.space].append((name, extent))
    for members in (each for each in spaces.values() if len(each) > 1):
        arrays = {name: extent.as_array() for name, extent in members}
        spans = sorted((*np.lib.array_utils.byte_bounds(x), name) for name, x in arrays.items())
        for index, (_, end, name) in enumerate(spans):
            for start, _, other in itertools.islice(spans, index + 1, None):
                if start >= end:
                    break
                if np.shares_memory(arrays[name], arrays[other]):
                    yield name, other


def connected(pairs: Iterable[tuple[str, str]]) -> list[list[str]]:
    """The groups of names that the pairs link, in a fixed order."""
    groups: dict[str, frozenset[str]] = {}
    for pair in pairs:
        merged = frozenset(pair).union(*(groups.get(name, ()) for name in pair))
        groups.update(dict.fromkeys(merged, merged))
    return sorted(map(sorted, set(groups.values())))


class Placement(NamedTuple):
    """Where a tensor lies in the memory that it shares. Numbers start at 1, and 0 means none."""

    group: int  # which memory
    family: int  # equal for views of one tensor in autograd; 0 if it cannot be tied again
    identity: int  # equal for the places of one tensor
    offset: int  # in elements, like the strides
    strides: tuple[int, ...]

    def encoded(self) -> torch.Tensor:
        return torch.tensor([*self[:-1], *self.strides])

    @classmethod
    def decoded(cls, numbers: torch.Tensor) -> Self:
        group, family, identity, offset, *strides = numbers.tolist()
        return cls(group, family, identity, offset, tuple(strides))


def placements(group: int, members: Sequence[object], starts: Sequence[int]) -> list[Placement]:
    """The placement of each member of a group, given where each starts in bytes."""
    tensors = [x for x in members if isinstance(x, torch.Tensor) and _can_be_rebuilt(x)]
    if len(tensors) < len(members) or len({x.dtype for x in tensors}) > 1:
        return [Placement(group, 0, 0, 0, (0,) * len(getattr(x, "shape", ()))) for x in members]
    bases, own = [id(private.base(x)) for x in tensors], list(map(id, tensors))
    offsets = [(start - min(starts)) // tensors[0].itemsize for start in starts]
    return [
        Placement(group, bases.index(base) + 1, own.index(id(x)) + 1, offset, x.stride())
        for x, base, offset in zip(tensors, bases, offsets, strict=True)
    ]


def rejoined(tensors: Tensors, placed: Mapping[str, Placement], follow: Collection[str]) -> Tensors:
    """Copies of the tensors that have a placement, which share memory as that says.

    Those named in `follow` take the values of later ones. If any other no longer agrees with the
    rest, the caller has replaced it, which unties it as an assignment does.
    """
    groups = collections.defaultdict(list)
    for name, each in placed.items():
        if each.family and name in tensors and tensors[name].ndim == len(each.strides):
            groups[each.group, tensors[name].dtype, tensors[name].device].append(name)
    found: Tensors = {}

    def join(names: list[str]) -> Tensors | None:
        joined = _in_one_memory({name: (tensors[name], placed[name]) for name in names})
        agree = all(
            name in follow or has_same_values(joined[name], tensors[name]) for name in names
        )
        return joined if agree else None

    for names in groups.values():
        while names and (joined := join(names)) is None:
            kept = names[:1]
            for name in names[1:]:
                kept += [name] if join([*kept, name]) else []
            found |= join(kept) or {}
            names[:] = [name for name in names if name not in kept]
        found |= (names and joined) or {}
    return found


def _in_one_memory(members: Mapping[str, tuple[torch.Tensor, Placement]]) -> Tensors:
    """Where two members overlap, the later one gives the values and takes the gradient."""
    size = max(
        at.offset + 1 + sum((n - 1) * step for n, step in zip(x.shape, at.strides, strict=True))
        for x, at in members.values()
    )
    memory = [*members.values()][-1][0].new_zeros(max(size, 0))
    families = {at.family: memory.detach() for _, at in members.values()}
    for x, at in members.values():
        families[at.family].as_strided(x.shape, at.strides, at.offset).copy_(x)
    views = {
        (at, x.shape): families[at.family].as_strided(x.shape, at.strides, at.offset)
        for x, at in members.values()
    }
    return {name: views[at, x.shape] for name, (x, at) in members.items()}


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _can_be_rebuilt(tensor: torch.Tensor) -> bool:
    """Whether its values are just those in its memory, with a place of its own for each."""
    if not _is_strided(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        return False
    reach = 0  # the furthest element that the axes with shorter strides lead to
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return False
        reach += step * (size - 1)
    return True
