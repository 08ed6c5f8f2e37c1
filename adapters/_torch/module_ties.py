"""Which tensors of a module's state share memory, carried from one call of `apply` to the next.

For each such tensor, the state has its `Placement` under its name with ` (shared)` after it.
"""

import itertools
from collections.abc import Mapping

import torch

from gradbridge.adapters._arrays.named_leaves import named_leaves
from gradbridge.adapters._contract.models import State
from gradbridge.adapters._torch import module_overlaps, private
from gradbridge.adapters._torch.module_overlaps import Placement, Tensors, extent_in_storage

_SHARED = " (shared)"


class Ties:
    """The ties of one call. Its *own* tensors are its clones of the template's.

    Attributes:
        values: The state that was given, without its placements.
        placed: The placement of each tensor that was tied at the start.
        guarded: The tensors that could not be tied again, and so must not be written.
    """

    def __init__(self, state: State) -> None:
        self.values = dict(state)
        names = [name for name in state if name.endswith(_SHARED)]
        self._given = {name.removesuffix(_SHARED): self.values.pop(name) for name in names}
        self.placed: dict[str, Placement] = {}
        self.guarded: Tensors = {}

    def restore(
        self, own: Tensors, assigned: State, initial: Mapping[str, Placement]
    ) -> tuple[Tensors, State]:
        """Both, with their tensors tied as the last call left them, or else as the template has."""
        if not (self._given or initial):
            return own, assigned
        decoded = {name: Placement.decoded(numbers) for name, numbers in self._given.items()}
        carried = {name: at for name, at in decoded.items() if at.group}
        # The template's groups get negative numbers, to tell them from those of the last call.
        placed = {name: at._replace(group=-at.group) for name, at in initial.items()} | carried
        # A plain tensor that was never written has only the template's values, so it comes first.
        unwritten = own.keys() - self.values.keys()
        self.placed = dict(sorted(placed.items(), key=lambda item: item[0] not in unwritten))
        follow = {name for name in initial if name in unwritten or name not in carried}
        leaves, structure = named_leaves(assigned)
        tensors = own | {name: each for name, each in leaves.items() if torch.is_tensor(each)}
        tensors |= module_overlaps.rejoined(tensors, self.placed, follow)
        apart = (name for name, at in placed.items() if not at.family and name in tensors)
        self.guarded = {name: tensors[name] for name in apart}
        assigned = structure.unflatten(tensors.get(name, each) for name, each in leaves.items())
        return {name: tensors[name] for name in own}, assigned

    def placements(self, own: Tensors, assigned: State) -> State:
        """An entry of the state for each tensor that is now tied otherwise than in the template."""
        # Without an assignment, only `set_` or `a.data = b.data` can have made a tie.
        storages = list(
            map(torch.Tensor.untyped_storage, filter(private.has_storage, own.values()))
        )
        if not (self._given or assigned) and len(set(storages)) == len(storages):
            return {}
        new = {name: x for name, x in named_leaves(assigned)[0].items() if torch.is_tensor(x)}
        tensors = own | new
        extents = {name: at for name, x in tensors.items() if (at := extent_in_storage(x))}
        # What was guarded is still meant to share its memory. So is any view of it.
        spaces = {
            name: at.space for name, x in self.guarded.items() if (at := extent_in_storage(x))
        }
        groups = {space: self.placed[name].group for name, space in spaces.items()}
        apart = {name: groups[at.space] for name, at in extents.items() if at.space in groups}
        pairs = [(x, y) for x, y in itertools.combinations(apart, 2) if apart[x] == apart[y]]
        pairs += module_overlaps.overlapping(extents)
        # Zeros end a placement. Its name stays, so that a traced loop keeps its structure.
        found = {name: torch.zeros_like(numbers) for name, numbers in self._given.items()}
        for group, names in enumerate(module_overlaps.connected(pairs), 1):
            origins = {self.placed[x].group if x in self.placed else 0 for x in names}
            is_the_templates = len(origins) == 1 and min(origins) < 0
            if not is_the_templates or any(x in new or x in self._given for x in names):
                members, starts = [tensors[x] for x in names], [extents[x].start for x in names]
                placed = module_overlaps.placements(group, members, starts)
                if not apart.keys().isdisjoint(names):
                    placed = [each._replace(family=0) for each in placed]
                found.update(zip(names, map(Placement.encoded, placed), strict=True))
        return {name + _SHARED: numbers for name, numbers in found.items()}
