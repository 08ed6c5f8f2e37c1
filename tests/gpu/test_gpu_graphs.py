"""torch steps with a wrapped function or a bridge in them, captured in a CUDA graph."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gradbridge as gb

pytestmark = pytest.mark.gpu


def cube():
    import cupy

    forward = cupy.ElementwiseKernel("T x", "T y", "y = x * x * x", "cube")
    backward = cupy.ElementwiseKernel("T x, T g", "T y", "y = 3 * x * x * g", "cube_backward")
    return gb.primitive(
        lambda x: forward(x), lambda g, _, x: backward(x.data, g.data), reads="inputs"
    )


def through_half(x):
    bridge = gb.AutodiffBridge(*(gb.Backend("torch", dtype=x) for x in ("float32", "float16")))
    return bridge.from_target(bridge.into_target(x) ** 3)


CAPTURED = {
    "a kernel": lambda: gb.wrap(cube(), "cupy"),
    "a function on the tape": lambda: gb.wrap(lambda x: np.square(x) * x, "cupy"),
    "a bridge within torch": lambda: through_half,
}


def warmed_up(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", CAPTURED)
def test_a_replay_gives_the_gradient_at_new_values(name):
    import cupy

    f, x = CAPTURED[name](), torch.rand(1024, device="cuda", requires_grad=True)

    def step():
        return torch.autograd.grad(f(x * 1).sum(), x)[0]

    warmed_up(step)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        gradient = step()
    with cupy.cuda.Stream.from_external(stream):  # would get any memory that the graph still uses
        bystanders = [cupy.full(1024, 7, "float32") for _ in range(16)]
    torch.cuda.synchronize()
    for _ in range(2):
        x.detach().mul_(1.5)
        graph.replay()
        torch.testing.assert_close(gradient, 3 * x.detach() ** 2, rtol=1e-2, atol=1e-3)
    assert all((each == 7).all() for each in bystanders)


@pytest.mark.parametrize(
    "f",
    [
        pytest.param(gb.wrap(jax.jit(jnp.sin), "jax"), id="JAX"),
        pytest.param(gb.wrap(np.sin, "numpy"), id="NumPy"),
        pytest.param(lambda x: gb.convert(x, "cupy"), id="convert"),
        pytest.param(
            lambda x: gb.AutodiffBridge("torch", "torch").into_target(x, device="cpu"),
            id="to the host",
        ),
    ],
)
def test_anything_else_raises_our_error_and_leaves_the_capture_sound(f):
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    warmed_up(lambda: f(x))
    with torch.cuda.graph(graph):
        y = x * 2
        with pytest.raises(gb.BridgeError, match="CUDA graph is being captured"):
            f(x)
    graph.replay()
    assert y.tolist() == [2] * 8


def test_a_kernel_gives_tensors_of_torchs_own_memory_without_a_copy():
    f, x = gb.wrap(cube(), "cupy"), torch.rand(1 << 20, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    with gb.trace() as report:
        y = f(x)
        assert torch.cuda.memory_allocated() - before == x.nbytes
        y.backward(x.detach())
    assert not any(each.reason for each in report.crossings)
    torch.testing.assert_close(x.grad, 3 * x.detach() ** 3)


@pytest.mark.parametrize("guest", ["torch", "cupy"])
def test_one_forward_in_a_loop_under_jit(guest):
    runs, xp = [], torch if guest == "torch" else np
    f = gb.wrap(lambda w, h: runs.append(1) or xp.tanh(h * w) * h, guest)

    def slope(f):
        loop = lambda w, h: jax.lax.scan(lambda h, _: (f(w, h) + 1, None), h, length=4)[0]  # noqa: E731
        return jax.jit(jax.grad(lambda w, h: loop(w, h).sum()))

    w = jnp.linspace(-1, 1, 1 << 16)
    program = slope(f).lower(w, w).compile()
    for scale in (1, 0.5, -1):
        runs.clear()
        expected = slope(lambda w, h: jnp.tanh(h * w) * h)(w * scale, w)
        np.testing.assert_allclose(program(w * scale, w), expected, 1e-4, 1e-4)
        assert len(runs) == 4


def test_jax_on_the_gpu_inside_a_program_is_refused():
    inner = gb.wrap(jax.jit(jnp.sin), "jax")
    with pytest.raises(Exception, match="could wait forever"):
        jax.jit(gb.wrap(lambda x: inner(x) * 1, "torch"))(jnp.ones(3)).block_until_ready()
