"""Running a step on a host's arrays: the way in, the guest's work, and the way back."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from gradbridge.adapters._arrays.loans import Loan, loan_between
from gradbridge.adapters._contract.events import origin
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._steps import purity, staged
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.entry import Place, enter, leave
from gradbridge.adapters._steps.roles import NOTHING, Pullback
from gradbridge.adapters._steps.steps import Step


def run(
    step: Step, arrays: Sequence[Array], wrt: Sequence[int] = ()
) -> tuple[list[Any], Pullback | None]:
    """A step's outputs in the host and, if `wrt` names any inputs, the guest's pullback to them.

    The outputs of a keyed step end with its key, as a NumPy array.
    """
    call = step.call
    keys: list[Array] = []
    guest, host = call.guest, call.host
    devices = list(map(host.device_of, step.split(arrays)[0]))
    call.settle(devices)
    loan, block = _pass(call)
    with block:
        with guest.scope(call):
            if step.kept is None:
                outputs, pullback = purity.launch(step, enter(call, arrays, None, loan), wrt)
            elif step.derivatives:
                outputs = staged.derivative(step, arrays, lambda x: x, {}, call.home)
            else:
                outputs, *keys = staged.forward(step, arrays, {}, call.home)
        results = []
        for index, output in enumerate(outputs):
            like_input, i = step.origin(index) if step.derivatives else (False, index)
            if output is None:
                results.append(host.xp.zeros_like(arrays[i]))
            else:
                place = (devices[i], host.dtype_of(arrays[i])) if like_input else None
                results.append(leave(call, output, place, loan))
    if step.kept is not None:
        return results + keys, None
    if loan and pullback and pullback.reads:
        pullback = pullback._replace(views=loan.views([arrays[i] for i in pullback.reads]))
    return results, pullback


def pull(
    call: Call,
    pullback: Pullback,
    read: Sequence[Any],
    cotangents: Sequence[Array],
    places: Sequence[Place],
) -> list[Any]:
    """The host's gradients, each in its place. `read` has the inputs that the pullback reads."""
    (loan, block), views, count = _pass(call), pullback.views, len(read)
    with origin("backward", call.line), block:
        with call.guest.scope(call):
            if loan and views and views.addresses == list(map(call.host.address, read)):
                entered = [*views.arrays, *enter(call, cotangents, 0, loan)]
            else:
                entered = enter(call, [*read, *cotangents], count, loan)
            saved = [*pullback.residuals, *entered[:count]]
            grads = pullback.function(saved, entered[count:], True)
        return [leave(call, x, place, loan) for x, place in zip(grads, places, strict=True)]


def _pass(call: Call) -> tuple[Loan | None, AbstractContextManager[Any]]:
    """A loan, for a fixed program on the GPU of its arguments, and the block in which to run."""
    home, guest = call.home, call.guest.adapter
    if home == "cpu" and call.device is None:
        return None, NOTHING
    stays = call.device is None or guest.resolve(call.device) == home
    loan = loan_between(call.host, guest, home) if stays and call.function.compiled else None
    return loan, loan.block() if loan else on_hosts_stream(call)


def on_hosts_stream(call: Call) -> AbstractContextManager[Any]:
    """On a GPU, the guest's work joins the host's queue, which orders the use of shared memory."""
    guest, device = call.guest.adapter, call.function.device
    place = call.home if device is None else guest.resolve(device)
    return NOTHING if place == "cpu" else guest.on_stream(place, call.host)
