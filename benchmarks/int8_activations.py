"""What compress="int8" does to the gradients of pretrained distilgpt2, and to its fine-tuning.

It downloads the model (about 350 MB). The fine-tuning takes several minutes on one core, so it
runs only with --steps 200.
"""

import argparse
import contextlib
import inspect
import logging

import harness

harness.one_core()
harness.keep_freed_memory()

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import gradbridge as gb

NAME = "distilbert/distilgpt2"


class WideProducts(TorchDispatchMode):
    """Multiplies bfloat16 matrices as hardware does, in float32, for CPUs that do it slowly."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        products = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
        if op in products and args[0].dtype is torch.bfloat16:
            return op(*(each.float() for each in args), **(kwargs or {})).bfloat16()
        return op(*args, **(kwargs or {}))


def pretrained() -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()  # no dropout


def text(length: int) -> torch.Tensor:
    """Rows of tokens from a text that every Python has: the source of one of its modules."""
    words = " ".join(inspect.getsource(logging).split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(words).input_ids)
    rows = tokens.unfold(0, length, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def backward(model: torch.nn.Module, tokens: torch.Tensor, int8: str | None, bf16: bool) -> None:
    """`int8` is the strategy to compress under, or None for plain torch."""
    block = gb.checkpointing(int8, compress="int8") if int8 else contextlib.nullcontext()
    model.zero_grad()
    with WideProducts():
        with block, torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()


def gradient_distances() -> None:
    model, tokens = pretrained(), text(128)[:2]

    def gradient(int8: str | None, bf16: bool) -> torch.Tensor:
        backward(model, tokens, int8, bf16)
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    def distance(int8: str | None, bf16: bool = True) -> float:
        return float((gradient(int8, bf16) - exact).square().sum() / exact.square().sum()) ** 0.5

    exact = gradient(None, False)
    own = distance(None)
    for strategy in "balanced", "none":
        found = distance(strategy)
        label = f'int8 under "{strategy}": distance from float32, over autocast\'s'
        harness.report(label, found / own, at_most=1.3, note=f"{found:.4f} against {own:.4f}")


def fine_tuning(steps: int) -> None:
    """The blocks are trained on a new row each step, and judged on 16 rows that they never saw."""
    held_out, rows = text(32).tensor_split([16])

    def held_out_loss(model: torch.nn.Module) -> float:
        with torch.no_grad():
            return float(model(held_out, labels=held_out).loss)

    def tuned(int8: str | None) -> float:
        model = pretrained()
        model.get_input_embeddings().requires_grad_(False)
        # The head has those frozen weights too. Casting them would be a third of each step.
        model.lm_head.forward = torch.autocast("cpu", enabled=False)(model.lm_head.forward)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        for step in range(steps):
            backward(model, rows[step % len(rows)][None], int8, True)
            optimizer.step()
        return held_out_loss(model)

    start, ours, plain = held_out_loss(pretrained()), tuned("balanced"), tuned(None)
    note = f"from {start:.4f} to {ours:.4f} against {plain:.4f}"
    label = f"loss after {steps} steps with int8, % off plain autocast's"
    harness.report(label, 100 * abs(ours / plain - 1), at_most=1, note=note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=0, help="of fine-tuning")
    steps = parser.parse_args().steps
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gradient_distances()
    if steps:
        fine_tuning(steps)
    harness.finish()


if __name__ == "__main__":
    main()
