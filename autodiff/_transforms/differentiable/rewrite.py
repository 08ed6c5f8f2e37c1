"""The rewrite of a syntax tree. Each use of a value goes through a function of `hooks`.

    u[i] = f(a.b + c)    becomes
    FollowedAccess(u)[i] = callee(f)(Add(attribute(a, "b"), c))

The order of evaluation is kept, and the user's frame still makes each call, so `locals()`,
`super()` and tracebacks are as they were. The tree that is given stays unchanged.
"""

import ast
import copy
from typing import TypeAlias, TypeVar

HOOKS = "<gradbridge's hooks>"  # a constant, which the module replaces in the compiled code

N = TypeVar("N", bound=ast.AST)
# The shape of an assignment's target: None for a name, "*" for a starred one, a tuple for several.
Pattern: TypeAlias = str | tuple["Pattern", ...] | None

_UNTOUCHED = {"annotation", "returns", "type_params", "pattern"}
_TEMPORARY = "<value>"  # a variable's name that no program can have


def _hook(name: str, at: ast.AST, *args: ast.expr | Pattern) -> ast.expr:
    operands = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in args]  # type: ignore[arg-type]
    function = ast.copy_location(ast.Attribute(ast.Constant(HOOKS), name, ast.Load()), at)
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset
    return ast.copy_location(ast.Call(function, operands, []), at)


def _proxied(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant) else _hook("proxied", node, node)


def _condition(node: ast.expr) -> ast.expr:
    """The expression as the condition of a branch, with its `__bool__` followed."""
    match node:
        case ast.Call(ast.Attribute(ast.Constant(value), "unproxied"), [inner]) if value == HOOKS:
            return inner
        case ast.UnaryOp(ast.Not()) | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return node
    return _proxied(node)


def _pattern(target: ast.expr) -> Pattern:
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(map(_pattern, target.elts))
    return "*" if isinstance(target, ast.Starred) else None


def _unpacked(value: ast.expr, target: ast.expr) -> ast.expr:
    if (pattern := _pattern(target)) is None:
        return value
    return _hook("unpacked", value, value, pattern)


def _from_temporary(targets: list[ast.expr], at: ast.AST) -> list[ast.stmt]:
    """Statements that assign the temporary variable to each target, and then delete it."""
    value = ast.copy_location(ast.Name(_TEMPORARY, ast.Load()), at)
    assignments = [ast.Assign([each], _unpacked(value, each)) for each in targets]
    deletion = ast.Delete([ast.Name(_TEMPORARY, ast.Del())])
    return [ast.copy_location(each, at) for each in (*assignments, deletion)]


class Rewriter(ast.NodeVisitor):
    """`visit` returns a rewritten copy of a node, or a list of statements in the place of one."""

    def __init__(self) -> None:
        self._class = ""  # the enclosing class, for Python's mangling of `__private` names

    def generic_visit(self, node: N) -> N:
        result = type(node).__new__(type(node))
        for name, old in vars(node).items():
            if name in _UNTOUCHED or not isinstance(old, ast.AST | list):
                new = old
            elif isinstance(old, list):
                visited = (self.visit(x) if isinstance(x, ast.AST) else x for x in old)
                new = [x for each in visited for x in (each if type(each) is list else [each])]
            else:
                new = self.visit(old)
            setattr(result, name, new)
        return result

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        header = copy.copy(node)
        header.body = []
        header = self.generic_visit(header)
        outer, self._class = self._class, node.name.lstrip("_")
        header.body = self.generic_visit(ast.Module(node.body, [])).body
        self._class = outer
        return header

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        node = self.generic_visit(node)
        node.decorator_list = [_hook("callee", each, each) for each in node.decorator_list]
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = _function

    def visit_Call(self, node: ast.Call) -> ast.AST:
        node = self.generic_visit(node)
        node.func = _hook("callee", node.func, node.func)
        for each in node.keywords:
            if each.arg is None:
                each.value = _hook("unpacked_mapping", each.value, each.value)
        return node

    # Operators

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return _hook(type(node.op).__name__, node, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        node = self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            node.operand = _condition(node.operand)
        elif not isinstance(node.operand, ast.Constant):
            return _hook("unary", node, type(node.op).__name__, node.operand)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        node = self.generic_visit(node)
        kinds = [type(op).__name__ for op in node.ops]
        if {"Is", "IsNot"}.issuperset(kinds):
            return node
        if len(kinds) == 1:
            return _hook("compare", node, kinds[0], node.left, *node.comparators)
        # In a chain, each operand is boxed with the kind of the link that leads to it.
        operands = zip([None, *kinds], (node.left, *node.comparators), strict=True)
        node.left, *node.comparators = (_hook("Compared", x, x, kind) for kind, x in operands)
        node.ops = [ast.Eq() for _ in kinds]
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        node = self.generic_visit(node)
        node.values = list(map(_proxied, node.values))
        return _hook("unproxied", node, node)

    def _branch(self, node: ast.If | ast.While | ast.IfExp | ast.Assert) -> ast.AST:
        node = self.generic_visit(node)
        node.test = _condition(node.test)
        return node

    visit_If = visit_While = visit_IfExp = visit_Assert = _branch

    # Items, attributes and variables

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        node = self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            by_name = isinstance(node.slice, ast.Constant) and type(node.slice.value) is str
            node.value = _hook("indexed", node.value, node.value, ast.Constant(by_name))
        else:
            node.value = _hook("FollowedAccess", node.value, node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        node = self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            return _hook("attribute", node, node.value, self._mangled(node.attr))
        node.value = _hook("FollowedAccess", node.value, node.value)
        return node

    def _mangled(self, name: str) -> str:
        is_private = self._class and name.startswith("__") and not name.endswith("__")
        return f"_{self._class}{name}" if is_private else name

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        target, value = self.generic_visit(node.target), self.visit(node.value)
        operation = type(node.op).__name__
        if isinstance(target, ast.Name):
            old = ast.copy_location(ast.Name(target.id, ast.Load()), target)
            updated = _hook("in_place", node, operation, old, value)
            return ast.copy_location(ast.Assign([target], updated), node)
        # `a[i] *= x` becomes `FollowedAccess(a, "Mult")[i] += x`, to evaluate `a[i]` once.
        target.value = _hook("FollowedAccess", target.value, target.value, operation)
        return ast.copy_location(ast.AugAssign(target, ast.Add(), value), node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | list[ast.stmt]:
        node = self.generic_visit(node)
        if len(targets := node.targets) == 1:
            node.value = _unpacked(node.value, targets[0])
        elif any(_pattern(each) is not None for each in targets):
            node.targets = [ast.Name(_TEMPORARY, ast.Store())]
            return [node, *_from_temporary(targets, node)]
        return node

    def _outer_variables(self, node: ast.Global | ast.Nonlocal) -> list[ast.stmt]:
        """A lambda that names the variables gives the hook their cells, or their namespace."""
        names: list[ast.expr] = [ast.Name(each, ast.Load()) for each in node.names]
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        naming = ast.Lambda(no_arguments, ast.Tuple(names, ast.Load()))
        return [node, ast.copy_location(ast.Expr(_hook("note_variables", node, naming)), node)]

    visit_Global = visit_Nonlocal = _outer_variables

    # Iteration

    def _loop(self, node: ast.For | ast.AsyncFor | ast.comprehension) -> ast.AST:
        node = self.generic_visit(node)
        if isinstance(node, ast.AsyncFor) or getattr(node, "is_async", False):
            node.iter = _proxied(node.iter)
        else:
            node.iter = _hook("looped", node.iter, node.iter, _pattern(node.target))
        if isinstance(node, ast.comprehension):
            node.ifs = list(map(_condition, node.ifs))
        return node

    visit_For = visit_AsyncFor = visit_comprehension = _loop

    def _spread(self, node: ast.Starred | ast.YieldFrom) -> ast.AST:
        node = self.generic_visit(node)
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            node.value = _hook("iterated", node.value, node.value)
        return node

    visit_Starred = visit_YieldFrom = _spread

    def visit_Await(self, node: ast.Await) -> ast.AST:
        return ast.copy_location(ast.Await(_proxied(self.visit(node.value))), node)

    # The other statements and displays

    def _keyed(self, node: ast.Dict | ast.DictComp | ast.Set | ast.SetComp) -> ast.AST:
        node = self.generic_visit(node)
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            node.values = [
                _hook("unpacked_mapping", x, x) if key is None else x for key, x in pairs
            ]
            if all(isinstance(each, ast.Constant | None) for each in node.keys):
                return node
            node.keys = [key and _hook("after_refresh", key, key) for key in node.keys]
        elif isinstance(node, ast.Set):
            node.elts = [
                x if type(x) is ast.Starred else _hook("after_refresh", x, x) for x in node.elts
            ]
        elif isinstance(node, ast.DictComp):
            node.key = _hook("after_refresh", node.key, node.key)
        else:
            node.elt = _hook("after_refresh", node.elt, node.elt)
        return _hook("with_checked_keys", node, node)

    visit_Dict = visit_DictComp = visit_Set = visit_SetComp = _keyed

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        node = self.generic_visit(node)
        node.value = _hook("printable", node.value, node.value)
        return node

    def _with(self, node: ast.With | ast.AsyncWith) -> ast.AST:
        node = self.generic_visit(node)
        body = node.body
        for item in reversed(node.items):  # one statement each, so that a target can be unpacked
            item.context_expr = _proxied(item.context_expr)
            if (target := item.optional_vars) and _pattern(target) is not None:
                item.optional_vars = ast.Name(_TEMPORARY, ast.Store())
                body = [*_from_temporary([target], node), *body]
            body = [ast.copy_location(type(node)([item], body), node)]
        return body[0]

    visit_With = visit_AsyncWith = _with

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node = self.generic_visit(node)
        patterns = [each for case in node.cases for each in ast.walk(case.pattern)]
        classes = (ast.unparse(each.cls) for each in patterns if isinstance(each, ast.MatchClass))
        node.subject = _hook("match_subject", node.subject, node.subject, " ".join(classes))
        for case in node.cases:
            case.guard = case.guard and _condition(case.guard)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        on_purpose = node.type is not None and "Bridge" in ast.unparse(node.type)
        node = self.generic_visit(node)
        if not on_purpose:
            node.body.insert(0, ast.copy_location(ast.Expr(_hook("reraise_refusal", node)), node))
        return node
