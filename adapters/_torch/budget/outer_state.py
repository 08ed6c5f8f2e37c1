"""The Python state outside a module that its call can reach: globals, closures and hooks' objects.

A rerun must read the values that the first run read, and must leave no second update behind. The
module's own attributes are copied for that (`state.py`). Nothing can hand a function copies of its
globals, so this state is rewound in place for the length of the rerun, and then put back.
"""

import functools
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from gradbridge.adapters._arrays import objects
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._contract.edits import SMALL
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget.copies import GENERATORS, MODULE_INTERNALS
from gradbridge.adapters._torch.budget.sites import CallSite
from gradbridge.adapters._torch.checkpointing.memory import plain_storage

_LONGEST = 1024  # items. A longer container, such as a data set, would take too long to walk.
_ARRAYS = torch.Tensor, np.ndarray

# By the ids of their roots, so that the blocks of a model share one snapshot while nothing changes.
_snapshots: weakref.WeakValueDictionary[tuple[int, ...], Snapshot] = weakref.WeakValueDictionary()


class OuterState:
    """What a call's code and `roots` can reach, as it is when the call begins."""

    def __init__(self, site: CallSite, roots: Sequence[object]) -> None:
        self._site = site
        roots = [site.package_root, *site.code, *private.global_module_hooks(), *roots]
        key = tuple(map(id, roots))
        snapshot = _snapshots.get(key)
        if snapshot is None or not snapshot.is_current():
            snapshot = Snapshot(roots, is_leaf=_WalkLimits().is_leaf, is_watched=_can_be_rewound)
            _snapshots[key] = snapshot
        if snapshot is not site.snapshot:  # keep it for the next step, unless it would pin arrays
            pins = any(isinstance(each, _ARRAYS) for each in snapshot.reach.leaves.values())
            site.snapshot = None if pins else snapshot
        self._snapshot = snapshot

    def review(self) -> bool:
        """At the end of a measured call. Returns whether the call should be rerun.

        It should not if it has stored a tensor with a graph, as a hook that collects features does.
        The graph would hold this object, and so the tensor, in a cycle that Python cannot collect.
        """
        before = self._snapshot
        if before.is_current():
            # An installed package has many globals to check, and this call writes none of them.
            self._site.package_root = None
            return True
        leaves = objects.Reach(before.roots, is_leaf=_WalkLimits().is_leaf).leaves
        added = (leaves[key] for key in leaves.keys() - before.reach.leaves.keys())
        return not any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in added)

    def restore(self, undo: Undo) -> None:
        """Go back to the start of the call, until `undo` is run."""
        for leaf in self._snapshot.reach.leaves.values():
            if type(leaf) is list:  # too long to rewind, but the rerun must not add to it
                undo.append(functools.partial(leaf.__delitem__, slice(len(leaf), None)))
        with private.unobserved():
            self._snapshot.rewind(undo)


class _WalkLimits:
    """Where one walk of the outer state stops."""

    def __init__(self) -> None:
        self._internals: set[int] = set()  # the ids of the tables inside the modules met so far

    def is_leaf(self, value: object) -> bool:
        kind = type(value)
        if issubclass(kind, nn.Module):  # its plain attributes count, but not the model below it
            attributes = vars(value)
            self._internals.update(id(attributes.get(name)) for name in MODULE_INTERNALS)
            return False
        if id(value) in self._internals:
            return True
        if issubclass(kind, (dict, *objects.SEQUENCES)):
            return objects.builtin_base(kind).__len__(value) > _LONGEST  # type: ignore[attr-defined]
        if objects.is_code(value):
            return False
        # torch's own objects, such as FSDP's state, follow the step. Other threads may be using an
        # object that has a lock.
        return _extends_torch(kind.__mro__) or (
            kind.__dictoffset__ != 0 and objects.has_resource(value)
        )


@functools.cache
def _extends_torch(bases: tuple[type, ...]) -> bool:
    return any(base.__module__.partition(".")[0] == "torch" for base in bases)


def _can_be_rewound(leaf: object) -> bool:
    """Whether this is a random generator, or an untrained array that is small enough to copy."""
    if isinstance(leaf, torch.Tensor):
        return not leaf.requires_grad and plain_storage(leaf) is not None and leaf.nbytes <= SMALL
    return leaf.nbytes <= SMALL if type(leaf) is np.ndarray else type(leaf) in GENERATORS
