"""Tracked arrays that a function leaves behind in its state, as a cache or a recurrent state does.

Such an array belongs to the guest's graph of one call, and the host cannot see it. If a later call
computes from it, the gradient of that path is lost. So a later call first tries whether it does.
"""

import functools
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._arrays.move import on_host
from gradbridge.adapters._calls import closures, linearity
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.invocations import Invocation
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import Flat
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array


def since(call: Call, before: Snapshot) -> list[Array]:
    """The tracked arrays that the function can reach now, and could not before."""
    if before.holds_the_same_objects() or (after := call.snapshot()) is None:
        return []
    known = before.reach.leaves
    return [x for key, x in after.reach.leaves.items() if key not in known and closures.tracked(x)]


def noting(call: Call, before: Snapshot, fn: Flat) -> Flat:
    """`fn`, whose first run notes the arrays that it leaves behind."""
    runs = [before]

    def noted(*arrays: Array) -> list[Array]:
        outputs = fn(*arrays)
        if runs and (escaped := since(call, runs.pop())):
            if call.function.scaled and call.function.guest is call.host:
                raise left_by_the_side()
            call.function.escaped += escaped
        return outputs

    return noted


def refuse_use(
    guest: Guest, call: Call, step: Step, inputs: Sequence[Array], snapshot: Snapshot | None
) -> None:
    """Raise if the step's outputs would depend on an array that an earlier call left behind."""
    function = call.function
    reached = {} if snapshot is None else snapshot.reach.leaves
    function.escaped[:] = escaped = [
        x for x in function.escaped if id(x) in reached and guest.owns(x)
    ]
    if snapshot is None or not escaped:
        return
    invocation = Invocation(
        guest, call._replace(generators=guest.generators()), snapshot, replays=True
    )

    def of_escaped(*arrays: Array) -> list[Array]:
        given = map(guest.shield, arrays[: len(escaped)])
        invocation.substitutes = dict(zip(map(id, escaped), given, strict=True))
        return invocation.of(step)(*arrays[len(escaped) :])

    probed = [*map(guest.values, escaped), *inputs]
    before = function.snapshots.current(call.roots())
    try:
        outputs, pullback = guest.launch(
            invocation.call, step, of_escaped, probed, range(len(escaped))
        )
        assert pullback is not None
        grads = pullback(list(map(functools.partial(_probe, guest), outputs)))
    finally:
        before.roll_back(function.name)
    if any(each is not None and np.nan_to_num(on_host(each)).any() for each in grads):
        raise BridgeRuntimeError(
            f"{function.name} computes from an array that an earlier call left in its state, as a "
            "cache or a recurrent layer does. That array depends on the earlier call's arguments, "
            "which would not get this part of their gradient. Return it and pass it in again, or "
            "detach it where it is stored."
        )


def left_by_the_side() -> BridgeRuntimeError:
    return BridgeRuntimeError(
        "A value left a stage with scale_gradients=True by a list, an attribute or a hook, so its "
        "gradient would not be scaled. Return it with the stage's other results, or detach it."
    )


def _probe(guest: Guest, output: Array) -> Array:
    spec = guest.spec_of(output)
    return guest.constant(linearity.probe(spec), output) if spec.dtype in INEXACT else None
