"""What a user's editor and type checker see."""

import ast
import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import gradbridge as gb

ROOT = Path(__file__).parents[2]
RIGHT = """
import numpy as np

import gradbridge as gb


def loss(w: gb.Tensor, *, decay: float) -> gb.Tensor:
    return (w * w).sum(axis=0, keepdims=False) * decay


@gb.wrap("numpy", dtype="float32")
def stage(x: gb.Tensor, power: int = 2) -> gb.Tensor:
    return x**power


w = gb.tensor(np.ones(3), requires_grad=True)
rank: int = (w * 2).ndim + len(gb.xp.tanh(w).T.shape)
(2 - w @ w).mean().backward()
gb.xp.softmax(w.reshape(1, 3).at[0].set(1.0), axis=-1).max(axis=0)
gb.grad(loss)(w, decay=0.1)
value, slope = gb.value_and_grad(loss)(w, decay=0.1)
gb.wrap(loss, "numpy")(w, decay=0.1)
stage(w, power=3)
gb.no_grad()(loss)(w, decay=0.1)
"""
WRONG = {
    'gb.grad(loss)(w, decay="much")': "arg-type",
    "gb.value_and_grad(loss)(w)": "call-arg",
    'gb.wrap(loss, "numpy")(w, decays=0.1)': "call-arg",
    "stage(w, power=0.5)": "arg-type",
    "gb.no_grad()(loss)(w, 0.1)": "misc|call-arg",
    "gb.xp.sum(w, axes=0)": "call-arg",
    "gb.xp.softmax(w, axes=0)": "call-arg",
    "gb.xp.exp(w, out=w)": "call-arg",
    "gb.xp.linalg.norm(w, keepdim=True)": "call-arg",
    "w.sum(keepdim=True)": "call-arg",
    "(w * 2).shpe": "attr-defined",
    "gb.xp.exp(w).shpe": "union-attr",
    'gb.checkpointing("balance")': "arg-type",
}


def test_mypy_passes_a_right_script_and_catches_each_mistake(tmp_path):
    (tmp_path / "script.py").write_text(RIGHT + "\n".join(WRONG) + "\n")
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml", "script.py"]
    command += ["--follow-imports=silent", "--cache-dir", tmp_path / "cache"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = re.findall(r"^script.py:(\d+): error: .*\[([\w-]+)\]$", run.stdout, re.MULTILINE)
    expected = dict(enumerate(WRONG.values(), RIGHT.count("\n") + 1))
    assert {int(line) for line, _ in errors} == set(expected), run.stdout + run.stderr
    assert all(re.fullmatch(expected[int(line)], code) for line, code in errors), run.stdout


def test_the_stub_has_the_methods_that_a_tensor_has():
    stub = ast.parse((ROOT / "autodiff/_methods.pyi").read_text())
    (declared,) = (each for each in stub.body if getattr(each, "name", "") == "ArrayMethods")
    methods = {each.name for each in declared.body if isinstance(each, ast.FunctionDef)}
    real = vars(gb.Tensor.__mro__[1])
    public = {name for name in real if name[0] != "_" or re.fullmatch("__[a-z]+__", name)}
    assert methods <= real.keys() and public - methods <= {
        "__module__",
        "__doc__",
        "__slots__",
        "__annotations__",
        "__firstlineno__",
    }


def test_few_annotations_are_a_bare_any():
    files = (
        file for top in ("adapters", "autodiff", "bridge") for file in (ROOT / top).rglob("*.py")
    )
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    found = [x.annotation if isinstance(x, ast.arg) else getattr(x, "returns", None) for x in nodes]
    spelt = [ast.unparse(each) for each in found if each is not None]
    assert spelt.count("Any") <= 0.15 * len(spelt)


MODULES = [gb, gb.amp, gb.xp, gb.xp.fft, gb.xp.linalg]
PUBLIC = {f"{x.__name__}.{name}": getattr(x, name) for x in MODULES for name in x.__all__}


def is_shown(thing):
    return getattr(thing, "__module__", "").startswith("gradbridge") and ">>>" in (
        thing.__doc__ or ""
    )


def test_every_public_function_has_a_docstring():
    assert [
        name for name, each in PUBLIC.items() if inspect.isfunction(each) and not each.__doc__
    ] == []


@pytest.mark.parametrize("name", [x for x, each in PUBLIC.items() if is_shown(each)])
def test_the_example_in_a_docstring_is_true(name):
    names = {"gb": gb, "np": np, "torch": torch, "jax": jax}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
