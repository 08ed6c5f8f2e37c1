"""A Flax model learns the digits in float16. A step, with its loss scaling, is one jitted call."""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradbridge as gb


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (128, 64):
            x = nn.relu(nn.LayerNorm()(nn.Dense(width)(x)))
        return nn.Dense(10)(x)


def train(dtype, steps=600):
    """The accuracy on held-out digits, and the loss scaler as training left it."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    x, test_x, y, test_y = train_test_split(images, labels, test_size=0.3, random_state=0)

    model, optimizer = Classifier(), optax.adam(3e-3)
    scaler = gb.amp.LossScaler(growth_interval=50, enabled=dtype == "float16")
    logits = gb.amp.autocast(None if dtype == "float32" else dtype)(model.apply)

    @jax.jit
    def step(params, moments, scale, x, y):
        def loss(params):
            losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y)
            return scale.scale(losses.mean())

        grads, finite = scale.unscale(jax.grad(loss)(params))
        updates, new_moments = optimizer.update(grads, moments)
        updated = optax.apply_updates(params, updates), new_moments
        return *scale.select(finite, updated, (params, moments)), scale.update(finite)

    params = model.init(jax.random.key(0), x[:1])
    moments, scale = optimizer.init(params), scaler.state()
    for batch in np.random.default_rng(0).integers(len(x), size=(steps, 64)):
        params, moments, scale = step(params, moments, scale, x[batch], y[batch])
    scaler.load_state_dict(scale.state_dict())
    return float((logits(params, test_x).argmax(-1) == test_y).mean()), scaler


if __name__ == "__main__":
    for dtype in ("float32", "float16"):
        accuracy, scaler = train(dtype)
        print(f"{dtype}: {accuracy:.1%} right, with a loss scale of {scaler.value:g} at the end")
