"""A derivative that runs a function again is right only if the function does the same again.

So the new outputs are held against a sample of the first ones. A staged call may run any number of
times, and its host hands each derivative the samples of the forward run that it belongs to.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT, NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import Pullback
from gradbridge.adapters._steps.steps import Step

SAMPLED = 1024  # elements of each example of an output; a smaller one is compared whole
STRIDE = 2654435761  # a prime, so that wrapping round visits every row and column alike


@functools.lru_cache(64)
def positions(size: int) -> np.ndarray:
    """Where a flat array is sampled."""
    return np.arange(SAMPLED, dtype=np.int64) * STRIDE % size


def flattened(xp: Namespace, array: Array, leading: int) -> Array:
    """The array with one axis after those of its batches."""
    return xp.reshape(array, (*array.shape[:leading], math.prod(array.shape[leading:])))


def launch(
    step: Step, inputs: Sequence[Array], wrt: Sequence[int] = (), samples: Sequence[Array] = ()
) -> tuple[list[Any], Pullback | None]:
    """The guest's `launch`, which raises if this runs the function again with another outcome."""
    call = step.call
    if samples:
        return _launch_checked(step, inputs, wrt, list(map(_read, samples)))
    if call.function.compiled or call.staged:
        return call.guest.launch(step, inputs, wrt)
    if call.witness:
        batches, given, outputs = call.witness
        again, _ = call.guest.launch(Step(call, batches), given, ())
        if not all(_agree(_sample(a), _sample(b)) for a, b in zip(outputs, again, strict=True)):
            raise _impure(call)
    launched = call.guest.launch(step, inputs, wrt)
    if call.witness is None:
        call.witness = step.batches, inputs, launched[0]
    return launched


def _launch_checked(
    step: Step, inputs: Sequence[Array], wrt: Sequence[int], samples: list[np.ndarray]
) -> tuple[list[Any], Pullback | None]:
    call, batches, first = step.call, step.batches, step.derivatives[0]

    def matches(outputs: Sequence[Array]) -> bool:
        for i, sample in zip(first.outputs, samples, strict=True):
            if not _agree(sample, _sample(outputs[i], sample.shape), call.function.dtype):
                return False
        return True

    seen: list[Any] = []
    launched = call.guest.launch(Step(call, batches, step.derivatives, True, seen), inputs, wrt)
    if matches(seen[-1]):
        return launched
    # Recording a graph, or batching for a Jacobian, may pick kernels that round otherwise. That is
    # all there is to an output that cancels to zero, so try the very way that the forward ran.
    inputs = inputs[: first.arity]
    while not matches(call.guest.launch(Step(call, batches), inputs, ())[0]):
        if not batches or not all((each == each[:1]).all() for each in samples):
            raise _impure(call)
        inputs = [x[0, ...] if flag else x for x, flag in zip(inputs, batches[-1], strict=True)]
        batches, samples = batches[:-1], [each[0] for each in samples]
    return launched


def _impure(call: Call) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"{call.function.name} runs again for this derivative, so it must be pure, but it gave "
        "other values for the same arguments. Pass in as arguments its random numbers, and "
        "whatever else changes between its forward and its backward."
    )


def _sample(output: Array, like: tuple[int, ...] = (SAMPLED,)) -> np.ndarray:
    """A sample of this shape, if the output has one. No more than that leaves its device."""
    owner = owner_of(output)
    if (view := owner.peek(output)) is not None:
        owner, output = NUMPY, view
    if output.shape == like and like[-1] < SAMPLED:
        return _read(output)
    flat = flattened(owner.xp, output, len(like) - 1)
    if like[-1] == SAMPLED and flat.shape[-1]:
        chosen = positions(flat.shape[-1])
        if owner is not NUMPY:
            chosen = Move(chosen, owner, owner.device_of(flat), copy=True, quiet=True).array
        flat = owner.xp.take(flat, chosen, axis=-1)
    return _read(flat)


def _read(array: Array) -> np.ndarray:
    return array if type(array) is np.ndarray else Move(array, NUMPY, quiet=True).array


def _agree(a: np.ndarray, b: np.ndarray, computed_in: str | None = None) -> bool:
    """Whether two samples are equal, but for the order in which a kernel happened to add."""
    if a.shape != b.shape or a.tobytes() == b.tobytes():
        return a.shape == b.shape
    dtypes = {NUMPY.dtype_of(a), NUMPY.dtype_of(b), computed_in or NUMPY.dtype_of(a)}
    if not dtypes.issubset(INEXACT):
        return np.array_equal(a, b)
    tolerance = max(2e-2 if x in NARROW else float(np.finfo(x).eps) ** 0.5 for x in dtypes)
    with np.errstate(all="ignore"):
        a, b = (x.astype(np.complex128) for x in (a, b.astype(a.dtype)))
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))
