"""Both passes of a jitted function, each as one compiled program."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Primitive

from gradbridge.adapters._arrays.trees import Structure
from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.invocations import Invocation
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import Flat, Pullback, with_replaced
from gradbridge.adapters._contract.types import Function
from gradbridge.adapters._jax import packs, primitives, private

# XLA fuses these into the backward program for less than it costs to write and read their results.
_MEMORY_BOUND = primitives.ELEMENTWISE | primitives.REARRANGEMENTS

# For each jitted function, however often it is wrapped. A program must not keep its function alive.
_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
_REMEMBERED = 256

_Results: TypeAlias = tuple[Sequence[jax.Array], packs.Packing | None]


@jax.tree_util.register_static
class _Traced:
    """What tracing the forward program learnt. It comes out of every run, beside the arrays."""

    def __init__(self, result: Skeleton | None) -> None:
        assert result is not None
        self.result = result
        self.constants: Sequence[int] = ()  # the outputs that have no derivative
        self.reads: list[int] = []  # the inputs that are residuals
        self.rereads: list[int] = []  # the same, among the other arguments
        self.unread: dict[int, jax.ShapeDtypeStruct] = {}  # the inputs that no output depends on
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
    in_numpy = type(inputs[-1]) is np.ndarray
    key = (
        static,
        types,
        call.host,
        in_numpy,
        len(call.dtypes),
        casts,
        step.batches,
        step.derivatives,
    )
    programs = _programs.get(call.function.fn) or _programs.setdefault(call.function.fn, {})
    if (forward := programs.get((key, *wrt))) is None:
        if len(programs) >= _REMEMBERED:
            programs.clear()
        unread = programs.setdefault((key, None), set[int]())  # as the latest trace found them
        compile_for = _compiler(guest, call, step, static, in_numpy, unread)
        forward = programs[key, *wrt] = compile_for(tuple(wrt))
        # Each step of a rollout tracks more of the state, though it reads few of those leaves.
        if 0 < len(read := [i for i in wrt if i not in unread]) < len(wrt):
            smaller = programs.setdefault((key, *read), compile_for(tuple(read)))
            forward = programs[key, *wrt] = _widened(smaller, read, wrt, forward)
    outputs, residuals, traced = forward(others, *inputs)
    outputs = _received(outputs, in_numpy)
    if not wrt:
        return outputs, None, traced.result
    if traced.rereads:
        leaves = jax.tree.leaves(others)
        residuals += [leaves[i] for i in traced.rereads]
    pullback = Pullback(traced.backward, residuals, traced.reads, None, traced.constants)
    return outputs, pullback, traced.result


def _sent(results: Sequence[jax.Array], in_numpy: bool) -> _Results:
    """The results as a program returns them. NumPy views of a pack's parts cost next to nothing."""
    return packs.packed(results) if in_numpy else (results, None)


def _received(results: _Results, in_numpy: bool) -> list[Any]:
    """A program that takes NumPy views gives NumPy views, which are quick to move."""
    arrays, packing = results
    if in_numpy:
        try:  # noqa: SIM105 (`suppress` would take as long as the rest)
            arrays = list(map(np.asarray, arrays))
        except jax.errors.TracerArrayConversionError:  # which `Transit` explains
            pass
    return list(arrays) if packing is None else packing.unpacked(arrays)


def _split(call: Call) -> tuple[Skeleton, dict[int, Any]]:
    """The arguments that the function's own jit holds static, and by position those it traces."""
    structure, leaves, slots = call.arguments
    positions, names = call.function.static
    if set(map(type, leaves)) == {NoneType}:  # the usual tree, which has only arrays
        return call.arguments, {}
    fixed = set[int]()
    if structure is not None and (positions or names):
        fixed = _static_leaves(structure, positions, names)
    others = {i: leaf for i, leaf in enumerate(leaves) if leaf is not None and i not in fixed}
    blanked = with_replaced(leaves, list(others), [None] * len(others))
    return Skeleton(structure, tuple(blanked), slots), others


def _static_leaves(
    arguments: Structure, positions: Sequence[int], names: Sequence[str]
) -> set[int]:
    """The indices of the leaves of these positional and keyword arguments."""
    args, kwargs = arguments.children
    steps = [{i % len(args.steps) for i in positions} if args.steps else (), names]
    found, start = set[int](), 0
    for group, static in zip((args, kwargs), steps, strict=True):
        for step, child in zip(group.steps, group.children, strict=True):
            if step in static:
                found.update(range(start, start + child.num_leaves))
            start += child.num_leaves
    return found


def _compiler(
    guest: Guest, call: Call, step: Step, static: Skeleton, in_numpy: bool, unread: set[int]
) -> Callable[[tuple[int, ...]], Function]:
    """What makes the forward program for some inputs' gradients. Tracing one fills `unread`."""
    jitted, dtype = weakref.ref(call.function.fn), call.function.dtype
    name, host, dtypes, autocast = call.function.name, call.host, call.dtypes, call.autocast
    step = Step(step.batches, step.derivatives)

    def forward(
        wrt: tuple[int, ...], others: Any, *inputs: jax.Array
    ) -> tuple[_Results, list[Any], _Traced]:
        leaves = with_replaced(static.leaves, list(others), list(dict(others).values()))
        function = WrappedFunction(jitted(), guest.adapter, dtype=dtype, compiled=True)  # type: ignore[arg-type]
        arguments = static._replace(leaves=tuple(leaves))
        invocation = Invocation(guest, Call(function, host, arguments, dtypes, autocast))
        if not wrt:
            return _sent(invocation.of(step)(*inputs), in_numpy), [], _Traced(invocation.result)
        jaxpr = jax.make_jaxpr(fn := invocation.of(step))(*inputs).jaxpr
        # `jax.checkpoint` would repeat or refuse effects.
        vjp = guest.vjp if jaxpr.effects else functools.partial(_thrifty_vjp, guest)
        outputs, pullback = vjp(fn, inputs, wrt)
        traced = _Traced(invocation.result)
        used = [True] * len(inputs) if jaxpr.effects else private.used_inputs(jaxpr)
        blanks = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs)
        traced.unread = {i: blank for i, blank in enumerate(blanks) if not used[i]}
        unread.clear()
        unread.update(traced.unread)
        traced.constants = pullback.constants
        residuals = _plan_backward(traced, pullback, jax.tree.leaves(others), inputs)
        return _sent(outputs, in_numpy), residuals, traced

    def compiled(wrt: tuple[int, ...]) -> Function:
        vars(program := functools.partial(forward, wrt))["__name__"] = name
        return jax.jit(program)

    return compiled


def _widened(smaller: Function, read: list[int], wrt: Sequence[int], whole: Function) -> Function:
    """The forward program for `wrt`, from the one for those of them that the function has `read`.

    For other shapes it may read others, and then runs `whole`, which is compiled only if it runs.
    """
    dropped = [i for i in wrt if i not in read]
    order = [[*read, *dropped].index(i) for i in wrt]

    @functools.cache
    def with_zeros(traced: _Traced) -> _Traced:
        blanks = tuple(traced.unread[i] for i in dropped)

        def backward(saved: Sequence[Any], cotangents: Sequence[Any], keep: bool) -> list[Any]:
            grads = traced.backward(saved, cotangents, keep)
            in_numpy = type(grads[0]) is np.ndarray
            grads += [np.zeros(x.shape, x.dtype) for x in blanks] if in_numpy else _zeros(blanks)
            return list(map(grads.__getitem__, order))

        widened = copy.copy(traced)
        widened.backward = backward
        return widened

    def forward(*arguments: Any) -> tuple[_Results, list[Any], _Traced]:
        outputs, residuals, traced = smaller(*arguments)
        if all(map(traced.unread.__contains__, dropped)):
            return outputs, residuals, with_zeros(traced)
        return whole(*arguments)

    return forward


@functools.partial(jax.jit, static_argnums=0)
def _zeros(blanks: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    return list(map(jax.numpy.zeros_like, blanks))


def _thrifty_vjp(
    guest: Guest, fn: Flat, inputs: Sequence[jax.Array], wrt: Sequence[int]
) -> tuple[list[Any], Pullback]:
    """`vjp` that keeps no memory-bound result, for each function that `jax.checkpoint` can take."""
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

    XLA would copy an argument or a constant in order to return it, so backward gets those directly.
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

    def backward(in_numpy: bool, saved: Sequence[Any], cotangents: Sequence[jax.Array]) -> _Results:
        residuals = [x if i is None else saved[i] for i, x in zip(sources, constants, strict=True)]
        return _sent(pull(residuals, cotangents, False), in_numpy)

    programs = [jax.jit(functools.partial(backward, in_numpy)) for in_numpy in (False, True)]

    def run(saved: Sequence[Any], cotangents: Sequence[jax.Array], keep: bool) -> list[Any]:
        in_numpy = np.ndarray in map(type, cotangents)
        return _received(programs[in_numpy](saved, cotangents), in_numpy)

    traced.backward = run
    return fresh
