"""Memory and time of a torch training step under gb.checkpointing("balanced") and its rivals.

Bytes come from torch's profiler, which hears every call of the CPU allocator. Models have their
published shapes and random weights, so nothing is downloaded. To redraw the chart in the docs,
pass --chart docs/images/checkpointing.png.
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import harness

harness.one_core()
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop

import torch
import transformers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradbridge as gb

MIB = 2**20
aten = torch.ops.aten
EXPENSIVE = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]
PER_BLOCK = {
    "selective": {"context_fn": functools.partial(create_selective_checkpoint_contexts, EXPENSIVE)},
    "per-block": {},
}
STRATEGIES = ("plain", "balanced", *PER_BLOCK)


class Workload(NamedTuple):
    model: torch.nn.Module
    blocks: list[torch.nn.Module]
    loss: Callable[[], torch.Tensor]


class Result(NamedTuple):
    held: int
    peak: int
    seconds: float
    slowdown: float
    identical: bool


def _probe(hidden: torch.Tensor) -> torch.Tensor:
    """A loss that saves next to nothing, and gives every feature its own gradient."""
    return hidden.mean((0, 1)).float() @ torch.linspace(-1, 1, hidden.shape[-1])


def distilgpt2(dropout: float = 0.0, head: bool = False) -> Workload:
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(n_layer=6, use_cache=False, **rates)
    tokens = torch.randint(config.vocab_size, (4, 256))
    if head:
        full = transformers.GPT2LMHeadModel(config)
        return Workload(full, list(full.transformer.h), lambda: full(tokens, labels=tokens).loss)
    body = transformers.GPT2Model(config)
    return Workload(body, list(body.h), lambda: _probe(body(tokens).last_hidden_state))


def distilbert(dropout: float = 0.0) -> Workload:
    config = transformers.DistilBertConfig(dropout=dropout, attention_dropout=dropout)
    body = transformers.DistilBertModel(config)
    tokens = torch.randint(config.vocab_size, (4, 256))
    blocks = list(body.transformer.layer)
    return Workload(body, blocks, lambda: _probe(body(tokens).last_hidden_state))


def tiny_gpt2() -> Workload:
    """So small that a step is all dispatch: the worst case for time."""
    config = transformers.GPT2Config(n_layer=6, n_embd=32, n_head=2, vocab_size=64, use_cache=False)
    body, tokens = transformers.GPT2Model(config), torch.randint(config.vocab_size, (2, 16))
    return Workload(body, list(body.h), lambda: _probe(body(tokens).last_hidden_state))


def resnet50() -> Workload:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images, labels = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    return Workload(model, blocks, lambda: model(images, labels=labels).loss)


BF16_TARGETS = {"held": 0.40, "peak": 0.70, "time": 1.10}
# name: workload, under bf16 autocast?, targets. Those with targets also run the rivals.
CASES: dict[str, tuple[Callable[[], Workload], bool, dict[str, float]]] = {
    "distilgpt2 bf16": (distilgpt2, True, BF16_TARGETS),
    "DistilBERT bf16": (distilbert, True, BF16_TARGETS),
    "distilgpt2 float32": (distilgpt2, False, {"held": 0.50, "time": 1.10}),
    "DistilBERT float32": (distilbert, False, {"held": 0.65, "time": 1.10}),
    "distilgpt2 dropout bf16": (functools.partial(distilgpt2, dropout=0.1), True, {}),
    "DistilBERT dropout bf16": (functools.partial(distilbert, dropout=0.1), True, {}),
    "distilgpt2 head bf16": (functools.partial(distilgpt2, head=True), True, {}),
    "ResNet-50 bf16": (resnet50, True, {}),
    "ResNet-50 float32": (resnet50, False, {}),
    "tiny GPT-2 bf16": (tiny_gpt2, True, {}),
}


@contextlib.contextmanager
def applied(strategy: str, blocks: list[torch.nn.Module]) -> Iterator[None]:
    wrapped = blocks if strategy in PER_BLOCK else []
    for block in wrapped:
        options = PER_BLOCK[strategy]
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **options)
    with gb.checkpointing("balanced") if strategy == "balanced" else contextlib.nullcontext():
        yield
    for block in wrapped:
        del block.forward


def step(workload: Workload, strategy: str, bf16: bool) -> None:
    torch.manual_seed(0)
    # Gradients stay allocated, as under accumulation, so that the peak is what comes on top.
    workload.model.zero_grad(set_to_none=False)
    with applied(strategy, workload.blocks), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = workload.loss()
    with torch.profiler.record_function("backward"):
        loss.backward()


def held_and_peak(run: Callable[[], None]) -> tuple[int, int]:
    """Bytes allocated by the step and alive when its backward starts, and at most."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() if event.name() == "[memory]" else 0 for event in events]
    alive = list(itertools.accumulate(changes))
    return alive[[event.name() for event in events].index("backward")], max(alive)


def measure(
    workload: Workload, bf16: bool, strategies: tuple[str, ...], rounds: int
) -> dict[str, Result]:
    runs = {name: functools.partial(step, workload, name, bf16) for name in strategies}
    for run in reversed(runs.values()):  # a warm-up for each, and plain's gradients remain
        run()
    parameters = list(workload.model.parameters())
    expected = [parameter.grad.clone() for parameter in parameters]
    memory, identical = {}, {}
    for name, run in runs.items():
        memory[name] = held_and_peak(run)
        identical[name] = all(map(torch.equal, (each.grad for each in parameters), expected))
    # Steps take seconds, so each gets one turn a round, in CPU time, against that round's plain.
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(rounds), runs.items()):
        start = time.process_time()
        run()
        times[name].append(time.process_time() - start)
    return {
        name: Result(
            *memory[name],
            statistics.median(times[name]),
            statistics.median(a / b for a, b in zip(times[name], times["plain"], strict=True)),
            identical[name],
        )
        for name in runs
    }


def report(case: str, results: dict[str, Result], targets: dict[str, float]) -> None:
    plain = results["plain"]
    for name, result in list(results.items())[1:]:
        goals = {"gradients differ": 0, **targets} if name == "balanced" else {}
        rows = {
            "held": (result.held / plain.held, _against(result.held, plain.held)),
            "peak": (result.peak / plain.peak, _against(result.peak, plain.peak)),
            "time": (result.slowdown, f"{result.seconds:.3g} s against {plain.seconds:.3g}"),
            "gradients differ": (not result.identical, ""),
        }
        for what, (figure, note) in rows.items():
            harness.report(f"{case}, {name}: {what}", figure, at_most=goals.get(what), note=note)


def _against(ours: int, plain: int) -> str:
    return f"{ours / MIB:.1f} MiB against {plain / MIB:.1f}"


def draw(cases: dict[str, dict[str, Result]], path: Path) -> None:
    import matplotlib.pyplot as plt

    looks = {
        "plain": ("plain torch", "#6b6b6b", "s"),
        "balanced": ('gb.checkpointing("balanced")', "#d55e00", "o"),
        "selective": ("selective checkpointing", "#0072b2", "^"),
        "per-block": ("checkpoint per block", "#009e73", "D"),
    }
    grid: dict[str, Any] = {"sharey": True, "squeeze": False, "layout": "constrained"}
    figure, (panels,) = plt.subplots(1, len(cases), figsize=(2.8 * len(cases), 3.9), **grid)
    for panel, (case, results) in zip(panels, cases.items(), strict=True):
        for name, result in results.items():
            label, colour, marker = looks[name]
            held, peak, time_ratio = result.held / MIB, result.peak / MIB, result.slowdown
            style = {"color": colour, "marker": marker, "markersize": 7}
            panel.plot([held, peak], [time_ratio] * 2, mfc="white", linewidth=1, **style)
            panel.plot(held, time_ratio, linestyle="", label=label, **style)
        panel.set(title=case, xlabel="MiB: held (filled), peak (open)", xlim=(0, None))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("step time / plain torch")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=len(looks), frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps for each strategy")
    parser.add_argument("--chart", type=Path, help="where to save the chart")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    flags = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []
    native = sorted({flag for flag in flags if flag.endswith("bf16")})
    print("native bf16:", ", ".join(native) or "none found; emulation flatters the time ratios")
    charted = {}
    for case, (build, bf16, targets) in CASES.items():
        if options.only in case:
            torch.manual_seed(0)
            workload = build()
            workload.model.train()
            strategies = STRATEGIES if targets else STRATEGIES[:2]
            results = measure(workload, bf16, strategies, options.rounds)
            report(case, results, targets)
            if targets:
                charted[case] = results
    if options.chart and charted:
        draw(charted, options.chart)
    harness.finish()


if __name__ == "__main__":
    main()
