"""A block around a wrapped call reaches the guest under every host, whenever the guest runs."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import pairings, read
from torch.utils.checkpoint import checkpoint

import gradbridge as gb

HALF, OFF = gb.amp.autocast("bfloat16"), gb.amp.autocast(None)
NO_BLOCK = gb.checkpointing("none")  # another block and decorator, which leaves precision alone
# bfloat16 rounds it to 1, and float16 does not. So the slope of x @ x shows the product's dtype.
START = np.full((1, 1), 1 + 2**-10, "float32")
IN_HALF, IN_FULL = 2.0, 2 + 2**-9


def square(x):
    return x @ x


GUESTS = {
    "jitted jax": lambda: gb.wrap(jax.jit(square), "jax"),
    "torch": lambda: gb.wrap(square, "torch"),
    "jax": lambda: gb.wrap(square, "jax"),
    "numpy": lambda: gb.wrap(square, "numpy"),
}


def in_torch(step, transform=lambda f: f, **options):
    """Backward runs after the block has ended."""

    def slope(block):
        x = torch.tensor(START, requires_grad=True)
        with block:
            loss = run(x).float().sum()
        return torch.autograd.grad(loss, x, **options)[0]

    run = transform(step)
    return slope


def in_jax(step, transform=lambda f: f):
    gradient = transform(jax.grad(lambda x: step(x).astype("float32").sum()))
    return lambda block: block(gradient)(jnp.asarray(START))


def in_mlx(step):
    import mlx.core as mx

    return lambda block: np.array(mx.grad(block(lambda x: step(x).sum()))(mx.array(START)))


HOSTS = {
    "torch": in_torch,
    "torch, to be differentiated again": functools.partial(in_torch, create_graph=True),
    "torch.compile": lambda step: in_torch(step, torch.compile(backend="aot_eager")),
    "torch.func": lambda step: (
        lambda block: torch.func.grad(block(lambda x: step(x).float().sum()))(torch.tensor(START))
    ),
    "jax": in_jax,
    "jax.jit": lambda step: in_jax(step, jax.jit),
    "jax.checkpoint in a scan": lambda step: in_jax(
        lambda x: jax.lax.map(jax.checkpoint(step), x[None]), jax.jit
    ),
    "the tape": lambda step: lambda block: gb.grad(block(lambda x: step(x).sum()))(START),
    "gb.checkpoint": lambda step: (
        lambda block: gb.grad(block(lambda x: gb.checkpoint(step)(x).sum()))(START)
    ),
    "mlx": in_mlx,
}


# gb.checkpoint refuses a gradient through torch's graph, with or without autocast.
PAIRS = [x for x in pairings(HOSTS, GUESTS) if x != ("gb.checkpoint", "torch")]


@pytest.mark.parametrize(("host", "guest"), PAIRS)
def test_each_call_follows_the_block_that_it_was_made_in(host, guest):
    slope = HOSTS[host](GUESTS[guest]())
    found = [slope(HALF), slope(NO_BLOCK), slope(HALF)]
    assert [read(each).item() for each in found] == [IN_HALF, IN_FULL, IN_HALF]
    if not (guest == "torch" and host.startswith("torch")):  # torch autocasts its own backward
        assert read(HALF(slope)(OFF)).item() == IN_FULL


@pytest.mark.parametrize("guest", GUESTS)
def test_a_suspended_call_inside_a_jitted_function_stays_in_float32(guest):
    step = OFF(GUESTS[guest]())
    assert in_jax(step, jax.jit)(HALF).item() == IN_FULL


@pytest.mark.parametrize(("guest", "reentrant"), pairings(GUESTS, [False, True]))
def test_torchs_checkpoint_runs_each_guest_again_in_its_precision(guest, reentrant):
    step = GUESTS[guest]()

    def region(x):
        return step(x).float() + OFF(step)(x) + square(x)

    def nested(x):
        with torch.autocast("cpu", enabled=False):  # torch's own state differs from the block's
            return checkpoint(region, x, use_reentrant=reentrant)

    x = torch.tensor(START, requires_grad=True)
    with HALF:
        loss = checkpoint(nested, x, use_reentrant=reentrant).sum()
    loss.backward()
    assert x.grad.item() == IN_HALF + 2 * IN_FULL


def test_a_guest_whose_library_has_no_policy_runs_as_it_is():
    assert in_torch(gb.wrap(square, "mlx"))(HALF).item() == IN_FULL


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_jax_model_in_torch(compiled):
    layer = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    module = gb.as_module(eqx.tree_at(lambda x: x.weight, layer, jnp.asarray(START)))
    run = torch.compile(module, backend="aot_eager") if compiled else module
    (weight,) = module.parameters()
    for block, expected in (HALF, 1.0), (NO_BLOCK, START.item()):
        with block:
            out = run(torch.tensor(START[0]))
        (slope,) = torch.autograd.grad(out.sum(), weight)
        assert (slope.dtype, slope.item()) == (torch.float32, expected)


def test_a_torch_module_in_jax():
    apply, params, buffers = gb.wrap_module(torch.nn.Linear(1, 1, bias=False), "jax")
    step = jax.jit(jax.grad(lambda p: apply(p, buffers, START)[0].astype("float32").sum()))
    assert [x(step)(params)["weight"].item() for x in (HALF, NO_BLOCK)] == [1, START.item()]


def test_a_jax_norm_is_safe_from_the_float16_that_torch_gives_it():
    norm = gb.wrap(jax.jit(lambda h: h * jax.lax.rsqrt((h**2).mean())), "jax")
    with gb.amp.autocast("float16"):
        hidden = torch.full((1, 2), 300.0) @ torch.eye(2)
        assert (hidden.dtype, norm(hidden).tolist()) == (torch.float16, [[1, 1]])
