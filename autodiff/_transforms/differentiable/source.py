"""A function's rewritten code, from source that is shown to be the source of what runs."""

import __future__

import ast
import copy
import dis
import functools
import importlib
import linecache
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable.rewrite import HOOKS, Rewriter

# By id, because equal code objects may come from different files. None: it cannot be read.
_REWRITTEN: dict[int, CodeType | None] = {}
_OURS: set[int] = set()

_BY_OPERAND = frozenset(dis.hasconst + dis.hasname + dis.haslocal + dis.hasfree)
_BY_OPERATOR = (
    "BINARY_",
    "COMPARE_OP",
    "CONTAINS_OP",
    "IS_OP",
    "UNARY_",
    "BUILD_",
    "LOAD_SMALL_INT",
)

_Name = tuple[str, int]  # a code object's qualified name and first line


def rewritten(function: Function) -> Function | None:
    """The function with hooks, over the same globals and closure. None if it cannot be read."""
    code = function.__code__
    if id(code) in _OURS:
        return function
    if id(code) not in _REWRITTEN:
        _REWRITTEN[id(code)] = _rewrite(code, function.__globals__)
        weakref.finalize(code, _REWRITTEN.pop, id(code), None)
    new = _REWRITTEN[id(code)]
    return new and copy_of(function, new, function.__closure__)


def copy_of(
    function: Function, code: CodeType, closure: tuple[CellType, ...] | None
) -> FunctionType:
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def is_rewritten(code: CodeType) -> bool:
    return id(code) in _OURS


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _rewrite(code: CodeType, namespace: dict[str, object]) -> CodeType | None:
    found = (_from_text(code, *each) for each in _texts(code.co_filename, namespace))
    return next(filter(None, found), None)


def _texts(filename: str, namespace: dict[str, object]) -> Iterator[tuple[str, str]]:
    """Where the source may be. The code's file name can be lost, as it is after cloudpickle."""
    for name in dict.fromkeys([filename, str(namespace.get("__file__"))]):
        linecache.checkcache(name)  # the module may have been edited and reloaded
        yield "".join(linecache.getlines(name, namespace)), name
    if filename == "<string>":  # python -c
        yield from ((argument, filename) for argument in sys.orig_argv)


def _from_text(code: CodeType, text: str, filename: str) -> CodeType | None:
    flags = code.co_flags & __future__.annotations.compiler_flag
    for statement in _statements(text, filename):
        first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", ())])
        if not first <= code.co_firstlineno <= (statement.end_lineno or first):
            continue
        # pytest compiles its own version of each assert.
        skipped = _asserts(statement) if _has_pytest_asserts(code) else set()
        wanted = _fingerprint(code, skipped)
        for old, new in _compiled(statement, filename, flags).get(_name(code), ()):
            if old.co_freevars == code.co_freevars and _fingerprint(old, skipped) == wanted:
                return new
    return None


@functools.lru_cache(maxsize=32)
def _statements(text: str, filename: str) -> list[ast.stmt]:
    try:
        return ast.parse(text, filename).body
    except (SyntaxError, ValueError):
        return []


@functools.lru_cache(maxsize=256)
def _compiled(
    statement: ast.stmt, filename: str, flags: int
) -> dict[_Name, list[tuple[CodeType, CodeType]]]:
    """Each code object in a top-level statement, as written and as rewritten. Nothing is run."""

    def by_name(statement: ast.stmt) -> dict[_Name, list[CodeType]]:
        module = ast.fix_missing_locations(ast.Module([statement], []))
        code = compile(module, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
        found = defaultdict(list)
        for each in nested(code):
            found[_name(each)].append(each)
        return found

    try:
        old, new = by_name(statement), by_name(Rewriter().visit(copy.deepcopy(statement)))
    except (SyntaxError, RecursionError):
        return {}
    return {
        name: list(zip(codes, map(_linked, new[name]), strict=True))
        for name, codes in old.items()
        if len(codes) == len(new[name])
    }


def _linked(code: CodeType) -> CodeType:
    """The code with the hooks among its constants. They rewrite in turn, so are found by name."""
    hooks = importlib.import_module(f"{__package__}.hooks")
    constants = (
        _linked(each)
        if type(each) is CodeType
        else hooks
        if type(each) is str and each == HOOKS
        else each
        for each in code.co_consts
    )
    code = code.replace(co_consts=tuple(constants))
    _OURS.add(id(code))
    weakref.finalize(code, _OURS.discard, id(code))
    return code


def _name(code: CodeType) -> _Name:
    return code.co_qualname, code.co_firstlineno


def _has_pytest_asserts(code: CodeType) -> bool:
    return any("@pytest_ar" in each.co_names for each in nested(code))


def _asserts(statement: ast.stmt) -> set[int]:
    asserts = (each for each in ast.walk(statement) if isinstance(each, ast.Assert))
    return {line for each in asserts for line in range(each.lineno, (each.end_lineno or 0) + 1)}


def _fingerprint(code: CodeType, skipped: set[int]) -> set[object]:
    """Every name, constant and operator with its place in the source, but for the skipped lines.

    The bytecode itself differs with what else was compiled in the same go, as in a notebook.
    """
    count = code.co_argcount + code.co_kwonlyargcount
    found: set[object] = {code.co_varnames[:count]}
    for each in dis.get_instructions(code):
        place = each.positions
        if place is None or place.lineno is None or place.lineno in skipped:
            continue
        if isinstance(each.argval, CodeType):
            found.add(frozenset(_fingerprint(each.argval, skipped)))
        elif each.opcode in _BY_OPERAND and each.argval is not None:
            operand = each.argval if isinstance(each.argval, frozenset) else repr(each.argval)
            found.add((place.lineno, place.col_offset, operand))
        elif each.opname.startswith(_BY_OPERATOR):
            found.add((place.lineno, place.col_offset, each.opname, each.arg))
        elif "JUMP" in each.opname and not skipped:  # other asserts would move the jumps
            found.add((place, each.opname))
    return found
