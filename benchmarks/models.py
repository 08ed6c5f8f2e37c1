"""Whole models and trees against native code: large and small ones, on one core."""

import harness

harness.one_core()
harness.keep_freed_memory()

import dataclasses
import itertools
import sys
import time
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx

import gradbridge as gb

WIDTH, DEPTH, BATCH, LEARNING_RATE = 1024, 4, 1024, 1e-3


class Mlp(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(DEPTH)])

    def __call__(self, x):
        for layer in self.layers:
            x = jax.nn.relu(layer(x))
        return x


def training_step():
    batch = np.random.default_rng(0).normal(size=(BATCH, WIDTH)).astype("float32")
    graph, params = nnx.split(Mlp())
    in_jax, in_torch = gb.convert(batch, "jax"), gb.convert(batch, "torch", copy=True).clone()

    @jax.jit
    def step(params, x):
        grads = jax.grad(lambda params: (nnx.merge(graph, params)(x) ** 2).mean())(params)
        return jax.tree.map(lambda each, grad: each - LEARNING_RATE * grad, params, grads)

    def alone():
        nonlocal params
        params = jax.block_until_ready(step(params, in_jax))

    module = gb.as_module(Mlp())
    optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE)

    def as_module():
        optimizer.zero_grad()
        module(in_torch).square().mean().backward()
        optimizer.step()

    times = harness.interleaved({"jax": alone, "as_module": as_module}, rounds=15)
    ratio, note = times["as_module"] / times["jax"], f"{times['jax'] * 1e3:.0f} ms in JAX"
    harness.report("as_module's SGD step, over jitted JAX's", ratio, at_most=1.15, note=note)


def many_parameters(layers=50, width=8):
    """A step is the loss and its gradients, for the same weights in each of the three."""
    rngs = nnx.Rngs(0)
    pairs = ((nnx.Linear(width, width, rngs=rngs), jax.nn.tanh) for _ in range(layers))
    module = gb.as_module(nnx.Sequential(*itertools.chain(*pairs)))
    pairs = ((torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(layers))
    native = torch.nn.Sequential(*itertools.chain(*pairs))
    x = torch.randn(width, width)

    def step_of(module):
        def step():
            module.zero_grad()
            module(x).square().mean().backward()

        return step

    apply, params, buffers = gb.wrap_module(native)
    slopes = jax.jit(jax.grad(lambda params, x: (apply(params, buffers, x)[0] ** 2).mean()))
    in_jax = gb.convert(x, "jax")
    runs = {"torch": step_of(native), "as_module": step_of(module)}
    runs["wrap_module"] = lambda: jax.block_until_ready(slopes(params, in_jax))
    times = harness.interleaved(runs, clock=time.process_time)
    for name, target in ("as_module", 1.5), ("wrap_module", 1.8):
        label = f"{name}'s step with {2 * layers} small tensors, over torch alone"
        note = f"{times['torch'] * 1e3:.1f} ms in torch"
        harness.report(label, times[name] / times["torch"], at_most=target, note=note)


def simulator():
    """A step of the example's arm, forward and backward, with all of its state or three arrays."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from mjx_policy import mjx, model

    blank = mjx.make_data(model)
    whole = jax.jit(lambda data: mjx.step(model, data))

    @jax.jit
    def three(qpos, qvel, ctrl):
        data = mjx.step(model, blank.replace(qpos=qpos, qvel=qvel, ctrl=ctrl))
        return data.qpos, data.qvel

    ctrl = torch.ones(model.nu, requires_grad=True)
    data = gb.convert(blank, "torch").replace(ctrl=ctrl)
    pass_all, pass_three = gb.wrap(whole, "jax"), gb.wrap(three, "jax")
    given = blank.qpos, blank.qvel, blank.ctrl
    times = harness.interleaved(
        {
            "all": lambda: pass_all(data).qvel.sum().backward(),
            "three": lambda: pass_three(data.qpos, data.qvel, ctrl)[1].sum().backward(),
            "all in JAX": lambda: jax.block_until_ready(whole(blank)),
            "three in JAX": lambda: jax.block_until_ready(three(*given)),
        },
        clock=time.process_time,
    )
    label = f"an MJX step with all {len(jax.tree.leaves(blank))} leaves, over three arrays"
    note = f"{times['three'] * 1e6:.0f} us with three"
    harness.report(label, times["all"] / times["three"], at_most=2.5, note=note)
    own = (times["all in JAX"] - times["three in JAX"]) / times["three"]
    harness.report("  of which JAX's own forward on the further leaves", own)


@dataclasses.dataclass
class Body:
    position: np.ndarray
    velocity: np.ndarray
    rotation: np.ndarray
    spin: np.ndarray


def small_tensors():
    tensors = {f"layer{i}": torch.randn(8, 8) for i in range(300)}
    arrays = gb.convert(tensors, "jax")
    for tree, library, take, target in (
        (tensors, "jax", jax.dlpack.from_dlpack, 0.8),
        (arrays, "torch", torch.from_dlpack, 1.2),
    ):
        times = harness.interleaved(
            {
                "convert": lambda tree=tree, library=library: gb.convert(tree, library),
                "by hand": lambda tree=tree, take=take: {k: take(x) for k, x in tree.items()},
            }
        )
        label = f"convert of 300 small arrays into {library}, over from_dlpack on each"
        note = f"{times['convert'] / 300 * 1e6:.1f} us a leaf"
        harness.report(label, times["convert"] / times["by hand"], at_most=target, note=note)


def trees():
    for name, make in {"lists": lambda *four: list(four), "dataclasses": Body}.items():
        forest = {n: [make(*np.ones((4, 2))) for _ in range(n // 4)] for n in (10_000, 100_000)}
        runs = {n: lambda tree=tree: gb.convert(tree, "numpy") for n, tree in forest.items()}
        few, many = (took / n for n, took in harness.interleaved(runs, rounds=3).items())
        label = f"convert, time per leaf of 100,000 over 10,000, in {name}"
        harness.report(label, many / few, at_most=1.5, note=f"{many * 1e6:.1f} us a leaf")


if __name__ == "__main__":
    training_step()
    many_parameters()
    simulator()
    small_tensors()
    trees()
    harness.finish()
