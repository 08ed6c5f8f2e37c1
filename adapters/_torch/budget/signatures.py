"""What tells one kind of step from another, and when one step's measurements serve another."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget.copies import tensors_in
from gradbridge.adapters._torch.budget.state import by_place

_PARAMETERS, _, _MODULES = private.MODULE_MEMBERS


class StepSignature(NamedTuple):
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


def signature_of(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepSignature:
    """This runs at every step, so it reads the modules' dicts directly."""
    tensors, modules, weights = tensors_in((args, kwargs)), [model], []
    for module in modules:
        attributes = module.__dict__
        if children := attributes[_MODULES]:
            modules += [each for each in children.values() if each is not None]
        if own := attributes[_PARAMETERS]:
            weights += [each for each in own.values() if each is not None]
    trained = [each for each in weights if each.requires_grad]
    given = by_place(args, kwargs).items()
    device = None
    if trained or any(each.requires_grad for each in tensors):
        places = [each.device for each in (*tensors, *trained[:1], *weights[:1])]
        device = next((each for each in places if each.type != "cpu"), places[0])
    kind = (
        tuple(modules),
        tuple(map(type, modules)),
        tuple([each.training for each in modules]),
        tuple(map(id, trained)) if len(trained) < len(weights) else (),
        # A gradient that is there already is no part of the step's peak.
        tuple([each.is_leaf and each.grad is None and each.dtype for each in trained]),
        tuple([(each.dtype, each.ndim, each.requires_grad) for each in tensors]),
        tuple([(place, _kind_of(each)) for place, each in given]),
        device,
        device and torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    )
    shapes = (torch.Size([x.numel()] * x.ndim) if x.is_nested else x.shape for x in tensors)
    counts = tuple([each for _, each in given if type(each) is int])
    return StepSignature(kind, tuple(shapes), counts, device)


def _kind_of(argument: object) -> bool | type:
    """Zero often stands for no limit."""
    return bool(argument) if type(argument) in (bool, int) else type(argument)
