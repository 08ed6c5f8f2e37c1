"""What writes cost, on one core: against the size of their array, and beside eager torch."""

import functools

import harness

harness.one_core()
harness.keep_freed_memory()

import numpy as np
import torch

import gradbridge as gb

RNG = np.random.default_rng(0)


def element_writes(x, u, places):
    for i in places:
        u[i] = x * u[i - 1]
    return u[places[-1]]


def scattered_writes(x, u, places):
    for i in places[:500]:
        u[[i, i - 2]] += x
    return u[places[499]]


def own_size(label, function):
    """The buffer is untracked, so all that depends on its size is what the writes do."""
    runs = {}
    for size in (3000, 1_000_000):
        places, u = list(range(2, size, size // 2002))[:2000], gb.tensor(np.ones(size))
        runs[size] = functools.partial(gb.grad(function), 1.0, u, places)
    times = harness.interleaved(runs, rounds=7)
    note = f"{times[1_000_000] * 1e3:.0f} ms against {times[3000] * 1e3:.0f} ms"
    harness.report(
        f"{label}: 1M / 3,000 floats", times[1_000_000] / times[3000], at_most=2, note=note
    )


def diffusion(u, steps=2000):
    u = u * 1.0
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
    return (u * u).sum()


def beside_torch():
    start = RNG.normal(size=(128, 128))

    def in_torch():
        leaf = torch.tensor(start, requires_grad=True)
        return torch.autograd.grad(diffusion(leaf), leaf)[0]

    runs = {"tape": lambda: gb.grad(diffusion)(start), "torch": in_torch}
    np.testing.assert_allclose(runs["tape"](), in_torch(), atol=1e-12)
    times = harness.interleaved(runs, rounds=3)
    note = f"{times['tape']:.2f} s against {times['torch']:.2f} s"
    label = "2,000 steps of 128 x 128 diffusion: time / torch"
    harness.report(label, times["tape"] / times["torch"], at_most=0.7, note=note)


def decorator():
    """What the rewritten source adds to code that would run without it."""
    short = functools.partial(element_writes, places=range(1, 500))
    cases = {
        "500 element writes": (short, 1.0, gb.tensor(np.ones(500))),
        "128 x 128 diffusion": (diffusion, RNG.normal(size=(128, 128)), 100),
    }
    for label, (function, *args) in cases.items():
        forms = {"without": function, "with": gb.differentiable(function)}
        runs = {name: functools.partial(gb.grad(each), *args) for name, each in forms.items()}
        times = harness.interleaved(runs, rounds=7)
        harness.report(
            f"{label}: with gb.differentiable / without", times["with"] / times["without"]
        )


def second_derivative_of_rows():
    first = gb.grad(lambda x: sum((row**2).sum() for row in x))
    second = gb.grad(lambda x: first(x).sum())
    runs = {n: functools.partial(second, np.ones((n, 1024), "float32")) for n in (120, 1200)}
    times = harness.interleaved(runs, rounds=5)
    label = "second derivative of a loop over rows: 1,200 / 120 rows"
    harness.report(label, times[1200] / times[120], at_most=13)


if __name__ == "__main__":
    own_size("2,000 element writes", element_writes)
    own_size("500 writes at an index array", scattered_writes)
    beside_torch()
    decorator()
    second_derivative_of_rows()
    harness.finish()
