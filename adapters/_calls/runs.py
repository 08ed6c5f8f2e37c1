"""Running a step in the guest: the first run of a call, and then each of its derivatives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays import pools
from gradbridge.adapters._arrays.move import on_host
from gradbridge.adapters._calls import escapes
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.comparison import agree, not_repeated
from gradbridge.adapters._calls.forwards import Forward
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.invocations import Invocation
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import Pullback, with_replaced
from gradbridge.adapters._contract import autocast
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.types import Array


class Original(NamedTuple):
    """A first run, as far as a second one needs it. Its arrays are the guest's."""

    step: Step  # its batches, and the inputs that it tracked
    inputs: Sequence[Array]
    outputs: dict[int, Array]  # those that are known, by position
    snapshot: Snapshot | None
    generators: object = None
    ran: np.ndarray | None = None  # for a batch: the examples that have had a first run at all


def first_run(
    guest: Guest,
    call: Call,
    step: Step,
    inputs: Sequence[Array],
    wrt: Sequence[int],
    snapshot: Snapshot | None,
) -> tuple[list[Array], Skeleton, Forward]:
    """The outputs of a step that is no derivative, the rest of its result, and what it leaves."""
    if call.function.compiled:
        outputs, pullback, result = guest.launch_compiled(call, step, inputs, wrt)
        return outputs, result, Forward(step.batches, wrt, pullback, len(outputs), None, None)
    if call.function.escaped:
        escapes.refuse_use(guest, call, step, inputs, snapshot)
    may_draw = call.runs_as_asked and not (call.seeded or step.batches)
    generators = guest.generators() if may_draw and snapshot is not None else None
    invocation = Invocation(guest, call, snapshot)
    fn = invocation.of(step)
    if wrt and snapshot is not None:
        outputs, pullback = escapes.launch(guest, call, step, fn, inputs, wrt, snapshot)
    else:
        outputs, pullback = guest.launch(call, step, fn, inputs, wrt)
    if generators is not None and generators == guest.generators():
        generators = None
    assert invocation.result is not None
    forward = Forward(step.batches, wrt, pullback, len(outputs), snapshot, generators)
    return outputs, invocation.result, forward


def pullback_serves(forward: Forward, step: Step) -> bool:
    """Whether the saved pullback gives this derivative. If not, the function must run again.

    A pullback gives only the first derivative in reverse mode, of just that run.
    """
    if forward.pullback is None or len(step.derivatives) > 1 or step.batches != forward.batches:
        return False
    is_forward_mode, _, wrt, _ = step.derivatives[0]
    return not is_forward_mode and (wrt == forward.wrt or set(wrt).issubset(forward.wrt))


def pulled_positions(pullback: Pullback, arity: int, of: Sequence[int]) -> list[int]:
    """Where the `inputs` of `pull` stand among those of a derived step."""
    return [*pullback.reads, *range(arity, arity + len(of))]


def pull(
    forward: Forward, wrt: Sequence[int], of: Sequence[int], inputs: Sequence[Array], keep: bool
) -> Sequence[Array]:
    """The gradients for the inputs `wrt`, from the saved pullback. None stands for zeros.

    Args:
        inputs: Those that the pullback `reads`, and then a cotangent for each of the outputs `of`.
        keep: The pullback may be asked for again.
    """
    _, tracked, pullback, outputs, _, _ = forward
    assert pullback is not None
    count = len(pullback.reads)
    saved, cotangents = [*pullback.residuals, *inputs[:count]], inputs[count:]
    if len(of) < outputs:
        cotangents = with_replaced([None] * outputs, of, cotangents)
    try:
        # Each op's backward has the precision of its forward, whichever block is open now.
        with NOTHING if autocast.current() is None else autocast.entered(None):
            grads = pullback.function(saved, cotangents, keep)
    except Exception as error:
        pools.explain(error)
        raise
    return grads if tuple(wrt) == tracked else [grads[tracked.index(i)] for i in wrt]


def run_again(
    guest: Guest, call: Call, step: Step, inputs: Sequence[Array], original: Original
) -> list[Array]:
    """A derivative from a second run, which sees the state and the random numbers of the first.

    What no snapshot holds, such as a file or the inside of a compiled object, may have changed all
    the same. So the outputs of the second run are compared with those of the first.
    """
    if call.function.compiled:
        return guest.launch_compiled(call, step, inputs, ())[0]
    call = call._replace(generators=original.generators)

    def replay(step: Step, inputs: Sequence[Array], wrt: Sequence[int]) -> tuple[list[Array], bool]:
        invocation = Invocation(guest, call, original.snapshot, replays=True)
        results, _ = guest.launch(call, step, invocation.of(step), inputs, wrt)
        return results, _repeats(call, original, invocation.outputs or [])

    results, repeated = replay(step, inputs, ())
    # The derivative may have more batch axes than the first run had. Forward mode and batching may
    # also pick kernels that round otherwise, which is all there is to an output that cancels to
    # zero. So the function gets a second chance, in the very way that it first ran.
    while not repeated and not replay(original.step, original.inputs, original.step.tracked)[1]:
        if (example := _only_example(guest, original)) is None:
            raise not_repeated(call.function.name)
        original = example
    return results


def _repeats(call: Call, original: Original, outputs: Sequence[Array]) -> bool:
    pairs = [(first, outputs[i]) for i, first in original.outputs.items()]
    if (ran := original.ran) is not None and not ran.all():
        pairs = [(on_host(first)[ran], on_host(second)[ran]) for first, second in pairs]
    return all(agree(first, second, call.function.dtype) for first, second in pairs)


def _only_example(guest: Guest, original: Original) -> Original | None:
    """The run without its outermost batch axis, if all the outputs along that are copies of one."""
    batches, ran = original.step.batches, original.ran
    outputs = {i: on_host(each) for i, each in original.outputs.items()}
    if ran is None or not batches or not all((x == x[:1]).all() for x in outputs.values()):
        return None
    flags = zip(original.inputs, batches[-1], strict=True)
    return original._replace(
        step=original.step._replace(batches=batches[:-1]),
        inputs=[guest.first_example(x) if flag else x for x, flag in flags],
        outputs={i: each[0, ...] for i, each in outputs.items()},
        ran=ran[0],
    )
