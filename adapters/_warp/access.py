"""Which arrays a kernel reads and which it writes, from its source.

Warp works this out only in a debugging mode, which recompiles every module and misses structs.
Adding to an element, by `+=` or atomically, is a write and no read: its adjoint needs no old value.
"""

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import warp as wp
from warp._src.codegen import Adjoint, Var

from gradbridge.adapters._contract.types import Array

_CHOOSING = ("where", "select")  # built-ins that return one of their arguments
_PYTHON_BUILTINS = {"len": len, "type": type, "int": int, "float": float}


class Access(NamedTuple):
    """Arrays by name, such as "state.x". `unsure` has those whose use cannot be followed."""

    reads: set[str]
    writes: set[str]
    unsure: set[str]


class _ArrayView(NamedTuple):
    """An expression in a kernel that stands for an array or a struct among its arguments."""

    name: str
    axes: int | None  # how many are left to index, or None for a struct


def is_struct(value: object) -> bool:
    return hasattr(type(value), "_cls")


def writes_first_argument(builtin: str) -> bool:
    return any(word in builtin for word in ("atomic", "store", "scatter"))


def overloads_of(function: wp.Function) -> set[Adjoint]:
    """The parsed source of each overload of a `wp.func`. Which one runs depends on the types."""
    overloads = (*function.user_overloads.values(), *function.user_templates.values())
    return {each.adj for each in (function, *overloads)}


def resolved(adjoint: Adjoint, node: ast.expr) -> object:
    """The Python object that a literal or a global name in a kernel stands for, or None."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Attribute):
        return getattr(resolved(adjoint, node.value), node.attr, None)
    if not isinstance(node, ast.Name):
        return getattr(node, "warp_func", None)  # the function that `wp.static` has chosen
    found = adjoint.resolve_external_reference(node.id)
    return _PYTHON_BUILTINS.get(node.id, getattr(wp, node.id, None)) if found is None else found


def flattened(
    variables: Sequence[Var], values: Sequence[Array], prefix: str = ""
) -> Iterator[tuple[str, object, Array]]:
    """The name, declared type and value of each argument, with structs opened."""
    for variable, value in zip(variables, values, strict=True):
        if is_struct(value):
            fields = list(value._cls.vars.values())
            inside = [getattr(value, each.label) for each in fields]
            yield from flattened(fields, inside, f"{prefix}{variable.label}.")
        else:
            yield prefix + variable.label, variable.type, value


@functools.lru_cache(1024)
def access_of(kernel: wp.Kernel, axes: tuple[tuple[str, int], ...]) -> Access:
    """What the kernel does with its arrays, each of which is given with its number of axes."""
    access, arrays = Access(set(), set(), set()), dict(axes)
    names = {each.label: _view_named(each.label, arrays) for each in kernel.adj.args}
    _KernelBody(kernel.adj, names, arrays, access).read()
    return access


def _view_named(name: str, arrays: dict[str, int]) -> _ArrayView | None:
    if name in arrays:
        return _ArrayView(name, arrays[name])
    return _ArrayView(name, None) if any(each.startswith(f"{name}.") for each in arrays) else None


class _KernelBody:
    """Follows the arrays through the statements of one kernel or function."""

    def __init__(
        self,
        adjoint: Adjoint,
        names: dict[str, _ArrayView | None],
        arrays: dict[str, int],
        access: Access,
        callers: frozenset[Adjoint] = frozenset(),
    ) -> None:
        self._callers = callers | {adjoint}  # one overload of a function may call another
        self._adjoint, self._names, self._arrays, self._access = adjoint, names, arrays, access

    def read(self) -> None:
        for statement in self._adjoint.tree.body[0].body:
            self._visit(statement)

    def _visit(self, node: ast.AST) -> _ArrayView | None:
        """Note what a statement or an expression does, and return its value if that is a view."""
        access = self._access
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return self._follow(
                node, access.writes if type(node.ctx) is ast.Store else access.reads
            )
        if isinstance(node, ast.Call):
            self._call(node)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            name, view = node.targets[0].id, self._visit(node.value)
            if (old := self._names.get(name)) is not None and old != view:  # it may be either
                self._mark_unsure(old, view)
            self._names[name] = view
        else:
            if isinstance(node, ast.AugAssign) and not isinstance(node.op, ast.Add | ast.Sub):
                self._follow(node.target, access.reads)
            self._mark_unsure(*map(self._visit, ast.iter_child_nodes(node)))
        return None

    def _follow(self, node: ast.expr, touched: set[str]) -> _ArrayView | None:
        """Follow fields and indices. If they arrive at an element, its array joins `touched`."""
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return self._visit(node)
        view = self._follow(node.value, touched)
        if isinstance(node, ast.Attribute):
            if node.attr == "ptr":
                self._mark_unsure(view)
            return view and _view_named(f"{view.name}.{node.attr}", self._arrays)
        self._visit(node.slice)
        if view is None or view.axes is None:
            return None
        indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if left := view.axes - sum(not isinstance(each, ast.Slice) for each in indices):
            return _ArrayView(view.name, left)
        touched.add(view.name)
        return None

    def _call(self, node: ast.Call) -> None:
        args = list(map(self._visit, node.args))
        keywords = {each.arg or "": self._visit(each.value) for each in node.keywords}
        views = [each for each in (*args, *keywords.values()) if each is not None]
        if not views or (function := resolved(self._adjoint, node.func)) in (len, type):
            return
        if not isinstance(function, wp.Function) or function.native_snippet is not None:
            self._mark_unsure(*views)
        elif function.func is not None:  # a `wp.func`
            for adjoint in overloads_of(function) - self._callers:
                names = dict(zip((each.label for each in adjoint.args), args, strict=False))
                _KernelBody(
                    adjoint, names | keywords, self._arrays, self._access, self._callers
                ).read()
        elif function.key in _CHOOSING:
            self._mark_unsure(*views)
        elif function.key != "len":
            if writes_first_argument(function.key):
                self._access.writes.add(views.pop(0).name)
            self._access.reads.update(each.name for each in views)

    def _mark_unsure(self, *views: _ArrayView | None) -> None:
        for view in filter(None, views):
            inside = (x for x in self._arrays if f"{x}.".startswith(f"{view.name}."))
            self._access.unsure.update(inside)
