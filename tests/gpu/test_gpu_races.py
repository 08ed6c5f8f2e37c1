"""Races that lose values unless streams are ordered.

Each runs several rounds on new values. The first compiles kernels and fills the allocators' pools,
which waits for the GPU and so would hide the race.
"""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gpu_places import (
    CUPY,
    CYCLES,
    GPUS,
    HOSTS,
    JAX,
    ON_ONE_GPU,
    REHEARSALS,
    TORCH,
    assert_close,
    functions,
    numbers,
    over,
)

import gradbridge as gb

ROUNDS = [numbers(seed) for seed in range(3)]
between_libraries = over(("source", "target"), [*REHEARSALS, *ON_ONE_GPU])
either_copy = pytest.mark.parametrize("copy", [None, False])


def reuse_freed_memory(place, like):
    """`like` is an array of that size that is ready, so that nothing here waits."""
    return [like * np.nan for _ in range(8)] if place.on_gpu else []


@between_libraries
@either_copy
def test_the_consumer_waits_for_a_slow_kernel(source, target, copy):
    with source.side_stream(), target.side_stream():
        for values in ROUNDS:
            array = source.late(values) if source.on_gpu else source.array(values)
            assert_close(gb.convert(array, target.backend, copy=copy) * 2, 2 * values)


@over("source", [HOSTS[0], *GPUS])
def test_a_download_waits_for_a_slow_kernel(source):
    with source.side_stream():
        for seed in range(3):
            values = numbers(seed, (1024, 512))  # large enough to land in pinned memory
            np.testing.assert_array_equal(gb.convert(source.late(values), "numpy"), values)


@over("target", [HOSTS[2], *GPUS])
@pytest.mark.parametrize("rows", [1, 5000])
def test_the_host_array_may_change_right_after_an_upload(target, rows):
    pinned = torch.empty(rows, 1024, pin_memory=target.on_gpu).numpy()
    with target.side_stream():
        for seed, host in enumerate([np.empty_like(pinned), pinned] * 2):
            host[...] = seed
            target.stall()
            moved = gb.convert(host, target.backend)
            host[...] = -1
            assert_close(moved[:, ::512], seed)


@between_libraries
@either_copy
def test_the_source_may_be_freed_and_reused_right_after_the_hand_over(source, target, copy):
    with source.side_stream(), target.side_stream():
        like = source.array(ROUNDS[0])
        for values in ROUNDS:
            array = source.array(values)
            target.stall()
            result = gb.convert(array, target.backend, copy=copy) * 2
            del array
            others = reuse_freed_memory(source, like)
            assert_close(result, 2 * values)
            del others


@over(("source", "target"), [(HOSTS[0], HOSTS[2]), *(x for x in ON_ONE_GPU if x[0] != JAX)])
def test_the_source_may_be_written_right_after_a_hand_over_between_streams(source, target):
    with source.side_stream(), target.side_stream():
        for values in ROUNDS:
            array = source.array(values)
            target.stall()
            result = gb.convert(array, target.backend) * 2
            array *= 0
            assert_close(result, 2 * values)


def slow_square(place, seen):
    def forward(x):
        place.stall()
        return x * x

    def vjp(grad, output, x):
        place.stall()
        seen.append(current_stream(place))
        return 2 * x * grad

    return gb.primitive(forward, vjp, memory_bound=True)


def current_stream(place):
    if place != CUPY:
        return None
    import cupy

    return cupy.cuda.get_current_stream().ptr


@over(("source", "target"), [REHEARSALS[0], (TORCH, CUPY), (TORCH, JAX), (TORCH, HOSTS[1])])
@pytest.mark.parametrize("strategy", ["none", "balanced"])
def test_backward_from_torchs_thread_returns_to_the_streams_of_forward(source, target, strategy):
    bridge, seen, threads = gb.AutodiffBridge(source.backend, target.backend), [], []
    square = slow_square(target, seen)

    def delay(grad):
        threads.append(threading.current_thread())
        source.stall()
        return grad * 1

    with source.side_stream(), target.side_stream():
        for values in ROUNDS:
            x, weights = source.late(values).requires_grad_(), target.leaf(values + 1)
            with gb.checkpointing(strategy):
                y = bridge.from_target(square(bridge.into_target(x * 1)) * weights)
            y.register_hook(delay)
            (y * 3).sum().backward()
            others = reuse_freed_memory(source, x.detach())
            assert_close(x.grad, 6 * values * (values + 1))
            assert_close(weights.grad, 3 * values**2)
            del others
        assert set(seen) == {current_stream(target)}
    assert (threading.current_thread() not in threads) == source.on_gpu


@over(("source", "target"), [REHEARSALS[0], (TORCH, CUPY), (TORCH, JAX)])
def test_backward_may_be_called_outside_the_streams_of_forward(source, target):
    bridge, square = gb.AutodiffBridge(source.backend, target.backend), slow_square(target, [])
    for values in ROUNDS:
        with source.side_stream(), target.side_stream():
            x = source.late(values).requires_grad_()
            loss = bridge.from_target(square(bridge.into_target(x * 1))).sum()
        assert_close(torch.autograd.grad(loss, x)[0], 2 * values)


@over(("host", "guest"), [*REHEARSALS, *ON_ONE_GPU])
def test_wrap_is_ordered_on_a_side_stream(host, guest):
    seen = []

    def square(x):
        seen.append(current_stream(guest))
        guest.stall()
        return x * x

    step = gb.wrap(square, guest.library)
    with host.side_stream(), guest.side_stream():
        like = host.array(ROUNDS[0])
        for values in ROUNDS:
            x = host.leaf(values)
            host.stall()
            loss = (step(x * 2) * x).sum()
            others = reuse_freed_memory(host, like)
            host.stall()
            loss.backward()
            assert_close(x.grad, 12 * values**2)
            del others
        if (host, guest) == (TORCH, CUPY):
            assert set(seen) == {torch.cuda.current_stream().cuda_stream}


@over("host", [HOSTS[0], TORCH, CUPY])
def test_memory_lent_to_a_slow_jitted_function_is_not_reused_under_it(host):
    @jax.jit
    def slow_square(x):
        matrix = jnp.full((4096 if host.on_gpu else 4,) * 2, x[0, 0] * 0)
        for _ in range(12):
            matrix = jnp.matmul(matrix, matrix, precision="highest")
        return x * x + matrix[0, 0]

    step = gb.wrap(slow_square, "jax", device=host.device)
    with host.side_stream():
        like = host.array(ROUNDS[0])
        for values in ROUNDS:
            x = host.leaf(values)
            loss = step(x * 2).sum()
            others = reuse_freed_memory(host, like)
            loss.backward()
            assert_close(x.grad, 8 * values)
            del others


@over(("source", "target"), ON_ONE_GPU)
def test_nothing_waits_for_the_whole_gpu(source, target):
    bridge, bystander = gb.AutodiffBridge(source.backend, target.backend), torch.cuda.Stream()
    x = source.leaf(ROUNDS[0])

    def step():
        bridge.from_target(functions(target).sin(bridge.into_target(x))).sum().backward()

    for _ in range(3):
        step()
    with torch.cuda.stream(bystander):
        torch.cuda._sleep(60 * CYCLES)
    step()
    assert not bystander.query()
    bystander.synchronize()
    assert_close(x.grad, 4 * np.cos(ROUNDS[0]))
