"""Learn the speed of a medium from the waves that have crossed it.

The solver is a textbook's: `np.zeros`, slice assignment and `math.exp`. A torch network gives it
the speed at each point, and is trained on what a ring of receivers has recorded.

    python examples/wave_inversion.py [picture.png]
"""

import math
import sys

import numpy as np
import torch

import gradbridge as gb

SIZE, STEPS, DT = 32, 80, 0.5  # the grid's spacing is 1
SOURCES = [4, 4, 27], [4, 27, 16]  # rows, and columns
ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
RECEIVERS = tuple(np.rint(15.5 + 13 * f(ANGLES)).astype(int) for f in (np.sin, np.cos))


def simulate(c):
    """Leapfrog steps of u_tt = c^2 (u_xx + u_yy) between walls: the traces, and the last u."""
    u_old, u, u_new = (np.zeros((SIZE, SIZE)) for _ in range(3))
    traces = np.zeros((STEPS, len(ANGLES)))
    courant = (c[1:-1, 1:-1] * DT) ** 2
    for n in range(STEPS):
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        u_new[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - u_old[1:-1, 1:-1] + courant * laplacian
        u_new[SOURCES] += math.exp(-(((n * DT - 5) / 2) ** 2))
        u_old, u, u_new = u, u_new, u_old
        traces[n] = u[RECEIVERS]
    return traces, u


solve = gb.wrap(gb.differentiable(simulate), "numpy")  # from here on, a torch op


class Survey(torch.nn.Module):
    """A network from a point to the speed there, followed by the solver."""

    def __init__(self):
        super().__init__()
        axis = torch.linspace(-2, 2, SIZE, dtype=torch.float64)
        self.register_buffer("points", torch.stack(torch.meshgrid(axis, axis, indexing="ij"), -1))
        layers = [torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 32), torch.nn.Tanh()]
        self.network = torch.nn.Sequential(*layers, torch.nn.Linear(32, 1)).double()

    def speed(self):
        return 1 + 0.35 * torch.tanh(self.network(self.points)[..., 0])  # within the stable range

    def forward(self):
        return solve(self.speed())[0]


def true_speed():
    y, x = np.mgrid[:SIZE, :SIZE]
    slow, fast = (np.exp(-((y - b) ** 2 + (x - a) ** 2) / 30) for b, a in [(12, 11), (19, 21)])
    return 1 - 0.25 * slow + 0.2 * fast


def train(steps):
    """The model, and its loss at each step."""
    torch.manual_seed(0)
    recorded = torch.tensor(simulate(true_speed())[0])
    model, losses = Survey(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        loss = torch.nn.functional.mse_loss(model(), recorded)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def draw(learnt, losses, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 4, figsize=(11, 2.7), layout="constrained")
    axes[0].imshow(simulate(true_speed())[1], cmap="gray")
    for axis, speed in zip(axes[1:3], (true_speed(), learnt), strict=True):
        image = axis.imshow(speed, cmap="RdBu_r", vmin=0.75, vmax=1.25)
    axes[1].plot(*RECEIVERS[::-1], "k.", *SOURCES[::-1], "k*")
    figure.colorbar(image, ax=axes[2])
    axes[3].semilogy(losses)
    axes[3].set_xlabel("step")
    titles = ["the last wave", "true speed, sources, receivers", "learnt speed", "loss"]
    for axis, title in zip(axes, titles, strict=True):
        axis.set_title(title, fontsize=10)
    for axis in axes[:3]:
        axis.set_axis_off()
    figure.savefig(path, dpi=90)


def main(picture=None, steps=300):
    model, losses = train(steps)
    learnt = model.speed().detach().numpy()
    error = np.abs(learnt - true_speed()).mean()
    print(f"The loss went from {losses[0]:.1e} to {losses[-1]:.1e} in {steps} steps.")
    print(f"The learnt speed is off by {error:.3f} on average.")
    if picture:
        draw(learnt, losses, picture)
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:2])
