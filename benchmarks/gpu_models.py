"""On a CUDA GPU: what whole trees and models cost to move and to call, and NumPy code that moves.

    python benchmarks/gpu_models.py

With --cpu it runs small sizes on the CPU and holds them to no target, which checks the script.
"""

import functools
import itertools
import math
import os
import sys
from pathlib import Path

import harness

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import jax
import numpy as np
import torch
import wave_inversion as wave
from flax import nnx

import gradbridge as gb

ON_GPU = "--cpu" not in sys.argv
DEVICE, ARRAYS, LAYERS = ("cuda:0", 300, 50) if ON_GPU else ("cpu", 10, 2)


def wait(result):
    jax.block_until_ready(result)
    if ON_GPU:
        torch.cuda.synchronize()


def compare(label, ours, baseline, at_most, rounds=21):
    target, rounds = (at_most, rounds) if ON_GPU else (None, 1)
    harness.compare(label, ours, baseline, at_most=target, wait=wait, rounds=rounds)


def converting(tree, library, **options):
    return functools.partial(gb.convert, tree, library, **options)


def one_by_one(tree, move):
    return lambda: {name: move(each) for name, each in tree.items()}


def tree_of(size):
    """The same tensors on the device and in pageable memory."""
    there = {f"layer{i}": torch.randn(size, device=DEVICE) for i in range(ARRAYS)}
    return there, {name: each.cpu() for name, each in there.items()}


def between_libraries(label, tensors):
    for tree, library, take in (
        (tensors, "jax", jax.dlpack.from_dlpack),
        (gb.convert(tensors, "jax"), "torch", torch.from_dlpack),
    ):
        name = f"{label} into {library}, over from_dlpack on each"
        compare(name, converting(tree, library), one_by_one(tree, take), 1.0)


def small_arrays():
    label, (there, here) = f"{ARRAYS} arrays of 16 KiB", tree_of(1 << 12)
    between_libraries(label, there)
    for direction, tree, device in ("down", there, "cpu"), ("up", here, DEVICE):
        by_hand = one_by_one(tree, lambda each, device=device: each.to(device))
        ours = converting(tree, "torch", device=device)
        compare(f"{label} {direction}, over .to() on each", ours, by_hand, 0.5)


def large_arrays():
    label, (there, here) = f"{ARRAYS} arrays of 4 MiB", tree_of(1 << 20)
    between_libraries(label, there)
    pinned = torch.empty(ARRAYS << 20, pin_memory=ON_GPU)
    on_device = pinned.to(DEVICE, copy=True)
    down, up = converting(there, "numpy"), converting(here, "torch", device=DEVICE)
    compare(f"{label} down, over one pinned copy", down, lambda: pinned.copy_(on_device), 2, 5)
    compare(f"{label} up, over one pinned copy", up, lambda: on_device.copy_(pinned), 4, 5)


def gradients(module, x):
    return torch.autograd.grad(module(x).square().mean(), list(module.parameters()))


def flax_in_torch(width, batch, at_most):
    rngs = nnx.Rngs(0)
    pairs = ((nnx.Linear(width, width, rngs=rngs), jax.nn.tanh) for _ in range(LAYERS))
    model = nnx.Sequential(*itertools.chain(*pairs))
    module, (graph, params) = gb.as_module(model).to(DEVICE), nnx.split(model)
    alone = jax.jit(jax.grad(lambda params, x: (nnx.merge(graph, params)(x) ** 2).mean()))
    x = torch.randn(batch, width, device=DEVICE)
    compare(
        f"as_module, {LAYERS} layers of {width}, batch {batch}, over JAX alone",
        functools.partial(gradients, module, x),
        functools.partial(alone, params, gb.convert(x, "jax")),
        at_most,
    )


def torch_in_jax(width, batch, at_most):
    pairs = ((torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(LAYERS))
    module = torch.nn.Sequential(*itertools.chain(*pairs)).to(DEVICE)
    apply, params, buffers = gb.wrap_module(module, gb.Backend("jax", device=DEVICE))
    step = jax.jit(jax.grad(lambda params, x: (apply(params, buffers, x)[0] ** 2).mean()))
    x = torch.randn(batch, width, device=DEVICE)
    compare(
        f"wrap_module, {LAYERS} layers of {width}, batch {batch}, over torch alone",
        functools.partial(step, params, gb.convert(x, "jax")),
        functools.partial(gradients, module, x),
        at_most,
    )


def wave_in_torch(c):
    """The example's solver, as one would write it for torch."""
    u_old, u, u_new = (torch.zeros_like(c) for _ in range(3))
    traces = c.new_zeros(wave.STEPS, len(wave.ANGLES))
    sources, receivers = (
        tuple(torch.as_tensor(each, device=c.device) for each in indices)
        for indices in (wave.SOURCES, wave.RECEIVERS)
    )
    courant = (c[1:-1, 1:-1] * wave.DT) ** 2
    for n in range(wave.STEPS):
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        u_new[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - u_old[1:-1, 1:-1] + courant * laplacian
        u_new[sources] += math.exp(-(((n * wave.DT - 5) / 2) ** 2))
        u_old, u, u_new = u, u_new, u_old
        traces[n] = u[receivers]
    return traces


def numpy_solver():
    """The gradient of the wave example's solver, unedited, for a speed that is on the device."""
    wave.SIZE = 2048 if ON_GPU else wave.SIZE
    slope = gb.grad(gb.differentiable(lambda c: np.sum(wave.simulate(c)[0] ** 2)))
    speed = torch.ones(wave.SIZE, wave.SIZE, dtype=torch.float64, device=DEVICE)
    leaf = speed.clone().requires_grad_()

    def eager():
        return torch.autograd.grad(wave_in_torch(leaf).square().sum(), leaf)[0]

    label = f"the wave solver's gradient on {wave.SIZE} x {wave.SIZE}"
    for library in ("cupy", "torch") if ON_GPU else ("torch",):
        ours = functools.partial(slope, gb.convert(speed, library))
        torch.testing.assert_close(gb.convert(ours(), "torch"), eager())
        compare(f"{label} in {library}, over eager torch", ours, eager, 1.2, 5)
    on_numpy = functools.partial(slope, gb.convert(speed, "numpy"))
    compare(f"{label} in torch, over NumPy", ours, on_numpy, 1 / 20, 1)


def main():
    if ON_GPU and not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch finds none.")
    small_arrays()
    large_arrays()
    large, small = ((1024, 8192), (256, 256)) if ON_GPU else ((8, 8), (4, 4))
    flax_in_torch(*large, at_most=1.1)
    flax_in_torch(*small, at_most=2)
    torch_in_jax(*large, at_most=1.05)
    torch_in_jax(*small, at_most=1.4)
    numpy_solver()
    harness.finish()


if __name__ == "__main__":
    main()
