"""Which of torch's operators are cheap to redo, and which arguments an operator writes."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._torch import private

# Memory-bound operators that torch does not tag as pointwise. Of several results, the first counts.
_COPIES = {"_to_copy", "cat", "stack", "constant_pad_nd", "embedding"}
_ACTIVATIONS = {"gelu", "glu", "hardswish", "_prelu_kernel", "threshold", "masked_fill"}
_NORMS = {"native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax", "_log_softmax"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_MEMORY_BOUND = _COPIES | _ACTIVATIONS | _NORMS | _BATCH_NORMS


class Rule(NamedTuple):
    name: str
    replayable: bool
    in_place: bool  # the result is the first argument, overwritten
    writes: tuple[tuple[int, str], ...]

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
        for position, name in self.writes:
            yield from _tensors(args[position] if position < len(args) else kwargs.get(name))

    def for_replay(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments that give the same result later, and have no other effect."""
        if self.name in _BATCH_NORMS:
            # Running statistics are updated once. They change unversioned, so a reader copies them.
            training = args[5]
            statistics = (None if training or each is None else each.clone() for each in args[3:5])
            return (*args[:3], *statistics, *args[5:]), kwargs
        if kwargs.get("non_blocking"):
            return args, {**kwargs, "non_blocking": False}
        return args, kwargs


@functools.cache
def rule_for(op: Any) -> Rule:
    namespace, name = getattr(op, "namespace", ""), op.__name__.partition(".")[0]
    arguments = private.arguments(op)
    declared = [position for position, _, written in arguments if written]
    # The schemas of collectives and of batch norms do not own up to their writes.
    writes = tuple(
        (position, argument)
        for position, argument, written in arguments
        if written or namespace == "c10d" or argument in ("running_mean", "running_var")
    )
    in_place = declared == [0]
    replayable = (
        namespace == "aten"
        and (in_place or not declared)
        and (torch.Tag.pointwise in op.tags or name.removesuffix("_") in _MEMORY_BOUND)
        and torch.Tag.nondeterministic_seeded not in op.tags
    )
    return Rule(name, replayable, in_place, writes)


def _tensors(argument: Any) -> Iterator[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        yield argument
        argument = private.inner_tensors(argument)
    if isinstance(argument, list | tuple):
        for each in argument:
            yield from _tensors(each)
