"""Every dtype and layout keeps its values on every route."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from libraries import LIBRARIES, STRICT, close, dtype_of, library_of, make, read, run_python

import gradbridge as gb

ROUTES = list(itertools.product(LIBRARIES, LIBRARIES))
TARGETS = [*LIBRARIES, STRICT]
DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
]


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_every_dtype_crosses_unchanged(source, target):
    with jax.enable_x64(True):
        for dtype in DTYPES:
            array = make(source, [[0, 1, 2], [3, 4, 6]], dtype)
            moved = gb.convert(array, target)
            assert (library_of(moved), dtype_of(moved)) == (target, dtype)
            close(moved, array, 0)


@pytest.mark.parametrize("target", ["torch", "jax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16"])
def test_every_bit_pattern_survives(target, dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    bits = np.arange(256**dtype.itemsize).astype(f"uint{8 * dtype.itemsize}")
    back = gb.convert(gb.convert(bits.view(dtype), target), "numpy")
    np.testing.assert_array_equal(back.view(bits.dtype), bits)


def odd_arrays():
    grid = np.arange(12, dtype="float32").reshape(3, 4)
    packed = np.zeros(3, [("flag", "u1"), ("value", "f4")])
    packed["value"] = [1, 2, 3]
    misaligned = np.zeros(13, "u1")[1:].view("f4")
    misaligned[:] = [4, 5, 6]
    locked = grid.copy()
    locked.flags.writeable = False
    return {
        "stepped": grid[::2, ::3],
        "transposed": grid.T,
        "broadcast": np.broadcast_to(grid[0], (2, 4)),
        "read-only": locked,
        "0-d": np.array(2.5, "float32"),
        "empty": grid[:, :0],
        "scalar": np.float32(1.5),
        "big-endian": grid.astype(">f4"),
        "struct field": packed["value"],
        "misaligned": misaligned,
        "matrix": grid.view(np.matrix),
    }


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", odd_arrays())
@pytest.mark.parametrize("options", [{}, {"copy": True}, {"dtype": "complex64"}], ids=str)
def test_odd_numpy_arrays(target, kind, options):
    array = odd_arrays()[kind]
    moved = gb.convert(array, target, **options)
    assert library_of(moved) == target
    close(moved, np.asarray(array), 0)


def test_inputs_that_kill_the_interpreter_with_raw_interop(tmp_path):
    run_python(f"""
        import numpy as np, torch, jax, gradbridge as gb
        for target in ("numpy", "torch", "jax"):
            for dtype in (None, "float16"):
                a = np.arange(4, dtype="f4")
                assert gb.convert(a[::-1], target, dtype=dtype).tolist() == [3, 2, 1, 0]
                assert gb.convert(a[None][::-1], target, dtype=dtype).tolist() == [[0, 1, 2, 3]]
                x = torch.ones(3, requires_grad=True)
                (null,) = torch.autograd.grad(x.sgn().sum(), x)
                assert gb.convert(null, target, dtype=dtype).tolist() == [0, 0, 0]
        np.arange(4, dtype="f4").tofile(path := {str(tmp_path / "mapped")!r})
        mapped = np.memmap(path, "f4", "r")
        assert gb.convert(mapped, "jax").tolist() == [0, 1, 2, 3]
        assert gb.convert(mapped, "torch").add_(1).tolist() == [1, 2, 3, 4]
        assert mapped.tolist() == [0, 1, 2, 3]
        module = torch.nn.Linear(512, 512).requires_grad_(False)
        expected, exported = module.weight.clone(), gb.convert(module.weight, "numpy")
        module.half()
        litter = [torch.zeros(512, 512) for _ in range(8)]
        assert (exported == expected.numpy()).all()
    """)


@given(
    st.data(),
    hnp.arrays("float32", hnp.array_shapes(min_dims=0, min_side=0, max_side=4)),
    st.sampled_from(TARGETS),
    st.sampled_from([None, True]),
)
def test_any_view_keeps_its_values(data, array, target, copy):
    view = np.asarray(array[data.draw(hnp.basic_indices(array.shape, allow_newaxis=True))])
    view = view.transpose(data.draw(st.permutations(range(view.ndim))))
    moved = gb.convert(view, target, copy=copy)
    assert tuple(moved.shape) == view.shape
    np.testing.assert_array_equal(gb.convert(moved, "numpy"), view)


@pytest.mark.parametrize("target", TARGETS)
def test_torch_views(target):
    z = torch.tensor([1 + 2j, 3 - 4j])
    close(gb.convert(z.conj(), target), [1 - 2j, 3 + 4j], 0)
    close(gb.convert(z.conj().imag, target), [-2, 4], 0)
    close(gb.convert(torch.tensor([1.0, 2.0]).expand(2, 2), target), [[1, 2], [1, 2]], 0)
    close(gb.convert(torch.arange(6.0).reshape(2, 3).T[1:], target), [[1, 4], [2, 5]], 0)


@pytest.mark.parametrize("source", ["numpy", "torch"])
def test_jax_without_x64_narrows_nothing_silently(source):
    for dtype in ("float64", "complex128"):
        with pytest.raises(gb.BridgeError, match=r"(?s)\['w'\].*x64.*dtype="):
            gb.convert({"w": make(source, [1e300], dtype)}, "jax")
    assert gb.convert(make(source, [1.5], "float64"), "jax", dtype="float32").tolist() == [1.5]
    fits = gb.convert(make(source, [-(2**31), 2**31 - 1], "int64"), "jax")
    assert (fits.dtype, fits.tolist()) == (jnp.int32, [-(2**31), 2**31 - 1])
    with pytest.raises(ValueError, match="do not fit"):
        gb.convert(make(source, [2**31], "int64"), "jax")


@pytest.mark.parametrize("target", TARGETS)
def test_a_sharded_jax_array_is_gathered(target):
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")), ("x",)), PartitionSpec("x"))
    close(gb.convert(jax.device_put(jnp.arange(4.0), sharding), target), [0, 1, 2, 3], 0)


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: np.ma.masked_array([1.0], [True]), "filled"),
        (lambda: np.array([object()]), "dtype object"),
        (lambda: np.array(["text"]), "no numbers"),
        (lambda: np.array(["2020"], "datetime64[Y]"), "no numbers"),
        (lambda: torch.empty(2, device="meta"), "meta tensor"),
        (deleted, "deleted or donated"),
        (lambda: jax.random.key(0), "no numbers"),
    ],
)
def test_arrays_without_plain_values_are_refused(target, build, remedy):
    with pytest.raises(gb.BridgeError, match=remedy):
        gb.convert(build(), target)


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_float8_overflow_is_nan_on_every_route(source, target):
    moved = gb.convert(make(source, [448, 460, 1000, -1000]), target, dtype="float8_e4m3fn")
    np.testing.assert_array_equal(read(moved), [448, 448, np.nan, np.nan])


@pytest.mark.parametrize(("source", "target"), ROUTES)
@pytest.mark.parametrize(("dtype", "bits"), [("float16", 10), ("bfloat16", 7)])
@pytest.mark.usefixtures("optimized_xla")
def test_float64_narrows_within_one_unit_in_the_last_place(source, target, dtype, bits):
    values = 1 + np.arange(1, 64) * 2.0 ** -(bits + 1) + 2.0**-40  # just above ties
    with jax.enable_x64(True):
        moved = gb.convert(make(source, values, "float64"), target, dtype=dtype)
    assert dtype_of(moved) == dtype
    assert np.abs(read(moved) - values).max() <= 2.0**-bits


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_a_lone_array_is_cast_as_asked(source, target):
    image = gb.convert(make(source, [0, 255], "uint8"), target, dtype="float32")
    assert (dtype_of(image), image.tolist()) == ("float32", [0, 255])
    with pytest.raises(TypeError, match="imaginary"):
        gb.convert(make(source, [1j], "complex64"), target, dtype="float32")
