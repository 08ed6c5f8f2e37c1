"""A Keras layer that calls wrapped functions with its weights. Run it once for each backend."""

import jax
import keras
import numpy as np
import torch

import gradbridge as gb

X = np.sin(np.arange(24, dtype="float32")).reshape(8, 3)
GUESTS = {
    "torch": gb.wrap(lambda x, weights: torch.tanh(x @ weights[0] + weights[1]), "torch"),
    "jax": gb.wrap(jax.jit(lambda x, weights: jax.nn.tanh(x @ weights[0] + weights[1])), "jax"),
    "numpy": gb.wrap(lambda x, weights: np.tanh(x @ weights[0] + weights[1]), "numpy"),
}


class Dense(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 2), initializer="ones")
        self.bias = self.add_weight(shape=(2,), initializer="zeros")

    def call(self, x):
        return self.function(x, [self.kernel, self.bias])


def trained(layer):
    x = keras.Input((3,))
    model = keras.Model(x, layer(x) + x[:, :2])
    assert model.output_shape == (None, 2)
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    model.fit(X, X[:, 1:], batch_size=4, shuffle=False, verbose=0)
    with torch.no_grad():
        return [gb.convert(each, "numpy") for each in model.weights]


expected = trained(keras.layers.Dense(2, "tanh", kernel_initializer="ones"))
for guest in GUESTS.values():
    for found, each in zip(trained(Dense(guest)), expected, strict=True):
        np.testing.assert_allclose(found, each, atol=1e-6)
        assert type(found) is np.ndarray and not np.isin(found, [0, 1]).any()
print(keras.backend.backend())
