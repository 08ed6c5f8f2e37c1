"""Keras 3 on each backend, and the symbolic sizes with which it builds a model on JAX."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from libraries import run_python

import gradbridge as gb


@pytest.mark.tensorflow  # which brings Keras
@pytest.mark.parametrize("backend", ["jax", "torch", "tensorflow"])
def test_a_layer_trains_its_weights_through_wrapped_functions(backend):
    script = Path(__file__).with_name("keras_layer.py").read_text()
    assert run_python(script, env=os.environ | {"KERAS_BACKEND": backend}) == f"{backend}\n"


def test_symbolic_sizes_of_outputs_follow_those_of_the_arguments():
    def shapes(xp, x):
        return x[1:], x.T, x.reshape(-1), xp.concatenate([x, x]), x[:, ::2], x @ x.T, x.sum()

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2 * n"), "float32")
    found = jax.eval_shape(gb.wrap(lambda x: shapes(torch, x), "torch"), x)
    assert found == jax.eval_shape(lambda x: shapes(jnp, x), x)
    assert jax.eval_shape(jax.grad(lambda x: gb.wrap(torch.tanh, "torch")(x).sum()), x) == x
    with pytest.raises(gb.BridgeError, match="compute_output_shape"):
        jax.eval_shape(gb.wrap(lambda x: x.new_ones(len(x) ** 3), "torch"), x)
