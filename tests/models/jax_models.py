"""One small network with BatchNorm and dropout, as each library's users write it."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")


class NnxNet(nnx.Module):
    def __init__(self, rate):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.last = nnx.Dropout(rate, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(jax.nn.gelu(self.norm(self.first(x)))))


class LinenNet(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, name="norm")(nn.Dense(4, name="first")(x))
        return nn.Dense(2, name="last")(nn.Dropout(self.rate, deterministic=not train)(nn.gelu(x)))


class EquinoxNet(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.MLP  # it holds a lambda

    def __init__(self, rate):
        self.first = eqx.nn.Linear(3, 4, key=jax.random.key(0))
        self.norm = eqx.nn.BatchNorm(4, axis_name="examples", mode="ema")
        self.dropout = eqx.nn.Dropout(rate)
        self.last = eqx.nn.MLP(4, 2, 4, 0, key=jax.random.key(1))

    def __call__(self, x, state, *, key=None):
        x, state = self.norm(self.first(x), state)
        return self.last(self.dropout(jax.nn.gelu(x), key=key)), state


def build(kind, rate=0.0):
    """The arguments of `as_module`."""
    if kind == "nnx":
        return (NnxNet(rate),)
    if kind == "linen":
        return LinenNet(rate), LinenNet(rate).init(jax.random.key(0), X, train=False)
    return eqx.nn.make_with_state(EquinoxNet)(rate)


def loss_of(out):
    return ((out - 1) ** 2).mean()


def descended(params, grads):
    return jax.tree.map(lambda each, grad: each - 0.1 * grad, params, grads)


@nnx.jit
def nnx_step(model):
    grads = nnx.grad(lambda model: loss_of(model(X)))(model)
    nnx.update(model, descended(nnx.state(model, nnx.Param), grads))


@jax.jit
def linen_step(variables):
    def loss(params):
        out, new = LinenNet(0.0).apply(
            variables | {"params": params}, X, True, mutable="batch_stats"
        )
        return loss_of(out), new

    grads, new = jax.grad(loss, has_aux=True)(variables["params"])
    return {"params": descended(variables["params"], grads), **new}


def equinox_batch(model, state):
    return jax.vmap(model, (0, None), (0, None), axis_name="examples")(jnp.asarray(X), state)


@eqx.filter_jit
def equinox_step(model, state):
    def loss(model):
        out, new = equinox_batch(model, state)
        return loss_of(out), new

    grads, state = eqx.filter_grad(loss, has_aux=True)(model)
    return eqx.apply_updates(model, jax.tree.map(lambda grad: -0.1 * grad, grads)), state


def stepped(kind, built):
    """The model after one step of SGD in JAX alone."""
    if kind == "nnx":
        nnx_step(*built)
        return built
    return (built[0], linen_step(built[1])) if kind == "linen" else equinox_step(*built)


def evaluated(kind, built):
    if kind == "nnx":
        built[0].eval()
        return built[0](X)
    if kind == "linen":
        return built[0].apply(built[1], X, train=False)
    return equinox_batch(eqx.nn.inference_mode(built[0]), built[1])[0]


def floats_of(kind, built):
    leaves = jax.tree.leaves(built[1] if kind == "linen" else built)
    return [each for each in leaves if eqx.is_inexact_array(each)]
