"""Train a torch policy through MuJoCo MJX: a two-link arm learns to reach any target.

Each step passes all of `mjx.Data`, with torch tensors inside, to the jitted simulator. The loss is
differentiated through the whole rollout. It needs `pip install mujoco-mjx`.
"""

import jax
import mujoco
import torch
from mujoco import mjx

import gradbridge as gb

BATCH, HORIZON = 32, 16
ARM = """
<mujoco>
  <option timestep="0.04" gravity="0 0 0"/>
  <default>
    <joint type="hinge" axis="0 0 1" damping="1" armature="0.1"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0.5 0 0" mass="0.2" contype="0"/>
  </default>
  <worldbody>
    <body>
      <joint name="shoulder"/> <geom/>
      <body pos="0.5 0 0">
        <joint name="elbow"/> <geom/> <site name="hand" pos="0.5 0 0"/>
      </body>
    </body>
  </worldbody>
  <actuator> <motor joint="shoulder" gear="5"/> <motor joint="elbow" gear="5"/> </actuator>
</mujoco>
"""
model = mjx.put_model(mujoco.MjModel.from_xml_string(ARM))
step = gb.wrap(jax.jit(jax.vmap(lambda data: mjx.step(model, data))), "jax")


def at_rest():
    """A batch of arms with bent elbows, as one `mjx.Data` of torch tensors."""
    one = mjx.make_data(model).replace(qpos=jax.numpy.array([0.0, 1.0]))
    return gb.convert(jax.vmap(lambda: one, axis_size=BATCH)(), "torch")


def miss(policy, data, targets):
    """How far each hand is from its target, after the policy has moved it."""
    for _ in range(HORIZON):
        seen = torch.cat([data.qpos, data.qvel / 5, targets], dim=1)
        data = step(data.replace(ctrl=policy(seen)))
    return (data.site_xpos[:, 0, :2] - targets).norm(dim=1)


def main(steps=100):
    torch.manual_seed(0)
    policy = torch.nn.Sequential(
        torch.nn.Linear(6, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2), torch.nn.Tanh()
    )
    optimizer, start, misses = torch.optim.Adam(policy.parameters(), 0.01), at_rest(), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = miss(policy, start, 0.2 + 0.45 * torch.rand(BATCH, 2)).mean()
        loss.backward()
        optimizer.step()
        misses.append(loss.item())
    print(f"The hand missed by {misses[0]:.2f} m at first, and by {misses[-1]:.2f} m in the end.")
    return misses


if __name__ == "__main__":
    main()
