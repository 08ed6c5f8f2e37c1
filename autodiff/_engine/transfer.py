"""The one op that changes an array's library, device or dtype. Its backward is the reverse move."""

from typing import Any

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.graph import OpNode
from gradbridge.autodiff._engine.op import Op
from gradbridge.autodiff._engine.record import record
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import BORROWED, Tensor


def _replay(
    xp: Namespace, x: Array, /, place: tuple[Any, ...], constant: bool, line: str | None
) -> Array:
    """The op's forward. `transfer` makes the first move itself, so only a replay calls this."""
    with events.origin("replay", line):
        return Move(x, *place, constant=constant).array


# The engine moves every gradient to its operand's library, device and dtype, so the slope is 1.
TRANSFER = Op("transfer", _replay, {"x": 1}, memory_bound=True)


def transfer(x: Tensor, target: Adapter, device: str | None, dtype: str | None) -> Tensor:
    """`x` in the target library; None keeps the dtype, and the device where that is possible."""
    constant = not x._guards  # nobody can write to its memory
    unshared = "a source that could change before backward" if x._guards is BORROWED else None
    move = Move(x._checked(), target, device, dtype, constant=constant, unshared=unshared)
    out = move.array
    place = target, target.device_of(out), target.dtype_of(out)
    if place[2] not in INEXACT:
        out = decided("bool" if place[2] == "bool" else "int", (x,), {}, out)
    line = events.users_line() if events.listeners else None
    static = {"place": place, "constant": constant, "line": line}
    guards = () if move.copied else x._guards
    result = record(TRANSFER, (x,), static, out, target, guards, MODES.get())
    if isinstance(result._node, OpNode):
        result._node.line = line
    return result
