"""torch as the host of `wrap`: a foreign step is one `autograd.Function`.

Its backward, jvp and vmap apply it again, to a derived step. A plain first-order backward calls the
guest's pullback directly instead.
"""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._steps import runs
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import Host, Pullback, with_replaced
from gradbridge.adapters._steps.steps import Step
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.types import Context


class TorchHost(Host):
    def apply(self, call: Call, arrays: Sequence[torch.Tensor]) -> Sequence[Any]:
        if _is_being_traced():
            if torch.jit.is_tracing():
                raise BridgeRuntimeError(
                    f"torch.jit.trace cannot record {call.function.name}, and would keep its "
                    "present result for all inputs. Use torch.compile or torch.export."
                )
            _compiled().prepare(call, arrays)
            return apply(Step(call), arrays)[:-1]  # all but the key
        return apply(Step(call), arrays)

    def is_eager(self, arrays: Sequence[torch.Tensor]) -> bool:
        return not (private.transforming() or _is_being_traced())


class Job:
    """One application of a step, and what its run left for backward."""

    __slots__ = ("outputs", "pullback", "shortcut", "step", "wrt")

    def __init__(self, step: Step, wrt: list[int], shortcut: Callable[..., Any] | None) -> None:
        self.step, self.wrt, self.shortcut = step, wrt, shortcut
        self.outputs: Any = None
        self.pullback: Pullback | None = None

    def run(self, tensors: Sequence[torch.Tensor]) -> None:
        shortcut, self.shortcut = self.shortcut, None
        if shortcut is not None:
            self.outputs = shortcut(tensors)
        elif self.step.call.staged:
            self.outputs = _compiled().run(self.step, tensors)
        else:
            self.outputs, self.pullback = runs.run(self.step, tensors, self.wrt)

    def take(self) -> tuple[Any, ...]:
        outputs, self.outputs = self.outputs, None
        return tuple(outputs)


def apply(
    step: Step, tensors: Sequence[torch.Tensor], shortcut: Callable[..., Any] | None = None
) -> tuple[Any, ...]:
    """The step's outputs, in torch's graph. `shortcut` gives their values without the guest."""
    recording = torch.is_grad_enabled()
    wrt = [i for i, each in enumerate(tensors) if each.requires_grad] if recording else []
    if step.call.staged and not step.derivatives:
        step = step.keyed(wrt)
    job = Job(step, wrt, shortcut)
    if private.transforming() or step.call.staged:
        return Transformable.apply(job, *tensors)
    # The guest runs with grad mode on, in which a tensor that it closes over refuses to be read.
    if recording or not step.call.function.compiled:
        job.run(tensors)
    else:
        with torch.enable_grad():  # or its values would be compiled in for later calls
            job.run(tensors)
    return _record(job, *tensors) if wrt else job.take()


class Foreign(torch.autograd.Function):
    """Records a job that has run. It has no `setup_context`, which would triple its cost."""

    @staticmethod
    def forward(ctx: Context, job: Job, *tensors: torch.Tensor) -> tuple[Any, ...]:
        _save(ctx, job, tensors, False)
        return job.take()

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor) -> tuple[Any, ...]:
        job, needs = ctx.job, ctx.needs_input_grad
        if job is None:
            raise BridgeRuntimeError(
                "An earlier backward freed what the wrapped function had saved. Pass "
                "retain_graph=True to that backward, or run the forward again."
            )
        if not private.graph_task_keeps_graph():
            ctx.job = None
        wrt = [i - 1 for i, needed in enumerate(needs) if needed]
        pullback = job.pullback if wrt == job.wrt else None
        cotangents = [None if each is None else _plain(each, ctx.transformable) for each in grads]
        found: Sequence[torch.Tensor | None]
        if set(map(type, grads)) == {NoneType}:
            found = [None] * len(wrt)
        elif pullback is None or torch.is_grad_enabled() or private.transforming():
            found = _apply_backward(ctx, job, pullback, wrt, cotangents)
        else:
            found = _pull(ctx, job, pullback, _saved(ctx) if ctx.rereads else (), cotangents)
        return None, *with_replaced([None] * (len(needs) - 1), wrt, found)


_record = private.plain_apply(Foreign)


class Transformable(torch.autograd.Function):
    """The same for `torch.func`, forward mode and `torch.compile`, which run the job inside."""

    @staticmethod
    def forward(job: Job, *tensors: torch.Tensor) -> tuple[Any, ...]:
        with torch.set_grad_enabled(not job.step.call.staged):
            job.run([each.detach() for each in tensors])
        return job.take()

    @staticmethod
    def setup_context(
        ctx: Context, inputs: tuple[torch.Tensor, ...], outputs: tuple[torch.Tensor, ...]
    ) -> None:
        job, *tensors = inputs
        if job.step.is_keyed:  # copies, since the caller may write to the outputs
            found = job.step.witnesses(outputs, range(len(outputs) - 1))
            tensors += [*(each.detach().clone() for each in found[:-1]), outputs[-1]]
        _save(ctx, job, tensors, True)
        ctx.save_for_forward(*tensors)
        ctx.floating = [i for i, x in enumerate(outputs) if _is_floating(x)]
        ctx.count = len(outputs)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in ctx.floating))

    backward = Foreign.backward

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: torch.Tensor) -> tuple[Any, ...]:
        step, arity = ctx.job.step, len(tangents)
        wrt = [
            i for i, x in enumerate(step.split(tangents)[0]) if x is not None and _is_floating(x)
        ]
        given = [tangents[i] for i in wrt]
        found = apply(*_derived(step, True, wrt, ctx.floating, ctx.saved_tensors, arity, given))
        return tuple(with_replaced([None] * ctx.count, ctx.floating, found))

    @staticmethod
    def vmap(
        info: object, axes: Sequence[int | None], job: Job, *tensors: torch.Tensor
    ) -> tuple[Any, Any]:
        pairs = list(zip(tensors, axes[1:], strict=True))
        leading = [each if axis is None else each.movedim(axis, 0) for each, axis in pairs]
        outputs = apply(*job.step.batched(leading, [axis is not None for _, axis in pairs], torch))
        return outputs, (0,) * len(outputs)


def _pull(
    ctx: Context, job: Job, pullback: Pullback, saved: Sequence[torch.Tensor], cotangents: list[Any]
) -> list[Any]:
    """The gradients from the guest's pullback, outside torch's graph."""
    for guard in ctx.guards:
        guard.check()
    if ctx.handed_over:
        pullback = _take_back(job, pullback, ctx.handed_over, saved[-len(ctx.handed_over) :])
    read = [saved[i] for i in pullback.reads]
    return runs.pull(job.step.call, pullback, read, cotangents, ctx.places)


def _apply_backward(
    ctx: Context, job: Job, pullback: Pullback | None, wrt: list[int], cotangents: list[Any]
) -> Sequence[Any]:
    """The gradients from the derived step, whose values come from the pullback if there is one."""
    saved, arity = _saved(ctx), len(ctx.needs_input_grad) - 1
    used = [i for i, each in enumerate(cotangents) if each is not None]

    def shortcut(tensors: Sequence[torch.Tensor]) -> list[Any]:
        assert pullback is not None
        given = with_replaced(cotangents, used, tensors[-len(used) :])
        grads = _pull(ctx, job, pullback, [*tensors[:arity], *saved[arity:]], given)
        pairs = zip(grads, wrt, strict=True)
        return [torch.zeros_like(tensors[i]) if grad is None else grad for grad, i in pairs]

    derived = _derived(job.step, False, wrt, used, saved, arity, [cotangents[i] for i in used])
    return apply(*derived, pullback and shortcut)


def _saved(ctx: Context) -> Sequence[torch.Tensor]:
    """The pullback of `torch.func.vjp` is called after that has ended."""
    saved = ctx.saved_tensors
    return list(map(private.unwrap_if_dead, saved)) if ctx.transformable else saved


def _derived(
    step: Step, forward: bool, wrt: list[int], of: list[int], saved: Any, arity: int, given: Any
) -> tuple[Step, list[Any]]:
    """A derivative of the step, and its inputs. `saved` has the step's own `arity` first."""
    inputs, witnesses = step.split(saved[:arity])
    if step.is_keyed:
        witnesses = step.witnesses(saved[arity:], of)
    return step.derived(forward, len(inputs), wrt, of), [*inputs, *given, *witnesses]


def _is_being_traced() -> bool:
    return private.faking() or private.is_tracing()


def _compiled() -> Any:
    from gradbridge.adapters._torch import compiled  # registers an operator, which takes a while

    return compiled


def _save(ctx: Context, job: Job, tensors: Sequence[torch.Tensor], transformable: bool) -> None:
    ctx.set_materialize_grads(False)
    ctx.job, ctx.transformable, ctx.handed_over, ctx.guards = job, transformable, (), ()
    residuals: Sequence[Any] = ()
    if (pullback := job.pullback) is not None:
        host = job.step.call.host
        ctx.places = [(host.device_of(tensors[i]), host.dtype_of(tensors[i])) for i in job.wrt]
        if private.top_hooks(True) is not None:  # which must be able to free the inputs
            job.pullback = pullback = pullback._replace(views=None)
            if not transformable:
                ctx.handed_over, residuals = _hand_over(job, pullback)
        ctx.rereads = bool(pullback.reads or residuals)
        # torch's version check misses the step of a fused optimizer.
        for i in pullback.reads:
            if type(tensors[i]) is torch.nn.Parameter and (guard := host.guard(tensors[i])):
                ctx.guards += (guard,)
    ctx.save_for_backward(*tensors, *residuals)


def _hand_over(job: Job, pullback: Pullback) -> tuple[list[tuple[int, str]], list[Any]]:
    """Make tensors of the residuals, so that checkpointing and offloading hooks can drop them."""
    guest, host = job.step.call.guest.adapter, job.step.call.host
    places, tensors = [], []
    for i, residual in enumerate(pullback.residuals):
        if guest.owns(residual) and residual.ndim and host.holds(str(residual.dtype)):
            places.append((i, guest.device_of(residual)))
            tensors.append(Move(residual, host, lent=True).array)
    rest = with_replaced(pullback.residuals, [i for i, _ in places], [None] * len(places))
    job.pullback = pullback._replace(residuals=rest)
    return places, tensors


def _take_back(
    job: Job, pullback: Pullback, places: Any, tensors: Sequence[torch.Tensor]
) -> Pullback:
    call = job.step.call
    with runs.on_hosts_stream(call), call.guest.scope(call):
        arrays = [
            Move(tensor, call.guest.adapter, device, lent=True).array
            for tensor, (_, device) in zip(tensors, places, strict=True)
        ]
    residuals = with_replaced(pullback.residuals, [i for i, _ in places], arrays)
    return pullback._replace(residuals=residuals)


def _is_floating(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _plain(grad: torch.Tensor, transformable: bool) -> torch.Tensor:
    if private.is_legacy_batched(grad):
        raise BridgeRuntimeError(
            "A wrapped function got a batch of gradients from is_grads_batched=True or "
            "vectorize=True, which it cannot unpack. Use torch.func.jacrev or torch.vmap instead."
        )
    dense = grad if grad.layout is torch.strided else grad.to_dense()
    return private.unwrap_if_dead(dense) if transformable else dense
