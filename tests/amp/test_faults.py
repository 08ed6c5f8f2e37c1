"""`gb.trace` says where numbers went bad: at a crossing, in an op of the tape, or in a layer."""

import copy
import inspect
import warnings

import numpy as np
import pytest
import torch
from libraries import LIBRARIES, make
from torch import nn

import gradbridge as gb

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def found(report):
    return [
        (each.kind, each.direction, each.layer or each.op, each.elements) for each in report.faults
    ]


@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_forward_cast(target, dtype):
    bridge = gb.AutodiffBridge("torch", gb.Backend(target, dtype=dtype))
    with gb.trace() as report:
        _, line = bridge.into_target(torch.tensor([1, 0, 1e6, -1e6, 1e-12, np.inf])), here()
    assert found(report) == [("overflow", "forward", "cast", 2), ("flush", "forward", "cast", 1)]
    assert (report.overflowed, report.flushed, report.faults[0].line) == (2, 1, line)
    assert "first overflow: 2 in forward, in cast, at test_faults.py" in str(report)


def test_a_gradient_that_is_cast_to_float8():
    bridge = gb.AutodiffBridge(
        gb.Backend("torch", dtype="f32"), gb.Backend("torch", dtype="float8_e4m3fn")
    )
    x = torch.ones(3, requires_grad=True)
    with gb.trace() as report:
        bridge.from_target(bridge.into_target(x)).backward(torch.tensor([1, 500, 1e-5]))
    assert found(report) == [("overflow", "backward", "cast", 1), ("flush", "backward", "cast", 1)]


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_op_of_the_tape_in_float16(library):
    x = gb.tensor(make(library, [1, 12, -20, 0], "float16"), requires_grad=True)
    with gb.trace() as report:
        _, line = gb.xp.exp(x) * x, here()
    assert found(report) == [("overflow", "forward", "exp", 1), ("flush", "forward", "exp", 1)]
    assert report.faults[0].line == line


@pytest.mark.parametrize("library", LIBRARIES)
def test_only_the_op_that_makes_a_nan_is_named(library):
    x = gb.tensor(make(library, [1, -1, -2]), requires_grad=True)
    with gb.trace() as report:
        y, line = gb.xp.log(x * 2), here()
        (gb.xp.sin(y) * y + x).sum()
    assert found(report) == [("nan", "forward", "log", 2)] and report.faults[0].line == line


def test_a_nan_that_a_derivative_makes():
    x = gb.tensor(np.array([0.0, 1.0]), requires_grad=True)
    with gb.trace() as report:
        y, line = np.sqrt(np.sin(x)), here()
        (y * np.array([0.0, 1.0])).sum().backward()
    assert found(report) == [("nan", "backward", "sqrt", 1)] and report.faults[0].line == line


def has_hooks():
    return nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks


def network(gain=1.0):
    layers = (
        nn.Linear(2, 2, bias=False),
        nn.ReLU(),
        nn.Linear(2, 2, bias=False),
        nn.Linear(2, 1, bias=False),
    )
    for layer, weight in zip(layers[::2] + layers[3:], (1.0, gain, 1.0), strict=True):
        nn.init.constant_(layer.weight, weight)
    return nn.Sequential(layers[0], layers[1], nn.Sequential(layers[2]), layers[3])


def watched(model, x, scale):
    with gb.trace(model) as report:
        with torch.autocast("cpu", torch.float16):
            y = model(torch.full((1, 2), x))
        (y.float().sum() * scale).backward()
    return report


def test_the_layer_whose_output_overflows():
    first = watched(network(1000.0), 100.0, 1).faults[0]
    assert first[:4] == ("overflow", "forward", "mm", "2.0 (Linear)") and __file__ in first.line


def test_the_layer_whose_gradient_overflows():
    assert found(watched(network(1000.0), 1e-3, 100))[0] == (
        "overflow",
        "backward",
        "2.0 (Linear)",
        2,
    )


def test_the_layer_whose_gradient_is_flushed():
    assert found(watched(network(), 1.0, 1e-9)) == [("flush", "backward", "3 (Linear)", 1)]
    assert found(watched(network(1e-4), 1e3, 1e-5))[0] == ("flush", "backward", "2.0 (Linear)", 2)


def test_true_zeros_are_no_fault():
    assert watched(network(0.0), 1.0, 1).faults == watched(network(), -1.0, 1).faults == []


def test_watching_changes_no_result_and_leaves_no_hook():
    def step(block):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 1)
        )
        with block(model), gb.checkpointing("balanced"):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 8)).float().sum()
            loss.backward()
        assert not has_hooks()
        return [*(each.grad for each in model.parameters()), *model.buffers()]

    assert all(map(torch.equal, step(gb.trace), step(lambda model: warnings.catch_warnings())))


def test_what_is_no_module_is_refused_and_nothing_stays():
    model = network()
    with pytest.raises(gb.BridgeError, match="layers of a dict"), gb.trace(model, {}):
        pass
    assert not has_hooks()


def test_a_model_can_be_copied_while_it_is_watched():
    model = network(1000.0)
    with gb.trace(model) as report, torch.autocast("cpu", torch.float16):
        assert copy.deepcopy(model)(torch.full((1, 2), 100.0)).isinf().all()
    assert report.faults == []
