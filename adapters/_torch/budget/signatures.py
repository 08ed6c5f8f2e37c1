"""What tells one kind of step from another, and when one step's measurements serve another."""

import itertools
import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget.copies import tensors_in
from gradbridge.adapters._torch.budget.state import by_place

_PARAMETERS, _, _MODULES = private.MODULE_MEMBERS


class StepSignature(NamedTuple):
    """What sets the memory of a step. Steps of one `kind` differ only in their sizes."""

    kind: Hashable  # of the model's state and of its arguments, leaving out their sizes
    shapes: tuple[torch.Size, ...]
    counts: tuple[int, ...]  # the integer arguments, any of which may set a size
    device: torch.device | None  # None if nothing needs a gradient

    def covers(self, other: "StepSignature") -> bool:
        """Whether a step of the same kind is nowhere larger, and so needs no more memory."""
        pairs = zip((*self.shapes, self.counts), (*other.shapes, other.counts), strict=True)
        return all(x >= y for own, others in pairs for x, y in zip(own, others, strict=True))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))


def signature_of(
    model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> StepSignature:
    """The signature of a step that is about to run. It loops with `map`, for speed."""
    tensors, modules, level = tensors_in((args, kwargs)), [], [model]
    while level:
        modules += level
        level = _members(level, _MODULES)
    weights = _members(modules, _PARAMETERS)
    training = tuple(map(operator.attrgetter("requires_grad"), weights))
    trained = list(itertools.compress(weights, training))
    given = by_place(args, kwargs).items()
    device = None
    if trained or any(each.requires_grad for each in tensors):
        places = [each.device for each in (*tensors, *trained[:1], *weights[:1])]
        device = next((each for each in places if each.type != "cpu"), places[0])
    kind = (
        tuple(modules),
        tuple(map(operator.attrgetter("training"), modules)),
        # A new hook can make a module unrepeatable.
        tuple([sum(map(len, map(operator.attrgetter(x), modules))) for x in private.FORWARD_HOOKS]),
        training,
        weights[0].dtype if weights else None,
        # A gradient that is there already is no part of the step's peak.
        tuple([each.is_leaf and each.grad is None for each in trained]),
        tuple([(each.dtype, each.ndim, each.requires_grad) for each in tensors]),
        tuple([(place, _kind_of(each)) for place, each in given]),
        device,
        device and torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    )
    shapes = (torch.Size([x.numel()] * x.ndim) if x.is_nested else x.shape for x in tensors)
    counts = tuple([each for _, each in given if type(each) is int])
    return StepSignature(kind, tuple(shapes), counts, device)


def _members(modules: list[nn.Module], name: str) -> list[Any]:
    """The children or the parameters of all these modules."""
    tables = filter(None, map(operator.attrgetter(name), modules))
    return [each for table in tables for each in table.values() if each is not None]


def _kind_of(argument: object) -> bool | type:
    """An argument's type, or an integer's truth, since zero often stands for no limit."""
    return bool(argument) if type(argument) in (bool, int) else type(argument)
