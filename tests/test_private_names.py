"""Each private name of torch and JAX that we use still exists, and is used in one file only.

The names are read from the source, so a new one is covered as soon as it is written, and a missing
one is reported by name even if it keeps the file from being imported.
"""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = {library: ROOT / f"adapters/_{library}/private.py" for library in ("torch", "jax")}
# Names that only some supported versions have, and whose absence the code allows for.
VERSION_DEPENDENT = {"_fsdp_param_group", "_fsdp_param_groups"}

each_library = pytest.mark.parametrize("library", FILES)


def dotted(node, aliases):
    """The full name that an expression spells, if it starts at an import or an alias of one."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value, aliases)
        return owner and f"{owner}.{node.attr}"
    return aliases.get(node.id) if isinstance(node, ast.Name) else None


def bound(node, aliases):
    """The aliases that one statement makes."""
    if isinstance(node, ast.Import):
        tops = {each: each.name.partition(".")[0] for each in node.names}
        return {each.asname or top: each.name if each.asname else top for each, top in tops.items()}
    if isinstance(node, ast.ImportFrom):
        return {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        return {node.targets[0].id: dotted(node.value, aliases)}
    return {}


def scan(source, library):
    """The library's dotted names in the source, and the attributes read from other objects."""
    paths, attributes = set(), set()

    def visit(node, aliases):
        aliases |= bound(node, aliases)
        paths.update(filter(None, aliases.values()))
        if path := dotted(node, aliases):
            paths.add(path)
        elif isinstance(node, ast.Import):
            paths.update(each.name for each in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            attributes.add(node.attr)
        elif isinstance(node, ast.Call):
            texts = [each.value for each in node.args if isinstance(each, ast.Constant)]
            if getattr(node.func, "id", None) in ("getattr", "hasattr"):
                attributes.update(text for text in texts[:1] if isinstance(text, str))
            elif dotted(node.func, aliases) in ("sys.modules.get", "importlib.import_module"):
                paths.update(texts[:1])
        scope = dict(aliases) if isinstance(node, ast.FunctionDef) else aliases
        for child in ast.iter_child_nodes(node):
            visit(child, scope)

    visit(ast.parse(source), {})
    return {path for path in paths if path.partition(".")[0] == library}, attributes


def resolves(path):
    try:
        pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return False
    return True


def files_of(library):
    folder = Path(importlib.import_module(library).__file__).parent
    yield from (*folder.rglob("*.pyi"), *folder.rglob("*.py"))
    if library == "jax":  # its jitted functions are compiled objects without complete stubs
        yield from Path(importlib.import_module("jaxlib").__file__).parent.glob("lib*jax*")


def missing(source, library):
    """Attributes have no path to follow, so for them it must do that the library mentions them."""
    paths, attributes = scan(source, library)
    attributes -= VERSION_DEPENDENT
    for file in files_of(library):
        if not attributes:
            break
        text = file.read_bytes()
        candidates = [name for name in attributes if name.encode() in text]
        attributes -= {name for name in candidates if re.search(rf"\b{name}\b".encode(), text)}
    return sorted({path for path in paths if not resolves(path)} | attributes)


@each_library
def test_every_private_name_exists(library):
    gone = missing(FILES[library].read_text(), library)
    version = importlib.import_module(library).__version__
    assert not gone, (
        f"{library} {version} no longer has {', '.join(gone)}. Find what replaced it, and update "
        f"{FILES[library].relative_to(ROOT)}."
    )
    importlib.import_module(f"gradbridge.adapters._{library}.private")


def test_a_name_that_moved_is_noticed():
    source = """
import jax
from jax._src.core import Trace, Retired

def use(x):
    core = jax._src.core
    return core.eval_trace, core.renamed, x._trace, x._withdrawn, getattr(x, "_gone_too", None)
"""
    gone = ["_gone_too", "_withdrawn", "jax._src.core.Retired", "jax._src.core.renamed"]
    assert missing(source, "jax") == gone


@each_library
def test_no_other_file_uses_one(library):
    sources = (
        file for top in ("adapters", "autodiff", "bridge") for file in (ROOT / top).rglob("*.py")
    )
    strays = [
        f"{file.relative_to(ROOT)}: {path}"
        for file in sources
        if file != FILES[library]
        for path in scan(file.read_text(), library)[0]
        if re.search(r"\._[^_]|\.experimental", path)
    ]
    assert not strays, f"Move these to {FILES[library].relative_to(ROOT)}: {', '.join(strays)}"
