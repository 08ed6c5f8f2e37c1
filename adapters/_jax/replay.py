"""The strategy "balanced" for native JAX code: backward redoes the memory-bound ops.

An interceptor records a recipe (`recipes.py`) for each memory-bound result. How the recipes are
used depends on where the block stands:

- Inside the function that is differentiated, JAX keeps a value because an op that *reads* it asks
  for it. So each costly reader runs under `jax.checkpoint`, which redoes its operands' recipes.
- Around `jax.grad` in a jitted function, the ops of backward pass through the block. Each is given
  a replay in place of the forward value, which XLA can then free.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import linear_util, source_info_util
from jax.extend.core import (
    Jaxpr,
    Primitive,
    jaxpr_as_fun,
    jaxprs_in_params,
    set_current_trace,
)

from gradbridge.adapters._contract.types import NativeDType
from gradbridge.adapters._jax import primitives, private
from gradbridge.adapters._jax.interceptor import (
    SETTINGS,
    JaxInterceptor,
    Params,
    Results,
    Rule,
    WeakArrayMap,
    as_list,
    cached_per_jaxpr,
    is_part_of_jax,
)
from gradbridge.adapters._jax.recipes import (
    JaxRecipe,
    Op,
    RecipeOutput,
    Recomputation,
    Replayable,
    Sources,
    any_traced,
    call_storing_sources,
    replayed_arguments,
)

T = TypeVar("T")

# Without limits, a residual stream would be recomputed from its start for every layer. So a value
# is stored if its recipe's sources are so many times its size, or if the recipe has so many calls.
_MAX_SOURCE_RATIO, _MAX_CALLS = 3, 100
# A slice keeps its whole source alive. That is worth it for queries, keys and values, which are
# thirds of one product, but not for a smaller fraction than this.
_SMALLEST_SLICE = 1 / 4

_LEFT_TO_JAX = {"remat2", "while"}  # `jax.checkpoint` has its own policy; `while` has no backward


class _Cost(enum.IntEnum):
    LINEAR = enum.auto()  # memory-bound, and its derivative reads no value
    MEMORY_BOUND = enum.auto()
    COSTLY = enum.auto()


class Replaying(JaxInterceptor):
    """Records recipes for memory-bound results, and makes backward use them."""

    def __init__(self, parent_trace: private.Trace, outer: JaxInterceptor | None = None) -> None:
        """`outer` is the interceptor of an enclosing block, whose recipes this one shares."""
        super().__init__(parent_trace)
        shared = outer if isinstance(outer, Replaying) else None
        self._is_outermost = shared is None
        self._recipes: WeakArrayMap[RecipeOutput] = (
            WeakArrayMap() if shared is None else shared._recipes
        )
        # The sources that backward stores in any case, which cost a further recipe nothing.
        self._stored: WeakArrayMap[bool] = WeakArrayMap() if shared is None else shared._stored
        self._backward = Recomputation()  # for the ops of backward
        self._depth = len(source_info_util.current_name_stack())

    def release(self) -> None:
        self._backward = Recomputation()
        if self._is_outermost:
            self._recipes.clear()

    def _direction(self) -> Literal["forward", "backward"] | None:
        """The current op's pass, if a transformation inside the block has differentiated it."""
        scopes = str(source_info_util.current_name_stack()[self._depth :])
        return "backward" if "transpose(" in scopes else "forward" if "jvp(" in scopes else None

    def intercept(self, primitive: Primitive, args: Sequence[jax.Array], params: Params) -> Results:
        op = functools.partial(primitive.bind, **params)
        if self._direction() == "backward":
            return op(*replayed_arguments(args, self._replayable_among(args), self._backward))
        if (cost := _cost(primitive, params)) is not _Cost.COSTLY:
            results = self._record(op, args, cost, is_slice=_is_slice(primitive, params))
            return results if primitive.multiple_results else results[0]
        replayable, args = self._replayable_among(args), self._checkpointed_operands(args)
        has_body = any(True for _ in jaxprs_in_params(params))
        if self._direction() or not (replayable or has_body) or not any_traced(args):
            return op(*args)
        if primitive.name in _LEFT_TO_JAX or _has_effects(primitive, args, params):
            return op(*args)
        return call_storing_sources(op, args, replayable, _is_worth_storing)

    def process_custom_jvp_call(
        self,
        primitive: Primitive,
        fun: linear_util.WrappedFun,
        jvp: linear_util.WrappedFun,
        args: Sequence[jax.Array],
        /,
        **params: object,
    ) -> Results:
        """JAX's own functions with custom rules, such as `relu`, can be traced, and so redone."""
        if self.ended or self._direction() == "backward" or not is_part_of_jax(fun.debug_info):
            return super().process_custom_jvp_call(primitive, fun, jvp, args, **params)
        with self.in_parent_trace():
            call = functools.partial(primitive.bind, subfuns=(fun, jvp), **params)
            closed = jax.make_jaxpr(call)(*args)
            if _cost_of_body(closed.jaxpr) is _Cost.COSTLY or any_traced(closed.consts):
                results = jaxpr_as_fun(closed)(*self._checkpointed_operands(args))
            else:
                results = self._record(jaxpr_as_fun(closed), args, _Cost.MEMORY_BOUND)
        private.forget_run(jvp)
        return results

    def process_functions(
        self, process: Callable[..., T], functions: Sequence[Rule], args: Sequence[jax.Array]
    ) -> T:
        return process(*functions, args=self._checkpointed_operands(args))

    def _record(
        self, op: Op, args: Sequence[jax.Array], cost: _Cost, *, is_slice: bool = False
    ) -> list[jax.Array]:
        """Run a memory-bound op, and record its recipe unless storing its results takes less."""
        recipe = JaxRecipe(op, args, self._replayable_among(args), is_linear=cost is _Cost.LINEAR)
        results = as_list(op(*args))
        if cost is not _Cost.LINEAR:
            self._mark_stored(recipe.sources)
        # Weights and other arguments stay in memory anyway, so only computed sources count.
        computed = list(filter(private.is_computed, recipe.sources.values()))
        newly_stored = sum(_nbytes(each) for each in computed if not self._stored.get(each))
        result_bytes, operand_bytes = sum(map(_nbytes, results)), max(map(_nbytes, args), default=0)
        # Perhaps no costly op reads a loss, and then nothing else would checkpoint its recipe.
        may_be_loss = jnp.size(results[0]) == 1 and operand_bytes > result_bytes
        if (
            newly_stored > (result_bytes / _SMALLEST_SLICE if is_slice else result_bytes)
            or sum(map(_nbytes, computed)) > _MAX_SOURCE_RATIO * max(result_bytes, operand_bytes)
            or len(recipe.call.ancestors) >= _MAX_CALLS
            or may_be_loss
        ):
            return results if self._direction() else recipe.checkpointed_results() or results
        for position, result in enumerate(results):
            if id(result) not in recipe.sources:  # or the entry would keep its own key alive
                self._recipes[result] = RecipeOutput(recipe, position)
        return results

    def _replayable_among(self, args: Sequence[jax.Array]) -> Replayable:
        return {at: found for at, each in enumerate(args) if (found := self._recipes.get(each))}

    def _checkpointed_operands(self, args: Sequence[jax.Array]) -> list[jax.Array]:
        """A costly op's arguments, as arrays whose gradients need only their recipes' sources."""
        operands = list(args)
        for at, (recipe, position) in self._replayable_among(args).items():
            self._mark_stored(recipe.sources)
            if not self._direction() and (found := recipe.checkpointed_results()):
                operands[at] = found[position]
        return operands

    def _mark_stored(self, sources: Sources) -> None:
        for array in sources.values():
            self._stored[array] = True


def cast(array: jax.Array, dtype: NativeDType) -> jax.Array:
    """`array.astype(dtype)`, for a precision bridge.

    If "balanced" is around `jax.grad` or `jit`, its interceptor lies below that transformation's
    trace and cannot choose the residuals. So this pushes another, for the rest of the function.
    """
    trace = private.current_trace()
    is_outside = private.is_transforming(trace) and not isinstance(trace, JaxInterceptor)
    if SETTINGS.value.balanced and is_outside:
        # There is nothing to undo: the transformation puts back the trace that it found.
        set_current_trace(Replaying(trace)).__enter__()
    return array.astype(dtype)


def _is_worth_storing(primitive: Primitive, *types: jax.core.ShapedArray, **params: object) -> bool:
    return _cost(primitive, params) is _Cost.COSTLY


def _cost(primitive: Primitive, params: Params) -> _Cost:
    if primitive.name in ("jit", "custom_jvp_call"):
        return _cost_of_body(next(jaxprs_in_params(params)))
    if primitive.name in primitives.LINEAR:
        return _Cost.LINEAR
    return _Cost.MEMORY_BOUND if primitive.name in primitives.MEMORY_BOUND else _Cost.COSTLY


@cached_per_jaxpr
def _cost_of_body(jaxpr: Jaxpr) -> _Cost:
    if not jaxpr.outvars:
        return _Cost.COSTLY
    return max((_cost(eqn.primitive, eqn.params) for eqn in jaxpr.eqns), default=_Cost.LINEAR)


def _is_slice(primitive: Primitive, params: Params) -> bool:
    inner = (eqn.primitive for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns)
    return any(each.name in primitives.SLICES for each in (primitive, *inner))


def _has_effects(primitive: Primitive, args: Sequence[jax.Array], params: Params) -> bool:
    try:
        return bool(primitive.abstract_eval(*map(jax.typeof, args), **params)[1])
    except NotImplementedError:  # it cannot be traced, so it cannot be checkpointed either
        return True


def _nbytes(array: jax.Array) -> int:
    return jnp.size(array) * jax.typeof(array).dtype.itemsize
