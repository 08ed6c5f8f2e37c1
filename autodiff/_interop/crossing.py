"""One differentiable crossing, whichever graphs it starts and ends in."""

from gradbridge.adapters._arrays.move import destination
from gradbridge.adapters._contract import autocast, events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._interop import join
from gradbridge.autodiff._modes import MODES, refuse_lost_modes
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand


def cross(array: Operand, target: Adapter, device: str | None, dtype: str | None) -> Result:
    """A raw array or a Tensor, as the target library's differentiable array."""
    refuse_lost_modes(MODES.get())
    autocast.carry_into_reruns()
    if type(array) is not Tensor:
        if owner_of(array) is target and (moved := _stay(array, target, device, dtype)) is not None:
            return moved
        array = join.enter(array)
    if target.autograd is not None:
        return join.leave(array, target, device, dtype)
    return transfer(array, target, device, dtype)


def _stay(array: Operand, adapter: Adapter, device: str | None, dtype: str | None) -> Result:
    """The move as one of the library's own differentiable ops, or None if it has none."""
    place = destination(array, adapter, adapter, device, dtype)
    moved = adapter.move_natively(array if MODES.get().grad else adapter.detach(array), *place)
    if moved is not None and events.listeners and not adapter.traced(array):
        _announce(array, moved, adapter)
        if adapter.autograd is not None and adapter.recording(moved) and moved is not array:
            origin, line = (adapter.device_of(array), adapter.dtype_of(array)), events.users_line()

            def reverse(grad: Operand) -> None:
                if events.listeners:
                    with events.origin("backward", line):
                        _announce(grad, adapter.move_natively(grad, *origin), adapter)

            adapter.autograd.observe(moved, reverse)
    return moved


def _announce(before: Array, after: Array, adapter: Adapter) -> None:
    here, there = adapter.device_of(before), adapter.device_of(after)
    reason = f"a move from {here} to {there}" if here != there else None
    if adapter.dtype_of(before) != adapter.dtype_of(after):
        reason = f"a cast to {adapter.dtype_of(after)}"
    events.announce_crossing(before, after, reason)
