"""Differentiating through a SciPy sparse solve, as it is written.

Heat flows along a rod whose conductivity varies. L-BFGS recovers that conductivity from the
temperatures under two heat sources.
"""

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

import gradbridge as gb

POINTS = 40


def temperature(conductivity, heat):
    """Solve A(conductivity) u = heat, with both ends of the rod held at zero."""
    between = -conductivity[1:-1]
    bands = [between, conductivity[:-1] + conductivity[1:], between]
    matrix = scipy.sparse.diags_array(bands, offsets=[-1, 0, 1], format="csc")
    return scipy.sparse.linalg.spsolve(matrix, heat)


def main():
    """Fit the conductivity, and return its largest relative error."""
    position = np.linspace(0, 1, POINTS + 1)
    truth = 1 + 0.5 * np.sin(2 * np.pi * position)
    sources = np.column_stack([np.ones(POINTS), np.cos(7 * position[1:])])
    measured = temperature(truth, sources)

    gb.check_grads(gb.differentiable(temperature), (truth, sources), order=2)
    print("The derivatives agree with finite differences, to second order.")

    @gb.differentiable
    def misfit(log_conductivity):
        errors = temperature(np.exp(log_conductivity), sources) - measured
        return np.sum(np.diff(errors, axis=0, prepend=0, append=0) ** 2)

    start = np.zeros(POINTS + 1)
    fit = scipy.optimize.minimize(gb.value_and_grad(misfit), start, jac=True, method="L-BFGS-B")
    error = np.abs(np.exp(fit.x) / truth - 1).max()
    print(f"After {fit.nit} iterations, the conductivity is right to {error:.1e}.")
    return error


if __name__ == "__main__":
    main()
