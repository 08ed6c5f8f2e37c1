"""Where a write goes: a plain array becomes a buffer at its first tracked write.

If the tracked values are another library's, the buffer moves to that library and its device. The
plain array is then out of date until it is refreshed.
"""

import weakref

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.packages import is_user_module
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Session, Value
from gradbridge.autodiff._transforms.differentiable.values import ATOMS, holds_tracked, leaves_of
from gradbridge.autodiff._writes.buffers import Buffer, buffer_of, new_buffer

MOVED_BUFFERS: weakref.WeakSet[Buffer] = (
    weakref.WeakSet()
)  # the buffers that live in another library


def note_private(result: object) -> Value:
    """Note and return a newly allocated array, to which no unfollowed code has a reference yet."""
    if type(result) is np.ndarray and (session := SESSION.get()) is not None:
        session.private.add(id(result))
    return result


def running_session() -> Session:
    """The session that a new buffer belongs to. It raises if none is running in this thread."""
    if (session := SESSION.get()) is None or not session.buffers.is_open:
        raise BridgeTypeError(
            "A tracked value was written to a plain array in another thread, or after the "
            "differentiable function that made this code had returned. Let a thread return its "
            "values, and call other code through gb.differentiable."
        )
    return session


def destination(target: object, source: object) -> Value:
    """What to write `source` to: a Tensor, unless `target` is an array that needs no gradient.

    A new buffer lives in the library, and on the device, of the first Tensor that it is given.
    """
    if type(target) is not np.ndarray or target.dtype.kind not in "fc":
        return target
    if (buffer := buffer_of(target)) is None:
        foreign = list(filter(_needs_a_move, leaves_of(source)))
        if not foreign and not holds_tracked(source):
            return target
        session, root = running_session(), NUMPY.root(target)
        if id(root) in session.arguments:
            session.arguments[id(root)] = root.copy()
        if session.scope.is_guest:
            session.initial_values[id(root)] = root.copy()
        buffer = new_buffer(target, session.buffers)
        if foreign:
            data = foreign[0]._data if type(foreign[0]) is Tensor else foreign[0]
            buffer.move_to(adapter := owner_of(data), adapter.device_of(data))
            MOVED_BUFFERS.add(buffer)
    return buffer.tensor(target)


def _needs_a_move(value: object) -> bool:
    """Whether it is a Tensor of another library that has writes, or any array on a GPU."""
    if type(value) is Tensor:
        return value._adapter is not NUMPY and value._adapter.has_views
    if type(value) in ATOMS or (adapter := adapter_of(value)) is None:
        return False
    return adapter.has_views and adapter.device_of(value) != "cpu"


def after_refresh(value: object) -> Value:
    """`value`, for a container that calls its `__hash__`, `__eq__` or `__index__` unfollowed.

    Those may read plain arrays, so the buffers that live in another library are copied back first.
    """
    if MOVED_BUFFERS and any(is_user_module(type(each).__module__) for each in leaves_of(value)):
        for buffer in list(MOVED_BUFFERS):
            if buffer.call.is_open:
                buffer.refresh()
    return value
