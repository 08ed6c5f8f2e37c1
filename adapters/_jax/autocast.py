"""`gb.amp.autocast` for native JAX code, primitive by primitive.

No result changes its dtype. A product of float32 arrays casts them to half precision, and widens
its result again, which XLA fuses into the next op. So loop carries, branches and custom rules keep
the types that JAX has checked, and a function gives the same dtypes with and without `jit`.

An op that the policy runs in float32 returns half precision if it was given that. Its unrounded
result is noted, and the arithmetic that follows reads that instead. So a norm does not overflow.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxprs_in_params, set_current_trace

from gradbridge.adapters._contract.events import Site
from gradbridge.adapters._jax import overflow, primitives, private
from gradbridge.adapters._jax.interceptor import (
    SETTINGS,
    JaxInterceptor,
    Notes,
    Params,
    Results,
    Settings,
    current_trace,
    is_part_of_jax,
    listed,
    remembered,
)

T = TypeVar("T")

_FULL = np.dtype("float32")
_HALVES = frozenset({np.dtype("float16"), np.dtype(jnp.bfloat16)})

# Their jaxprs are the user's code. Those of other primitives, such as a Pallas kernel's, are not.
_HIGHER_ORDER = {"jit", "scan", "while", "cond", "remat2", "closed_call", "eval_jaxpr", "remat_opt"}
_SOLVER = "custom_linear_solve"  # linear algebra, so the products in its jaxprs are not lowered
_CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}
_READS_UNROUNDED = primitives.ARITHMETIC | primitives.REARRANGEMENTS | primitives.REDUCTIONS

# Two named scopes, of which the innermost says whether an op's precision has been decided. JAX
# carries an op's scopes into jaxprs and through derivatives. So an outer block leaves alone the
# ops, forward and backward, of an inner block, which may have been traced long before.
_OPEN, _DECIDED = "gb_autocast", "gb_decided"


class _Scheme(NamedTuple):
    settings: Settings
    lowers_products: bool = True
    line: str = ""  # the caller's, for `gb.trace` to blame if a jaxpr has no line of the user's


class _Lineage(enum.IntEnum):
    """How a float32 value came from a half-precision one."""

    CAST = enum.auto()  # by a cast, and perhaps a rearrangement
    COMPUTED = enum.auto()  # by arithmetic on such a cast
    REDUCED = enum.auto()  # by a reduction of either, and perhaps arithmetic of the reduced size


class _Unrounded:
    """The float32 result behind a half-precision one."""

    def __init__(self, value: jax.Array, dtype: np.dtype, site: Site | None) -> None:
        self.value, self.dtype, self.site = value, dtype, site

    def report(self) -> None:
        """The rounded result is read, so `gb.trace` is told once what the rounding lost."""
        if self.site is not None:
            overflow.report(self.value, self.dtype, self.site)
            self.site = None


def autocasting(settings: Settings) -> contextlib.AbstractContextManager[object]:
    """A block that applies the policy on top of the present trace, or that suspends it."""
    if settings.autocast == "suspended":
        return source_info_util.extend_name_stack(_DECIDED)
    return _intercepted(_Scheme(settings))


@contextlib.contextmanager
def _intercepted(scheme: _Scheme) -> Iterator[None]:
    trace = Autocasting(current_trace(), scheme)
    with source_info_util.extend_name_stack(_OPEN), trace.pushed():
        yield
        if scheme.settings.watched and current_trace() is trace:
            trace.report_escapes()


class Autocasting(JaxInterceptor):
    def __init__(self, parent_trace: private.Trace, scheme: _Scheme) -> None:
        super().__init__(parent_trace)
        self._scheme, self._half = scheme, jnp.dtype(scheme.settings.autocast)
        self._watched = scheme.settings.watched
        self._unrounded, self._origins = Notes[_Unrounded](), Notes[_Lineage]()

    def is_bypassed(self) -> bool:
        scopes = str(source_info_util.current_name_stack())
        return self.ended or scopes.rfind(_DECIDED) > scopes.rfind(_OPEN)

    @contextlib.contextmanager
    def below(self) -> Iterator[None]:
        with super().below(), source_info_util.extend_name_stack(_DECIDED):
            yield

    def release(self) -> None:
        self._unrounded.clear()

    def report_escapes(self) -> None:
        """The rounded results that outlive the block will be read as they are."""
        with self.below():
            for each in self._unrounded.values():
                each.report()

    def intercept(self, primitive: Primitive, args: Sequence[jax.Array], params: Params) -> Results:
        name, precision = primitive.name, primitives.PRECISION.get(primitive.name)
        if name == "jit" and _is_linear_algebra(params["jaxpr"], args):
            return primitive.bind(*args, **params)
        if name == "jit" and self._is_inlined(params["jaxpr"], args):
            with set_current_trace(self), source_info_util.extend_name_stack(_OPEN):
                closed = params["jaxpr"]
                return jax.core.eval_jaxpr(
                    closed.jaxpr, closed.consts, *args, propagate_source_info=False
                )
        if name == "convert_element_type":
            return self._convert(primitive, args[0], params)
        if half := _HALVES.intersection(map(_dtype, args)):
            if precision == "full" or (name == "mul" and args[0] is args[1]):
                return self._in_float32(primitive, args, params, *half)
            if name in _READS_UNROUNDED and any(map(self._unrounded.get, args)):
                return self._in_float32(primitive, args, params, *half)
            if name in primitives.ARITHMETIC and self._watched:
                return self._in_float32(primitive, args, params, *half, rounds=True)
            self._read_rounded(args)
        if precision == "low" and self._is_lowered(args, params):
            return self._in_half(primitive, args, params)
        if name in _HIGHER_ORDER or name == _SOLVER:
            scheme = self._inner_scheme(lowers_products=name != _SOLVER)
            params = {key: _rewritten(value, scheme) for key, value in params.items()}
        results = primitive.bind(*args, **params)
        if self._origins and name in primitives.MEMORY_BOUND | {"jit"}:
            self._pass_origin_on(name, args, listed(results))
        return results

    def _is_inlined(self, jaxpr: ClosedJaxpr, args: Sequence[jax.Array]) -> bool:
        """A function of `jax.numpy` is run op by op, so that it shares unrounded results."""
        if not is_part_of_jax(jaxpr.jaxpr.debug_info):
            return False
        return _is_affected(jaxpr.jaxpr) or any(map(self._origins.get, args))

    # Products

    def _is_lowered(self, args: Sequence[jax.Array], params: Params) -> bool:
        operands = args[:2]  # a ragged product has its group sizes after them
        dtypes = set(map(_dtype, operands))
        return (
            self._scheme.lowers_products
            and params["precision"] is None
            and params["preferred_element_type"] in (None, _FULL, *_HALVES)
            and dtypes <= {_FULL, *_HALVES}
            and (_FULL in dtypes or self._watched)
            # JAX's promotion widens one operand at most. If both were widened, the user did it.
            and not all(self._origins.get(each) is _Lineage.CAST for each in operands)
        )

    def _in_half(self, primitive: Primitive, args: Sequence[jax.Array], params: Params) -> Results:
        dtypes = [_dtype(each) for each in args[:2]]
        declared = params["preferred_element_type"] or jnp.promote_types(*dtypes)
        op = "convolve" if primitive.name == "conv_general_dilated" else "matmul"
        # Operands that are in half precision already come here only to be watched.
        half, rounded_to = (self._half, self._half) if _FULL in dtypes else (None, declared)
        operands = [self._cast(x, half or _dtype(x), "cast") for x in args[:2]]
        if self._watched:  # the same numbers, by way of float32, where an overflow can be seen
            operands = [self._cast(x, _FULL, op) for x in operands]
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
        op = primitive.name
        results = primitive.bind(*(self._widened(each, op) for each in args), **params)
        narrow = self._cast if rounds else self._narrowed
        return jax.tree.map(lambda x: narrow(x, half, op) if x.dtype == _FULL else x, results)

    def _widened(self, array: jax.Array, op: str) -> jax.Array:
        if unrounded := self._unrounded.get(array):
            return unrounded.value
        return self._cast(array, _FULL, op) if _dtype(array) in _HALVES else array

    def _narrowed(self, array: jax.Array, half: np.dtype, op: str) -> jax.Array:
        result = jax.lax.convert_element_type(array, half)
        self._unrounded[result] = _Unrounded(array, half, self._site(op) if self._watched else None)
        return result

    def _read_rounded(self, args: Sequence[jax.Array]) -> None:
        for unrounded in filter(None, map(self._unrounded.get, args)):
            unrounded.report()

    # The program's own casts

    def _convert(self, primitive: Primitive, array: jax.Array, params: Params) -> jax.Array:
        source, target = _dtype(array), params["new_dtype"]
        if source == _FULL and target in _HALVES and self._origins.get(array) is _Lineage.REDUCED:
            # `jnp.sum` and its kin widen half precision, reduce it, and cast the result back.
            return self._narrowed(array, target, "sum")
        if source in _HALVES and target == _FULL:
            result = primitive.bind(self._widened(array, "cast"), **params)
            self._origins[result] = _Lineage.CAST
            return result
        self._read_rounded([array])
        if self._watched and all(jnp.issubdtype(x, jnp.floating) for x in (source, target)):
            array = self._cast(array, target, "cast")
        return primitive.bind(array, **params)

    def _pass_origin_on(
        self, name: str, args: Sequence[jax.Array], results: Sequence[jax.Array]
    ) -> None:
        known = [(origin, x) for x in args if (origin := self._origins.get(x))]
        for result in results if known else ():
            if name in primitives.REDUCTIONS or any(
                origin is _Lineage.REDUCED and x.size == result.size for origin, x in known
            ):
                self._origins[result] = _Lineage.REDUCED
            elif name in primitives.REARRANGEMENTS and known[0][0] is _Lineage.CAST:
                self._origins[result] = _Lineage.CAST
            else:
                self._origins[result] = _Lineage.COMPUTED

    def _cast(self, array: jax.Array, dtype: np.dtype, op: str) -> jax.Array:
        if _dtype(array) == dtype:
            return array
        if self._watched:
            return overflow.watched_cast(array, dtype, self._site(op))
        return jax.lax.convert_element_type(array, dtype)

    def _site(self, op: str) -> Site:
        return overflow.site_of(op, overflow.users_line() or self._scheme.line)

    # Functions that JAX calls itself, perhaps after the block has ended

    def _inner_scheme(self, *, lowers_products: bool = True) -> _Scheme:
        return _Scheme(
            self._scheme.settings._replace(balanced=False),
            self._scheme.lowers_products and lowers_products,
            self._site("").line if self._watched else "",
        )

    def process_functions(
        self,
        process: Callable[..., T],
        functions: Sequence[Callable[..., Any] | linear_util.WrappedFun],
        args: Sequence[jax.Array],
    ) -> T:
        self._read_rounded(args)
        scheme = self._inner_scheme()
        return process(*(private.wrapped(each, _call_intercepted, scheme) for each in functions))


def _call_intercepted(function: Callable[..., T], scheme: _Scheme, *args: object) -> T:
    with SETTINGS(scheme.settings), _intercepted(scheme):
        return function(*args)


def _dtype(array: jax.Array) -> np.dtype:
    return getattr(jax.typeof(array), "dtype", jax.float0)  # a token has none


def _is_linear_algebra(jaxpr: ClosedJaxpr, args: Sequence[jax.Array]) -> bool:
    """A function of JAX's `linalg` in full precision, which its derivative's products keep too."""
    function = jaxpr.jaxpr.debug_info
    in_linalg = is_part_of_jax(function) and function.func_filename.endswith("linalg.py")
    return in_linalg and _HALVES.isdisjoint(map(_dtype, args))


@remembered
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


@remembered
def _versions(jaxpr: Jaxpr | ClosedJaxpr) -> dict[_Scheme, Jaxpr | ClosedJaxpr]:
    """JAX compiles once for each jaxpr, so a second call has to get the same rewritten one."""
    return {}


def _rewritten(param: object, scheme: _Scheme) -> object:
    """A primitive's parameter, with the policy applied to each jaxpr that it holds."""
    if isinstance(param, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in param):
        return getattr(param, "_make", tuple)(_rewritten(each, scheme) for each in param)
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param
    jaxpr, consts = (param.jaxpr, param.consts) if isinstance(param, ClosedJaxpr) else (param, [])
    if not _is_affected(jaxpr):
        return param
    if scheme not in (versions := _versions(param)):
        run = functools.partial(jax.core.eval_jaxpr, jaxpr, consts)
        types = [each.aval for each in jaxpr.invars]
        traced = jax.make_jaxpr(functools.partial(_call_intercepted, run, scheme))(*types)
        named = traced.jaxpr.replace(debug_info=jaxpr.debug_info)
        closed = isinstance(param, ClosedJaxpr)
        versions[scheme] = traced.replace(jaxpr=named) if closed else named
    return versions[scheme]
