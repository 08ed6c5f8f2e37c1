"""`gb.amp.autocast` for native JAX code, primitive by primitive.

No result changes its dtype. A product of float32 arrays casts them to half precision, and widens
its result again, which XLA fuses into the next op. So loop carries, branches and custom rules keep
the types that JAX has checked, and a function gives the same dtypes with and without `jit`.

An op that the policy runs in float32 still returns half precision if its operands had that. The
interceptor remembers the float32 value behind such a result, and gives that *unrounded* value to
the ops that follow. So `sqrt((h**2).sum())` is finite although the sum is above 65504.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    jaxprs_in_params,
    set_current_trace,
)

from gradbridge.adapters._contract.events import Site
from gradbridge.adapters._jax import overflow, primitives, private
from gradbridge.adapters._jax.interceptor import (
    SETTINGS,
    JaxInterceptor,
    Params,
    Results,
    Rule,
    Settings,
    WeakArrayMap,
    as_list,
    cached_per_jaxpr,
    is_part_of_jax,
)

T = TypeVar("T")

_FLOAT32 = np.dtype("float32")
_HALVES = frozenset({np.dtype("float16"), np.dtype(jnp.bfloat16)})

# The policy reaches into the jaxprs of these. Other jaxprs, such as a Pallas kernel's, are left.
_HIGHER_ORDER = {"jit", "scan", "while", "cond", "remat2", "closed_call", "eval_jaxpr", "remat_opt"}
_SOLVER = "custom_linear_solve"  # linear algebra, so the products in its jaxprs are not lowered
_CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}

# The ops that take an unrounded value in place of a half-precision one. Predicates do not, so that
# `isfinite(x)` tells the truth about the `x` that leaves the block. Nor do updates of an array,
# which would widen a whole cache for the sake of one row.
_READS_UNROUNDED = frozenset.union(
    *(primitives.ARITHMETIC, primitives.OTHER_ARITHMETIC, primitives.REDUCTIONS),
    *(primitives.REARRANGEMENTS, primitives.SLICES, primitives.JOINS, primitives.SELECTIONS),
    primitives.COLLECTIVES,
)

# Named scopes, used as markers: an op is left alone if its innermost marker is `_DECIDED`. JAX
# carries an op's scopes into jaxprs and through derivatives. So an outer block leaves alone the
# ops, forward and backward, of an inner block, which may have been traced long before.
_UNDECIDED, _DECIDED = "gb_autocast", "gb_decided"


class CastOptions(NamedTuple):
    """All that decides how an interceptor treats an op, and so the key of a rewritten jaxpr."""

    settings: Settings
    lowers_products: bool = True  # False inside a linear solver
    line: str = ""  # the caller's, which `gb.trace` reports for an op with no line of its own


class _Lineage(enum.IntEnum):
    """How a float32 value came from a half-precision one.

    JAX inserts casts that look like the user's, and the lineage tells them apart. `jnp.sum` widens
    a half-precision array, reduces it and casts it back, and that last cast must not overflow.
    """

    CAST = enum.auto()  # by a cast, and perhaps a rearrangement or a slice
    COMPUTED = enum.auto()  # by arithmetic on such a cast
    REDUCED = enum.auto()  # by a reduction of either, and perhaps arithmetic of the reduced size


class _Unrounded:
    """The float32 result behind a half-precision one."""

    def __init__(self, value: jax.Array, dtype: np.dtype, site: Site | None) -> None:
        self.value, self.dtype, self.site = value, dtype, site

    def report(self) -> None:
        """Tell `gb.trace`, once, what the rounding lost. Call it if the rounded value is used."""
        if self.site is not None:
            overflow.report(self.value, self.dtype, self.site)
            self.site = None


def autocasting(settings: Settings) -> contextlib.AbstractContextManager[object]:
    """A block that applies the policy on top of the current trace, or that suspends the policy."""
    if settings.autocast == "suspended":
        return source_info_util.extend_name_stack(_DECIDED)
    return intercepted(CastOptions(settings))


@contextlib.contextmanager
def intercepted(options: CastOptions, kind: "type[Autocasting] | None" = None) -> Iterator[None]:
    trace = (kind or Autocasting)(private.current_trace(), options)
    with source_info_util.extend_name_stack(_UNDECIDED), trace.pushed():
        yield
        if options.settings.watched and private.current_trace() is trace:
            trace.report_escapes()


def is_decided() -> bool:
    """Whether an inner block has dealt with the current op."""
    scopes = str(source_info_util.current_name_stack())
    return scopes.rfind(_DECIDED) > scopes.rfind(_UNDECIDED)


def is_marked(eqn: JaxprEqn) -> bool:
    """Whether the op was traced inside a block."""
    return _DECIDED in str(eqn.source_info.name_stack)


class Autocasting(JaxInterceptor):
    """Casts the operands and the results of each primitive, as the policy says."""

    def __init__(self, parent_trace: private.Trace, options: CastOptions) -> None:
        super().__init__(parent_trace)
        self._options, self._watched = options, options.settings.watched
        self._unrounded = WeakArrayMap[_Unrounded]()  # by the half-precision result
        self._lineages = WeakArrayMap[_Lineage]()  # by the float32 value

    @property
    def options(self) -> CastOptions:
        """How to treat the current op."""
        return self._options

    def is_bypassed(self) -> bool:
        return self.ended or is_decided()

    @contextlib.contextmanager
    def in_parent_trace(self) -> Iterator[None]:
        with super().in_parent_trace(), source_info_util.extend_name_stack(_DECIDED):
            yield

    def release(self) -> None:
        self._unrounded.clear()

    def report_escapes(self) -> None:
        """Report the losses of the rounded results that are still alive as the block ends."""
        with self.in_parent_trace():
            for each in self._unrounded.values():
                each.report()

    def intercept(self, primitive: Primitive, args: Sequence[jax.Array], params: Params) -> Results:
        name, precision = primitive.name, primitives.PRECISION.get(primitive.name)
        if name == "jit" and _is_linear_algebra(params["jaxpr"], args):
            return primitive.bind(*args, **params)
        if name == "jit" and self._is_inlined(params["jaxpr"], args):
            with set_current_trace(self), source_info_util.extend_name_stack(_UNDECIDED):
                closed = params["jaxpr"]
                return jax.core.eval_jaxpr(
                    closed.jaxpr, closed.consts, *args, propagate_source_info=False
                )
        if name == "convert_element_type":
            return self._convert(primitive, args[0], params)
        dtypes = set(map(_dtype, args))
        if halves := dtypes & _HALVES:
            half, *others = halves
            if not others and _FLOAT32 not in dtypes:  # a sort or a product may mix dtypes
                if precision == "full" or (name == "mul" and args[0] is args[1]):  # a square
                    return self._in_float32(primitive, args, params, half)
                if name in _READS_UNROUNDED and any(map(self._unrounded.get, args)):
                    return self._in_float32(primitive, args, params, half)
                if name in primitives.ARITHMETIC and self._watched:
                    return self._in_float32(primitive, args, params, half, rounds=True)
            self._report_rounding(args)
        if precision == "low" and self._is_lowered(args, params):
            return self._in_half(primitive, args, params)
        if name in _HIGHER_ORDER or name == _SOLVER:
            options = self._nested_options(lowers_products=name != _SOLVER)
            params = {key: _rewritten(value, options) for key, value in params.items()}
        results = primitive.bind(*args, **params)
        if self._lineages and name in primitives.MEMORY_BOUND | {"jit"}:
            self._propagate_lineage(name, args, as_list(results))
        return results

    def _is_inlined(self, jaxpr: ClosedJaxpr, args: Sequence[jax.Array]) -> bool:
        """Whether to run a jitted function of JAX's op by op, so that unrounded values enter it."""
        if not is_part_of_jax(jaxpr.jaxpr.debug_info):
            return False
        return _is_affected(jaxpr.jaxpr) or any(map(self._lineages.get, args))

    # Products

    def _is_lowered(self, args: Sequence[jax.Array], params: Params) -> bool:
        """Whether a product runs in half precision and so goes through `_in_half`."""
        operands = args[:2]  # a ragged product has its group sizes after them
        dtypes = set(map(_dtype, operands))
        return (
            self._options.lowers_products
            and params["precision"] is None
            # A set, because `np.dtype("float64") == None` is true.
            and params["preferred_element_type"] in {None, _FLOAT32, *_HALVES}
            and dtypes <= {_FLOAT32, *_HALVES}
            and (_FLOAT32 in dtypes or self._watched)
            # JAX's promotion widens one operand at most. If both were widened, the user did it.
            and not all(self._lineages.get(each) is _Lineage.CAST for each in operands)
        )

    def _in_half(self, primitive: Primitive, args: Sequence[jax.Array], params: Params) -> Results:
        dtypes = [_dtype(each) for each in args[:2]]
        declared = params["preferred_element_type"] or jnp.promote_types(*dtypes)
        op = "convolve" if primitive.name == "conv_general_dilated" else "matmul"
        # Operands that are in half precision already come here only to be watched.
        low = jnp.dtype(self.options.settings.autocast)
        half, rounded_to = (low, low) if _FLOAT32 in dtypes else (None, declared)
        operands = [self._cast(x, half or _dtype(x), "cast") for x in args[:2]]
        if self._watched:  # the same numbers, by way of float32, where an overflow can be seen
            operands = [self._cast(x, _FLOAT32, op) for x in operands]
        params = params | {"preferred_element_type": _dtype(operands[0])}
        result = self._cast(primitive.bind(*operands, *args[2:], **params), rounded_to, op)
        return self._cast(result, declared, op)

    # Half-precision values in float32

    def _in_float32(
        self,
        primitive: Primitive,
        args: Sequence[jax.Array],
        params: Params,
        half: np.dtype,
        *,
        rounds: bool = False,
    ) -> Results:
        """Run an op on widened operands, and return its results in the dtype `half`.

        With `rounds`, later ops get the rounded results, and float32 only serves to detect a loss.
        """
        op = primitive.name
        results = primitive.bind(*(self._widened(each, op) for each in args), **params)
        narrow = self._cast if rounds else self._narrowed
        return jax.tree.map(lambda x: narrow(x, half, op) if x.dtype == _FLOAT32 else x, results)

    def _widened(self, array: jax.Array, op: str) -> jax.Array:
        if unrounded := self._unrounded.get(array):
            return unrounded.value
        return self._cast(array, _FLOAT32, op) if _dtype(array) in _HALVES else array

    def _narrowed(self, array: jax.Array, half: np.dtype, op: str) -> jax.Array:
        """Cast to half precision, and remember the unrounded value."""
        result = jax.lax.convert_element_type(array, half)
        self._unrounded[result] = _Unrounded(array, half, self._site(op) if self._watched else None)
        return result

    def _report_rounding(self, args: Sequence[jax.Array]) -> None:
        for unrounded in filter(None, map(self._unrounded.get, args)):
            unrounded.report()

    # The program's own casts

    def _convert(self, primitive: Primitive, array: jax.Array, params: Params) -> jax.Array:
        source, target = _dtype(array), params["new_dtype"]
        if (
            source == _FLOAT32
            and target in _HALVES
            and self._lineages.get(array) is _Lineage.REDUCED
        ):
            # This is the last step of `jnp.sum`, `jnp.mean` or `jnp.var` in half precision.
            return self._narrowed(array, target, "sum")
        if source in _HALVES and target == _FLOAT32:
            result = primitive.bind(self._widened(array, "cast"), **params)
            self._lineages[result] = _Lineage.CAST
            return result
        self._report_rounding([array])
        if self._watched and all(jnp.issubdtype(x, jnp.floating) for x in (source, target)):
            array = self._cast(array, target, "cast")
        return primitive.bind(array, **params)

    def _propagate_lineage(
        self, name: str, args: Sequence[jax.Array], results: Sequence[jax.Array]
    ) -> None:
        """Give the results of a memory-bound op a lineage, if an operand has one."""
        known = [(lineage, x) for x in args if (lineage := self._lineages.get(x))]
        for result in results if known else ():
            if name in primitives.REDUCTIONS or any(
                lineage is _Lineage.REDUCED and x.size == result.size for lineage, x in known
            ):
                self._lineages[result] = _Lineage.REDUCED
            elif (
                name in primitives.REARRANGEMENTS | primitives.SLICES
                and known[0][0] is _Lineage.CAST
            ):
                self._lineages[result] = _Lineage.CAST
            else:
                self._lineages[result] = _Lineage.COMPUTED

    def _cast(self, array: jax.Array, dtype: np.dtype, op: str) -> jax.Array:
        """A plain cast. `gb.trace` reports what it loses under the name `op`."""
        if _dtype(array) == dtype:
            return array
        if self._watched:
            return overflow.watched_cast(array, dtype, self._site(op))
        return jax.lax.convert_element_type(array, dtype)

    def _site(self, op: str) -> Site:
        return overflow.site_of(op, overflow.line_of_current_op() or self._options.line)

    # Nested jaxprs and custom rules, which JAX may run after the block has ended

    def _nested_options(self, *, lowers_products: bool = True) -> CastOptions:
        """The options for a nested function. "balanced" sees the call as a whole, from outside."""
        return CastOptions(
            self.options.settings._replace(balanced=False, by_task=False),
            self._options.lowers_products and lowers_products,
            self._site("").line if self._watched else "",
        )

    def process_functions(
        self,
        process: Callable[..., T],
        functions: Sequence[Rule],
        args: Sequence[jax.Array],
    ) -> T:
        self._report_rounding(args)
        options = self._nested_options()
        return process(*(private.wrapped(each, _call_intercepted, options) for each in functions))


def _call_intercepted(function: Callable[..., T], options: CastOptions, *args: object) -> T:
    with SETTINGS(options.settings), intercepted(options):
        return function(*args)


def _dtype(array: jax.Array) -> np.dtype:
    return getattr(jax.typeof(array), "dtype", jax.float0)  # a token has none


def _is_linear_algebra(jaxpr: ClosedJaxpr, args: Sequence[jax.Array]) -> bool:
    """Whether this is a function of JAX's `linalg` with no half operand, which is left as it is."""
    function = jaxpr.jaxpr.debug_info
    in_linalg = is_part_of_jax(function) and function.func_filename.endswith("linalg.py")
    return in_linalg and _HALVES.isdisjoint(map(_dtype, args))


@cached_per_jaxpr
def _is_affected(jaxpr: Jaxpr) -> bool:
    """Whether autocast could change what the jaxpr, or a derivative of it, computes."""
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        if (
            any(getattr(x.aval, "dtype", None) in _HALVES for x in (*eqn.invars, *eqn.outvars))
            or (primitives.PRECISION.get(name) == "low" and eqn.params["precision"] is None)
            or (name in _CUSTOM_RULES and not is_part_of_jax(inner[0].debug_info))
            or any(map(_is_affected, inner))
        ):
            return True
    return False


@cached_per_jaxpr
def _rewrites(jaxpr: Jaxpr | ClosedJaxpr) -> dict[CastOptions, Jaxpr | ClosedJaxpr]:
    """The jaxpr's rewritten forms. JAX would compile again if a second call got a new object."""
    return {}


def _rewritten(param: object, options: CastOptions) -> object:
    """A primitive's parameter, with the policy applied to each jaxpr that it holds."""
    if isinstance(param, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in param):
        return getattr(param, "_make", tuple)(_rewritten(each, options) for each in param)
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param
    jaxpr, consts = (param.jaxpr, param.consts) if isinstance(param, ClosedJaxpr) else (param, [])
    if not _is_affected(jaxpr):
        return param
    if options not in (rewrites := _rewrites(param)):
        run = functools.partial(jax.core.eval_jaxpr, jaxpr, consts)
        types = [each.aval for each in jaxpr.invars]
        traced = jax.make_jaxpr(functools.partial(_call_intercepted, run, options))(*types)
        named = traced.jaxpr.replace(debug_info=jaxpr.debug_info)
        closed = isinstance(param, ClosedJaxpr)
        rewrites[options] = traced.replace(jaxpr=named) if closed else named
    return rewrites[options]
