"""`wrap_module` carries a module's state from call to call with its gradient, or raises."""

import collections
import dataclasses
import enum
import pickle
import types

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from libraries import close
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import gradbridge as gb

STEPS = np.array([[1.0, -2.0], [0.5, 3.0], [2.0, 1.0]], "float32")


@dataclasses.dataclass(slots=True)
class Slotted:
    total: object


class Stateful(nn.Module):
    """Adds up what its rules return. Each has some state of its own."""

    ticks = 0

    def __init__(self, *rules):
        super().__init__()
        self.rules, self.weight = rules, nn.Parameter(torch.tensor([0.5, -1.5]))
        for name in ("assigned", "written", "replaced", "pointer", "target"):
            self.register_buffer(name, torch.ones(2))
        self.register_buffer("late", None)
        self.register_buffer("twin", self.replaced)
        self.head, self.original = self.written[:1], self.replaced
        self.hidden, self.mean, self.total = torch.zeros(2), torch.zeros(2), torch.zeros(2)
        self.pair, self.heat, self.started = None, 0.1, False
        self.counts, self.history = {"calls": 0, "name": "kept"}, []
        self.window = collections.deque([torch.ones(2)], maxlen=2)
        self.memory, self.by_size = types.SimpleNamespace(last=torch.ones(2)), {}
        self.slotted, self.totals = Slotted(torch.ones(2)), (self.total,)
        if writes_one_of_two_overlapping_windows in rules:
            line = torch.arange(5.0)
            self.register_buffer("left", line[:3]), self.register_buffer("right", line[2:])
            self.across = line[1::2]

    def forward(self, x):
        return sum(rule(self, self.weight * x) for rule in self.rules)


def assigns_a_buffer(self, x):
    self.assigned = self.assigned.tanh() + x
    return self.assigned


def writes_a_buffer_that_has_a_view(self, x):
    self.written += x
    return self.written * 2 + self.head


def replaces_a_buffer_that_has_other_names(self, x):
    self.replaced = self.replaced * x
    return self.replaced + self.twin + self.original


def fills_a_buffer(self, x):
    self.late = x if self.late is None else self.late * x
    return self.late


def assigns_a_tensor(self, x):
    self.hidden = (self.hidden + x).tanh()
    return self.hidden


def writes_a_tensor_that_is_also_in_a_tuple(self, x):
    self.total += x
    return self.totals[0] * 2


def writes_through_data(self, x):
    self.mean.data.add_(1).mul_(0.5)
    return x - self.mean


def keeps_a_tuple(self, x):
    first, second = self.pair or (x, x)
    self.pair = second * x, first + x
    return self.pair[0]


def counts(self, x):
    self.counts["calls"] += 1
    self.ticks += 2
    assert type(self.ticks) is int
    return x * self.counts["calls"] * self.ticks


def warms_up(self, x):
    self.heat += 1e-9  # which float32 would not notice
    return x * ((self.heat - 0.1) * 1e9 if self.heat else 1)


def starts_from_its_first_input(self, x):
    if not self.started:
        self.started, self.first = True, x
    return x * getattr(self, "first", x)


def appends(self, x):
    self.history.append(x)
    self.window.append(x * x)
    return sum(self.history) * sum(self.window)


def fills_objects(self, x):
    self.memory.last, self.slotted.total = self.memory.last * x, self.slotted.total + x
    self.by_size[2] = self.by_size.get(2, 1) * x
    return self.memory.last + self.slotted.total + self.by_size[2]


def keeps_a_distribution(self, x):
    before = self.normal.loc if hasattr(self, "normal") else 1
    self.normal = torch.distributions.Normal(x * before, x.exp(), validate_args=False)
    return self.normal.loc


def keeps_one_tensor_at_three_places(self, x):
    if not hasattr(self, "one"):
        self.one = self.assigned = x * 1
        self.listed = [self.one]
    self.one.add_(x)
    return self.listed[0] * 2 + self.assigned * (self.one is self.listed[0])


def keeps_views_and_a_detached_alias(self, x):
    if not hasattr(self, "grid"):
        self.grid = torch.stack([x, 2 * x])
        self.column, self.constant, self.start = self.grid[:, 1], self.grid.detach()[0], self.mean
    self.column += x
    self.start += 1
    return self.grid.sum(0) + self.constant + self.mean


def points_a_buffer_at_anothers_memory(self, x):
    if self.target.sum() == 2:
        self.pointer.data = self.target.data
    self.target += 1
    return x * self.pointer.clone()  # or torch itself would save memory that changes


def writes_one_of_two_overlapping_windows(self, x):
    self.left[1:] += x
    return self.right[:2] * 2 + self.across


RULES = [
    *(assigns_a_buffer, writes_a_buffer_that_has_a_view, replaces_a_buffer_that_has_other_names),
    *(fills_a_buffer, assigns_a_tensor, writes_a_tensor_that_is_also_in_a_tuple, keeps_a_tuple),
    *(writes_through_data, counts, warms_up, starts_from_its_first_input, appends, fills_objects),
    *(keeps_a_distribution, keeps_one_tensor_at_three_places, keeps_views_and_a_detached_alias),
    *(writes_one_of_two_overlapping_windows, points_a_buffer_at_anothers_memory),
]


def check_against_torch(module, host, **options):
    """Three calls in one loss have the value and the gradient that the module itself gives."""
    library = host.partition(".")[0]
    apply, params, buffers = gb.wrap_module(module, library, **options)

    def loss(params):
        state, total = buffers, 0
        for x in STEPS:
            out, state = apply(params, state, gb.convert(x, library))
            total = total + out.sum()
        return total

    if library == "torch":
        value = loss({name: each.requires_grad_() for name, each in params.items()})
        slope = torch.autograd.grad(value, params["weight"])[0]
    else:
        run = (jax if library == "jax" else gb).value_and_grad(loss)
        value, slopes = (jax.jit(run) if host == "jax.jit" else run)(params)
        slope = slopes["weight"]
    expected = sum(module(torch.tensor(x)).sum() for x in STEPS)
    assert value.item() == pytest.approx(expected.item(), 1e-4)
    close(slope, torch.autograd.grad(expected, module.weight)[0], 1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_each_kind_of_state_is_carried_with_its_gradient(rule):
    needs_values = rule is points_a_buffer_at_anothers_memory  # a trace would not see that tie
    check_against_torch(Stateful(rule), "jax" if needs_values else "jax.jit")


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from(RULES), min_size=2, max_size=5), st.sampled_from(["torch", "numpy"])
)
def test_any_mixture_of_state(rules, host):
    check_against_torch(Stateful(*rules), host)


@pytest.mark.parametrize("host", ["jax", "numpy", "torch"])
def test_state_keeps_its_gradient_in_another_dtype(host):
    check_against_torch(Stateful(assigns_a_buffer, warms_up), host, dtype="float64")


def test_the_state_is_all_in_the_buffers_under_plain_names():
    apply, params, start = gb.wrap_module(Stateful(assigns_a_tensor, counts, appends, warms_up))
    first, buffers = apply(params, start, STEPS[0])
    names = {"hidden", "counts.calls", "ticks", "heat", "history[:]", "window[:]"}
    assert buffers.keys() - start.keys() == names
    assert (buffers["ticks"].item(), buffers["heat"].item()) == (2, 0.1 + 1e-9)
    second = apply(params, buffers, STEPS[0])[0]
    close(apply(params, start, STEPS[0])[0], first, 0)
    apply, buffers = pickle.loads(pickle.dumps([apply, buffers]))
    close(apply(params, buffers, STEPS[0])[0], second, 0)
    with pytest.raises(gb.BridgeError, match=r"unknown name 'nowhere\.hidden'"):
        apply(params, buffers | {"nowhere.hidden": jnp.ones(2)}, STEPS[0])


def test_replacing_one_place_of_a_shared_tensor_unties_it_as_in_torch():
    module = Stateful(keeps_one_tensor_at_three_places)
    apply, params, buffers = gb.wrap_module(module, "numpy")
    buffers = apply(params, buffers, STEPS[0])[1] | {"assigned": STEPS[2]}
    module(torch.tensor(STEPS[0]))
    module.assigned = torch.tensor(STEPS[2])
    for x in STEPS:
        out, buffers = apply(params, buffers, x)
        close(out, module(torch.tensor(x)))


class Renormed(nn.BatchNorm1d):
    def forward(self, x):
        self.running_mean = (self.running_mean + x) / 2
        return (x - self.running_mean) * self.weight


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(torch.stack([x, x * x, -x])).tanh()[0] * x


@pytest.mark.parametrize("layer", [Renormed(2), Activated(2), Activated(2).eval()], ids=str)
def test_the_statistics_of_a_norm_with_its_own_forward_have_the_gradient_of_torchs(layer):
    check_against_torch(layer, "jax.jit")


def test_the_statistics_of_a_norm_in_eval_mode_can_be_differentiated_for():
    apply, params, buffers = gb.wrap_module(nn.BatchNorm1d(2, eps=1e-9).eval(), "numpy")
    params["weight"] *= 3

    def loss(mean, var):
        return apply(params, buffers | {"running_mean": mean, "running_var": var}, STEPS)[0].sum()

    for_mean, for_var = gb.grad(loss, (0, 1))(np.ones(2, "float32"), np.full(2, 4, "float32"))
    close(for_mean, [-4.5] * 2), close(for_var, -3 / 16 * (STEPS - 1).sum(0))


def test_a_gradient_that_torchs_own_norm_would_lose_raises():
    module = Stateful(lambda self, x: setattr(self.norm, "running_mean", x) or x)
    module.norm = nn.BatchNorm1d(2)
    with pytest.raises(gb.BridgeError, match=r"gave norm\.running_mean a gradient"):
        check_against_torch(module, "numpy")


def test_a_scan_differentiates_through_state_and_past_statistics():
    frozen = nn.BatchNorm1d(2).eval()
    module = nn.Sequential(Stateful(assigns_a_tensor), nn.BatchNorm1d(2), frozen)
    apply, params, buffers = gb.wrap_module(module)
    batches = np.stack([STEPS, STEPS[::-1] * 2])

    def loss(params, hidden):
        def step(buffers, x):
            out, buffers = apply(params, buffers, x)
            return buffers, (out**3).sum()

        return jax.lax.scan(step, buffers | {"0.hidden": hidden}, batches)[1].sum()

    slopes, for_hidden = jax.grad(loss, (0, 1))(params, jnp.zeros((3, 2)))
    module[0].hidden = hidden = torch.zeros(3, 2, requires_grad=True)
    sum((module(torch.tensor(x)) ** 3).sum() for x in batches).backward()
    close(slopes["0.weight"], module[0].weight.grad, 1e-3), close(for_hidden, hidden.grad, 1e-3)


def test_a_buffer_has_a_gradient_of_its_own_also_under_vmap():
    apply, params, buffers = gb.wrap_module(Stateful(writes_a_buffer_that_has_a_view))
    slopes = jax.vmap(jax.grad(lambda b, x: apply(params, b, x)[0].sum()), (None, 0))(
        buffers, STEPS
    )
    close(slopes["written"], [[4, 2]] * 3)


def test_a_weight_that_torchs_hooks_compute_is_no_state():
    layer = prune.l1_unstructured(nn.Linear(2, 2), "weight", 0.5)
    apply, params, buffers = gb.wrap_module(layer)
    assert apply(params, buffers, STEPS)[1].keys() == {"weight_mask"}


def clamps_its_weight(self, x):
    self.weight.data.clamp_(-1, 1)
    return x


def halves_its_weight(self, x):
    self.weight.data = self.weight.data / 2
    return x


def writes_its_weight_through_numpy(self, x):
    self.weight.detach().numpy()[0] = 7
    return x


def writes_bits(self, x):
    self.bits += 1
    return x


def draws_from_its_own_generator(self, x):
    return x * self.generator.random()


def names_its_mode(self, x):
    gain = {None: 1, "warm": 2, "hot": 3}[getattr(self, "mode", None)]
    self.mode = "warm" if gain == 1 else "hot"
    self.counts[gain] = self.counts["name"]
    return gain * x


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_string_is_carried(transform):
    apply, params, buffers = gb.wrap_module(Stateful(names_its_mode))

    def loss(params, buffers):
        out, buffers = apply(params, buffers, STEPS[0])
        return out.sum(), buffers

    step = transform(jax.grad(loss, has_aux=True))
    for gain in 1, 2, 3:
        grads, buffers = step(params, pickle.loads(pickle.dumps(buffers)))
        close(grads["weight"], gain * STEPS[0])
    assert buffers["mode"].item() == "hot"


UNCARRIED = {
    "put a bytes in mode": lambda self, x: setattr(self, "mode", b"warm") or x,
    "deleted heat": lambda self, x: delattr(self, "heat") or x,
    "added the buffer new": lambda self, x: self.register_buffer("new", x) or x,
    "submodule extra": lambda self, x: self.add_module("extra", nn.Tanh()) or x,
    "changed the hooks": lambda self, x: self.register_forward_hook(lambda *_: None) and x,
    "another part of itself": lambda self, x: setattr(self, "pair", self.history) or x,
    "a view of one in pair": lambda self, x: setattr(self, "pair", self.weight[:1]) or x,
    "changed a ndarray": lambda self, x: self.table.fill(1) or x,
    "changed a Generator": draws_from_its_own_generator,
    "a Generator": lambda self, x: x * torch.rand(2, generator=self.torchs),
    "wrote to its parameter weight": clamps_its_weight,
    "parameter weight": halves_its_weight,
    "its parameter weight": writes_its_weight_through_numpy,
    "wrote to bits": writes_bits,
    "a list both in two": lambda self, x: vars(self).update(one=(both := [x]), two=both) or x,
}


@pytest.mark.parametrize("message", UNCARRIED)
def test_state_that_cannot_be_carried_raises(message):
    module = Stateful(UNCARRIED[message])
    module.table, module.generator = np.zeros(2), np.random.default_rng(0)
    module.torchs, module.bits = torch.Generator(), module.mean.view(torch.int32)
    apply, params, buffers = gb.wrap_module(module)
    for run in apply, jax.jit(apply):
        with pytest.raises(Exception, match=f"{message}.* in its forward"):
            jax.block_until_ready(run(params, buffers, STEPS[0]))
    close(params["weight"], [0.5, -1.5], 0)


@pytest.mark.parametrize(
    "rule", [clamps_its_weight, halves_its_weight, writes_its_weight_through_numpy]
)
def test_a_frozen_parameter_among_the_buffers_may_be_written(rule):
    module = Stateful(rule).requires_grad_(False)
    apply, params, buffers = gb.wrap_module(module, trainable_only=True)
    module(torch.ones(2))
    for run in apply, jax.jit(apply):
        close(run(params, buffers, STEPS[0])[1]["weight"], module.weight)


def test_a_trace_does_not_initialise_a_module_that_has_been():
    def normalises(self, x):
        if not self.is_ready:
            self.weight.data.div_(x.std()), self.is_ready.fill_(1)
        return x

    module = Stateful(normalises)
    module.register_buffer("is_ready", torch.tensor(0))
    module(torch.tensor(STEPS))
    check_against_torch(module, "jax.jit")


def test_a_trace_leaves_nothing_in_a_closure_and_each_call_reads_it_as_it_was():
    seen, settings = [], {"gain": 2}
    module = Stateful(lambda self, x: seen.append(x.detach()) or x * settings["gain"])
    apply, params, buffers = gb.wrap_module(module)
    close(jax.jit(apply)(params, buffers, STEPS[0])[0], [1, 6])
    assert [each.tolist() for each in seen] == [[0.5, 3]]

    def twice(x):
        first = apply(params, buffers, x)[0]
        settings["gain"] = 3
        return first + apply(params, buffers, x)[0]

    apply, params, buffers = gb.wrap_module(Stateful(lambda self, x: x * settings["gain"]))
    close(jax.jit(twice)(STEPS[0]), [2.5, 15])


def test_a_wrapped_layer_and_an_enum_are_what_they_were():
    mode = enum.Enum("Mode", "ON").ON
    module = Stateful(lambda self, x: self.run(x) * (self.mode is mode))
    module.layer, module.mode = Stateful(assigns_a_tensor), mode
    module.run = gb.wrap(module.layer, "torch")
    check_against_torch(module, "torch")


def test_a_view_of_a_parameter_inside_a_list_follows_it():
    module = Stateful(lambda self, x: x * self.views[0])
    module.views = [module.weight.detach()[1:]]
    apply, _, buffers = gb.wrap_module(module)
    close(apply({"weight": jnp.array([1.0, 3.0])}, buffers, jnp.ones(2))[0], [3, 9])


@pytest.mark.parametrize("transposed", [False, True])
def test_buffers_that_share_memory_see_each_others_writes(transposed):
    def writes_both(self, x):
        self.column.mul_(2), self.whole.add_(x)
        return self.column + 3 * self.whole[1] + self.echo

    module = Stateful(writes_both)
    whole = torch.arange(4.0).view(2, 2)
    module.register_buffer("column", whole[:, 0])
    module.register_buffer("whole", whole.T if transposed else whole)
    module.register_buffer("echo", module.weight.detach())
    check_against_torch(module, "jax.jit")


@pytest.mark.parametrize(
    "view", [lambda w: w, lambda w: w.T, lambda w: w[:, :2]], ids=["same", "transposed", "slice"]
)
def test_parameters_that_share_memory_train_as_in_torch(view):
    first = nn.Linear(3, 3, bias=False)
    second = nn.Linear(*view(first.weight).shape[::-1], bias=False)
    second.weight = nn.Parameter(view(first.weight.data))
    module, x = nn.Sequential(second, nn.Tanh(), first), torch.randn(4, second.in_features)
    apply, params, buffers = gb.wrap_module(module, "numpy")
    assert len(params) == 1
    slopes = gb.grad(lambda params: apply(params, buffers, x.numpy())[0].sum())(params)
    module(x).sum().backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    apply = pickle.loads(pickle.dumps(apply))
    stepped = {name: params[name] - 0.5 * slopes[name] for name in params}
    close(apply(stepped, buffers, x.numpy())[0], module(x), 1e-4)


def test_a_parameter_that_is_also_a_buffer_trains():
    module = Stateful(lambda self, x: x * self.again)
    module.register_buffer("again", module.weight)
    check_against_torch(module, "numpy")


def test_a_parameter_inside_a_buffer_raises():
    module = nn.Module()
    module.register_buffer("flat", torch.ones(4))
    module.weight = nn.Parameter(module.flat[:2])
    with pytest.raises(gb.BridgeError, match="weight lies in the memory of flat"):
        gb.wrap_module(module)


def test_a_parameter_that_is_only_read_through_numpy_is_not_written():
    check_against_torch(Stateful(lambda self, x: x * self.weight.detach().numpy().sum()), "numpy")


def test_a_parameter_that_overlaps_another_or_a_closure_raises():
    module, flat = nn.Module(), torch.ones(2, 4)
    module.first, module.second = nn.Parameter(flat[:, :2]), nn.Parameter(flat[:, 2:])
    assert len(gb.wrap_module(module)[1]) == 2  # they only interleave
    module.second = nn.Parameter(flat[:, 1:])
    with pytest.raises(gb.BridgeError, match="first shares memory with second"):
        gb.wrap_module(module)
    module.second, module.scale = None, lambda x: x * flat
    with pytest.raises(gb.BridgeError, match="first shares memory with a Tensor in a closure"):
        gb.wrap_module(module)


@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.Tensor.numpy])
def test_an_attribute_that_overlaps_a_parameter_raises_only_if_it_is_used(kind):
    def wrapped(rule):
        module, flat = Stateful(rule), torch.ones(3)
        module.weight, module.flat = nn.Parameter(flat[:2]), kind(flat)
        apply, *state = pickle.loads(cloudpickle.dumps(gb.wrap_module(module, "numpy")))
        return apply(*state, STEPS[0])[0]

    close(wrapped(lambda self, x: x), STEPS[0])
    for use in lambda x, y: x * y, lambda x, y: y.sum(), lambda x, y: x * (y == 0):
        with pytest.raises(gb.BridgeError, match="shares memory with the parameter weight"):
            wrapped(lambda self, x, use=use: use(x, self.flat))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_layer_raises():
    with pytest.raises(gb.BridgeError, match="scripted module"):
        gb.wrap_module(nn.Sequential(torch.jit.script(nn.Linear(1, 1))))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_raises_though_no_argument_needs_a_gradient():
    class Adapted(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    apply, params, buffers = gb.wrap_module(Adapted(2, 1))
    with pytest.raises(gb.BridgeError, match="use_reentrant=False"):
        jax.grad(lambda params: apply(params, buffers, STEPS)[0].sum())(params)


class Hooking(torch.nn.Module):
    """Doubles the first layer's output by a hook that lasts for one call."""

    def __init__(self, only_if_tracked):
        super().__init__()
        self.first, self.second = torch.nn.Tanh(), torch.nn.Tanh()
        self.only_if_tracked = only_if_tracked

    def forward(self, x):
        if self.only_if_tracked and not x.requires_grad:
            return x * 1
        with self.first.register_forward_hook(lambda _, __, out: 2 * out):
            return self.second(self.first(x))


def test_a_hook_that_a_staged_forward_adds_reaches_only_its_layer_or_raises():
    def slope(module):
        apply, params, buffers = gb.wrap_module(module)
        return jax.jit(jax.grad(lambda x: apply(params, buffers, x)[0]))(0.5).block_until_ready()

    close(slope(Hooking(False)), jax.grad(lambda x: jnp.tanh(2 * jnp.tanh(x)))(0.5))
    with pytest.raises(Exception, match="did not do when it was traced"):
        slope(Hooking(True))
