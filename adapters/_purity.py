"""A derivative that runs a function again is right only if the function does the same again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.adapters import _dtypes
from gradbridge.adapters._calls import Call
from gradbridge.adapters._errors import BridgeRuntimeError
from gradbridge.adapters._move import Move
from gradbridge.adapters._registry import NUMPY
from gradbridge.adapters._roles import Pullback
from gradbridge.adapters._steps import Step


def launch(
    step: Step, inputs: Sequence[Any], wrt: Sequence[int] = ()
) -> tuple[list[Any], Pullback | None]:
    """The guest's `launch`, which first checks a function that this will run a second time.

    An eager call is held against its own first run. A staged one has promised to be pure, so its
    function is checked just once, when it is first differentiated.
    """
    call = step.call
    guest, function = call.guest, call.function
    if function.compiled:
        return guest.launch(step, inputs, wrt)
    if call.witness:
        batches, given, outputs = call.witness
        _repeat(call, batches, given, outputs)
        call.witness = ()
    elif call.staged and step.derivatives and not function.seems_pure:
        given = inputs[: step.derivatives[0].arity]
        _repeat(call, step.batches, given, guest.launch(Step(call, step.batches), given, ())[0])
        function.seems_pure = True
    launched = guest.launch(step, inputs, wrt)
    if call.witness is None and not call.staged:
        call.witness = step.batches, inputs, launched[0]
    return launched


def _repeat(call: Call, batches: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    again, _ = call.guest.launch(Step(call, batches), inputs, ())
    if not all(map(_agree, outputs, again)):
        raise BridgeRuntimeError(
            f"{call.function.name} runs again for this derivative, so it must be pure, but it gave "
            "other values for the same arguments. Pass in as arguments its random numbers, and "
            "whatever else changes between calls."
        )


def _agree(first: Any, second: Any) -> bool:
    """Whether two arrays are equal, but for the order in which a kernel happened to add."""
    a, b = (Move(each, NUMPY, quiet=True).array for each in (first, second))
    dtype = NUMPY.dtype_of(a)
    if a.shape != b.shape or dtype not in _dtypes.INEXACT:
        return np.array_equal(a, b)
    if dtype in _dtypes.NARROW:
        a, b, tolerance = a.astype(np.float32), b.astype(np.float32), 2e-2
    else:
        tolerance = float(np.finfo(a.dtype).eps) ** 0.5
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))
