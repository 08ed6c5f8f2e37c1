"""A JAX trace that has no tracers: it sees each primitive, and hands it on to the trace below.

JAX keeps a stack of traces, one for each transformation. A block pushes an interceptor on that
stack. So a block inside `jax.grad` sees the user's ops before they are differentiated, and a block
around `jax.grad` sees the ops of both passes afterwards. `jit`, `scan` and their kin trace their
functions apart from the stack, and an interceptor sees each as one primitive that holds a jaxpr.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import jax
from jax.extend.core import DebugInfo, Primitive, set_current_trace, take_current_trace

from gradbridge.adapters._jax import private

T = TypeVar("T")
Params: TypeAlias = dict[str, Any]  # a primitive's static parameters
Results: TypeAlias = jax.Array | Sequence[jax.Array]  # a sequence if it has `multiple_results`


class Settings(NamedTuple):
    """What the enclosing blocks ask of JAX."""

    autocast: str | None = None  # a half dtype, or "suspended"
    balanced: bool = False
    watched: bool = False  # by `gb.trace`


SETTINGS = jax.make_user_context(Settings())  # part of jit's cache key, unlike a flag of our own

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


class JaxInterceptor(private.Forwarding, private.Trace):
    def __init__(self, parent_trace: private.Trace) -> None:
        super().__init__(parent_trace)
        self.ended = False

    def process_primitive(
        self, primitive: Primitive, args: Sequence[jax.Array], params: Params, /
    ) -> Results:
        is_bypassed = self.is_bypassed()
        with self.below():
            if is_bypassed:
                return primitive.bind(*args, **params)
            return self.intercept(primitive, args, params)

    def intercept(self, primitive: Primitive, args: Sequence[jax.Array], params: Params) -> Results:
        """The primitive's results. The ops that this method runs go to the trace below."""
        raise NotImplementedError

    def process_functions(
        self, process: Callable[..., T], functions: Sequence[Any], args: Sequence[jax.Array]
    ) -> T:
        """The results of a call that holds Python functions: custom rules, or a `shard_map`.

        `process(*functions, args=args)` hands the call to the trace below.
        """
        raise NotImplementedError

    def _process_call(
        self, method: str, primitive: Primitive, /, *operands: Any, **params: object
    ) -> Results:
        """JAX passes the functions, then the arguments, and for a plain call a dict."""
        at = -2 if isinstance(operands[-1], dict) else -1
        functions, args, rest = operands[:at], operands[at], operands[at:][1:]

        def process(*functions: object, args: Sequence[jax.Array] = args) -> Results:
            with take_current_trace():  # as `Primitive.bind` does
                return getattr(self.parent_trace, method)(
                    primitive, *functions, args, *rest, **params
                )

        is_bypassed = self.is_bypassed()
        with self.below():
            if is_bypassed:
                return process(*functions)
            return self.process_functions(process, functions, args)

    process_call = functools.partialmethod(_process_call, "process_call")
    process_custom_jvp_call = functools.partialmethod(_process_call, "process_custom_jvp_call")
    process_custom_vjp_call = functools.partialmethod(_process_call, "process_custom_vjp_call")
    process_shard_map = functools.partialmethod(_process_call, "process_shard_map")

    @contextmanager
    def pushed(self) -> Iterator[Self]:
        """A block in which this is the present trace."""
        try:
            with set_current_trace(self):
                yield self
        finally:
            self.ended = True  # JAX may still hold it, as the parent of a trace that was left open
            self.release()

    def release(self) -> None:
        """Drop the arrays that were noted."""

    @contextmanager
    def below(self) -> Iterator[None]:
        # With the block's settings in force, a jitted function that a rule or a callback calls
        # down here would leave an unchanged program in jit's cache, under the block's key.
        with set_current_trace(self.parent_trace), SETTINGS(Settings()):
            yield

    def is_bypassed(self) -> bool:
        """Whether the present op is to be handed on as it is."""
        return self.ended


def current_trace() -> private.Trace:
    with take_current_trace() as trace:
        return trace


def is_part_of_jax(function: DebugInfo) -> bool:
    """Whether JAX defines the function, as it does the jitted ones that make up `jax.numpy`."""
    return (function.func_filename or "").startswith(_JAX_FOLDER)


def listed(results: Results) -> list[jax.Array]:
    return list(results) if isinstance(results, list | tuple) else [results]


def remembered(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a jaxpr, for as long as the jaxpr lives."""
    cache: weakref.WeakKeyDictionary[Any, T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(jaxpr: Any) -> T:
        if jaxpr not in cache:
            cache[jaxpr] = function(jaxpr)
        return cache[jaxpr]

    return cached


class Notes(Generic[T]):
    """A note on each of some arrays, by identity. A note is dropped when its array is."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[jax.Array], T]] = {}

    def __setitem__(self, array: jax.Array, note: T) -> None:
        if isinstance(array, jax.Array):  # JAX also passes Python scalars to primitives
            forget = functools.partial(self._notes.pop, id(array))
            self._notes[id(array)] = weakref.ref(array, forget), note

    def get(self, array: jax.Array) -> T | None:
        found = self._notes.get(id(array))
        return None if found is None else found[1]

    def __bool__(self) -> bool:
        return bool(self._notes)

    def values(self) -> list[T]:
        return [note for _, note in list(self._notes.values())]

    def clear(self) -> None:
        self._notes.clear()
