"""The setting of `gb.amp.autocast`, and how a block applies it to the tape and to every library.

A setting is a hashable value: "float16", "bfloat16", `SUSPENDED`, or None outside of any block.
`current` reads it, and `entered` applies it on any thread, so code that runs later, or elsewhere,
can run under the setting of its caller.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal, TypeAlias

from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.block_stack import BlockStack
from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._contract.errors import BridgeRuntimeError

Setting: TypeAlias = Literal["float16", "bfloat16", "suspended"] | None

# `gb.amp.autocast(None)`. Unlike the absence of a block, it turns a library's own autocast off too.
SUSPENDED: Setting = "suspended"

# Each is called with a block's half dtype, or None, as the block begins. The tape registers here,
# because this layer cannot import it.
followers: list[Callable[[str | None, Undo], None]] = []


class _AutocastBlock:
    """One entry into a block, from its start until it ends."""

    __slots__ = ("checkpoints", "ended", "outer", "setting", "undo_libraries")

    def __init__(self, setting: Setting, outer: "_AutocastBlock | None") -> None:
        self.setting, self.outer, self.ended = setting, outer, False
        self.undo_libraries: Undo = []
        self.checkpoints: list[object] = []  # the checkpoints that were running as it began

    @property
    def dtype(self) -> str | None:
        return None if self.setting == SUSPENDED else self.setting

    def apply(self) -> None:
        self.apply_to(registry.in_use())

    def apply_to(self, adapters: list[Adapter]) -> None:
        for adapter in adapters:
            adapter.autocast(self.dtype, self.undo_libraries)

    def withdraw(self) -> None:
        while self.undo_libraries:
            self.undo_libraries[-1]()
            self.undo_libraries.pop()


# The setting follows an asyncio task, but the state of torch and of JAX belongs to a thread.
_innermost = ContextVar[_AutocastBlock | None]("gradbridge autocast", default=None)
_applied = BlockStack[_AutocastBlock]()


def current() -> Setting:
    """The setting of the innermost block that this thread, or this asyncio task, is in."""
    block = _innermost.get() and _open_block()
    return None if block is None else block.setting


def entered(setting: Setting) -> Block[None]:
    """A block in which `current()` is `setting`, and every library follows it."""
    return Block(functools.partial(start, setting))


def start(setting: Setting, undo: Undo) -> None:
    """Enter a setting until `undo` is run."""
    if setting is None and current() is None and not _applied.blocks:
        return
    block = _AutocastBlock(setting, _open_block())
    undo.append(functools.partial(_end, block))
    _innermost.set(block)
    for follow in followers:
        follow(block.dtype, undo)
    adapters = registry.in_use()  # first, or one that loads now would get the block twice
    block.checkpoints = [each for adapter in adapters for each in adapter.open_checkpoints()]
    _applied.blocks.append(block)
    block.apply_to(adapters)


def carry_into_reruns() -> None:
    """Make each enclosing checkpoint rerun its function under the setting of its first run.

    `torch.utils.checkpoint` restores torch's autocast for the rerun, but not that of JAX or the
    tape. So every call that crosses to another library calls this.

    Raises:
        BridgeRuntimeError: A rerun is under way, in a block that the first run was not in.
    """
    if (innermost := _open_block()) is None:
        return
    for adapter in registry.in_use():
        for checkpoint in adapter.open_checkpoints():
            block: _AutocastBlock | None = innermost
            # Skip the blocks that the function enters itself, since its rerun will enter them too.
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
    block.ended = True
    _innermost.set(_open_block())
    _applied.remove_ended()


def _apply_to_new_library(adapter: Adapter) -> None:
    for block in _applied.blocks:
        block.apply_to([adapter])


registry.on_load.append(_apply_to_new_library)
