"""A function that writes in many ways, and its derivatives by torch."""

import numpy as np
import torch

import gradbridge as gb

X = np.linspace(0.1, 1.2, 12).reshape(3, 4)


def stir(x):
    """Only what NumPy, CuPy and torch spell alike."""
    u = x * 1.0
    row, columns = u[1], u.T[1:3]
    row += x[0] * x[2]
    u[:, 0] = u[:, 1] * x[:, 2]
    columns *= x[0, 0]
    u[[0, 2], [3, 1]] = x[1, :2] ** 2
    u[u > 1.5] = 0.5
    u[1:, 2:] -= x[:2, :2]
    u.reshape(-1)[5] = x[2, 3] * x[0, 1]
    return u * u + row


def by_torch(order):
    """torch refuses to overwrite what it has saved, so here it saves copies."""
    x = torch.tensor(X, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        (first,) = torch.autograd.grad(stir(x).sum(), x, create_graph=True)
    return first if order == 1 else torch.autograd.grad((first * x).sum(), x)[0]


def by_tape(order):
    first = gb.grad(lambda x: stir(x).sum())
    return first if order == 1 else gb.grad(lambda x: (first(x) * x).sum())
