"""Finding which of the user's calls led to an error, so that the message can name it.

A protocol method such as `__array__` is not told who called it, so this reads the stack.
"""

import ast
import dis
import linecache
import sys
import traceback
from types import FrameType

_PASSING_ON = {"gradbridge", "numpy", "scipy", *sys.stdlib_module_names}
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")


def called_by_user() -> str | None:
    """The function that the user's innermost frame is calling, as it is spelt: "np.asarray"."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PASSING_ON:
            call = instruction_at(frame)
            if "CALL" not in call.opname or call.positions is None:
                return None
            return _from_source(frame, call.positions) or _from_bytecode(frame, call.positions)
    return None


def instruction_at(frame: FrameType) -> dis.Instruction:
    return [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti][-1]


def _from_source(frame: FrameType, place: dis.Positions) -> str | None:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return None
    for each in ast.walk(tree):
        if isinstance(each, ast.Call) and (each.end_lineno, each.end_col_offset) == place[1::2]:
            return ast.unparse(each.func)
    return None


def _from_bytecode(frame: FrameType, place: dis.Positions) -> str | None:
    """For code without source: the names that are loaded at the call's own line and column."""
    names = [
        each.argval if type(each.argval) is str else each.argval[-1]
        for each in dis.get_instructions(frame.f_code)
        if each.opname.startswith(_LOADS) and each.positions and each.positions[::2] == place[::2]
    ]
    # Code that gb.differentiable rewrote has its module of hooks among its constants.
    rewritten = any(type(each) is type(sys) for each in frame.f_code.co_consts)
    return None if rewritten else ".".join(names) or None
