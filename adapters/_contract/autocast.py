"""The setting of `gb.amp.autocast`, and how a block applies it to the tape and to every library.

A setting is a hashable value: "float16", "bfloat16", `SUSPENDED`, or None outside of any block.
`current` reads it, and `entered` applies it on any thread, so code that runs later, or elsewhere,
can run under the setting of its caller.
"""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal, TypeAlias

from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._contract.errors import BridgeRuntimeError

Setting: TypeAlias = Literal["float16", "bfloat16", "suspended"] | None

# `gb.amp.autocast(None)`. Unlike the absence of a block, it turns a library's own autocast off too.
SUSPENDED: Setting = "suspended"

# Called with each block's half dtype, or None, by the layers above this one: so far, the tape.
followers: list[Callable[[str | None, Undo], None]] = []


class _AutocastBlock:
    """One entry into a block, from its start until it ends."""

    __slots__ = ("checkpoints", "ended", "outer", "setting", "undo_libraries")

    def __init__(self, setting: Setting, outer: "_AutocastBlock | None") -> None:
        self.setting, self.outer, self.ended = setting, outer, False
        self.undo_libraries: Undo = []
        self.checkpoints: list[object] = []  # the checkpointed functions that it lies inside

    @property
    def dtype(self) -> str | None:
        return None if self.setting == SUSPENDED else self.setting

    def reach(self, adapters: list[Adapter]) -> None:
        for adapter in adapters:
            adapter.autocast(self.dtype, self.undo_libraries)

    def withdraw(self) -> None:
        while self.undo_libraries:
            self.undo_libraries[-1]()
            self.undo_libraries.pop()


class _ThreadBlocks(threading.local):
    """The blocks that are applied to the libraries, whose own state belongs to a thread."""

    def __init__(self) -> None:
        self.stack: list[_AutocastBlock] = []


_innermost = ContextVar[_AutocastBlock | None]("gradbridge autocast", default=None)
_thread = _ThreadBlocks()


def current() -> Setting:
    """The setting of the innermost block that this thread, or this asyncio task, is in."""
    block = _innermost.get() and _open_block()
    return None if block is None else block.setting


def entered(setting: Setting) -> Block[None]:
    """A block in which `current()` is `setting`, and every library follows it."""
    return Block(functools.partial(start, setting))


def start(setting: Setting, undo: Undo) -> None:
    """Enter a setting as a part of another block."""
    if setting is None and current() is None and not _thread.stack:
        return
    block = _AutocastBlock(setting, _open_block())
    undo.append(functools.partial(_end, block))
    _innermost.set(block)
    for follow in followers:
        follow(block.dtype, undo)
    adapters = registry.in_use()  # first, so that one which loads now is not reached twice
    block.checkpoints = [each for adapter in adapters for each in adapter.open_checkpoints()]
    _thread.stack.append(block)
    block.reach(adapters)


def carry_into_reruns() -> None:
    """Have each checkpoint around the caller run again under the setting that it began in.

    A library restores only its own autocast for that, so code that leaves the library calls this.
    """
    if (innermost := _open_block()) is None:
        return
    for adapter in registry.in_use():
        for checkpoint in adapter.open_checkpoints():
            block: _AutocastBlock | None = innermost
            while block is not None and (block.ended or checkpoint in block.checkpoints):
                block = block.outer
            if block is None or adapter.rerun_under(checkpoint, entered(block.setting)):
                continue
            if block is innermost and block.dtype is not None:
                raise BridgeRuntimeError(
                    "Backward is running a checkpointed function again under gb.amp.autocast, "
                    "which its first run was not under. Call backward after the block."
                )


def _open_block() -> _AutocastBlock | None:
    block = _innermost.get()
    while block is not None and block.ended:
        block = block.outer
    return block


def _end(block: _AutocastBlock) -> None:
    """End a block, which a generator or a task may do before the blocks that began after it.

    A library can only restore its state in reverse order. So the later blocks are withdrawn
    first, and then applied again.
    """
    block.ended = True
    _innermost.set(_open_block())
    stack = _thread.stack
    first = next((at for at, each in enumerate(stack) if each.ended), len(stack))
    for each in reversed(stack[first:]):
        each.withdraw()
    stack[first:] = [each for each in stack[first:] if not each.ended]
    for each in stack[first:]:
        each.reach(registry.in_use())


def _reach_new_library(adapter: Adapter) -> None:
    for block in _thread.stack:
        block.reach([adapter])


registry.on_load.append(_reach_new_library)
