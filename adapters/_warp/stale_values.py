"""Finds, from a kernel's source, the outputs for which Warp generates a wrong adjoint.

Warp's adjoint kernel recomputes the local variables of the forward kernel, but skips the loops that
it has not unrolled, and the atomic operations. A variable that either one sets is therefore stale
in backward. That is harmless while the variable is only added to, scaled by a constant or stored.
It gives a wrong gradient as soon as a derivative, an index or a branch depends on its value.
"""

import ast
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import warp as wp
from warp._src.codegen import Adjoint
from warp._src.types import int_types

from gradbridge.adapters._warp import access

# Built-ins whose derivative for one argument does not depend on the value of that argument.
_MULTILINEAR = frozenset(
    {"cross", "cw_mul", "ddot", "dot", "mul", "outer", "quat_rotate"}
    | {"transform_point", "transform_vector"}
)
# Built-ins whose derivative depends on no value at all.
_LINEAR = frozenset(
    {"add", "sub", "neg", "diag", "get_diag", "skew", "trace", "transpose", "tile", "untile"}
    | {"spatial_top", "spatial_bottom", "matrix_from_rows", "matrix_from_cols"}
    | {"vector", "matrix", "tile_sum", "tile_transpose"}
)


class _Value(NamedTuple):
    """What is known of an expression in a kernel."""

    dynamic: bool = False  # it is unknown when the kernel is compiled
    active: bool = False  # it depends on an array that has a gradient
    stale: bool = False  # the adjoint kernel sees another value than the forward kernel did
    wrong_at: str = ""  # the source of the expression that has made its gradient wrong, if any
    argument: str = ""  # the argument that it is, or is a part of, such as "state.x"


@functools.lru_cache(1024)
def wrong_outputs(
    kernel: wp.Kernel, arrays: tuple[str, ...], with_gradient: tuple[str, ...]
) -> dict[str, str]:
    """For each array whose adjoint would be wrong, the source of the expression that is at fault.

    Args:
        arrays: The names of the launch's arrays, as `access.flattened` gives them.
        with_gradient: Those of them that have a gradient.
    """
    launch = _Launch(arrays, with_gradient, (kernel.module.options | kernel.options), {}, set())
    variables = {each.label: launch.argument(each.label) for each in kernel.adj.args}
    _Function(kernel.adj, variables, launch).result()
    return launch.wrong_outputs


class _Launch(NamedTuple):
    """What the functions that one kernel calls have in common."""

    arrays: tuple[str, ...]
    with_gradient: tuple[str, ...]
    options: dict[str, int]
    wrong_outputs: dict[str, str]
    callers: set[Adjoint]  # the functions being interpreted, as one overload may call another

    def argument(self, name: str) -> _Value:
        return _Value(dynamic=True, active=name in self.with_gradient, argument=name)

    def is_struct(self, name: str) -> bool:
        return any(each.startswith(f"{name}.") for each in self.arrays)


class _Function:
    """Interprets the statements of one kernel or `wp.func` over `_Value`s."""

    def __init__(self, adjoint: Adjoint, variables: dict[str, _Value], launch: _Launch) -> None:
        self._adjoint, self._variables, self._launch = adjoint, variables, launch
        self._returned = _Value()
        self._stale_test = ""  # the source of a stale condition that decides whether we get here

    def result(self) -> _Value:
        self._launch.callers.add(self._adjoint)
        self._run(self._adjoint.tree.body[0].body)
        self._launch.callers.remove(self._adjoint)
        return self._returned

    # Statements

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            match node:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, result in zip(
                        targets, list(map(self._evaluate, values)), strict=True
                    ):
                        self._assign(target, result)
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._evaluate(value))
                case ast.AugAssign(target, op, value):
                    old, operand = self._evaluate(target), self._evaluate(value)
                    self._assign(target, _arithmetic(node, op, old, operand))
                case ast.If():
                    self._branch(node)
                case ast.For() | ast.While():
                    self._loop(node)
                case ast.Return(ast.expr() as value):
                    self._returned = _joined([self._returned, self._guarded(self._evaluate(value))])
                case ast.Expr(value):
                    self._evaluate(value)

    def _assign(self, target: ast.expr, value: _Value) -> None:
        match target:
            case ast.Name(name):
                self._variables[name] = value
            case ast.Tuple(targets):
                for each in targets:
                    self._assign(each, value)
            case ast.Subscript(whole) | ast.Attribute(whole):
                if (place := self._evaluate(target)).argument:
                    self._store(place, value)
                else:  # a component of a local vector or struct
                    self._assign(whole, _joined([self._evaluate(whole), place, value]))

    def _store(self, place: _Value, value: _Value) -> None:
        if value.active and (source := place.wrong_at or self._guarded(value).wrong_at):
            self._launch.wrong_outputs.setdefault(place.argument, source)

    def _guarded(self, value: _Value) -> _Value:
        return _spoiled(value, self._stale_test) if self._stale_test else value

    def _branch(self, node: ast.If) -> None:
        outer_test, before = self._stale_test, dict(self._variables)
        if is_stale := self._evaluate(node.test).stale:
            self._stale_test = f"if {ast.unparse(node.test)}"
        self._run(node.body)
        taken, self._variables = self._variables, before
        self._run(node.orelse)
        self._merge(taken)
        if is_stale:
            for name in self._assigned_in(node):
                self._variables[name] = self._guarded(self._variables[name])._replace(stale=True)
            if not _contains(node, (ast.Return, ast.Break, ast.Continue)):
                self._stale_test = outer_test

    def _loop(self, node: ast.For | ast.While) -> None:
        is_unrolled = isinstance(node, ast.For) and self._is_unrolled(node)
        for _ in range(2):  # the second pass sees what the first has left in the variables
            if not is_unrolled:
                self._make_stale(node)
            before = dict(self._variables)
            if isinstance(node, ast.For):
                is_stale = self._evaluate(node.iter).stale
                self._assign(node.target, _Value(dynamic=not is_unrolled, stale=is_stale))
            self._run(node.body)
            self._merge(before)
        if not is_unrolled:
            self._make_stale(node)

    def _is_unrolled(self, node: ast.For) -> bool:
        """Warp's rule. A range of constants counts as short if its length is not known here."""
        match node.iter:
            case ast.Call(ast.Name("range"), bounds):
                if any(self._evaluate(each).dynamic for each in bounds):
                    return False
                if "static(" in ast.unparse(node):
                    return True
                resolved = (access.resolved(self._adjoint, each) for each in bounds)
                numbers = [each for each in resolved if isinstance(each, int)]
                length = len(range(*numbers)) if len(numbers) == len(bounds) else 0
                return length <= self._launch.options["max_unroll"] and not _breaks(node.body)
        return False

    def _make_stale(self, loop: ast.stmt) -> None:
        for name in self._assigned_in(loop):
            self._variables[name] = self._variables[name]._replace(dynamic=True, stale=True)

    def _assigned_in(self, statement: ast.stmt) -> set[str]:
        """The local variables that the statement sets, in whole or in part."""
        names = set()
        for node in ast.walk(statement):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                whole = node
                while isinstance(whole, ast.Subscript | ast.Attribute):
                    whole = whole.value
                if isinstance(whole, ast.Name) and whole.id in self._variables:
                    is_local = whole is node or not self._variables[whole.id].argument
                    names |= {whole.id} if is_local else set()
        return names

    def _merge(self, other: dict[str, _Value]) -> None:
        """Join the variables of another path through the function."""
        for name, value in other.items():
            own = self._variables.get(name, value)
            self._variables[name] = _joined([own, value])._replace(argument=own.argument)

    # Expressions

    def _evaluate(self, node: ast.expr) -> _Value:
        match node:
            case ast.Name(name):
                return self._variables.get(name, _Value())
            case ast.Attribute(whole, field):
                value = self._evaluate(whole)
                if self._launch.is_struct(value.argument):
                    return self._launch.argument(f"{value.argument}.{field}")
                return _Value(dynamic=value.dynamic) if field == "shape" else value
            case ast.Subscript(whole, index):
                value = self._evaluate(whole)
                if self._evaluate(index).stale:
                    return _spoiled(value, ast.unparse(node))._replace(stale=True)
                return value
            case ast.BinOp(left, op, right):
                return _arithmetic(node, op, self._evaluate(left), self._evaluate(right))
            case ast.IfExp(test, first, second):
                return _selected(node, *map(self._evaluate, (test, first, second)))
            case ast.Call():
                return self._call(node)
        parts = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        value = _joined(map(self._evaluate, parts))
        return _Value(value.dynamic, stale=value.stale) if isinstance(node, ast.Compare) else value

    def _call(self, node: ast.Call) -> _Value:
        args = list(map(self._evaluate, node.args))
        keywords = {each.arg or "": self._evaluate(each.value) for each in node.keywords}
        operands = [*args, *keywords.values()]
        value, function = _joined(operands), access.resolved(self._adjoint, node.func)
        name = getattr(function, "key", "")
        if function is len:  # which is a constant for a vector
            return _Value(dynamic=args[0].argument in self._launch.arrays)
        if not isinstance(function, wp.Function) or name in _LINEAR:  # or a type, such as wp.vec3
            is_integer = function is int or function in int_types
            return _Value(value.dynamic, stale=value.stale) if is_integer else value
        value = value._replace(dynamic=True)
        if function.func is not None and function.custom_grad_func is None:
            return self._inlined(function, args, keywords)._replace(stale=value.stale)
        if function.func is None and access.writes_first_argument(name):
            self._store(operands[0], value)
            if "atomic" in name and any(index.stale for index in args[1:-1]):
                self._store(args[0], _spoiled(args[-1], ast.unparse(node)))
            return _Value(dynamic=True, stale=True)
        if name == "where":
            return _selected(node, *operands)
        return _product(node, operands) if name in _MULTILINEAR else _nonlinear(node, value)

    def _inlined(
        self, function: wp.Function, args: list[_Value], keywords: dict[str, _Value]
    ) -> _Value:
        """The result of a `wp.func`. Backward calls it again in full, so its loops do run."""
        results = [_Value(dynamic=True)]
        if function.custom_replay_func is None and function.native_snippet is None:
            for adjoint in access.overloads_of(function) - self._launch.callers:
                given = dict(zip((each.label for each in adjoint.args), args, strict=False))
                variables = {k: x._replace(dynamic=True) for k, x in (given | keywords).items()}
                results.append(_Function(adjoint, variables, self._launch).result())
        return _joined(results)


def _joined(values: Iterable[_Value]) -> _Value:
    """A value that depends on all of these, linearly."""
    parts = list(values)
    return _Value(
        dynamic=any(each.dynamic for each in parts),
        active=any(each.active for each in parts),
        stale=any(each.stale for each in parts),
        wrong_at=next((each.wrong_at for each in parts if each.wrong_at), ""),
    )


def _spoiled(value: _Value, source: str) -> _Value:
    """The value, whose gradient this source code has made wrong, if it has a gradient."""
    return value._replace(wrong_at=value.wrong_at or source) if value.active else value


def _nonlinear(node: ast.AST, value: _Value) -> _Value:
    return _spoiled(value, ast.unparse(node)) if value.stale else value


def _product(node: ast.AST, factors: Sequence[_Value]) -> _Value:
    pairs = ((a, b) for i, a in enumerate(factors) for j, b in enumerate(factors) if i != j)
    needs_stale = any(a.stale and b.active for a, b in pairs)
    return _spoiled(_joined(factors), ast.unparse(node)) if needs_stale else _joined(factors)


def _selected(node: ast.AST, test: _Value, *choices: _Value) -> _Value:
    value = _joined([test, *choices])
    return _nonlinear(node, value) if test.stale else value


def _arithmetic(node: ast.AST, op: ast.operator, left: _Value, right: _Value) -> _Value:
    if isinstance(op, ast.Add | ast.Sub):
        return _joined([left, right])
    if isinstance(op, ast.Mult | ast.MatMult) or (isinstance(op, ast.Div) and not right.stale):
        return _product(node, [left, right])
    return _nonlinear(node, _joined([left, right]))


def _contains(statement: ast.stmt, kinds: tuple[type[ast.stmt], ...]) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(statement))


def _breaks(body: Sequence[ast.stmt]) -> bool:
    """Whether a loop's body has a `break` of its own, as opposed to one of an inner loop."""
    return any(
        isinstance(node, ast.Break)
        or (isinstance(node, ast.If) and _breaks(node.body + node.orelse))
        for node in body
    )
