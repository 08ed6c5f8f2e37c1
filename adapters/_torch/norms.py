"""torch's fused norms, written out in plain ops for derivatives of higher order.

The fused kernels save statistics that their later derivatives take for constants. So third
derivatives are wrong, as are second ones over forward mode or of `weight_norm`. Where a norm cannot
be replaced, such a derivative is refused.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradbridge.adapters._contract.errors import BridgeRuntimeError

# The highest order at which backward through each kernel's node is right.
_RIGHT_UP_TO = {
    "NativeLayerNormBackward0": 2,
    "NativeBatchNormBackward0": 2,
    "CudnnBatchNormBackward0": 2,
    "WeightNormInterfaceBackward0": 1,
}


def _standardized(x: torch.Tensor, axes: Sequence[int], eps: float) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _affine(
    y: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, trailing: int
) -> torch.Tensor:
    """`y * weight + bias`, where those are broadcast over the last `trailing` axes."""
    axes = (..., *[None] * trailing)
    y = y if weight is None else y * weight[axes]
    return y if bias is None else y + bias[axes]


def _layer_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> torch.Tensor:
    axes = list(range(-len(normalized_shape), 0))
    return _affine(_standardized(input, axes, eps), weight, bias, 0)


def _group_norm(
    input: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> torch.Tensor:
    groups = _standardized(input.reshape(len(input), num_groups, -1), [2], eps)
    return _affine(groups.reshape(input.shape), weight, bias, input.ndim - 2)


def _batch_or_instance_norm(
    over_batch: bool,
    input: torch.Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    use_input_stats: bool = False,
) -> torch.Tensor:
    if training or use_input_stats:
        y = _standardized(input, [0] * over_batch + list(range(2, input.ndim)), eps)
    else:
        scale = (running_var + eps).rsqrt()
        y = _affine(input, scale, -running_mean * scale, input.ndim - 2)
    return _affine(y, weight, bias, input.ndim - 2)


def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_WRITTEN_OUT: dict[object, Callable[..., torch.Tensor]] = {
    functional.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    functional.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    functional.batch_norm: functools.partial(_batch_or_instance_norm, True),
    functional.instance_norm: functools.partial(_batch_or_instance_norm, False),
}


class WrittenOut(TorchFunctionMode):
    """Computes each norm from plain ops."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # torch's own checks the arguments, and updates any running statistics.
        fused = function(*args, **kwargs)
        is_weight_norm = getattr(function, "__name__", "") == "_weight_norm"
        formula = _weight_norm if is_weight_norm else _WRITTEN_OUT.get(function)
        if formula is None or not fused.numel():
            return fused
        return formula(*args, **kwargs).to(fused.dtype)


def refuse_order(nodes: Iterable[Any], order: int) -> None:
    """Raise if so many backwards through these nodes would be wrong."""
    for node in nodes:
        if order > _RIGHT_UP_TO.get(type(node).__name__, order):
            raise _refusal(node.name())


def refuse_later(nodes: Iterable[Any]) -> None:
    """Have the nodes raise when the last backward that they get right is itself recorded."""
    for node in nodes:
        if (right := _RIGHT_UP_TO.get(type(node).__name__)) is not None:
            _refuse_after(node, right, node.name())


def _refuse_after(node: Any, orders: int, name: str) -> None:
    """Have the node, and those that its backward records, raise after so many orders."""

    def after(results: Sequence[torch.Tensor | None], _: object) -> None:
        if torch.is_grad_enabled() and orders == 1:
            raise _refusal(name)
        for each in {x.grad_fn for x in results if x is not None} - {None}:
            _refuse_after(each, orders - 1, name)

    node.register_hook(after)


def _refusal(name: str) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"The wrapped function uses a fused norm ({name}), for which torch's derivative of this "
        "order is wrong. Write the norm in plain ops, or take the derivative in JAX."
    )
