"""Fine-tune distilgpt2 for a few steps, with and without gb.checkpointing("balanced").

The weights (about 350 MB) are downloaded on the first run. It runs on the CPU, under bf16 autocast.
"""

import argparse
import inspect
import os
import statistics
import textwrap
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

import gradbridge as gb

NAME = "distilbert/distilgpt2"


class Run(NamedTuple):
    held: int  # bytes, from the end of forward until backward
    seconds: float  # per step
    losses: list[float]


def pretrained() -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(NAME)


def batch(rows: int = 4, length: int = 128) -> torch.Tensor:
    """Tokens of a text that every Python has: the source of one of its modules."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    text = " ".join(inspect.getsource(textwrap).split())
    tokens = tokenizer(text, truncation=True, max_length=rows * length).input_ids
    return torch.tensor(tokens).view(rows, length)


def finetune(model: torch.nn.Module, tokens: torch.Tensor, strategy: str, steps: int) -> Run:
    def forward() -> torch.Tensor:
        with gb.checkpointing(strategy), torch.autocast("cpu", torch.bfloat16):  # the one line
            return model(tokens, labels=tokens, use_cache=False).loss

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return Run(bytes_held_by(forward), statistics.median(seconds), losses)


def bytes_held_by(forward: Callable[[], torch.Tensor]) -> int:
    """What a forward allocates and does not free, as torch's profiler hears it."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loss = forward()
    del loss
    events = profile.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


def compare(build: Callable[[], torch.nn.Module], tokens: torch.Tensor, steps: int) -> list[Run]:
    runs = []
    for strategy in ("none", "balanced"):
        torch.manual_seed(0)  # the same dropout masks for both
        run = finetune(build(), tokens, strategy, steps)
        print(f"{strategy:>8}: {run.held / 2**20:4.0f} MiB held for backward,", end=" ")
        print(f"{run.seconds:.2f} s a step, loss", *(f"{loss:.4f}" for loss in run.losses))
        runs.append(run)
    print("The losses are", "identical." if runs[0].losses == runs[1].losses else "different.")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    steps = parser.parse_args().steps
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    compare(pretrained, batch(), steps)


if __name__ == "__main__":
    main()
