"""JAX as the host of `wrap`: a foreign step is one primitive, with a rule per transformation."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._jax import callback, private
from gradbridge.adapters._jax.guest import conjugated
from gradbridge.adapters._steps import closures, purity, rehearsal, runs
from gradbridge.adapters._steps.bindings import Bindings
from gradbridge.adapters._steps.calls import Call, Changed
from gradbridge.adapters._steps.roles import Guest, Host, Spec, with_replaced
from gradbridge.adapters._steps.steps import Step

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

    def seed(self, key: jax.Array) -> jax.Array:
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            return key
        return jax.random.key_data(key)

    def _bind(
        self, call: Call, arrays: Sequence[jax.Array], values: jax.Array, afresh: bool = False
    ) -> Any:
        adapter = self.adapter
        device = adapter.device_of(values[0]) if values else adapter.default_device() or "cpu"
        specs = [
            Spec(x.shape, dtype, device) for x, dtype in zip(arrays, call.dtypes, strict=False)
        ]
        rehearsal.prepare(call, specs, values, afresh=afresh)
        call.bindings = Bindings(call.function.fn)
        if values is None:
            call.bindings.watch(call.arguments.leaves, call.guest.modules)
        if call.trace_info.random and not call.seeded:
            if call.function.keyed:
                raise BridgeRuntimeError(
                    f"{call.function.name} draws random numbers, as dropout does in training, and "
                    "has no key to draw them from. Pass key=, or call eval() before wrapping it."
                )
            arrays, call.seeded = [*arrays, _new_seed(call, arrays)], True
        return foreign.bind(*private.varying_alike(arrays), step=Step(call))


def _new_seed(call: Call, arrays: Sequence[jax.Array]) -> jax.Array:
    """A seed that forward and backward share. Drawing it is an effect, so it happens once a run.

    It pretends to depend on the arrays, so that each step of a loop and each example of a batch
    gets its own.
    """
    samples = (jax.lax.stop_gradient(each).ravel()[:1].real.astype("float32") for each in arrays)
    cue = sum(each.sum() for each in samples)
    return private.io_callback(_drawing(call.guest), jax.ShapeDtypeStruct((2,), np.uint32), cue)


@functools.cache  # so that eager calls find the callback compiled
def _drawing(guest: Guest) -> Any:
    return lambda cue: guest.new_seed()


@foreign.def_impl
def _run(*arrays: jax.Array, step: Step) -> list[Any]:
    expected = _types(*map(jax.typeof, arrays), step=step)
    with runs.labelled(step):
        outputs, _ = runs.run(step, [jnp.asarray(array) for array in arrays])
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
    outputs = foreign.bind(*primals, step=step)
    zeros = [private.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    (primals, samples), tangents = step.split(primals), step.split(tangents)[0]
    wrt = [i for i, x in enumerate(tangents) if type(x) is not private.Zero and _is_floating(x)]
    floating = [i for i, output in enumerate(outputs) if _is_floating(output)]
    if not wrt or not floating:
        return outputs, zeros
    derived = step.derived(True, len(primals), wrt, floating)
    if step.is_sampled:
        samples = [_sample(outputs[i], len(step.batches)) for i in floating]
        derived = derived._replace(checked=True)
    found = foreign.bind(*primals, *(tangents[i] for i in wrt), *samples, step=derived)
    return outputs, with_replaced(zeros, floating, found)


def _sample(output: jax.Array, leading: int) -> jax.Array:
    flat = purity.flattened(jnp, jax.lax.stop_gradient(output), leading)
    size = flat.shape[-1]
    return flat if size < purity.SAMPLED else flat[..., purity.positions(size)]


def _transpose(cotangents: Sequence[jax.Array], *arrays: jax.Array, step: Step) -> list[Any]:
    """A step that is linear in some inputs is transposed by its reverse derivative for them."""
    absent = [None] * len(arrays)
    arrays, samples = map(tuple, step.split(arrays))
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
        if samples and not inner.derivatives:
            samples = tuple(samples[i] for i in used)
    else:
        derived = step.derived(False, len(arrays), linear, used)
        zeros = [jnp.zeros(arrays[i].aval.shape, arrays[i].aval.dtype) for i in linear]
        inputs = with_replaced(arrays, linear, zeros)
    given = (conjugated(cotangents[i]) for i in used)
    grads = foreign.bind(*inputs, *given, *samples, step=derived)
    return with_replaced(absent, linear, list(map(conjugated, grads)))


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, step: Step
) -> tuple[Any, Any]:
    leading = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arrays, axes, strict=True)]
    step, leading = step.batched(leading, [axis is not None for axis in axes], jnp)
    outputs = foreign.bind(*leading, step=step)
    return outputs, [0] * len(outputs)


def _lower(platform: str, *arrays: jax.Array, step: Step) -> Sequence[Any]:
    if step.call.bindings is not None:  # tracing is over, and what it left is what will run
        step.call.bindings.check(step.call.function.name)
    return callback.call(step, arrays, _types(*map(jax.typeof, arrays), step=step), platform)


def _is_floating(array: jax.Array) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)


private.define_rules(
    foreign,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    lower={each: functools.partial(_lower, each or "") for each in ("cpu", "cuda", None)},
)
