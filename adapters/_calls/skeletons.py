"""The arguments or the result of a call, without their arrays."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from gradbridge.adapters._arrays.trees import Structure
from gradbridge.adapters._calls.types import with_replaced
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf


class Skeleton(NamedTuple):
    """A tree with an empty slot in the place of each array that crosses."""

    structure: Structure | None  # None for `BARE`
    leaves: tuple[TreeLeaf, ...]  # None in each slot
    slots: tuple[int, ...]

    @classmethod
    def of(cls, structure: Structure, leaves: Sequence[TreeLeaf], slots: Sequence[int]) -> Self:
        emptied = with_replaced(leaves, slots, [None] * len(slots))
        return cls(structure, tuple(emptied), tuple(slots))

    def fill(self, arrays: Sequence[Array]) -> Tree:
        if self.structure is None:
            return arrays[0]
        return self.structure.unflatten(with_replaced(self.leaves, self.slots, arrays))

    def matches(self, other: "Skeleton") -> bool:
        if (self.structure, self.slots) != (other.structure, other.slots):
            return False
        return all(a is b or a == b for a, b in zip(self.leaves, other.leaves, strict=True))

    def describe(self) -> str:
        return repr(self.fill(["array"] * (1 if self.structure is None else len(self.slots))))


# No tree at all: a result that is one array, or arguments that are all positional arrays.
BARE = Skeleton(None, (), ())
