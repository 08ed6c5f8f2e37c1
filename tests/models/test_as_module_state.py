"""`as_module` carries a model's state from call to call with its gradient, or raises."""

import copy
import pickle
import types
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_models
import pytest
import torch
from flax import nnx, struct
from libraries import close
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import gradbridge as gb

ONE = torch.ones(1)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """All modules share their forward's code, which the compiler skips once it has given up."""
    yield
    torch.compiler.reset()


class NnxCell(nnx.Module):
    def __init__(self, rule=None):
        self.weight, self.hidden = nnx.Param(jnp.full(1, 2.0)), nnx.Variable(jnp.ones(1))
        self.rule, self.calls, self.notes = rule, 0, types.SimpleNamespace(calls=0)

    def __call__(self, x):
        self.hidden.set_value(self.hidden[...] * self.weight[...] * x)
        return self.hidden[...] if self.rule is None else self.rule(self, x)


class LinenCell(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = self.variable("memory", "hidden", jnp.ones, 1)
        weight = self.param("weight", lambda _: jnp.full(1, 2.0))
        if not self.is_initializing():
            hidden.value *= weight * x
        return hidden.value


class EquinoxCell(eqx.Module):
    weight: jax.Array
    hidden: eqx.nn.StateIndex

    def __init__(self):
        self.weight, self.hidden = jnp.full(1, 2.0), eqx.nn.StateIndex(jnp.ones(1))

    def __call__(self, x, state):
        new = state.get(self.hidden) * self.weight * x.mean()
        return new, state.set(self.hidden, new)


CELLS = {
    "nnx": lambda: gb.as_module(NnxCell()),
    "linen": lambda: gb.as_module(LinenCell(), LinenCell().init(jax.random.key(0), jnp.ones(1))),
    "equinox": lambda: gb.as_module(EquinoxCell()),
}


@pytest.mark.parametrize("kind", CELLS)
def test_a_gradient_flows_through_state_until_a_backward_ends_the_step(kind):
    module = CELLS[kind]()
    for start in 1, 8:
        module.zero_grad()
        module(ONE), module(ONE)
        module(ONE).sum().backward()  # start * weight ** 3
        assert module.weight.grad == start * 12 and module.hidden == start * 8
    assert copy.deepcopy(module).hidden == 64


def test_a_retained_graph_goes_on_and_the_first_state_has_a_gradient():
    module = CELLS["nnx"]()
    module.hidden = first = torch.ones(1, requires_grad=True)
    module(ONE).sum().backward(retain_graph=True)
    module(ONE).sum().backward()
    assert module.weight.grad == 1 + 4 and first.grad == 2 + 4


def test_a_tensor_that_resets_the_state_is_not_written():
    module, start = CELLS["nnx"](), torch.ones(1)
    with torch.no_grad():
        for _ in range(2):
            module.hidden = start
            assert module(ONE) == 2


def test_loading_the_state_cuts_it_from_earlier_calls():
    module = CELLS["nnx"]()
    module(ONE)
    module.load_state_dict({"hidden": torch.full((1,), 5.0)}, strict=False)
    module(ONE).sum().backward()
    assert module.weight.grad == 5


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_torchs_checkpoint_raises_for_state_but_not_for_statistics(use_reentrant):
    x = torch.ones(1, requires_grad=True)
    with pytest.raises(gb.BridgeError, match="changed its state hidden inside"):
        checkpoint(CELLS["nnx"](), x, use_reentrant=use_reentrant)
    module = gb.as_module(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
    checkpoint(module, x[None], use_reentrant=use_reentrant).sum().backward()
    assert module.bias.grad == 1


@pytest.mark.parametrize("start", [None, (), (jnp.ones(1),), [jnp.ones(1)]], ids=str)
def test_a_linen_variable_that_grows_raises(start):
    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, x):
            carry = self.variable("memory", "carry", lambda: None)
            carry.value = (*(carry.value or ()), x)
            return x

    with pytest.raises(gb.BridgeError, match="made the new variable carry"):
        gb.as_module(Recurrent(), {"memory": {"carry": start}})(ONE)


def test_what_linen_sows_is_dropped_unless_it_is_reduced():
    class Sowing(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            self.sow("losses", "each", x)
            self.sow("losses", "total", x, reduce_fn=jnp.add, init_fn=lambda: 0)
            return 2 * x, None

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.remat(Sowing)(name="first")(x)[0]
            return nn.scan(Sowing, {"losses": 0}, length=2)(name="rest")(x, None)[0]

    module = gb.as_module(Outer(), Outer().init(jax.random.key(0), jnp.ones(1)))
    assert module(ONE) == module(ONE) == 8
    sown = module.unwrap()[1]["losses"]["first"]
    assert len(sown["each"]) == 1 and sown["total"] == 3


@pytest.mark.parametrize("kind", ["nnx", "linen", "equinox"])
def test_statistics_have_no_graph_and_stay_in_place(kind):
    module = gb.as_module(*jax_models.build(kind))
    before = list(module.buffers())
    module(torch.tensor(jax_models.X))
    assert all(
        x is y and not x.requires_grad for x, y in zip(module.buffers(), before, strict=True)
    )


def normed(kind):
    """A module with a BatchNorm, and the same in JAX as a function of its batches and modes."""
    if kind == "nnx":
        model = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))

        def plain(batches, modes):
            own = nnx.clone(model)
            return [own(x, use_running_average=not m) for x, m in zip(batches, modes, strict=True)]

        return gb.as_module(model), plain
    if kind == "linen":
        model = nn.BatchNorm(momentum=0.5)
        start = model.init(jax.random.key(0), jnp.ones((2, 3)), False)

        def plain(batches, modes):
            variables, outs = start, []
            for x, training in zip(batches, modes, strict=True):
                out, new = model.apply(variables, x, not training, mutable="batch_stats")
                variables, outs = variables | new, [*outs, out]
            return outs

        return gb.as_module(model, start), plain
    model, start = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", momentum=0.5, mode="ema")

    def plain(batches, modes):
        state, outs = jax.tree.map(lambda x: x, start), []
        for x, training in zip(batches, modes, strict=True):
            layer = eqx.nn.inference_mode(model, not training)
            out, state = jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)
            outs.append(out)
        return outs

    return gb.as_module(model, start), plain


@pytest.mark.parametrize("kind", ["nnx", "linen", "equinox"])
def test_statistics_carry_a_gradient_between_calls_as_in_jax(kind):
    (module, plain), modes = normed(kind), (True, True, False)
    batches = torch.tensor(jax_models.X).view(3, 2, 3)
    expected = jax.jit(jax.grad(lambda x: sum((y**3).sum() for y in plain(x, modes))))(
        batches.numpy()
    )

    def loss(batches, buffers):
        pairs = zip(batches, modes, strict=True)
        return sum((functional_call(module.train(m), buffers, x) ** 3).sum() for x, m in pairs)

    close(
        torch.func.grad(loss)(batches, copy.deepcopy(dict(module.named_buffers()))), expected, 1e-3
    )
    leaves = [x.clone().requires_grad_() for x in batches]
    outs = [module.train(training)(x) for x, training in zip(leaves, modes, strict=True)]
    for out in outs:  # each frees its own graph
        (out**3).sum().backward()
    close(found := torch.stack([x.grad for x in leaves]), expected, 1e-3)
    module(leaves[2]).sum().backward()  # a new step, which starts from constants
    close(leaves[0].grad, found[0], 0)


def compiled(fn):
    return torch.compile(fn, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("which", ["update", "read", "each", "both in one graph"])
def test_a_gradient_through_statistics_raises_if_either_call_is_compiled(which):
    (module, plain), x = normed("linen"), torch.tensor(jax_models.X, requires_grad=True)

    def update(x):
        return module(x, use_running_average=False)

    def read(x):
        return module(x, use_running_average=True)

    def both(x):
        return update(x), read(x)

    update = compiled(update) if which in ("update", "each") else update
    read = compiled(read) if which in ("read", "each") else read
    both = compiled(both) if which == "both in one graph" else both
    (update(x) ** 3).sum().backward()
    close(x.grad, jax.grad(lambda x: (plain([x], [True])[0] ** 3).sum())(jax_models.X), 1e-3)
    for _ in range(2):  # after a backward, or after loading them, they are constants
        slope = (module.var + 1e-5).rsqrt().expand_as(x)
        close(torch.autograd.grad(read(x).sum(), x)[0], slope, 1e-4)
        with pytest.raises(gb.BridgeError, match="cannot carry it from one call to the other"):
            both(x)
        with torch.no_grad():
            read(x)
        module.load_state_dict(module.state_dict())


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_that_gradient_also_raises_through_an_output_that_breaks_the_graph():
    @struct.dataclass
    class Output:
        value: jax.Array

    class Boxed(nn.Module):
        @nn.compact
        def __call__(self, x, train=True):
            return Output(nn.BatchNorm(not train)(x))

    module = gb.as_module(Boxed(), Boxed().init(jax.random.key(0), jax_models.X))
    run, x = torch.compile(module, backend="eager"), torch.tensor(jax_models.X, requires_grad=True)
    run(x).value.sum().backward()
    run(x, train=False).value.sum().backward()
    run(x)
    with pytest.raises(gb.BridgeError, match="cannot carry it"):
        run(x, train=False)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_compiled_transform_carries_that_gradient_or_raises():
    (module, plain), x = normed("linen"), torch.tensor(jax_models.X)

    def loss(x, buffers):
        outs = [functional_call(module, buffers, x, {"use_running_average": m}) for m in modes]
        return (outs[1] ** 3).sum()

    modes, buffers = (False, True), copy.deepcopy(dict(module.named_buffers()))
    expected = jax.grad(lambda x: (plain([x, x], [True, False])[1] ** 3).sum())(jax_models.X)
    close(torch.compile(torch.func.grad(loss), backend="aot_eager")(x, buffers), expected, 1e-3)
    mapped = compiled(torch.func.vmap(module.eval(), randomness="same"))
    close(mapped(x), x, 1e-4)
    module(x.clone().requires_grad_(), use_running_average=False)
    with pytest.raises(gb.BridgeError, match="cannot carry it"):
        mapped(x)


def test_a_compiled_call_without_tracked_inputs_raises_for_statistics_with_a_gradient():
    module, x = normed("linen")[0].requires_grad_(False), torch.tensor(jax_models.X)
    later = compiled(lambda x: module(x, use_running_average=True))
    later(x)
    module(x.clone().requires_grad_())
    with pytest.raises(gb.BridgeError, match="cannot carry it"):
        later(x)


def test_a_compiled_read_raises_though_the_same_read_came_before_the_update():
    module, x = normed("linen")[0].requires_grad_(False), torch.tensor(jax_models.X)

    def calls(x, tracked):
        pairs = (x, True), (tracked, False), (x, True)
        return [module(each, use_running_average=reads) for each, reads in pairs]

    with pytest.raises(gb.BridgeError, match="cannot carry it"):
        compiled(calls)(x, x.clone().requires_grad_())


def test_a_compiled_update_without_tracked_inputs_raises_only_once_it_is_read():
    (module, plain), x = normed("linen"), torch.tensor(jax_models.X, requires_grad=True)
    module.requires_grad_(False)
    update = compiled(lambda x: module(x))
    ((update(x) + update(x.detach())) ** 3).sum().backward()
    out = plain([jax_models.X], [True])[0]
    expected = jax.grad(lambda x: ((plain([x], [True])[0] + out) ** 3).sum())(jax_models.X)
    close(x.grad, expected, 1e-3)
    module(x)
    update(x.detach())
    with pytest.raises(gb.BridgeError, match="cannot carry it"):
        module.eval()(x).sum().backward()


@pytest.mark.parametrize(("kind", "calls"), [("equinox", 1), ("linen", 2)])
def test_a_backward_that_inductor_compiles_reads_the_statistics_of_its_forward(kind, calls):
    (module, plain), x = normed(kind), torch.tensor(jax_models.X, requires_grad=True)
    run = torch.compile(lambda x: module(x), fullgraph=True)
    sum((run(x) ** 3).sum() for _ in range(calls)).backward()
    expected = jax.grad(lambda x: sum((y**3).sum() for y in plain([x] * calls, [True] * calls)))
    close(x.grad, expected(jax_models.X), 1e-3)


def test_compiled_calls_may_read_statistics_whose_layer_stops_their_gradient():
    (module, plain), x = normed("nnx"), torch.tensor(jax_models.X, requires_grad=True)
    both = compiled(lambda x: [module(x, use_running_average=each) for each in (False, True)])
    (both(x)[1] ** 3).sum().backward()
    expected = jax.grad(lambda x: (plain([x, x], [True, False])[1] ** 3).sum())(jax_models.X)
    close(x.grad, expected, 1e-3)


def test_a_second_derivative_through_statistics():
    (module, plain), x = normed("linen"), torch.tensor(jax_models.X, requires_grad=True)
    first = jax.grad(lambda x: (plain([x, jnp.ones((1, 3))], [True, False])[1] ** 2).sum())
    module(x)
    loss = module.eval()(torch.ones(1, 3)).square().sum()
    torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()
    close(x.grad, jax.jit(jax.grad(lambda x: (first(x) ** 2).sum()))(jax_models.X), 1e-3)
    assert x.grad.all()


@pytest.mark.parametrize("kind", ["linen", "equinox"])
@pytest.mark.parametrize("dtypes", [[torch.float64], [torch.float64, torch.float32]])
def test_a_cast_between_calls_keeps_the_gradient_of_statistics(kind, dtypes):
    (module, plain), x = normed(kind), torch.tensor(jax_models.X, requires_grad=True)
    owner, ones = torch.nn.Sequential(module), torch.ones(jax_models.X.shape)
    owner(x)
    for dtype in dtypes:
        owner.to(dtype)
    owner.eval()(ones).square().sum().backward()
    expected = jax.grad(lambda x: (plain([x, ones.numpy()], [True, False])[1] ** 2).sum())
    close(x.grad, expected(jax_models.X), 1e-3)
    assert x.grad.any()


@pytest.mark.parametrize("loaded_from", [None, "this release", "0.2.0"])
def test_a_cast_of_one_layer_keeps_that_gradient_too(loaded_from):
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x, train=True):
            return nn.BatchNorm(not train, momentum=0.5, name="norm")(x)

    module = gb.as_module(Outer(), Outer().init(jax.random.key(0), jax_models.X))
    if loaded_from == "0.2.0":  # which stored each layer as a bare module
        module.norm.__class__ = torch.nn.Module
    module = pickle.loads(pickle.dumps(module)) if loaded_from else module
    x, ones = torch.tensor(jax_models.X, requires_grad=True), torch.ones(jax_models.X.shape)
    module(x)
    module.norm.double()
    module(ones, train=False).square().sum().backward()
    plain = normed("linen")[1]
    expected = jax.grad(lambda x: (plain([x, ones.numpy()], [True, False])[1] ** 2).sum())
    close(x.grad, expected(jax_models.X), 1e-3)


def test_a_module_whose_statistics_have_a_gradient_can_be_cast_for_inference():
    (module, plain), x = normed("linen"), torch.tensor(jax_models.X, requires_grad=True)
    module(x)
    with torch.inference_mode():
        close(module.double().eval()(x), plain([jax_models.X] * 2, [True, False])[1], 1e-4)


def test_statistics_that_are_set_stepped_past_or_too_old_pass_no_gradient_on():
    module, x = normed("linen")[0], torch.tensor(jax_models.X, requires_grad=True)
    for cut in lambda: module.scale.mul_(2), lambda: module.load_state_dict(module.state_dict()):
        module.train()(x)
        with torch.no_grad():
            cut()
        module.eval()(x.detach()).sum().backward()
        assert x.grad is None
    for _ in range(65):
        module.train()(x)
    with pytest.raises(gb.BridgeError, match="over 64 calls"):
        module.eval()(x)
    with torch.no_grad():
        module(x)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_statistics_keep_no_argument_past_backward(is_tracked):
    module, x = normed("linen")[0], torch.ones(2, 3, requires_grad=is_tracked)
    module(torch.ones(2, 3, requires_grad=True))
    module(x).sum().backward()
    x = weakref.ref(x)
    assert x() is None


def test_torchs_checkpoint_raises_for_statistics_that_the_output_reads():
    with pytest.raises(gb.BridgeError, match="changed its state ema_"):
        checkpoint(normed("equinox")[0], torch.tensor(jax_models.X), use_reentrant=False)


def test_numbers_keys_and_growing_arrays_in_variables_are_carried():
    class Sampler(nnx.Module):
        def __init__(self):
            self.calls, self.key = nnx.Variable(0), nnx.Variable(jax.random.key(3))
            self.seen = nnx.Cache(jnp.zeros(0))

        def __call__(self, x):
            self.calls.set_value(self.calls.get_value() + 0.5)
            self.key.set_value(jax.random.split(self.key.get_value())[0])
            self.seen.set_value(jnp.append(self.seen[...], x))
            self.features = nnx.Intermediate(x)
            return (
                jax.random.normal(self.key.get_value())
                + self.calls.get_value() * self.seen[...].sum()
            )

    model = Sampler()
    module = gb.as_module(model)
    module.load_state_dict({"seen": torch.zeros(0)})  # as the first releases wrote it
    for _ in range(2):
        close(module(ONE), model(jnp.ones(1)))
    assert module.unwrap().key.get_value() == model.key.get_value()


def counts(self, x):
    self.calls += 1
    return x


def counts_in_an_object(self, x):
    self.notes.calls += 1
    return x


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (counts, "changed its attribute calls"),
        (counts_in_an_object, "changed a static object"),
        (lambda self, x: setattr(self, "late", nnx.Variable(x)), "made the new variable late"),
        (lambda self, x: delattr(self, "hidden"), "removed its variable hidden"),
    ],
)
def test_state_that_cannot_be_carried_raises(rule, message):
    model = NnxCell(rule)
    with pytest.raises(gb.BridgeError, match=message):
        gb.as_module(model)(ONE)
    assert model.calls == model.notes.calls == 0


def test_an_equinox_model_that_changes_its_own_dict_raises():
    class Counting(eqx.Module):
        counts: dict

        def __call__(self, x):
            self.counts["calls"] += 1
            return x

    with pytest.raises(gb.BridgeError, match=r"changed its attribute counts\.calls"):
        gb.as_module(Counting({"calls": 0}))(ONE)


def test_layers_under_nnxs_own_transformations_are_no_change():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: nnx.Linear(1, 1, rngs=nnx.Rngs(key)))(
                jax.random.split(jax.random.key(0))
            )
            self.norm, self.sizes = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), [1, (2, 3)]

        def __call__(self, x):
            x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)
            return nnx.remat(lambda self, x: self.norm(x))(self, x)

    x = torch.tensor([[1.0], [3.0]])
    module, expected = gb.as_module(Stack()), Stack()(jnp.asarray(x))
    close(module(x), expected, 1e-4)
    close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), expected, 1e-4)
