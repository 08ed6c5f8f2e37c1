"""A value that `__post_init__` derived sends its gradient to the fields, or raises."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from libraries import close

import gradbridge as gb

K = np.array([4.0])


def record(derive, *fields, **options):
    """A dataclass with the field `k`, from which `derive` makes the attribute `root`."""

    def __post_init__(self):
        object.__setattr__(self, "root", derive(self.k))

    namespace = {"__post_init__": __post_init__, "__module__": __name__}
    return dataclasses.make_dataclass("Spring", ["k", *fields], namespace=namespace, **options)


def filled(k):
    buffer = np.zeros(1)
    buffer[0] = math.sqrt(k[0])
    return buffer


Spring = record(np.sqrt)
NOT_PASSED = "root", object, dataclasses.field(init=False)


@pytest.mark.parametrize(
    ("cls", "read"),
    [
        (Spring, np.sum),
        (record(np.sqrt, NOT_PASSED, frozen=True, slots=True), np.sum),
        (record(np.sqrt, ("root", object, None)), np.sum),
        (functools.partial(record(np.sqrt, "root"), root=None), np.sum),
        (record(filled), np.sum),
        (record(lambda k: math.sqrt(k[0])), lambda root: root),
        (record(lambda k: {"a": [np.sqrt(k)], "n": 3}), lambda root: root["a"][0].sum()),
        (record(lambda k: functools.partial(np.dot, np.sqrt(k))), lambda root: root(np.ones(1))),
        (Spring, gb.wrap(torch.sum, "torch")),
    ],
)
def test_the_field_gets_the_gradient(cls, read):
    spring = cls(K)
    value, grads = gb.value_and_grad(lambda s: read(s.root))(spring)
    close(np.array([value, *grads.k]), [2, 0.25])
    assert spring.k is K


def test_every_order_and_mode():
    def cube(s):
        return np.sum(s.root**3)

    assert gb.grad(cube)(Spring(K)).root == 12  # it keeps a gradient of its own
    close(gb.hessian(cube)(Spring(K)).k.k, [[0.375]])
    close(gb.grad(lambda s: gb.grad(cube)(s).k.sum())(Spring(K)).k, [0.375])
    close(gb.grad(lambda k: gb.value_and_grad(cube)(Spring(k))[0])(K), [3])
    close(gb.jvp(cube, [Spring(K)], [Spring(np.ones(1))])[1], 3)
    gb.check_grads(cube, [Spring(K)], order=2)


def test_a_nested_record_with_side_effects():
    built = []

    @dataclasses.dataclass
    class System:
        spring: object
        mass: float

        def __post_init__(self):
            built.append(self.mass)
            self.period = self.mass / self.spring.root

    grads = gb.grad(lambda s: s.period.sum())(System(Spring(K), 3.0))
    close(np.array([*grads.spring.k, grads.mass]), [-3 / 16, 0.5])
    assert built == [3.0]


@dataclasses.dataclass
class Scaled:
    k: object
    scale: dataclasses.InitVar[float]

    def __post_init__(self, scale):
        self.root = scale * np.sqrt(self.k)


def stale():
    spring = Spring(K)
    spring.k = K + 1
    return spring


@pytest.mark.parametrize("spring", [Scaled(K, 2.0), stale()])
def test_one_that_cannot_be_derived_again_raises_if_it_is_used(spring):
    assert gb.grad(lambda s: s.k.sum() * len(s.root))(spring).k == 1
    with pytest.raises(gb.BridgeError, match=r"\.root .*cannot reach the fields"):
        gb.grad(lambda s: s.root.sum())(spring)


def test_what_does_not_come_from_another_field_is_a_variable_of_its_own():
    @dataclasses.dataclass
    class Mixture:
        weights: object = None

        def __post_init__(self):
            self.weights = self.weights / self.weights.sum()
            self.bias = np.random.default_rng().normal(size=1)

    grads = gb.grad(lambda m: m.weights[0] + m.bias[0])(Mixture(np.ones(2)))
    assert (grads.weights.tolist(), grads.bias) == ([1, 0], 1)


def test_a_field_that_is_overwritten_by_another_counts_once_at_the_second_order():
    alias = functools.partial(record(lambda k: k, "root"), root=None)
    close(gb.grad(lambda s: gb.grad(lambda s: np.sum(s.root**3))(s).k.sum())(alias(K)).k, 6 * K)


@pytest.mark.parametrize(
    ("field", "given"),
    [(("root", object, None), ()), (("root", float, 0.0), ()), (("root", float | None), (None,))],
)
def test_a_field_that_may_have_been_filled_in_raises_if_it_is_used(field, given):
    def __post_init__(self):
        if not self.root:
            self.root = np.sqrt(self.k)

    namespace = {"__post_init__": __post_init__, "__module__": __name__}
    cls, loss = dataclasses.make_dataclass("Spring", ["k", field], namespace=namespace), np.sum
    assert gb.grad(lambda s: loss(s.k))(cls(K, *given)).k == 1
    with pytest.raises(gb.BridgeError, match=r"\.root may have been passed in, or filled in"):
        gb.grad(lambda s: loss(s.root))(cls(K, *given))
    slopes = gb.grad(lambda s: loss(s.root))(cls(K, np.array([7.0])))
    assert (slopes.k, slopes.root) == (0, 1)


def test_a_field_that_is_computed_from_itself_and_another():
    @dataclasses.dataclass
    class Scaled:
        weights: object
        gain: float

        def __post_init__(self):
            self.weights = self.weights * self.gain

    slopes = gb.grad(lambda s: s.weights.sum())(Scaled(K, 1.0))
    assert (slopes.weights, slopes.gain) == (1, 4)
    with pytest.raises(gb.BridgeError, match=r"\.weights is not what"):  # its given value is gone
        gb.grad(lambda s: s.weights.sum())(Scaled(K, 2.0))


@dataclasses.dataclass
class Pair:
    w: object
    gain: object
    mode: dataclasses.InitVar[str]


class Converts(Pair):
    def __post_init__(self, mode):
        np.testing.assert_array_less(self.w, self.gain)
        self.w, self.gain = np.asarray(self.w, mode), np.array(self.gain)
        self.w = np.broadcast_to(self.w, self.gain.shape)
        self.product = self.w * self.gain


class Assigns(Pair):
    def __post_init__(self, mode):
        if mode == "float64":
            factor = 2 * self.gain
            self.w = self.w * factor


class Frozen(Pair):
    def __post_init__(self, mode):
        object.__setattr__(self, "w", self.gain + 1)


class InPlace(Pair):
    def __post_init__(self, mode):
        alias = self.w
        alias *= self.gain


class ByMethod(Assigns):
    def __post_init__(self, mode):
        self.set(self.gain)

    def set(self, value):
        np.add(value, 1, out=self.w)


class Inherits(Assigns):
    def __post_init__(self, mode):
        super().__post_init__(mode)


@pytest.mark.parametrize("cls", [Assigns, Frozen, InPlace, ByMethod, Inherits])
def test_a_field_that_a_class_with_an_init_var_overwrites_raises_if_it_is_used(cls):
    pair = cls(K.copy(), K + 1, "float64")
    assert gb.grad(lambda p: p.gain.sum())(pair).gain == 1
    with pytest.raises(gb.BridgeError, match=r"\.w may come from __post_init__"):
        gb.grad(lambda p: p.w.sum())(pair)


def test_one_that_it_only_converts_is_a_variable_of_its_own():
    slopes = gb.grad(lambda p: (p.w * p.gain).sum())(Converts(K, K + 1, "float64"))
    assert (slopes.w, slopes.gain) == (5, 4)
