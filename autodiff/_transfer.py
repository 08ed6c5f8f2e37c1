"""The one op that changes an array's library, device or dtype. Its backward is the reverse move."""

from typing import Any

from gradbridge.adapters._adapter import Adapter
from gradbridge.adapters._move import Move
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._op import Op
from gradbridge.autodiff._record import record
from gradbridge.autodiff._tensor import BORROWED, Tensor


def _again(xp: Any, x: Any, /, target: Adapter, device: str, dtype: str, constant: bool) -> Any:
    return Move(x, target, device, dtype, constant=constant).array


# The engine moves every gradient to its operand's library, device and dtype, so the slope is 1.
TRANSFER = Op("transfer", _again, {"x": 1}, memory_bound=True)


def transfer(x: Tensor, target: Adapter, device: str | None, dtype: str | None) -> Tensor:
    """`x` in the target library; None keeps the dtype, and the device where that is possible."""
    constant = not x._guards
    unshared = "a source that could change before backward" if x._guards is BORROWED else None
    move = Move(x._checked(), target, device, dtype, constant=constant, unshared=unshared)
    out = move.array
    place = {"target": target, "device": target.device_of(out), "dtype": target.dtype_of(out)}
    guards = () if move.copied else x._guards
    return record(TRANSFER, (x,), {**place, "constant": constant}, out, target, guards, MODES.get())
