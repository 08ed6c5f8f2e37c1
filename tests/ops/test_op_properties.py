"""Random index expressions, einsums and broadcasts, against NumPy on plain arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from libraries import STRICT
from op_inputs import GPUS, make, read, tracked

import gradbridge as gb

LIBRARIES = ["numpy", "torch", STRICT, *GPUS]


def numbered(shape):
    return np.arange(1.0, np.prod(shape, dtype=int) + 1).reshape(shape)


@st.composite
def shapes_and_keys(draw):
    """Every kind of index, mixed. The index arrays and masks all select `count` elements."""
    shape, count = (
        draw(arrays.array_shapes(max_dims=4, min_side=2, max_side=4)),
        draw(st.integers(0, 2)),
    )
    key = []
    for size in shape:
        place = st.integers(-size, size - 1)
        several = st.lists(place, min_size=count, max_size=count)
        mask = st.permutations([True] * count + [False] * (size - count)).map(np.array)
        column = st.lists(place, min_size=2, max_size=2).map(lambda x: np.array(x)[:, None])
        key.append(draw(place | st.slices(size) | several | mask | column | place.map(np.int32)))
    start = draw(st.integers(0, len(key)))
    stop = draw(st.integers(start, len(key)))
    key[start:stop] = draw(st.sampled_from([key[start:stop], [...], [None, ...], [..., True]]))
    return shape, tuple(key)


def check_key(library, shape, key, dtype="float64"):
    values = numbered(shape)
    x = tracked(library, values, dtype)
    weights = numbered(values[key].shape)
    np.testing.assert_array_equal(read(x[key]), values[key], strict=True)
    x[key].backward(make(library, weights, dtype))
    scattered = np.zeros(shape)
    np.add.at(scattered, key, weights)
    np.testing.assert_array_equal(read(x.grad), scattered)

    update = tracked(library, -weights, dtype)
    np.testing.assert_array_equal(read(x.at[key].add(update)), values - scattered)
    written = values.copy()
    written[key] = -weights
    x.grad, result = None, x.at[key].set(update)
    np.testing.assert_array_equal(read(result), written)
    result.sum().backward()
    np.testing.assert_array_equal(read(x.grad), written > 0)
    np.testing.assert_array_equal(read(update.grad), np.isin(-weights, written))


@pytest.mark.parametrize("library", LIBRARIES)
@settings(max_examples=150)
@given(shapes_and_keys())
def test_any_key_reads_and_updates_as_in_numpy(library, shape_and_key):
    check_key(library, *shape_and_key)


def test_jax_takes_a_mixed_key():
    check_key("jax", (2, 3, 3), (1, slice(None, None, -2), [0, 0]), "float32")


@st.composite
def einsums(draw):
    sizes = {label: draw(st.integers(0, 3)) for label in "ijkL"}
    terms = draw(st.lists(st.text("ijkL", max_size=3), min_size=1, max_size=4))
    batches = draw(
        st.lists(st.sampled_from([None, (), (2,), (1,), (3, 1)]), min_size=4, max_size=4)
    )
    shapes = [
        (*(batch or ()), *map(sizes.get, x)) for x, batch in zip(terms, batches, strict=False)
    ]
    written = ",".join("..." * (b is not None) + x for x, b in zip(terms, batches, strict=False))
    kept = draw(st.permutations(sorted(set("".join(terms)))))[: draw(st.integers(0, 4))]
    return written + draw(st.sampled_from(["", "->..." + "".join(kept)])), shapes


@pytest.mark.parametrize("library", LIBRARIES)
@given(einsums())
def test_any_einsum_is_numpys(library, einsum):
    subscripts, shapes = einsum
    values = [np.cos(numbered(shape)) for shape in shapes]
    operands = [tracked(library, each, "float64") for each in values]
    result, expected = np.einsum(subscripts, *operands), np.einsum(subscripts, *values)
    np.testing.assert_allclose(read(result), expected, atol=1e-12, strict=True)
    weights = np.sin(numbered(expected.shape))
    result.backward(make(library, weights))
    for index, operand in enumerate(operands):  # it is linear in each, so a difference is exact
        direction = np.sin(2 * numbered(operand.shape))
        moved = np.einsum(subscripts, *values[:index], direction, *values[index + 1 :])
        assert np.sum(read(operand.grad) * direction) == pytest.approx(np.sum(weights * moved))


@given(
    arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3),
    st.sampled_from([1, 1j]),
)
def test_matmul_broadcasts_as_numpy_does(shapes, unit):
    x, y = (np.cos(numbered(shape)) for shape in shapes.input_shapes)
    assert (gb.tensor(x) @ y).shape == shapes.result_shape
    gb.check_grads(np.matmul, (np.asarray(x * unit), y), order=2)


@given(
    arrays.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_dims=3, max_side=3),
    st.sampled_from([np.add, np.divide, np.power, np.maximum, np.arctan2, np.logaddexp]),
)
def test_broadcasting_is_undone(shapes, function):
    x, y, z = (
        np.asarray(2 + np.cos(numbered(x) + i / 3)) for i, x in enumerate(shapes.input_shapes)
    )
    gb.check_grads(lambda x, y: np.where(z > 2, function(x, y), y), (x, y))
