"""The modes that ops run under. Each thread, and each asyncio task, has its own."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

from gradbridge.adapters import _registry
from gradbridge.adapters._backend import parse_dtype
from gradbridge.adapters._errors import BridgeValueError


@dataclass(slots=True)
class Modes:
    grad: bool = True
    balanced: bool = False
    autocast: str | None = None
    peeked: list[Any] | None = None  # collects the tracked Tensors whose raw data is read


MODES = ContextVar("gradbridge modes", default=Modes())  # noqa: B039 (replaced, never edited)


@contextlib.contextmanager
def changed(**modes: Any) -> Iterator[None]:
    token = MODES.set(replace(MODES.get(), **modes))
    try:
        yield
    finally:
        MODES.reset(token)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Record nothing on the tape, or across a bridge, in this block or decorated function."""
    with changed(grad=False):
        yield


@contextlib.contextmanager
def checkpointing(strategy: Literal["balanced", "none"]) -> Iterator[None]:
    """Choose what the forward pass in this block keeps for backward, on the tape and in torch.

    "none" stores every value that backward reads. "balanced" keeps the recipe of a value that is
    cheap to redo, wherever that holds fewer bytes. The gradients have the same bits.
    """
    if strategy not in ("balanced", "none"):
        raise BridgeValueError(
            f'There is no checkpointing strategy {strategy!r}. Pass "balanced" or "none".'
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(changed(balanced=strategy == "balanced"))
        for adapter in _registry.in_use():
            stack.enter_context(adapter.checkpointing(strategy))
        yield


@contextlib.contextmanager
def autocast(dtype: Any = "float16") -> Iterator[None]:
    """Run the tape's matmul-like ops in half precision, and its reductions in float32.

    `dtype` is "float16" or "bfloat16", or None to suspend an enclosing block. Leaves and their
    gradients keep their dtypes, and float64 is never touched. torch has an autocast of its own.
    """
    name = parse_dtype(dtype)
    if name not in ("float16", "bfloat16", None):
        raise BridgeValueError(
            f'autocast cannot lower ops to {name}. Pass "float16", "bfloat16" or None.'
        )
    with changed(autocast=name):
        yield
