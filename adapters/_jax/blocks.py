"""Entering `gb.amp.autocast`, `gb.checkpointing` and `gb.trace` in JAX."""

import contextlib
import functools

from jax.extend.core import set_current_trace

from gradbridge.adapters._contract.block_stack import BlockStack
from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._jax import private, tasks
from gradbridge.adapters._jax.autocast import CastOptions, autocasting, intercepted
from gradbridge.adapters._jax.interceptor import SETTINGS, JaxInterceptor
from gradbridge.adapters._jax.replay import Replaying


class _BlockEntry:
    """One entry into a block, with the fields of `Settings` that it changes."""

    def __init__(self, changes: dict[str, object]) -> None:
        self.changes, self.ended = changes, False
        self.autocast_of_task = tasks.setting_of_task()
        self.applied = contextlib.ExitStack()

    def apply(self) -> None:
        """Replace the interceptors on top of JAX's stack by those that the new settings need.

        Autocast always lies above "balanced", so that "balanced" sees the casts and can redo them.
        """
        settings, enter = SETTINGS.value._replace(**self.changes), self.applied.enter_context
        trace, replaying = private.current_trace(), None
        while isinstance(trace, JaxInterceptor):
            trace, replaying = trace.parent_trace, trace
        is_transforming = private.is_transforming(trace)
        if settings.by_task and "autocast" not in self.changes:  # the thread's may be another's
            settings = settings._replace(autocast=self.autocast_of_task)
        if is_transforming:  # no other task can run before the transformation has ended
            settings = settings._replace(by_task=False)
        elif settings.autocast not in (None, "suspended") and tasks.in_event_loop():
            settings = settings._replace(by_task=True)
        enter(SETTINGS(settings))
        enter(set_current_trace(trace))
        if settings.balanced and is_transforming:
            enter(Replaying(trace, replaying).pushed())
        if settings.by_task and not is_transforming:
            enter(intercepted(CastOptions(settings), tasks.AutocastingByTask))
        elif settings.autocast is not None:
            enter(autocasting(settings))

    def withdraw(self) -> None:
        self.applied.close()


_stack = BlockStack[_BlockEntry]()


def start(undo: Undo, **changes: object) -> None:
    """Change these fields of `Settings` on this thread, until `undo` is run."""
    entry = _BlockEntry(changes)
    undo.append(functools.partial(_end, entry))
    _stack.blocks.append(entry)
    entry.apply()


def _end(entry: _BlockEntry) -> None:
    entry.ended = True
    _stack.remove_ended()
