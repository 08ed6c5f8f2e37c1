"""Imports run one way and load no framework, and the public names are the promised ones."""

import ast
import collections
import re
import tomllib
from pathlib import Path

import pytest
from libraries import run_python
from test_import_cycles import SOURCES

import gradbridge as gb

ROOT = Path(__file__).parents[2]
FRAMEWORKS = {"torch", "jax", "jaxlib", "cupy", "cupyx", "tensorflow", "mlx", "warp", "drjit"}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("adapters", {"adapters"}), ("autodiff", {"adapters", "autodiff"})],
)
def test_imports_run_one_way(folder, allowed):
    ours = [(path, name) for path, name in imports(folder) if name.startswith("gradbridge")]
    assert ours
    assert [each for each in ours if allowed.isdisjoint(each[1].split(".")[1:2])] == []


def test_only_a_librarys_own_adapter_imports_it():
    for folder in ("adapters", "autodiff", "bridge"):
        for path, name in imports(folder):
            if (package := name.partition(".")[0]) in FRAMEWORKS:
                library = {"jaxlib": "jax", "cupyx": "cupy"}.get(package, package)
                assert f"adapters/_{library}" in path.as_posix(), f"{path} imports {name}"


def test_import_loads_nothing_heavy():
    code = "import sys, gradbridge; print(*filter(sys.modules.get, sys.modules))"
    loaded = run_python(code).split()
    heavy = FRAMEWORKS | {"scipy", "ml_dtypes", "array_api_compat"}
    assert heavy.isdisjoint(name.partition(".")[0] for name in loaded)


def test_numpy_alone_is_a_complete_install():
    printed = run_python("""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "cupy", "scipy"]))
        import numpy as np, gradbridge as gb
        bridge = gb.AutodiffBridge("numpy", gb.Backend("numpy", dtype="bfloat16"))
        w = gb.tensor(np.zeros((2, 2), "float32"), requires_grad=True)
        with gb.checkpointing("balanced"), gb.amp.autocast("bfloat16"):
            gb.xp.gelu(np.ones(2, "float32") @ bridge.into_target(w)).sum().backward()
        print(w.grad.dtype, w.grad.tolist())
    """)
    assert printed == "float32 [[0.5, 0.5], [0.5, 0.5]]\n"


def test_every_folder_of_source_is_packaged():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])


def test_the_public_names():
    """Each is permanent, so adding one is a decision, and none may go."""
    assert set(gb.__all__) == {
        *("AutodiffBridge", "Backend", "BridgeError", "Tensor", "amp", "average_gradients"),
        *("check_grads", "checkpointing", "convert", "grad", "no_grad", "primitive", "tensor"),
        *("trace", "value_and_grad", "vjp", "wrap", "wrap_module", "xp"),
        *("as_module", "checkpoint", "differentiable", "hessian", "jacobian", "jvp"),
        "memory_budget",
    }


def test_the_api_reference_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    listed = set(re.findall(r"^\.\. auto\w+:: gradbridge(?:\.|::)([\w.]+)", page, re.MULTILINE))
    public = {*gb.__all__, "testing.check_adapter"}
    for module in ("amp", "adapters"):
        public |= {f"{module}.{name}" for name in getattr(gb, module).__all__}
    assert public - listed == {"amp", "xp"} and "autodiff.xp" in listed


def test_no_two_classes_share_a_name():
    classes = (x for tree in SOURCES.values() for x in tree.body if isinstance(x, ast.ClassDef))
    counts = collections.Counter(each.name.lstrip("_") for each in classes)
    assert [name for name, count in counts.items() if count > 1] == []
