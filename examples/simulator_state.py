"""Aim a projectile with torch's optimizer, through a JAX simulator that has its own state class.

The state goes in and comes out as itself, with torch tensors inside. Its random key stays JAX's.
"""

import dataclasses

import jax
import jax.numpy as jnp
import torch

import gradbridge as gb

TARGET, GRAVITY = (6.0, 1.0), jnp.array([0.0, -9.81])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    position: jax.Array
    velocity: jax.Array
    key: jax.Array
    dt: float = dataclasses.field(default=0.02, metadata={"static": True})


def step(state):
    key, gust = jax.random.split(state.key)
    airspeed = state.velocity - jax.random.normal(gust, (2,))
    drag = 0.05 * jnp.linalg.norm(airspeed) * airspeed
    velocity = state.velocity + state.dt * (GRAVITY - drag)
    position = state.position + state.dt * velocity
    return dataclasses.replace(state, position=position, velocity=velocity, key=key)


@gb.wrap("jax")
@jax.jit
def fly(state):
    return jax.lax.fori_loop(0, 50, lambda _, state: step(state), state)


def main():
    velocity = torch.tensor([3.0, 3.0], requires_grad=True)
    optimizer = torch.optim.SGD([velocity], lr=0.5)
    for _ in range(30):
        optimizer.zero_grad()
        landed = fly(State(torch.zeros(2), velocity, jax.random.key(0)))
        miss = landed.position - torch.tensor(TARGET)
        miss.square().sum().backward()
        optimizer.step()
    distance = miss.norm().item()
    print(f"Thrown at ({velocity[0]:.2f}, {velocity[1]:.2f}) m/s, it misses by {distance:.1e} m.")
    return distance


if __name__ == "__main__":
    main()
