"""The modes that ops run under. Each thread, and each asyncio task, has its own."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.backend import parse_dtype
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.types import DTypeLike

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(slots=True)
class Modes:
    grad: bool = True
    balanced: bool = False
    autocast: str | None = None
    peeked: list[Any] | None = None  # collects the tracked Tensors whose raw data is read
    # How deep in regions that a library will run again each block began, if it is on.
    no_grad_depth: int | None = None
    autocast_depth: int | None = None
    functional_depth: int | None = None  # that of `gb.grad` or `gb.vjp`

    def for_a_gradient(self) -> "Modes":
        """These modes inside `gb.grad`. Spelt out, because `replace` takes as long as five ops."""
        depths = None, self.autocast_depth, self.functional_depth or 0
        return Modes(True, self.balanced, self.autocast, self.peeked, *depths)


MODES = ContextVar("gradbridge modes", default=Modes())  # noqa: B039 (replaced, never edited)


@contextlib.contextmanager
def changed(**modes: Any) -> Iterator[None]:
    token = MODES.set(replace(MODES.get(), **modes))
    try:
        yield
    finally:
        MODES.reset(token)


class Block:
    """A mode, as a context manager or a decorator. It can be entered any number of times."""

    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        self._make = make
        self._open = threading.local()

    def __enter__(self) -> None:
        block = self._make()
        block.__enter__()
        vars(self._open).setdefault("blocks", []).append(block)

    def __exit__(self, *error: object) -> None:
        self._open.blocks.pop().__exit__(*error)

    def __call__(self, function: F) -> F:
        later = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(runs_later(function) for runs_later in later):
            raise BridgeTypeError(
                f"The body of {function.__name__} runs after its call has returned, so a decorator "
                "would not reach it. Use a with block inside it."
            )

        @functools.wraps(function)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with self._make():
                return function(*args, **kwargs)

        return decorated  # type: ignore[return-value]


def no_grad() -> Block:
    """Record nothing on the tape, or across a bridge, in this block or decorated function."""
    return Block(lambda: changed(grad=False, no_grad_depth=rerun_depth()))


def checkpointing(strategy: Literal["balanced", "none"]) -> Block:
    """Choose what the forward pass in this block keeps for backward, on the tape and in torch.

    "none" stores every value that backward reads. "balanced" keeps the recipe of a value that is
    cheap to redo, wherever that holds fewer bytes. The gradients have the same bits.
    """
    if strategy not in ("balanced", "none"):
        raise BridgeValueError(
            f'There is no checkpointing strategy {strategy!r}. Pass "balanced" or "none".'
        )

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        with changed(balanced=strategy == "balanced"), contextlib.ExitStack() as stack:
            for adapter in registry.in_use():
                stack.enter_context(adapter.checkpointing(strategy))
            yield

    return Block(block)


def autocast(dtype: DTypeLike = "float16") -> Block:
    """Run the tape's matmul-like ops in half precision, and its reductions in float32.

    `dtype` is "float16" or "bfloat16", or None to suspend an enclosing block. Leaves and their
    gradients keep their dtypes, and float64 is never touched. torch has an autocast of its own.
    """
    name = parse_dtype(dtype)
    if name not in ("float16", "bfloat16", None):
        raise BridgeValueError(
            f'autocast cannot lower ops to {name}. Pass "float16", "bfloat16" or None.'
        )
    return Block(lambda: changed(autocast=name, autocast_depth=rerun_depth() if name else None))


def rerun_depth(*, opaque: bool = False) -> int:
    return sum(graph.rerun_depth(opaque=opaque) for graph in registry.graphs())


def refuse_lost_modes(modes: Modes) -> None:
    """Raise if backward would run the calling code again, outside a block that it is in now."""
    for block, depth in (("no_grad", modes.no_grad_depth), ("amp.autocast", modes.autocast_depth)):
        if depth is not None and rerun_depth() > depth:
            raise BridgeRuntimeError(
                f"gb.{block} is on outside a checkpointed function that crosses a bridge. Backward "
                "runs that function again without restoring the mode, so the two runs could "
                "differ. Enter the block inside the function."
            )
    if modes.functional_depth is not None and rerun_depth(opaque=True) > modes.functional_depth:
        raise BridgeRuntimeError(
            "gb.grad and gb.vjp cannot see into a reentrant checkpoint. Pass use_reentrant=False."
        )
