"""Every private or experimental name of JAX that we use, each bound at its first use."""

import functools
import sys
import traceback
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import Primitive

from gradbridge.adapters._contract.private import PrivateNames
from gradbridge.adapters._contract.types import Array, Function, NativeDType, Shape

_BLOCKS = "gb.amp.autocast, gb.checkpointing and gb.trace"
_FEATURES = {
    "moving a tree into JAX": {"put_on": "jax._src.interpreters.pxla.batched_device_put"},
    _BLOCKS: {
        "Trace": "jax.core.Trace",
        "_trace_state": "jax._src.core.trace_ctx",
        "_eval_trace": "jax._src.core.eval_trace",
        "_Staged": "jax._src.interpreters.partial_eval.DynamicJaxprTracer",
        "_Linearized": "jax._src.interpreters.ad.LinearizeTracer",
        "_Batched": "jax._src.interpreters.batching.BatchTracer",
    },
    "sharing a GPU": {"has_started": "jax._src.xla_bridge.backends_are_initialized"},
    "gb.wrap": {
        "Zero": "jax.interpreters.ad.Zero",
        "is_undefined": "jax.interpreters.ad.is_undefined_primal",
        "buffer_callback": "jax.experimental.buffer_callback.buffer_callback",
        "mild_effect": "jax._src.debugging.debug_effect",  # every transformation allows it
        "_OrderedEffect": "jax._src.debugging.OrderedDebugEffect",  # and this too
        "_shardable_effects": "jax._src.effects.shardable_ordered_effects",
        "_emit_callback": "jax.interpreters.mlir.emit_python_callback",
        "_callback_sharding": "jax._src.callback._callback_op_sharding",
        "_needs_devices": "jax._src.dispatch.prim_requires_devices_during_lowering",
        "_is_outside_traces": "jax._src.core.trace_state_clean",
        "_LinearizeTracer": "jax._src.interpreters.ad.LinearizeTracer",
        "default_device": "jax._src.config.default_device",  # its setter checks nothing
        "untraced": "jax.core.eval_context",
        "_make_cpu_client": "jaxlib.xla_client.make_cpu_client",
        "_from_capsule": "jaxlib._jax.dlpack_managed_tensor_to_buffer",
        "_without_dead_code": "jax.interpreters.partial_eval.dce_jaxpr",
        "_custom_lin": "jax.extend.core.primitives.custom_lin_p",
    },
}
NAMES = PrivateNames(__name__, "jax", "0.10.2 to 0.12.2", _FEATURES)
__getattr__ = NAMES.bind
_own = sys.modules[__name__]  # a bare global would not be bound on demand


class Forwarding:
    """A mixin for a `Trace` without tracers. What it does not define is its parent trace's."""

    @NAMES.needed_by(_BLOCKS)
    def __init__(self, parent_trace: Any) -> None:
        super().__init__()
        self.parent_trace, self.requires_low = parent_trace, parent_trace.requires_low
        self.stage_value = parent_trace.stage_value  # the base's stub would hide it
        # Flax compares this between a variable's creation and its update, and refuses a change.
        self._weakref = parent_trace._weakref

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)


def wrapped(function: object, wrapper: Function, setting: Hashable) -> Any:
    """A function that JAX gave a trace, turned into `wrapper(function, setting, *args)`."""
    if isinstance(function, linear_util.WrappedFun):
        return linear_util.transformation2(wrapper)(function, setting)
    return functools.partial(wrapper, function, setting)


@NAMES.needed_by(_BLOCKS)
def forget_run(rule: Any) -> None:
    """Forget that a `custom_jvp` rule has run, as JAX fails if the function has run too."""
    for store in filter(lambda each: each is not None, rule.stores):
        store.reset()


@NAMES.needed_by(_BLOCKS)
def lines_of(source: Any) -> list[str]:
    """The stack that made an op, innermost first, each frame as "file:number"."""
    frames = source.traceback.frames if source.traceback else []
    return [f"{frame.file_name}:{frame.line_num}" for frame in frames]


def is_transforming(trace: object) -> bool:
    """Whether the trace belongs to a transformation, and so will be replaced when that ends."""
    return trace is not _own._eval_trace


def is_computed(array: jax.Array) -> bool:
    """Whether the function being transformed computed the array, rather than being given it."""
    while isinstance(array, jax.core.Tracer):
        if isinstance(array, _own._Staged):
            return array.parent is not None
        if isinstance(array, _own._Linearized):
            array = array.tangent
        elif isinstance(array, _own._Batched):
            array = array.val
        else:
            return True
    return False


# For `wrap`


@NAMES.needed_by("gb.wrap")
def define_rules(
    primitive: Primitive,
    *,
    lower: dict[str | None, Function],
    batch: Function | None = None,
    jvp: Function | None = None,
    transpose: Function | None = None,
    prune: Function | None = None,
    checkpoint: Function | None = None,
) -> None:
    """Register a primitive's rule for each of JAX's transformations.

    Args:
        lower: A JAX function for each platform, and under None the one for all others.
        prune: The rule for dead-code elimination.
        checkpoint: The rule for partial evaluation under `jax.checkpoint`.
    """
    interpreters = jax.interpreters
    for table, rule in (
        (interpreters.batching.primitive_batchers, batch),
        (interpreters.ad.primitive_jvps, jvp),
        (interpreters.ad.primitive_transposes, transpose),
        # From 0.12.2, JAX says between these two arguments which of its references are alive.
        (interpreters.partial_eval.dce_rules, prune and (lambda *args: prune(args[0], args[-1]))),
        (interpreters.partial_eval.partial_eval_jaxpr_custom_rules, checkpoint),
    ):
        if rule is not None:
            table[primitive] = rule
    for platform, function in lower.items():
        rule = interpreters.mlir.lower_fun(function, multiple_results=primitive.multiple_results)
        # A cached lowering would keep the index of its callback, which is per program.
        interpreters.mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)


@NAMES.needed_by("gb.wrap")
def array_type(shape: Shape, dtype: NativeDType, inputs: Any) -> Any:
    """The abstract value of an output that is computed from `inputs`."""
    varying = inputs[0].manual_axis_type
    if not varying.varying:
        return jax.core.ShapedArray(shape, dtype)
    whole = inputs[0].sharding.update(spec=jax.sharding.PartitionSpec())
    return jax.core.ShapedArray(shape, dtype, sharding=whole, manual_axis_type=varying)


@NAMES.needed_by("gb.wrap")
def varying_alike(arrays: Sequence[jax.Array]) -> list[Any]:
    """Inside `shard_map`, the arrays marked as differing between the same shards."""
    axes = [jax.typeof(each).manual_axis_type.varying for each in arrays]
    every = frozenset().union(*axes)
    return [
        each if own == every else jax.lax.pcast(each, tuple(every - own), to="varying")
        for each, own in zip(arrays, axes, strict=True)
    ]


def is_staging() -> bool:
    """Whether ops are being put into a program, to be run later."""
    return not _own._is_outside_traces() and concrete_value(jax.lax.iota("int32", 1)) is None


@NAMES.needed_by("gb.wrap")
def outermost_trace() -> "weakref.ref[object]":
    """A weak reference to the first transformation that was entered, which ends last."""
    trace = current_trace()
    while hasattr(parent := getattr(trace, "parent_trace", None), "parent_trace"):
        trace = parent
    return weakref.ref(trace)


def current_trace() -> "jax.core.Trace":
    """Read in place: `take_current_trace` unsets it meanwhile, and a Ctrl-C could leave it so."""
    return _own._trace_state.trace


@NAMES.needed_by("gb.wrap")
def is_constant(output: jax.Array, differentiated: jax.Array) -> bool:
    """Whether `output` is constant in the `jax.vjp` that is tracing `differentiated`."""
    if not isinstance(differentiated, _own._LinearizeTracer):
        return False
    if not isinstance(output, jax.core.Tracer):
        return True
    same_level = output._trace is differentiated._trace
    return not same_level or type(output.tangent) is _own.Zero


@functools.cache
def ordered_effect() -> object:
    """An effect whose ops keep their order, under any transformation or sharding."""
    effect = type("InOrder", (_own._OrderedEffect,), {"__str__": lambda _: "gradbridge"})
    _own._shardable_effects.add_type(effect)
    return effect()


@NAMES.needed_by("gb.wrap")
def define_callback(primitive: Primitive, callback: Function) -> None:
    """Lower a primitive with an effect to `callback(shape, **params)`, run at each step of a loop.

    The primitive has one operand, whose shape the callback gets. The gradient of a `scan` hoists
    whatever depends on no step out of the loop, even an op with an effect. So during that pass, the
    operand is declared unknown.
    """
    interpreters = jax.interpreters

    def lower(context: Any, operand: object, **params: object) -> Any:
        effect, types = ordered_effect(), (context.avals_in, context.avals_out)
        token = context.tokens_in.get(effect) if (in_order := params["in_order"]) else None

        def run(operand: Array) -> tuple[Array]:
            return (callback(operand.shape, **params),)

        results, token, _ = _own._emit_callback(
            context, run, token, [operand], *types, has_side_effect=True, returns_token=in_order,
            sharding=_own._callback_sharding(context.module_context.axis_context, None, types[1]),
        )  # fmt: skip
        if in_order:
            tokens = interpreters.mlir.TokenSet({effect: token})
            context.set_tokens_out(context.tokens_in.update_tokens(tokens))
        return results

    def partial_eval(trace: Any, operand: object, **params: object) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        # By name, since JAX 0.12 has no such pass.
        if any(frame.f_code.co_name == "_scan_known_hoisting" for frame in frames):
            operand = trace.instantiate_const(operand)
        return trace.default_process_primitive(primitive, [operand], params)

    interpreters.mlir.register_lowering(primitive, lower, cacheable=False)
    interpreters.partial_eval.custom_partial_eval_rules[primitive] = partial_eval
    _own._needs_devices.add(primitive)


def new_cpu_device() -> jax.Device:
    """The device of a new client, which runs each program on the thread that calls it."""
    return _own._make_cpu_client(asynchronous=False, num_devices=1).devices()[0]


def view_on_gpu(array: Array, device: jax.Device) -> jax.Array:
    """`jax.dlpack.from_dlpack` without the `jnp.asarray` that is most of its cost."""
    stream = device.get_stream_for_external_ready_events()
    return _own._from_capsule(array.__dlpack__(stream=stream), device, stream, None)


def used_inputs(jaxpr: Any) -> list[bool]:
    """For each input of a jaxpr, whether any of its outputs or effects depends on it."""
    return _own._without_dead_code(jaxpr, [True] * len(jaxpr.outvars))[1]


def lacks_forward_mode(jaxpr: object) -> bool:
    """Whether a traced `jvp` holds the placeholder that a `custom_vjp` leaves in it."""
    return _own._custom_lin.name in str(jaxpr)


def concrete_value(array: jax.Array) -> Any:
    """The values behind a tracer of an eager derivative, or None if it has none."""
    return array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array


@NAMES.needed_by("gb.wrap")
def static_arguments(fn: Any) -> tuple[Any, Any] | None:
    """The positions and names that a jitted function holds static; None if it cannot be nested."""
    if not (hasattr(type(fn), "_cache_size") and hasattr(fn, "lower")):
        return None
    info = fn._jit_info
    return None if info.compiler_options_kvs else (info.static_argnums, info.static_argnames)


@NAMES.needed_by("symbolic sizes")
def variables_of(size: Any) -> set[str]:
    """The names of the variables in a symbolic size."""
    return size._get_vars()


@NAMES.needed_by("symbolic sizes")
def evaluated(size: Any, values: Mapping[str, int]) -> int:
    """A symbolic size as an integer, for these values of its variables."""
    return int(size._evaluate(values))
