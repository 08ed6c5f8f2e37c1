"""A step of a call that its host has staged: forward keeps its graph, and backward uses that."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._steps import purity
from gradbridge.adapters._steps.entry import enter
from gradbridge.adapters._steps.kept import Record
from gradbridge.adapters._steps.steps import Step

_UNSEEN = 8 << 20  # bytes that a graph is taken to hold if nothing has measured it


def forward(
    step: Step, arrays: Sequence[Array], addresses: Mapping[int, int], device: str
) -> tuple[list[Array], np.ndarray]:
    """A keyed step's outputs in the guest, and its key.

    `addresses` has the inputs that the host may overwrite once this returns. They are copied, until
    a backward has shown that the host leaves them in place.
    """
    call, kept = step.call, step.kept
    assert kept is not None
    leading = step.leading([each.shape for each in arrays]) if step.batches else ()
    key, borrowed = kept.new_key(leading), []
    stores = step.stores and key.size
    if stores:
        arrays, lends = list(arrays), call.guest.borrower(call) is not None
        copied = 0
        for i in addresses:
            if lends and kept.is_steady(i):
                borrowed.append(i)
                continue
            copied += arrays[i].nbytes
            if lends:
                arrays[i] = owner_of(arrays[i]).clone(arrays[i])
        kept.make_room(copied)
    outputs, pullback = call.guest.launch(step, enter(call, arrays), step.tracked)
    if stores and pullback is not None:
        if not kept.is_sized:
            seen = call.trace_info.nbytes * math.prod(leading)
            kept.size(copied + (pullback.weigh() if pullback.weigh else seen or _UNSEEN))
        run = step.tracked, step.batches, len(outputs), addresses, borrowed, device
        kept.add(key, Record(pullback, *run))
    return outputs, key


def derivative(
    step: Step,
    given: Sequence[Any],
    view: Callable[[Any], Array],
    addresses: Mapping[int, int],
    device: str,
) -> list[Array]:
    """A checked step's results in the guest, with None for zeros.

    `view` makes an array of any of the inputs `given`, most of which a kept backward never reads.
    """
    call, kept, (forward_mode, arity, wrt, of) = step.call, step.kept, step.derivatives[0]
    assert kept is not None
    key = purity.read(view(given[-1]))
    record, again = kept.take(key, addresses)
    if (
        record is None
        or forward_mode
        or len(step.derivatives) > 1
        or (record.batches, record.device) != (step.batches, device)
        or not (wrt == record.wrt or set(wrt).issubset(record.wrt))
    ):
        del record  # before its graph is built again
        inputs, witnesses = step.split(list(map(view, given)))
        # A batched branch also runs its backward for the examples that took the other one.
        ran = key[..., 0] == kept.tag
        return purity.repeat(step, enter(call, inputs), witnesses[:-1], ran)
    pullback, cotangents = record.pullback, [None] * record.outputs
    for position, i in enumerate(of, arity):
        cotangents[i] = view(given[position])
    saved = pullback.residuals
    if pullback.reads:
        saved = [
            *saved,
            *enter(call, [view(given[i]) for i in pullback.reads], len(pullback.reads)),
        ]
    grads = pullback.function(saved, enter(call, cotangents, 0), again)
    return list(grads) if wrt == record.wrt else [grads[record.wrt.index(i)] for i in wrt]
