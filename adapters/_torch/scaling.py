"""A stage between two nodes: one scales its gradient, and the other takes the factor out again.

A token joins the two. Its gradient is the factor, so nothing is kept between backward calls, and
nothing waits for the GPU.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import array_api_compat.torch as xp
import torch

from gradbridge.adapters._arrays.scaling import factor_for, first_order_only
from gradbridge.adapters._contract.precision import Stage
from gradbridge.adapters._steps import closures
from gradbridge.adapters._steps.roles import with_replaced
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.graph import TorchAutograd
from gradbridge.adapters._torch.types import Context


def scale_gradients(stage: Stage, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not torch.is_grad_enabled() and not private.transforming():
        return stage(*tensors)
    wrt = _differentiated(tensors)
    token = torch.zeros((), dtype=torch.float32, device=max(tensors, key=torch.numel).device)
    token, *entered = _Unscale.apply(token, *(tensors[i] for i in wrt))
    outputs = stage(*with_replaced(tensors, wrt, entered))
    of = _differentiated(outputs)
    scaled = _Scale.apply(token, *(outputs[i] for i in of))[1:] if of else ()
    return with_replaced(outputs, of, scaled)


def _differentiated(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Inside torch.func, a tensor does not show whether it needs a gradient."""
    hidden = private.transforming()
    floating = (x.is_floating_point() or x.is_complex() for x in tensors)
    return [
        i
        for i, (x, can) in enumerate(zip(tensors, floating, strict=True))
        if can and (hidden or x.requires_grad)
    ]


def _times(grad: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    wide = grad.float() if grad.itemsize < 4 else grad  # or the factor would be rounded first
    return (wide * factor.to(grad.device)).to(grad.dtype)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(each.detach() for each in tensors)  # or they would be views, and read-only

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[torch.Tensor, ...], outputs: object) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor) -> Any:
        raise first_order_only()

    @staticmethod
    def jvp(ctx: Context, *tangents: torch.Tensor) -> NoReturn:
        raise first_order_only()

    @classmethod
    def vmap(cls, info: object, axes: tuple[int | None, ...], *tensors: torch.Tensor) -> Any:
        return cls.apply(*tensors), axes


class _Scale(_Identity):
    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[torch.Tensor, ...], outputs: object) -> None:
        ctx.set_materialize_grads(False)
        token, *results = inputs
        ctx.device = token.device
        for each in results:
            if each.requires_grad and (
                each.is_leaf or TorchAutograd().reaches_leaves(each, [token])
            ):
                raise closures.error("an array")

    @staticmethod
    def backward(ctx: Context, _: None, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        dense = [x if x is None or x.layout is torch.strided else x.to_dense() for x in grads]
        if not (given := [each.detach() for each in dense if each is not None]):
            return None, *grads
        factor = factor_for(given, xp)
        return factor.to(ctx.device), *(None if x is None else _times(x, factor) for x in dense)


class _Unscale(_Identity):
    @staticmethod
    def backward(
        ctx: Context, factor: torch.Tensor, *grads: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        def unscaled(grad: torch.Tensor) -> torch.Tensor:
            grad = grad if factor is None else _times(grad, 1 / factor)
            return _Identity.apply(grad)[0] if torch.is_grad_enabled() else grad

        return None, *(None if each is None else unscaled(each) for each in grads)
