"""`convert` and bridges to and from TensorFlow and MLX."""

import functools
import gc

import jax
import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
from ecosystem_routes import (
    ALL,
    ECOSYSTEMS,
    cases,
    close,
    dtype_of,
    each_ecosystem,
    gradient,
    library_of,
    make,
    read,
    tf,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gradbridge as gb

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "complex64"]
each_pair = pytest.mark.parametrize(
    ("ecosystem", "other"), cases(*((x, y) for x in ECOSYSTEMS for y in ALL))
)


def address(array):
    return array.data_ptr() if isinstance(array, torch.Tensor) else np.asarray(array).ctypes.data


@each_pair
def test_dtypes_and_shapes_cross_both_ways(ecosystem, other):
    with jax.enable_x64(True):
        for dtype in [*DTYPES, "float64"]:
            for values in ([[1, 0, 3]], 1, np.zeros((0, 2))):
                for source, target in ((ecosystem, other), (other, ecosystem)):
                    found = gb.convert(array := make(source, values, dtype), target)
                    assert (library_of(found), dtype_of(found)) == (target, dtype)
                    np.testing.assert_array_equal(read(found), read(array), strict=True)


@each_ecosystem
@settings(max_examples=30)
@given(data=st.data())
def test_any_view_keeps_its_values(ecosystem, data):
    dtype = data.draw(st.sampled_from(["f8", ">f4", "i2", "c8", ml_dtypes.bfloat16]))
    whole = (
        np.arange(24)
        .astype(dtype)
        .reshape(2, 3, 4)
        .transpose(data.draw(st.permutations([0, 1, 2])))
    )
    view = whole[data.draw(hnp.basic_indices(whole.shape, allow_newaxis=True))]
    np.testing.assert_array_equal(read(gb.convert(view, ecosystem)), read(view), strict=True)


@each_ecosystem
def test_unusual_sources(ecosystem):
    packed = np.zeros(3, [("flag", "u1"), ("value", "f4")])
    packed["value"] = [1, 2, 3]
    close(gb.convert(packed["value"], ecosystem), [1, 2, 3])
    close(gb.convert(np.broadcast_to(np.float32(2), (2,)), ecosystem), [2, 2])
    close(gb.convert(torch.tensor([1 + 2j]).conj(), ecosystem), [1 - 2j])
    close(gb.convert(torch.tensor([1 + 2j]).conj().imag, ecosystem), [-2])
    close(gb.convert(np.array([2**40 + 1]), ecosystem), [2**40 + 1], 0)
    close(gb.convert(np.array([1e300]), ecosystem), [1e300])


def test_views_of_mlx_leave_with_their_values():
    grid = mx.arange(6.0).reshape(2, 3)
    for view in (grid[::-1, ::-2], grid.T, mx.broadcast_to(grid[0], (2, 3))):
        for target in ("numpy", "torch", "jax"):
            close(gb.convert(view, target), view)
            close(gb.convert(view.astype(mx.bfloat16), target), view)


@each_ecosystem
def test_no_write_reaches_the_other_side(ecosystem):
    source = torch.ones(64)
    there = gb.convert(source, ecosystem)
    source += 1
    gb.convert(there, "torch").add_(1)
    gb.convert(there, "numpy", copy=True)[:] = 0
    close(there, [1.0] * 64)
    for dtype in ("float32", "bfloat16"):
        assert not gb.convert(make(ecosystem, [1, 2], dtype), "numpy").flags.writeable


@each_ecosystem
def test_memory_is_shared_where_that_is_safe_and_outlives_its_source(ecosystem):
    array = make(ecosystem, np.arange(4096))
    view = gb.convert(array, "numpy", copy=False)
    assert address(view) == address(array) == address(gb.convert(array, "torch", copy=False))
    del array
    gc.collect()
    make(ecosystem, np.zeros(4096))
    close(view, list(range(4096)))


def test_an_assignment_to_an_mlx_array_leaves_what_was_converted_alone():
    array = mx.arange(4.0) + 0
    view, same, tensor = gb.convert(array, "numpy"), gb.convert(array, "mlx"), gb.tensor(array)
    array += 1
    array[0] = 9
    mx.eval(array)
    tensor.data[0] = 9
    for each in (view, same, tensor):
        close(each, [0, 1, 2, 3])


def test_what_mlx_cannot_take_is_refused():
    with pytest.raises(BufferError, match="memory of its own"):
        gb.convert(np.ones(2), "mlx", copy=False)
    with pytest.raises(gb.BridgeError, match="mlx has no complex128"):
        gb.convert(np.ones(2, complex), "mlx")
    with pytest.raises(gb.BridgeError, match="mlx has no complex128"):
        gb.wrap(mx.sin, "mlx")(np.ones(2, complex))
    close(gb.wrap(mx.square, "mlx", dtype="complex64")(np.array([1j])), [-1])


@each_ecosystem
def test_casts(ecosystem):
    array = make(ecosystem, [1.5, -2.0, 70000.0])
    close(gb.convert(array, ecosystem, dtype="float16"), [1.5, -2, np.inf])
    close(gb.convert(array, "torch", dtype=make(ecosystem, 0, "int32").dtype), [1, -2, 70000])
    close(gb.convert(make(ecosystem, [3], "bfloat16"), ecosystem, dtype="complex64"), [3])
    close(gb.convert(make(ecosystem, [3], "bfloat16"), ecosystem, dtype="float16"), [3])
    assert np.isnan(read(gb.convert(array, "numpy", dtype="float8_e4m3fn"))[2])


@pytest.mark.tensorflow
def test_tensorflow_shares_constant_memory_and_reads_variables():
    for dtype in ("float32", "bfloat16"):
        source = make("jax", np.arange(64), dtype)
        assert address(gb.convert(source, "tensorflow")) == address(source)
    variable = tf.Variable(gb.convert(source := make("jax", [1, 2]), "tensorflow"))
    before = gb.convert(variable, "numpy")
    variable.assign_add([1, 1])
    variable.scatter_nd_add([[0]], [5.0])
    close(source, [1, 2]), close(before, [1, 2]), close(gb.convert(variable, "torch"), [7, 3])
    small = gb.convert(
        make("tensorflow", [2, 500], "bfloat16"), "tensorflow", dtype="float8_e4m3fn"
    )
    close(gb.convert(small, "torch"), [2, np.nan])


@pytest.mark.tensorflow
def test_tensors_without_dense_numbers():
    slices = tf.IndexedSlices(tf.ones((1, 2)), tf.constant([1]), tf.constant([2, 2]))
    close(gb.convert(slices, "torch"), [[0, 0], [1, 1]])
    for tensor in [tf.ragged.constant([[1.0], []])]:
        with pytest.raises(gb.BridgeError, match="no dense values"):
            gb.convert(tensor, "torch")
    with pytest.raises(gb.BridgeError, match="holds no numbers"):
        gb.convert(tf.constant("text"), "torch")


@pytest.mark.tensorflow
def test_a_second_device_of_tensorflow():
    there = gb.convert(np.ones(2, "float32"), "tensorflow", device="cpu:1")
    assert there.device.endswith("CPU:1")
    doubled = gb.wrap(lambda x: 2 * x, "torch")(there)
    assert doubled.device.endswith("CPU:1")
    close(doubled, [2, 2])


@each_ecosystem
def test_an_array_that_its_library_records_is_refused(ecosystem):
    stop = mx.stop_gradient if ecosystem == "mlx" else tf.stop_gradient
    constant = make(ecosystem, [1, 1])

    def inside(x):
        bridge = gb.AutodiffBridge(ecosystem, "torch")
        for leave in (lambda x: gb.convert({"x": x}, "torch"), bridge.into_target, gb.tensor):
            with pytest.raises(gb.BridgeError, match=r"gb\.wrap"):
                leave(x * x)
        close(gb.convert(stop(x), "torch"), [1, 2])
        doubled = stop(constant * 2) if ecosystem == "mlx" else constant * 2
        close(gb.convert(doubled, "torch"), [2, 2])
        half = gb.AutodiffBridge(
            ecosystem, gb.Backend(ecosystem, dtype="float16")
        )  # its own, so recorded
        return half.into_target(x * x)

    close(gradient(ecosystem, inside, [1, 2]), [2, 4])


def test_converting_after_an_inner_gradient_of_mlx_keeps_the_outer_graph():
    def loss(x):
        doubled = x * 2
        slope = mx.grad(lambda y: (y * y * doubled).sum())(x)
        close(gb.convert(mx.stop_gradient(doubled), "numpy"), [2, 4])
        return (doubled * slope).sum()

    close(mx.grad(loss)(mx.array([1.0, 2.0])), [24, 96])


@each_ecosystem
def test_stochastic_rounding_is_unbiased_and_the_same_in_every_library(ecosystem):
    values = np.full(4000, 1 + 2**-9, "float32")
    rounded = functools.partial(gb.convert, dtype="bfloat16", rounding="stochastic")
    expected = rounded(values, "numpy", key=1)
    assert abs(read(expected).mean() - values[0]) < 2**-12
    own, key = make(ecosystem, values), make(ecosystem, 1, "int32")
    for source, target in ((values, ecosystem), (own, ecosystem), (own, "torch")):
        found = rounded(source, target, key=key)
        assert (library_of(found), dtype_of(found)) == (target, "bfloat16")
        close(found, expected, 0)
    with pytest.raises(gb.BridgeError, match="with its derivative"):
        gradient(ecosystem, lambda x: rounded(x, ecosystem, key=1), [1])


def test_a_foreign_array_that_needs_a_gradient_is_refused():
    class Foreign:
        def __init__(self, requires_grad):
            values, self.requires_grad = np.ones(2), requires_grad
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

        __dlpack__ = None

    close(gb.convert(Foreign(False), "torch"), [1, 1])
    with pytest.raises(gb.BridgeError, match="needs a gradient"):
        gb.convert(Foreign(True), "torch")


@each_ecosystem
def test_the_tape_computes_on_its_arrays_across_a_bridge(ecosystem):
    def model(xp, x):
        hidden = xp.abs(x @ x.mT - 3)[[1, 0, 1]] * (x[0] > 0)
        return xp.sum(xp.tanh(hidden / 4), axis=0) + xp.real(xp.exp(x[1] * 1j))

    x = torch.tensor([[0.5, -1.0], [2.0, 0.25]], requires_grad=True)
    bridge = gb.AutodiffBridge("torch", ecosystem)
    there = model(gb.xp, bridge.into_target(x))
    assert library_of(there) == ecosystem
    found = torch.autograd.grad(bridge.from_target(there).sum(), x)
    close(found[0], torch.autograd.grad(model(torch, x).sum(), x)[0])
    close(gb.grad(lambda x: gb.xp.sum(x.at[[0]].set(0.0) * x))(make(ecosystem, [1, 2])), [0, 4])
    with pytest.raises(Exception, match=r"recording gradients|Invalid type|incompatible"):
        (mx if ecosystem == "mlx" else tf).sin(there)
