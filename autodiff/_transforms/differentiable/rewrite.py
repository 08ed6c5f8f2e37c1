"""The rewrite of a syntax tree. Each use of a value goes through a function of `hooks`.

    u[i] = f(a.b + c)    becomes
    assigned(u)[i] = callee(f)(binary("Add", attribute(a, "b"), c))

No name is added, the order of evaluation is kept, and the user's frame still makes each call, so
`locals()`, `super()` and tracebacks are as they were.
"""

import ast
from typing import Any

HOOKS = "<gradbridge's hooks>"  # a constant, which the module replaces in the compiled code

_UNTOUCHED = {"annotation", "returns", "type_params", "pattern"}


def _hook(name: str, at: ast.AST, *args: ast.expr | str | int) -> ast.expr:
    operands = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in args]
    function = ast.copy_location(ast.Attribute(ast.Constant(HOOKS), name, ast.Load()), at)
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset
    return ast.copy_location(ast.Call(function, operands, []), at)


def _read(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant) else _hook("read", node, node)


def _depth(target: ast.expr) -> int:
    """How many levels of a value an assignment to `target` unpacks."""
    if isinstance(target, ast.Starred):
        return _depth(target.value)
    if isinstance(target, ast.Tuple | ast.List):
        return 1 + max(map(_depth, target.elts), default=0)
    return 0


class Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._class = ""  # the enclosing one, whose name a private attribute takes

    def generic_visit(self, node: ast.AST) -> Any:
        aside = {name: vars(node).pop(name) for name in _UNTOUCHED & vars(node).keys()}
        super().generic_visit(node)
        vars(node).update(aside)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        body, node.body = node.body, []
        self.generic_visit(node)
        outer, self._class = self._class, node.name.lstrip("_")
        node.body = [self.visit(statement) for statement in body]
        self._class = outer
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _hook("callee", node.func, node.func)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _hook("binary", node, type(node.op).__name__, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not) or isinstance(node.operand, ast.Constant):
            node.operand = _read(node.operand)
            return node
        return _hook("unary", node, type(node.op).__name__, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        kinds = [type(op).__name__ for op in node.ops]
        if len(kinds) == 1 and kinds[0] not in ("Is", "IsNot"):
            return _hook("compare", node, kinds[0], node.left, *node.comparators)
        if {"Is", "IsNot"}.isdisjoint(kinds):
            node.left, *node.comparators = (
                _hook("compared", each, each) for each in (node.left, *node.comparators)
            )
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        node.values = list(map(_read, node.values))
        return node

    def _tested(self, node: ast.If | ast.While | ast.IfExp | ast.Assert) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.test, ast.Compare | ast.BoolOp):
            node.test = _read(node.test)
        return node

    visit_If = visit_While = visit_IfExp = visit_Assert = _tested

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        hook = "indexed" if isinstance(node.ctx, ast.Load) else "assigned"
        node.value = _hook(hook, node.value, node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            node.value = _hook("assigned", node.value, node.value)
        if not isinstance(node.ctx, ast.Load):
            return node
        private = self._class and node.attr.startswith("__") and not node.attr.endswith("__")
        name = f"_{self._class}{node.attr}" if private else node.attr
        return _hook("attribute", node, node.value, name)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        target, value = node.target, self.visit(node.value)
        operation = type(node.op).__name__
        if isinstance(target, ast.Name):
            old = ast.copy_location(ast.Name(target.id, ast.Load()), target)
            updated = _hook("in_place", node, operation, old, value)
            return ast.copy_location(ast.Assign([target], updated), node)
        # Python evaluates the target's parts once. Its `+=` meets an object that applies ours.
        self.generic_visit(target)
        target.value = _hook("updated", target.value, target.value, operation)
        return ast.copy_location(ast.AugAssign(target, ast.Add(), value), node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if depth := max(map(_depth, node.targets)):
            node.value = _hook("unpacked", node.value, node.value, depth)
        return node

    def _loop(self, node: ast.For | ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if not getattr(node, "is_async", False):
            node.iter = _hook("iterated", node.iter, node.iter, _depth(node.target))
        if isinstance(node, ast.comprehension):
            node.ifs = list(map(_read, node.ifs))
        return node

    visit_For = visit_comprehension = _loop

    def _spread(self, node: ast.Starred | ast.YieldFrom) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            node.value = _hook("iterated", node.value, node.value)
        return node

    visit_Starred = visit_YieldFrom = _spread

    def _keyed(self, node: ast.Dict | ast.DictComp | ast.Set | ast.SetComp) -> ast.AST:
        return _hook("distinct", node, self.generic_visit(node))

    visit_Dict = visit_DictComp = visit_Set = visit_SetComp = _keyed

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        node.value = _hook("values_of", node.value, node.value)
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        patterns = (each for case in node.cases for each in ast.walk(case.pattern))
        classes = (ast.unparse(each.cls) for each in patterns if isinstance(each, ast.MatchClass))
        node.subject = _hook("matched", node.subject, node.subject, " ".join(classes))
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        on_purpose = node.type is not None and "Bridge" in ast.unparse(node.type)
        self.generic_visit(node)
        if not on_purpose:
            node.body.insert(0, ast.copy_location(ast.Expr(_hook("caught", node)), node))
        return node
