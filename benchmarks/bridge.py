"""What a crossing costs: sharing, casting, many crossings, an idle trace, and the import."""

import gc
import os
import subprocess
import sys
import tempfile

import harness

harness.one_core()

import numpy as np
import torch

import gradbridge as gb
from gradbridge.adapters._contract import events


def sharing():
    small, large = np.ones(8, "float32"), np.ones(64 * 2**20, "float32")
    tensor = torch.ones(8)
    times = harness.interleaved(
        {
            "bare": lambda: torch.from_dlpack(small),
            "small": lambda: gb.convert(small, "torch"),
            "large": lambda: gb.convert(large, "torch"),
            "back": lambda: gb.convert(tensor, "numpy"),
        }
    )
    note = f"{times['small'] * 1e6:.1f} us against {times['bare'] * 1e6:.1f} us"
    harness.report("sharing 64M floats / sharing 8", times["large"] / times["small"], at_most=1.1)
    harness.report(
        "sharing, NumPy to torch / torch.from_dlpack",
        times["small"] / times["bare"],
        at_most=10,
        note=note,
    )
    harness.report(
        "sharing, torch to NumPy / torch.from_dlpack", times["back"] / times["bare"], at_most=10
    )


def casting():
    x = torch.randn(4 * 2**20)
    bridge = {
        name: gb.AutodiffBridge("torch", gb.Backend("numpy", dtype=name))
        for name in ("float16", "bfloat16")
    }
    for name in bridge:
        times = harness.interleaved(
            {
                "torch": lambda name=name: x.to(getattr(torch, name)),
                "convert": lambda name=name: gb.convert(x, "numpy", dtype=name),
                "bridge": lambda name=name: bridge[name].into_target(x),
            }
        )
        for way in ("convert", "bridge"):
            label = f"4M float32 to {name}, torch to NumPy, {way} / torch's cast"
            harness.report(label, times[way] / times["torch"], at_most=1.2)


def many_crossings():
    bridge = gb.AutodiffBridge("torch", "numpy")
    x = torch.ones(8, requires_grad=True)

    def step(rounds):
        y, skip = x, bridge.into_target(x)
        for _ in range(rounds):
            skip = np.tanh(bridge.into_target(y) + skip)
            y = bridge.from_target(skip).sin()
        y.sum().backward()

    runs = {"100": lambda: step(100), "1000": lambda: step(1000)}
    times = harness.interleaved(runs)
    note = f"{times['100'] * 1e4:.0f} us per round trip, with its three ops and backward"
    label = "1000 round trips with skip connections / 100"
    harness.report(label, times["1000"] / times["100"], at_most=12, note=note)
    gc.disable()  # a large graph sets off full collections, which visit all of torch's objects
    times = harness.interleaved(runs)
    gc.enable()
    harness.report("the same without Python's cycle collector", times["1000"] / times["100"])


def idle_trace():
    """All that tracing does while it is off is to test an empty list."""
    small, listeners = np.ones(8, "float32"), events.listeners
    times = harness.interleaved(
        {
            "convert": lambda: gb.convert(small, "torch"),
            "tests": lambda: [1 for _ in range(1000) if listeners],
        }
    )
    share = times["tests"] / 1000 / times["convert"]
    harness.report("the idle trace's test / the cheapest crossing", share, at_most=0.01)


def importing():
    code = "import time, numpy; t = time.time(); import gradbridge; print(time.time() - t)"
    with tempfile.TemporaryDirectory() as cache:  # with bytecode, as pip installs a package
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code]
        runs = [float(subprocess.check_output(command, env=env)) for _ in range(9)]
    harness.report("seconds to import gradbridge after NumPy", float(np.median(runs)), at_most=0.1)


if __name__ == "__main__":
    harness.keep_freed_memory()
    for benchmark in (sharing, casting, many_crossings, idle_trace, importing):
        benchmark()
    harness.finish()
