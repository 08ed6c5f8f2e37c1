"""A function's rewritten code, from source that compiles to exactly the code that runs."""

import __future__

import ast
import collections
import contextlib
import copy
import functools
import importlib
import linecache
import sys
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType

from gradbridge.adapters._contract.blocks import holding, shared_lock
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable.rewrite import HOOKS, Rewriter

# By id, because equal code objects may come from different files. None: it has no source.
_REWRITTEN: dict[int, CodeType | None] = {}
_ORIGINALS: dict[int, CodeType | None] = {}  # for rewritten code, the code as it was written
LITERALS: dict[int, object] = {}  # by id, the numbers and texts that rewritten code spells out

_DEEPEST_TREE = 20_000  # stack frames for the longest expression that Python itself compiles
_compiling = shared_lock()


def rewritten(function: Function) -> Function | None:
    """The function with hooks, over the same globals and closure. None if it has no source."""
    if (key := id(code := function.__code__)) in _ORIGINALS:
        return function
    if key not in _REWRITTEN:
        _REWRITTEN[key] = _rewrite(code, function.__globals__)
        weakref.finalize(code, _REWRITTEN.pop, key, None)
    new = _REWRITTEN[key]
    return new and copy_of(function, new, function.__closure__)


def as_written(function: Function) -> Function:
    """A function that rewritten code has defined, without its hooks, for a compiler to read."""
    code = _ORIGINALS.get(id(function.__code__))
    if code is None or code.co_freevars != function.__code__.co_freevars:
        return function
    return functools.update_wrapper(copy_of(function, code, function.__closure__), function)


def copy_of(
    function: Function,
    code: CodeType,
    closure: tuple[CellType, ...] | None,
    namespace: dict[str, object] | None = None,
) -> FunctionType:
    """A function with the defaults of this one, and with other code, closure or globals."""
    namespace = function.__globals__ if namespace is None else namespace
    result = FunctionType(code, namespace, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def of_text(text: str | bytes, mode: str) -> CodeType:
    """The rewritten code for what `eval` or `exec` is given."""
    tree = ast.parse(text.lstrip() if mode == "eval" else text, "<string>", mode)
    tree = ast.fix_missing_locations(Rewriter().visit(tree))
    return _linked(compile(tree, "<string>", mode, dont_inherit=True))


def is_rewritten(code: CodeType) -> bool:
    return id(code) in _ORIGINALS


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@holding(_compiling)
def _rewrite(code: CodeType, namespace: dict[str, object]) -> CodeType | None:
    limit = sys.getrecursionlimit()
    try:
        sys.setrecursionlimit(limit + _DEEPEST_TREE)
        for text, filename in _texts(code.co_filename, namespace):
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                for module in _candidates(code, text):
                    if new := _rewritten_from(code, module, filename):
                        return new
    finally:
        sys.setrecursionlimit(limit)
    return None


def _texts(filename: str, namespace: dict[str, object]) -> Iterator[tuple[str, str]]:
    """Where the source may be. The code's file name can be lost, as it is after cloudpickle."""
    for name in dict.fromkeys([filename, str(namespace.get("__file__"))]):
        linecache.checkcache(name)  # the module may have been edited and reloaded
        yield "".join(linecache.getlines(name, namespace)), name
    if filename == "<string>":  # python -c
        yield from ((argument, filename) for argument in sys.orig_argv)


def _candidates(code: CodeType, text: str) -> Iterator[ast.Module]:
    """Small modules that may compile to the code, with nothing else of its file.

    A method call compiles differently on a name that the module imports, so the imports come along.
    A notebook compiles each statement without them.
    """
    statements, imports = _parsed(text, any("@pytest_ar" in x.co_names for x in nested(code)))
    for statement in _statements_at(statements, code.co_firstlineno):
        yield ast.Module([*imports, statement], [])
        yield ast.Module([statement], [])


@functools.lru_cache(maxsize=64)
def _parsed(text: str, by_pytest: bool) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """A file's statements, and one import of all the names that it imports."""
    module = ast.parse(text)
    if by_pytest:  # pytest compiles its own version of each assert
        sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(module, text.encode())
    names = [ast.alias("_", x.asname or x.name.partition(".")[0]) for x in _imported(module.body)]
    return module.body, [ast.fix_missing_locations(ast.Import(names))] if names else []


def _imported(statements: list[ast.stmt]) -> Iterator[ast.alias]:
    for each in statements:
        if isinstance(each, ast.Import | ast.ImportFrom):
            yield from each.names
        elif not isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _imported(_blocks(each))


def _blocks(node: ast.AST) -> list[ast.stmt]:
    """The statements in all the clauses of a compound statement."""
    clauses = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    fields = "body", "orelse", "finalbody"
    return [x for clause in clauses for name in fields for x in getattr(clause, name, ())]


def _statements_at(statements: list[ast.stmt], line: int) -> Iterator[ast.stmt]:
    """The statements that contain a line, smallest first. A method comes in its emptied class."""
    for each in statements:
        first = min(x.lineno for x in [each, *getattr(each, "decorator_list", ())])
        if not first <= line <= (each.end_lineno or first):
            continue
        if not isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef):
            for inner in _statements_at(_blocks(each), line):
                if isinstance(each, ast.ClassDef):
                    shell = copy.copy(each)
                    shell.body, inner = [inner], shell
                yield inner
        yield each


def _rewritten_from(code: CodeType, module: ast.Module, filename: str) -> CodeType | None:
    """The rewritten form of `code`, if the module compiles to it. Nothing is run."""
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT

    def namesakes(module: ast.Module) -> list[CodeType]:
        found = nested(compile(module, filename, "exec", flags, dont_inherit=True))
        name = code.co_qualname, code.co_firstlineno
        return [each for each in found if (each.co_qualname, each.co_firstlineno) == name]

    if code not in (old := namesakes(module)):
        return None
    new = namesakes(ast.fix_missing_locations(Rewriter().visit(module)))
    if len(new) != len(old):
        return None
    result = _linked(new[(index := old.index(code))])
    originals = collections.defaultdict(list)  # several lambdas may share a line
    for each in nested(old[index]):
        originals[each.co_qualname, each.co_firstlineno].append(each)
    for each in nested(result):
        if waiting := originals[each.co_qualname, each.co_firstlineno]:
            _ORIGINALS[id(each)] = waiting.pop(0)
    return result


def _linked(code: CodeType) -> CodeType:
    """The code, with the module `hooks` in the place of the constant `HOOKS`.

    That module imports this one, so it is imported by name here.
    """

    def linked(constant: object) -> object:
        if isinstance(constant, int | float | complex | str):
            LITERALS[id(constant)] = constant
        if type(constant) is str and constant == HOOKS:
            return importlib.import_module(f"{__package__}.hooks")
        return _linked(constant) if type(constant) is CodeType else constant

    code = code.replace(co_consts=tuple(map(linked, code.co_consts)))
    _ORIGINALS[id(code)] = None
    weakref.finalize(code, _ORIGINALS.pop, id(code), None)
    return code
