"""The user's code that the stored pickles name. Every name and attribute here must stay.

A pickle holds these by their paths. One that held a lambda would hold its bytecode, which opens
only in one version of Python, and the name of the file that it was written in.
"""

import equinox as eqx
import flax.linen as nn
import jax
import torch
from flax import nnx


def energy(x):
    return (x**2).sum()


def energy_vjp(grad, out, x):
    return 2 * x * grad


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)
        self.back = self.first.weight.T  # a view of a parameter
        self.steps = {"layers": [self.first]}  # out of torch's sight
        self.options = {"gains": [2.0]}
        self.norm.bias.requires_grad_(False)

    def forward(self, x):
        hidden = self.norm(self.steps["layers"][0](x)).tanh()
        return self.options["gains"][0] * hidden @ self.back.T


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.0, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jax.nn.tanh(self.norm(self.first(x))))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        norm = nn.BatchNorm(use_running_average=not train, name="norm")
        return nn.tanh(norm(nn.Dense(4, name="first")(x)))


class EquinoxNet(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self):
        self.first = eqx.nn.Linear(3, 4, key=jax.random.key(0))
        self.norm = eqx.nn.BatchNorm(4, axis_name="batch", mode="ema")

    def __call__(self, x, state):
        x, state = self.norm(self.first(x), state)
        return jax.nn.tanh(x), state
