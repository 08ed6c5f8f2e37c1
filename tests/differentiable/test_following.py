"""Which code `gb.differentiable` follows, what it does with the rest, and the function it gives."""

import array
import collections
import contextlib
import copy
import importlib
import inspect
import json
import linecache
import logging
import math
import pickle
import subprocess
import sys
import textwrap
import traceback
import warnings

import numpy as np
import pytest
from libraries import run_python
from numpy.testing import assert_allclose
from plain_call import X, assert_right
from scipy import stats

import gradbridge as gb


def wavy(x, scale=1.0):
    """A docstring."""
    return scale * math.sin(x[0]) * np.array([x[1], x[2]]).sum()


@gb.differentiable
def decorated(x):
    return wavy(x)


class Model:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x):
        return wavy(x, self.scale)

    @gb.differentiable
    def method(self, x):
        return self(x)


SLOPE = [math.cos(0.7) * 3.4, math.sin(0.7), math.sin(0.7)]


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        (tmp_path / "users_module.py").write_text("import math\n" + textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module("users_module")

    yield write
    sys.modules.pop("users_module", None)


def test_it_keeps_the_name_and_help():
    made = gb.differentiable(wavy)
    assert (made.__name__, made.__doc__) == ("wavy", "A docstring.")
    assert inspect.signature(made) == inspect.signature(wavy)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda fn: pickle.loads(pickle.dumps(fn))])
@pytest.mark.parametrize(
    "fn", [decorated, gb.differentiable(wavy), gb.differentiable(Model(1.0)), Model(1.0).method]
)
def test_copies_and_pickles(fn, twin):
    assert_allclose(gb.grad(twin(fn))(X), SLOPE)


def test_a_deep_copy_has_its_own_object():
    model = Model(1.0)
    twin = copy.deepcopy(gb.differentiable(model))
    model.scale = 5.0
    assert_allclose(gb.grad(twin)(X), SLOPE)


def test_with_nothing_tracked_it_is_the_function():
    code = "import sys, gradbridge as gb\nf = lambda: sys._getframe().f_code\n"
    assert run_python(code + "print(gb.differentiable(f)() is f.__code__)") == "True\n"


def test_a_leaf_that_is_closed_over_is_found():
    leaf = gb.tensor(2.0, requires_grad=True)
    model = Model(leaf)
    gb.differentiable(lambda x: float(model(x)))(X).backward()
    assert_allclose(leaf.grad, wavy(X))


def test_with_checkpoint():
    step = gb.checkpoint(wavy)
    assert_right(lambda x: step(x) * gb.checkpoint(lambda y: math.exp(y[0]))(x))
    assert_allclose(gb.grad(gb.checkpoint(decorated))(X), SLOPE)


def test_a_checkpoint_reads_a_buffer_that_it_closes_over():
    def loss(x):
        u = np.zeros(3)
        u[:] = x**2
        return gb.checkpoint(lambda y: u.dot(np.sin(y)))(x)

    assert_right(loss)


def test_side_effects_happen_once_and_nothing_global_changes(capsys):
    before, calls = dict(vars(np)) | vars(math), []

    def loss(x):
        global _COUNT
        _COUNT = globals().get("_COUNT", 0) + 1
        calls.append(np.zeros is before["zeros"] and math.exp is before["exp"])
        print(x[0], float(x[1]), x)
        return wavy(x)

    code = loss.__code__
    gb.grad(gb.differentiable(loss))(X)
    assert calls == [True] and globals().pop("_COUNT") == 1 and loss.__code__ is code
    assert capsys.readouterr().out == "0.7 1.3 [0.7 1.3 2.1]\n"


def test_tracebacks_warnings_and_logs_show_the_users_lines(caplog):
    def inner(x):
        warnings.warn("careful", stacklevel=2)
        logging.getLogger("users").warning("at %.1f", x[0])
        return {}["missing"]

    def outer(x):
        return 1 + inner(x)

    with pytest.warns(match="careful") as warned, pytest.raises(KeyError) as raised:
        gb.grad(gb.differentiable(outer))(X)
    lines = [(each.name, each.line) for each in traceback.extract_tb(raised.tb)[-2:]]
    assert lines == [("outer", "return 1 + inner(x)"), ("inner", 'return {}["missing"]')]
    assert (warned[0].filename, warned[0].lineno) == (__file__, outer.__code__.co_firstlineno + 1)
    assert (caplog.records[0].funcName, caplog.messages) == ("inner", ["at 0.7"])


def test_another_module_with_local_imports(module):
    other = module("""
        def f(x):
            from numpy import zeros
            u = zeros(2)
            u[0] = math.exp(x[0])
            return u.sum()
    """)
    assert_right(lambda x: other.f(x) * x[1])


@pytest.mark.parametrize(
    "edit", [("is    ", "is not"), ("x[1]", "x[2]"), ("min=", "max="), (" - ", " + ")]
)
def test_source_that_has_changed_is_not_trusted_until_it_is_reloaded(module, edit):
    text = "def f(x): return math.exp(x[0] if x is     None else x[1]) - x.clip(min=1).sum()"
    other = module(text)
    module(text.replace(*edit) + " ")
    assert_right(other.f)
    assert_right(importlib.reload(other).f)


def test_a_long_generated_expression(module):
    assert_right(module("def f(x): return " + " + ".join(["math.sin(x[0])"] * 1200)).f)


@pytest.mark.parametrize(
    "text", ["(x**2).sum()", "wavy(x)", "math.exp(x[0]) + float(np.array([x[1], 1]).sum())"]
)
def test_code_without_source_has_its_callees_followed(text):
    assert_right(eval(f"lambda x: {text}"))


def test_but_not_its_own_writes():
    with pytest.raises(gb.BridgeError, match=r"<lambda>, whose source is missing.*rules=\{"):
        gb.grad(gb.differentiable(eval("lambda x: X.copy().__setitem__(0, x[0])")))(X)


def test_a_notebook_cell(monkeypatch):
    """Its source is only in linecache, and each statement is compiled alone."""
    text, scope = "import math\ndef f(x):\n    return math.exp(x[0])\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, text.splitlines(True), "<cell 1>"))
    exec("import math", scope)
    exec(compile(text.replace("import math", ""), "<cell 1>", "exec"), scope)
    assert_right(scope["f"])


def test_a_script(tmp_path):
    (tmp_path / "script.py").write_text(
        "from __future__ import annotations\n"
        "import math, pickle, cloudpickle, gradbridge as gb\n"
        "@gb.differentiable\n"
        "def f(x: Missing): return math.exp(x)\n"
        "print(*(gb.grad(pickle.loads(m.dumps(f)))(0.0) for m in (pickle, cloudpickle)))\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout == "1.0 1.0\n", done.stderr


def test_a_command():
    code = "import math, gradbridge as gb\nf = gb.differentiable(lambda x: math.exp(x))\n"
    assert run_python(code + "print(gb.grad(f)(0.0))") == "1.0\n"


def _compiled(x):
    return np.frombuffer(bytes(np.asarray(x).data)) ** 3


CUBE = gb.primitive(_compiled, lambda grad, out, x: 3 * x**2 * grad)


def test_rules_replace_functions_wherever_they_are_met():
    def loss(x):
        u = np.zeros(3)
        u[:] = x
        return sum(map(_compiled, [u])).sum() + gb.differentiable(lambda: _compiled(x)[0])()

    assert_right(loss, rules={_compiled: CUBE})
    twin = gb.differentiable(_compiled, rules={_compiled: CUBE})
    assert_allclose(gb.grad(lambda x: twin(x).sum())(X), 3 * X**2)


@pytest.mark.parametrize("function", [math.sin, np.sin, Model.__call__])
def test_a_rule_goes_before_our_own(function):
    def loss(x):
        return function(x[0]) if function is not Model.__call__ else Model(1.0)(x)

    rule = {function: lambda *args: 7 * np.sum(args[-1])}
    assert gb.grad(gb.differentiable(loss, rules=rule))(X)[0] == 7


def test_a_rule_that_says_no_gradient_is_wanted():
    def is_small(x):
        return len(json.dumps(x.tolist())) < 100

    rules = {is_small: gb.no_grad()(is_small)}
    assert_right(lambda x: x.prod() if is_small(x) else x.sum(), rules=rules)


def test_a_handler_cannot_swallow_a_refusal():
    def loss(x):
        try:
            return np.random.default_rng(0).beta(x[0], 1)
        except Exception:
            return x.sum()

    with pytest.raises(gb.BridgeError, match="beta has no derivative"):
        gb.grad(gb.differentiable(loss))(X)


def test_a_table_that_has_a_tracked_key_by_value_is_refused():
    table = {0.7: 1.0}
    with pytest.raises(gb.BridgeError, match="Empty the dict"):
        gb.grad(gb.differentiable(lambda x: table[x[0]] if x[0] in table else x[0]))(X)


def _counts(x):
    counts = {}
    for each in (x[0], x[0]):
        counts[each] = counts.get(each, 0) + 1
    return len(counts)


@pytest.mark.parametrize(
    "count",
    [
        _counts,
        lambda x: len({x[0], x[0]}),
        lambda x: len({(each, 1): 0 for each in (x[0], x[0])}),
        lambda x: len(collections.Counter([x[0], x[0]])),
        lambda x: len(dict.fromkeys([x[0], 0.7])),
        lambda x: {0.7: 1}.get(x[0], 2),
        lambda x: 0.7 in {x[0]},
    ],
)
def test_so_are_equal_keys(count):
    with pytest.raises(gb.BridgeError, match=r"has an equal key, \(?(np.float64\()?0\.7"):
        gb.grad(gb.differentiable(lambda x: count(x) * x.sum()))(X)


def _swallows(x):
    with contextlib.suppress(TypeError):
        json.dumps(float(x[0]))
    return x[1]


def _in_a_package(x):
    return np.random.default_rng(0).beta(x[0], 1)


def _falls_back(x):
    try:
        return json.loads(json.dumps(float(x[0])))
    except TypeError:
        return x[1]


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: np.ma.masked_less(x, 1), "Outside the differentiable function, a MaskedArray"),
        (lambda x: x[:2].view(complex), "float64 as complex128"),
        (lambda x: np.frombuffer(x.tobytes()), "tobytes has no derivative"),
        (lambda x: np.asarray(x.data), "data has no derivative"),
        (lambda x: array.array("d", x)[0], r"rules=\{array.array: gb.primitive\(array.array, vjp"),
        (lambda x: float(str(x[0])), "into the text '0.7' and back"),
        (lambda x: stats.linregress(X, x**2).slope, "follow scipy.stats.linregress, where"),
        (_falls_back, "cannot follow json.dumps"),
        (_swallows, "cannot follow json.dumps"),
        (_in_a_package, r"This was in test_following._in_a_package.*rules=\{"),
    ],
)
def test_what_cannot_hold_a_gradient_is_refused(fn, words):
    with pytest.raises(gb.BridgeError, match=words) as raised:
        gb.vjp(gb.differentiable(fn), X)
    assert "ecorate" not in str(raised.value)


def test_an_argument_that_leads_back_to_itself():
    root = {"scale": 2.0}
    root["child"] = {"parent": root}
    assert gb.grad(gb.differentiable(lambda x, settings: x * settings["scale"]))(1.0, root) == 2


def test_a_float_argument_is_a_float():
    assert gb.grad(gb.differentiable(lambda x: x * x if type(x) is float else x))(3.0) == 6


def test_a_class_pattern_is_refused():
    def loss(x):
        match x:
            case np.ndarray():
                return x.prod()
        return x.sum()

    with pytest.raises(gb.BridgeError, match="Ask with isinstance"):
        gb.grad(gb.differentiable(loss))(X)


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: math.exp(x[0]), r"math\.exp"),
        (lambda x: float(x[0]), "float"),
        (lambda x: np.array([x[0], x[1]]).sum(), r"np\.array"),
        (lambda x: X.dot(np.asarray(x)), r"np\.asarray"),
        (lambda x: X.dot(x), r"X\.dot"),
    ],
)
def test_without_it_a_refusal_names_the_call_and_the_remedy(fn, name):
    with pytest.raises(gb.BridgeError, match=rf"{name}.*gb\.differentiable"):
        gb.grad(fn)(X)


@pytest.mark.parametrize(
    ("fn", "rules"), [(3, None), (wavy, [wavy]), (wavy, {"wavy": CUBE}), (wavy, {wavy: 3})]
)
def test_bad_arguments(fn, rules):
    with pytest.raises(gb.BridgeError, match="Pass"):
        gb.differentiable(fn, rules=rules)
