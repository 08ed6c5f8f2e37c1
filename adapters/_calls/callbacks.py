"""Steps as functions of NumPy arrays, for a host whose programs can call back into Python."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from gradbridge.adapters._arrays import host_memory
from gradbridge.adapters._arrays.move import Move, all_zeros
from gradbridge.adapters._calls import shape_inference
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.eager import EagerCall
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.saved_graphs import KEY_DTYPE, KEY_SIZE
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.staged import StagedCall
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.traced_state import traced_state
from gradbridge.adapters._calls.types import PartialShape, Spec, Traits
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array

Declared: TypeAlias = tuple[PartialShape, str]  # a shape and a dtype

KEY: Declared = (KEY_SIZE,), KEY_DTYPE
_TRIAL_SIZES = (2, 9, 64)  # for sizes that the program leaves open


def declared(adapter: Adapter, array: Array) -> Declared:
    try:
        return tuple(adapter.shape_of(array)), adapter.dtype_of(array)
    except (TypeError, ValueError):
        raise BridgeValueError(
            "An argument of the wrapped function has an unknown number of axes, so the shapes of "
            "the outputs cannot be learnt. Give it a shape, with None for each size that varies."
        ) from None


def stage(
    guest: Guest, call: Call, arrays: Sequence[Array]
) -> tuple[StagedCall, Skeleton, list[Declared]]:
    """The call in a program, and its result. A size is open if it follows an open one."""
    inputs = [declared(call.host, each) for each in arrays[: len(call.dtypes)]]
    is_open = any(None in shape for shape, _ in inputs)
    outlines, failures = [], []
    for size in _TRIAL_SIZES if is_open else _TRIAL_SIZES[:1]:
        specs = [Spec(tuple(size if n is None else n for n in x), dtype) for x, dtype in inputs]
        try:
            outlines.append(shape_inference.outline_of(guest, call, specs))
        except Exception as error:  # perhaps only for this size
            failures.append(error)
    if not outlines:
        raise failures[0]
    outputs: list[Declared] = []
    for trials in zip(*(each.outputs for each in outlines), strict=True):
        axes = [set(sizes) for sizes in zip(*(each.shape for each in trials), strict=False)]
        unsure = is_open and len(trials) == 1
        shape = tuple(None if unsure or len(sizes) > 1 else sizes.pop() for sizes in axes)
        outputs.append((shape, trials[0].dtype))
    state = traced_state(call.snapshot(), is_deferred=True)
    call = call.outlined(outlines[0]._replace(traits=Traits()))  # other sizes may differ
    return StagedCall(guest, call, state, scales=True), outlines[0].result, outputs


def on_numpy(
    runner: EagerCall | StagedCall, step: Step, outputs: Sequence[Declared]
) -> Callable[..., list[np.ndarray]]:
    """What the program calls. It holds nothing of that program, which therefore can be freed."""
    if step.derivatives:
        return functools.partial(_derivative, runner, step, outputs)
    return functools.partial(_forward, runner, step, outputs)


def _forward(
    runner: EagerCall | StagedCall, step: Step, expected: Sequence[Declared], *values: np.ndarray
) -> list[np.ndarray]:
    """The outputs, and a key whose graph lives for as long as the program holds that very array."""
    assert step.graphs is not None
    if not step.graphs.has_backward:
        step = step._replace(tracked=(), stores=False)
    *outputs, key = runner.run(step, _arrived(runner.call, values))
    for output, (shape, dtype) in zip(outputs, expected, strict=True):
        shape_inference.check(runner.call, output, shape, dtype)
    step.graphs.tie(key, shared := host_memory.aligned_copy(key))  # type: ignore[union-attr]
    return [*_leaving(outputs, expected), shared]


def _derivative(
    runner: EagerCall | StagedCall, step: Step, expected: Sequence[Declared], *values: np.ndarray
) -> list[np.ndarray]:
    step, arrays = without_zeros(step, _arrived(runner.call, values))
    outputs = step.with_zeros(runner.run(step, arrays), arrays, runner.call.host.zeros_like)
    return _leaving(outputs, expected)


def without_zeros(
    step: Step, arrays: list[Array], is_zero: Callable[[Array], bool] = all_zeros
) -> tuple[Step, list[Array]]:
    """A pullback without the outputs whose cotangents are zeros. Any other step stays as it is.

    Many libraries give zeros to an unused output, and an infinite slope would make them NaN.
    """
    (is_forward_mode, arity, wrt, of), *higher = step.derivatives
    if is_forward_mode or higher or len(of) < 2:
        return step, arrays
    inputs, evidence = step.split(arrays)
    used = [i for i, each in enumerate(inputs[arity:]) if not is_zero(each)]
    if not used:
        return step, arrays
    fewer = step._replace(derivatives=()).derived(False, arity, wrt, [of[i] for i in used])
    evidence = step.evidence(evidence, used) if evidence else []
    return fewer, [*inputs[:arity], *(inputs[arity + i] for i in used), *evidence]


def _arrived(call: Call, values: Sequence[np.ndarray]) -> list[Array]:
    return [Move(each, call.host, "cpu", constant=True, quiet=True).array for each in values]


def _leaving(arrays: Sequence[Array], expected: Sequence[Declared]) -> list[np.ndarray]:
    pairs = zip(arrays, expected, strict=True)
    return [Move(array, NUMPY, None, dtype, quiet=True).array for array, (_, dtype) in pairs]
