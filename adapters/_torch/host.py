"""torch as the host of `wrap`: a foreign step is one `autograd.Function`.

Its backward, jvp and vmap apply it again, to a derived step. A plain first-order backward has no
graph to join, so it just runs its step.
"""

import itertools
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import TypeAlias

import torch

from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.eager import EagerCall
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import Host
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.staged import StagedCall
from gradbridge.adapters._calls.steps import VALUE, Step
from gradbridge.adapters._calls.types import Flat, with_replaced
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private, residuals, scaling, watch
from gradbridge.adapters._torch.graph import dense_gradient
from gradbridge.adapters._torch.types import Context

Tensors: TypeAlias = Sequence[torch.Tensor]
_requires_grad = operator.attrgetter("requires_grad")


class TorchHost(Host):
    scales_stages = True

    def apply(self, guest: Guest, call: Call, arrays: Tensors) -> tuple[Tensors, Skeleton]:
        if not private.making_program():
            eager = EagerCall(guest, call, may_rerun=private.transforming(), scales=False)
            return apply(eager, VALUE, arrays), eager.result
        if torch.jit.is_tracing():
            raise BridgeRuntimeError(
                f"torch.jit.trace cannot record {call.function.name}, and would keep its present "
                "result for all inputs. Use torch.compile or torch.export."
            )
        staged, result = _compiled().stage(guest, call, arrays)
        return apply(staged, VALUE, arrays)[:-1], result  # all but the key

    def is_eager(self, arrays: Tensors) -> bool:
        return not (private.transforming() or private.making_program())

    def scale_stage(self, call: Call, stage: Flat, arrays: Tensors) -> list[torch.Tensor]:
        return scaling.scale_stage(call, stage, arrays, eager=self.is_eager(arrays))


class Job:
    """A step, what runs it, and its outputs. Not a tuple, which `torch.func` would take apart."""

    __slots__ = ("outputs", "recorded", "runner", "step", "wrt")

    def __init__(self, runner: EagerCall | StagedCall, step: Step, wrt: list[int]) -> None:
        self.runner, self.step, self.wrt = runner, step, wrt
        self.outputs: list[torch.Tensor] = []
        self.recorded: list[int] | None = None  # the outputs that are in the graph, unless all are

    @private.never_compiled
    def run(self, tensors: Tensors) -> None:
        runner, step = self.runner, self.step
        if isinstance(runner, StagedCall):
            self.outputs = _compiled().run(runner, step, tensors)
            return
        outputs = runner.run(step, tensors, self.wrt)
        self.outputs = (
            step.with_zeros(outputs, tensors, torch.zeros_like) if step.derivatives else outputs
        )

    def take(self) -> tuple[torch.Tensor, ...]:
        """The outputs, which must not stay here: their graph holds this job."""
        outputs, self.outputs = self.outputs, []
        return tuple(outputs)


def apply(runner: EagerCall | StagedCall, step: Step, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    """The step's outputs, in torch's graph."""
    recording = torch.is_grad_enabled()
    wrt = (
        [*itertools.compress(itertools.count(), map(_requires_grad, tensors))] if recording else []
    )
    if isinstance(runner, StagedCall):
        step = step if step.derivatives else runner.keyed(step, wrt)
        return _transformable(Job(runner, step, wrt), tensors)
    job = Job(runner, step, wrt)
    if private.transforming():
        return _transformable(job, tensors)
    if recording or not runner.call.function.compiled:
        job.run(tensors)
    else:
        # With grad mode on, a tracked tensor that the function closes over refuses to be read. Else
        # its values would be compiled in, and a later call would lose its gradient.
        with private.contained(torch.enable_grad()):
            job.run(tensors)
    if not wrt:
        return job.take()
    if not (constants := runner.constants(step)):
        return _record(job, *tensors)
    outputs = job.take()
    job.recorded = recorded = sorted(set(range(len(outputs))).difference(constants))
    job.outputs = list(map(outputs.__getitem__, recorded))
    return tuple(with_replaced(outputs, recorded, _record(job, *tensors) if recorded else ()))


class Foreign(torch.autograd.Function):
    """Records a job that has run. It has no `setup_context`, which would triple its cost."""

    @staticmethod
    def forward(ctx: Context, job: Job, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _save(ctx, job, tensors, False)
        return job.take()

    @staticmethod
    @private.never_compiled
    def backward(ctx: Context, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        job, needs = ctx.job, ctx.needs_input_grad
        used = [i for i, each in enumerate(grads) if each is not None]
        if not used:
            return (None,) * len(needs)
        if job is None:
            raise BridgeRuntimeError(
                "An earlier backward freed what the wrapped function had saved. Pass "
                "retain_graph=True to that backward, or run the forward again."
            )
        if not private.graph_task_keeps_graph():
            ctx.job = None
        runner, arity = job.runner, len(needs) - 1
        wrt = list(itertools.compress(range(arity), needs[1:]))
        given = list(map(dense_gradient, map(grads.__getitem__, used)))
        if job.recorded is not None:
            used = list(map(job.recorded.__getitem__, used))
        if ctx.weights is not None:
            ctx.weights.check()
        # `saved_tensors` is read at most once, since `torch.utils.checkpoint` refuses a second.
        saved = ctx.saved_tensors if ctx.handed_over else None
        if saved is not None:
            runner = residuals.taken_back(runner, ctx.handed_over, saved)
        found: Sequence[torch.Tensor | None]
        if ctx.transformable or torch.is_grad_enabled() or private.transforming():
            saved = saved or ctx.saved_tensors
            if ctx.transformable:  # the pullback of `torch.func.vjp` runs after that has ended
                saved, given = (list(map(private.unwrap_if_dead, x)) for x in (saved, given))
            derived = job.step.differentiated(False, wrt, used, saved[:arity], saved[arity:], given)
            found = apply(runner, *derived)
        else:
            found = runner.backward(
                job.step, wrt, used, lambda: (saved or ctx.saved_tensors)[:arity], given
            )
        return None, *with_replaced([None] * arity, wrt, found)


_record = private.plain_apply(Foreign)


class Transformable(torch.autograd.Function):
    """The same for `torch.func`, forward mode and `torch.compile`, which run the job inside."""

    @staticmethod
    def forward(job: Job, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.set_grad_enabled(isinstance(job.runner, EagerCall)):
            job.run([each.detach() for each in tensors])
        return job.take()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[torch.Tensor, ...], outputs: Tensors) -> None:
        job, *tensors = inputs
        if job.step.is_keyed:  # copies, since the caller may write to the outputs
            found = job.step.evidence(outputs, range(len(outputs) - 1))
            tensors += [*(each.detach().clone() for each in found[:-1]), outputs[-1]]
        _save(ctx, job, tensors, True)
        ctx.save_for_forward(*tensors)
        ctx.floating = [i for i, x in enumerate(outputs) if _is_floating(x)]
        ctx.count = len(outputs)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in ctx.floating))

    backward = Foreign.backward

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        job, saved, arity = ctx.job, ctx.saved_tensors, len(tangents)
        own = enumerate(job.step.split(tangents)[0])
        wrt = [i for i, x in own if x is not None and _is_floating(x)]
        given, of = [tangents[i] for i in wrt], ctx.floating
        derived = job.step.differentiated(True, wrt, of, saved[:arity], saved[arity:], given)
        return tuple(with_replaced([None] * ctx.count, of, apply(job.runner, *derived)))

    @staticmethod
    def vmap(
        info: object, axes: Sequence[int | None], job: Job, *tensors: torch.Tensor
    ) -> tuple[Tensors, tuple[int, ...]]:
        pairs = list(zip(tensors, axes[1:], strict=True))
        leading = [each if axis is None else each.movedim(axis, 0) for each, axis in pairs]
        flags = [axis is not None for _, axis in pairs]
        outputs = apply(job.runner, *job.step.batched(leading, flags, torch))
        return outputs, (0,) * len(outputs)


def _transformable(job: Job, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    private.refuse_functionalize(job.runner.call.function.name)
    return Transformable.apply(job, *tensors)


def _compiled() -> ModuleType:
    from gradbridge.adapters._torch import compiled  # registers an operator, which takes a while

    return compiled


def _save(ctx: Context, job: Job, tensors: Tensors, transformable: bool) -> None:
    ctx.set_materialize_grads(False)
    ctx.job, ctx.transformable, ctx.handed_over, ctx.weights = job, transformable, (), None
    runner = job.runner
    handed: Tensors = ()
    if isinstance(runner, EagerCall) and not job.step.derivatives and runner.forward.pullback:
        if not transformable and private.top_hooks(True) is not None:
            job.runner, ctx.handed_over, handed = residuals.handed_over(runner)
        # torch's version check misses the step of a fused optimizer.
        if (reads := runner.forward.pullback.reads) and torch.nn.Parameter in map(type, tensors):
            ctx.weights = watch.Weights(map(tensors.__getitem__, reads))
    ctx.save_for_backward(*tensors, *handed)


def _is_floating(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
