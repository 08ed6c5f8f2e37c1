"""Storing a guest's residuals, the arrays that its pullback keeps, as torch's saved tensors.

torch's hooks for checkpointing and offloading then see them, and can free or move them.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._calls.device_transit import on_hosts_stream
from gradbridge.adapters._calls.eager import EagerCall
from gradbridge.adapters._calls.types import with_replaced

Origins: TypeAlias = Sequence[tuple[int, str]]  # each one's position, and its device in the guest


def handed_over(eager: EagerCall) -> tuple[EagerCall, Origins, list[torch.Tensor]]:
    """Take the residuals out of a call. Returns the rest, their origins, and a tensor over each."""
    guest, host, pullback = eager.call.function.guest, eager.call.host, eager.forward.pullback
    assert pullback is not None
    origins, tensors = [], []
    for i, residual in enumerate(pullback.residuals):
        if guest.owns(residual) and residual.ndim and host.holds(str(residual.dtype)):
            origins.append((i, guest.device_of(residual)))
            tensors.append(Move(residual, host, lent=True).array)
    rest = with_replaced(pullback.residuals, [i for i, _ in origins], [None] * len(origins))
    return eager.with_pullback(pullback._replace(residuals=rest)), origins, tensors


def taken_back(eager: EagerCall, origins: Origins, saved: Sequence[torch.Tensor]) -> EagerCall:
    """The call with its residuals again, which are the last of the saved tensors."""
    call, pullback = eager.call, eager.forward.pullback
    assert pullback is not None
    with on_hosts_stream(call, eager.home), eager.guest.scope(call):
        pairs = zip(saved[-len(origins) :], origins, strict=True)
        arrays = [Move(x, call.function.guest, device, lent=True).array for x, (_, device) in pairs]
    residuals = with_replaced(pullback.residuals, [i for i, _ in origins], arrays)
    return eager.with_pullback(pullback._replace(residuals=residuals))
