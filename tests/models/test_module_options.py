"""`wrap_module` with real models: Hugging Face's defaults, frozen parameters, and `dtype=`."""

import copy

import jax
import jax.numpy as jnp
import lora_in_jax
import numpy as np
import pytest
import torch
import transformers
from libraries import close
from torch import nn

import gradbridge as gb

IDS = torch.arange(1, 9).view(2, 4)
X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize("make", [gpt2, t5])
def test_a_language_model_with_its_defaults(make):
    model = make()
    batch = transformers.BatchEncoding({"input_ids": IDS, "labels": IDS}, n_sequences=1)
    apply, params, buffers = gb.wrap_module(model)
    moved = gb.convert(batch, "jax")
    assert type(moved) is type(batch) and moved.n_sequences == 1

    def loss(params):
        out, _ = apply(params, buffers, **moved, output_hidden_states=True)
        return out.loss, out

    grads, out = jax.jit(jax.grad(loss, has_aux=True))(params)
    expected = model(**batch, output_hidden_states=True)
    expected.loss.backward()
    assert type(out) is type(expected) and out["logits"] is out.logits
    for found, each in zip(jax.tree.leaves(out), jax.tree.leaves(expected), strict=True):
        close(found, each)
    for name, each in model.named_parameters():
        close(grads[name], each.grad)


@pytest.mark.parametrize("host", ["jax", "numpy", "torch"])
def test_the_cache_goes_back_in(host):
    model, ids = gpt2(), gb.convert(IDS, host)
    apply, *state = gb.wrap_module(model, host)
    cache = apply(*state, ids[:, :3])[0][1]
    for _ in range(2):  # it is not changed in place
        close(apply(*state, ids[:, 3:], cache)[0].logits, model(IDS).logits[:, 3:])


def test_the_way_back_with_tied_weights():
    model = gpt2()
    apply, params, buffers = gb.wrap_module(model)
    params = jax.tree.map(lambda each: each * 2, params)
    model.load_state_dict(gb.convert(params | buffers, "torch"), strict=False)
    assert model.lm_head.weight is model.transformer.wte.weight
    close(apply(params, buffers, gb.convert(IDS, "jax"))[0].logits, model(IDS).logits)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_attribute_that_is_a_view_of_a_parameter_follows_it(frozen):
    class Tied(nn.Linear):
        def __init__(self):
            super().__init__(3, 3, bias=False)
            self.requires_grad_(not frozen)
            self.back, self.constant = self.weight.T[:, 1:], self.weight.detach()[2]

        def forward(self, x):
            return (x @ self.weight.T)[:, 1:] @ self.back.T * self.constant

    def by_hand(w):
        return ((X @ w.T)[:, 1:] @ w[1:] * jax.lax.stop_gradient(w[2])).sum()

    apply, _, buffers = gb.wrap_module(Tied())
    weight = jnp.arange(9.0).reshape(3, 3) / 9
    found = jax.value_and_grad(lambda w: apply({"weight": w}, buffers, X)[0].sum())(weight)
    for each, expected in zip(found, jax.value_and_grad(by_hand)(weight), strict=True):
        close(each, expected, 1e-5)


@pytest.mark.parametrize("host", ["jax", "numpy"])
def test_an_attribute_that_was_computed_from_a_parameter_raises(host):
    module = nn.Linear(3, 1)
    module.shift = module.bias + 1
    module.register_forward_hook(lambda own, args, out: out * own.shift)
    apply, params, buffers = gb.wrap_module(module, host)
    with pytest.raises(gb.BridgeError, match="closes over"):
        (jax.grad if host == "jax" else gb.grad)(lambda p: apply(p, buffers, X)[0].sum())(params)


def half_frozen():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    module[2].weight.requires_grad_(False)
    return module


@pytest.mark.parametrize("host", ["jax", "numpy"])
def test_a_frozen_parameter_gets_zeros_that_are_not_computed(host):
    module, seen = half_frozen(), []
    module[2].register_forward_hook(lambda layer, *_: seen.append(layer.weight.requires_grad))
    apply, params, buffers = gb.wrap_module(module, host)
    grad = (lambda f: jax.jit(jax.grad(f))) if host == "jax" else gb.grad
    grads = grad(lambda params: (apply(params, buffers, X)[0] ** 3).sum())(params)
    assert not grads["2.weight"].any() and seen[-1] is False
    (module(torch.tensor(X)) ** 3).sum().backward()
    close(grads["0.weight"], module[0].weight.grad, 1e-4)


def test_a_wholly_frozen_module_is_differentiated_unless_only_the_trainable_is_asked_for():
    module = nn.Linear(3, 1).requires_grad_(False)
    apply, params, buffers = gb.wrap_module(module)
    assert jax.grad(lambda params: apply(params, buffers, X)[0].sum())(params)["bias"] == 6
    assert gb.wrap_module(module, trainable_only=True)[1] == {}


def test_trainable_only_keeps_frozen_parameters_among_the_buffers():
    apply, params, buffers = gb.wrap_module(module := half_frozen(), trainable_only=True)
    assert "2.weight" in buffers and "2.weight" not in params
    out, updated = apply(params, buffers, X)
    close(out, module(torch.tensor(X)))
    assert updated.keys() == buffers.keys() and updated["2.weight"] is buffers["2.weight"]
    close(updated["1.running_mean"], module[1].running_mean)
    module.load_state_dict(gb.convert(params | updated, "torch"))


@pytest.mark.parametrize("host", ["jax", "numpy", "torch"])
def test_dtype_is_where_it_computes_and_not_what_it_keeps(host):
    module = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Linear(3, 3), nn.BatchNorm1d(3))
    module[0].running_mean += 0.123456
    apply, params, buffers = gb.wrap_module(module, host, dtype="bfloat16")
    out, updated = (jax.jit(apply) if host == "jax" else apply)(
        params, buffers, gb.convert(X, host)
    )
    half = copy.deepcopy(module)
    half[1].bfloat16()
    close(out, half(torch.tensor(X).bfloat16()).float(), 0)
    close(updated["2.running_var"], half[2].running_var.float(), 0)
    close(updated["0.running_mean"], module[0].running_mean, 0)
    assert out.dtype == params["1.weight"].dtype == updated["2.running_var"].dtype


@pytest.mark.parametrize("host", ["jax", "numpy"])
def test_dtype_does_not_round_state_that_the_module_keeps_in_another(host):
    class Counting(nn.Linear):
        def forward(self, x):
            self.written += 1
            self.pair = (
                super().forward(x if self.pair[0] is None else self.pair[0]),
                self.pair[1] + 1,
            )
            return self.pair[0]

    module = Counting(3, 3)
    module.written, module.pair = torch.tensor(1000.0), (None, torch.tensor(1000.0))
    apply, params, buffers = gb.wrap_module(module, host, dtype="bfloat16")
    for _ in range(3):
        out, buffers = (jax.jit(apply) if host == "jax" else apply)(params, buffers, X)
        close(out, module.bfloat16()(torch.tensor(X).bfloat16()).float(), 0)
    assert buffers["written[:]"] == buffers["pair"][1] == 1003


def test_dtype_gives_gradients_in_the_parameters_own():
    apply, params, buffers = gb.wrap_module(nn.Linear(3, 1), dtype="float16")
    grads = jax.grad(lambda params: apply(params, buffers, X)[0].sum())(params)
    assert grads["weight"].dtype == jnp.float32
    close(grads["weight"][0], X.sum(0), 1e-2)
    with pytest.raises(gb.BridgeError, match="floating dtype"):
        gb.wrap_module(nn.Linear(3, 1), dtype="int8")


def check_lora(base, tokens):
    model = lora_in_jax.with_lora(base)
    twin, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    losses = lora_in_jax.train(model, tokens, 3)
    trained = [each for each in twin.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lora_in_jax.LEARNING_RATE, weight_decay=0.1)
    for found in losses:
        optimizer.zero_grad()
        loss = twin(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        assert found == pytest.approx(loss.item(), 1e-4)
    close(model(tokens).logits, twin(tokens).logits, 1e-3)
    changed = {name for name, x in model.state_dict().items() if not torch.equal(x, before[name])}
    assert losses[-1] < losses[0] and changed == {name for name in before if "lora_" in name}


def test_lora_trains_as_in_torch_and_leaves_the_base_alone():
    check_lora(gpt2(), IDS)


@pytest.mark.download
def test_lora_on_pretrained_distilgpt2():
    check_lora(*lora_in_jax.pretrained())
