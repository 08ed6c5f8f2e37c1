"""Each private name of torch and JAX stands in one file, exists, and fails only its own feature."""

import ast
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
from libraries import run_python

import gradbridge as gb

ROOT = Path(__file__).parent.parent
PRIVATE = {
    x: importlib.import_module(f"gradbridge.adapters._{x}.private") for x in ("torch", "jax")
}
NAMES = [(library, name) for library, module in PRIVATE.items() for name in module.NAMES.paths]


@pytest.mark.parametrize(("library", "name"), NAMES)
def test_every_private_name_exists_and_is_used(library, name):
    PRIVATE[library].NAMES.bind(name)
    sources = (ROOT / f"adapters/_{library}").rglob("*.py")
    assert any(re.search(rf"\b(private|_own)\.{name}\b", each.read_text()) for each in sources)


@pytest.mark.parametrize("library", PRIVATE)
def test_every_name_that_is_used_is_declared(library):
    sources = (ROOT / f"adapters/_{library}").rglob("*.py")
    used = {
        x for each in sources for x in re.findall(r"\b(?:private|_own)\.(\w+)", each.read_text())
    }
    assert used and [name for name in used - {"py"} if not hasattr(PRIVATE[library], name)] == []


def test_attributes_of_torchs_objects_are_read_rightly():
    private, tensor = PRIVATE["torch"], torch.zeros(2, requires_grad=True)
    view = tensor.detach()[:1].add_(1)
    assert private.version(tensor) == 1 and private.base(tensor) is tensor
    assert private.base(view).shape == (2,)
    assert not private.has_gradient_hooks(tensor)
    tensor.register_post_accumulate_grad_hook(print)
    assert private.has_gradient_hooks(tensor)
    written = [name for _, name, writes in private.arguments(torch.ops.aten.add_.Tensor) if writes]
    assert written == ["self"]


@pytest.mark.parametrize(("library", "name"), NAMES)
def test_a_missing_name_is_a_clear_error(library, name, monkeypatch):
    names = PRIVATE[library].NAMES
    path, feature = names.paths[name]
    monkeypatch.setitem(names.paths, name, (f"{path}_gone", feature))
    with pytest.raises(gb.BridgeError, match="tested version") as caught:
        names.bind(name)
    assert feature in str(caught.value) and sys.modules[library].__version__ in str(caught.value)


def test_a_missing_name_stops_only_its_own_feature():
    printed = run_python("""
        import jax, numpy as np, torch
        del torch._C._set_conj, torch._C._current_graph_task_id, jax.interpreters.ad.Zero
        import gradbridge as gb
        print(gb.grad(np.sin)(0.0), gb.convert(jax.numpy.ones(1), "torch"))
        bridge, x = gb.AutodiffBridge("torch", "numpy"), torch.ones((), requires_grad=True)
        try:
            bridge.from_target(bridge.into_target(x)).backward()
        except gb.BridgeError as error:
            print(error)
    """)
    assert printed.startswith("1.0 tensor([1.])\n")
    assert "a backward through a bridge" in printed and "2.11 to" in printed


def spelt_out(file):
    """The dotted names and the imports in a file."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_no_other_file_uses_one():
    strays = [
        f"{file.relative_to(ROOT)}: {name}"
        for top in ("adapters", "autodiff", "bridge")
        for file in (ROOT / top).rglob("*.py")
        if file.name != "private.py"
        for name in spelt_out(file)
        if re.match(r"(torch|jax)(\.\w+)*\.(_[^_]|experimental)", name)
    ]
    assert not strays, "Move these to their adapter's private.py"
