"""`wrap_module`: a torch module as a pure function."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import close
from torch import nn
from torch.utils.checkpoint import checkpoint
from wrap_routes import evaluate, grad, raises

import gradbridge as gb

BATCH = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.again = [self.first]  # out of torch's sight
        self.step = self.halve

    def halve(self, x):
        return self.second(x) / 2

    def forward(self, x):
        return self.again[0](self.step(self.first(x)))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(
            lambda x: nn.Linear.forward(self, x).tanh() @ self.weight, x, use_reentrant=False
        )


MODULES = {
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()),
    "batch norm in eval": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).eval(),
    "tied": Tied,
    "recurrent": lambda: Recurrent(4, 3),
    "checkpointed": lambda: Checkpointed(4, 4),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "hooked": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    "sparse gradients": lambda: Lookup(6, 4, sparse=True),
}


class Lookup(nn.Embedding):
    def forward(self, x):
        return super().forward(x.argmax(1)) * x


@pytest.mark.parametrize("host", ["jax.jit", "numpy", "torch"])
@pytest.mark.parametrize("name", MODULES)
def test_outputs_gradients_and_buffers_are_torchs(host, name):
    torch.manual_seed(0)
    module = MODULES[name]()
    apply, params, buffers = gb.wrap_module(module, host.partition(".")[0])
    x = gb.convert(BATCH, host.partition(".")[0])
    params = {key: each * 1.5 for key, each in params.items()}
    out, updated = evaluate(host, apply, params, buffers, x)
    grads = grad(host, lambda params: (apply(params, buffers, x)[0] ** 3).sum())(params)

    for key, each in module.named_buffers():  # the module itself has not been touched
        close(buffers[key], each, 0)
    with torch.no_grad():
        for each in module.parameters():
            each *= 1.5
    expected = module(torch.tensor(BATCH))
    (expected**3).sum().backward()
    close(out, expected)
    assert grads.keys() == dict(module.named_parameters()).keys()
    for key, each in module.named_parameters():
        close(grads[key], each.grad.to_dense(), 1e-4)
    assert updated.keys() == buffers.keys()
    for key, each in module.named_buffers():
        close(updated[key], each)
        assert updated[key].dtype == buffers[key].dtype


def test_statistics_update_once_a_step_under_scan():
    norm = nn.BatchNorm1d(4)
    apply, params, buffers = gb.wrap_module(norm)

    def loss(params):
        def step(buffers, x):
            out, buffers = apply(params, buffers, x)
            return buffers, out.sum()

        final, sums = jax.lax.scan(step, buffers, jnp.stack([BATCH, 2 * BATCH]))
        return sums.sum(), final

    _, final = jax.jit(jax.grad(loss, has_aux=True))(params)
    norm(torch.tensor(BATCH)), norm(torch.tensor(2 * BATCH))
    assert final["num_batches_tracked"] == 2
    close(final["running_var"], norm.running_var)


@pytest.mark.parametrize("host", ["jax", "jax.jit", "numpy"])
def test_dropout_follows_the_key(host):
    apply, params, buffers = gb.wrap_module(nn.Dropout(), host.partition(".")[0])
    x, state = gb.convert(np.ones(64, "float32"), host.partition(".")[0]), torch.get_rng_state()

    def mask(key):
        return evaluate(host, lambda x, key: apply(params, buffers, x, key=key)[0], x, key).tolist()

    key = jax.random.key(1)
    assert mask(key) == mask(key) == mask(jax.random.PRNGKey(1)) != mask(jax.random.key(2))
    assert mask(jnp.array([0, 1], "uint32")) != mask(jnp.array([1, 1], "uint32"))
    assert grad(host, lambda x: apply(params, buffers, x, key=1)[0].sum())(x).tolist() == mask(key)
    assert torch.equal(torch.get_rng_state(), state)
    with raises("key="):
        mask(None)


def test_vmap_over_keys_and_over_an_ensemble():
    apply, params, buffers = gb.wrap_module(nn.Sequential(nn.Linear(4, 16), nn.Dropout()))
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    ensemble = jax.tree.map(lambda each: jnp.stack([each, -each, 2 * each]), params)

    def gradient(params, key):
        return jax.grad(lambda params: (apply(params, buffers, BATCH, key=key)[0] ** 2).sum())(
            params
        )

    found = jax.jit(jax.vmap(gradient))(ensemble, keys)
    for i in range(3):
        expected = gradient(jax.tree.map(lambda each, i=i: each[i], ensemble), keys[i])
        close(found["0.weight"][i], expected["0.weight"], 1e-4)


def test_attention_dropout_has_one_mask():
    apply, params, buffers = gb.wrap_module(
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3).double(),
        gb.Backend("jax", dtype="float32"),
    )

    def loss(x):
        return (apply(params, buffers, x, key=jax.random.key(0))[0] ** 3).sum()

    direction = np.flip(BATCH) * 1e-3
    slope = (jax.jit(jax.grad(loss))(BATCH) * direction).sum()
    np.testing.assert_allclose(slope, (loss(BATCH + direction) - loss(BATCH - direction)) / 2, 2e-2)


def test_the_mode_and_the_weights_are_those_at_wrapping():
    module = nn.Sequential(nn.Linear(4, 2), nn.Dropout()).eval()
    apply, params, buffers = gb.wrap_module(module)
    expected = copy.deepcopy(module)(torch.tensor(BATCH))
    nn.init.zeros_(module.train()[0].weight)
    close(jax.jit(apply)(params, buffers, BATCH)[0], expected)


def test_calls_from_several_threads():
    apply, params, buffers = gb.wrap_module(
        nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout())
    )
    f = jax.jit(lambda scale: apply({"0.weight": scale * jnp.eye(4)}, buffers, BATCH, key=0)[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(f, np.arange(40.0)))
    for scale, result in enumerate(results):
        close(result, scale * results[1])
    assert list(params) == ["0.weight"]


@pytest.mark.parametrize(
    "attach",
    [
        lambda module: setattr(module, "forward", lambda x: x @ module.weight.T),
        lambda module: setattr(module, "steps", [lambda x, weight=module.weight: x @ weight.T]),
        lambda module: module.register_forward_hook(lambda _, x, out: out + module.bias),
    ],
)
def test_a_module_that_reaches_its_parameters_through_a_closure_raises(attach):
    module = nn.Linear(4, 2).requires_grad_(False)
    attach(module)
    with raises("closes over"):
        gb.wrap_module(module)


def test_a_parameter_hook_raises_until_it_is_removed():
    module = nn.Linear(4, 2)
    with module.weight.register_hook(torch.zeros_like), raises("weight has a gradient hook"):
        gb.wrap_module(module)
    assert list(gb.wrap_module(module)[1]) == ["weight", "bias"]


@pytest.mark.parametrize("host", ["jax.jit", "numpy", "torch"])
@pytest.mark.parametrize("key", [7, -7])
def test_an_integer_array_is_the_same_key_as_the_integer(host, key):
    library = host.partition(".")[0]
    apply, *state = gb.wrap_module(nn.Dropout(), library)
    x, array = gb.convert([BATCH, np.array(key, "int32")], library)
    found = evaluate(host, lambda key: apply(*state, x, key=key)[0], array)
    close(found, apply(*state, x, key=key)[0], 0)


class CheckpointedDropout(nn.Dropout):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("host", ["jax", "numpy", "torch"])
def test_dropout_that_backward_would_draw_again_raises(host):
    apply, *state = gb.wrap_module(CheckpointedDropout(), host)
    with raises("checkpoint"):
        grad(host, lambda x: apply(*state, x, key=0)[0].sum())(gb.convert(BATCH, host))


def test_new_buffers_carry_no_graph_into_the_next_step():
    apply, params, buffers = gb.wrap_module(nn.BatchNorm1d(4), "torch")
    params["bias"].requires_grad_()
    for _ in range(2):
        out, buffers = apply(params, buffers, torch.tensor(BATCH))
        out.sum().backward()
    assert params["bias"].grad.tolist() == [12] * 4 and not buffers["running_var"].requires_grad


def test_misuse():
    apply, params, buffers = gb.wrap_module(nn.Linear(4, 2))
    x = jnp.asarray(BATCH)
    for message, call in {
        r"lack \['bias'\]": lambda: apply({"weight": params["weight"]}, buffers, x),
        r"shape \(2,\)": lambda: apply({**params, "bias": x}, buffers, x),
        r"apply\(params, buffers": lambda: apply(params, x),
        "one JAX random key": lambda: apply(params, buffers, x, key=x),
        "jax.vmap": lambda: apply(params, buffers, x, key=jax.random.split(jax.random.key(0))),
        "Use gb.wrap": lambda: gb.wrap_module(torch.tanh),
        "Call it once": lambda: gb.wrap_module(nn.LazyLinear(2)),
    }.items():
        with pytest.raises(gb.BridgeError, match=message):
            call()


def note(notes, module, inputs, output):
    notes["seen"].append(output)


class Collecting(nn.Module):
    """Adds what a hook has collected to its output."""

    def __init__(self, hook):
        super().__init__()
        self.layer, self.notes = nn.Linear(4, 4), {"seen": []}
        self.layer.register_forward_hook(hook(self.notes))

    def forward(self, x):
        return self.layer(x).sin() + sum(self.notes["seen"])


@pytest.mark.parametrize(
    "hook",
    [
        pytest.param(lambda notes: functools.partial(note, notes), id="partial"),
        pytest.param(lambda notes: lambda *args: notes.update(seen=[args[2]]), id="closure"),
    ],
)
def test_a_call_sees_what_its_own_hooks_have_collected(hook):
    module = Collecting(hook)
    apply, params, buffers = gb.wrap_module(module)
    slopes = jax.jit(jax.grad(lambda p: apply(p, buffers, BATCH)[0].sum()))
    found = np.stack([slopes(params)["layer.weight"] for _ in range(2)])
    module(torch.tensor(BATCH)).sum().backward()
    close(found, [module.layer.weight.grad.numpy()] * 2)
