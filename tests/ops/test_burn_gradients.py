"""The figures of Burn's autodiff tests (tracel-ai/burn, MIT or Apache-2.0). See the JSON file."""

import json
import pathlib

import numpy as np
import pytest
from libraries import LIBRARIES, STRATEGIES, STRICT
from op_inputs import GPUS, make, read

import gradbridge as gb

CASES = json.loads(pathlib.Path(__file__).with_name("burn_gradients.json").read_text())["cases"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("library", [*LIBRARIES, STRICT, *GPUS])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_burns_gradient_holds(case, library, strategy):
    inputs = {
        name: gb.tensor(make(library, values, "float32"), requires_grad=name in case["grads"])
        for name, values in case["inputs"].items()
    }
    with gb.checkpointing(strategy):
        total = eval(case["expr"], {"xp": gb.xp, **inputs}).sum()
    total.backward()
    for name, expected in case["grads"].items():
        np.testing.assert_allclose(read(inputs[name].grad), expected, rtol=1e-3, atol=1e-4)
