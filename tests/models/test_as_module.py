"""`as_module`: a Flax or Equinox model as an ordinary torch module."""

import copy
import io
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_models
import pytest
import safetensors.torch
import torch
from flax import nnx
from jax_models import X, build, loss_of
from libraries import close

import gradbridge as gb

each_kind = pytest.mark.parametrize("kind", ["nnx", "linen", "equinox"])
KEY, BATCH = jax.random.key(0), torch.tensor(X)


def train(module, steps, forward=None):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of((module if forward is None else forward)(BATCH)).backward()
        optimizer.step()


def same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@each_kind
def test_three_steps_match_jax_alone(kind):
    built = build(kind)
    module = gb.as_module(*built)
    train(module, 3)
    for _ in range(3):
        built = jax_models.stepped(kind, built)
    back = (module.unwrap(),) if kind == "nnx" else module.unwrap()
    assert list(map(type, back)) == list(map(type, built))
    pairs = zip(jax_models.floats_of(kind, back), jax_models.floats_of(kind, built), strict=True)
    for found, expected in pairs:
        close(found, expected, 1e-4)
    before = copy.deepcopy(module)
    close(module.eval()(BATCH), jax_models.evaluated(kind, built), 1e-4)
    close(module(BATCH), jax_models.evaluated(kind, back))
    same_state(module, before)


@pytest.mark.parametrize(
    ("kind", "parameter", "buffer"),
    [
        ("nnx", "first.kernel", "norm.mean"),
        ("linen", "first.kernel", "norm.mean"),
        ("equinox", "last.layers.0.weight", "norm.ema_state_index.0"),
    ],
)
def test_names_copies_and_files(kind, parameter, buffer):
    module = gb.as_module(*build(kind))
    assert parameter in dict(module.named_parameters()) and buffer in dict(module.named_buffers())
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    loaded, twin = torch.load(file, weights_only=False), copy.deepcopy(module)
    start = safetensors.torch.save(module.state_dict())
    train(twin, 1), train(loaded, 1)
    same_state(twin, loaded)
    assert not torch.equal(twin.get_buffer(buffer), module.get_buffer(buffer))
    assert all(each.grad is None for each in module.parameters())
    twin.load_state_dict(safetensors.torch.load(start))
    same_state(twin, module)


@each_kind
def test_dropout_follows_torchs_seed(kind):
    module = gb.as_module(*build(kind, 0.5)).requires_grad_(False)
    torch.manual_seed(0)
    first, second = module(BATCH), module(BATCH)
    torch.manual_seed(0)
    close(module(BATCH), first)
    assert not torch.allclose(first, second, atol=1e-3)
    assert torch.equal(module.eval()(BATCH), module(BATCH))


@pytest.mark.parametrize(
    "model", [nnx.Dropout(0.5), (nn.Dropout(0.5), {}), eqx.nn.Dropout(0.5)], ids=str
)
def test_backward_has_the_mask_of_forward(model):
    module = gb.as_module(*model) if type(model) is tuple else gb.as_module(model)
    x = torch.ones(8, 8, requires_grad=True)
    out = module(x)
    out.sum().backward()
    assert torch.equal(x.grad, out) and len(out.unique(dim=0)) > 4


def test_it_compiles_once_and_its_copies_not_at_all():
    module, compiled = gb.as_module(*build("nnx", 0.5)), []

    def listen(event, seconds, **details):
        compiled.extend([details] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        train(module, 1)
        assert len(compiled) == 2
        train(module, 2), train(copy.deepcopy(module), 1)
        assert len(compiled) == 2
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to_another_dtype(dtype):
    module = gb.as_module(nnx.Linear(3, 2, rngs=nnx.Rngs(0))).to(dtype)
    out = module(x := BATCH.to(dtype))
    out.sum().backward()
    torch.testing.assert_close(out, x @ module.kernel + module.bias)
    assert module.kernel.grad.dtype == dtype


def test_torch_compile_takes_it_whole():
    module = gb.as_module(*build("linen"))
    eager = copy.deepcopy(module)
    train(module, 2, torch.compile(module, fullgraph=True, backend="aot_eager")), train(eager, 2)
    same_state(module, eager)


def test_distributed_data_parallel(tmp_path):
    module = gb.as_module(*build("equinox"))
    alone = copy.deepcopy(module)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        train(module, 2, torch.nn.parallel.DistributedDataParallel(module)), train(alone, 2)
    finally:
        torch.distributed.destroy_process_group()
    same_state(module, alone)


def test_two_forwards_before_one_backward():
    class Scaled(nnx.Module):
        def __init__(self):
            self.scale = nnx.BatchStat(jnp.ones(3))

        def __call__(self, x):
            out = x * self.scale[...]
            self.scale[...] *= 3
            return out

    module, x = gb.as_module(Scaled()), torch.ones(3, requires_grad=True)
    (module(x) + module(x)).sum().backward()
    assert x.grad.tolist() == [4] * 3 and module.scale.tolist() == [9] * 3


def test_a_frozen_parameter_and_functional_call():
    module = gb.as_module(eqx.nn.Linear(3, 2, key=KEY))
    module.weight.requires_grad_(False)
    module(BATCH).sum().backward()
    assert module.weight.grad is None and module.bias.grad.tolist() == [6, 6]
    out = torch.func.functional_call(module, {"weight": torch.zeros(2, 3)}, (BATCH,))
    close(out, module.bias.expand(6, 2))


@pytest.mark.parametrize("shape", [(3,), (3, 3), (5, 3)])
def test_an_equinox_model_of_one_example_takes_a_batch_too(shape):
    module, x = gb.as_module(eqx.nn.Linear(3, 3, key=KEY)), torch.randn(shape)
    close(module(x), x @ module.weight.T + module.bias)


class Tokenwise(eqx.Module):
    layer: object

    def __call__(self, *sequences):
        return jax.vmap(self.layer)(*sequences)


def test_an_equinox_cell_is_mapped_over_a_sequence_as_long_as_it_is_wide():
    model = Tokenwise(eqx.nn.GRUCell(3, 3, use_bias=False, key=KEY))
    x = torch.randn(2, 3, 3)
    close(gb.as_module(model)(x, -x), jax.vmap(model)(x.numpy(), -x.numpy()))


@pytest.mark.parametrize("vmap", [None, False, True])
def test_sizes_that_match_by_chance_never_decide_whether_an_equinox_model_is_mapped(vmap):
    """One program is a layer over a sequence, or a graph's convolution over a batch of graphs."""
    weights = jnp.asarray(X[:3])
    model = Tokenwise(lambda x: weights @ x @ weights)
    module, x = gb.as_module(model, vmap=vmap), torch.randn(2, 3, 3)
    if vmap is None:
        with pytest.raises(gb.BridgeError, match="Pass vmap=True"):
            module(x)
        close(module(longer := torch.randn(2, 4, 3)), jax.vmap(model)(longer.numpy()))
    else:
        module = pickle.loads(pickle.dumps(module))
        close(module(x), (jax.vmap(model) if vmap else model)(x.numpy()))


@pytest.mark.parametrize("batch", [2, 3])
def test_an_equinox_model_of_a_sequence_as_long_as_it_is_wide_is_mapped(batch):
    module, x = gb.as_module(Tokenwise(eqx.nn.Linear(3, 3, key=KEY))), torch.randn(batch, 3, 3)
    expected = x @ module.layer.weight.T + module.layer.bias
    close(module(x), expected), close(module(x[0]), expected[0])


def test_an_equinox_model_of_a_batch_runs_as_written():
    close(gb.as_module(eqx.nn.Lambda(lambda x: x - x.mean(0)))(BATCH), X - X.mean(0))


def test_an_equinox_call_that_can_be_read_in_two_ways_raises():
    weights = jnp.arange(3.0)
    scale = gb.as_module(eqx.nn.Lambda(lambda x: weights * x))
    mask = gb.as_module(eqx.nn.Lambda(lambda pair: (pair[0] * pair[1]) @ weights))
    grid = gb.as_module(eqx.nn.Lambda(lambda x: jnp.eye(3) * x))
    row, square = BATCH[0], BATCH[:3]
    for module, x in (scale, row), (mask, [square, row]), (grid, square):
        with pytest.raises(gb.BridgeError, match="both as they are and as a batch"):
            module(x)
    close(scale(row[None]), X[:1] * weights), close(grid(square[None])[0], X[:3] * jnp.eye(3))
    close(mask([BATCH, row]), (X * X[0]) @ weights)


def test_an_equinox_state_may_stand_anywhere_among_arguments_and_results():
    class Normed(eqx.Module):
        norm: eqx.nn.BatchNorm

        def __call__(self, x, state, shift):
            normed, state = self.norm(x, state)
            return x + shift, state, normed

    class Reader(Normed):
        def __call__(self, x, state):
            return x + state.get(self.norm.ema_first_time_index)

    module = gb.as_module(Normed(eqx.nn.BatchNorm(3, "batch", mode="ema")))
    shifted, normed = module(BATCH, 2 * BATCH)
    close(shifted, 3 * X), close(normed, (X - X.mean(0)) / X.std(0), 1e-3)
    close(module.get_buffer("norm.ema_state_index.0"), X.mean(0))
    close(gb.as_module(Reader(eqx.nn.BatchNorm(3, "batch", mode="ema")))(BATCH[:2]), X[:2] + 1)


def test_an_equinox_model_may_bring_its_initial_state():
    module = gb.as_module(eqx.nn.BatchNorm(3, "batch", mode="ema"))
    module(BATCH)
    model, state = module.unwrap()
    close(state.get(model.ema_state_index)[0], X.mean(0))


def test_eval_reaches_linen_layers_whose_flags_are_fixed():
    model = nn.Sequential([nn.BatchNorm(False, epsilon=0), nn.Dropout(0.5, deterministic=False)])
    close(gb.as_module(model, model.init(KEY, X)).eval()(BATCH), X)


def test_the_callers_flag_wins_and_other_methods_can_be_called():
    class Coder(nn.Module):
        def __call__(self, x, train=False, power=1):
            return x ** int(power) * (2 if train else 1)

        def encode(self, x, name, training):
            return {name: -x if training else x}

    module = gb.as_module(Coder(), {})
    close(module(BATCH), 2 * X), close(module(BATCH, False, 2), X**2)
    close(module.eval()(BATCH, train=True), 2 * X)
    for method in "encode", Coder.encode, Coder().encode:
        close(module(BATCH, "code", method=method)["code"], X)


@each_kind
def test_a_method_that_is_bound_to_a_layer_runs_on_that_layer(kind):
    if kind == "linen":
        model = nn.Sequential([nn.Dense(3), nn.Sequential([nn.Dense(2)])])
        module = gb.as_module(model, model.init(KEY, X))
    elif kind == "nnx":
        first, last = (nnx.Linear(3, n, rngs=nnx.Rngs(0)) for n in (3, 2))
        module = gb.as_module(model := nnx.Sequential(first, nnx.Sequential(last)))
    else:
        first, last = (eqx.nn.Linear(3, n, key=KEY) for n in (3, 2))
        module = gb.as_module(model := eqx.nn.Sequential([first, eqx.nn.Sequential([last])]))
    kernel, bias = sorted(list(module.parameters())[2:], key=lambda x: -x.ndim)
    kernel.data.mul_(2)  # so that the original model would give another result
    expected = BATCH @ (kernel.T if kind == "equinox" else kernel) + bias
    for method in model.layers[1].__call__, model.layers[1], "layers.1.layers.0":
        close(module(BATCH, method=method), expected)
    with pytest.raises(gb.BridgeError, match="has no one place in this Sequential"):
        module(BATCH, method=copy.copy(model.layers[1]).__call__)


@pytest.mark.parametrize("kind", ["nnx", "equinox"])
def test_a_model_keeps_the_mode_that_it_came_in(kind):
    built = gb.as_module(*build(kind, 0.5)).eval().unwrap()
    module = gb.as_module(built) if kind == "nnx" else gb.as_module(*built)
    assert not module.training
    module.train()
    assert not torch.equal(module(BATCH), module(BATCH))


class NnxHalfFrozen(nnx.Module):
    def __init__(self):
        self.off = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))
        self.on = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, deterministic=None):
        return self.off(x, deterministic=deterministic), self.on(x, deterministic=deterministic)


class LinenHalfFrozen(nn.Module):
    inference: bool = True
    deterministic: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5)(x, self.inference), nn.Dropout(0.5)(x, self.deterministic)


class EquinoxHalfFrozen(eqx.Module):
    layers: tuple = (eqx.nn.Dropout(inference=True), eqx.nn.Dropout())

    def __call__(self, x, key, inference=None):
        return [layer(x, key=key, inference=inference) for layer in self.layers]


@pytest.mark.parametrize("cls", [NnxHalfFrozen, LinenHalfFrozen, EquinoxHalfFrozen])
def test_a_layer_that_came_in_eval_mode_among_others_stays_there(cls):
    module = gb.as_module(cls(), {} if cls is LinenHalfFrozen else None).train()
    off, on = module(BATCH)
    assert torch.equal(off, BATCH) and not torch.equal(on, BATCH)
    assert torch.equal(module.eval()(BATCH)[1], BATCH)


def test_equal_tuples_of_other_types_are_other_programs():
    class Typed(nnx.Module):
        def __call__(self, x, options):
            return x * isinstance(options[0], float)

    module = gb.as_module(Typed())
    close(module(BATCH, (1,)), 0 * X), close(module(BATCH, (1.0,)), X)


def test_names_that_torch_has_taken_and_shared_parameters():
    class Odd(nnx.Module):
        def __init__(self):
            self.to = self.type = nnx.Param(jnp.ones(3))
            self.forward = nnx.Param(jnp.ones(3))

        def __call__(self, x):
            return x * self.to[...] * self.type[...] + self.forward[...]

    module = gb.as_module(Odd())
    module(BATCH).sum().backward()
    assert list(module.state_dict()) == ["forward_", "to_"]
    close(module.to_.grad, 2 * X.sum(0))


def test_misuse():
    class Drifting(nnx.Linear):
        def __call__(self, x):
            self.bias[...] += 1
            return x

    model, variables = build("linen")
    mixed = gb.as_module(model, variables)
    mixed.norm.eval()
    for message, call in {
        "norm is not in the mode": lambda: mixed(BATCH),
        "Use gb.wrap": lambda: gb.as_module(jnp.tanh),
        "gb.wrap_module for a torch": lambda: gb.as_module(torch.nn.Tanh()),
        "gb.as_module for a Flax": lambda: gb.wrap_module(model),
        "model.init returned": lambda: gb.as_module(model),
        "by collection": lambda: gb.as_module(model, variables["params"]),
        "is for an Equinox model": lambda: gb.as_module(model, variables, vmap=True),
        "model alone": lambda: gb.as_module(*build("nnx"), variables),
        "make_with_state": lambda: gb.as_module(build("equinox")[0]),
        "parameter bias": lambda: gb.as_module(Drifting(3, 3, rngs=nnx.Rngs(0)))(BATCH),
    }.items():
        with pytest.raises(gb.BridgeError, match=message):
            call()


@pytest.mark.parametrize("link", [lambda layer: layer.attend, lambda layer: lambda x: layer(x)])
def test_an_nnx_function_that_holds_a_layer_raises(link):
    layer = nnx.Embed(3, 3, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"layers\.1 is a closure or a bound method"):
        gb.as_module(nnx.Sequential(layer, link(layer)))
