"""Both passes of a jitted function, each as one compiled program."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from gradbridge.adapters._jax import private
from gradbridge.adapters._steps.calls import Call, Skeleton, WrappedFunction
from gradbridge.adapters._steps.roles import Flat, Guest, Pullback, with_replaced
from gradbridge.adapters._steps.steps import Step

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
        self.result = result
        self.reads: list[int] = []  # the inputs that are residuals
        self.rereads: list[int] = []  # the same, among the other arguments
        self.backward: Any = None


def launch(
    step: Step, inputs: Sequence[jax.Array], wrt: Sequence[int]
) -> tuple[list[Any], Pullback | None]:
    call = step.call
    static = call.arguments
    others: Any = ()
    types: Any = ()
    if static.structure is not None:
        static, others = _split(call)
        types = tuple(map(type, static.leaves))  # 1, 1.0 and True are equal, but trace differently
    # With a dtype=, what the program casts depends on the arguments' own dtypes.
    casts = call.dtype and (call.dtype, tuple(call.dtypes))
    key = static, types, call.host, len(call.dtypes), casts, step.batches, step.derivatives, *wrt
    programs = _programs.get(call.function.fn) or _programs.setdefault(call.function.fn, {})
    if (forward := programs.get(key)) is None:
        if len(programs) >= _REMEMBERED:
            programs.clear()
        forward = programs[key] = _compile(step, static, tuple(wrt))
    outputs, residuals, traced = forward(others, *inputs)
    call.result = traced.result
    outputs = _like(inputs, outputs)
    if not wrt:
        return outputs, None
    if traced.rereads:
        leaves = jax.tree.leaves(others)
        residuals += [leaves[i] for i in traced.rereads]
    return outputs, Pullback(traced.backward, residuals, traced.reads)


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
    if positions or names:
        count = len(structure.children[0].children)
        paths = {*((0, i % count) for i in positions if count), *((1, name) for name in names)}
        fixed = {i for i, path in enumerate(structure.paths()) if path[:2] in paths}
    others = {i: leaf for i, leaf in enumerate(leaves) if leaf is not None and i not in fixed}
    blanked = with_replaced(leaves, list(others), [None] * len(others))
    return Skeleton(structure, tuple(blanked), slots), others


def _compile(step: Step, static: Skeleton, wrt: tuple[int, ...]) -> Any:
    jitted, guest, host = weakref.ref(step.call.function.fn), step.call.guest, step.call.host
    dtype, dtypes = step.call.dtype, step.call.dtypes
    batches, derivatives = step.batches, step.derivatives

    def forward(others: Any, *inputs: jax.Array) -> tuple[list[Any], list[Any], _Traced]:
        leaves = with_replaced(static.leaves, list(others), list(dict(others).values()))
        function = WrappedFunction(jitted(), guest, dtype=dtype)  # type: ignore[arg-type]
        call = Call(function, host, static._replace(leaves=tuple(leaves)), dtypes)
        fn = Step(call, batches, derivatives).function()
        if not wrt:
            return fn(*inputs), [], _Traced(call.result)
        outputs, pullback = _thrifty_vjp(guest, fn, inputs, wrt)
        traced = _Traced(call.result)
        return outputs, _plan_backward(traced, pullback, jax.tree.leaves(others), inputs), traced

    forward.__name__ = step.call.function.name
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
