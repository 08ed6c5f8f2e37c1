"""The value and the gradient of a SciPy call, over the plain call, on one core."""

import harness

harness.one_core()
harness.keep_freed_memory()

import numpy as np
from scipy import integrate, linalg, ndimage, signal, sparse
from scipy.sparse.linalg import spsolve

import gradbridge as gb

RNG = np.random.default_rng(0)
SIDE = 300


def poisson(conductance, source):
    """On a square grid, with a conductance for each edge. The assembly is part of the call."""
    steps = sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(SIDE + 1, SIDE))
    line = sparse.eye_array(SIDE)
    edges = sparse.vstack([sparse.kron(line, steps), sparse.kron(steps, line)], format="csr")
    matrix = edges.T @ sparse.diags_array(conductance) @ edges
    return np.sum(spsolve(matrix.tocsc(), source) ** 2)


def factor_and_solve(matrix, b):
    return np.sum(linalg.cho_solve(linalg.cho_factor(matrix), b) ** 2)


def solve(b, factor):
    return np.sum(linalg.cho_solve(factor, b) ** 2)


def filtered(x, b, a):
    return np.sum(signal.lfilter(b, a, x) ** 2)


def blurred(image):
    return np.sum(ndimage.gaussian_filter(image, 3.0) ** 2)


def forced(amplitudes):
    """A damped pendulum, driven by a sum of as many slow waves as there are amplitudes."""
    frequencies = np.linspace(0.1, 2.0, len(amplitudes))

    def rate(t, y):
        force = np.mean(amplitudes * np.cos(frequencies * t))
        return np.array([y[1], force - np.sin(y[0]) - 0.1 * y[1]])

    times = np.linspace(1, 10, 10)
    result = integrate.solve_ivp(rate, (0, 10), [1.0, 0.0], t_eval=times, rtol=1e-6, atol=1e-9)
    return np.sum(result.y**2)


def with_gradient(function, *args, argnums=0):
    both = gb.value_and_grad(gb.differentiable(function), argnums)
    return lambda: both(*args)


def compare(label, function, *args, argnums=0, at_most=None, rounds=11):
    runs = {
        "plain": lambda: function(*args),
        "ours": with_gradient(function, *args, argnums=argnums),
    }
    times = harness.interleaved(runs, rounds=rounds)
    note = f"plain {times['plain'] * 1e3:.1f} ms"
    harness.report(label, times["ours"] / times["plain"], at_most=at_most, note=note)


def main():
    conductance, source = RNG.uniform(1, 2, 2 * SIDE * (SIDE + 1)), RNG.random(SIDE**2)
    label = "Poisson, 90,000 unknowns: to conductances and source"
    compare(label, poisson, conductance, source, argnums=(0, 1), at_most=1.5, rounds=5)

    root, b = RNG.standard_normal((1000, 1000)), RNG.standard_normal(1000)
    matrix = root @ root.T + np.eye(1000)
    label = "cho_factor and cho_solve, 1000 rows: to the matrix and b"
    compare(label, factor_and_solve, matrix, b, argnums=(0, 1), at_most=4)
    compare("cho_solve alone: to b", solve, b, linalg.cho_factor(matrix), at_most=4)

    x, taps = RNG.standard_normal(10**6), signal.butter(4, 0.2)
    compare("lfilter, order 4, 1M samples: to the signal", filtered, x, *taps, at_most=4)
    label = "lfilter: to the signal and the coefficients"
    compare(label, filtered, x, *taps, argnums=(0, 1, 2), at_most=4)
    compare("gaussian_filter, 1000 x 1000, sigma 3", blurred, x.reshape(1000, -1), at_most=4)

    runs = {count: with_gradient(forced, np.ones(count)) for count in (10, 1000)}
    times = harness.interleaved({**runs, "plain": lambda: forced(np.ones(10))}, rounds=7)
    harness.report("solve_ivp: 1,000 parameters over 10", times[1000] / times[10], at_most=3)
    note = f"plain {times['plain'] * 1e3:.1f} ms"
    harness.report("solve_ivp, 10 parameters", times[10] / times["plain"], note=note)
    harness.finish()


if __name__ == "__main__":
    main()
