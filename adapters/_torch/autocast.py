"""`gb.amp.autocast` in torch, and in the second run that `torch.utils.checkpoint` makes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType

import torch

from gradbridge.adapters._contract.blocks import Undo, enter
from gradbridge.adapters._torch import private


def start(kinds: Sequence[str], dtype: torch.dtype | None, undo: Undo) -> None:
    for kind in kinds:
        # torch's cache of cast weights would miss an optimizer's step inside the block, and would
        # hand a cast that was made under no_grad to a call that needs its gradient.
        enter(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False), undo)


def rerun_under(
    checkpoint: object, block: AbstractContextManager[None], kinds: Sequence[str]
) -> bool:
    if isinstance(checkpoint, FrameType):
        return False
    attribute = private.rerun_attribute(checkpoint)
    rerun = getattr(checkpoint, attribute)
    if getattr(rerun, "func", None) is not _run_under:
        setattr(checkpoint, attribute, functools.partial(_run_under, block, kinds, rerun))
    return True


def _run_under(
    block: AbstractContextManager[None],
    kinds: Sequence[str],
    rerun: Callable[..., object],
    *args: object,
) -> object:
    """The block is for the other libraries. torch restores its own state, which may differ."""
    own = [
        torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        for kind in kinds
    ]
    with block, contextlib.ExitStack() as stack:
        for each in own:
            stack.enter_context(each)
        return rerun(*args)
