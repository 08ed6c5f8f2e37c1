"""A scaled stage in torch: its gradient is scaled up on the way in, and down on the way out.

In eager code the stage is one node, `_StageAsOneNode`, which runs a backward of its own. A
transformation or a compiler cannot trace that, so there the stage stands between `_Unscale`, at its
inputs, and `_Scale`, at its outputs. A dummy tensor, the *token*, runs from the first to the
second, and its gradient carries the scale factor back. Nothing is kept between backward calls, and
nothing waits for the GPU.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.autograd.graph import get_gradient_edge

from gradbridge.adapters._calls import closures, escapes
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.scaling import factor_for, first_order_only, rescaled, times
from gradbridge.adapters._calls.types import Flat, with_replaced
from gradbridge.adapters._contract.registry import named
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.graph import TorchAutograd
from gradbridge.adapters._torch.types import Context


def scale_stage(
    call: Call, stage: Flat, tensors: Sequence[torch.Tensor], *, eager: bool
) -> list[torch.Tensor]:
    if not torch.is_grad_enabled() and not private.transforming():
        return stage(*tensors)
    if not eager:
        private.refuse_functionalize(call.function.name)
    wrt = _differentiated(tensors)
    given = [tensors[i] for i in wrt]
    token = torch.zeros(1, dtype=torch.float32, device=max(tensors, key=torch.numel).device)
    token, *entered = (_Gate if eager else _Unscale).apply(token, *given)
    # A tracked value that the stage stores somewhere would bypass `_Scale`, and be unscaled
    # wrongly.
    before = call.snapshot() if not eager and call.function.guest is call.host else None
    outputs = stage(*with_replaced(tensors, wrt, entered))
    if before is not None and escapes.since(call, before):
        raise escapes.left_by_the_side()
    if not (of := _differentiated(outputs)):
        return outputs
    results = [outputs[i] for i in of]
    if eager:
        return with_replaced(outputs, of, _StageAsOneNode.apply((token, entered, results), *given))
    return with_replaced(outputs, of, _Scale.apply(token, *results)[1:])


def _refuse_closures(results: Sequence[torch.Tensor], token: torch.Tensor) -> None:
    """Raise if the results depend on a tracked tensor that is no argument of the stage."""
    for each in results:
        if each.requires_grad and (each.is_leaf or TorchAutograd().reaches_leaves(each, [token])):
            raise closures.error("an array")


def _dense(grads: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x if x is None or x.layout is torch.strided else x.to_dense() for x in grads]


def _differentiated(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The positions of the tensors that may need a gradient. Inside torch.func, any float may."""
    hidden = private.transforming()
    floating = (x.is_floating_point() or x.is_complex() for x in tensors)
    return [
        i
        for i, (x, can) in enumerate(zip(tensors, floating, strict=True))
        if can and (hidden or x.requires_grad)
    ]


class _Identity(torch.autograd.Function):
    """The identity, whose derivative raises. It marks a scaled gradient as first order only."""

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
    """At the stage's outputs.

    Backward chooses the factor, and sends it on as the token's gradient.
    """

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[torch.Tensor, ...], outputs: object) -> None:
        ctx.set_materialize_grads(False)
        ctx.device = inputs[0].device
        _refuse_closures(inputs[1:], inputs[0])

    @staticmethod
    def backward(ctx: Context, _: None, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if all(each is None for each in grads):
            return None, *grads
        factor = factor_for(named("torch"), dense := _dense(grads))
        return factor.to(ctx.device), *times(named("torch"), dense, factor)


class _Unscale(_Identity):
    """At the stage's inputs. Backward divides by the factor."""

    @staticmethod
    def backward(
        ctx: Context, factor: torch.Tensor, *grads: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        found = list(grads) if factor is None else times(named("torch"), grads, 1 / factor)
        if torch.is_grad_enabled():
            found = [None if each is None else _Identity.apply(each)[0] for each in found]
        return None, *found


class _Gate(_Identity):
    """Stands at an eager stage's inputs.

    Only a gradient that bypassed the stage's node gets here.
    """

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor) -> NoReturn:
        raise escapes.left_by_the_side()


class _StageAsOneNode(torch.autograd.Function):
    """Hides the stage's graph from torch's engine, and runs its backward on scaled gradients."""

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
        def pull(scaled: Sequence[torch.Tensor]) -> Sequence[torch.Tensor | None]:
            pairs = [pair for pair in zip(ctx.roots, scaled, strict=True) if pair[1] is not None]
            if not pairs:
                return [None] * len(ctx.ends)
            (roots, seeds), keep = zip(*pairs, strict=True), private.graph_task_keeps_graph()
            return torch.autograd.grad(roots, ctx.ends, seeds, keep, allow_unused=True)

        with torch.no_grad():
            found = rescaled(named("torch"), pull, _dense(grads))
        if torch.is_grad_enabled():
            sources = ctx.token, *(each for each in grads if each is not None)
            found = [None if x is None else _Identity.apply(x, *sources)[0] for x in found]
        return None, *found
