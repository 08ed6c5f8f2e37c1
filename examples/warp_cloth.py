"""Throw a cloth, which Warp simulates, so that it arrives at a ring. torch finds how.

The cloth is a grid of particles and springs under gravity. It is thrown by its two near corners,
and the rest follows. Adam fits the velocity of each corner, through every step of the simulation.

    python3 dev.py example warp_cloth [PICTURE]
"""

import sys

import torch
import warp as wp

import gradbridge as gb

SIDE, STEPS, DT = 9, 160, 1 / 200  # particles along an edge of one metre; 0.8 seconds
STIFFNESS, DAMPING, THROW_STEPS = 2500.0, 3.0, 60
Vectors = wp.array[wp.vec3]


@wp.kernel
def pull(x: Vectors, v: Vectors, ends: wp.array[wp.vec2i], rest: wp.array[float], force: Vectors):
    spring = wp.tid()
    a, b = ends[spring][0], ends[spring][1]
    along = wp.normalize(x[b] - x[a])
    stretch, speed = wp.length(x[b] - x[a]) - rest[spring], wp.dot(v[b] - v[a], along)
    tension = along * (STIFFNESS * stretch + DAMPING * speed)
    force[a] += tension
    force[b] -= tension


@wp.kernel
def move(
    x: Vectors,
    v: Vectors,
    force: Vectors,
    hands: Vectors,
    is_held: bool,
    new_x: Vectors,
    new_v: Vectors,
):
    i = wp.tid()
    velocity = v[i] + (force[i] + wp.vec3(0.0, 0.0, -9.8)) * DT
    if is_held and i % (SIDE - 1) == 0 and i < SIDE:
        velocity = hands[i // (SIDE - 1)]
    new_v[i] = velocity
    new_x[i] = x[i] + velocity * DT


@gb.wrap("warp")
def simulate(hands: Vectors, x: Vectors, ends: wp.array[wp.vec2i], rest: wp.array[float]):
    """Where the particles are after each step. No array here needs requires_grad."""
    path, v = wp.empty((STEPS, len(x)), wp.vec3, x.device), wp.zeros_like(x)
    for step in range(STEPS):
        force, new_x, new_v = wp.zeros_like(v), path[step], wp.empty_like(v)
        wp.launch(pull, len(rest), [x, v, ends, rest], [force], device=x.device)
        inputs = [x, v, force, hands, step < THROW_STEPS]
        wp.launch(move, len(x), inputs, [new_x, new_v], device=x.device)
        x, v = new_x, new_v
    return path


def cloth():
    """The particles of a flat square, the two ends of each spring, and its length at rest."""
    line = torch.linspace(0, 1, SIDE)
    x = torch.cartesian_prod(-line, line - 0.5, torch.ones(1))
    ends = (torch.cdist(x, x) < 1.5 / (SIDE - 1)).triu(1).nonzero()
    return x, ends, (x[ends[:, 0]] - x[ends[:, 1]]).norm(dim=1)


def fit(target, steps=60):
    """The path of the first throw and of the last, and each throw's distance from the target."""
    hands = torch.tensor([[2.0, 0.0, 0.0], [2.0, 0.0, 0.0]], requires_grad=True)
    optimizer, sheet, paths, misses = (
        torch.optim.Adam([hands], lr=0.4, betas=(0.6, 0.99)),
        cloth(),
        [],
        [],
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        path = simulate(hands, *sheet)
        loss = (path[-1].mean(0) - target).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        paths[1:] = [path.detach()]
        misses.append(loss.item() ** 0.5)
    return paths[0], paths[-1], misses


def draw(first, last, misses, target, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    angles = torch.linspace(0, 2 * torch.pi, 60)
    ring = target + 0.3 * torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    everything = torch.cat([first.flatten(0, 1), last.flatten(0, 1), ring])
    for column, (title, path) in enumerate({"First throw": first, "Fitted throw": last}.items()):
        axes = figure.add_subplot(1, 3, column + 1, projection="3d", computed_zorder=False)
        for step, opacity in (0, 0.2), (STEPS // 2, 0.4), (STEPS - 1, 0.9):
            grid = path[step].T.reshape(3, SIDE, SIDE).numpy()
            axes.plot_surface(*grid, color="tab:blue", alpha=opacity, edgecolor="white", lw=0.3)
        axes.plot(*path.mean(1).T, "--", color="gray")
        axes.plot(*ring.T, color="tab:red", lw=2.5, zorder=10)
        axes.auto_scale_xyz(*everything.T.numpy())
        axes.set(title=title, xlabel="x", ylabel="y", zlabel="z", aspect="equal")
        axes.locator_params(nbins=4)
    axes = figure.add_subplot(1, 3, 3)
    axes.semilogy(misses)
    axes.set(title="Miss of the cloth's centre", xlabel="step of Adam", ylabel="metres")
    figure.savefig(file, dpi=90)


def main(file="cloth.png"):
    target = torch.tensor([1.5, 0.8, 1.0])
    first, last, misses = fit(target)
    draw(first, last, misses, target, file)
    print(f"The miss fell from {misses[0]:.3f} m to {misses[-1]:.3f} m. The picture is {file}.")
    return misses


if __name__ == "__main__":
    main(*sys.argv[1:])
