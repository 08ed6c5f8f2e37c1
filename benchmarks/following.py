"""What `gb.differentiable` costs: beside unrelated objects, as programs grow, on small arrays."""

import harness

harness.one_core()

import gc
import math

import numpy as np

import gradbridge as gb

X = np.array([0.7, 1.3, 2.1])
OBSERVATIONS = np.random.default_rng(0).normal(size=(200, 2))


class Model:
    def __init__(self, notes=()):
        self.notes, self.scratch, self.history = notes, np.zeros(3), []

    def loss(self, x, notes):
        self.scratch[:] = x * x
        self.last = self.scratch.sum()
        return math.sqrt(self.last)

    @gb.differentiable
    def error(self, w, sample):
        self.residual = np.zeros(1)
        self.residual[:] = w * sample["x"]
        return self.residual.sum()


def beside(count):
    """A gradient of a function that can reach so many objects, by `self` and by an argument."""
    notes = [{"note": [index]} for index in range(count // 2)]
    slope = gb.grad(gb.differentiable(Model(notes).loss))
    return lambda: slope(X, notes)


def calls(count):
    """Each call makes a buffer, and keeps it."""

    def push(cell, force):
        cell.scratch[0] = force
        return math.sin(cell.scratch[0])

    def total(x):
        cells = [Model() for _ in range(count)]
        return sum(push(cell, x[0]) for cell in cells)

    slope = gb.grad(gb.differentiable(total))
    return lambda: slope(X)


def leaves(count):
    slope = gb.grad(gb.differentiable(lambda xs: sum(float(x.sum()) for x in xs.values())))
    parameters = {index: X + index for index in range(count)}
    return lambda: slope(parameters)


def samples(count):
    """A decorated method in a loop that is not decorated."""
    model = Model([{"x": np.ones(1)} for _ in range(count)])
    slope = gb.grad(lambda w: sum(model.error(w, sample) for sample in model.notes))
    return lambda: slope(1.0)


def kalman(p):
    """The log likelihood of a filter with four states and two observations."""
    move = np.eye(4) + 0.1 * np.eye(4, k=2)
    see, noise, error = np.eye(2, 4), p[0] * np.eye(4), np.diag(p[1:])
    x, cov, total = np.zeros(4), np.eye(4), 0.0
    for z in OBSERVATIONS:
        x = move @ x
        cov = move @ cov @ move.T + noise
        y, s = z - see @ x, see @ cov @ see.T + error
        inverse = np.linalg.inv(s)
        gain = cov @ see.T @ inverse
        x = x + gain @ y
        cov = (np.eye(4) - gain @ see) @ cov
        total -= 0.5 * (y @ inverse @ y + math.log(np.linalg.det(s)))
    return total


def ratio(slow, fast, **options):
    times = harness.interleaved({"slow": slow, "fast": fast}, **options)
    return times["slow"] / times["fast"]


def main():
    slope = gb.grad(gb.differentiable(kalman))
    figure = ratio(lambda: slope(X), lambda: kalman(X))
    harness.report("a Kalman filter: gradient / plain call", figure, at_most=15)
    for program in calls, leaves, samples:
        figure = ratio(program(2000), program(200), rounds=7)
        harness.report(f"ten times the {program.__name__}", figure, at_most=13)
    crowded = beside(1_000_000)
    gc.collect()
    figure = ratio(crowded, beside(0))
    harness.report("a gradient beside a million objects / without them", figure, at_most=1.2)
    harness.finish()


if __name__ == "__main__":
    main()
