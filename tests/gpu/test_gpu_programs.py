"""Whole programs as users write them. Those that need no CuPy also run, small, on the CPU."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import torch
from flax import nnx
from gpu_places import CUPY, HOSTS, TORCH, over
from torch import nn

import gradbridge as gb

on_each_device = over("place", [HOSTS[0], TORCH])


def distance(found, expected):
    """Between two trees of any libraries, over the norm of the second."""
    found, expected = (
        np.concatenate(
            [np.ravel(x) for x in jax.tree.leaves(gb.convert(tree, "numpy", dtype="float64"))]
        )
        for tree in (found, expected)
    )
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def encoder(place):
    torch.manual_seed(0)
    width, layers, length = (256, 3, 256) if place.on_gpu else (16, 1, 8)
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True)
    model = nn.TransformerEncoder(block, layers).to(place.device)
    return model, torch.randn(8, length, width, device=place.device)


def slopes(loss, module):
    return torch.autograd.grad(loss, list(module.parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("strategy", "options", "compiled"),
    [
        ("balanced", {"compress": "int8"}, False),
        ("none", {"compress": "int8"}, True),
        ("balanced", {"offload": "cpu"}, False),
        ("balanced", {"compress": "int8", "offload": "cpu"}, False),
    ],
)
def test_an_encoder_saves_memory_under_autocast(strategy, options, compiled):
    model, batch = encoder(TORCH)
    run, found = torch.compile(model) if compiled else model, []
    for block in gb.checkpointing(strategy, **options), gb.checkpointing("none"):
        with block, gb.amp.autocast("bfloat16"):
            loss = torch.mean(batch * run(batch))
        found.append(slopes(loss, model))
    assert distance(*found) < 0.03


@on_each_device
def test_torchs_fused_adam_trains_a_flax_model_with_batch_norm(place):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.gelu
    module = gb.as_module(nnx.Sequential(*layers, nnx.Linear(32, 1, rngs=rngs))).to(place.device)
    adam = torch.optim.Adam(module.parameters(), lr=0.01, fused=True)
    batch = place.array(np.random.default_rng(0).normal(size=(64, 8)).astype("float32"))

    def step():
        adam.zero_grad()
        (loss := nn.functional.mse_loss(module(batch), batch[:, :1])).backward()
        adam.step()
        return loss.item()

    first, *_, last = (step() for _ in range(60))
    assert last < first / 10


@on_each_device
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_flax_layer_in_a_compiled_model_under_torchs_autocast(place):
    torch.manual_seed(0)
    layer = gb.as_module(nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
    model = nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(4, 1)).to(place.device)
    batch = torch.randn(16, 8, device=place.device)
    compiled = torch.compile(model, backend="inductor" if place.on_gpu else "aot_eager")
    with torch.autocast(batch.device.type, torch.bfloat16):
        loss = compiled(batch).sum()
    assert distance(slopes(loss, model), slopes(model(batch).sum(), model)) < 0.03


@on_each_device
def test_a_torch_encoder_is_applied_twice_by_a_jitted_scan(place):
    model, batch = encoder(place)
    apply, params, buffers = gb.wrap_module(model, "jax")

    def loss(params, x):
        return jnp.mean(x * jax.lax.fori_loop(0, 2, lambda _, h: apply(params, buffers, h)[0], x))

    found = jax.jit(jax.grad(loss))(params, gb.convert(batch, "jax"))
    expected = slopes(torch.mean(batch * model(model(batch))), model)
    assert distance([found[name] for name, _ in model.named_parameters()], expected) < 0.01


@pytest.mark.gpu
def test_a_jax_guest_under_torch_compiles_cuda_graphs():
    layer, sine = nn.Linear(8, 8).cuda(), gb.wrap(jax.jit(jnp.sin), "jax")
    compiled = torch.compile(lambda x: sine(layer(x)).sum(), mode="reduce-overhead")
    for batch in torch.randn(5, 4, 8, device="cuda"):  # the third call is the first replay
        assert (
            distance(slopes(compiled(batch), layer), slopes(layer(batch).sin().sum(), layer)) < 1e-3
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("guest", "xp"), [("jax", jnp), ("torch", torch), ("cupy", np)])
def test_a_float16_stage_keeps_a_tiny_gradient(guest, xp):
    x = torch.linspace(-1, 1, 4096, device="cuda", requires_grad=True)
    stage = gb.wrap(xp.tanh, guest, dtype="float16", scale_gradients=True)
    (slope,) = torch.autograd.grad(1e-12 * stage(x).sum(), x)
    assert distance(slope, 1e-12 / x.detach().cosh() ** 2) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "jax", "cupy"])
def test_stochastic_rounding_keeps_the_mean(library):
    values = gb.convert(torch.full((2**20,), 1.001, device="cuda"), library)
    rounded = gb.convert(values, library, dtype="bfloat16", rounding="stochastic", key=1)
    assert gb.convert(rounded, "torch").double().mean().item() == pytest.approx(1.001, abs=2e-5)


@on_each_device
def test_a_scipy_guest_of_a_model(place):
    x = torch.linspace(0.1, 2, 16, device=place.device, requires_grad=True)
    log_gamma = gb.wrap(gb.differentiable(lambda v: scipy.special.gammaln(v)), "numpy")
    assert distance(torch.autograd.grad(log_gamma(x).sum(), x), x.detach().digamma()) < 1e-3


# Programs of a namespace and an array. Some ignore the namespace, and use NumPy on any array.


def own_functions(xp, v):
    return xp.sum(xp.roll(v, 1) * xp.exp(v))


def fft_and_linalg(xp, v):
    matrix = v.reshape(8, 8) + 9 * xp.eye(8)
    return xp.linalg.solve(matrix, v[:8]).sum() + xp.abs(xp.fft.rfft(v)).sum()


def buffer(xp, v):
    neighbours = xp.zeros(v.shape)
    neighbours[1:] = v[:-1] * v[1:]
    return (neighbours**2 * xp.linspace(0, 1, v.size)).sum()


def stencil(xp, v):
    for _ in range(5):
        before, v = v, xp.zeros_like(v)
        v[1:-1] = 0.6 * before[1:-1] + 0.2 * (before[:-2] + before[2:])
    return (v**2).sum()


def blur(xp, v):
    ndimage = importlib.import_module("scipy.ndimage" if xp is np else "cupyx.scipy.ndimage")
    return (ndimage.gaussian_filter(v, 2.0) ** 2).sum()


def scatter(xp, v):
    bins = np.zeros_like(v)
    np.add.at(bins, xp.arange(v.size) % 5, v**2)
    return (bins**2).sum()


@over("place", [HOSTS[1], CUPY])
@pytest.mark.parametrize(
    ("program", "in_numpy"),
    [(x, False) for x in (own_functions, fft_and_linalg, buffer, stencil, blur, scatter)]
    + [(buffer, True), (stencil, True)],
)
def test_array_code_has_the_slope_of_its_plain_call(program, in_numpy, place):
    xp = np if in_numpy else importlib.import_module(place.library)
    start = np.sin(np.linspace(0, 9, 64))
    found = gb.grad(gb.differentiable(lambda v: program(xp, v)))(place.array(start))
    changes = (program(np, start + h) - program(np, start - h) for h in np.eye(64) * 1e-6)
    assert place.holds(found) and distance(found, np.fromiter(changes, float) / 2e-6) < 1e-6


@pytest.mark.gpu
def test_a_guest_that_calls_cupys_own_functions():
    import cupy

    x = torch.linspace(0, 1, 8, device="cuda", requires_grad=True)
    total = gb.wrap(lambda v: cupy.sum(cupy.exp(v)), "cupy")(x)
    assert distance(torch.autograd.grad(total, x), x.detach().exp()) < 1e-6


@over("place", [HOSTS[1], CUPY])
def test_a_checkpoint_around_sums_that_finish_in_no_fixed_order(place):
    count = 2**20 if place.on_gpu else 64
    masses = place.array(np.random.default_rng(0).random(count, "float32"))
    cells = place.array(np.arange(count) % 7)

    @gb.checkpoint
    def deposit(masses):
        grid = np.zeros_like(masses[:7])
        np.add.at(grid, cells, masses**2)
        return grid

    assert distance(gb.grad(lambda v: deposit(v).sum())(masses), 2 * masses) < 1e-3


@over("place", [HOSTS[1], CUPY])
def test_a_hessian(place):
    found = gb.hessian(lambda v: np.sum(v**3))(place.array(np.array([1.0, 2, 3])))
    assert place.holds(found) and distance(found, np.diag([6.0, 12, 18])) < 1e-9
