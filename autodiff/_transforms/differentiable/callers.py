"""What the code between a differentiable function and `gb.grad` may use once that has returned."""

import dis
import itertools
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._call_site import instruction_at
from gradbridge.autodiff._transforms.differentiable import reach
from gradbridge.autodiff._writes.calls import run_inside


def used_later() -> tuple[set[int], set[int]]:
    """The ids of the allocations in reach of the frames in the innermost scope, and in the rest."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    scopes = [index for index, frame in enumerate(frames) if frame.f_code is run_inside.__code__]
    first, last = min(scopes, default=len(frames)), max(scopes, default=0)
    return _allocations(frames[:first]), _allocations(frames[first:last])


def _allocations(frames: Sequence[FrameType]) -> set[int]:
    roots = []
    for frame in frames:
        if not reach.is_library(frame.f_globals.get("__name__")):
            names = _live_names(frame)
            for namespace in (dict(frame.f_locals), frame.f_globals):
                roots += [value for value, _ in reach.named(namespace, names)]
    found = (value for value, _ in reach.references([roots]))
    return {id(NUMPY.root(each)) for each in found if isinstance(each, np.ndarray)}


def _live_names(frame: FrameType) -> set[str]:
    """The names whose present values the frame may use after the call that it is making."""
    code, call = list(dis.get_instructions(frame.f_code)), instruction_at(frame)
    start = call.offset
    for each in reversed(code):
        if "BACKWARD" in each.opname and each.offset > start:
            start = min(start, each.argval)
    after = [each for each in code if each.offset > call.offset]
    stores = itertools.takewhile(lambda x: x.opname.startswith(("STORE_FAST", "UNPACK")), after)
    rebound = {name for each in stores for name in _names(each)[: each.opname.count("STORE")]}
    # Other operands of an expression around the call have been loaded, and wait on the stack.
    around = [each for each in after if _within(call, each) and "JUMP" not in each.opname]
    waiting = [x for x in code if not _within(x, call) and any(_within(x, y) for y in around)]
    later = [each for each in code if each.offset >= start]
    return _loaded(waiting) | (_loaded(later) - rebound)


def _loaded(code: list[dis.Instruction]) -> set[str]:
    return {name for each in code if "LOAD" in each.opname for name in _names(each)}


def _names(instruction: dis.Instruction) -> list[str]:
    """Since Python 3.13, one instruction may have two."""
    names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
    return [name for name in names if type(name) is str]


def _within(part: dis.Instruction, whole: dis.Instruction) -> bool:
    inner, outer = part.positions, whole.positions
    if inner is None or outer is None or None in (*inner, *outer):
        return False
    return outer[::2] <= inner[::2] and inner[1::2] <= outer[1::2]  # (line, column) of each end
