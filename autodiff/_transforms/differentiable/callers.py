"""What the code between a differentiable function and `gb.grad` may use once that has returned."""

import dis
import sys
import traceback
from types import FrameType

import numpy as np

from gradbridge.autodiff._call_site import instruction_at
from gradbridge.autodiff._transforms.differentiable import reach
from gradbridge.autodiff._transforms.differentiable.buffers import root_of
from gradbridge.autodiff._writes.calls import run_inside


def used_later() -> set[int]:
    """The ids of the allocations that the user's frames, up to the outermost scope, can reach."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    scopes = [index for index, frame in enumerate(frames) if frame.f_code is run_inside.__code__]
    roots = []
    for frame in frames[: max(scopes, default=len(frames))]:
        if not reach.is_library(frame.f_globals.get("__name__")):
            names = _names_beside_the_call(frame)
            for namespace in (dict(frame.f_locals), frame.f_globals):
                roots += [value for value, _ in reach.named(namespace, names)]
    found = (value for value, _ in reach.references([roots]))
    return {id(root_of(each)) for each in found if isinstance(each, np.ndarray)}


def _names_beside_the_call(frame: FrameType) -> set[str]:
    """The names that the frame's code loads, but for the call in progress, if that runs once."""
    code = list(dis.get_instructions(frame.f_code))
    call = instruction_at(frame).positions
    if any("BACKWARD" in each.opname for each in code):
        call = None
    names: set[str] = set()
    for each in code:
        if "LOAD" in each.opname and not _within(each.positions, call):
            loaded = each.argval if type(each.argval) is tuple else [each.argval]
            names.update(name for name in loaded if type(name) is str)
    return names


def _within(part: dis.Positions | None, whole: dis.Positions | None) -> bool:
    if part is None or whole is None or None in (*part, *whole):
        return False
    return whole[::2] <= part[::2] and part[1::2] <= whole[1::2]  # (line, column) of each end
