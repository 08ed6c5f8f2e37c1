"""Learning a network's edge weights in torch, through a SciPy solve that takes the matrix itself.

Currents are fed into a grid of resistors. From the voltages that they cause, L-BFGS recovers each
resistor's conductance.
"""

import numpy as np
import scipy.sparse.linalg
import torch

import gradbridge as gb

SIDE = 5
NODES = torch.arange(SIDE * SIDE).reshape(SIDE, SIDE)
TAILS = torch.cat([NODES[:-1].flatten(), NODES[:, :-1].flatten()])
HEADS = torch.cat([NODES[1:].flatten(), NODES[:, 1:].flatten()])


@gb.wrap("numpy")
@gb.differentiable
def voltages(matrix, currents):
    """Plain SciPy, which gets torch's sparse tensor as one of its own arrays."""
    return scipy.sparse.linalg.splu(matrix.tocsc()).solve(currents)


def laplacian(conductances):
    """The grid's matrix, with each node also tied to the ground. Repeated places add up."""
    rows = torch.cat([TAILS, HEADS, TAILS, HEADS, NODES.flatten()])
    columns = torch.cat([TAILS, HEADS, HEADS, TAILS, NODES.flatten()])
    ground = torch.ones(SIDE * SIDE, dtype=torch.float64)
    values = torch.cat([conductances, conductances, -conductances, -conductances, ground])
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), values, check_invariants=True)


def main():
    """Fit the conductances, and return their largest relative error."""
    rng = np.random.default_rng(0)
    truth = torch.tensor(rng.uniform(0.5, 2.0, len(TAILS)))
    currents = torch.tensor(rng.normal(size=(SIDE * SIDE, 8)))
    measured = voltages(laplacian(truth), currents)

    logarithms = torch.zeros_like(truth, requires_grad=True)
    optimizer = torch.optim.LBFGS([logarithms], max_iter=100, line_search_fn="strong_wolfe")

    def misfit():
        optimizer.zero_grad()
        loss = (voltages(laplacian(logarithms.exp()), currents) - measured).square().sum()
        loss.backward()
        return loss

    optimizer.step(misfit)
    error = (logarithms.detach().exp() / truth - 1).abs().max().item()
    print(f"The {len(truth)} conductances are right to {error:.1e}.")
    return error


if __name__ == "__main__":
    main()
