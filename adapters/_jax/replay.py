"""Casts of native JAX arrays that backward redoes instead of keeping.

JAX keeps a cast because an op that *reads* it asks for it, so the readers are what must change. A
thin trace runs each of them under `jax.checkpoint`, with the cast redone inside.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, primitives, set_current_trace, take_current_trace

from gradbridge.adapters._contract.types import NativeDType
from gradbridge.adapters._jax import private

_replaying = jax.make_user_context(False)  # part of jit's cache key, unlike a flag of our own
balanced = functools.partial(_replaying, True)
none = functools.partial(_replaying, False)

# They only rearrange their operand. Keeping their result would be keeping the cast after all.
_REARRANGEMENTS = (primitives.transpose_p, primitives.reshape_p, primitives.squeeze_p)


class _CastChain(NamedTuple):
    source: Any
    steps: tuple[Callable[[Any], Any], ...] = ()


_recipes: dict[int, _CastChain] = {}  # by the id of a live array


def cast(array: jax.Array, dtype: NativeDType) -> jax.Array:
    """`array.astype(dtype)`, which under "balanced" is not kept where its source is cheaper."""
    if not _replaying.value:
        return array.astype(dtype)
    with take_current_trace() as trace:
        pass
    if not private.is_transforming(trace):
        return array.astype(dtype)
    if not isinstance(trace, _Readers):
        # The block may be outside of jax.grad, so this is the first chance to get inside. There is
        # nothing to undo: the transformation puts back the trace that it found.
        trace = _Readers(trace)
        set_current_trace(trace).__enter__()
    with set_current_trace(trace.parent_trace):
        result = array.astype(dtype)
    source, steps = _recipes.get(id(array)) or _CastChain(array)
    cheaper = source.dtype.itemsize < result.dtype.itemsize or not private.is_computed(source)
    if cheaper and jnp.issubdtype(result.dtype, jnp.inexact):
        _remember(result, _CastChain(source, (*steps, lambda value: value.astype(dtype))))
    return result


def _remember(array: jax.Array, recipe: _CastChain) -> None:
    if id(array) not in _recipes and array is not recipe.source:
        _recipes[id(array)] = recipe
        weakref.finalize(array, _recipes.pop, id(array))


class _Readers(private.Forwarding, private.Trace):
    def process_primitive(self, primitive: Primitive, args: Any, params: dict[str, Any], /) -> Any:
        recipes = {at: _recipes[id(each)] for at, each in enumerate(args) if id(each) in _recipes}
        if not recipes or _has_effects(primitive, args, params):
            return super().process_primitive(primitive, args, params)
        op = functools.partial(primitive.bind, **params)
        with set_current_trace(self.parent_trace):
            if primitive not in _REARRANGEMENTS:
                return _checkpointed(op, args, recipes)
            result = op(*args)
        _remember(result, recipes[0]._replace(steps=(*recipes[0].steps, op)))
        return result


def _has_effects(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> bool:
    try:
        return bool(primitive.abstract_eval(*map(jax.typeof, args), **params)[1])
    except NotImplementedError:  # it cannot be traced, so it cannot be checkpointed either
        return True


def _checkpointed(
    op: Callable[..., Any], args: Sequence[Any], recipes: dict[int, _CastChain]
) -> Any:
    """`op(*args)`, whose backward keeps the sources of these arguments in their place."""
    steps = {at: recipe.steps for at, recipe in recipes.items()}

    @jax.custom_jvp  # only to make the steps one op, which the policy knows by this name
    def gradbridge_replay(sources: dict[int, Any]) -> dict[int, Any]:
        return {at: functools.reduce(lambda x, f: f(x), steps[at], sources[at]) for at in steps}

    @jax.custom_jvp
    def swap(args: Sequence[Any], sources: dict[int, Any]) -> dict[int, Any]:
        return {at: args[at] for at in steps}

    # Gradients still flow through the first cast, so that they are summed in the same dtype and
    # order. Taking every argument makes this rule run even where the cast has no tangent.
    def swap_jvp(primals: Any, tangents: jax.Array) -> Any:
        return gradbridge_replay(primals[1]), swap.fun(*tangents)

    gradbridge_replay.defjvp(functools.partial(jax.jvp, gradbridge_replay.fun))
    swap.defjvp(swap_jvp, symbolic_zeros=True)

    def read(args: Sequence[Any], sources: dict[int, Any]) -> Any:
        swapped = swap(args, sources)
        return op(*(swapped.get(at, each) for at, each in enumerate(args)))

    sources = {at: recipe.source for at, recipe in recipes.items()}
    return jax.checkpoint(read, policy=_may_keep)(args, sources)


def _may_keep(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    if primitive is primitives.custom_jvp_call_p:
        return private.called_name(params) != "gradbridge_replay"
    return primitive not in _REARRANGEMENTS
