"""Sources that are valid but unusual: foreign DLPack producers, odd dtype objects, a JAX mesh."""

import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import LIBRARIES, STRICT, address, close, dtype_of, make

import gradbridge as gb


class Producer:
    """Another library's array. It copies unless it is told not to."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, copy=None, **options):
        return self.array.__dlpack__(copy=copy is not False, **options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class CopyingProducer(Producer):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("it has no memory to share")
        return super().__dlpack__(**options)


@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_copy_false_shares_a_foreign_producers_memory(target, producer):
    source = torch.arange(4.0)
    assert address(gb.convert(producer(source), target, copy=False)) == address(source)
    assert address(gb.xp.from_dlpack(producer(source), copy=False)) == address(source)


def test_copy_false_raises_if_the_producer_must_copy():
    close(gb.convert(CopyingProducer(np.ones(2)), "torch"), [1, 1])
    with pytest.raises(BufferError, match="no memory to share"):
        gb.convert(CopyingProducer(np.ones(2)), "torch", copy=False)


@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize("producer", [Producer, OldProducer])
@pytest.mark.parametrize("source", ["torch", "jax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"])
def test_a_foreign_producer_may_have_a_dtype_that_numpy_lacks(target, producer, source, dtype):
    moved = gb.convert(producer(make(source, [[1.5, -2], [0.25, 3]], dtype).T), target)
    gc.collect()
    assert dtype_of(moved) == dtype
    close(moved, [[1.5, 0.25], [-2, 3]], 0)


def odd_dtypes():
    for name in ("complex128", "complex64", "float64", "int64", "uint8", "bool"):
        yield pickle.loads(pickle.dumps(np.dtype(name)))
        yield np.dtype(name, metadata={"unit": "m"})
        yield np.dtype(name).newbyteorder()
    yield from map(np.dtype, (np.longlong, np.ulonglong, np.intc, np.uintc))


@pytest.mark.parametrize("target", ["torch", "jax", STRICT])
@pytest.mark.parametrize("dtype", list(odd_dtypes()), ids=str)
def test_a_dtype_counts_by_its_name(target, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    with jax.enable_x64():
        for each in (values, values.T, values[0, 1, ...]):
            moved = gb.convert(each, target)
            assert dtype_of(moved) == dtype.name
            close(moved, each.tolist(), 0)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"copy": True}], ids=str)
def test_convert_works_under_a_mesh(kind, options):
    committed = gb.convert(np.ones(2, "float32"), "jax")
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (kind,))):
        sharded = jax.device_put(jnp.ones(2), jax.P("a"))
        for source in (np.ones(2, "float32"), torch.ones(2)):
            close(gb.convert(source, "jax", **options) + sharded, [2, 2])
            close(jax.jit(lambda x, y=source: x + gb.convert(y, "jax", **options))(sharded), [2, 2])
        close(gb.convert(sharded, "jax", **options) + sharded, [2, 2])
        for source in (sharded, committed):
            close(gb.convert(source, "torch", **options), [1, 1])
        moved = gb.convert(committed, "jax", device="cpu:1", **options)
    assert moved.device == jax.devices()[1]


def test_asarray_with_copy_false_shares_or_raises():
    host, xp = np.ones(2), gb.xp
    x = gb.tensor(host, requires_grad=True)
    assert xp.asarray(x, dtype=xp.float64, copy=False) is x
    for obj, options in [(host, {}), (memoryview(host), {}), (host, {"dtype": torch.float64})]:
        assert address(xp.asarray(obj, copy=False, **options)) == address(host)
    for obj, options in [
        *((each, {"dtype": xp.float32}) for each in (x, host)),
        *((each, {}) for each in ([1.0], 1.0, [x, x])),
        (host[::-1], {"device": torch.device("cpu")}),
        (gb.tensor(jnp.ones(2)), {"device": jax.devices()[1]}),
    ]:
        with pytest.raises(ValueError, match="without a copy"):
            xp.asarray(obj, copy=False, **options)
