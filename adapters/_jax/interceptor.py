"""A JAX trace that has no tracers: it sees each primitive, and passes it on to its parent trace.

JAX keeps a stack of traces, one for each transformation. A block pushes an interceptor on that
stack. So a block inside `jax.grad` sees the user's ops before they are differentiated, and a block
around `jax.grad` sees the ops of both passes afterwards. `jit`, `scan`, `cond` and the like trace
their functions on a fresh stack, so an interceptor sees each as one primitive that holds a jaxpr.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import jax
from jax.extend import linear_util
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    Primitive,
    set_current_trace,
    take_current_trace,
)

from gradbridge.adapters._jax import private

T = TypeVar("T")
J = TypeVar("J", bound=Jaxpr | ClosedJaxpr)
Rule: TypeAlias = Callable[..., object] | linear_util.WrappedFun  # a function that a call holds
Params: TypeAlias = dict[str, Any]  # a primitive's static parameters
Results: TypeAlias = jax.Array | Sequence[jax.Array]  # a sequence if it has `multiple_results`


class Settings(NamedTuple):
    """What the enclosing blocks ask of JAX."""

    autocast: str | None = None  # "float16", "bfloat16" or "suspended"
    balanced: bool = False  # `gb.checkpointing("balanced")` is on
    watched: bool = False  # `gb.trace` is on, so casts report the values that they lose
    by_task: bool = False  # the block is in an event loop, so other tasks may run under it


# A user context is part of jit's cache key, so a function is compiled once for each setting.
SETTINGS = jax.make_user_context(Settings())

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


class JaxInterceptor(private.Forwarding, private.Trace):
    """The base of autocast and "balanced", which define `intercept` and `process_functions`."""

    def __init__(self, parent_trace: private.Trace) -> None:
        super().__init__(parent_trace)
        self.ended = False

    def process_primitive(
        self, primitive: Primitive, args: Sequence[jax.Array], params: Params, /
    ) -> Results:
        is_bypassed = self.is_bypassed()
        with self.in_parent_trace():
            if is_bypassed:
                return primitive.bind(*args, **params)
            return self.intercept(primitive, args, params)

    def intercept(self, primitive: Primitive, args: Sequence[jax.Array], params: Params) -> Results:
        """Compute the primitive's results. The ops that this method runs go to the parent trace."""
        raise NotImplementedError

    def process_functions(
        self, process: Callable[..., T], functions: Sequence[Rule], args: Sequence[jax.Array]
    ) -> T:
        """Compute a call that holds Python functions: custom rules, or a `shard_map`.

        `process(*functions, args=args)` passes the call on to the parent trace.
        """
        raise NotImplementedError

    def _process_call(
        self, method: str, primitive: Primitive, /, *operands: Any, **params: object
    ) -> Results:
        """`operands` are the functions, the list of arguments and, for a plain call, a dict."""
        at = -2 if isinstance(operands[-1], dict) else -1
        functions, args, rest = operands[:at], operands[at], operands[at:][1:]

        def process(*functions: Rule, args: Sequence[jax.Array] = args) -> Results:
            with take_current_trace():  # as `Primitive.bind` does
                return getattr(self.parent_trace, method)(
                    primitive, *functions, args, *rest, **params
                )

        is_bypassed = self.is_bypassed()
        with self.in_parent_trace():
            if is_bypassed:
                return process(*functions)
            return self.process_functions(process, functions, args)

    process_call = functools.partialmethod(_process_call, "process_call")
    process_custom_jvp_call = functools.partialmethod(_process_call, "process_custom_jvp_call")
    process_custom_vjp_call = functools.partialmethod(_process_call, "process_custom_vjp_call")
    process_shard_map = functools.partialmethod(_process_call, "process_shard_map")

    @contextmanager
    def pushed(self) -> Iterator[Self]:
        """Make this interceptor the current trace for a block, and end it afterwards."""
        try:
            with set_current_trace(self):
                yield self
        finally:
            self.ended = True  # JAX may still hold it, as the parent of a trace that was left open
            self.release()

    def release(self) -> None:
        """Drop all references to arrays, because the block has ended."""

    @contextmanager
    def in_parent_trace(self) -> Iterator[None]:
        """A block whose ops go straight to the parent trace, under default settings.

        A callback or a custom rule may call a jitted function here, which is not intercepted. Under
        the block's settings, jit would cache that float32 program as the autocast one.
        """
        with set_current_trace(self.parent_trace), SETTINGS(Settings()):
            yield

    def is_bypassed(self) -> bool:
        """Whether the current op is passed on unchanged."""
        return self.ended


def is_part_of_jax(function: DebugInfo) -> bool:
    """Whether JAX defines the function, as it does the jitted ones that make up `jax.numpy`."""
    return (function.func_filename or "").startswith(_JAX_FOLDER)


def as_list(results: Results) -> list[jax.Array]:
    return list(results) if isinstance(results, list | tuple) else [results]


def cached_per_jaxpr(function: Callable[[J], T]) -> Callable[[J], T]:
    """Cache a function of a jaxpr, for as long as the jaxpr lives."""
    cache: weakref.WeakKeyDictionary[J, T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(jaxpr: J) -> T:
        if jaxpr not in cache:
            cache[jaxpr] = function(jaxpr)
        return cache[jaxpr]

    return cached


class WeakArrayMap(Generic[T]):
    """A weak dictionary whose keys are arrays. They have no hash, so it goes by identity."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[jax.Array], T]] = {}

    def __setitem__(self, array: jax.Array, value: T) -> None:
        if isinstance(array, jax.Array):  # JAX also passes Python scalars to primitives
            forget = functools.partial(self._entries.pop, id(array))
            self._entries[id(array)] = weakref.ref(array, forget), value

    def get(self, array: jax.Array) -> T | None:
        entry = self._entries.get(id(array))
        return None if entry is None else entry[1]

    def __bool__(self) -> bool:
        return bool(self._entries)

    def values(self) -> list[T]:
        return [value for _, value in list(self._entries.values())]

    def clear(self) -> None:
        self._entries.clear()
