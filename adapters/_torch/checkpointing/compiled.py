"""Which saved tensors of a `torch.compile`d function may be stored in int8.

No dispatch mode sees a compiled function's operators. But its backward graph shows what is done
with each saved tensor. A tensor stays exact if it reaches any op that is not known to tolerate an
error.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from gradbridge.adapters._torch import private

# Each of these changes little if any of its inputs does.
_TOLERANT = {
    "_unsafe_view", "clone", "_to_copy", "convert_element_type", "cat", "constant_pad_nd",
    "getitem", "sym_size", "add", "sub", "rsub", "neg", "mul", "fma", "where", "sum", "mean", "mm",
    "bmm", "addmm", "relu", "tanh", "sigmoid", "erf", "gelu", "silu", "tanh_backward",
    "sigmoid_backward", "gelu_backward", "silu_backward", "convolution_backward",
    "native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward",
    "_softmax_backward_data", "_fused_rms_norm_backward",
}  # fmt: skip
# The positions of attention's values and of its result, which tolerate errors. Its other inputs go
# into an exponential.
_ATTENTION = {
    "_scaled_dot_product_flash_attention_backward": (3, 4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (3, 4),
    "_scaled_dot_product_cudnn_attention_backward": (3, 4),
    "_scaled_dot_product_efficient_attention_backward": (3, 5),
}

_tolerated: weakref.WeakKeyDictionary[type, list[bool]] = weakref.WeakKeyDictionary()
_weights: weakref.WeakKeyDictionary[type, dict[int, bool]] = weakref.WeakKeyDictionary()


def tolerates(function: type, position: int) -> bool:
    """Whether the function's backward can do with an approximation of the tensor saved there."""
    if (known := _tolerated.get(function)) is None:
        nodes, saved = private.backward_graph(function)
        exact = _needed_exactly(nodes)
        known = _tolerated[function] = [each not in exact for each in saved]
    return position < len(known) and known[position]


def _needed_exactly(nodes: Sequence[Node]) -> set[Node]:
    """The values that a sensitive use reads, and all that they are computed from."""
    gradients: set[Node] = set()  # backward is linear in these, so no error in them is magnified
    for node in nodes:
        if node.name.startswith("tangents") or not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
    exact: set[Node] = set()
    for node in reversed(nodes):
        needed = node.all_input_nodes if node in exact else _sensitive_inputs(node)
        exact.update(each for each in needed if each not in gradients)
    return exact


def _sensitive_inputs(node: Node) -> Sequence[Any]:
    """The inputs in which a small error could change the node's result by much."""
    name, args = _name(node), node.args
    if node.op == "output" or name in _TOLERANT or getattr(node.target, "is_view", False):
        return ()
    if name in _ATTENTION:
        others = (each for at, each in enumerate(args) if at not in _ATTENTION[name])
        return [each for each in (*others, *node.kwargs.values()) if isinstance(each, Node)]
    if name in ("div", "reciprocal") and not node.kwargs:
        divisor = args[-1]
        return [divisor] if isinstance(divisor, Node) and not _is_one_plus_exp(divisor) else ()
    if name == "pow" and isinstance(args[1], int | float) and args[1] >= 1:
        return ()
    if name == "exp" and (_is_gaussian_exponent(args[0]) or all(map(_is_one_plus_exp, node.users))):
        return ()
    return node.all_input_nodes


def _is_one_plus_exp(node: object) -> bool:
    """The denominator of a sigmoid."""
    match _call(node):
        case ("add", term, 1):
            return _name(term) == "exp"
    return False


def _is_gaussian_exponent(node: object) -> bool:
    """Whether this is a square times a negative number, as in the derivative of GELU."""
    match _call(node):
        case ("mul", square, float() as factor) if factor < 0:
            found = _call(square)
            return found[0] == "mul" and found[1] is found[2]
    return False


def _call(node: object) -> tuple[object, ...]:
    """A node as its operator's name and then its arguments, to match against a pattern."""
    return (_name(node), *node.args) if isinstance(node, Node) else ("",)


def _name(node: object) -> str:
    return getattr(getattr(node, "target", None), "__name__", "").partition(".")[0]


def copies_a_weight(
    function: type, position: int, tensor: torch.Tensor, weights: Sequence[torch.Tensor]
) -> bool:
    """Whether the function saves, at this position, a cast of one of its weights.

    Only the values can tell. Reading them waits for the GPU, but just once.
    """
    known = _weights.setdefault(function, {})
    if position not in known:
        with private.unobserved():
            known[position] = tensor.is_floating_point() and any(
                each.numel() == tensor.numel() > 0
                and _extremes(each.to(tensor.dtype)) == _extremes(tensor)
                for each in weights
            )
    return known[position]


def _extremes(tensor: torch.Tensor) -> list[float]:
    return [float(each) for each in tensor.detach().float().aminmax()]
