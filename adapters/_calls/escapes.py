"""Tracked arrays that a function leaves behind in its state, as a cache or a recurrent state does.

Such an array belongs to the guest's graph of one call, and the host cannot see it. If a later call
computes from it, the gradient of that path is lost. So a later call first tries whether it does.
Once no derivative can come for the earlier call any more, the array is just a constant.
"""

import functools
import weakref
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._arrays.move import on_host
from gradbridge.adapters._calls import closures, linearity
from gradbridge.adapters._calls.calls import Call, Escaped
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.invocations import Invocation
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import Flat, Pullback
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array


def since(call: Call, before: Snapshot) -> list[Array]:
    """The tracked arrays that the function can reach now, and could not before."""
    if not before.note_run() or (after := call.snapshot()) is None:
        return []
    known = before.reach.leaves
    return [x for key, x in after.reach.leaves.items() if key not in known and closures.tracked(x)]


def launch(
    guest: Guest,
    call: Call,
    step: Step,
    fn: Flat,
    inputs: Sequence[Array],
    wrt: Sequence[int],
    before: Snapshot,
) -> tuple[list[Array], Pullback | None]:
    """`guest.launch` with some `wrt`, which notes the arrays that the function leaves behind."""
    found: list[list[Array]] = []

    def noted(*arrays: Array) -> list[Array]:
        outputs = fn(*arrays)
        if not found:  # any further run is a replay
            found.append(since(call, before))
            if found[0] and call.function.scaled and call.function.guest is call.host:
                raise left_by_the_side()
        return outputs

    outputs, pullback = guest.launch(call, step, noted, inputs, wrt)
    if found[0] and pullback is not None:
        lifetime = call.lifetime or weakref.ref(pullback.function)
        call.function.escaped += [Escaped(each, lifetime) for each in found[0]]
        found[0].clear()
    return outputs, pullback


def refuse_use(
    guest: Guest, call: Call, step: Step, inputs: Sequence[Array], snapshot: Snapshot | None
) -> None:
    """Raise if the step's outputs would depend on an array that an earlier call left behind."""
    function = call.function
    function.escaped = [each for each in function.escaped if each.lifetime() is not None]
    if not function.escaped or (snapshot := snapshot or call.snapshot()) is None:
        return
    reached = snapshot.reach.leaves
    function.escaped = [x for x in function.escaped if id(x[0]) in reached and guest.owns(x[0])]
    if not (escaped := [each.array for each in function.escaped]):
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
