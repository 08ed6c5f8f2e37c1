"""Each example beside its twin in one framework, and a pretrained model beside torch."""

import jax
import jax.numpy as jnp
import numpy as np
import ode_in_torch
import pytest
import torch
import torch_module_in_jax

import gradbridge as gb


def swing_in_torch(parameters, substeps=4):
    """The example's pendulums, by the classical Runge-Kutta method."""
    stiffness, damping = parameters.T

    def field(state):
        return torch.stack([state[1], -stiffness * state[0].sin() - damping * state[1]])

    step = ode_in_torch.END / ode_in_torch.READINGS / substeps
    state, angles = torch.tensor([[1.0], [0.0]]).expand(2, len(parameters)), []
    for _ in range(ode_in_torch.READINGS * substeps):
        a = field(state)
        b = field(state + step / 2 * a)
        c = field(state + step / 2 * b)
        state = state + step / 6 * (a + 2 * b + 2 * c + field(state + step * c))
        angles.append(state[0])
    return torch.stack(angles[substeps - 1 :: substeps], 1)


@pytest.mark.usefixtures("optimized_xla")
def test_training_through_diffrax_matches_a_solver_in_torch():
    losses = ode_in_torch.main(steps=60)
    np.testing.assert_allclose(losses[:15], ode_in_torch.train(swing_in_torch, 15), rtol=2e-3)
    assert losses[-1] < losses[0] / 5


def test_training_by_optax_matches_torch_given_the_same_masks():
    example, keys = torch_module_in_jax, jax.random.split(jax.random.key(0), 20)
    model, twin = example.make_model(), example.make_model()
    losses = example.train(model, keys)

    points, labels = map(torch.tensor, example.spirals())
    optimizer = torch.optim.SGD(twin.parameters(), example.LEARNING_RATE, example.MOMENTUM)
    dropout, *state = gb.wrap_module(torch.nn.Dropout(0.1))
    for key, loss in zip(keys, losses, strict=True):
        mask = torch.tensor(np.array(dropout(*state, jnp.ones((256, 64)), key=key)[0]))
        expected = torch.nn.functional.cross_entropy(twin[4:](twin[:3](points) * mask), labels)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("optimized_xla")
def test_the_module_learns_the_spirals():
    assert torch_module_in_jax.main(steps=60) > 0.97


def check_masked_language_model(model, ids, mask):
    apply, params, buffers = gb.wrap_module(model.eval())

    def loss(params, ids, mask):
        return apply(params, buffers, input_ids=ids, attention_mask=mask, labels=ids)[0].loss

    value, grads = jax.jit(jax.value_and_grad(loss))(params, jnp.array(ids), jnp.array(mask))
    expected = model(input_ids=ids, attention_mask=mask, labels=ids).loss
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), rel=1e-5)
    assert grads.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(grads[name], parameter.grad, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.usefixtures("optimized_xla")
def test_a_small_distilbert_under_jit_gives_torchs_gradients():
    from transformers import DistilBertConfig, DistilBertForMaskedLM

    config = DistilBertConfig(vocab_size=50, dim=16, hidden_dim=32, n_heads=2, n_layers=2)
    ids, mask = torch.tensor([[1, 7, 9, 2], [1, 8, 2, 0]]), torch.tensor([[1] * 4, [1, 1, 1, 0]])
    check_masked_language_model(DistilBertForMaskedLM(config), ids, mask)


@pytest.mark.download
def test_pretrained_distilbert_under_jit_gives_torchs_gradients():
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    name = "distilbert/distilbert-base-uncased"
    texts = ["Gradients cross the bridge.", "The right one comes back, or else a clear error."]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model = AutoModelForMaskedLM.from_pretrained(name)
    check_masked_language_model(model, batch["input_ids"], batch["attention_mask"])
