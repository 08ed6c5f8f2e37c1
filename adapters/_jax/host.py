"""JAX as the host of `wrap`: a foreign step is one primitive, with a rule per transformation."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._jax import callback, private, seeds
from gradbridge.adapters._jax.guest import conjugated
from gradbridge.adapters._steps import closures, rehearsal, runs
from gradbridge.adapters._steps.bindings import Bindings
from gradbridge.adapters._steps.calls import Call, Changed
from gradbridge.adapters._steps.roles import Host, Spec, with_replaced
from gradbridge.adapters._steps.steps import Step
from gradbridge.adapters._steps.transcripts import Transcript

foreign = Primitive("gradbridge")
foreign.multiple_results = True


class JaxHost(Host):
    def apply(self, call: Call, arrays: Sequence[jax.Array]) -> Sequence[Any]:
        if self.is_eager(arrays):
            return runs.run(Step(call), arrays)[0]
        values = [private.concrete_value(array) for array in arrays[: len(call.dtypes)]]
        if any(value is None for value in values):
            return self._bind(call, arrays, None)
        with jax.ensure_compile_time_eval():
            values = list(map(jnp.asarray, values))  # JAX leaves some NumPy arguments as they are
        try:
            return self._bind(call, arrays, values)
        except Changed:  # what an earlier call taught us does not hold for these values
            call.seeded = len(arrays) > len(call.dtypes)
        return self._bind(call, arrays, values, afresh=True)

    def _bind(
        self, call: Call, arrays: Sequence[jax.Array], values: jax.Array, afresh: bool = False
    ) -> Any:
        adapter = self.adapter
        device = adapter.device_of(values[0]) if values else adapter.default_device() or "cpu"
        shapes = map(jnp.shape, arrays)
        specs = [Spec(x, dtype, device) for x, dtype in zip(shapes, call.dtypes, strict=False)]
        is_deferred = values is None and private.concrete_value(jax.lax.iota("int32", 1)) is None
        with private.untraced():  # or JAX code inside the function would join the caller's trace
            rehearsal.prepare(call, specs, values, afresh=afresh)
            call.bindings = Bindings(call.function.fn)
            if is_deferred and call.function.out_shapes is None:
                call.transcript = Transcript(call, specs)
        if is_deferred and not call.trace_info.abstract:
            call.bindings.watch(call.arguments.leaves, call.guest.modules)
        if call.trace_info.random and not call.seeded:
            if call.function.keyed:
                raise BridgeRuntimeError(
                    f"{call.function.name} draws random numbers, as dropout does in training, and "
                    "has no key to draw them from. Pass key=, or call eval() before wrapping it."
                )
            arrays, call.seeded = [*arrays, seeds.new_seed(call.guest, arrays)], True
        return foreign.bind(*private.varying_alike(arrays), step=Step(call))


@foreign.def_impl
def _run(*arrays: jax.Array, step: Step) -> list[Any]:
    expected = _types(*map(jax.typeof, arrays), step=step)
    with events.origin(step.direction, step.call.line):
        outputs, _ = runs.run(step, [jnp.asarray(array) for array in arrays])
    if step.kept is not None and step.is_keyed:
        key, outputs[-1] = outputs[-1], jnp.asarray(outputs[-1])
        step.kept.tie(key, outputs[-1])
    for output, like in zip(outputs, expected, strict=True):
        rehearsal.check(step.call, output, like.shape, like.dtype.name)
    return [
        output if output.dtype == like.dtype else output.astype(like.dtype)
        for output, like in zip(outputs, expected, strict=True)
    ]


@foreign.def_abstract_eval
def _types(*arrays: jax.Array, step: Step) -> list[Any]:
    specs = [Spec(array.shape, array.dtype.name) for array in arrays]
    outputs = step.shapes(specs, lambda _: step.call.outputs)
    return [private.array_type(x.shape, dtypes.numpy_dtype(x.dtype), arrays) for x in outputs]


def _jvp(primals: Sequence[Any], tangents: Sequence[jax.Array], *, step: Step) -> tuple[Any, Any]:
    if step.call.trace_info.closes_over:
        raise closures.error(step.call.trace_info.closes_over)
    (inputs, witnesses), tangents = step.split(primals), step.split(tangents)[0]
    wrt = [i for i, x in enumerate(tangents) if type(x) is not private.Zero and _is_floating(x)]
    types = _types(*map(jax.typeof, primals), step=step)
    zeros = [private.Zero(each.to_tangent_aval()) for each in types]
    floating = [i for i, each in enumerate(types) if jnp.issubdtype(each.dtype, jnp.inexact)]
    if not wrt or not floating:
        return foreign.bind(*primals, step=step), zeros
    if not step.derivatives:
        step = step.keyed(wrt)
    outputs = foreign.bind(*primals, step=step)
    if step.derivatives and (last := step.derivatives[-1]).forward and wrt[0] >= last.arity:
        # It is linear in these, so its derivative is itself. JAX's solvers rely on seeing that.
        linear = range(last.arity, len(inputs))
        given = [tangents[i] if i in wrt else jnp.zeros_like(inputs[i]) for i in linear]
        return outputs, foreign.bind(*inputs[: last.arity], *given, *witnesses, step=step)
    if step.is_keyed:
        witnesses = step.witnesses(outputs, floating)
    derived = step.derived(True, len(inputs), wrt, floating)
    found = foreign.bind(*inputs, *(tangents[i] for i in wrt), *witnesses, step=derived)
    return outputs[: len(types)], with_replaced(zeros, floating, found)


def _transpose(cotangents: Sequence[jax.Array], *operands: jax.Array, step: Step) -> list[Any]:
    """A step that is linear in some inputs is transposed by its reverse derivative for them."""
    absent = [None] * len(operands)
    arrays, witnesses = step.split(operands)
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
        if witnesses and not inner.derivatives:
            witnesses = step.witnesses(witnesses, used)
    else:
        step = step._replace(kept=None) if step.is_keyed else step
        derived = step.derived(False, len(arrays), linear, used)
        zeros = [jnp.zeros(arrays[i].aval.shape, arrays[i].aval.dtype) for i in linear]
        inputs = with_replaced(arrays, linear, zeros)
    given = (conjugated(cotangents[i]) for i in used)
    grads = foreign.bind(*inputs, *given, *witnesses, step=derived)
    return with_replaced(absent, linear, list(map(conjugated, grads)))


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, step: Step
) -> tuple[Any, Any]:
    pairs = zip(map(jnp.asarray, arrays), axes, strict=True)  # a Python float is still one here
    leading = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs]
    step, leading = step.batched(leading, [axis is not None for axis in axes], jnp)
    outputs = foreign.bind(*leading, step=step)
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
    late = [any(unknown)] * len(equation.outvars)
    if not any(unknown):
        return _storing_nothing(equation), None, late, late, []
    needed = zip(equation.invars, present, strict=True)
    return None, equation, late, late, [x for x, there in needed if type(x) is Var and not there]


def _storing_nothing(equation: JaxprEqn) -> JaxprEqn:
    return equation.replace(params={"step": equation.params["step"]._replace(stores=False)})


def _lower(platform: str, *arrays: jax.Array, step: Step) -> Sequence[Any]:
    call = step.call  # tracing is over, and what it left is what will run
    if call.bindings is not None:
        call.bindings.check(call.function.name)
    if (transcript := call.transcript) is not None:
        with private.untraced():
            transcript.check(call)
        call.transcript = None
    return callback.call(step, arrays, _types(*map(jax.typeof, arrays), step=step), platform)


def _is_floating(array: jax.Array) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)


private.define_rules(
    foreign,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    prune=_prune,
    checkpoint=_checkpoint,
    lower={each: functools.partial(_lower, each or "") for each in ("cpu", "cuda", None)},
)
