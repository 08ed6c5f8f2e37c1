"""A tall Jacobian against plain calls, and a long loop's memory with checkpoints."""

from harness import finish, interleaved, one_core, report

one_core()

import tracemalloc

import numpy as np

import gradbridge as gb


def jacobian():
    t, p = np.linspace(0, 10, 2000), np.array([2.0, 0.7, 1.3])
    data = np.cos(t)

    def residuals(p):
        return p[0] * np.exp(-p[1] * t) * np.sin(p[2] * t) - data

    ours = gb.jacobian(residuals)
    decay = np.exp(-p[1] * t)
    wave = decay * np.sin(p[2] * t)
    exact = np.stack([wave, -p[0] * t * wave, p[0] * t * decay * np.cos(p[2] * t)], axis=-1)
    np.testing.assert_allclose(ours(p), exact, atol=1e-12)
    times = interleaved({"ours": lambda: ours(p), "plain": lambda: residuals(p)})
    note = f"a plain call: {times['plain'] * 1e6:.0f} us"
    report(
        "a 2000 x 3 Jacobian, in plain calls", times["ours"] / times["plain"], at_most=30, note=note
    )


def diffusion():
    """2,000 steps on 128 x 128 doubles, for the gradient of a field of diffusivities."""
    start, field = np.random.default_rng(0).random((128, 128)), np.full((126, 126), 0.2)

    def loss(field, checkpoint):
        @checkpoint
        def fifty_steps(u):
            for _ in range(50):
                around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
                u[1:-1, 1:-1] += field * (around - 4 * u[1:-1, 1:-1])
            return u

        u = gb.xp.asarray(start, copy=True)
        for _ in range(40):
            u = fifty_steps(u)
        return np.sum(u**2)

    runs = {
        "with": lambda: gb.grad(loss)(field, gb.checkpoint),
        "without": lambda: gb.grad(loss)(field, lambda steps: steps),
    }
    peaks, grads = {}, {}
    for name, run in runs.items():
        tracemalloc.start()
        grads[name], peaks[name] = run(), tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    np.testing.assert_allclose(grads["with"], grads["without"], rtol=1e-9, atol=1e-12)
    note = f"{peaks['without']:.0f} without"
    report("diffusion with checkpoints: peak MiB", peaks["with"], at_most=40, note=note)
    times = interleaved(runs, rounds=3)
    report("  its time, over that without", times["with"] / times["without"])


if __name__ == "__main__":
    jacobian()
    diffusion()
    finish()
