"""JAX as the host of `wrap`: a foreign step is one primitive, with a rule per transformation."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._calls import closures, shape_inference
from gradbridge.adapters._calls.calls import Call, Outline
from gradbridge.adapters._calls.eager import EagerCall
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import Host
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.staged import StagedCall
from gradbridge.adapters._calls.steps import VALUE, Step
from gradbridge.adapters._calls.traced_state import traced_state
from gradbridge.adapters._calls.types import Flat, Spec, Traits, with_replaced
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._jax import callback, private, scaling, symbolic, tickets
from gradbridge.adapters._jax.guest import conjugated

Arrays: TypeAlias = Sequence[jax.Array]

foreign = Primitive("gradbridge")
# A keyed step that has run already. Its outputs follow its inputs, and it just passes them on.
finished = Primitive("gradbridge_finished")
foreign.multiple_results = finished.multiple_results = True


class JaxHost(Host):
    scales_stages = True

    def apply(self, guest: Guest, call: Call, arrays: Arrays) -> tuple[Arrays, Skeleton]:
        is_staging = private.is_staging()
        if not is_staging and self.is_eager(arrays):
            return _eagerly(guest, call, arrays)
        values = [private.concrete_value(array) for array in arrays]
        if any(value is None for value in values):
            return self._stage(guest, call, arrays, None, is_staging)
        with jax.ensure_compile_time_eval():
            values = list(map(jnp.asarray, values))  # JAX leaves some NumPy arguments as they are
        if is_staging:
            return self._stage(guest, call, arrays, values, is_staging)
        return self._run_now(guest, call, arrays, values)

    def scale_stage(self, call: Call, stage: Flat, arrays: Arrays) -> list[jax.Array]:
        return scaling.scale_stage(stage, arrays, native=call.function.guest is self.adapter)

    def _run_now(
        self, guest: Guest, call: Call, arrays: Arrays, values: Arrays
    ) -> tuple[Arrays, Skeleton]:
        """Under an eager derivative the arguments have values, so the function needs no trial."""
        wrt = [i for i, x in enumerate(arrays) if self.adapter.traced(x) and _is_floating(x)]
        first = StagedCall(guest, call._replace(lifetime=private.outermost_trace()), None)
        step = first.keyed(VALUE, wrt)
        with private.untraced():  # or JAX code inside the function would join the caller's trace
            outputs, result = first.first_run(step, values)
            specs = tuple(Spec(x.shape, self.adapter.dtype_of(x)) for x in outputs[:-1])
            outputs = _with_key_tied(step, outputs)
        staged = StagedCall(guest, call.outlined(Outline(result, specs, Traits())), None)
        found = finished.bind(*arrays, *outputs, staged=staged, step=step)
        return found[:-1], result

    def _stage(
        self, guest: Guest, call: Call, arrays: Arrays, values: Arrays | None, is_deferred: bool
    ) -> tuple[Arrays, Skeleton]:
        """The call as an equation, which is run at once unless it `is_deferred` to a program."""
        adapter, count = self.adapter, len(call.dtypes)
        device = adapter.device_of(values[0]) if values else adapter.default_device() or "cpu"
        shapes = map(jnp.shape, arrays)
        specs = [Spec(x, dtype, device) for x, dtype in zip(shapes, call.dtypes, strict=False)]
        with private.untraced():
            if symbolic.is_symbolic(specs):
                outline = symbolic.outline_of(guest, call, specs)
            else:
                outline = shape_inference.outline_of(guest, call, specs, values and values[:count])
            traits = outline.traits
            was_tried = call.function.out_shapes is None
            if was_tried and not (traits.random or traits.has_effects) and self.is_eager(arrays):
                return _eagerly(guest, call, arrays)  # a constant of the program
            state = traced_state(call.snapshot(), is_deferred=is_deferred)
        needs_seed, in_order = traits.random and not call.seeded, traits.has_effects and is_deferred
        if needs_seed and call.function.takes_key:
            raise BridgeRuntimeError(
                f"{call.function.name} draws random numbers, as dropout does in training, and "
                "has no key to draw them from. Pass key=, or call eval() before wrapping it."
            )
        if needs_seed or in_order:
            arrays = [*arrays, tickets.draw(arrays, guest if needs_seed else None, in_order)]
        call = call._replace(seeded=call.seeded or needs_seed, runs_as_asked=in_order)
        staged = StagedCall(guest, call.outlined(outline), state)
        # A key gives a call that has only effects an output, without which it would be dropped.
        step = VALUE if outline.outputs or not traits.has_effects else staged.keyed(VALUE, ())
        outputs = foreign.bind(*private.varying_alike(arrays), staged=staged, step=step)
        if in_order:
            tickets.draw(outputs, None, True)  # so that whatever comes next in order waits for them
        return outputs[: len(outline.outputs)], outline.result


def _eagerly(guest: Guest, call: Call, arrays: Arrays) -> tuple[Arrays, Skeleton]:
    eager = EagerCall(guest, call)
    return eager.run(VALUE, arrays), eager.result


def _with_key_tied(step: Step, outputs: list[jax.Array]) -> list[jax.Array]:
    """The outputs of a keyed step that ran outside any program. Its graph ends with its key."""
    assert step.graphs is not None
    key = jnp.asarray(outputs[-1])
    step.graphs.tie(outputs[-1], key)
    return [*outputs[:-1], key]


@foreign.def_impl
def _run(*arrays: jax.Array, staged: StagedCall, step: Step) -> list[jax.Array]:
    expected = _types(*map(jax.typeof, arrays), staged=staged, step=step)
    with events.origin(step.direction, staged.call.line):
        outputs = staged.run(step, [jnp.asarray(array) for array in arrays])
    if step.is_keyed:
        outputs = _with_key_tied(step, outputs)
    for output, like in zip(outputs, expected, strict=True):
        shape_inference.check(staged.call, output, like.shape, like.dtype.name)
    return [
        output if output.dtype == like.dtype else output.astype(like.dtype)
        for output, like in zip(outputs, expected, strict=True)
    ]


@foreign.def_abstract_eval
def _types(*arrays: jax.Array, staged: StagedCall, step: Step) -> list[Any]:
    outline, specs = staged.call.outline, [Spec(x.shape, x.dtype.name) for x in arrays]
    assert outline is not None
    outputs = step.shapes(specs, lambda _: outline.outputs)
    return [private.array_type(x.shape, dtypes.numpy_dtype(x.dtype), arrays) for x in outputs]


def _passed_on(*arrays: jax.Array, staged: StagedCall, step: Step) -> Arrays:
    return list(arrays[len(staged.call.dtypes) + staged.call.seeded :])


def _finished_jvp(
    primals: Arrays, tangents: Arrays, *, staged: StagedCall, step: Step
) -> tuple[Arrays, Arrays]:
    outputs = finished.bind(*primals, staged=staged, step=step)
    count = len(primals) - len(outputs)
    return outputs, _tangents(staged, step, primals[:count], tangents[:count], outputs)


def _jvp(
    primals: Arrays, tangents: Arrays, *, staged: StagedCall, step: Step
) -> tuple[Arrays, Arrays]:
    if staged.call.traits.closes_over:
        raise closures.error(staged.call.traits.closes_over)
    types = _types(*map(jax.typeof, primals), staged=staged, step=step)
    if not step.derivatives and (wrt := _moving(tangents)) and any(map(_is_floating, types)):
        step = staged.keyed(step, wrt)
    outputs = foreign.bind(*primals, staged=staged, step=step)
    return outputs[: len(types)], _tangents(staged, step, primals, tangents, outputs)[: len(types)]


def _tangents(
    staged: StagedCall, step: Step, primals: Arrays, tangents: Arrays, outputs: Arrays
) -> Arrays:
    """The tangent of each output of a step."""
    (inputs, evidence), wrt = step.split(primals), _moving(step.split(tangents)[0])
    zeros = [private.Zero(jax.typeof(each).to_tangent_aval()) for each in outputs]
    floating = [i for i, each in enumerate(outputs) if _is_floating(each)]
    if not wrt or not floating:
        return zeros
    if step.derivatives and (last := step.derivatives[-1]).forward and wrt[0] >= last.arity:
        # It is linear in these, so its derivative is itself. JAX's solvers rely on seeing that.
        linear = range(last.arity, len(inputs))
        given = [tangents[i] if i in wrt else jnp.zeros_like(inputs[i]) for i in linear]
        return foreign.bind(*inputs[: last.arity], *given, *evidence, staged=staged, step=step)
    given = [tangents[i] for i in wrt]
    derived, arrays = step.differentiated(True, wrt, floating, primals, outputs, given)
    return with_replaced(zeros, floating, foreign.bind(*arrays, staged=staged, step=derived))


def _moving(tangents: Arrays) -> list[int]:
    return [i for i, x in enumerate(tangents) if type(x) is not private.Zero and _is_floating(x)]


def _transpose(
    cotangents: Arrays, *operands: jax.Array, staged: StagedCall, step: Step
) -> list[jax.Array | None]:
    """A step that is linear in some inputs is transposed by its reverse derivative for them."""
    absent = [None] * len(operands)
    arrays, evidence = step.split(operands)
    linear = [i for i, array in enumerate(arrays) if private.is_undefined(array)]
    used = [i for i, each in enumerate(cotangents) if type(each) is not private.Zero]
    if not used:
        return absent
    last = step.derivatives[-1] if step.derivatives else None
    if last is not None and last.forward and linear[0] >= last.arity:
        wrt = [last.wrt[i - last.arity] for i in linear]
        inner = step._replace(derivatives=step.derivatives[:-1])
        derived = inner.derived(False, last.arity, wrt, [last.outputs[i] for i in used])
        inputs = list(arrays[: last.arity])
        if evidence and not inner.derivatives:
            evidence = step.evidence(evidence, used)
    else:
        step = step._replace(graphs=None) if step.is_keyed else step
        derived = step.derived(False, len(arrays), linear, used)
        zeros = [jnp.zeros(arrays[i].aval.shape, arrays[i].aval.dtype) for i in linear]
        inputs = with_replaced(arrays, linear, zeros)
    given = (conjugated(cotangents[i]) for i in used)
    grads = foreign.bind(*inputs, *given, *evidence, staged=staged, step=derived)
    return with_replaced(absent, linear, list(map(conjugated, grads)))


def _batch(
    arrays: Arrays, axes: Sequence[int | None], *, staged: StagedCall, step: Step
) -> tuple[Arrays, list[int]]:
    pairs = zip(map(jnp.asarray, arrays), axes, strict=True)  # a Python float is still one here
    leading = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs]
    step, leading = step.batched(leading, [axis is not None for axis in axes], jnp)
    outputs = foreign.bind(*leading, staged=staged, step=step)
    return outputs, [0] * len(outputs)


def _prune(used: Sequence[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Without its key, no backward can come for what a step would keep."""
    if any(used) and not used[-1]:
        equation = _storing_nothing(equation)
    return [any(used)] * len(equation.invars), equation if any(used) else None


def _checkpoint(
    policy: object, unknown: Sequence[bool], present: Sequence[bool], equation: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Under `jax.checkpoint`, keep a step's outputs and no graph. Its backward runs it again."""
    # JAX asks for: the equation for the forward pass, that for the backward pass, which outputs
    # are unknown in the first, which are made in the second, and the inputs to be saved for it.
    each_output = [any(unknown)] * len(equation.outvars)
    if not any(unknown):
        return _storing_nothing(equation), None, each_output, each_output, []
    inputs = zip(equation.invars, present, strict=True)
    saved = [x for x, is_there in inputs if type(x) is Var and not is_there]
    return None, equation, each_output, each_output, saved


def _storing_nothing(equation: JaxprEqn) -> JaxprEqn:
    step = equation.params["step"]._replace(stores=False)
    return equation.replace(params={**equation.params, "step": step})


def _lower(platform: str, *arrays: jax.Array, staged: StagedCall, step: Step) -> Arrays:
    if staged.state is not None:
        with private.untraced():
            staged.state.end_of_trace()
    types = _types(*map(jax.typeof, arrays), staged=staged, step=step)
    return callback.call(staged, step, arrays, types, platform)


def _is_floating(array: jax.Array) -> bool:
    """Of an array, a Python number or an abstract value."""
    return jnp.issubdtype(getattr(array, "dtype", type(array)), jnp.inexact)


finished.def_impl(_passed_on)
finished.def_abstract_eval(_passed_on)
private.define_rules(finished, jvp=_finished_jvp, lower={None: _passed_on})
private.define_rules(
    foreign,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    prune=_prune,
    checkpoint=_checkpoint,
    lower={each: functools.partial(_lower, each or "") for each in ("cpu", "cuda", None)},
)
