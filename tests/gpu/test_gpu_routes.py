"""Every route of convert, AutodiffBridge and wrap that has a GPU at either end."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gpu_places import (
    CUPY,
    GPUS,
    HOSTS,
    JAX,
    ON_ONE_GPU,
    REHEARSALS,
    TO_AND_FROM_THE_HOST,
    TORCH,
    Place,
    assert_close,
    functions,
    numbers,
    over,
    read,
)

import gradbridge as gb
from gradbridge.adapters._contract import registry

ROUTES = [*REHEARSALS, *ON_ONE_GPU, *TO_AND_FROM_THE_HOST]
every_route = over(("source", "target"), ROUTES)
X = numbers()
SLOPE = np.cos(X) * X + np.sin(X)  # of x sin(x)


def written_in(place):
    xp = {"torch": torch, "jax": jnp}.get(place.library, gb.xp)
    return lambda x: xp.sin(x) * x


@every_route
def test_convert_keeps_the_values_of_each_dtype(source, target):
    for dtype in ("bool", "uint8", "int32", "float16", "bfloat16", "float32", "complex64"):
        values = gb.convert(np.arange(6, dtype=np.float32), "numpy", dtype=dtype)
        moved = gb.convert(source.array(values), target.backend)
        assert target.holds(moved) if dtype != "bfloat16" else "bfloat16" in str(moved.dtype)
        back = gb.convert(moved, "numpy")
        assert back.dtype == values.dtype and back.tolist() == values.tolist()


@every_route
def test_convert_keeps_the_values_of_each_layout(source, target):
    views = [np.s_[:], np.s_[::2, 1::3], np.s_[3, 1:], np.s_[:0], np.s_[1, 2, ...], np.s_[:, :1]]
    for view in views + [np.s_[::-1]] * (source.library != "torch"):
        for array, expected in (source.array(X), X), (source.array(X).T, X.T):
            moved = gb.convert(array[view], target.backend)
            assert tuple(moved.shape) == expected[view].shape
            assert_close(moved * 2, expected[view] * 2)


@every_route
def test_convert_casts_on_the_way(source, target):
    narrow = gb.convert(source.array(X), target.backend, dtype="float16")
    wide = gb.convert(narrow, source.backend, dtype="float32")
    assert target.holds(narrow) and source.holds(wide)
    np.testing.assert_array_equal(read(wide), X.astype(np.float16).astype(np.float32), strict=True)


@every_route
def test_a_copy_is_independent_both_ways(source, target):
    array = source.array(X)
    moved = gb.convert(array, target.backend, copy=True)
    if target.library != "jax":
        moved[0] = 0
        assert_close(gb.convert(array, "numpy"), X)
    if source.library != "jax":
        array[1] = 0
    assert_close(moved[1:], X[1:])


@over("place", [HOSTS[0], *GPUS])
def test_a_large_array_goes_there_and_back(place):
    values = np.arange(5_000_003, dtype=np.float32)  # staged in chunks, of which the last is short
    array = gb.convert(values.copy(), place.backend)
    np.testing.assert_array_equal(read(array), values)
    np.testing.assert_array_equal(gb.convert(array, "numpy"), values)


@every_route
@pytest.mark.parametrize("strategy", ["none", "balanced"])
def test_a_bridge_returns_the_gradient_to_where_it_belongs(source, target, strategy):
    narrow = gb.Backend(target.library, device=target.device, dtype="float16")
    bridge, x = gb.AutodiffBridge(source.backend, narrow), source.leaf(X)
    with gb.checkpointing(strategy):
        inside = bridge.into_target(x)
        back = bridge.from_target(functions(target).sin(inside) * inside, like=x)
        loss = (back * x).sum()
    loss.backward()
    assert source.holds(x.grad) and x.grad.dtype == x.dtype
    assert_close(x.grad, SLOPE * X + np.sin(X) * X, 1e-2)


@over(("source", "target"), [REHEARSALS[0], (TORCH, CUPY), (TORCH, JAX), (TORCH, HOSTS[1])])
@pytest.mark.parametrize("way", ["bridge", "wrap"])
def test_a_second_derivative_crosses(source, target, way):
    x, bridge = source.leaf(X), gb.AutodiffBridge(source.backend, target.backend)
    if way == "wrap":
        y = gb.wrap(written_in(target), target.backend)(x)
    else:
        inside = bridge.into_target(x)
        y = bridge.from_target(gb.xp.sin(inside) * inside)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 2 * np.cos(X) - X * np.sin(X))


@over(("host", "guest"), ROUTES)
def test_wrap_gives_the_native_gradient_on_the_hosts_device(host, guest):
    x = host.leaf(X)
    y = gb.wrap(written_in(guest), guest.backend)(x)
    y.sum().backward()
    assert host.holds(x.grad)
    assert_close(y, np.sin(X) * X)
    assert_close(x.grad, SLOPE)


@over(("host", "guest"), [(HOSTS[0], HOSTS[2]), (TORCH, JAX), (CUPY, JAX), (HOSTS[0], JAX)])
def test_wrap_lends_memory_to_a_jitted_function(host, guest):
    x = host.leaf(X)
    gb.wrap(jax.jit(written_in(guest)), guest.backend)(x.T).sum().backward()
    assert host.holds(x.grad)
    assert_close(x.grad, SLOPE)


@over(("host", "guest"), [(HOSTS[2], HOSTS[0]), (JAX, TORCH), (JAX, CUPY), (JAX, HOSTS[1])])
def test_wrap_runs_inside_a_compiled_jax_program(host, guest):
    step = gb.wrap(written_in(guest), guest.library)
    loss = jax.jit(jax.grad(lambda x: jax.vmap(step)(x).sum()))
    for _ in range(2):
        grad = loss(host.late(X))
        assert host.holds(grad)
        assert_close(grad, SLOPE)


@over("host", [HOSTS[2], JAX])
def test_a_wrapped_modules_dropout_has_one_mask_for_both_passes(host):
    apply, params, buffers = gb.wrap_module(torch.nn.Dropout(0.5), host="jax")

    def loss(x):
        out = apply(params, buffers, x, key=jax.random.key(0))[0]
        return out.sum(), out

    grad, out = jax.jit(jax.grad(loss, has_aux=True))(host.array(X))
    assert 0.4 < (read(out) == 0).mean() < 0.6
    assert_close(grad, read(out) / X)


@over(("source", "target"), ON_ONE_GPU)
def test_nothing_goes_through_the_host_on_one_gpu(source, target, monkeypatch):
    x, bridge = source.leaf(X), gb.AutodiffBridge(source.backend, target.backend)
    for place in GPUS:
        adapter = type(registry.named(place.library))
        monkeypatch.setattr(adapter, "to_host", lambda *_: pytest.fail("a download"))
    inside = bridge.into_target(x)
    bridge.from_target(functions(target).sin(inside) * inside).sum().backward()
    gb.wrap(written_in(target), target.library)(x).sum().backward()
    assert_close(x.grad, 2 * SLOPE)


@over(("source", "target"), [REHEARSALS[0], *ON_ONE_GPU])
def test_sharing_on_request_keeps_the_address(source, target):
    def address(array):
        if isinstance(array, jax.Array):
            return array.unsafe_buffer_pointer()
        if isinstance(array, torch.Tensor):
            return array.data_ptr()
        return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr

    array = source.array(X)
    assert address(gb.convert(array, target.library, copy=False)) == address(array)
    if "jax" not in (source.library, target.library):
        assert address(gb.convert(array, target.library)) == address(array)


@over(("source", "target"), [(HOSTS[1], CUPY), (HOSTS[0], CUPY)])
def test_balanced_drops_a_gpu_copy_of_a_live_host_array(source, target):
    weights, x = source.leaf(X), target.leaf(X + 1)
    with gb.checkpointing("balanced"):
        moved = gb.AutodiffBridge(source.backend, target.backend).into_target(weights)
        memory, loss = weakref.ref(moved.detach().data), (moved * x).sum()
    del moved
    assert memory() is None
    loss.backward()
    assert_close(x.grad, X)
    assert_close(weights.grad, X + 1)


@over(("source", "target"), [(HOSTS[1], TORCH), (HOSTS[0], TORCH)])
def test_balanced_drops_such_a_copy_from_torchs_graph_too(source, target):
    weights, x = source.leaf(X), target.leaf(X + 1)
    with gb.checkpointing("balanced"):
        moved = gb.AutodiffBridge(source.backend, target.backend).into_target(weights)
        memory, loss = weakref.ref(moved.untyped_storage()), (moved * x).sum()
    del moved
    assert memory() is None
    loss.backward()
    assert_close(x.grad, X)
    assert_close(weights.grad, X + 1)


@pytest.mark.gpu
def test_pinned_and_managed_memory_reach_every_library():
    import cupy

    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        managed = cupy.asarray(X, blocking=True)
    for array in (torch.tensor(X).pin_memory(), managed):
        for target in (*GPUS, *HOSTS):
            assert_close(gb.convert(array, target.backend), X)


@pytest.mark.gpu
def test_fp8_crosses_between_torch_and_jax_and_is_refused_by_cupy():
    narrow = torch.arange(4.0, device="cuda:0").to(torch.float8_e4m3fn)
    assert gb.convert(gb.convert(narrow, "jax"), "torch").float().tolist() == [0, 1, 2, 3]
    assert gb.convert(narrow, "cupy", dtype="float32").tolist() == [0, 1, 2, 3]
    with pytest.raises(gb.BridgeError, match="cupy has no float8"):
        gb.convert(narrow, "cupy")


@over(("source", "target"), ON_ONE_GPU)
def test_the_arrays_gpu_is_used_and_not_the_current_one(source, target):
    """With one GPU, the last is the current one, and this proves nothing new."""
    last = Place(source.library, f"cuda:{torch.cuda.device_count() - 1}")
    x = last.leaf(X)
    for there in (target.library, target.backend):
        bridge = gb.AutodiffBridge(last.backend, there)
        inside = bridge.into_target(x)
        bridge.from_target(functions(target).sin(inside) * inside).sum().backward()
    gb.wrap(written_in(target), target.library)(x).sum().backward()
    assert Place(target.library, last.device).holds(gb.convert(last.array(X), target.library))
    assert last.holds(x.grad) and torch.cuda.current_device() == 0
    assert_close(x.grad, 3 * SLOPE)


@over("place", [HOSTS[1], *GPUS])
def test_the_scaler_saves_tiny_gradients_and_sees_overflow(place):
    narrow = gb.Backend(place.library, device=place.device, dtype="float16")
    bridge, scaler = gb.AutodiffBridge(place.backend, narrow), gb.amp.LossScaler()
    small, large = place.leaf(X), place.leaf(X)
    for x, slope in (small, 1e-8), (large, 10):
        scaler.scale(bridge.from_target(bridge.into_target(x), like=x).sum() * slope).backward()
    assert scaler.unscale(small) and not scaler.unscale(large)
    np.testing.assert_allclose(read(small.grad), 1e-8, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_staged_transfers_keep_their_values_when_the_staging_is_reused(library, dtype):
    values = np.random.default_rng(0).integers(256, size=(7, 5_000_011), dtype=np.uint8)
    host = gb.convert(values, "numpy", dtype=dtype)
    on_gpu = gb.convert(host, library, device="cuda:0")
    host[...] = 0
    first = gb.convert(on_gpu, "numpy")
    for _ in range(3):
        gb.convert(gb.convert(host, library, device="cuda:0"), "numpy")
    assert first.dtype == host.dtype and (first.astype(np.uint8) == values).all()
    first[...] = 0
    assert (gb.convert(on_gpu, "numpy").astype(np.uint8) == values).all()
