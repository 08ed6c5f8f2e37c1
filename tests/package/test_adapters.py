"""Adapters from outside, the conformance suite, and `python -m gradbridge`."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import strict_adapter
from libraries import LIBRARIES, STRICT, run_python

import gradbridge as gb
from gradbridge import __main__ as self_check
from gradbridge.adapters import register
from gradbridge.testing import check_adapter


@pytest.mark.parametrize("library", [*LIBRARIES, STRICT])
def test_conformance(library):
    assert check_adapter(library) is None


@pytest.mark.parametrize(
    ("method", "broken", "complaint"),
    [
        ("clone", lambda self, array: array, "copy must be independent"),
        ("cast", lambda self, array, dtype: array, "cast must give"),
        ("device_of", lambda self, array: "cpu", "another device"),
        ("to_host", lambda self, array: np.from_dlpack(array).T, "layout"),
    ],
)
def test_the_suite_catches_a_broken_adapter(monkeypatch, method, broken, complaint):
    monkeypatch.setattr(strict_adapter.StrictAdapter, method, broken)
    with pytest.raises(AssertionError, match=complaint):
        check_adapter(STRICT)


def test_bad_registrations_are_refused():
    with pytest.raises(TypeError, match="instance"):
        register(strict_adapter.StrictAdapter)
    with pytest.raises(ValueError, match="exists already"):
        register(strict_adapter.StrictAdapter())


@pytest.mark.parametrize("first_use", ['gb.Backend("array_api_strict")', "gb.tensor(x)"])
@pytest.mark.parametrize("calls_register", [True, False])
def test_registration_by_entry_point(tmp_path, first_use, calls_register):
    source = Path(shutil.copy(strict_adapter.__file__, tmp_path))
    if not calls_register:
        source.write_text(source.read_text().replace("register(StrictAdapter())", ""))
    info = tmp_path / "strict_adapter-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: strict-adapter\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[gradbridge.adapters]\narray_api_strict = strict_adapter:StrictAdapter\n"
    )
    code = f"""
        import sys, array_api_strict, gradbridge as gb
        x = array_api_strict.asarray([1.0, 2.0])
        assert "strict_adapter" not in sys.modules
        {first_use}
        print(gb.convert(gb.grad(lambda x: gb.xp.sum(x * x))(x), "numpy"))
    """
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    assert run_python(code, env={**os.environ, "PYTHONPATH": path}) == "[2. 4.]\n"


def test_the_self_check_lists_versions_and_routes():
    printed = run_python("import runpy; runpy.run_module('gradbridge', run_name='__main__')")
    assert f"gradbridge {gb.__version__}" in printed and f"numpy {np.__version__} on cpu" in printed
    assert all(
        f"\n{row}  " in printed for row in ("numpy cpu", "torch cpu", "jax cpu", "jax cpu:1")
    )
    assert "Pools of GPU memory:\n  none" in printed
    assert "cupy" in printed and printed.endswith("Every route is right.\n")


def test_the_self_check_fails_on_a_wrong_route(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gradbridge"])
    monkeypatch.setattr(strict_adapter.StrictAdapter, "to_host", lambda _, x: -np.from_dlpack(x))
    assert self_check.main() == 1
    printed = capsys.readouterr().out
    assert "WRONG" in printed and "array_api_strict cpu to numpy cpu: AssertionError" in printed
