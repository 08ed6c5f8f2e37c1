"""Which saved tensors may be stored approximately. That depends on the operator that saved them.

The derivative of `max` compares its input with its result, that of `log` divides by its input, and
that of `sin` needs the phase of an input of any size. A small relative error ruins each. Only the
operators that are listed here get approximations.
"""

import enum
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from gradbridge.adapters._saving import codecs
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.checkpointing import compiled
from gradbridge.adapters._torch.checkpointing.memory import plain_storage
from gradbridge.adapters._torch.operators import OperatorInfo
from gradbridge.adapters._torch.watch import is_weight, watching

# A small error in the inputs of these stays small, both in the result and in the derivative.
_SMOOTH = {"mul", "addcmul", "tanh", "softplus", "gelu", "silu", "mish", "glu"}
# The derivatives of these tolerate a small error in what they read.
_TOLERANT = _SMOOTH | {
    "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm", "convolution", "_safe_softmax",
    "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d",
}  # fmt: skip
_SAVE_THEIR_RESULT = "tanh", "_softmax", "_safe_softmax", "_scaled_dot_product"
# Their slopes jump, and a rounding moves values across the kink.
_KINKED = {"relu", "elu", "leaky_relu", "_prelu_kernel", "hardtanh", "hardsigmoid", "hardswish"}
# These may be replayed from approximate inputs.
_ERROR_PRESERVING = _SMOOTH | _KINKED | {
    "add", "sub", "rsub", "neg", "sigmoid", "clone", "_to_copy", "cat", "stack", "constant_pad_nd",
    "masked_fill", "where",
}  # fmt: skip
_ROW_NORMS = {"native_layer_norm", "_fused_rms_norm"}
_CHANNEL_NORMS = {"native_group_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_NORMS = _ROW_NORMS | _CHANNEL_NORMS

_made_of_weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Precision(enum.Enum):
    EXACT = enum.auto()
    APPROXIMATE = enum.auto()
    SIGN = enum.auto()  # backward asks only which elements are zero


class Keep(Protocol):
    def __call__(self, wanted: Precision, copy_out: bool = False) -> object:
        """Hold a saved tensor, and give what autograd is to keep in its place."""


def keeps_errors_small(info: OperatorInfo, args: Sequence[Any], strides: Sequence[int]) -> bool:
    """Whether a small error in an operator's inputs stays small in its result, of these strides."""
    name = info.name.removesuffix("_")
    if name in _NORMS:
        return _scales_neighbours_alike(name, args, strides)
    return (
        name in _ERROR_PRESERVING
        or _is_power(name, args)
        or (name == "div" and _starts_with_number(args[1:]))
    )


def _scales_neighbours_alike(norm: str, args: Sequence[Any], strides: Sequence[int]) -> bool:
    """Whether a norm gives one scale to all the values of an int8 group.

    If not, it may scale up a small feature, which has the rounding error of a large neighbour.
    """
    return (math.prod(args[1]) if norm in _ROW_NORMS else strides[1]) >= codecs.GROUP


def _is_power(name: str, args: Sequence[Any]) -> bool:
    return name == "pow" and _starts_with_number(args[1:]) and args[1] >= 1


def _starts_with_number(args: Sequence[Any]) -> bool:
    return type(args[0]) in (int, float)


def _tolerated(info: OperatorInfo, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments that the operator's derivative may read approximately, as it may the result."""
    name = info.name.removesuffix("_")
    if name.startswith("_scaled_dot_product"):
        return args[2:3]  # the values. Queries, keys and the mask go into an exponential.
    if name in _NORMS:
        tolerant = _scales_neighbours_alike(name, args, args[0].stride())
    elif name == "_softmax":
        # Small probabilities round to zero. Attention can bear that, but a logarithm cannot.
        tolerant = args[0].ndim >= 4 and args[1] in (-1, args[0].ndim - 1)
    else:
        tolerant = name in _TOLERANT or _is_power(name, args)
    return args if tolerant else ()


def _fused_projections(info: OperatorInfo, args: Sequence[Any]) -> Sequence[Any]:
    """Attention's queries, keys and values, if they are the three parts of one storage."""
    if not info.name.startswith("_scaled_dot_product") or args[2].numel() < codecs.SMALLEST:
        return ()
    parts, storage = args[:3], plain_storage(args[2])
    fused = (
        storage is not None
        and all(plain_storage(each) is storage and not is_weight(each) for each in parts)
        and sum(each.nbytes for each in parts) <= storage.nbytes()
    )
    return parts if fused else ()


def _has_node(args: Sequence[Any]) -> bool:
    """Whether the graph's newest node is that of the operator with these arguments."""
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)


def is_made_of_weights(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a weight, or was computed elementwise from weights alone."""
    return is_weight(tensor) or plain_storage(tensor) in _made_of_weights


class _Save(NamedTuple):
    tensor: torch.Tensor
    keep: Keep
    box: list[Any]  # what autograd holds: one `Watch` at first, and then what `keep` gives
    function: type | None  # the compiled function that saved it


class SaveClassifier:
    """Finds the operator that saved each tensor, and so the precision that the tensor needs.

    Autograd saves an operator's inputs before the dispatch mode sees the operator. So a save is
    deferred until the next operator runs.
    """

    def __init__(self) -> None:
        self._pending: list[_Save] = []
        self._node = -1  # the number of the graph node that the pending tensors are for
        self._inputs: Sequence[Any] = ()  # of that node, if it is a compiled function's
        self._last: tuple[int, weakref.ref[torch.Tensor], Precision] | None = None

    def defer(self, tensor: torch.Tensor, keep: Keep) -> list[Any]:
        """A box for autograd to hold. `keep` fills it, as soon as the precision is known."""
        node = private.next_sequence_number()
        if node != self._node:
            self.flush()
        is_checkpoint, function, inputs = private.saver(sys._getframe(2))
        if is_checkpoint:  # the rest of its inputs are masks and tables
            approximate = tensor.requires_grad and not is_cast_weight(tensor)
            return [keep(Precision.APPROXIMATE if approximate else Precision.EXACT)]
        if self._last and self._last[0] == node and self._last[1]() is tensor:
            precision, self._last = self._last[2], None  # a second save is another op's
            return [keep(precision)]
        self._node, self._inputs = node, inputs
        self._pending.append(_Save(tensor, keep, [watching(tensor)], function))
        return self._pending[-1].box

    def before(self, info: OperatorInfo, args: Sequence[Any]) -> None:
        """The recorder calls this before an operator runs, when its inputs have just been saved."""
        if not self._pending:
            return
        same_node = private.next_sequence_number() == self._node
        if same_node and info.name == "clone":  # with which an in-place op saves its input
            return
        if same_node and _has_node(args):
            self.flush(_tolerated(info, args), info.in_place, _fused_projections(info, args))
        else:  # they are not this operator's, but perhaps a custom function's
            self.flush()

    def after(self, info: OperatorInfo, args: Sequence[Any], result: object) -> None:
        """The recorder calls this after an operator, just before its result may be saved."""
        self._last = None
        if not isinstance(result, torch.Tensor) or (storage := plain_storage(result)) is None:
            return
        if info.replayable:
            listed = args[0] if type(args[0]) is list else args
            if all(is_made_of_weights(x) for x in listed if isinstance(x, torch.Tensor)):
                _made_of_weights.add(storage)
            elif info.in_place:
                _made_of_weights.discard(storage)
        if info.name != "clone" and _has_node(args):
            approximate = info.name.startswith(_SAVE_THEIR_RESULT) and _tolerated(info, args)
            precision = Precision.APPROXIMATE if approximate else Precision.EXACT
            precision = Precision.SIGN if info.name in ("relu", "relu_") else precision
            self._last = private.next_sequence_number(), weakref.ref(result), precision

    def flush(
        self, tolerated: Sequence[Any] = (), in_place: bool = False, copy_out: Sequence[Any] = ()
    ) -> None:
        """Hold the pending tensors, now that their precision is known.

        Args:
            tolerated: The arguments that the derivative of the coming operator may read
                approximately.
            in_place: That operator overwrites its first argument, of which autograd has saved a
                clone.
            copy_out: The arguments to copy out of their shared storage. See `keep_or_copy`.
        """
        pending, inputs, self._pending, self._inputs = self._pending, self._inputs, [], ()
        weights = [x for x in inputs if isinstance(x, torch.Tensor) and is_made_of_weights(x)]
        for position, (tensor, keep, box, function) in enumerate(pending):
            if not box[0].intact():  # backward will say so
                continue
            if function is not None:
                approximate = compiled.tolerates(function, position) and not (
                    compiled.copies_a_weight(function, position, tensor, weights)
                )
            else:
                approximate = any(each is tensor for each in tolerated) or bool(
                    in_place and tolerated and tolerated[0].shape == tensor.shape
                )
            approximate = approximate and not is_cast_weight(tensor)
            wanted = Precision.APPROXIMATE if approximate else Precision.EXACT
            box[0] = keep(wanted, any(each is tensor for each in copy_out))


def is_cast_weight(tensor: torch.Tensor) -> bool:
    """Whether the graph shows a weight's cast, as autocast may have cached before the block."""
    node = private.base(tensor).grad_fn
    return (
        node is not None
        and node.name() == "ToCopyBackward0"
        and isinstance(node.next_functions[0][0], private.AccumulateGrad)
    )
