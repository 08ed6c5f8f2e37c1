"""Every private or experimental name of JAX that we use. A test checks that each still exists."""

from typing import Any

import jax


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
