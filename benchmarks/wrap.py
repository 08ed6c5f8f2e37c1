"""`gb.wrap` against hand-written glue: forward and backward of tanh(x) * x, on one core.

Then DistilBERT under `jax.jit` against torch alone, and the memory that many steps leave behind.

Pass --no-wrap-torch2jax to leave that package out. Its first call compiles C++ for minutes.
"""

import functools
import sys
import tracemalloc

import harness

harness.one_core()

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import gradbridge as gb

SIZES = {"8 floats": 8, "4M floats": 4_000_000}
JAX_IN_TORCH = {"8 floats": 0.7, "4M floats": 1.15}
TORCH_IN_JAX = {"8 floats": 0.4, "4M floats": 0.6}


@jax.jit
def in_jax(x):
    return jnp.tanh(x) * x


@jax.jit
def in_jax_backward(x, grad):
    return jax.vjp(in_jax, x)[1](grad)[0]


def in_torch(x):
    return torch.tanh(x) * x


class ByHandInTorch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = jax.dlpack.from_dlpack(x.detach())
        return torch.from_dlpack(in_jax(ctx.x))

    @staticmethod
    def backward(ctx, grad):
        return torch.from_dlpack(in_jax_backward(ctx.x, jax.dlpack.from_dlpack(grad.contiguous())))


@jax.custom_vjp
def by_hand_in_jax(x):
    return jax.pure_callback(lambda x: in_torch(torch.from_dlpack(x)).numpy(), x, x)


def _torch_backward(x, grad):
    x = torch.from_dlpack(x).requires_grad_()
    return torch.autograd.grad(in_torch(x), x, torch.from_dlpack(grad))[0].numpy()


by_hand_in_jax.defvjp(
    lambda x: (by_hand_in_jax(x), x),
    lambda x, grad: (jax.pure_callback(_torch_backward, x, x, grad),),
)


def slope(x, grad):
    return grad * (np.tanh(x) + x / np.cosh(x) ** 2)


def in_numpy(x):
    return np.tanh(x) * x


kernel = gb.primitive(in_numpy, lambda grad, out, x: slope(x.data, grad.data), reads="inputs")


class KernelByHand(torch.autograd.Function):
    """Over DLPack, as it would be for CuPy."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_dlpack(in_numpy(np.from_dlpack(x.detach())))

    @staticmethod
    def backward(ctx, grad):
        x = np.from_dlpack(ctx.saved_tensors[0].detach())
        return torch.from_dlpack(slope(x, np.from_dlpack(grad)))


def torch_step(fn, values):
    x, grad = torch.tensor(values, requires_grad=True), torch.ones(values.shape)

    def step():
        x.grad = None
        fn(x).backward(grad)
        return x.grad

    return step


def jax_step(fn, values):
    x, both = jnp.asarray(values), jax.jit(jax.value_and_grad(lambda x: fn(x).sum()))
    return lambda: jax.block_until_ready(both(x))[1]


def compare(steps, values):
    """Seconds per step of each route, once each has shown that it gives the right gradient."""
    expected = np.tanh(values) + values / np.cosh(values) ** 2
    for step in steps.values():
        np.testing.assert_allclose(np.asarray(step()), expected, atol=1e-5)
    return harness.interleaved(steps, rounds=41)


def report(label, seconds, ours, baseline, at_most=None):
    note = f"{seconds[ours] * 1e6:,.0f} us against {seconds[baseline] * 1e6:,.0f} us"
    harness.report(label, seconds[ours] / seconds[baseline], at_most=at_most, note=note)


def distilbert():
    """The gradient of every parameter for 8 x 128 tokens, with random weights and no dropout."""
    config = transformers.DistilBertConfig(dropout=0, attention_dropout=0, seq_classif_dropout=0)
    model = transformers.DistilBertForSequenceClassification(config)
    tokens, labels = torch.randint(config.vocab_size, (8, 128)), torch.randint(2, (8,))
    apply, params, buffers = gb.wrap_module(model)
    step = jax.jit(jax.grad(lambda params, x, y: apply(params, buffers, x, labels=y)[0]["loss"]))
    batch, grads = gb.convert((tokens, labels), "jax"), {}

    def in_jit():
        grads["wrap"] = jax.block_until_ready(step(params, *batch))["classifier.weight"]

    def alone():
        loss = model(tokens, labels=labels).loss
        grads["torch"] = torch.autograd.grad(loss, list(model.parameters()))[-2]

    seconds = harness.interleaved({"wrap": in_jit, "torch": alone}, rounds=3)
    np.testing.assert_allclose(grads["wrap"], grads["torch"], atol=1e-5)
    report("DistilBERT's step under jax.jit", seconds, "wrap", "torch", 1.15)


def memory():
    """Bytes that each further step leaves behind, in a loop with backward and in one without."""
    f, x = gb.wrap(in_torch, "torch"), jnp.ones(8)
    loops = {
        "20,000 steps": jax.grad(lambda x: f(x).sum()),
        "20,000 forwards whose pullback is dropped": functools.partial(jax.vjp, f),
    }
    for label, step in loops.items():
        step, held = jax.jit(step), []
        tracemalloc.start()
        for count in 1_000, 20_000:
            for _ in range(count):
                jax.block_until_ready(step(x))
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        harness.report(f"KiB left by {label}", (held[1] - held[0]) / 1024, at_most=256)


def crossings():
    for size, count in SIZES.items():
        values = np.random.default_rng(0).standard_normal(count, np.float32)

        routes = {"wrap": gb.wrap(in_jax, "jax"), "by hand": ByHandInTorch.apply}
        seconds = compare({name: torch_step(fn, values) for name, fn in routes.items()}, values)
        report(f"jitted JAX in torch, {size}", seconds, "wrap", "by hand", JAX_IN_TORCH[size])

        routes = {"wrap": gb.wrap(kernel, "numpy"), "by hand": KernelByHand.apply}
        seconds = compare({name: torch_step(fn, values) for name, fn in routes.items()}, values)
        report(f"a NumPy primitive in torch, {size}", seconds, "wrap", "by hand")

        routes = {"wrap": gb.wrap(in_torch, "torch"), "by hand": by_hand_in_jax}
        if "--no-wrap-torch2jax" not in sys.argv:
            from wrap_torch2jax import torch2jax

            routes["theirs"] = torch2jax(in_torch, torch.tensor(values), depth=1)
        seconds = compare({name: jax_step(fn, values) for name, fn in routes.items()}, values)
        report(f"torch in jitted JAX, {size}", seconds, "wrap", "by hand", TORCH_IN_JAX[size])
        if "theirs" in routes:
            report("  wrap-torch2jax, against the same baseline", seconds, "theirs", "by hand")
            ahead = 1.0 if count == 8 else None
            report("  wrap, against wrap-torch2jax", seconds, "wrap", "theirs", ahead)


def main():
    harness.keep_freed_memory()
    crossings()
    distilbert()
    memory()
    harness.finish()


if __name__ == "__main__":
    main()
