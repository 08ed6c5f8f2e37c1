"""One suite over library x dtype x strategy, against torch's autograd and finite differences."""

import functools
import os

import array_api_compat.torch
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from libraries import STRICT, dtype_of
from op_cases import CASES, SMOOTH
from op_inputs import CONSTANTS, GPUS, assert_close, inputs, make, read
from op_runs import calls_in, evaluate, function_of

import gradbridge as gb

HALF = ("float16", "bfloat16")
DTYPES = {
    "numpy": ("float64", "float32", *HALF, "complex128", "complex64"),
    "torch": ("float64", "float32", *HALF, "complex128"),
    "jax": ("float32", "bfloat16", "complex64"),
    STRICT: ("float64", "complex64"),
    "cupy": ("float64", "float32", "float16", "complex64"),
    "torch-cuda": ("float64", "float32", *HALF, "complex64"),
}
RESULT_DTYPES = {
    **dict.fromkeys(("float64", "complex128"), ("float64", "complex128")),
    **dict.fromkeys(("float32", "complex64"), ("float32", "complex64")),
    **{half: (half, "complex64") for half in HALF},
}
# JAX compiles for each op, shape and dtype, so unless asked it runs one case per op in float32,
# and a sample in its other dtypes.
EVERYTHING = bool(os.environ.get("GRADBRIDGE_ALL_CASES"))


class TorchNamespace:
    """torch's own functions, under the names that `gb.xp` has for them."""

    log_sigmoid, gelu, silu, softplus = map(
        staticmethod, (F.logsigmoid, F.gelu, F.silu, F.softplus)
    )
    gammaln = staticmethod(torch.lgamma)

    def logsumexp(self, x, axis=None, keepdims=False):
        return torch.logsumexp(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)

    def __getattr__(self, name):
        return getattr(array_api_compat.torch, name)


def is_floating(array):
    return "float" in dtype_of(array) or "complex" in dtype_of(array)


def weights_for(output):
    """Uneven, so that a gradient in the wrong place shows."""
    steps = np.arange(np.prod(output.shape, dtype=int)).reshape(output.shape)
    weights = (steps * 5 % 7 - 2.5) / 4
    return weights + 1j * (steps * 3 % 5 - 1.5) / 4 if "complex" in dtype_of(output) else weights


@functools.cache
def reference(case, dtype):
    arrays = {
        name: x.requires_grad_() for name, x in inputs(case.expression, "torch", dtype).items()
    }
    constants = {name: torch.tensor(values) for name, values in CONSTANTS.items()}
    outputs = evaluate(case.reference, TorchNamespace(), constants, arrays)
    for output in outputs:
        if output.requires_grad:
            output.backward(torch.tensor(weights_for(output)), retain_graph=True)
    return outputs, {
        name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in arrays.items()
    }


def weights_of(outputs, library):
    return [make(library, weights_for(x), dtype_of(x)) if is_floating(x) else None for x in outputs]


def backward(strategy, function, arrays, outputs, library):
    """The gradients, and each output times its weights as backward replayed or stored it."""
    ones = [make(library, np.ones(x.shape), dtype_of(x)) for x in outputs]

    def read_again(arrays, ones):
        pairs = zip(function(arrays), ones, strict=True)
        return [x * one if is_floating(x) else None for x, one in pairs]

    with gb.checkpointing(strategy):
        _, pullback = gb.vjp(read_again, arrays, ones)
    return pullback(weights_of(outputs, library))


@functools.cache
def cover():
    """The first case that reaches each op."""
    return set({name: case for case in CASES[::-1] for name, _, _ in calls_in([case])}.values())


def applies(case, library, dtype):
    sampled = case in cover() if dtype == "float32" else CASES.index(case) % 25 == 0
    if library == "jax" and not (sampled or EVERYTHING):
        return False
    return (
        (case.complex or "complex" not in dtype)
        and (case.half or dtype not in HALF)
        and (case.standard or library != STRICT)
    )


def matrix(dtypes, cases):
    marks = {gpu.values[0]: gpu.marks for gpu in GPUS}
    return [
        pytest.param(
            case, library, dtype, id=f"{library}-{dtype}-{case}", marks=marks.get(library, ())
        )
        for library in dtypes
        for dtype in dtypes[library]
        for case in cases
        if applies(case, library, dtype)
    ]


@pytest.mark.parametrize(("case", "library", "dtype"), matrix(DTYPES, CASES))
def test_values_and_gradients_are_torchs_under_both_strategies(case, library, dtype):
    wanted, wanted_grads = reference(case, "complex128" if "complex" in dtype else "float64")
    function, arrays = function_of(case, library), inputs(case.expression, library, dtype)
    with np.errstate(**({} if case.smooth else {"divide": "ignore", "invalid": "ignore"})):
        outputs = function({name: gb.tensor(x, copy=False) for name, x in arrays.items()})
        grads, _ = backward("none", function, arrays, outputs, library)
        balanced, reread = backward("balanced", function, arrays, outputs, library)

    for index, (found, expected) in enumerate(zip(outputs, wanted, strict=True)):
        assert_close(found, expected, dtype, f"output {index}")
        assert is_floating(found) == is_floating(expected)
        if is_floating(found):
            assert dtype_of(found) in RESULT_DTYPES[dtype] or "float32" in case.expression
            assert_close(reread[index], weights_for(found) * read(found).conj(), dtype)
    for name, given in arrays.items():
        assert (type(grads[name]), grads[name].dtype) == (type(given), given.dtype)
        assert_close(grads[name], wanted_grads[name], dtype, f"gradient of {name}")
        np.testing.assert_array_equal(read(balanced[name]), read(grads[name]))


DOUBLE = dict.fromkeys(("numpy", "cupy", "torch-cuda"), ("float64", "complex128"))


@pytest.mark.parametrize(("case", "library", "dtype"), matrix(DOUBLE, SMOOTH))
@pytest.mark.usefixtures("one_direction")
def test_derivatives_match_differences_to_second_order(case, library, dtype):
    gb.check_grads(function_of(case, library), [inputs(case.expression, library, dtype)], order=2)


def test_an_index_that_torch_reads_otherwise_passes_the_check_on_torch():
    cube = inputs("cube", "torch", "float64")["cube"]
    assert cube[0, :, [1, 1]].shape != gb.tensor(cube)[0, :, [1, 1]].shape
    gb.check_grads(lambda cube: cube[0, :, [1, 1]], [cube])
