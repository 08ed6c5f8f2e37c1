"""The tape beside HIPS autograd and torch, on one core."""

import functools
import tracemalloc

import harness

harness.one_core()

import autograd
import autograd.numpy as anp
import numpy as np
import torch

import gradbridge as gb

RNG = np.random.default_rng(0)


def chain(xp, x):
    for _ in range(50):
        x = xp.tanh(x * 1.01 + 0.1)
    return xp.sum(x)


def gaussian_process(xp, scales, points, values, identity):
    squares = xp.sum((points[:, None] - points[None]) ** 2 * xp.exp(scales[2:]), -1)
    kernel = xp.exp(scales[0] - squares / 2) + xp.exp(scales[1]) * identity
    return (values @ xp.linalg.solve(kernel, values) + xp.linalg.slogdet(kernel)[1]) / 2


def mlp(xp, weights, x):
    for weight in weights:
        h = x @ weight
        x = h * (1 + xp.tanh(h * 0.8)) * 0.5
    return xp.mean(x * x)


def rectified(xp, weights, x):
    """`maximum` leaves elements out, so backward holds what was saved until its end."""
    for weight in weights:
        h = x @ weight
        x = xp.maximum(h, xp.zeros_like(h[0]))
    return xp.mean(x * x)


def torch_gradient(function, wrt, *constants):
    leaves = [each.detach().requires_grad_() for each in (wrt if isinstance(wrt, list) else [wrt])]
    loss = function(torch, leaves if isinstance(wrt, list) else leaves[0], *constants)
    return torch.autograd.grad(loss, leaves)


def compare(label, function, *args, at_most=None, memory=False):
    def tape(strategy):
        with gb.checkpointing(strategy):
            return ours(*args)

    ours = gb.grad(functools.partial(function, np))
    hips = autograd.grad(functools.partial(function, anp))
    in_torch = gb.convert(args, "torch")
    runs = {
        "tape": lambda: ours(*args),
        "HIPS autograd": lambda: hips(*args),
        "torch": lambda: torch_gradient(function, *in_torch),
    }
    np.testing.assert_allclose(ours(*args), hips(*args), rtol=1e-2, atol=1e-5)
    if memory:
        runs["balanced"] = lambda: tape("balanced")
    times = harness.interleaved(runs)
    note = ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in times.items())
    ratio = times["tape"] / times["HIPS autograd"]
    harness.report(f"{label}: time / HIPS autograd", ratio, at_most=at_most, note=note)
    harness.report(f"{label}: time / torch", times["tape"] / times["torch"])
    for name in ("tape", "balanced", "HIPS autograd") if memory else ():
        tracemalloc.start()
        runs[name]()
        harness.report(f"{label}: peak MiB, {name}", tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()


def with_a_missing_value():
    """A NaN makes backward run again with masks. Without one, it is only looked for."""
    features, weights = floats(1024, 256), floats(256, 256) / 16
    targets = {"whole": floats(1024, 256), "missing": floats(1024, 256)}
    targets["missing"][0, 0] = np.nan
    gradient = gb.grad(lambda w, y: np.nanmean((np.tanh(features @ w) - y) ** 2))
    assert np.isfinite(gradient(weights, targets["missing"])).all()
    times = harness.interleaved(
        {name: functools.partial(gradient, weights, y) for name, y in targets.items()}
    )
    harness.report("a fit with a missing value / without", times["missing"] / times["whole"])


def frames():
    """Every window of 2,048 samples and then each 512th, as audio libraries cut a signal."""
    signal = RNG.normal(size=22050)

    def energy(x):
        windows = np.lib.stride_tricks.as_strided(x, (len(x) - 2047, 2048), x.strides * 2)
        return np.sum(windows[::512] ** 2)

    gradient = gb.grad(gb.differentiable(energy))
    times = harness.interleaved({"ours": lambda: gradient(signal), "plain": lambda: energy(signal)})
    harness.report("frames by as_strided: gradient / plain call", times["ours"] / times["plain"])


def half_matmul():
    single = gb.tensor(RNG.normal(size=(1024, 1024)).astype("float32"), requires_grad=True)
    runs = {}
    for dtype in ("float32", "float16", "bfloat16"):
        a, b = single.astype(dtype), single.T.astype(dtype)
        runs[dtype] = lambda a=a, b=b: a @ b
    times = harness.interleaved(runs)
    for dtype in ("float16", "bfloat16"):
        label = f"1024 x 1024 matmul on NumPy: {dtype} / float32"
        note = f"{times[dtype] * 1e3:.1f} ms against {times['float32'] * 1e3:.1f} ms"
        harness.report(label, times[dtype] / times["float32"], at_most=2, note=note)


def floats(*shape):
    return RNG.normal(size=shape).astype("float32")


if __name__ == "__main__":
    compare("chain, 8 floats", chain, floats(8), at_most=0.5)
    compare("chain, 1M floats", chain, floats(2**20), at_most=0.8)
    data = RNG.normal(size=(400, 3)), RNG.normal(size=400), np.eye(400)
    compare("Gaussian process, 400 points", gaussian_process, np.zeros(5), *data, memory=True)
    weights = [floats(256, 256) / 16 for _ in range(4)]
    compare("MLP, 4 x 256 wide, batch 1024", mlp, weights, floats(1024, 256), memory=True)
    compare("the same with ReLU", rectified, weights, floats(1024, 256), memory=True)
    with_a_missing_value()
    frames()
    half_matmul()
    harness.finish()
