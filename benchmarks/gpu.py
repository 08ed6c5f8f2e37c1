"""On a CUDA GPU: moves to and from the host, a CuPy kernel inside torch, and "balanced".

    python benchmarks/gpu.py

Each figure is our time over the baseline's, and each timed call ends with the GPU idle.
"""

import functools
import os
import sys
from pathlib import Path

import harness

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import cupy
import cupy_kernel
import torch
import transformers

import gradbridge as gb

DEVICE, SIZE, SHAPE = "cuda:0", 16 << 20, (4096, 1024)
AS_PINNED = 1 / 0.9


def finished(function):
    def run():
        result = function()
        torch.cuda.synchronize()
        return result

    return run


def compare(label, ours, baseline, at_most=None):
    times = harness.interleaved({"ours": finished(ours), "baseline": finished(baseline)})
    note = f"{times['ours'] * 1e3:.3f} ms against {times['baseline'] * 1e3:.3f} ms"
    harness.report(label, times["ours"] / times["baseline"], at_most=at_most, note=note)


def moves():
    """64 MiB, against `copy_` between a pinned tensor and a GPU tensor that both exist already."""
    pageable = torch.rand(SIZE)
    pinned, on_gpu = pageable.pin_memory(), pageable.to(DEVICE)
    up, down = functools.partial(on_gpu.copy_, pinned), functools.partial(pinned.copy_, on_gpu)
    for library in ("torch", "cupy", "jax"):
        target = None if library == "jax" else AS_PINNED  # JAX does its own staging
        upload = functools.partial(gb.convert, backend=library, device=DEVICE)
        compare(f"pinned memory to {library}", functools.partial(upload, pinned), up, target)
        # Pageable memory must be read by the CPU first, so its rate is the host's, not the link's.
        compare(f"pageable memory to {library}", functools.partial(upload, pageable.numpy()), up)
        compare(f"{library} to NumPy", functools.partial(download, upload(pinned)), down, target)
    staged = functools.partial(gb.convert, pageable, "torch", device=DEVICE)
    compare("pageable memory to torch, against .to()", staged, lambda: pageable.to(DEVICE))


def download(array):
    # JAX keeps what it has downloaded, so it is given a new array each time.
    return gb.convert(array + 0 if hasattr(array, "devices") else array, "numpy")


class ByHand(torch.autograd.Function):
    """The same kernels, with no copy and no check, on the default stream."""

    @staticmethod
    def forward(ctx, x, rates, steps):
        ctx.save_for_backward(x, rates)
        ctx.steps = steps
        return torch.from_dlpack(cupy_kernel.forward(*views(x, rates), steps=steps))

    @staticmethod
    def backward(ctx, grad):
        inputs = views(*ctx.saved_tensors, grad)
        for_start, for_rate = cupy_kernel.launch("flow_backward", inputs, 2, ctx.steps)
        return torch.from_dlpack(for_start), torch.from_dlpack(for_rate.sum(axis=0)), None


def views(*tensors):
    return [cupy.from_dlpack(tensor.detach()) for tensor in tensors]


def kernel():
    """Forward and backward. One step is a kernel as light as a copy, which shows our fixed cost."""
    x = torch.randn(SHAPE, device=DEVICE, requires_grad=True)
    rates = torch.randn(SHAPE[1], device=DEVICE, requires_grad=True)
    grad, bridge = torch.randn_like(x), gb.AutodiffBridge("torch", "cupy")
    wrapped = gb.wrap(cupy_kernel.flow, "cupy")
    routes = {
        "wrap": lambda steps: wrapped(x, rates, steps=steps),
        "a bridge": lambda steps: bridge.from_target(
            cupy_kernel.flow(*bridge.into_target((x, rates)), steps=steps)
        ),
    }

    def gradients(route, steps):
        return torch.autograd.grad(route(steps), (x, rates), grad)

    for steps, target in (512, 1.2), (1, None):
        by_hand = functools.partial(gradients, lambda n: ByHand.apply(x, rates, n), steps)
        for name, route in routes.items():
            ours = functools.partial(gradients, route, steps)
            torch.testing.assert_close(ours(), by_hand())
            compare(f"a CuPy kernel of {steps} steps through {name}", ours, by_hand, target)


def checkpointing():
    """distilgpt2's body with random weights, under bf16 autocast, against plain torch."""
    config = transformers.GPT2Config(n_layer=6, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model, held = transformers.GPT2Model(config).to(DEVICE), {}

    def step(strategy, tokens):
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        with gb.checkpointing(strategy), torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, use_cache=False).last_hidden_state.square().mean()
        held[strategy] = torch.cuda.memory_allocated() - before
        loss.backward()

    for shape in (4, 256), (64, 1024):
        tokens = torch.randint(config.vocab_size, shape, device=DEVICE)
        label = '"balanced", {} x {} tokens'.format(*shape)
        compare(
            f"{label}: time", *(functools.partial(step, s, tokens) for s in ("balanced", "none"))
        )
        note = f"{held['balanced'] >> 20} MiB against {held['none'] >> 20} MiB"
        harness.report(f"{label}: held for backward", held["balanced"] / held["none"], note=note)


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch finds none.")
    print(
        f"{torch.cuda.get_device_name(DEVICE)}, torch {torch.__version__}, CuPy {cupy.__version__}"
    )
    moves()
    kernel()
    checkpointing()
    harness.finish()


if __name__ == "__main__":
    main()
