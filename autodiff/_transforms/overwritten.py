"""Which fields a dataclass may overwrite from its other fields, read from its source.

This serves a class whose `__post_init__` cannot run again, as when an `InitVar`'s value is gone.
Every branch counts, since that value may have chosen among them.
"""

import ast
import collections
import inspect
import textwrap
from collections.abc import Collection, Iterator, Sequence
from types import FunctionType

_WHOLE = "self"  # the variable for a use of the object itself. That for a field is "self.name".
_SETTERS = {"setattr", "__setattr__"}
_WRITERS = {"copyto", "put", "putmask", "place", "fill_diagonal", "at"}  # to their first argument
_WITHOUT_GRADIENT = {
    "shape", "ndim", "size", "dtype", "device", "len", "zeros_like", "ones_like", "empty_like"
}  # fmt: skip


def overwritten_fields(cls: type, fields: Collection[str]) -> set[str]:
    """Those of these fields whose stored value may have been computed from another of them."""
    flow = _DataFlow(cls)
    try:
        flow.read("__post_init__")
    except (OSError, TypeError, SyntaxError):  # it has no source
        flow.has_escaped = True
    variables = {f"self.{name}" for name in fields}
    flow.sources[_WHOLE] |= variables
    if flow.has_escaped:
        return set(fields) if len(fields) > 1 else set()
    return {x for x in fields if flow.all_sources(f"self.{x}") & variables - {f"self.{x}"}}


class _DataFlow:
    """For each variable of some methods, the variables that any assignment computes it from."""

    def __init__(self, cls: type) -> None:
        self._cls, self._seen = cls, set[str]()
        self.sources: dict[str, set[str]] = collections.defaultdict(set)
        self.has_escaped = False  # the object is given to code that could write to any field
        self._self = ""  # what the method that is being read calls the object
        self._locals: Collection[str] = ()  # of that method

    def all_sources(self, variable: str) -> set[str]:
        found, pending = set[str](), [variable]
        while pending:
            new = self.sources[pending.pop()] - found
            found |= new
            pending += new
        return found

    def read(self, name: str) -> None:
        """Add each method of this name, in the class and its bases, and those that they use."""
        if name in self._seen:
            return
        self._seen.add(name)
        for method in self._methods(name):
            function = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
            if not isinstance(function, ast.FunctionDef):
                raise SyntaxError
            self._self, *parameters = [*inspect.signature(method).parameters] or [""]
            for each in parameters if name != "__post_init__" else ():
                self.sources[each].add(_WHOLE)
            self._locals = method.__code__.co_varnames + method.__code__.co_cellvars
            nodes = list(ast.walk(function))
            for node in nodes:
                self._note(node)
            for node in nodes:
                if isinstance(node, ast.Attribute):
                    self.read(node.attr)

    def _methods(self, name: str) -> list[FunctionType]:
        found = (vars(base).get(name) for base in self._cls.__mro__)
        unwrapped = (getattr(x, "fget", None) or getattr(x, "func", x) for x in found)
        return [each for each in unwrapped if type(each) is FunctionType]

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                for each in targets:
                    self._assign(each, [value])
            case ast.AugAssign(target=target, value=value):
                self._write_into(target, [value])
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, [value])
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, [value])
            case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                self._assign(target, [value])
            case ast.Expr(ast.Call(ast.Attribute(owner), args, keywords)) if not self._is_self(
                owner
            ):
                self._write_into(owner, [*args, *keywords])  # as in `self.items.append(x)`
        if isinstance(node, ast.Call):
            self._note_call(node)

    def _note_call(self, call: ast.Call) -> None:
        name, args = _name_of(call.func), call.args
        if name in _SETTERS and len(args) >= 2 and isinstance(key := args[-2], ast.Constant):
            self.sources[f"self.{key.value!s}"].update(self._reads(args[-1]))
        elif name not in ("isinstance", "type", "getattr", "hasattr", "super"):
            self.has_escaped |= name in _SETTERS or any(map(self._is_self, args))
        for out in [x.value for x in call.keywords if x.arg == "out"] + args[: name in _WRITERS]:
            self._write_into(out, args)

    def _assign(self, target: ast.expr, values: list[ast.AST]) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            (value,) = values
            is_pairs = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            for at, each in enumerate(target.elts):
                self._assign(each, [value.elts[at] if is_pairs else value])  # type: ignore[attr-defined]
        elif isinstance(target, ast.Name) or self._is_self(getattr(target, "value", None)):
            self.sources[next(self._reads(target), "")].update(*map(self._reads, values))
        else:
            self._write_into(target, values)

    def _write_into(self, target: ast.expr, values: Sequence[ast.AST]) -> None:
        """A write in place. A local name may be another name for what it was computed from."""
        written = next(self._reads(target), "")
        if "." not in written and written not in (_WHOLE, *self._locals):
            return  # a module or a global, as in `logger.info(self.w)`
        self.has_escaped |= written in (_WHOLE, "self.__dict__")
        for each in {written} | (set() if "." in written else self.all_sources(written)):
            self.sources[each].update(*map(self._reads, values))

    def _reads(self, node: ast.AST) -> Iterator[str]:
        """The variables whose values an expression uses, starting with its leftmost."""
        if _name_of(getattr(node, "func", node)) in _WITHOUT_GRADIENT and not self._is_variable(
            node
        ):
            return
        if isinstance(node, ast.Name):
            yield _WHOLE if self._is_self(node) else node.id
        elif isinstance(node, ast.Attribute) and self._is_self(node.value):
            yield _WHOLE if self._methods(node.attr) else f"self.{node.attr}"
        else:
            for each in ast.iter_child_nodes(node):
                yield from self._reads(each)

    def _is_variable(self, node: ast.AST) -> bool:
        """Whether it is a variable, which may be called `size` as well as anything else."""
        return isinstance(node, ast.Name) or self._is_self(getattr(node, "value", None))

    def _is_self(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id == self._self


def _name_of(node: ast.AST) -> str:
    """The last name in `a.b.name`, or "" for any other expression."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
