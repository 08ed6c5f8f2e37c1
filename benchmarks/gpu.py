"""On a CUDA GPU: moves to and from the host, `wrap` between the three libraries, and "balanced".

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
import jax
import jax.numpy as jnp
import torch
import transformers

import gradbridge as gb

DEVICE, SIZE, SHAPE = "cuda:0", 16 << 20, (4096, 1024)
AS_PINNED = 1 / 0.9
compare = functools.partial(harness.compare, wait=lambda _: torch.cuda.synchronize())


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

    for steps, target in (512, 1.2), (1, 1.15):
        by_hand = functools.partial(gradients, lambda n: ByHand.apply(x, rates, n), steps)
        for name, route in routes.items():
            ours = functools.partial(gradients, route, steps)
            torch.testing.assert_close(ours(), by_hand())
            at_most = target if name == "wrap" or steps > 1 else None
            compare(f"a CuPy kernel of {steps} steps through {name}", ours, by_hand, at_most)


def in_jax(x):
    return jnp.tanh(x) * x


class JaxByHand(torch.autograd.Function):
    """Both passes jitted, over DLPack, with nothing to order the reuse of memory."""

    both = jax.jit(functools.partial(jax.vjp, in_jax))
    pull = jax.jit(lambda pullback, grad: pullback(grad)[0])

    @staticmethod
    def forward(ctx, x):
        y, ctx.pullback = JaxByHand.both(jax.dlpack.from_dlpack(x.detach()))
        return torch.from_dlpack(y)

    @staticmethod
    def backward(ctx, grad):
        given = jax.dlpack.from_dlpack(grad.contiguous())
        return torch.from_dlpack(JaxByHand.pull(ctx.pullback, given))


def jax_in_torch():
    x, grad = (
        torch.randn(4 << 20, device=DEVICE, requires_grad=True),
        torch.ones(4 << 20, device=DEVICE),
    )
    ours, by_hand = (
        lambda f=f: torch.autograd.grad(f(x), x, grad)
        for f in (gb.wrap(jax.jit(in_jax), "jax"), JaxByHand.apply)
    )
    torch.testing.assert_close(ours(), by_hand())
    compare("jitted JAX in torch, 4M floats", ours, by_hand, 0.8)


def torch_in_jax():
    """The gradient of every parameter for 16 x 512 tokens, against torch alone."""
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).to(DEVICE)
    batch = torch.randn(16, 512, 768, device=DEVICE)
    apply, params, buffers = gb.wrap_module(model, gb.Backend("jax", device=DEVICE))
    step = jax.jit(jax.grad(lambda params, x: jnp.mean(apply(params, buffers, x)[0] ** 2)))
    x = gb.convert(batch, "jax")

    def alone():
        return torch.autograd.grad(model(batch).square().mean(), list(model.parameters()))

    found = gb.convert(step(params, x)["layers.5.norm2.bias"], "torch")
    torch.testing.assert_close(found, alone()[-1], rtol=1e-3, atol=1e-6)
    label = "a 6-layer torch encoder under jax.jit"
    compare(label, lambda: jax.block_until_ready(step(params, x)), alone, 1.05)


def tape():
    """The gradient of an elementwise chain on CuPy, against eager torch."""

    def chain(xp, x):
        for _ in range(20):
            x = xp.tanh(x * 1.01 + x * x * 0.1)
        return xp.sum(x)

    gradient = gb.grad(functools.partial(chain, cupy))
    for size, target in (1 << 10, None), (1 << 24, 1.2):
        leaf = torch.full((size,), 1 / 3, device=DEVICE, requires_grad=True)
        ours = functools.partial(gradient, gb.convert(leaf.detach(), "cupy"))

        def eager(leaf=leaf):
            return torch.autograd.grad(chain(torch, leaf), leaf)[0]

        torch.testing.assert_close(gb.convert(ours(), "torch"), eager(), rtol=1e-3, atol=1e-9)
        compare(f"the tape on CuPy, a chain on {size} floats", ours, eager, target)
        # torch's elementwise kernels may reach more of the memory's bandwidth than CuPy's do.
        in_cupy = functools.partial(chain, cupy, *ours.args)
        in_torch = functools.partial(chain, torch, leaf.detach())
        compare("  its forward alone, in plain CuPy over plain torch", in_cupy, in_torch)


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
    jax_in_torch()
    torch_in_jax()
    tape()
    checkpointing()
    harness.finish()


if __name__ == "__main__":
    main()
