"""Trees, backends, dtypes and devices, in every spelling."""

import collections

import array_api_strict
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from libraries import LIBRARIES, STRICT, close, dtype_of, library_of, make, run_python

import gradbridge as gb

Pair = collections.namedtuple("Pair", "left right")


class Batch(dict):
    pass


def test_a_tree_keeps_its_shape_and_its_labels():
    tree = {
        "z": [np.ones(2), (torch.tensor([1, 2]), None)],
        "a": Pair(jnp.array([True]), "text"),
        "batch": Batch(phase=np.ones(1, "complex64")),
        "rate": 0.1,
    }
    moved = gb.convert(tree, "torch", dtype="float16")
    assert list(moved) == ["z", "a", "batch", "rate"]
    assert (type(moved["a"]), type(moved["batch"])) == (Pair, Batch)
    assert (moved["z"][1][1], moved["a"].right, moved["rate"]) == (None, "text", 0.1)
    arrays = moved["z"][0], moved["z"][1][0], moved["a"].left, moved["batch"]["phase"]
    assert [x.dtype for x in arrays] == [torch.float16, torch.int64, torch.bool, torch.complex64]


def test_a_backends_dtype_leaves_lone_labels_alone():
    assert gb.convert(np.arange(2), gb.Backend("torch", dtype="float16")).dtype == torch.int64


def test_cyclic_and_deep_trees_are_refused():
    cyclic, subclassed, deep = [np.ones(1)], Batch(x=np.ones(1)), np.ones(1)
    cyclic += [cyclic, cyclic]
    subclassed["self"] = subclassed
    for _ in range(100_000):
        deep = [deep]
    for tree in (cyclic, subclassed, deep):
        with pytest.raises(ValueError, match=r"contains itself, or is nested over \d+"):
            gb.convert(tree, "torch")


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "bf16", torch.bfloat16, jnp.bfloat16, ml_dtypes.bfloat16]
)
def test_dtype_spellings(dtype):
    assert gb.Backend("numpy", dtype=dtype) == gb.Backend("numpy", dtype="bfloat16")


@pytest.mark.parametrize("device", ["cpu", "cpu:0", torch.device("cpu"), jax.devices("cpu")[0]])
def test_device_spellings(device):
    assert gb.Backend("numpy", device=device).device == "cpu"


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"library": "theano"}, ValueError, "numpy, torch, jax, cupy"),
        ({"library": torch}, TypeError, "library's name"),
        ({"library": "numpy", "dtype": "float"}, TypeError, "32 bits in torch and 64 in NumPy"),
        ({"library": "numpy", "dtype": "halfish"}, TypeError, "not a numeric dtype"),
        ({"library": STRICT, "dtype": "float16"}, TypeError, "has no float16"),
        ({"library": "numpy", "device": "cuda:0"}, ValueError, "Use one of: cpu"),
        ({"library": "numpy", "device": 0}, TypeError, "not a device"),
    ],
)
def test_bad_backends(arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        gb.Backend(**arguments)
    assert isinstance(caught.value, gb.BridgeError)


@pytest.mark.parametrize("source", [*LIBRARIES, STRICT])
def test_device_moves(source):
    second = {"jax": jax.devices("cpu")[1], STRICT: array_api_strict.Device("device1")}
    for target, device in second.items():
        moved = gb.convert(make(source, [1, 2]), target, device=device)
        assert moved.device == gb.convert(moved, target).device == device
        back = gb.convert(moved, source, device="cpu")
        assert (library_of(back), back.device) == (source, make(source, 0).device)
        close(back, [1, 2], 0)


class Exporter:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("target", LIBRARIES)
def test_any_dlpack_object_is_a_source(target):
    moved = gb.convert([Exporter(np.arange(3.0)[::-1])], target, dtype="float32")[0]
    assert (library_of(moved), dtype_of(moved), moved.tolist()) == (target, "float32", [2, 1, 0])
    with pytest.raises(BufferError, match="Exporter did not hand over"):
        gb.convert(Exporter(np.ones(1, ">f4")), target)


def test_tracers_are_sent_to_wrap():
    with pytest.raises(TypeError, match=r"gb\.wrap"):
        jax.jit(lambda x: gb.convert(x, "numpy"))(jnp.ones(1))
    with pytest.raises(TypeError, match=r"gb\.wrap"):
        torch.func.vmap(lambda x: gb.convert(x, "numpy"))(torch.ones(2, 1))


def test_what_is_missing_is_named():
    printed = run_python("""
        import os, sys
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        sys.modules["torch"] = sys.modules["jax"] = None
        import gradbridge as gb
        for library in ("torch", "jax", "cupy"):
            try:
                gb.Backend(library)
            except gb.BridgeError as error:
                print(isinstance(error, ImportError), error)
    """)
    torch_line, jax_line, cupy_line = printed.splitlines()
    assert torch_line.startswith("True") and "[torch] extra" in torch_line
    assert jax_line.startswith("True") and "[jax] extra" in jax_line
    assert "no CUDA GPU" in cupy_line or "[cupy] extra" in cupy_line
