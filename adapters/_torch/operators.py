"""What we need to know of a torch operator: whether it is cheap to redo, and what it writes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.types import Operator

# Memory-bound operators that torch does not tag as pointwise. Of several results, the first counts.
_COPIES = {"_to_copy", "cat", "stack", "constant_pad_nd", "embedding"}
_ACTIVATIONS = {"gelu", "glu", "hardswish", "_prelu_kernel", "threshold", "masked_fill"}
_NORMS = {"native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax", "_log_softmax"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_MEMORY_BOUND = _COPIES | _ACTIVATIONS | _NORMS | _BATCH_NORMS

# These leave every value alone, though `record_stream`'s schema declares a write.
_INERT = {"_unsafe_view", "record_stream"}

# torch's own kernels that leave autocast to the operators that they call, with their callers.
_AUTOCAST_INSIDE = {
    "_trilinear": "aten::bilinear",
    "affine_grid_generator": "aten::affine_grid_generator",
}

# Common operators whose kernels need nothing that a dispatch mode switches off.
_SELF_CONTAINED = {"mm", "addmm", "bmm", "mean", "sum"}

# Operators that a replay may give an `out`. Their functions also parse arguments faster.
_WITH_OUT = {
    "add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "pow.Tensor_Scalar", "neg.default",
    "tanh.default", "sigmoid.default",
}  # fmt: skip


@dataclass(slots=True, frozen=True)
class OperatorInfo:
    """What the dispatch modes need to know of one operator.

    Attributes:
        call: The fastest way to run it.
        replayable: It is memory-bound and deterministic, so its result may get a recipe.
        in_place: Its result is its first argument, overwritten.
        writes: The position and the name of each argument that it writes.
        undisturbed: Makes a context in which its kernel acts as it does without a dispatch mode.
        disturbed: It needs that context, or it writes.
        takes_out: `call` accepts `out=`.
        has_statistics: It is a batch norm, whose fourth and fifth arguments are running statistics.
    """

    name: str
    call: Callable[..., Any]
    replayable: bool = False
    in_place: bool = False
    writes: tuple[tuple[int, str], ...] = ()
    undisturbed: Callable[[], Any] = contextlib.nullcontext
    disturbed: bool = False
    takes_out: bool = False
    has_statistics: bool = False

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
        """The tensors that a call with these arguments writes."""
        for position, name in self.writes:
            yield from _tensors(args[position] if position < len(args) else kwargs.get(name))

    def isolated(self, args: Sequence[Any]) -> Sequence[Any]:
        """A batch norm's arguments, with copies of the running statistics, which it may update."""
        # Leaving them out would not do even in training, since their dtype picks the kernel.
        statistics = (None if each is None else each.clone() for each in args[3:5])
        return [*args[:3], *statistics, *args[5:]]


@functools.cache
def info_for(op: Operator) -> OperatorInfo | None:
    """None for an operator that computes nothing and writes nothing, such as a view."""
    name = op.__name__.partition(".")[0]
    arguments = private.arguments(op)
    if arguments is None:  # a higher-order operator such as torch.cond, or a subclass's metadata
        return OperatorInfo(name, op)
    built_in = op.namespace == "aten"
    if built_in and (op.is_view or name in _INERT):
        return None
    declared = [position for position, _, written in arguments if written]
    # The schemas of collectives and of batch norms do not declare their writes.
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
    disturbed = bool(writes) or not (replayable or (built_in and name in _SELF_CONTAINED))
    takes_out = built_in and op.__name__ in _WITH_OUT
    call = getattr(torch, name) if takes_out else private.bare(op)
    return OperatorInfo(
        name, call, replayable, in_place, writes, undisturbed, disturbed, takes_out,
        name in _BATCH_NORMS,
    )  # fmt: skip


def _tensors(argument: object) -> Iterator[torch.Tensor]:
    """The tensors in an argument, with those inside a sparse tensor or a wrapper subclass."""
    if isinstance(argument, torch.Tensor):
        yield argument
        argument = private.inner_tensors(argument)
    if isinstance(argument, list | tuple):
        for each in argument:
            yield from _tensors(each)
