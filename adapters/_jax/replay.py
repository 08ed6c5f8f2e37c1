"""The strategy "balanced" for native JAX code: backward redoes the memory-bound ops.

An interceptor notes a recipe for each memory-bound result. What it does with the recipes depends on
where the block stands:

- Inside the function that is differentiated, JAX keeps a value because an op that *reads* it asks
  for it. So each costly reader runs under `jax.checkpoint`, which redoes its operands' recipes.
- Around `jax.grad` in a jitted function, the ops of backward pass through the block. Each is given
  a replay in place of the forward value, which XLA can then free.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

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
    Notes,
    Params,
    Results,
    current_trace,
    is_part_of_jax,
    listed,
    remembered,
)
from gradbridge.adapters._jax.recipes import (
    JaxRecipe,
    Made,
    Op,
    Sources,
    any_traced,
    read_replays,
    with_replays,
)

T = TypeVar("T")

# A residual stream would be redone from its start for every layer. It is stored wherever its
# recipe reads this many times its own bytes, and any value is whose recipe has this many steps.
_MOST_BYTES, _MOST_STEPS = 3, 100
_SMALLEST_SLICE = 1 / 4  # of its source: queries, keys and values are thirds of one product

_LEFT_TO_JAX = {"remat2", "while"}  # one has a policy of its own, and the other has no backward


class _Cost(enum.IntEnum):
    LINEAR = enum.auto()  # memory-bound, and its derivative reads no value
    MEMORY_BOUND = enum.auto()
    COSTLY = enum.auto()


class Replaying(JaxInterceptor):
    def __init__(self, parent_trace: private.Trace, outer: JaxInterceptor | None = None) -> None:
        """It goes on with the recipes of `outer`, the interceptor whose place it takes."""
        super().__init__(parent_trace)
        shared = outer if isinstance(outer, Replaying) else None
        self._is_outermost = shared is None
        self._made: Notes[Made] = Notes() if shared is None else shared._made
        # The sources that backward keeps in any case, so that further recipes get them for nothing.
        self._held: Notes[bool] = Notes() if shared is None else shared._held
        self._replayed: dict[object, object] = {}  # for the ops of backward
        self._depth = len(source_info_util.current_name_stack())

    def release(self) -> None:
        self._replayed.clear()
        if self._is_outermost:
            self._made.clear()

    def _pass(self) -> Literal["forward", "backward"] | None:
        """The present op's pass, if a transformation inside the block has differentiated it."""
        scopes = str(source_info_util.current_name_stack()[self._depth :])
        return "backward" if "transpose(" in scopes else "forward" if "jvp(" in scopes else None

    def intercept(self, primitive: Primitive, args: Sequence[jax.Array], params: Params) -> Results:
        op = functools.partial(primitive.bind, **params)
        if self._pass() == "backward":
            return op(*with_replays(args, self._made_among(args), self._replayed))
        if (cost := _cost(primitive, params)) is not _Cost.COSTLY:
            results = self._record(op, args, cost, is_slice=_is_slice(primitive, params))
            return results if primitive.multiple_results else results[0]
        made, args = self._made_among(args), self._read(args)
        has_body = any(True for _ in jaxprs_in_params(params))
        if self._pass() or not (made or has_body) or not any_traced(args):
            return op(*args)
        if primitive.name in _LEFT_TO_JAX or _has_effects(primitive, args, params):
            return op(*args)
        return read_replays(op, args, made, _is_worth_storing)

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
        if self.ended or self._pass() == "backward" or not is_part_of_jax(fun.debug_info):
            return super().process_custom_jvp_call(primitive, fun, jvp, args, **params)
        with self.below():
            call = functools.partial(primitive.bind, subfuns=(fun, jvp), **params)
            closed = jax.make_jaxpr(call)(*args)
            if _cost_of_body(closed.jaxpr) is _Cost.COSTLY or any_traced(closed.consts):
                results = jaxpr_as_fun(closed)(*self._read(args))
            else:
                results = self._record(jaxpr_as_fun(closed), args, _Cost.MEMORY_BOUND)
        private.forget_run(jvp)
        return results

    def process_functions(
        self, process: Callable[..., T], functions: Sequence[object], args: Sequence[jax.Array]
    ) -> T:
        return process(*functions, args=self._read(args))

    def _record(
        self, op: Op, args: Sequence[jax.Array], cost: _Cost, *, is_slice: bool = False
    ) -> list[jax.Array]:
        """Run a memory-bound op, and note its recipe unless storing its results takes less."""
        recipe = JaxRecipe(op, args, self._made_among(args), is_linear=cost is _Cost.LINEAR)
        results = listed(op(*args))
        if cost is not _Cost.LINEAR:
            self._hold(recipe.sources)
        computed = list(filter(private.is_computed, recipe.sources.values()))  # weights are free
        added = sum(_nbytes(each) for each in computed if not self._held.get(each))
        nbytes, given = sum(map(_nbytes, results)), max(map(_nbytes, args), default=0)
        if (
            added > (nbytes / _SMALLEST_SLICE if is_slice else nbytes)
            or sum(map(_nbytes, computed)) > _MOST_BYTES * max(nbytes, given)
            or len(recipe.step.ancestors) >= _MOST_STEPS
            or (jnp.size(results[0]) == 1 and given > nbytes)  # a loss, which no costly op may read
        ):
            return results if self._pass() else recipe.carriers() or results
        for position, result in enumerate(results):
            if id(result) not in recipe.sources:  # or the note would keep its own array alive
                self._made[result] = Made(recipe, position)
        return results

    def _made_among(self, args: Sequence[jax.Array]) -> dict[int, Made]:
        return {at: made for at, each in enumerate(args) if (made := self._made.get(each))}

    def _read(self, args: Sequence[jax.Array]) -> list[jax.Array]:
        """A costly op's arguments, as arrays whose gradients need only their recipes' sources."""
        carriers = list(args)
        for at, (recipe, position) in self._made_among(args).items():
            self._hold(recipe.sources)
            if not self._pass() and (found := recipe.carriers()):
                carriers[at] = found[position]
        return carriers

    def _hold(self, sources: Sources) -> None:
        for array in sources.values():
            self._held[array] = True


def cast(array: jax.Array, dtype: NativeDType) -> jax.Array:
    """`array.astype(dtype)`, which also brings a block that is around `jax.grad` inside it."""
    trace = current_trace()
    is_outside = private.is_transforming(trace) and not isinstance(trace, JaxInterceptor)
    if SETTINGS.value.balanced and is_outside:
        # There is nothing to undo: the transformation puts back the trace that it found.
        set_current_trace(Replaying(trace)).__enter__()
    return array.astype(dtype)


def _is_worth_storing(primitive: Primitive, *types: jax.core.ShapedArray, **params: Any) -> bool:
    return _cost(primitive, params) is _Cost.COSTLY


def _cost(primitive: Primitive, params: Params) -> _Cost:
    if primitive.name in ("jit", "custom_jvp_call"):
        return _cost_of_body(next(jaxprs_in_params(params)))
    if primitive.name in primitives.LINEAR:
        return _Cost.LINEAR
    return _Cost.MEMORY_BOUND if primitive.name in primitives.MEMORY_BOUND else _Cost.COSTLY


@remembered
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
