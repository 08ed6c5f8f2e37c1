"""Stochastic rounding, against each narrow dtype's own list of values."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from libraries import LIBRARIES, STRICT, dtype_of, library_of, make, numpy_dtype, read

import gradbridge as gb
from gradbridge._rounding import StochasticRounding
from gradbridge.adapters._contract import registry

DTYPES = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e3m4"]
COUNT = 4000


def rounded(x, dtype, key=0, library="numpy"):
    return gb.convert(x, library, dtype=dtype, rounding="stochastic", key=key)


def values_of(dtype):
    size = numpy_dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        every = np.arange(256**size).astype(f"u{size}").view(numpy_dtype(dtype)).astype("float64")
    return np.unique(every[np.isfinite(every)])


VALUES = {dtype: values_of(dtype) for dtype in DTYPES}


@pytest.mark.parametrize("dtype", DTYPES)
@given(st.data(), st.floats(0, 1), st.sampled_from(["float32", "float64"]))
def test_it_picks_a_neighbour_as_often_as_makes_the_mean_exact(dtype, data, share, source):
    grid = VALUES[dtype]
    near_zero = st.integers(len(grid) // 2 - 9, len(grid) // 2 + 9)
    index = data.draw(near_zero | st.integers(0, len(grid) - 2))
    low, high = grid[index : index + 2]
    x = np.full(COUNT, low + share * (high - low), source)
    found, chance = read(rounded(x, dtype, index)), (float(x[0]) - low) / (high - low)
    assert set(found) <= {low, high}
    spread = (chance * (1 - chance) / COUNT) ** 0.5
    assert abs((found == high).mean() - chance) <= 5 * spread + 3 * (spread > 0) / COUNT


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_the_dtype_holds_or_cannot_hold_is_cast_as_ever(dtype):
    largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
    x = np.array(
        [*VALUES[dtype], -0.0, np.inf, -np.inf, np.nan, largest * 1.0001, 3.4e38], "float32"
    )
    assert rounded(x, dtype).tobytes() == gb.convert(x, "numpy", dtype=dtype).tobytes()


SAMPLE = np.random.default_rng(0).normal(size=(50, 700)) * np.logspace(-9, 1, 700)
SAMPLE = SAMPLE.astype("float32")


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("source", [*LIBRARIES, STRICT])
@pytest.mark.usefixtures("optimized_xla")
def test_a_key_gives_the_same_bits_in_every_library(source, dtype):
    expected = read(rounded(SAMPLE, dtype, 7))
    for target in LIBRARIES:
        found = rounded(make(source, SAMPLE), dtype, 7, target)
        assert (library_of(found), dtype_of(found)) == (target, dtype)
        assert np.array_equal(read(found), expected)


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.usefixtures("optimized_xla")
def test_the_route_for_device_memory_gives_those_bits_too(dtype):
    rounding = StochasticRounding("stochastic", 7, dtype)
    rounding._count = 1
    found = rounding._on_device(torch.tensor(SAMPLE), registry.named("torch"))
    assert np.array_equal(read(found), read(rounded(SAMPLE, dtype, 7)))


def test_under_jit():
    f = jax.jit(lambda tree, key: rounded(tree, "bfloat16", key, "jax"))
    tree = {"w": jnp.array(SAMPLE).at[0, 0].set(jnp.inf), "ids": jnp.arange(2)}
    for key in (jax.random.key(3), 5):
        found, expected = f(tree, key), rounded(tree, "bfloat16", key, "jax")
        assert np.array_equal(found["w"], expected["w"]) and found["ids"].dtype == "int32"
    assert jax.grad(lambda x: f(x, 0).astype("float32") * 3)(0.1) == 3
    with pytest.raises(gb.BridgeError, match="Pass key="):
        f(tree, None)


def test_keys_leaves_and_neighbours_are_independent():
    x = np.full(COUNT, 1 + 2**-8, "float32")  # halfway
    ups = [
        read(y) > 1 for key in (0, 1, 2**32, None, None) for y in rounded([x, x], "bfloat16", key)
    ]
    correlations = np.corrcoef([*ups, np.roll(ups[0], 1), np.roll(ups[2], 1)])
    assert abs(correlations - np.eye(len(correlations))).max() < 6 / COUNT**0.5


def test_small_updates_survive_only_with_it():
    nearest = stochastic = torch.ones(1000, dtype=torch.bfloat16)
    for step in range(100):
        nearest = (nearest.float() + 1e-3).bfloat16()
        stochastic = rounded(stochastic.float() + 1e-3, "bfloat16", step, "torch")
    assert (nearest == 1).all() and abs(stochastic.float().mean() - 1.1) < 0.005


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dtype": "float32"}, "Pass bfloat16"),
        ({"dtype": None}, "Pass bfloat16"),
        ({"rounding": "random"}, "unknown"),
        ({"rounding": "nearest"}, "takes no key"),
        ({"key": 0.5}, "one JAX random key or an integer"),
        ({"copy": False}, "cannot be shared"),
    ],
)
def test_mistakes_are_named(options, complaint):
    with pytest.raises(gb.BridgeError, match=complaint):
        gb.convert(
            SAMPLE, "torch", **{"dtype": "bf16", "rounding": "stochastic", "key": 0, **options}
        )
