"""Arguments of one call that share memory.

Each argument becomes a Tensor of its own, with a gradient of its own. In a plain call a write to
one would show in the other, so such a write is refused.
"""

import collections
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import TreeLeaf
from gradbridge.autodiff._tensor import Tensor


class CallArguments:
    """The arguments that the caller passed to one call. They are compared at the first write."""

    def __init__(self, given: Sequence[TreeLeaf]) -> None:
        self.given = given

    def refuse_if_shared(self, position: int) -> None:
        if position in self._shared:
            raise BridgeValueError(
                "The function writes to an argument that shares memory with another, but each has "
                "a gradient of its own. Pass a copy() of one of them."
            )

    @functools.cached_property
    def _shared(self) -> set[int]:
        """The positions of the arguments that share an element with another argument."""
        groups: dict[object, dict[int, TreeLeaf]] = collections.defaultdict(dict)
        for position, leaf in enumerate(self.given):
            if type(leaf) is Tensor:  # Tensors share writes only through a SharedMemory
                groups[id(leaf._alias.memory if leaf._alias else leaf)][position] = leaf._data
            elif isinstance(leaf, np.ndarray):
                groups[NUMPY][position] = leaf
            elif not NUMPY.owns(leaf) and not isinstance(leaf, float | complex):
                groups[id(leaf)][position] = leaf
        return {position for group in groups.values() for position in _overlapping(group)}


def _overlapping(arrays: dict[int, TreeLeaf]) -> Iterator[int]:
    """The keys of the arrays that overlap another. Only NumPy's are compared by their elements."""
    if not all(isinstance(each, np.ndarray) for each in arrays.values()):
        counts = collections.Counter(map(id, arrays.values()))
        yield from (key for key, each in arrays.items() if counts[id(each)] > 1)
        return
    reaching: list[tuple[int, int]] = []  # the end and the key of each array that starts earlier
    for (start, end), key in sorted((byte_bounds(x), key) for key, x in arrays.items()):
        reaching = [each for each in reaching if each[0] > start]
        for _, other in reaching:
            if np.shares_memory(arrays[key], arrays[other]):
                yield from (key, other)
        reaching.append((end, key))
