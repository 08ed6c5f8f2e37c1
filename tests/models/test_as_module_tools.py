"""`as_module` in torch's own tools: trainers, other methods, pruning and hooks."""

import copy
import inspect
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import jax_models
import pytest
import torch
import transformers
from flax import nnx
from libraries import close
from torch.nn.utils import parametrizations, prune

import gradbridge as gb

BATCH = torch.tensor(jax_models.X)


class Regressor(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))

    def __call__(self, x, labels=None):
        y = self.layer(x)
        return y if labels is None else {"loss": jnp.mean((y - labels) ** 2), "logits": y}

    def encode(self, x, train):
        return self.layer(x) * (2 if train else 3)


class Coder(eqx.Module):
    layer: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def encode(self, x):
        return 2 * self.layer(x)


def test_hugging_faces_trainer_trains_and_evaluates_with_its_defaults(tmp_path):
    module = gb.as_module(Regressor())
    rows = [{"x": torch.zeros(3), "labels": torch.ones(2), "unused": "text"}] * 2
    options = {"max_steps": 1, "learning_rate": 0.25, "optim": "sgd", "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
    trainer = transformers.Trainer(module, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    close(module.layer.bias, [0.25, 0.25])
    assert trainer.evaluate()["eval_loss"] == 0.75**2


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("nnx", "(x, *, method=None)"),
        ("linen", "(x, train=None, *, method=None)"),
        ("equinox", "(x, *, key=None, method=None)"),
    ],
)
def test_forward_has_the_models_signature_also_in_a_copy(kind, expected):
    module = gb.as_module(*jax_models.build(kind))
    for each in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert str(inspect.signature(each.forward)) == expected
        assert type(each).__name__.lower() == f"{kind}net"


def test_other_methods_of_an_nnx_model():
    module = gb.as_module(model := Regressor())
    torch.nn.init.ones_(module.layer.bias)
    for method in "encode", Regressor.encode, model.encode:
        close(module(BATCH, method=method), 2 * module(BATCH))
    close(module(BATCH, method="layer"), module(BATCH))
    close(module.eval()(BATCH, method="encode"), 3 * module(BATCH))
    with pytest.raises(gb.BridgeError, match="Regressor has no method 'decode'"):
        module(BATCH, method="decode")


def test_another_method_of_an_equinox_model_is_mapped_and_need_take_no_state():
    model = Coder(eqx.nn.Linear(3, 2, key=jax.random.key(0)), eqx.nn.BatchNorm(2, "b", mode="ema"))
    module = gb.as_module(model)
    for method in "encode", model.encode:
        close(module(BATCH, method=method), jax.vmap(model.encode)(jax_models.X))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "kernel", 0.5),
        lambda layer: parametrizations.weight_norm(layer, "kernel"),
    ],
    ids=["pruning", "parametrization"],
)
def test_a_reparametrized_layer_trains_as_torchs_own_does(change):
    class Dense(torch.nn.Module):
        def forward(self, x):
            return x @ self.kernel + self.bias

    module, twin = gb.as_module(Regressor()), Dense()
    twin.kernel, twin.bias = copy.deepcopy([module.layer.kernel, module.layer.bias])
    change(module.layer), change(twin)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for runs in (module, module, compiled), (twin, twin, twin):
        optimizer = torch.optim.SGD(runs[0].parameters(), 0.1)
        for run in runs:
            optimizer.zero_grad()
            jax_models.loss_of(run(BATCH)).backward()
            optimizer.step()
    close(module.unwrap()(jax_models.X), twin(BATCH)), close(module(BATCH), twin(BATCH))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_runs_on_the_whole_module_and_raises_on_a_part(kind):
    module, seen = gb.as_module(Regressor()), []
    x = BATCH.clone().requires_grad_()
    hook = getattr(module.layer, f"register_{kind}_hook")(lambda *_: None)
    with hook, pytest.raises(gb.BridgeError, match="layer has a hook, which would never run"):
        module(x)
    getattr(module, f"register_{kind}_hook")(lambda *_: seen.append(1))
    module(x).sum().backward()
    assert seen == [1]


def test_a_layer_that_was_replaced_raises():
    class Doubled(torch.nn.Module):
        def forward(self, x):
            return 2 * (x @ self.kernel + self.bias)

    module, layer = gb.as_module(Regressor()), Doubled()
    layer.kernel, layer.bias = module.layer.kernel, module.layer.bias
    module.layer = layer
    with pytest.raises(gb.BridgeError, match="layer was replaced by a Doubled"):
        module(BATCH)
