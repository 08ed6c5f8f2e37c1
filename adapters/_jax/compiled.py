"""Both passes of a jitted function, each as one compiled program."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.invocations import Invocation
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import Flat, Pullback, with_replaced
from gradbridge.adapters._jax import private

# XLA fuses these into the backward program for less than it costs to write and read their results.
_MEMORY_BOUND = {
    *("abs", "add", "add_any", "conj", "div", "integer_pow", "max", "min", "mul", "neg", "sub"),
    *("cos", "erf", "exp", "expm1", "log", "log1p", "logistic", "rsqrt", "sin", "sqrt", "tanh"),
    *("eq", "ge", "gt", "le", "lt", "ne", "select_n", "sign", "square"),
    *("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"),
}

# For each jitted function, however often it is wrapped. A program must not keep its function alive.
_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
_REMEMBERED = 256


@jax.tree_util.register_static
class _Traced:
    """What tracing the forward program learnt. It comes out of every run, beside the arrays."""

    def __init__(self, result: Skeleton | None) -> None:
        assert result is not None
        self.result = result
        self.constants: Sequence[int] = ()  # the outputs that have no derivative
        self.reads: list[int] = []  # the inputs that are residuals
        self.rereads: list[int] = []  # the same, among the other arguments
        self.backward: Any = None


def launch(
    guest: Guest, call: Call, step: Step, inputs: Sequence[jax.Array], wrt: Sequence[int]
) -> tuple[list[Any], Pullback | None, Skeleton]:
    static = call.arguments
    others: Any = ()
    types: Any = ()
    if static.structure is not None:
        static, others = _split(call)
        types = tuple(map(type, static.leaves))  # 1, 1.0 and True are equal, but trace differently
    # With a dtype=, what the program casts depends on the arguments' own dtypes.
    casts = call.autocast, (dtype := call.function.dtype) and (dtype, tuple(call.dtypes))
    key = static, types, call.host, len(call.dtypes), casts, step.batches, step.derivatives, *wrt
    programs = _programs.get(call.function.fn) or _programs.setdefault(call.function.fn, {})
    if (forward := programs.get(key)) is None:
        if len(programs) >= _REMEMBERED:
            programs.clear()
        forward = programs[key] = _compile(guest, call, step, static, tuple(wrt))
    outputs, residuals, traced = forward(others, *inputs)
    outputs = _like(inputs, outputs)
    if not wrt:
        return outputs, None, traced.result
    if traced.rereads:
        leaves = jax.tree.leaves(others)
        residuals += [leaves[i] for i in traced.rereads]
    pullback = Pullback(traced.backward, residuals, traced.reads, None, traced.constants)
    return outputs, pullback, traced.result


def _like(given: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """NumPy views of the results of a program that took NumPy views, which are quick to move."""
    try:
        return list(map(np.asarray, results) if type(given[-1]) is np.ndarray else results)
    except TypeError:  # a tracer or a random key
        return list(results)


def _split(call: Call) -> tuple[Skeleton, dict[int, Any]]:
    """The arguments that the function's own jit holds static, and by position those it traces."""
    structure, leaves, slots = call.arguments
    positions, names = private.static_arguments(call.function.fn) or ((), ())
    fixed = set()
    if structure is not None and (positions or names):
        count = len(structure.children[0].children)
        paths = {*((0, i % count) for i in positions if count), *((1, name) for name in names)}
        fixed = {i for i, path in enumerate(structure.paths()) if path[:2] in paths}
    others = {i: leaf for i, leaf in enumerate(leaves) if leaf is not None and i not in fixed}
    blanked = with_replaced(leaves, list(others), [None] * len(others))
    return Skeleton(structure, tuple(blanked), slots), others


def _compile(guest: Guest, call: Call, step: Step, static: Skeleton, wrt: tuple[int, ...]) -> Any:
    jitted, dtype = weakref.ref(call.function.fn), call.function.dtype
    host, dtypes, autocast = call.host, call.dtypes, call.autocast
    step = Step(step.batches, step.derivatives)

    def forward(others: Any, *inputs: jax.Array) -> tuple[list[Any], list[Any], _Traced]:
        leaves = with_replaced(static.leaves, list(others), list(dict(others).values()))
        function = WrappedFunction(jitted(), guest.adapter, dtype=dtype, compiled=True)  # type: ignore[arg-type]
        arguments = static._replace(leaves=tuple(leaves))
        invocation = Invocation(guest, Call(function, host, arguments, dtypes, autocast))
        if not wrt:
            return invocation.of(step)(*inputs), [], _Traced(invocation.result)
        outputs, pullback = _thrifty_vjp(guest, invocation.of(step), inputs, wrt)
        traced = _Traced(invocation.result)
        traced.constants = pullback.constants
        return outputs, _plan_backward(traced, pullback, jax.tree.leaves(others), inputs), traced

    forward.__name__ = call.function.name
    return jax.jit(forward)


def _thrifty_vjp(guest: Guest, fn: Flat, inputs: jax.Array, wrt: Any) -> tuple[list[Any], Pullback]:
    """`vjp` that keeps no memory-bound result, for each function that `jax.checkpoint` can take."""
    if not jax.make_jaxpr(fn)(*inputs).effects:  # it would repeat or refuse them
        thrifty = jax.checkpoint(fn, policy=_is_worth_saving, prevent_cse=False)
        with contextlib.suppress(Exception):  # as over complex residuals; a real fault will recur
            return guest.vjp(thrifty, inputs, wrt)
    return guest.vjp(fn, inputs, wrt)


def _is_worth_saving(primitive: Primitive, *_: object, **__: object) -> bool:
    return primitive.name not in _MEMORY_BOUND


def _plan_backward(
    traced: _Traced, pullback: Pullback, others: Sequence[Any], inputs: Sequence[jax.Array]
) -> list[Any]:
    """Compile the pullback, and return the residuals that the forward program has to put out.

    XLA would copy an argument or a constant in order to return it, so those go round.
    """
    wanted = {id(each): each for each in pullback.residuals if isinstance(each, jax.core.Tracer)}
    traced.rereads = [i for i, each in enumerate(others) if id(each) in wanted]
    traced.reads = [i for i, each in enumerate(inputs) if id(each) in wanted]
    arguments = [*(others[i] for i in traced.rereads), *(inputs[i] for i in traced.reads)]
    given = set(map(id, arguments))
    fresh = [each for key, each in wanted.items() if key not in given]
    order = {id(each): i for i, each in enumerate([*fresh, *arguments])}
    sources = [order.get(id(each)) for each in pullback.residuals]
    constants = [None if id(each) in order else each for each in pullback.residuals]
    pull = pullback.function

    @jax.jit
    def backward(saved: Sequence[Any], cotangents: Sequence[jax.Array]) -> Sequence[Any]:
        residuals = [x if i is None else saved[i] for i, x in zip(sources, constants, strict=True)]
        return pull(residuals, cotangents, False)

    def run(saved: Sequence[Any], cotangents: Sequence[jax.Array], keep: bool) -> list[Any]:
        return _like(cotangents, backward(saved, cotangents))

    traced.backward = run
    return fresh
