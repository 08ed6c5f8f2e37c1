"""A stage that scales its own gradient, and the loss scaler in a jitted step, on one core."""

import harness

harness.one_core()
harness.keep_freed_memory()

import jax
import jax.numpy as jnp
import numpy as np
import torch

import gradbridge as gb

SIZE = 2**22
VALUES = np.random.default_rng(0).normal(size=SIZE).astype("float32")
GUESTS = {
    "torch": lambda x: torch.tanh(x) * x,
    "jax": jax.jit(lambda x: jnp.tanh(x) * x),
    "numpy": lambda x: np.tanh(x) * x,
}


def in_torch(stage):
    x, weights = torch.tensor(VALUES, requires_grad=True), torch.tensor(VALUES)
    return lambda: torch.autograd.grad(stage(x) @ weights, x)


def in_jax(stage):
    x, slope = jnp.array(VALUES), jax.jit(jax.grad(lambda x, weights: stage(x) @ weights))
    return lambda: slope(x, x).block_until_ready()


def stages():
    for host, step in (("torch", in_torch), ("jitted JAX", in_jax)):
        for guest, fn in GUESTS.items():
            runs = {
                scaled: step(gb.wrap(fn, guest, dtype="float16", scale_gradients=scaled))
                for scaled in (True, False)
            }
            times = harness.interleaved(runs, rounds=9)
            label = f"a float16 {guest} stage in {host}: scaled, over unscaled"
            note = f"{times[False] * 1e3:.0f} ms"
            harness.report(label, times[True] / times[False], at_most=1.25, note=note)
