"""`gb.amp.autocast` in torch, and in the second run that `torch.utils.checkpoint` makes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType

import torch

from gradbridge.adapters._contract.blocks import Undo, enter
from gradbridge.adapters._torch import private


def start(device_types: Sequence[str], dtype: torch.dtype | None, undo: Undo) -> None:
    """Enter `torch.autocast` for each device type until `undo` is run. None disables it."""
    for device_type in device_types:
        # torch's cache of cast weights would miss an optimizer's step inside the block, and would
        # hand a cast that was made under no_grad to a call that needs its gradient.
        enter(
            torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False), undo
        )


def rerun_under(
    checkpoint: object, block: AbstractContextManager[None], device_types: Sequence[str]
) -> bool:
    """Make backward rerun a checkpointed function inside `block`; False if the rerun has begun.

    `checkpoint` is an item of `private.open_checkpoints`, which gives a frame for a running rerun.
    """
    if isinstance(checkpoint, FrameType):
        return False
    attribute = private.rerun_attribute(checkpoint)
    rerun = getattr(checkpoint, attribute)
    if getattr(rerun, "func", None) is not _run_under:  # an earlier crossing may have set it
        setattr(checkpoint, attribute, functools.partial(_run_under, block, device_types, rerun))
    return True


def _run_under(
    block: AbstractContextManager[None],
    device_types: Sequence[str],
    rerun: Callable[..., object],
    *args: object,
) -> object:
    """Rerun with the block applied to the other libraries, and torch's autocast unchanged.

    torch has just restored its restored state, which the user may have set apart from the block's.
    """
    restored = [
        torch.autocast(
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
        )
        for device_type in device_types
    ]
    with block, contextlib.ExitStack() as stack:
        for each in restored:
            stack.enter_context(each)
        return rerun(*args)
