"""gb.memory_budget, from 0.9 of the plain peak down to the least, beside torch's own checkpoint.

The rival is a checkpoint on the fewest whole blocks that fit the same budget. Steps are under bf16
autocast, with heads and losses and random weights. On a CPU this takes a few minutes. With --gpu
the models are full-sized, and need 40 GiB. To redraw the chart in the docs:

    python benchmarks/budget.py --chart docs/images/checkpointing.png
"""

import argparse
import copy
import functools
import gc
import os
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import harness

if "--gpu" not in sys.argv:
    harness.one_core()
    harness.keep_freed_memory()
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop

import torch
import training
from torch.utils.flop_counter import FlopCounterMode
from training import PLAIN, Way, Workload, peak_of, seconds_of, step

import gradbridge as gb
from gradbridge.adapters._saving.sizes import parse_size

SHARES = 0.9, 0.7, 0.5, 0.3
ON_A_CPU = {
    "Llama": functools.partial(training.llama, 8, 256, 4, (4, 128), words=512),
    "GPT-2": functools.partial(training.gpt2, 8, 128, 4, (4, 128), words=512),
    "ViT": functools.partial(training.vit, 8, 128, 4, (8, 64), patch=4, classes=10),
    "ResNet": functools.partial(training.resnet, 64, 8, 64),
    # So narrow that kernels are free, and all time is the host's.
    "narrow Llama": functools.partial(training.llama, 12, 8, 2, (2, 32), words=16),
    "narrow GPT-2": functools.partial(training.gpt2, 12, 8, 2, (2, 32), words=16),
}
ON_A_GPU = {
    "Llama": functools.partial(training.llama, 16, 2048, 32, (4, 2048), words=32000),
    "GPT-2": functools.partial(training.gpt2, 12, 768, 12, (16, 1024), words=50257),
    "ViT": functools.partial(training.vit, 12, 768, 12, (128, 196), classes=1000),
    "ResNet": functools.partial(training.resnet, 256, 128, 224),
}


class Point(NamedTuple):
    """Peaks and times over those of the plain step."""

    peak: float
    time: float
    rival_peak: float
    rival_time: float


def least_budget(workload: Workload) -> int:
    plan = gb.memory_budget(workload.model, "2 B")
    try:
        step(workload)
    except gb.BridgeError:
        return parse_size(re.search("least that it needs is (.*?),", str(plan))[1])
    finally:
        plan.remove()
    raise AssertionError("a step has fitted in two bytes")


def flops_of(workload: Workload, way: Way) -> int:
    with FlopCounterMode(display=False) as counter:
        step(workload, way)
    return counter.get_total_flops()


def measure(name: str, theirs: Workload, rounds: int) -> list[Point]:
    step(theirs)
    ours = copy.deepcopy(theirs)
    step(ours)
    rival_peak = functools.cache(functools.partial(peak_of, theirs))
    plain, least, points = rival_peak(PLAIN), least_budget(ours), []
    gc.collect()  # or a measured step may be credited with freeing the last model
    for share in [*(each for each in SHARES if each * plain > least), None]:
        budget = least if share is None else int(share * plain)
        label = f"{name} at {share or f'its least, {least / plain:.2f}'}"
        plan = gb.memory_budget(ours.model, budget)
        first, later = peak_of(ours), peak_of(ours)
        harness.report(f"{label}: highest peak / budget", max(first, later) / budget, at_most=1)
        harness.report(f"{label}: unused / plain peak", (budget - later) / plain, at_most=0.15)

        rival = training.fair_rival(theirs, rival_peak, budget)
        runs = (ours, PLAIN), (theirs, rival), (theirs, PLAIN)
        samples = [[seconds_of(*run) for run in runs] for _ in range(rounds)]
        against_rival = statistics.median(x / y for x, y, _ in samples)
        time, rival_time = (statistics.median(x[at] / x[2] for x in samples) for at in (0, 1))
        fits = rival_peak(rival) <= budget
        note = f"{time:.2f} of plain, against {rival}{'' if fits else ', which does not fit'}"
        target = 1.03 if fits else None
        harness.report(f"{label}: time / rival's", against_rival, at_most=target, note=note)
        if name == "Llama" and share == 0.5:
            redone, by_rival, needed = (flops_of(*run) for run in runs)
            ratio = (redone - needed) / (by_rival - needed)
            harness.report(f"{label}: flops redone / rival's", ratio, at_most=0.9)
            if ours.inputs.is_cuda:
                harness.report(f"{label}: time / plain", time, at_most=1.12)
        if share == 0.5:
            print(plan)
        points.append(Point(later / plain, time, rival_peak(rival) / plain, rival_time))
    return points


def draw(models: dict[str, list[Point]], title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, (panels,) = plt.subplots(
        1, len(models), figsize=(2.7 * len(models), 3.8), sharey=True, squeeze=False,
        layout="constrained",
    )  # fmt: skip
    for panel, (name, points) in zip(panels, models.items(), strict=True):
        peaks, times, rival_peaks, rival_times = zip(Point(1, 1, 1, 1), *points, strict=True)
        panel.plot(peaks, times, "o-", label="gb.memory_budget")
        panel.plot(rival_peaks, rival_times, "s--", label="torch's checkpoint on the fewest blocks")
        panel.set(title=name, xlabel="peak memory / plain torch", xlim=(0, 1.05))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("step time / plain torch")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=ON_A_CPU)
    parser.add_argument("--gpu", action="store_true", help="full-sized models, on a CUDA GPU")
    parser.add_argument("--rounds", type=int, default=9, help="timed steps for each budget")
    parser.add_argument("--chart", type=Path, help="where to save the chart")
    options = parser.parse_args()
    if options.gpu and not torch.cuda.is_available():
        sys.exit("--gpu needs a CUDA GPU, and torch finds none.")
    builders, points = ON_A_GPU if options.gpu else ON_A_CPU, {}
    for name in (each for each in builders if each in (options.models or builders)):
        torch.manual_seed(0)
        with torch.device("cuda" if options.gpu else "cpu"):
            workload = builders[name]()
        narrow = name.startswith("narrow")  # oneDNN's kernels are not free at any size
        with torch.backends.mkldnn.flags(enabled=not narrow, allow_tf32=None):
            found = measure(name, workload, options.rounds * (3 if narrow else 1))
        points |= {} if narrow else {name: found}
    if options.chart:
        machine = torch.cuda.get_device_name() if options.gpu else "one CPU core"
        draw(points, f"A training step with its head and loss, on {machine}", options.chart)
    harness.finish()


if __name__ == "__main__":
    main()
