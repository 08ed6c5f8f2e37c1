"""What a kernel does with its arrays, found by interpreting its source.

Which arrays does it read, and which does it write? Warp works that out only in a debugging mode,
which recompiles every module and misses structs. Adding to an element, by `+=` or atomically, is a
write and no read, since its adjoint needs no old value.

For which outputs is Warp's adjoint wrong? The adjoint kernel recomputes the local variables of the
forward kernel, but skips the atomic operations and the loops that it has not unrolled. A variable
that either one sets is therefore *stale* in backward. That is harmless while the variable is only
added to, scaled by a constant or stored. It gives a wrong gradient as soon as a derivative, an
index or a branch depends on its value.

The adjoint kernel then runs such a loop's steps from the last to the first. So it meets a `break`
or a `return` at the wrong step, and draws random numbers in the wrong order. Those steps also
assign to their variables in place, so a value from before the loop is *overwritten* by the time
that the code before the loop is differentiated. So is a vector whose component is assigned later.
"""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import warp as wp
from warp._src.codegen import Adjoint, Struct
from warp._src.context import builtin_functions
from warp._src.types import int_types, is_array, is_reference

MESH = "the mesh"  # the name of the points and velocities that a kernel reaches through an id
UNKNOWN = "memory behind an id"  # the name of anything else that it reaches so

_ID = -1  # in place of a number of axes: a uint64, which may be the id or address of anything
_PYTHON_BUILTINS = {"len": len, "type": type, "int": int, "float": float}
# Built-ins whose derivative for one argument does not depend on the value of that argument.
_MULTILINEAR = frozenset(
    {"cross", "cw_mul", "ddot", "dot", "mul", "outer", "quat_rotate"}
    | {"transform_point", "transform_vector"}
)
# Built-ins whose derivative depends on no value at all.
_LINEAR = frozenset(
    {"add", "sub", "neg", "diag", "get_diag", "skew", "trace", "transpose", "tile", "untile"}
    | {"spatial_top", "spatial_bottom", "matrix_from_rows", "matrix_from_cols"}
    | {"vector", "matrix", "quaternion", "transformation", "spatial_vector", "static"}
    | {
        f"tile_{x}"
        for x in ("sum", "transpose", "view", "reshape", "squeeze", "broadcast", "astype")
    }
)
# Built-ins that compute from a mesh's points or velocities, and give those no gradient.
_MESH_READERS = ("mesh_eval_", "mesh_get_point", "mesh_get_velocity")
# Built-ins that advance the random state which is their first argument.
_DRAWS = ("randf", "randi", "randn", "randu", "sample_", "poisson")
_STALE = (
    "`{}` needs a value from a dynamic loop or an atomic operation, which Warp does not repeat in "
    "backward. Store that value in an array and go on in a second kernel, or loop over a constant "
    "range of at most max_unroll steps."
)
_OVERWRITTEN = (
    "`{}` needs the value of a variable that a later dynamic loop or an assignment to a component "
    "changes in place, which Warp does not undo in backward. Give the new value a variable of its "
    "own."
)
_LEFT_EARLY = (
    "a dynamic loop is left by `{}`, which Warp's backward meets at the wrong step. Put the rest "
    "of the loop's body under an `if`, or use `continue`."
)
_COMPONENT = (
    "`{}` is assigned while it has a gradient, which Warp goes on passing to the old value. Make a "
    "new vector or matrix, add by `v[0] += a`, or set "
    "wp.config.enable_vector_component_overwrites before defining the kernel."
)
_NO_ADJOINT = "`{}` has no adjoint. Store the value with an assignment."
_NO_MESH_ADJOINT = "`{}` gives the mesh no gradient. Compute that from wp.mesh_get(id).points."


class ArrayPart(NamedTuple):
    """An array or an id among a kernel's arguments, or a part of such an array."""

    name: str  # such as "state.x"
    axes: int  # how many are left to index: 0 for an element
    fields: tuple[str, ...] = ()  # those that lead to it, if it lies inside a struct
    has_ids: bool = False  # it is an array of uint64


class Usage(NamedTuple):
    """What a kernel does with each array, by name."""

    reads: set[str]
    writes: set[str]
    unsure: set[str]  # given to code that has no source, which may read them or write them
    mesh_ids: set[str]  # the arguments that hold the ids of the meshes that it uses
    gradient_writes: set[str]  # those of `writes` that get a value which has a gradient
    wrong_because: dict[str, str]  # for each output whose adjoint is wrong, the reason


@functools.lru_cache(1024)
def views_of(kernel: wp.Kernel) -> list[list[ArrayPart]]:
    """For each of the kernel's parameters, the arrays and the ids in it."""
    return [list(_views_in(each.type, (each.label,))) for each in kernel.adj.args]


def _views_in(declared: object, path: tuple[str, ...]) -> Iterator[ArrayPart]:
    element = declared.dtype if is_array(declared) else declared  # type: ignore[attr-defined]
    if element is not declared:
        axes = declared.ndim if isinstance(declared.ndim, int) else 1  # type: ignore[attr-defined]
        yield ArrayPart(".".join(path), axes, path[1:], element is wp.uint64)
    elif element is wp.uint64:
        yield ArrayPart(".".join(path), _ID, path[1:])
    if isinstance(element, Struct):
        for field, variable in element.vars.items():
            yield from _views_in(variable.type, (*path, field))


def _fields_in(declared: object) -> Iterator[str]:
    element = declared.dtype if is_array(declared) else declared  # type: ignore[attr-defined]
    for field, variable in element.vars.items() if isinstance(element, Struct) else ():
        yield field
        yield from _fields_in(variable.type)


@functools.lru_cache(1024)
def usage_of(kernel: wp.Kernel, with_gradient: tuple[str, ...]) -> Usage:
    """What the kernel does, if the arrays of these names have a gradient."""
    usage = Usage(set(), set(), set(), set(), set(), {})
    max_unroll = (kernel.module.options | kernel.options)["max_unroll"]
    fields = {field for each in kernel.adj.args for field in _fields_in(each.type)}
    function = _Function(kernel.adj, _KernelState(usage, with_gradient, max_unroll, set(), fields))
    pairs = zip(kernel.adj.args, views_of(kernel), strict=True)
    function.call({x.label: function.viewing(_Value(dynamic=True), views) for x, views in pairs})
    return usage


class _Value(NamedTuple):
    """What is known of an expression in a kernel."""

    dynamic: bool = False  # it is unknown when the kernel is compiled
    active: bool = False  # it depends on an array that has a gradient
    stale: bool = False  # the adjoint kernel sees another value than the forward kernel did
    fault: str = ""  # why its gradient is wrong, if it is
    views: frozenset[ArrayPart] = frozenset()  # all that it may stand for or hold, on any path
    users: frozenset[ast.AST] = frozenset()  # of a variable: the nodes that need its value so far
    # Of a variable that got its gradient component by component: the constant indices among those.
    filled: frozenset[str] | None = None
    # These two hold for the expression itself, and not for what is computed from it.
    overwritten: bool = False  # the variable that holds it is later changed in place
    needed_by: ast.AST | None = None  # the operation that made it, if its adjoint reads it

    @property
    def elements(self) -> list[ArrayPart]:
        """The arrays in whose memory this expression may lie, as `x[i]` and `x[i].y` do."""
        return [each for each in self.views if not each.axes and not each.fields]


class _KernelState(NamedTuple):
    """What the functions that one kernel calls have in common."""

    usage: Usage
    with_gradient: tuple[str, ...]
    max_unroll: int
    callers: set[Adjoint]  # the functions being interpreted, as one overload may call another
    struct_fields: set[str]  # of the structs so far. Any other attribute is a vector's component.


class _Function:
    """Interprets the statements of one kernel or `wp.func` over `_Value`s."""

    def __init__(self, adjoint: Adjoint, kernel: _KernelState) -> None:
        self._adjoint, self._kernel, self._usage = adjoint, kernel, kernel.usage
        self._variables: dict[str, _Value] = {}
        self._assigned: list[str] = []  # the variable of each assignment so far
        self._returned = _Value()
        self._fault_here = ""  # why backward may not get here when forward did, or the reverse
        self._overwritten: set[ast.AST] = set()  # the users of values that are later overwritten

    def call(self, arguments: dict[str, _Value]) -> _Value:
        self._kernel.callers.add(self._adjoint)
        known = None
        while known != self._overwritten:  # a statement tells of those before it
            known, self._fault_here = set(self._overwritten), ""
            self._variables = {name: self._held(x) for name, x in arguments.items()}
            self._run(self._adjoint.tree.body[0].body)
        self._kernel.callers.remove(self._adjoint)
        return self._returned

    def viewing(self, value: _Value, views: Iterable[ArrayPart]) -> _Value:
        """The value with these views. It is active if it may be an array that has a gradient."""
        views = frozenset(views)
        is_active = any(x.name in self._kernel.with_gradient and not x.fields for x in views)
        return value._replace(views=views, active=value.active or is_active)

    # Statements

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            match node:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    results = list(map(self._evaluate, values))
                    for target, result in zip(targets, results, strict=True):
                        self._assign(target, result)
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._evaluate(value))
                case ast.AugAssign(target, op, value):
                    adds = isinstance(op, ast.Add | ast.Sub)
                    old = self._locate(target) if adds else self._evaluate(target)
                    new = _arithmetic(node, op, old, self._evaluate(value))
                    self._assign(target, new, adds=adds)
                case ast.If():
                    self._branch(node)
                case ast.For() | ast.While():
                    self._loop(node)
                case ast.Return(ast.expr() as value):
                    self._returned = _joined([self._returned, self._guarded(self._evaluate(value))])
                case ast.Expr(value):
                    self._evaluate(value)

    def _assign(self, target: ast.expr, value: _Value, *, adds: bool = False) -> None:
        if isinstance(target, ast.Tuple):
            for each in target.elts:
                self._assign(each, value)
        elif (place := self._locate(target)).elements:
            self._store(place.elements, value, _lost_in(target, [place]))
        elif isinstance(target, ast.Name):
            self._variables[target.id] = self._held(value)
            self._assigned.append(target.id)
        elif isinstance(target, ast.Subscript | ast.Attribute):  # of a local vector or struct
            part = _inside(value, target.attr) if isinstance(target, ast.Attribute) else value
            whole = [self._evaluate(target.value), place._replace(views=frozenset()), part]
            changed = self._changed(target, _joined(whole), adds=adds, is_active=value.active)
            self._assign(target.value, changed)

    def _changed(
        self, target: ast.Subscript | ast.Attribute, new: _Value, *, adds: bool, is_active: bool
    ) -> _Value:
        """`new`, as the value of a variable whose part `target` has been assigned in place."""
        if not (
            isinstance(target.value, ast.Name) and (old := self._variables.get(target.value.id))
        ):
            return new
        is_field = isinstance(target, ast.Attribute) and target.attr in self._kernel.struct_fields
        adds = adds and isinstance(target, ast.Subscript)  # Warp makes `v.x += a` an assignment
        if wp.config.enable_vector_component_overwrites and not (is_field or adds):
            return new
        self._overwritten |= old.users
        if is_field:
            return new
        filled, key = old.filled if old.active else frozenset(), _constant_index(target)
        if not adds and (filled is None or key in filled):
            new = _spoiled(new, _COMPONENT.format(ast.unparse(target)))
        own = {key} if key and is_active else set()
        return new._replace(filled=None if filled is None else filled | own)

    def _held(self, value: _Value) -> _Value:
        """The value in a variable of its own."""
        if (maker := value.needed_by) and maker in self._overwritten:
            value = _spoiled(value, _OVERWRITTEN.format(ast.unparse(maker)))
        users = frozenset([maker] if maker else [])
        return value._replace(users=users, overwritten=False, needed_by=None)

    def _store(self, arrays: Iterable[ArrayPart], value: _Value, place_fault: str) -> None:
        reason = place_fault or self._guarded(value).fault
        for name in (UNKNOWN if each.axes == _ID else each.name for each in arrays):
            self._usage.writes.add(name)
            if value.active:
                self._usage.gradient_writes.add(name)
                if reason:
                    self._usage.wrong_because.setdefault(name, reason)

    def _guarded(self, value: _Value) -> _Value:
        return _spoiled(value, self._fault_here)

    def _branch(self, node: ast.If) -> None:
        outer_fault, before, start = self._fault_here, dict(self._variables), len(self._assigned)
        test = self._evaluate(node.test)
        if fault := _lost_in(node.test, [test]):
            self._fault_here = fault
        self._run(node.body)
        taken, self._variables = self._variables, before
        self._run(node.orelse)
        self._merge(taken)
        if fault:
            for name in self._assigned[start:]:
                value = self._guarded(self._variables[name])
                self._variables[name] = value._replace(stale=value.stale or test.stale)
            if not _contains(node, (ast.Return, ast.Break, ast.Continue)):
                self._fault_here = outer_fault

    def _loop(self, node: ast.For | ast.While) -> None:
        """Interpret the body again and again, until that teaches nothing new."""
        is_unrolled = isinstance(node, ast.For) and self._is_unrolled(node)
        outer_fault, at_entry, start = self._fault_here, dict(self._variables), len(self._assigned)
        extent = node.iter if isinstance(node, ast.For) else node.test
        keyword = "" if is_unrolled else self._early_exit(node)
        fault = _STALE.format(ast.unparse(extent)) if self._evaluate(extent).stale else ""
        if fault := _LEFT_EARLY.format(keyword) if keyword else fault:
            self._fault_here = fault
        before = None
        while before != self._variables:
            before = dict(self._variables)
            steps = self._evaluate(extent)
            if isinstance(node, ast.For):
                counter = _Value(dynamic=not is_unrolled, stale=steps.stale)
                self._variables[ast.unparse(node.target)] = counter
            self._run(node.body)
            self._merge(before)
            for name in () if is_unrolled else set(self._assigned[start:]):
                earlier = at_entry.get(name, _Value()).users
                self._overwritten |= earlier
                value = self._guarded(self._variables[name]) if fault else self._variables[name]
                self._variables[name] = value._replace(dynamic=True, stale=True, users=earlier)
        if isinstance(node, ast.For) and not is_unrolled:
            self._variables[ast.unparse(node.target)] = _Value(dynamic=True, stale=True)
        if fault and keyword != "return":
            self._fault_here = outer_fault

    def _early_exit(self, node: ast.For | ast.While) -> str:
        """The statement that leaves a dynamic loop at another step in backward, if one does."""
        if _contains(node, (ast.Return,)):
            return "return"
        # Only a range is reversed. A query or a `while` takes its steps in the same order again.
        is_reversed = isinstance(node, ast.For) and ast.unparse(node.iter).startswith("range(")
        return "break" if is_reversed and _breaks(node.body) else ""

    def _is_unrolled(self, node: ast.For) -> bool:
        """Warp's rule. A range of constants counts as short if its length is not known here."""
        match node.iter:
            case ast.Call(ast.Name("range"), bounds):
                if any(self._evaluate(each).dynamic for each in bounds):
                    return False
                if "static(" in ast.unparse(node):
                    return True
                resolved = (self._resolved(each) for each in bounds)
                numbers = [each for each in resolved if isinstance(each, int)]
                length = len(range(*numbers)) if len(numbers) == len(bounds) else 0
                return length <= self._kernel.max_unroll and not _breaks(node.body)
        return False

    def _merge(self, other: dict[str, _Value]) -> None:
        """Join the variables of another path through the function."""
        for name, value in other.items():
            if (own := self._variables.get(name, value)) is not value:
                parts = [each.filled if each.active else frozenset() for each in (value, own)]
                filled = None if None in parts else frozenset().union(*filter(None, parts))
                value = _joined([value, own])._replace(users=value.users | own.users, filled=filled)
            self._variables[name] = value

    # Expressions

    def _evaluate(self, node: ast.expr) -> _Value:
        return self._loaded(self._locate(node))

    def _loaded(self, value: _Value) -> _Value:
        """A copy of the value in a local variable. If it is an element, its array is read."""
        if not (elements := value.elements):
            return value
        self._usage.reads.update(each.name for each in elements)
        ids = {ArrayPart(each.name, _ID) for each in elements if each.has_ids}
        return value._replace(views=value.views.difference(elements) | ids, overwritten=False)

    def _locate(self, node: ast.expr) -> _Value:
        """Evaluate an expression, but for reading the element that it may stand for."""
        match node:
            case ast.Name(name):
                if (held := self._variables.get(name)) is None:
                    return _Value()
                self._variables[name] = held._replace(users=held.users | {node})
                return held._replace(overwritten=node in self._overwritten)
            case ast.Attribute(whole, field):
                return self._field(self._locate(whole)._replace(overwritten=False), field)
            case ast.Subscript(whole, index):
                value, indices = self._locate(whole), getattr(index, "elts", [index])
                count = sum(not isinstance(each, ast.Slice) for each in indices)
                value = value._replace(views=frozenset(_indexed(x, count) for x in value.views))
                positions = list(map(self._evaluate, indices))
                return _spoiled(value, _lost_in(node, positions))._replace(
                    stale=value.stale or any(each.stale for each in positions),
                    overwritten=bool(value.elements) and any(x.overwritten for x in positions),
                )
            case ast.BinOp(left, op, right):
                return _arithmetic(node, op, self._evaluate(left), self._evaluate(right))
            case ast.IfExp(test, first, second):
                return _selected(node, *map(self._evaluate, (test, first, second)))
            case ast.Call():
                return self._call(node)
        parts = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        value = _joined(map(self._evaluate, parts))
        return _Value(value.dynamic, stale=value.stale) if isinstance(node, ast.Compare) else value

    def _field(self, value: _Value, field: str) -> _Value:
        inside = [x._replace(fields=x.fields[1:]) for x in value.views if x.fields[:1] == (field,)]
        if field == "ptr" and not inside:  # whatever is done through the address has no adjoint
            names = [each.name for each in value.views if not each.fields]
            self._usage.reads.update(names)
            self._usage.writes.update(names)
        if field == "shape" and not inside and not value.elements:
            return _Value(dynamic=value.dynamic)
        return self.viewing(value, [*inside, *value.elements])

    def _call(self, node: ast.Call) -> _Value:
        function = self._resolved(node.func)
        given = dict(enumerate(node.args)) | {each.arg: each.value for each in node.keywords}
        located = {key: self._locate(each) for key, each in given.items()}
        if isinstance(function, wp.Function) and function.func and not function.native_snippet:
            return self._inlined(node, function, located)
        operands = list(map(self._loaded, located.values()))
        value, name = _joined(operands), getattr(function, "key", "")
        if function in (len, type) or name == "len":  # which is a constant for a vector
            return _Value(dynamic=any(each.axes > 0 for each in value.views))
        if isinstance(function, Struct):
            self._kernel.struct_fields.update(_fields_in(function))
            fields = [list(function.vars)[x] if isinstance(x, int) else str(x) for x in located]
            return _joined(map(_inside, operands, fields))
        if isinstance(function, wp.Function) and function.func is None:
            value = self._builtin(node, name, operands)
            if name.startswith(_DRAWS) and node.args and not located[0].elements:
                self._assign(node.args[0], operands[0]._replace(dynamic=True))
            reads_result = any(each.require_original_output_arg for each in function.overloads)
            return value._replace(needed_by=node if reads_result else None)
        if function is int or function in int_types:
            return value._replace(active=False, fault="")
        # What is left is a type such as wp.vec3, native code, or a function that is not known here.
        self._usage.unsure.update(UNKNOWN if x.axes == _ID else x.name for x in value.views)
        if isinstance(function, wp.Function):
            value = _nonlinear(node, operands)._replace(dynamic=True)
        return value._replace(views=frozenset())

    def _builtin(self, node: ast.Call, name: str, operands: list[_Value]) -> _Value:
        if name == "where":
            return _selected(node, *operands)._replace(dynamic=True)
        value = _joined(operands)._replace(views=frozenset())
        writes = any(word in name for word in ("atomic", "store", "scatter"))
        for operand in operands[writes:]:
            self._usage.reads.update(each.name for each in operand.views if each.axes > 0)
        if writes:
            fault = _lost_in(node, operands[:-1]) if "atomic" in name else ""
            if name in ("atomic_exch", "atomic_cas"):
                fault = _NO_ADJOINT.format(ast.unparse(node))
            self._store(operands[0].views, _joined(operands[1:]), fault)
            return _Value(dynamic=True, stale=True)
        if name in _LINEAR:
            return value
        if name in _MULTILINEAR:
            return _product(node, operands)._replace(dynamic=True)
        value = _spoiled(value._replace(dynamic=True), _lost_in(node, operands))
        if name.startswith("mesh_") and "_next" not in name:  # that one takes a query, not an id
            return self._from_mesh(node, name, operands[0], value)
        return value

    def _from_mesh(self, node: ast.Call, name: str, mesh_id: _Value, value: _Value) -> _Value:
        self._usage.mesh_ids.update({each.name for each in mesh_id.views} or {UNKNOWN})
        self._usage.reads.add(MESH)
        if name == "mesh_get":
            return self.viewing(value, [ArrayPart(MESH, 1, (x,)) for x in ("points", "velocities")])
        if name.startswith(_MESH_READERS) and MESH in self._kernel.with_gradient:
            return value._replace(active=True, fault=_NO_MESH_ADJOINT.format(ast.unparse(node)))
        return value

    def _inlined(
        self, node: ast.Call, function: wp.Function, given: dict[int | str | None, _Value]
    ) -> _Value:
        """The result of a `wp.func`. Backward calls it again in full, so its loops do run.

        Which overload runs depends on the types, so the result stands for them all.
        """
        kernel, results = self._kernel, [_Value(dynamic=True)]
        if is_custom := bool(function.custom_grad_func or function.custom_replay_func):
            # A gradient that the user has written is trusted, so faults in this body are dropped.
            kernel = kernel._replace(usage=kernel.usage._replace(wrong_because={}))
        overloads = function, *function.user_overloads.values(), *function.user_templates.values()
        for adjoint in {each.adj for each in overloads} - kernel.callers:
            arguments = {
                each.label: (x if is_reference(each.type) else self._loaded(x))._replace(
                    dynamic=True, stale=x.stale or x.overwritten, needed_by=None
                )
                for position, each in enumerate(adjoint.args)
                if (x := given.get(position) or given.get(each.label))
            }
            results.append(_Function(adjoint, kernel).call(arguments))
        operands = _joined(given.values())
        result = _joined(results)._replace(stale=operands.stale)
        if not is_custom:
            return result
        is_active = result.active or operands.active
        result = result._replace(active=is_active, fault=operands.fault)
        return _spoiled(result, _lost_in(node, given.values()) if function.custom_grad_func else "")

    def _resolved(self, node: ast.expr) -> object:
        """The Python object that a literal or a global name stands for, or None."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Attribute):
            owner = self._resolved(node.value)
            return _in_warp(node.attr) if owner is wp else getattr(owner, node.attr, None)
        if not isinstance(node, ast.Name):
            return getattr(node, "warp_func", None)  # the function that `wp.static` has chosen
        found = self._adjoint.resolve_external_reference(node.id)
        return (_PYTHON_BUILTINS.get(node.id) or _in_warp(node.id)) if found is None else found


def _in_warp(name: str) -> object:
    """Many built-ins, such as `wp.tid`, exist only inside kernels."""
    return getattr(wp, name, builtin_functions.get(name))


def _indexed(view: ArrayPart, count: int) -> ArrayPart:
    return view if view.fields or view.axes <= 0 else view._replace(axes=max(view.axes - count, 0))


def _constant_index(target: ast.Subscript | ast.Attribute) -> str:
    """Such as "0" for `v[0]` and for `v.x`, or "" if the index is computed."""
    if isinstance(target, ast.Attribute):
        return str("xyzw".index(target.attr)) if target.attr in "xyzw" else target.attr
    return "" if _contains(target.slice, (ast.Name,)) else ast.unparse(target.slice)


def _inside(value: _Value, field: str) -> _Value:
    """The value as this field of a struct."""
    views = (each._replace(fields=(field, *each.fields)) for each in value.views)
    return value._replace(views=frozenset(views))


def _joined(values: Iterable[_Value]) -> _Value:
    """A value that depends on all of these, linearly."""
    dynamic, active, stale, faults, views, *_ = zip(_Value(), *values, strict=True)
    first_fault = next(filter(None, faults), "")
    return _Value(any(dynamic), any(active), any(stale), first_fault, frozenset().union(*views))


def _spoiled(value: _Value, fault: str) -> _Value:
    """The value with this reason for a wrong gradient, if it has a gradient."""
    return value._replace(fault=value.fault or fault) if value.active else value


def _lost_in(node: ast.AST, needed: Iterable[_Value]) -> str:
    """Why the adjoint of this expression is wrong, if it needs these values and one is lost."""
    for value in needed:
        if value.stale or value.overwritten:
            return (_STALE if value.stale else _OVERWRITTEN).format(ast.unparse(node))
    return ""


def _nonlinear(node: ast.AST, operands: Sequence[_Value]) -> _Value:
    return _spoiled(_joined(operands), _lost_in(node, operands))


def _product(node: ast.AST, factors: Sequence[_Value]) -> _Value:
    pairs = ((a, b) for i, a in enumerate(factors) for j, b in enumerate(factors) if i != j)
    return _spoiled(_joined(factors), _lost_in(node, (a for a, b in pairs if b.active)))


def _selected(node: ast.AST, test: _Value, *choices: _Value) -> _Value:
    return _spoiled(_joined([test, *choices]), _lost_in(node, [test]))


def _arithmetic(node: ast.AST, op: ast.operator, left: _Value, right: _Value) -> _Value:
    if isinstance(op, ast.Add | ast.Sub):
        return _joined([left, right])
    if isinstance(op, ast.Mult | ast.MatMult):
        return _product(node, [left, right])
    is_scaling = isinstance(op, ast.Div) and not (right.stale or right.overwritten)
    value = (_product if is_scaling else _nonlinear)(node, [left, right])
    return value._replace(needed_by=node if right.active else None)


def _contains(node: ast.AST, kinds: tuple[type[ast.AST], ...]) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def _breaks(body: Sequence[ast.stmt]) -> bool:
    """Whether a loop's body has a `break` of its own, as opposed to one of an inner loop."""
    return any(
        isinstance(node, ast.Break)
        or (isinstance(node, ast.If) and _breaks(node.body + node.orelse))
        for node in body
    )
