"""Train a torch network through a diffrax ODE solve.

A network sees a few noisy early readings of a damped pendulum, and estimates its stiffness and its
damping. diffrax integrates the pendulum with those, and the loss compares the whole trajectory.
"""

import diffrax
import jax
import jax.numpy as jnp
import torch

import gradbridge as gb

END, READINGS = 4.0, 20


def swing(parameters):
    """The angle over time, of a pendulum let go at one radian."""

    def field(time, state, parameters):
        (angle, speed), (stiffness, damping) = state, parameters
        return jnp.stack([speed, -stiffness * jnp.sin(angle) - damping * speed])

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0.0,
        t1=END,
        dt0=0.1,
        y0=jnp.array([1.0, 0.0]),
        args=parameters,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, END, READINGS + 1)[1:]),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
        max_steps=128,
    )
    return solution.ys[:, 0]


solve = gb.wrap(jax.jit(jax.vmap(swing)), "jax")  # from here on, a torch op


def train(solve, steps):
    """The loss at each step."""
    torch.manual_seed(0)
    truth = torch.rand(32, 2) * torch.tensor([3.0, 0.8]) + torch.tensor([1.0, 0.1])
    trajectories = solve(truth)
    readings = trajectories[:, :8] + 0.01 * torch.randn(32, 8)

    network = torch.nn.Sequential(
        torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2), torch.nn.Softplus()
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    losses = []
    for _ in range(steps):
        loss = torch.nn.functional.mse_loss(solve(network(readings)), trajectories)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps=200):
    losses = train(solve, steps)
    print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f} in {steps} steps.")
    return losses


if __name__ == "__main__":
    main()
