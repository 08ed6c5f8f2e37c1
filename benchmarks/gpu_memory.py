"""On a GPU: the peak and the time of a training step under gb.checkpointing, and under its rivals.

Everything is a ratio to plain torch under bf16 autocast, with random weights. It needs 40 GiB.
"""

import argparse
import functools
import statistics
import sys

import harness
import torch
import training
from training import BALANCED, COMPILED, COMPILED_INT8, INT8, PLAIN, RIVALS, Way, Workload

# name: how to build it, and the targets for "balanced": its time and its peak
MODELS = {
    "Llama": (functools.partial(training.llama, 16, 2048, 32, (4, 2048)), 1.15, 0.47),
    "ViT": (functools.partial(training.vit, 12, 768, 12, (128, 196)), 1.15, 0.62),
    "GPT-2": (functools.partial(training.gpt2, 12, 768, 12, (16, 1024)), 1.20, 0.37),
}
OFFLOADED = [Way("balanced", offload="cpu"), Way("none", offload="cpu", checkpointed=None)]


def step(workload: Workload, way: Way) -> tuple[int, float]:
    """The step's peak, on top of the weights and their gradients, and its seconds."""
    return training.peak_of(workload, way), training.seconds_of(workload, way)


def measure(name: str, rounds: int) -> None:
    build, time_target, peak_target = MODELS[name]
    with torch.device("cuda"):
        workload = build()
    ways = [PLAIN, BALANCED, INT8, *OFFLOADED, *RIVALS]
    for way in ways:
        step(workload, way)
    fair = training.fair_rival(
        workload, lambda x: step(workload, x)[0], step(workload, BALANCED)[0]
    )
    samples = [{way: step(workload, way) for way in [*ways, fair]} for _ in range(rounds)]

    def ratios(way: Way, base: Way) -> tuple[float, float]:
        slowdown = statistics.median(each[way][1] / each[base][1] for each in samples)
        return samples[-1][way][0] / samples[-1][base][0], slowdown

    targets = {
        (BALANCED, PLAIN): (peak_target, time_target),
        (BALANCED, fair): (None, 1),
        (INT8, PLAIN): (0.30, 1.20) if name == "Llama" else (None, None),
        (COMPILED_INT8, COMPILED): (0.65, 1.15),
    }
    others = {(way, PLAIN): (None, None) for way in [*ways[1:], fair]}
    for (way, base), goals in (others | targets).items():
        for what, figure, goal in zip(("peak", "time"), ratios(way, base), goals, strict=True):
            harness.report(f"{name}, {way}: {what}", figure, at_most=goal, note=f"against {base}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="timed steps for each way")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch finds none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in options.models:
        measure(name, options.rounds)
    harness.finish()


if __name__ == "__main__":
    main()
