"""What we need to know of a torch operator: whether it is cheap to redo, and what it writes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.types import Operator

# Memory-bound operators that torch does not tag as pointwise. Of several results, the first counts.
_COPIES = {"_to_copy", "cat", "stack", "constant_pad_nd", "embedding"}
_ACTIVATIONS = {"gelu", "glu", "hardswish", "_prelu_kernel", "threshold", "masked_fill"}
_NORMS = {"native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax", "_log_softmax"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_MEMORY_BOUND = _COPIES | _ACTIVATIONS | _NORMS | _BATCH_NORMS

# torch's own kernels that leave autocast to the operators that they call, with their callers.
_AUTOCAST_INSIDE = {"_trilinear": "aten::bilinear"}


class OperatorInfo(NamedTuple):
    name: str
    replayable: bool
    in_place: bool  # the result is the first argument, overwritten
    writes: tuple[tuple[int, str], ...]
    undisturbed: Callable[[], Any]  # a context in which the kernel acts as it does without a mode

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
        for position, name in self.writes:
            yield from _tensors(args[position] if position < len(args) else kwargs.get(name))

    def isolated(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments, with copies of any running statistics, which change unversioned."""
        if self.name not in _BATCH_NORMS:
            return args
        # Leaving them out would not do even in training, since their dtype picks the kernel.
        statistics = (None if each is None else each.clone() for each in args[3:5])
        return [*args[:3], *statistics, *args[5:]]


TRANSFER = OperatorInfo(
    "transfer", True, False, (), contextlib.nullcontext
)  # a bridge's, not torch's


@functools.cache
def info_for(op: Operator) -> OperatorInfo | None:
    """None for a view, which computes nothing and writes nothing."""
    name = op.__name__.partition(".")[0]
    arguments = private.arguments(op)
    if arguments is None:  # a higher-order operator such as torch.cond, or a subclass's metadata
        return OperatorInfo(name, False, False, (), contextlib.nullcontext)
    built_in = op.namespace == "aten"
    if built_in and op.is_view:
        return None
    declared = [position for position, _, written in arguments if written]
    # The schemas of collectives and of batch norms do not own up to their writes.
    writes = tuple(
        (position, argument)
        for position, argument, written in arguments
        if written or op.namespace == "c10d" or argument in ("running_mean", "running_var")
    )
    in_place = declared == [0]
    replayable = (
        built_in
        and (in_place or not declared)
        and (torch.Tag.pointwise in op.tags or name.removesuffix("_") in _MEMORY_BOUND)
        and torch.Tag.nondeterministic_seeded not in op.tags
    )
    undisturbed = private.kernel_features(
        op,
        versions=built_in and bool(declared),
        autocast_as=_AUTOCAST_INSIDE.get(name) if built_in else op.name(),
    )
    return OperatorInfo(name, replayable, in_place, writes, undisturbed)


def _tensors(argument: Any) -> Iterator[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        yield argument
        argument = private.inner_tensors(argument)
    if isinstance(argument, list | tuple):
        for each in argument:
            yield from _tensors(each)
