"""A stage whose gradient is scaled on its way in, and unscaled on its way out.

In eager code the stage is one node, which runs a pass of its own. A transformation or a compiler
cannot follow that, so there it stands between two nodes. A token joins those, and its gradient is
the factor. Nothing is kept between backward calls, and nothing waits for the GPU.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import array_api_compat.torch as xp
import torch
from torch.autograd.graph import get_gradient_edge

from gradbridge.adapters._arrays.scaling import factor_for, first_order_only, left_by_the_side
from gradbridge.adapters._contract.precision import Stage
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._steps import closures
from gradbridge.adapters._steps.roles import with_replaced
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.graph import TorchAutograd
from gradbridge.adapters._torch.host import TorchHost
from gradbridge.adapters._torch.types import Context


def scale_gradients(stage: Stage, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not torch.is_grad_enabled() and not private.transforming():
        return stage(*tensors)
    wrt, eager = _differentiated(tensors), TorchHost(owner_of(tensors[0])).is_eager(tensors)
    given = [tensors[i] for i in wrt]
    token = torch.zeros((), dtype=torch.float32, device=max(tensors, key=torch.numel).device)
    token, *entered = (_Gate if eager else _Unscale).apply(token, *given)
    outputs = stage(*with_replaced(tensors, wrt, entered))
    if not (of := _differentiated(outputs)):
        return outputs
    results = [outputs[i] for i in of]
    if eager:
        return with_replaced(outputs, of, _Whole.apply((token, entered, results), *given))
    return with_replaced(outputs, of, _Scale.apply(token, *results)[1:])


def _refuse_closures(results: Sequence[torch.Tensor], token: torch.Tensor) -> None:
    for each in results:
        if each.requires_grad and (each.is_leaf or TorchAutograd().reaches_leaves(each, [token])):
            raise closures.error("an array")


def _scaled(grads: Sequence[torch.Tensor]) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """The factor, if there is any gradient, and each gradient times it."""
    dense = [x if x is None or x.layout is torch.strided else x.to_dense() for x in grads]
    given = [each.detach() for each in dense if each is not None]
    factor = factor_for(given, xp) if given else None
    return factor, [None if each is None else _times(each, factor) for each in dense]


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
        ctx.device = inputs[0].device
        _refuse_closures(inputs[1:], inputs[0])

    @staticmethod
    def backward(ctx: Context, _: None, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        factor, scaled = _scaled(grads)
        return None if factor is None else factor.to(ctx.device), *scaled


class _Unscale(_Identity):
    @staticmethod
    def backward(
        ctx: Context, factor: torch.Tensor, *grads: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        def unscaled(grad: torch.Tensor) -> torch.Tensor:
            grad = grad if factor is None else _times(grad, 1 / factor)
            return _Identity.apply(grad)[0] if torch.is_grad_enabled() else grad

        return None, *(None if each is None else unscaled(each) for each in grads)


class _Gate(_Identity):
    """The stage's own pass ends here, so only a gradient that went round `_Whole` gets further."""

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor) -> NoReturn:
        raise left_by_the_side()


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inside: Any, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.token, entered, results = inside
        _refuse_closures(results, ctx.token)
        ctx.set_materialize_grads(False)
        with torch.enable_grad():
            ctx.ends, ctx.roots = ([*map(get_gradient_edge, x)] for x in (entered, results))
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.no_grad():
            factor, scaled = _scaled(grads)
            if factor is None:
                return (None,) * (1 + len(ctx.ends))
            pairs = [pair for pair in zip(ctx.roots, scaled, strict=True) if pair[1] is not None]
            roots, seeds = zip(*pairs, strict=True)
            keep = private.graph_task_keeps_graph()
            found = torch.autograd.grad(roots, ctx.ends, seeds, keep, allow_unused=True)
            found = [None if each is None else _times(each, 1 / factor) for each in found]
        if torch.is_grad_enabled():
            sources = ctx.token, *(each for each in grads if each is not None)
            found = [None if x is None else _Identity.apply(x, *sources)[0] for x in found]
        return None, *found
