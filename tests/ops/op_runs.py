"""Evaluating a case."""

import functools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_inputs import CONSTANTS, inputs, leaves, make

import gradbridge as gb
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine.declare import OPS
from gradbridge.autodiff._ops import (
    activations,
    elementary,
    entropy,
    gamma,
    linalg,
    logic,
    polynomials,
    products,
    special,
)

MODULES = activations, elementary, entropy, gamma, linalg, logic, polynomials, products, special
OURS = types.SimpleNamespace(**{name: x for each in MODULES for name, x in vars(each).items()})


def put(x, key, values):
    x = x.clone()
    x[key] = values
    return x


def evaluate(expression, xp, constants, arrays):
    names = {
        "xp": xp,
        "ops": OURS,
        "hermitian": lambda x: x + xp.conj(x).mT,
        "definite": lambda x: x @ xp.conj(x).mT + (xp.tril(xp.triu(xp.ones_like(x))) * 4),
    }
    return leaves(
        eval(expression, {**names, "torch": torch, "F": F, "put": put, **constants, **arrays})
    )


def function_of(case, library):
    constants = {name: gb.tensor(make(library, values)) for name, values in CONSTANTS.items()}
    return functools.partial(evaluate, case.expression, gb.xp, constants)


def calls_in(cases):
    """The name, operands and result of each call of an op in the cases' forward passes."""
    calls = []
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        for name, op in OPS.items():

            def spy(*operands, name=name, forward=op.forwards[NUMPY], **static):
                calls.append((name, operands, out := forward(*operands, **static)))
                return out

            patch.setitem(op.forwards, NUMPY, spy)
        for case in cases:
            arrays = inputs(case.expression, "numpy", "complex128" if case.complex else "float64")
            function_of(case, "numpy")({name: gb.tensor(x) for name, x in arrays.items()})
    return calls
