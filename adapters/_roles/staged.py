"""A call inside a program that the host builds now and runs later.

Each run of the program makes an ordinary call. Beside its outputs it returns a *token*, a small
NumPy array, and what the guest saved lives as long as the program holds that. A derivative that
gets only a copy of the token runs the call again, and compares the outputs.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from gradbridge.adapters._arrays import host_memory
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._roles.recorded import Recorded, check_repeated, zeros_like
from gradbridge.adapters._roles.types import PartialShape
from gradbridge.adapters._steps import rehearsal
from gradbridge.adapters._steps.bindings import Bindings
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import Spec
from gradbridge.adapters._steps.steps import Step

if TYPE_CHECKING:
    from gradbridge.adapters._roles.public import HostAdapter

Declared: TypeAlias = tuple[PartialShape, str]  # a shape and a dtype

_TRIAL_SIZES = (2, 9, 64)  # for sizes that the program leaves open
_kept: dict[int, Recorded] = {}
_keys = itertools.count(1)


class Staged(NamedTuple):
    """A call in a program. `outputs` and `token` stand for what each run will give."""

    runner: "_Runner"
    outputs: list[Array]
    token: Array

    def within(self, adapter: "HostAdapter") -> "Staged":
        """The same, in arrays of the program that is now being built."""
        *outputs, token = map(adapter.snapshot, [*self.outputs, self.token])
        return Staged(self.runner, outputs, token)


Origin: TypeAlias = Recorded | Staged


class _Runner:
    """What the program calls. It holds nothing of that program, which therefore can be freed."""

    def __init__(self, call: Call, declared: list[Declared], wrt: Sequence[int]) -> None:
        self._call, self.declared, self._wrt = call, declared, wrt
        self.differentiated = False  # a derivative has been staged, so each run saves for it
        self._bindings = Bindings(call.function.fn)
        self._bindings.watch(call.arguments.leaves, call.guest.modules)
        self._has_run = False

    def forward(self, *values: np.ndarray) -> list[np.ndarray]:
        if not self._has_run:  # tracing is over, and what it left is what will run
            self._bindings.check(self._call.function.name)
            self._has_run = True
        recorded = self._run(_arrived(self._call, values))
        token = host_memory.aligned_copy(np.array([next(_keys)], np.int64))
        if self.differentiated:
            _kept[key := int(token[0])] = recorded
            weakref.finalize(token, _kept.pop, key).atexit = False
        return [*_leaving(self._call, recorded.outputs, self.declared), token]

    def find(self, arrays: Sequence[Array]) -> Recorded:
        """The run that a derivative belongs to. The arrays end with its outputs and its token."""
        call = self._call
        *outputs, token = arrays[-len(self.declared) - 1 :]
        if (recorded := _kept.get(int(call.host.to_host(token)[0]))) is None:
            recorded = self._run(arrays[: len(call.dtypes) + call.seeded])
            check_repeated(call.host, outputs, recorded.outputs, call.function.name)
        return recorded

    def _run(self, arrays: Sequence[Array]) -> Recorded:
        first = self._call
        call = Call(first.function, first.host, first.arguments, first.dtypes)
        call.result, call.seeded, call.line = first.result, first.seeded, first.line
        call.bindings = self._bindings
        recorded = Recorded(call, arrays, self._wrt if self.differentiated else ())
        for output, (shape, dtype) in zip(recorded.outputs, self.declared, strict=True):
            if len(shape) == len(output.shape):
                shape = tuple(
                    m if n is None else n for n, m in zip(shape, output.shape, strict=True)
                )
            rehearsal.check(call, output, shape, dtype)  # type: ignore[arg-type]
        return recorded


def forward(
    adapter: "HostAdapter", call: Call, arrays: Sequence[Array], wrt: Sequence[int]
) -> Staged:
    """Stage a call, of which derivatives for the inputs `wrt` may follow."""
    runner = _Runner(call, _rehearse(call, arrays), wrt)
    *outputs, token = adapter.callback(runner.forward, arrays, [*runner.declared, ((1,), "int64")])
    return Staged(runner, outputs, token)


def derivative(
    adapter: "HostAdapter", origin: Origin, step: Step, arrays: Sequence[Array]
) -> list[Array]:
    """Stage a derivative of a call, which itself may have been staged or have run already."""
    declared = [(_shape_of(x), adapter.dtype_of(x)) for x in likes(origin, step, arrays)]
    find: Callable[[Sequence[Array]], Recorded]
    if isinstance(origin, Staged):
        origin.runner.differentiated = True
        find, more = origin.runner.find, [*origin.outputs, origin.token]
    else:
        find, more = lambda _: origin, []
    run = functools.partial(_derivative, find, step, len(arrays), declared)
    return list(adapter.callback(run, [*arrays, *more], declared))


def likes(origin: Origin, step: Step, arrays: Sequence[Array]) -> list[Array]:
    """For each output of a derived step, an array with its shape and its dtype."""
    last = step.derivatives[-1]
    origins = map(step.origin, range(len(last.outputs if last.forward else last.wrt)))
    return [arrays[i] if like_input else origin.outputs[i] for like_input, i in origins]


def _derivative(
    find: Callable[[Sequence[Array]], Recorded],
    step: Step,
    arity: int,
    declared: list[Declared],
    *values: np.ndarray,
) -> list[np.ndarray]:
    call, arrays = step.call, _arrived(step.call, values)
    recorded = find(arrays)
    pairs = zip(
        recorded.derivative(step, arrays[:arity]), likes(recorded, step, arrays), strict=True
    )
    outputs = [zeros_like(call.host, like) if x is None else x for x, like in pairs]
    return _leaving(call, outputs, declared)


def _arrived(call: Call, values: Sequence[np.ndarray]) -> list[Array]:
    return [Move(each, call.host, "cpu", constant=True, quiet=True).array for each in values]


def _leaving(call: Call, arrays: Sequence[Array], declared: list[Declared]) -> list[np.ndarray]:
    pairs = zip(arrays, declared, strict=True)
    return [Move(array, NUMPY, None, dtype, quiet=True).array for array, (_, dtype) in pairs]


def _rehearse(call: Call, arrays: Sequence[Array]) -> list[Declared]:
    """Learn what the call returns. An output's size is open if it follows an open input size."""
    inputs = list(zip(map(_shape_of, arrays), call.dtypes, strict=False))
    is_open = any(None in shape for shape, _ in inputs)
    outlines, failures = [], []
    for size in _TRIAL_SIZES if is_open else _TRIAL_SIZES[:1]:
        specs = [Spec(tuple(size if n is None else n for n in x), dtype) for x, dtype in inputs]
        try:
            outlines.append(rehearsal.recall(call, specs))
        except Exception as error:  # perhaps only for this size
            failures.append(error)
    if not outlines:
        raise failures[0]
    call.result = outlines[0].result
    declared: list[Declared] = []
    for trials in zip(*(each.outputs for each in outlines), strict=True):
        axes = [set(sizes) for sizes in zip(*(each.shape for each in trials), strict=False)]
        unsure = is_open and len(trials) == 1
        shape = tuple(None if unsure or len(sizes) > 1 else sizes.pop() for sizes in axes)
        declared.append((shape, trials[0].dtype))
    return declared


def _shape_of(array: Array) -> PartialShape:
    try:
        return tuple(array.shape)
    except (TypeError, ValueError):
        raise BridgeValueError(
            "An argument of the wrapped function has an unknown number of axes, so the shapes of "
            "the outputs cannot be learnt. Give it a shape, with None for each size that varies."
        ) from None
