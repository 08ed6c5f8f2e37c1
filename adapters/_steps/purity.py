"""A derivative that runs a function again is right only if the function does the same again.

So its outputs are held, whole, against those of the first run. A staged call may run any number of
times, and its host hands each derivative the outputs of the forward run that it belongs to.
"""

from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT, NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import Flat, Guest, Pullback
from gradbridge.adapters._steps.steps import Step


def launch(
    step: Step, inputs: Sequence[Array], wrt: Sequence[int] = ()
) -> tuple[list[Array], Pullback | None]:
    """The guest's `launch`, which raises if this runs an eager call again with another outcome."""
    call = step.call
    if call.function.compiled or call.staged:
        return call.guest.launch(step, inputs, wrt)
    if call.witness:
        batches, given, tracked, outputs = call.witness
        again, _ = call.guest.launch(Step(call, batches), given, tracked)
        if not all(map(agree, outputs, again)):
            raise _impure(call)
    launched = call.guest.launch(step, inputs, wrt)
    if call.witness is None:
        call.witness = step.batches, inputs, wrt, launched[0]
    return launched


def repeat(
    step: Step, inputs: Sequence[Array], expected: Sequence[Array], ran: np.ndarray
) -> list[Array]:
    """A staged derivative, by running the function again for the outputs that are `expected`.

    `ran` says for which examples there has been a forward run at all.
    """
    call, batches, first = step.call, step.batches, step.derivatives[0]
    if not expected:
        return call.guest.launch(step, inputs, ())[0]

    def matches(outputs: Sequence[Array]) -> bool:
        found = [outputs[i] for i in first.outputs]
        pairs = zip(expected, found, strict=True)
        if not ran.all():
            return all(agree(read(a)[ran], read(b)[ran], call.dtype) for a, b in pairs)
        return all(agree(a, b, call.dtype) for a, b in pairs)

    seen: list[list[Array]] = []
    results, _ = call.guest.launch(step._replace(seen=seen), inputs, ())
    if matches(seen[-1]):
        return results
    # Forward mode, or batching for a Jacobian, may pick kernels that round otherwise. That is all
    # there is to an output that cancels to zero, so try the very way that the forward ran.
    inputs, expected = inputs[: first.arity], list(map(read, expected))
    while not matches(call.guest.launch(Step(call, batches), inputs, step.tracked)[0]):
        if not batches or not all((each == each[:1]).all() for each in expected):
            raise _impure(call)
        inputs = [x[0, ...] if flag else x for x, flag in zip(inputs, batches[-1], strict=True)]
        batches, expected, ran = batches[:-1], [each[0, ...] for each in expected], ran[0]
    return results


def require_linear(
    guest: Guest, pull: Flat, seeds: Sequence[Array], grads: Sequence[Array]
) -> None:
    """Forward mode is the transpose of backward, and only a linear backward has one."""
    halves = pull(*(each * -0.5 for each in seeds))  # exact in every floating dtype
    for whole, half in zip(grads, halves, strict=True):
        if not agree(guest.values(whole * -0.5), guest.values(half), "float16"):
            raise BridgeRuntimeError(
                "The wrapped function has a hook or a custom backward that is not linear in its "
                "gradient, as one that clips it is not, so it has no forward mode. Take this "
                "derivative in reverse mode."
            )


def _impure(call: Call) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"{call.function.name} runs again for this derivative, so it must be pure, but it gave "
        "other values for the same arguments. Pass in as arguments its random numbers, and "
        "whatever else changes between its forward and its backward."
    )


def read(array: Array) -> np.ndarray:
    """Any library's array on the host, as housekeeping."""
    if type(array) is np.ndarray:
        return array
    return Move(array, NUMPY, "cpu", owner_of(array).dtype_of(array), lent=True, quiet=True).array


def agree(first: Array, second: Array, computed_in: str | None = None) -> bool:
    """Whether two arrays are equal, but for the order in which a kernel happened to add."""
    if tuple(first.shape) != tuple(second.shape):
        return False
    if _equal_on_device(first, second):
        return True
    a, b = read(first), read(second)
    dtypes = {NUMPY.dtype_of(a), NUMPY.dtype_of(b), computed_in or NUMPY.dtype_of(a)}
    with np.errstate(all="ignore"):
        if (equal := np.array_equal(a, b)) or not dtypes.issubset(INEXACT):
            return equal
        tolerance = max(2e-2 if x in NARROW else float(np.finfo(x).eps) ** 0.5 for x in dtypes)
        wide = np.float32 if NUMPY.dtype_of(a) in NARROW else a.dtype
        a, b = a.astype(wide, copy=False), b.astype(a.dtype, copy=False).astype(wide, copy=False)
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))


def _equal_on_device(first: Array, second: Array) -> bool:
    """Whether both lie on one accelerator and have the same values, which spares the download."""
    owner = owner_of(first)
    if owner is not owner_of(second) or first.dtype != second.dtype:
        return False
    together = owner.device_of(first) == owner.device_of(second) != "cpu"
    return together and bool(owner.xp.all(first == second))
