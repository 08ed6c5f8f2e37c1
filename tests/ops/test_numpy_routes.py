"""NumPy's and SciPy's own functions on Tensors: NumPy's values, and the right gradients."""

import functools
import re
import warnings

import numpy as np
import pytest
from libraries import dtype_of
from numpy_cases import CALLS
from op_inputs import CONSTANTS, GPUS, VALUES, assert_close, inputs, leaves
from scipy import special

import gradbridge as gb
from gradbridge.autodiff._numpy.table import FUNCTIONS
from gradbridge.autodiff._numpy.ufuncs import UFUNCS

NAMES = {
    **CONSTANTS,
    "np": np,
    "special": special,
    "plain": VALUES["b"] + 1 / 128,
    "plain_a": VALUES["a"],
    "holed": VALUES["gaps"] * 0,
    "MODES": [(length, mode) for length in (3, 4) for mode in ("full", "same", "valid")],
}


def evaluate(call, arrays):
    return leaves(eval(call, {**NAMES, **arrays}))


def gradients(call, library):
    def total(arrays):
        outputs = [x for x in evaluate(call, arrays) if getattr(x, "requires_grad", False)]
        return sum((abs(x + 0.3) ** 2).sum() for x in outputs) + 0.0

    return gb.grad(total)(inputs(call, library, "float64"))


@pytest.mark.parametrize("library", ["numpy", "torch", *GPUS])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_what_it_gives_on_plain_arrays(call, library):
    expected = evaluate(call, inputs(call, "numpy", "float64"))
    given = inputs(call, library, "float64")
    found = evaluate(call, {name: gb.tensor(x, requires_grad=True) for name, x in given.items()})
    assert len(found) == len(expected)
    for index, (ours, numpys) in enumerate(zip(found, expected, strict=True)):
        if library == "numpy" and isinstance(ours, gb.Tensor):
            assert dtype_of(ours) == np.asarray(numpys).dtype.name
        assert_close(ours, np.asarray(numpys), "float64", f"output {index}")
    if library != "numpy":
        wanted = gradients(call, "numpy")
        for name, grad in gradients(call, library).items():
            assert_close(grad, wanted[name], "float64", f"gradient of {name}")


def takes_complex(call):
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
            evaluate(call, inputs(call, "numpy", "complex128"))
    except (TypeError, ValueError, Warning):
        return False
    return "gamma" not in call  # SciPy has no complex derivative of it, so ours refuses


@pytest.mark.parametrize("call", CALLS)
def test_single_precision_is_never_widened_more_than_by_numpy(call):
    given = inputs(call, "numpy", "float32")
    found = evaluate(call, {name: gb.tensor(x, requires_grad=True) for name, x in given.items()})
    for ours, numpys in zip(found, map(np.asarray, evaluate(call, given)), strict=True):
        assert_close(ours, numpys, "float32")
        assert getattr(ours, "itemsize", 0) <= numpys.itemsize


@pytest.mark.parametrize("call", list(filter(takes_complex, CALLS)))
def test_a_call_takes_complex_numbers_where_numpy_does(call):
    given = inputs(call, "numpy", "complex128")
    found = evaluate(call, {name: gb.tensor(x, requires_grad=True) for name, x in given.items()})
    for ours, numpys in zip(found, evaluate(call, given), strict=True):
        assert_close(ours, np.asarray(numpys), "complex128")
    gb.check_grads(functools.partial(evaluate, call), [given])


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.usefixtures("one_direction")
def test_a_call_has_the_right_derivatives_to_second_order(call):
    gb.check_grads(functools.partial(evaluate, call), [inputs(call, "numpy", "float64")], order=2)


def test_every_function_and_ufunc_has_a_call():
    called = set(re.findall(r"\b(?:np|special)\.([\w.]+)", "\n".join(CALLS)))
    assert (FUNCTIONS.keys() | UFUNCS.keys()) - called == set()
