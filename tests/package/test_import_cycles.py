"""No file imports itself by way of others. Imports in functions and for type checkers count."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["gradbridge", *parts[parts[0] == "bridge" :]]).removesuffix(".__init__")


SOURCES = {
    module_of(path): ast.parse(path.read_text())
    for top in ("adapters", "autodiff", "bridge")
    for path in (ROOT / top).rglob("*.py")
}


def imported_by(tree):
    """The package's modules that any import statement in the tree names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in SOURCES)
        elif isinstance(node, ast.ImportFrom) and node.module in SOURCES:
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in SOURCES else node.module


def cycles(graph):
    """Each set of modules that all reach each other."""
    reach = {}
    for start in graph:
        seen, stack = set(), list(graph[start])
        while stack:
            if (module := stack.pop()) not in seen:
                seen.add(module)
                stack += graph.get(module, ())
        reach[start] = seen
    groups = {frozenset(y for y in reach[x] if x in reach.get(y, ())) for x in graph}
    return sorted(sorted(group) for group in groups if group)


def test_no_files_import_each_other():
    graph = {module: set(imported_by(tree)) for module, tree in SOURCES.items()}
    assert cycles(graph) == []


def test_the_check_sees_an_import_inside_a_function():
    late = ast.parse("def f():\n    from gradbridge.autodiff._tensor import Tensor")
    methods, tensor = "gradbridge.autodiff._methods", "gradbridge.autodiff._tensor"
    graph = {methods: set(imported_by(late)), tensor: set(imported_by(SOURCES[tensor]))}
    assert cycles(graph) == [[methods, tensor]]


def test_only_the_methods_of_tensor_look_their_ops_up_late():
    seam = "gradbridge.autodiff._late"
    users = [module for module, tree in SOURCES.items() if seam in imported_by(tree)]
    assert users == ["gradbridge.autodiff._methods"]
