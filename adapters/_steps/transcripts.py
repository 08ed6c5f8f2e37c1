"""Whether a function that is to run later than its call still does what it did at the call.

What it reads cannot be listed, but what it does can. So it is tried at the call, forward and
backward, and again when its host has finished tracing, and the two transcripts must agree.
"""

import contextlib
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._steps import purity
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import Spec
from gradbridge.adapters._steps.steps import Step


class Transcript:
    """What a call does on arguments of these kinds, as things stand now."""

    def __init__(self, call: Call, specs: Sequence[Spec]) -> None:
        self._specs = specs
        self._first = _tried(call, specs)

    def check(self, call: Call) -> None:
        """Raise if it now does something else."""
        second = _tried(call, self._specs)
        if _alike(self._first, second):
            return
        # The second trial may only have filled a cache, or no two trials may ever be alike.
        third = _tried(call, self._specs)
        if _alike(second, third):
            raise BridgeRuntimeError(
                f"{call.function.name} runs only later than its call, and something that it reads "
                "has changed since, so that it would compute other values. Pass what changes in as "
                "an argument, or give each call an object of its own. For a module's two modes, "
                "use gb.wrap_module twice."
            )


def _tried(call: Call, specs: Sequence[Spec]) -> list[object]:
    trial = call.trial()
    trial.bindings = call.bindings
    notes: list[object] = []
    with call.guest.scope(trial), np.errstate(all="ignore"):
        crossed = list(map(trial.crossed, specs))
        with contextlib.suppress(Exception):  # how far it gets is part of what it does
            if not call.guest.transcribe(trial, crossed, notes):
                _note_values(trial, crossed, notes)
    return notes


def _note_values(call: Call, specs: Sequence[Spec], notes: list[object]) -> None:
    """The outputs and the gradients for stand-ins."""
    guest, generator = call.guest, np.random.default_rng(0)
    wrt = [i for i, spec in enumerate(specs) if spec.dtype in INEXACT]
    outputs, pullback = guest.launch(Step(call), guest.stand_ins(specs), wrt)
    notes += [purity.read(each).copy() for each in outputs]
    if pullback is not None:
        cotangents = []
        for output in outputs:
            values = np.asarray(generator.uniform(1, 2, tuple(output.shape)), np.float32)
            place = guest.adapter, guest.adapter.device_of(output), guest.dtype_of(output)
            cotangents.append(
                Move(values, *place, quiet=True).array if place[2] in INEXACT else None
            )
        notes += [None if x is None else purity.read(x).copy() for x in pullback(cotangents)]


def _alike(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(
        type(a) is type(b) and (purity.agree(a, b) if adapter_of(a) else a == b)
        for a, b in zip(first, second, strict=True)
    )
