"""The public roles and their defaults, and what `check_adapter` makes of a faulty adapter."""

import ast
import re
from pathlib import Path

import mlx.core as mx
import pytest
from ecosystem_routes import each_ecosystem
from libraries import run_python

import gradbridge as gb
from gradbridge.adapters import _mlx
from gradbridge.adapters._mlx import MLXAdapter
from gradbridge.testing import check_adapter

ROOT = Path(__file__).parents[2]


@each_ecosystem
def test_conformance(ecosystem):
    assert check_adapter(ecosystem) is None


def conjugating(self, fn, primals, vjp=MLXAdapter.vjp):
    outputs, pullback = vjp(self, fn, primals)
    return outputs, lambda cotangents: [mx.conj(each) for each in pullback(cotangents)]


def once_only(self, fn, primals, vjp=MLXAdapter.vjp):
    outputs, pullback = vjp(self, fn, primals)
    return outputs, lambda cotangents: list(map(mx.stop_gradient, pullback(cotangents)))


@pytest.mark.parametrize(
    ("method", "broken", "complaint"),
    [
        ("attach", lambda self, inputs, outputs, vjp, jvp: outputs, "own autograd must get"),
        ("needs_gradient", lambda self, array: False, "own autograd must get"),
        ("traced", lambda self, array: None, "convert lost the gradient"),
        ("detach", lambda self, array: array, "past a detached array"),
        ("vjp", conjugating, "the gradient of z"),
        ("vjp", once_only, "derivative 2 of mlx"),
        ("stack", lambda self, arrays: mx.stop_gradient(mx.stack(arrays)), "gradient of a batch"),
    ],
)
def test_a_lost_gradient_fails_the_check(monkeypatch, method, broken, complaint):
    monkeypatch.setattr(MLXAdapter, method, broken)
    monkeypatch.delattr(MLXAdapter, "refuse_unmarked")  # which would make up for `traced`
    with pytest.raises(AssertionError, match=complaint):
        check_adapter("mlx")


def test_an_mlx_that_hides_its_tracers_is_refused(monkeypatch):
    _mlx._blanks.cache_clear()
    monkeypatch.setattr(mx, "async_eval", lambda array: None)
    with pytest.raises(gb.BridgeError, match="Install MLX"):
        mx.grad(gb.wrap(lambda x: x * x, "numpy"))(mx.array(1.0))


def test_higher_orders_are_refused_by_default(monkeypatch):
    monkeypatch.setattr(MLXAdapter, "higher_order", False)
    monkeypatch.setattr(MLXAdapter, "vjp", once_only)
    slope = gb.grad(gb.wrap(mx.square, "mlx"))
    assert slope(3.0) == 6
    with pytest.raises(gb.BridgeError, match="higher_order"):
        gb.grad(slope)(3.0)


@pytest.mark.parametrize("name", ["mlx", "mine"])
def test_an_adapter_that_was_written_for_the_release_takes_the_place_of_ours(name):
    printed = run_python(f"""
        import sys
        sys.modules.update(torch=None, jax=None, cupy=None, tensorflow=None)
        import mlx.core as mx, numpy as np, gradbridge as gb
        from gradbridge.adapters import Adapter, register
        from gradbridge.testing import check_adapter

        class Mine(Adapter):
            name, xp = {name!r}, mx
            owns = lambda self, array: isinstance(array, mx.array)
            device_of = lambda self, array: "cpu"
            to_host = lambda self, array: print("mine") or np.array(array)
            from_host = lambda self, host, device: mx.array(host)

        gb.convert(mx.ones(1), "numpy")
        register(Mine())
        print(gb.convert(mx.ones(1), "numpy"))
        Mine.to_host = lambda self, array: np.array(array)
        try:
            check_adapter({name!r})
        except AssertionError as error:
            print("convert lost the gradient" in str(error), "own autograd must get" in str(error))
    """)
    assert printed == "mine\n[1.]\nTrue True\n"


@pytest.mark.parametrize("library", ["tensorflow", "mlx"])
def test_ours_use_only_the_public_interface(library):
    source = (ROOT / f"adapters/_{library}.py").read_text()
    imports = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.ImportFrom)]
    ours = {each.module for each in imports if each.module.startswith("gradbridge")}
    allowed = ".errors", ".types", f"._{library}_sparse"
    assert {each for each in ours if not each.endswith(allowed)} == {"gradbridge.adapters"}


def test_only_their_adapters_and_the_registry_name_them():
    sources = (x for top in ("adapters", "autodiff", "bridge") for x in (ROOT / top).rglob("*.py"))
    code = {x: re.sub(r'(?s:""".*?""")|#.*', "", x.read_text()) for x in sources}
    naming = {x.name for x, text in code.items() if re.search("(?i)tensorflow|mlx", text)}
    own = {"_tensorflow.py", "_tensorflow_sparse.py", "_mlx.py"}
    assert naming == {*own, "built_in.py", "registry.py"}


@pytest.mark.tensorflow
def test_the_self_check_covers_them(monkeypatch, capsys):
    from gradbridge import __main__ as self_check

    monkeypatch.setattr("sys.argv", ["gradbridge"])
    assert self_check.main() == 0
    printed = capsys.readouterr().out
    assert printed.count("\ntensorflow cpu  ") == printed.count("\nmlx cpu  ") == 2
    assert "version unknown" not in printed and "refused" not in printed
