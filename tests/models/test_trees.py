"""Dataclasses, mappings and registered pytrees, wherever a tree is taken."""

import collections
import dataclasses
import functools
import types

import equinox as eqx
import flax.core
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulator_state
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from libraries import close

import gradbridge as gb


@dataclasses.dataclass
class Box:
    a: object
    note: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Doubling:
    a: object

    def __post_init__(self):
        object.__setattr__(self, "a", self.a * 2)


@flax.struct.dataclass
class Struct:
    a: object
    power: int = flax.struct.field(pytree_node=False, default=2)

    def __post_init__(self):
        assert not torch.is_tensor(self.a)


@jax.tree_util.register_pytree_node_class
class InJax:
    def __init__(self, a):
        self.a = a

    def tree_flatten(self):
        return (self.a,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class InTorch:
    def __init__(self, a):
        self.a = a


torch.utils._pytree.register_pytree_node(InTorch, lambda x: ([x.a], None), lambda x, _: InTorch(*x))


class Module(eqx.Module):
    a: object


class OwnDict(dict):
    def __init__(self, a):
        super().__init__(a=a)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __init__(self, a):
        super().__init__(a=a)
        self.a = a


class Halving(collections.namedtuple("Halving", "a")):
    __slots__ = ()

    def __new__(cls, a):
        return super().__new__(cls, a / 2)


class Listed(list):
    def __init__(self, a):
        super().__init__([a])

    a = property(lambda self: self[0])


class Stored(collections.abc.Mapping):
    def __init__(self, a):
        self._values = [a]

    def __getitem__(self, key):
        return {"a": self._values[0]}[key]

    def __iter__(self):
        return iter("a")

    def __len__(self):
        return 1


class Opaque:
    def __init__(self, a):
        self.a = a


NODES = {
    "dataclass": Box,
    "slots": lambda a: Doubling(a / 2),
    "equinox": Module,
    "in jax": InJax,
    "in torch": InTorch,
    "own dict": OwnDict,
    "mirrored": Mirrored,
    "namedtuple": lambda a: Halving(a * 2),
    "list": Listed,
    "mapping": Stored,
    "user dict": lambda a: collections.UserDict(a=a),
    "proxy": lambda a: types.MappingProxyType({"a": a}),
    "chain": lambda a: collections.ChainMap({}, {"a": a}),
    "frozen dict": lambda a: flax.core.FrozenDict(a=a),
}
each_node = pytest.mark.parametrize("make", NODES.values(), ids=NODES)
V = np.array([1.0, 2.0], "float32")


def inside(node):
    return node.a if hasattr(node, "a") else node["a"]


def tracked():
    return torch.tensor(V, requires_grad=True)


@each_node
def test_values_and_gradients_cross_in_their_own_type(make):
    node = make(V)
    moved = gb.convert(node, "torch")
    assert type(moved) is type(node) and torch.equal(inside(moved), torch.tensor(V))
    grads = gb.grad(lambda node: (inside(node) ** 2).sum())(node)
    assert type(grads) is type(node) and inside(grads).tolist() == [2, 4]
    _, pull = gb.vjp(lambda x: (x.sum(), make(x**2)), V)
    close(pull((np.float32(1), make(np.ones_like(V))))[0], [3, 5])

    bridge, x = gb.AutodiffBridge("torch", gb.Backend("numpy", dtype="float64")), tracked()
    back = bridge.from_target(bridge.into_target(make(x)), like=make(x))
    (inside(back) ** 2).sum().backward()
    assert inside(back).dtype == torch.float32 and x.grad.tolist() == [2, 4]


@each_node
@pytest.mark.parametrize("guest", ["numpy", "jax"])
def test_through_wrap(make, guest):
    out = gb.wrap(lambda node: make(inside(node) ** 2), guest)(make(x := tracked()))
    inside(out).sum().backward()
    assert type(out) is type(make(V)) and x.grad.tolist() == [2, 4]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([Box, InJax, InTorch, OwnDict, Mirrored, Stored]), max_size=5))
def test_any_nesting(layers):
    def core(tree):
        return functools.reduce(lambda node, _: inside(node), layers, tree[0])

    tree = [functools.reduce(lambda a, make: make(a), layers, V), "text"]
    close(core(gb.grad(lambda tree: (core(tree) ** 3).sum())(tree)), 3 * V**2)


def test_objects_under_a_jitting_host():
    f = gb.wrap(lambda box: Box(box.a.sin(), box.note), "torch")
    close(jax.jit(jax.grad(lambda x: f(Box(x, "text")).a.sum()))(V), np.cos(V))


def test_a_static_field_stays_static_and_compiles_anew():
    f = gb.wrap(jax.jit(lambda s: s.replace(a=s.a ** int(s.power))), "jax")
    for power in (2, 3):
        out = f(gb.convert(Struct(V, power), "torch"))
        assert out.power == power
        close(out.a, V**power)


def test_a_static_argument_of_a_jitted_guest_arrives_as_it_is():
    grid = dataclasses.make_dataclass("Grid", ["sizes"], eq=False)(np.array([2]))
    f = gb.wrap(jax.jit(lambda x, grid: x[: int(grid.sizes[0]) - 1], static_argnums=1), "jax")
    assert f(tracked(), grid).tolist() == [1]


def test_other_attributes_are_kept():
    state = gb.convert(torch.nn.BatchNorm1d(2).state_dict(), "numpy")
    assert state._metadata[""]["version"] == 2

    class Params(collections.defaultdict):
        pass

    params = Params(list, w=V)
    params.scale, params.mask = 3.0, V
    grads = gb.grad(lambda p: (p["w"] * p.scale).sum())(params)
    assert (grads["w"].tolist(), grads.scale, grads["new"]) == ([3, 3], 3, [])
    assert torch.is_tensor(gb.convert(params, "torch").mask)


def test_a_cached_property_is_computed_again():
    class Cached(Box):
        energy = functools.cached_property(lambda self: (self.a**2).sum())

    box = Cached(V)
    assert box.energy == 5
    close(gb.grad(lambda box: box.energy)(box).a, 2 * V)


def test_an_object_without_arrays_is_itself():
    config, cyclic = Box(1.0, [Box("text")]), Box([])
    cyclic.a.append(cyclic)
    moved = gb.convert(Box(V, (config, cyclic)), "torch")
    assert moved.note[0] is config and moved.note[1] is cyclic
    cyclic.note = V
    with pytest.raises(gb.BridgeError, match="contains itself"):
        gb.convert(cyclic, "torch")


@pytest.mark.parametrize(
    ("guest", "x", "constants"),
    [("jax", tracked(), V), ("jax", tracked(), jnp.asarray(V)), ("torch", jnp.asarray(V), V)],
)
def test_wrap_treats_an_object_of_constants_as_it_does_a_dict(guest, x, constants):
    seen = []
    f = gb.wrap(lambda x, node: seen.append(type(inside(node))) or x * inside(node), guest)
    assert type(f(x, Box(constants))) is type(f(x, {"a": constants})) is type(x)
    assert seen[0] is seen[1] is not np.ndarray


def test_the_containers_of_the_standard_library():
    tree = {2: collections.deque([V], 3), "b": collections.defaultdict(list, z=V, a=V), 1: (V,)}
    moved = gb.convert(tree, "torch")
    assert list(moved) == [2, "b", 1] and list(moved["b"]) == ["z", "a"]
    assert moved[2].maxlen == 3 and torch.is_tensor(moved[2][0]) and moved["b"]["new"] == []


def test_a_precision_bridge_casts_a_whole_model():
    half = gb.AutodiffBridge(gb.Backend("jax", dtype="f32"), gb.Backend("jax", dtype="bf16"))
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    assert half.into_target(model)(V.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    linear = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    grads = jax.grad(lambda m: half.into_target(m)(V.astype(jnp.bfloat16)).sum())(linear)
    assert grads.weight.dtype == jnp.float32 and grads.weight.tolist() == [[1, 2]]


def same_key(found, expected):
    assert found.dtype == expected.dtype and found == expected


def test_a_typed_key_makes_the_round_trip():
    key = jax.random.key(3, impl="rbg")
    same_key(gb.convert(gb.convert(Box(jnp.asarray(V), key), "torch"), "jax").note, key)
    close(gb.grad(lambda box: box.a.sum())(Box(V, key)).a, [1, 1])

    def step(state):
        return Module((state.a[0] ** 2, jax.random.fold_in(state.a[1], 1)))

    for fn in (step, jax.jit(step)):
        out = gb.wrap(fn, "jax")(Module((x := tracked(), key)))
        out.a[0].sum().backward()
        same_key(out.a[1], jax.random.fold_in(key, 1))
        assert x.grad.tolist() == [2, 4]
    carry = gb.wrap(lambda x, key: (x * 2, key), "torch")
    for fn in (carry, jax.jit(carry)):
        same_key(fn(jnp.asarray(V), key)[1], key)


def test_errors_name_the_leafs_path():
    with pytest.raises(gb.BridgeError, match=r"At \['s'\]\.a\[1\]: .*x64"):
        gb.convert({"s": Box([V, np.ones(2)])}, "jax")
    wrong = gb.primitive(np.square, lambda grad, out, x: grad * 0)
    with pytest.raises(AssertionError, match=r"args\[0\]\.a"):
        gb.check_grads(lambda box: wrong(box.a), (Box(np.ones(2)),))
    with pytest.raises(gb.BridgeError, match=r"expected \.a"):
        gb.vjp(Box, V)[1]([V])


@pytest.mark.parametrize(
    "call",
    [
        lambda: gb.convert([Opaque(tracked())], "numpy"),
        lambda: gb.AutodiffBridge("torch", "jax").into_target([Box(Opaque({"w": [tracked()]}))]),
        lambda: gb.vjp(lambda x: [Opaque(Opaque(Opaque(Opaque(x * 2)))), x], V),
        lambda: gb.wrap(lambda held: held.a, "jax")(Opaque(tracked())),
        lambda: gb.wrap(lambda x: [Opaque(x)], "jax")(tracked()),
        lambda: gb.wrap(lambda x: [Opaque(x)], "numpy")(tracked()),
    ],
)
def test_an_object_that_hides_a_tracked_array_raises(call):
    with pytest.raises(gb.BridgeError, match=r"At \[0\].*arrays inside"):
        call()


def test_a_module_or_a_methods_own_object_still_passes():
    class Solver(Opaque):
        @gb.wrap("jax")
        def square(self, x):
            return x**2

    solver, linear = Solver(tracked()), torch.nn.Linear(2, 2)
    gb.wrap(lambda m, x: x * m.in_features, "jax")(linear, solver.square(solver.a)).sum().backward()
    assert solver.a.grad.tolist() == [4, 8]


def test_the_scaler_finds_the_leaves_of_a_model():
    w, scaler = gb.tensor(V, requires_grad=True), gb.amp.LossScaler()
    scaler.scale((w**2).sum()).backward()
    assert scaler.unscale(Box([w, V], np.tanh)) and w.grad.tolist() == [2, 4]


def test_the_simulator_example_hits_its_target():
    assert simulator_state.main() < 1e-4


@dataclasses.dataclass
class Linked:
    w: object

    def energy(self):
        return (self.w**2).sum()


LINKS = {
    "method": lambda own: own.energy,
    "closure": lambda own: lambda: own.energy(),
    "partial": lambda own: functools.partial(Linked.energy, own),
    "jitted": lambda own: jax.jit(own.energy),
    "table": lambda own: {"energy": lambda: own.energy()},
    "helper": lambda own: types.SimpleNamespace(owner=own),
    "far": lambda own: functools.reduce(lambda inner, _: Opaque(inner), range(9), own),
}


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_an_attribute_that_would_read_the_original_arrays_raises(link):
    system = Linked(np.ones(2))
    system.rhs = link(system)
    assert gb.convert(system, "torch").energy() == 2
    with pytest.raises(gb.BridgeError, match=r"Linked\.rhs refers back"):
        gb.grad(Linked.energy)(system)
    system.w = torch.ones(2, requires_grad=True)
    with pytest.raises(gb.BridgeError, match=r"Linked\.rhs refers back"):
        gb.wrap(Linked.energy, "jax")(system)
    system.rhs = link(Linked(np.ones(2)))  # another object's are constants
    gb.wrap(Linked.energy, "jax")(system).backward()
    assert system.w.grad.tolist() == [2, 2]
