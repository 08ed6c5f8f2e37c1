"""Every private or experimental name of JAX that we use. A test checks that each still exists."""

from typing import Any

import jax
import jax.experimental.buffer_callback
import jax.extend.core


class ForwardingTrace(jax.core.Trace):
    """A trace with no tracers of its own, which leaves everything to the one that it stands for."""

    def __init__(self, parent_trace: Any) -> None:
        super().__init__()
        self.parent_trace, self.requires_low = parent_trace, parent_trace.requires_low
        for name in vars(jax.core.Trace):  # its stubs would hide these from __getattr__
            if name.startswith(("process_", "stage_")) and name != "process_primitive":
                setattr(self, name, getattr(parent_trace, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def process_primitive(self, primitive: Any, args: Any, params: dict[str, Any], /) -> Any:
        return self.parent_trace.process_primitive(primitive, args, params)


def called_name(params: dict[str, Any]) -> str:
    """The name of the function that a `custom_jvp_call` with these parameters calls."""
    return params["call_jaxpr"].jaxpr.debug_info.func_name


def is_transforming(trace: Any) -> bool:
    """Whether the trace belongs to a transformation, and so will be replaced when that ends."""
    return trace is not jax._src.core.eval_trace


def is_computed(array: Any) -> bool:
    """Whether the function being transformed computed the array, rather than being given it."""
    interpreters = jax._src.interpreters
    while isinstance(array, jax.core.Tracer):
        if isinstance(array, interpreters.partial_eval.DynamicJaxprTracer):
            return array.parent is not None
        if isinstance(array, interpreters.ad.LinearizeTracer):
            array = array.tangent
        elif isinstance(array, interpreters.batching.BatchTracer):
            array = array.val
        else:
            return True
    return False


# For `wrap`

Primitive = jax.extend.core.Primitive
Zero = jax.interpreters.ad.Zero
is_undefined = jax.interpreters.ad.is_undefined_primal
buffer_callback = jax.experimental.buffer_callback.buffer_callback
io_callback = jax.experimental.io_callback


def define_rules(primitive: Any, *, jvp: Any, transpose: Any, batch: Any, lower: Any) -> None:
    """`lower` has a JAX function per platform, and under None the one for all others."""
    interpreters = jax.interpreters
    interpreters.ad.primitive_jvps[primitive] = jvp
    interpreters.ad.primitive_transposes[primitive] = transpose
    interpreters.batching.primitive_batchers[primitive] = batch
    for platform, function in lower.items():
        rule = interpreters.mlir.lower_fun(function, multiple_results=True)
        # A cached lowering would keep the index of its callback, which is per program.
        interpreters.mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)


def array_type(shape: Any, dtype: Any, inputs: Any) -> Any:
    """The abstract value of an output that is computed from `inputs`."""
    varying = inputs[0].manual_axis_type
    if not varying.varying:
        return jax.core.ShapedArray(shape, dtype)
    whole = inputs[0].sharding.update(spec=jax.sharding.PartitionSpec())
    return jax.core.ShapedArray(shape, dtype, sharding=whole, manual_axis_type=varying)


def varying_alike(arrays: Any) -> list[Any]:
    """Inside `shard_map`, the arrays marked as differing between the same shards."""
    axes = [jax.typeof(each).manual_axis_type.varying for each in arrays]
    every = frozenset().union(*axes)
    return [
        each if own == every else jax.lax.pcast(each, tuple(every - own), to="varying")
        for each, own in zip(arrays, axes, strict=True)
    ]


def lacks_forward_mode(jaxpr: Any) -> bool:
    """Whether a traced `jvp` holds the placeholder that a `custom_vjp` leaves in it."""
    return jax.extend.core.primitives.custom_lin_p.name in str(jaxpr)


def concrete_value(array: Any) -> Any:
    """The values behind a tracer of an eager derivative, or None if it has none."""
    return array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array


def static_arguments(fn: Any) -> tuple[Any, Any] | None:
    """The positions and names that a jitted function holds static; None if it cannot be nested."""
    if not isinstance(fn, jax.stages.Wrapped) or not hasattr(type(fn), "_cache_size"):
        return None
    info = fn._jit_info
    return None if info.compiler_options_kvs else (info.static_argnums, info.static_argnames)
