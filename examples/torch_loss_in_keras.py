"""A loss that is written in torch trains a Keras model on TensorFlow, inside `model.fit`.

Keras compiles its training step with `tf.function`, and the batch size varies. A tenth of the
targets are outliers, which torch's Huber loss ignores and the mean squared error does not.
"""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
import tensorflow as tf
import torch

import gradbridge as gb

SLOPES = np.array([[2.0], [-1.0], [0.5]], "float32")


@gb.wrap("torch")
def huber(targets, predictions):
    losses = torch.nn.functional.huber_loss(predictions, targets, reduction="none", delta=0.25)
    return losses.mean(-1)


def fitted(loss, inputs, targets):
    """The slopes and the intercept that a linear model learns."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.2), loss, jit_compile=False)  # XLA cannot call torch
    model.fit(
        tf.data.Dataset.from_tensor_slices((inputs, targets)).batch(48).repeat(20),
        shuffle=False,
        verbose=0,
    )
    return np.append(*model.get_weights())


def main():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((500, 3), "float32")
    targets = inputs @ SLOPES
    targets[::10] += 20

    losses = {"torch's Huber": huber, "Keras's Huber": keras.losses.Huber(0.25), "squares": "mse"}
    found = [fitted(loss, inputs, targets) for loss in losses.values()]
    print(f"{'truth':<14}", np.append(SLOPES, [0]))
    for name, weights in zip(losses, found, strict=True):
        print(f"{name:<14}", weights.round(3))
    return found


if __name__ == "__main__":
    main()
