"""Host time and peak memory of a torch training step under gb.checkpointing, and under its rivals.

Everything is a ratio to plain torch under bf16 autocast, with random weights. Bytes come from
torch's profiler, which hears every call of the CPU allocator. The host time and the peaks take
about a minute. With --rivals it takes several more.
"""

import argparse
import functools
import os
import statistics

import harness

harness.one_core()
harness.keep_freed_memory()
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop

import torch
import training
from training import (
    BALANCED,
    COMPILED,
    INT8,
    PER_BLOCK,
    PLAIN,
    RIVALS,
    Way,
    Workload,
    peak_of,
    seconds_of,
    step,
)

DEEP = 24, 64, 4, (16, 128)  # layers, width, heads, batch
NARROW = 6, 8, 2, (1, 4)  # so that kernels are free
# name: how to build it, and the targets for its peak under "balanced" and with int8
MODELS = {
    "GPT-2": (training.gpt2, 0.40, 0.26),
    "Llama": (training.llama, 0.47, 0.30),
    "ViT": (functools.partial(training.vit, patch=4), 0.56, 0.35),
}


def slowdowns(workload: Workload, ways: list[Way], rounds: int) -> dict[Way, float]:
    """CPU time over that of the same round's plain step."""
    times = [
        {way: seconds_of(workload, way) for way in dict.fromkeys([PLAIN, *ways])}
        for _ in range(rounds)
    ]
    return {way: statistics.median(each[way] / each[PLAIN] for each in times) for way in ways}


def host_time() -> None:
    for name in "GPT-2", "Llama":
        # oneDNN's kernels are not free at any size.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            found = slowdowns(MODELS[name][0](*NARROW), [BALANCED, PER_BLOCK], rounds=60)
        harness.report(f'narrow {name}, "balanced": host time', found[BALANCED], at_most=2.5)
        harness.report(f"narrow {name}, a checkpoint per block: host time", found[PER_BLOCK])


def memory(name: str, rivals: bool, rounds: int) -> None:
    build, *targets = MODELS[name]
    torch.manual_seed(0)
    workload = build(*DEEP)
    weights = list(workload.model.parameters())
    step(workload, PLAIN)
    expected = [each.grad.clone() for each in weights]
    peak = functools.cache(functools.partial(peak_of, workload))
    peak(BALANCED)
    same = all(map(torch.equal, (each.grad for each in weights), expected))
    harness.report(f'{name}, "balanced": gradients differ', not same, at_most=0)
    ways = {BALANCED: targets[0], INT8: targets[1]}
    if rivals:
        step(workload, COMPILED)
        fair = training.fair_rival(workload, peak, peak(BALANCED))
        ways |= dict.fromkeys([fair, *RIVALS])
    times = slowdowns(workload, list(ways), rounds) if rivals else {}
    for way, target in ways.items():
        note = f"{peak(way) / 2**20:.0f} MiB against {peak(PLAIN) / 2**20:.0f}"
        harness.report(f"{name}, {way}: peak", peak(way) / peak(PLAIN), at_most=target, note=note)
        if rivals:
            harness.report(f"{name}, {way}: time", times[way])
    if rivals:
        label = f'{name}, "balanced": time over the fair rival\'s'
        harness.report(label, times[BALANCED] / times[fair], at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rivals", action="store_true", help="also time each way, and the rivals")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps for each way")
    options = parser.parse_args()
    host_time()
    for name in options.models:
        memory(name, options.rivals, options.rounds)
    harness.finish()


if __name__ == "__main__":
    main()
