"""What becomes of the buffers of a differentiable function when it returns.

The result gets Tensors. A buffer that outlives the call is a plain array again, which could be read
without its gradient. So it may do that only if no code of the user's is waiting between the call
and the transform.
"""

import functools
import gc
import sys
import traceback
import weakref
from collections.abc import Iterable
from types import FunctionType

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import packages, stores, subclasses
from gradbridge.autodiff._transforms.differentiable.session import Session, Value
from gradbridge.autodiff._transforms.differentiable.values import (
    ATOMS,
    is_array,
    leaves_of,
    over_numpy,
)
from gradbridge.autodiff._writes.buffers import Buffer, buffer_of, cannot_hold
from gradbridge.autodiff._writes.calls import run_inside


class _Handover:
    """Exchanges buffers for Tensors, which no longer refer to the plain memory."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._originals: dict[Tensor, weakref.ref[np.ndarray]] = {}

    def to_tensor(self, value: Value) -> Value:
        array = value._data if over_numpy(value) else value
        if type(array) is not np.ndarray or (buffer := buffer_of(array)) is None:
            return value
        if buffer.call is self._session.buffers and buffer.storage is None:
            buffer.move_to(NUMPY)
        tensor = buffer.tensor(array)
        if type(value) is Tensor:
            value._data, value._alias, value._known_node = tensor._data, tensor._alias, None
            return value
        self._originals[tensor] = weakref.ref(array)
        return tensor

    def to_array(self, value: object) -> Value:
        """Undo `to_tensor`, where the array is still alive."""
        original = self._originals.get(value) if type(value) is Tensor else None
        return value if original is None or original() is None else original()

    def to_result(self, value: Value, *, for_user: bool) -> Value:
        """`to_tensor`, which drops a subclass for a transform. The user's code would need it."""
        if subclasses.is_subclass_instance(value) and buffer_of(value) is not None:
            if for_user or (isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)):
                what = f"Outside the differentiable function, a {type(value).__name__}"
                raise cannot_hold(what, "Return a plain array")
            value = subclasses.base_view(value)
        return self.to_tensor(value)

    def in_stores(self, objects: Iterable[Value] = ()) -> None:
        """Exchange what the call has stored, and the attributes or items of these objects."""
        for each in objects:
            if type(each) not in ATOMS and not isinstance(each, Tensor | np.ndarray):
                stores.note_attributes(each)
            for cell in each.__closure__ or () if type(each) is FunctionType else ():
                stores.note_attributes(cell)
        stores.exchange(self._session.stores.values(), self.to_tensor)


def hand_over(session: Session, result: list[Value], given: list[Value], inside: bool) -> None:
    """Put Tensors in the place of the buffers that the caller is to get, or else raise.

    Args:
        result: A list that has the only reference to the result, and gets the new one.
        given: The function's `self`, and its arguments.
        inside: Whether a transform is running. If not, the caller is the whole program.
    """
    has_near_caller, has_far_caller = _waiting_frames() if inside else (True, True)
    handover = _Handover(session)
    to_result = functools.partial(handover.to_result, for_user=has_near_caller)
    result[0] = stores.within_containers(to_result)(result[0])
    if not has_near_caller:  # the transform takes any tree
        result[0] = trees.map_leaves(to_result, result[0], refused=None)
        if any(
            type(x) not in subclasses.PLAIN_TYPES for x in trees.flatten(result, refused=None)[0]
        ):
            handover.in_stores()
    if session.scope.is_guest and _holds_buffer(given[1:]):  # gb.wrap copies them back
        handover.in_stores(given[1:])

    def outliving() -> list[Buffer]:
        """The buffers that the user's waiting code could read without their gradient."""
        # A transform never passes on a write to its arguments, so only a near caller expects one.
        exempt = () if inside and has_near_caller else session.arguments
        buffers = list(session.buffers.items()) if has_near_caller or has_far_caller else []
        return [buffer for key, buffer in buffers if key not in exempt]

    # Each step frees more buffers, and costs more than the one before.
    if outliving():
        handover.in_stores()
    if outliving():
        handover.in_stores([*given, *leaves_of(result)])
    if outliving():
        gc.collect()  # it may be garbage with a cycle
    if buffers := outliving():
        stores.exchange(session.stores.values(), handover.to_array)
        shape = buffers[0].memory.ghost.shape
        raise BridgeRuntimeError(
            f"Tracked values were written to a plain array of shape {shape} "
            "that outlives this call of a differentiable function, so its caller could read them "
            "without their gradient. Put gb.differentiable on the function that gb.grad or gb.wrap "
            "calls, or make the array inside and return it. A function under gb.checkpoint must "
            "return it."
        )


def _holds_buffer(arguments: list[Value]) -> bool:
    trees_given = [each for each in arguments if not is_array(each)]
    return any(is_array(x) and buffer_of(x) for x in trees.flatten(trees_given, refused=None)[0])


def _waiting_frames() -> tuple[bool, bool]:
    """Whether the user's code waits for this call: near or far.

    A near caller runs inside the innermost transform, and a far one between two transforms.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    scopes = [index for index, frame in enumerate(frames) if frame.f_code is run_inside.__code__]
    users = [packages.is_user_module(frame.f_globals.get("__name__")) for frame in frames]
    first, last = min(scopes, default=len(frames)), max(scopes, default=0)
    return any(users[:first]), any(users[first:last])
