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


def scalers():
    def loss(params, x):
        return (jnp.tanh(params["w"].astype("float16")) * x).astype("float32").mean()

    def descend(params, grads):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    @jax.jit
    def ours(params, state, x):
        grads, finite = state.unscale(jax.grad(lambda p: state.scale(loss(p, x)))(params))
        return state.select(finite, descend(params, grads), params), state.update(finite)

    @jax.jit
    def by_hand(params, state, x):
        scale, count = state
        grads = jax.tree.map(lambda g: g / scale, jax.grad(lambda p: loss(p, x) * scale)(params))
        finite = jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
        params = jax.tree.map(lambda a, b: jnp.where(finite, a, b), descend(params, grads), params)
        grows = finite & (count >= 1999)
        scale = jnp.where(grows, scale * 2, jnp.where(finite, scale, scale / 2))
        return params, (scale, jnp.where(finite & ~grows, count + 1, 0))

    params, x = {"w": jnp.array(VALUES)}, jnp.array(VALUES, "float16")
    state, pair = gb.amp.LossScaler().state(), (jnp.float32(2**16), jnp.int32(0))
    times = harness.interleaved(
        {
            "ours": lambda: jax.block_until_ready(ours(params, state, x)),
            "by hand": lambda: jax.block_until_ready(by_hand(params, pair, x)),
        }
    )
    label = "a jitted step with the scaler, over hand-written JAX"
    harness.report(label, times["ours"] / times["by hand"], at_most=1.1)


if __name__ == "__main__":
    stages()
    scalers()
    harness.finish()
