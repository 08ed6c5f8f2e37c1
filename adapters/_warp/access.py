"""Which arrays a kernel reads and which it writes, from its source.

Warp works this out only in a debugging mode, which recompiles every module and misses structs.
Adding to an element, by `+=` or atomically, is a write and no read: its adjoint needs no old value.
"""

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import warp as wp

_WRITING = ("atomic", "store", "scatter")  # in the names of built-ins that write their first array
_CHOOSING = ("where", "select")  # built-ins that return one of their arguments


class Access(NamedTuple):
    """Arrays by name, such as "state.x". One that is used in a way not understood is `unsure`."""

    reads: set[str]
    writes: set[str]
    unsure: set[str]


class _ArrayView(NamedTuple):
    """A value in a kernel that is an argument's array with `axes` left to index, or its struct."""

    name: str
    axes: int | None  # None for a struct


def is_struct(value: object) -> bool:
    return hasattr(type(value), "_cls")


def flattened(variables: Sequence[Any], values: Sequence[Any], prefix: str = "") -> Iterator[Any]:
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
        adjoint: Any,
        names: dict[str, _ArrayView | None],
        arrays: dict[str, int],
        access: Access,
    ) -> None:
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
            if (old := self._names.get(name)) is not None and old != view:  # as in two branches
                self._give_up(old, view)
            self._names[name] = view
        else:
            if isinstance(node, ast.AugAssign) and not isinstance(node.op, ast.Add | ast.Sub):
                self._follow(node.target, access.reads)
            self._give_up(*map(self._visit, ast.iter_child_nodes(node)))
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
                self._give_up(view)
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
        if not views or (function := self._resolved(node.func)) in (len, type):
            return
        if not isinstance(function, wp.Function) or function.native_snippet is not None:
            self._give_up(*views)
        elif function.func is not None:  # the user's own, and which overload depends on the types
            overloads = (*function.user_overloads.values(), *function.user_templates.values())
            for adjoint in {each.adj for each in (function, *overloads)}:
                names = dict(zip((each.label for each in adjoint.args), args, strict=False))
                _KernelBody(adjoint, names | keywords, self._arrays, self._access).read()
        elif function.key in _CHOOSING:
            self._give_up(*views)
        elif function.key != "len":
            if any(word in function.key for word in _WRITING):
                self._access.writes.add(views.pop(0).name)
            self._access.reads.update(each.name for each in views)

    def _resolved(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolved(node.value), node.attr, None)
        if not isinstance(node, ast.Name):
            return getattr(node, "warp_func", None)  # what `wp.static` has put in its own place
        found = self._adjoint.resolve_external_reference(node.id)
        return found or {"len": len, "type": type}.get(node.id) or getattr(wp, node.id, None)

    def _give_up(self, *views: _ArrayView | None) -> None:
        for view in filter(None, views):
            inside = (x for x in self._arrays if f"{x}.".startswith(f"{view.name}."))
            self._access.unsure.update(inside)
