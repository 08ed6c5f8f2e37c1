"""Train a torch module with BatchNorm and dropout by optax, in one jitted step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import gradbridge as gb

LEARNING_RATE, MOMENTUM = 0.1, 0.9


def spirals(count=256):
    """Two interleaved spirals, and which one each point is on."""
    rng = np.random.default_rng(0)
    labels, radius = np.arange(count) % 2, rng.uniform(0.2, 1, count)
    angle = 5 * radius + np.pi * labels + rng.normal(0, 0.15, count)
    return (radius * np.stack([np.cos(angle), np.sin(angle)])).T.astype("float32"), labels


def make_model(dropout=0.1):
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(2, 64),
        torch.nn.BatchNorm1d(64),
        torch.nn.GELU(),
        torch.nn.Dropout(dropout),
        torch.nn.Linear(64, 64),
        torch.nn.GELU(),
        torch.nn.Linear(64, 2),
    )


def train(model, keys):
    """Take a step for each key, and write the result back into `model`. Returns the losses."""
    points, labels = map(jnp.asarray, spirals())
    apply, params, buffers = gb.wrap_module(model.train())
    optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)

    def loss_and_buffers(params, buffers, key):
        logits, buffers = apply(params, buffers, points, key=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), buffers

    @jax.jit
    def step(params, buffers, state, key):
        differentiated = jax.value_and_grad(loss_and_buffers, has_aux=True)
        (loss, buffers), grads = differentiated(params, buffers, key)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), buffers, state, loss

    state, losses = optimizer.init(params), []
    for key in keys:
        params, buffers, state, loss = step(params, buffers, state, key)
        losses.append(float(loss))
    model.load_state_dict(gb.convert(params | buffers, "torch"), strict=False)
    return losses


def main(steps=200):
    model = make_model()
    losses = train(model, jax.random.split(jax.random.key(0), steps))
    points, labels = map(torch.tensor, spirals())
    accuracy = (model.eval()(points).argmax(1) == labels).float().mean().item()
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. Accuracy: {accuracy:.1%}.")
    return accuracy


if __name__ == "__main__":
    main()
