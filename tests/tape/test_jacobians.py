"""`jvp`, `jacobian`, `hessian` and `has_aux`, against JAX, closed forms and SciPy's solvers."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st
from libraries import LIBRARIES, STRATEGIES, close, library_of, make

import gradbridge as gb

T = np.linspace(0, 2, 30)
P = np.array([2.0, 0.7, 0.1])
DECAY = np.stack([np.exp(-0.7 * T), -2 * T * np.exp(-0.7 * T), np.ones(30)], axis=-1)


def decay(p, t=T):
    return p[0] * np.exp(-p[1] * t) + p[2]


@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from(STRATEGIES))
def test_a_jacobian_of_any_shape(rows, columns, strategy):
    rng = np.random.default_rng(rows * 10 + columns)
    a, x = rng.normal(size=(rows, columns)), rng.normal(size=columns)
    with gb.checkpointing(strategy):
        found = gb.jacobian(lambda x: np.sin(a @ x**2))(x)
    assert type(found) is np.ndarray
    close(found, np.cos(a @ x**2)[:, None] * a * 2 * x, 1e-12)


@pytest.mark.parametrize("size", [2, 12])
def test_trees_in_and_out(size):
    def f(xp, params, shift):
        wave = xp.sin(params["w"] @ params["b"] * np.arange(size)[:, None]) + shift
        return {"wave": wave, "more": (xp.sum(params["b"] ** 3), xp.cos(shift))}

    args = {"w": np.array([[0.3, -0.2]]), "b": np.array([0.5, 2.0])}, 0.25
    found = gb.jacobian(lambda *x: f(np, *x), (0, 1))(*args)
    with jax.enable_x64(True):
        expected = jax.jit(jax.jacrev(lambda *x: f(jnp, *x), (0, 1)))(*args)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        jax.tree.map(lambda a, b: close(a, b, 1e-12), found, expected)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("size", [1, 9])
def test_the_result_is_in_the_arguments_library(library, size):
    t = make(library, np.arange(size))
    found = gb.jacobian(lambda x: gb.xp.sin(x[0] * t) * x[1])(make(library, [0.5, 2]))
    assert library_of(found) == library and "float32" in str(found.dtype)
    n = np.arange(size)
    close(found, np.stack([2 * n * np.cos(n / 2), np.sin(n / 2)], axis=-1))


@pytest.mark.parametrize("size", [1, 9])
def test_complex_outputs(size):
    n = np.arange(1, size + 1)
    close(gb.jacobian(lambda x: np.exp(1j * n * x))(0.3), 1j * n * np.exp(0.3j * n), 1e-12)
    with pytest.raises(gb.BridgeError, match="holomorphic"):
        gb.jacobian(np.exp)(1j)


def test_the_function_runs_once_and_the_cheaper_mode_is_taken():
    calls = []
    counted = gb.primitive(
        lambda x: calls.append("forward") or 2 * x, lambda g, out, x: calls.append("vjp") or 2 * g
    )
    close(gb.jacobian(lambda p: counted(decay(p)))(P), 2 * DECAY, 1e-12)
    close(gb.jacobian(lambda x: counted(x).sum())(T), np.full(30, 2.0), 0)
    assert calls == ["forward", "vjp"] * 2


FIRST_ORDER_ONLY = {
    "reads the data": lambda grad, out, x: 2 * x.data * grad.data,
    "detaches": lambda grad, out, x: 2 * x * grad.detach(),
    "detaches half": lambda grad, out, x: x * grad.detach() + x * grad,
}


@pytest.mark.parametrize("vjp", FIRST_ORDER_ONLY)
def test_a_vjp_that_forward_mode_cannot_use(vjp):
    square = gb.primitive(np.square, FIRST_ORDER_ONLY[vjp])
    close(gb.jacobian(lambda p: square(decay(p)))(P), 2 * decay(P)[:, None] * DECAY, 1e-12)
    with pytest.raises(gb.BridgeError, match="vjp"):
        gb.jvp(square, (P,), (P,))


def test_through_torch():
    softplus = gb.wrap(torch.nn.functional.softplus, "torch")
    expected = DECAY / (1 + np.exp(-decay(P)))[:, None]
    found = gb.jacobian(lambda p: softplus(decay(p)))(P)
    assert type(found) is np.ndarray
    close(found, expected, 1e-12)
    close(gb.jvp(lambda p: softplus(decay(p)), [P], [P])[1], expected @ P, 1e-12)


def test_jvp_of_trees_with_complex_numbers_and_labels():
    def f(z, rest):
        return abs(z) ** 2 * rest["x"], np.conj(z) * z**2, rest["n"] + 1, np.ones(2)

    z, dz = np.array([1 + 2j]), np.array([0.5 - 1j])
    primals = z, {"x": 3.0, "n": np.arange(2)}
    value, tangents = gb.jvp(f, primals, (dz, {"x": 2.0, "n": None}))
    close(value[0], [15], 1e-12)
    close(tangents[0], 6 * (z.conj() * dz).real + 10, 1e-12)
    close(tangents[1], dz.conj() * z**2 + 2 * abs(z) ** 2 * dz, 1e-12)
    assert tangents[2] is None and tangents[3].tolist() == [0, 0]
    close(gb.jvp(f, primals, (None, {"x": 2.0, "n": None}))[1][0], [10], 1e-12)


@pytest.mark.parametrize(
    ("primals", "tangents", "complaint"),
    [
        (P, P, r"pass \(x,\)"),
        ((P,), (P, P), "not the same trees"),
        (({"w": P},), ({"w": P[:2]},), r"primals\[0\]\['w'\] has shape \(3,\)"),
        ((P,), (1j * P,), "real for a real"),
    ],
)
def test_tangents_that_do_not_fit(primals, tangents, complaint):
    with pytest.raises(gb.BridgeError, match=complaint):
        gb.jvp(lambda x: x, primals, tangents)


def test_they_nest_in_each_other():
    def forward(f):
        return lambda x: gb.jvp(f, (x,), (1.0,))[1]

    for transforms in [(forward, forward, forward), (gb.grad, forward, gb.jacobian)]:
        f = lambda x: np.sin(2 * x)  # noqa: E731
        for transform in transforms:
            f = transform(f)
        assert not isinstance(f(0.3), gb.Tensor)
        close(f(0.3), -8 * np.cos(0.6), 1e-12)
    close(gb.grad(lambda t: gb.jvp(np.sin, (0.3,), (t * t,))[1].sum())(2.0), 4 * np.cos(0.3))
    gb.check_grads(gb.jacobian(decay), (P,), order=2)


def test_a_hessian():
    x = np.linspace(-1, 2, 6)
    rosen = lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)  # noqa: E731
    found = gb.hessian(rosen)(x)
    assert type(found) is np.ndarray
    close(found, scipy.optimize.rosen_hess(x), 1e-10)
    (_, mixed), _ = gb.hessian(lambda a, b: a**2 * b**3, (0, 1))(2.0, 3.0)
    assert mixed == 108
    close(gb.hessian(decay)(P)[:, 1, 1], 2 * T**2 * np.exp(-0.7 * T), 1e-12)
    options = {"jac": gb.grad(rosen), "hess": gb.hessian(rosen), "method": "trust-exact"}
    close(scipy.optimize.minimize(rosen, np.full(4, 1.3), **options).x, np.ones(4), 1e-4)


def test_scipys_solvers_take_a_jacobian_as_it_is():
    def residuals(p, t, y):
        return decay(p, t) - y

    jac = gb.jacobian(residuals)
    close(scipy.optimize.least_squares(residuals, [1, 1, 1], jac, args=(T, decay(P))).x, P, 1e-6)

    def equations(x):
        return [x[0] ** 2 + x[1] ** 2 - 25, x[0] - x[1] + 1]

    for method in ("hybr", "lm"):
        found = scipy.optimize.root(
            equations, [2.0, 5.0], jac=gb.jacobian(equations), method=method
        )
        close(found.x, [3, 4], 1e-8)


def test_aux_comes_back_without_a_gradient():
    def loss(x):
        return np.sum(x**2), {"roots": np.sqrt(x), "steps": 3, "note": "text"}

    (value, aux), grad = gb.value_and_grad(loss, has_aux=True)(np.array([0.0, 4.0]))
    assert (value, grad.tolist(), aux["roots"].tolist()) == (16, [0, 8], [0, 2])
    assert type(aux["roots"]) is np.ndarray and type(aux["steps"]) is int
    grad, aux = gb.grad(loss, has_aux=True)(np.array([0.0, 4.0]))
    assert (grad.tolist(), aux["note"]) == ([0, 8], "text")
    with pytest.raises(gb.BridgeError, match="no pair"):
        gb.grad(np.sum, has_aux=True)(P)


def test_an_outer_gradient_passes_through_aux():
    assert gb.grad(lambda x: gb.grad(lambda y: (y, y**3), has_aux=True)(x)[1])(2.0) == 12


@dataclasses.dataclass
class Scaled:
    factor: float

    def __call__(self, x):
        return self.factor * x**2

    def vjp(self, grad, out, x):
        return 2 * self.factor * x * grad


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (gb.grad, 12),
        (gb.jacobian, 12),
        (gb.hessian, 4),
        (gb.checkpoint, 18),
        (gb.no_grad(), 18),
        (lambda f: gb.grad(gb.primitive(f, f.vjp)), 12),
    ],
)
def test_what_a_transform_returns_can_be_pickled_and_copied(transform, expected):
    original = Scaled(2.0)
    made = transform(original)
    twins = pickle.loads(pickle.dumps(made)), copy.deepcopy(made)
    original.factor = 0.0
    assert [twin(np.float64(3)) for twin in twins] == [expected] * 2


def test_check_grads_sees_another_branch_for_a_tensor():
    with pytest.raises(AssertionError, match="value is wrong"):
        gb.check_grads(lambda x: x**2 if isinstance(x, np.ndarray) else x, (P,))
    gb.check_grads(lambda x: x.at[0].set(1.0), (P,))  # which plain arrays cannot do


def test_check_grads_looks_inside_a_dataclass():
    wrong = gb.primitive(np.square, lambda grad, out, x: grad * 0)
    with pytest.raises(AssertionError, match=r"args\[0\]\.factor"):
        gb.check_grads(lambda box, w: (wrong(box.factor) * w).sum(), (Scaled(P), P))


def test_a_primitive_needs_a_vjp():
    with pytest.raises(gb.BridgeError, match="NoneType as its vjp"):
        gb.primitive(np.sin, None)


ELEMENTWISE = [
    lambda xp, a, b: a / (b * b + 1),
    lambda xp, a, b: xp.maximum(a, b) - xp.abs(b),
    lambda xp, a, b: xp.hypot(a, b + 3) ** xp.sin(b),
    lambda xp, a, b: xp.tanh(a) * xp.floor(b) + 2**-a,
    lambda xp, a, b: xp.atan2(a, b + 0.1) + xp.square(a),
    lambda xp, a, b: xp.logaddexp(a, b) % 0.7,
]


@given(
    st.lists(
        st.tuples(st.sampled_from(ELEMENTWISE), *[st.integers(0, 9)] * 2), min_size=1, max_size=4
    )
)
def test_a_curve_has_the_jacobian_that_torch_finds(program):
    def curve(xp, t, p):
        values = [p[0] * t, p[1], p[1:, None] - t]
        for op, a, b in program:
            values.append(op(xp, values[a % len(values)], values[b % len(values)]))
        return values[-1] + t

    t = T + 0.013
    expected = torch.func.jacrev(lambda p: curve(torch, torch.tensor(t), p))(torch.tensor(P))
    close(gb.jacobian(lambda p: curve(np, t, p))(P), expected, 1e-9)


@pytest.mark.parametrize("transform", [gb.jacobian, gb.hessian])
def test_a_result_that_cannot_fit_is_refused_at_once(transform):
    function = np.sin if transform is gb.jacobian else lambda x: np.sum(x**3)
    with pytest.raises(MemoryError, match=r"2,000,000 x 2,000,000 .*gb\.vjp") as caught:
        transform(function)(np.ones(2_000_000))
    assert isinstance(caught.value, gb.BridgeError)
