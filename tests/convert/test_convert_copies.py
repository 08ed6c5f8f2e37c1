"""The three values of `copy`."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import LIBRARIES, address, close, make

import gradbridge as gb

ROUTES = list(itertools.product(LIBRARIES, LIBRARIES))


def aligned(library, dtype="float32"):
    array = make(library, np.ones(64), dtype)
    return gb.convert(array, library, copy=True)


@pytest.mark.parametrize(("source", "target"), ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_what_is_shared(source, target, dtype):
    array = aligned(source, dtype)
    breaks_a_promise = (target == "jax" != source) or (source, target) == ("jax", "torch")
    assert (address(gb.convert(array, target)) != address(array)) == breaks_a_promise
    assert address(gb.convert(array, target, copy=False)) == address(array)
    assert address(gb.convert(array, target, copy=True)) != address(array)


@pytest.mark.parametrize("source", ["numpy", "torch"])
@pytest.mark.parametrize("options", [{}, {"copy": True}, {"dtype": "bfloat16"}], ids=str)
def test_a_jax_array_never_changes(source, options):
    for _ in range(5):
        array = gb.convert(make(source, np.ones(2**20)), source, copy=True)
        moved = gb.convert(array, "jax", **options)
        array[:] = 7
        assert (np.asarray(moved) == 1).all()


def test_jax_memory_never_becomes_writable():
    array = jnp.ones(64)
    gb.convert(array, "torch").add_(1)
    with pytest.raises(ValueError, match="read-only"):
        gb.convert(array, "numpy")[0] = 2
    gb.convert(array, "numpy", copy=True)[0] = 2
    gb.convert(array, "numpy", copy=True, dtype="float16")[0] = 2
    gb.convert(gb.convert(array, "numpy"), "torch").add_(1)
    assert array.tolist() == [1] * 64


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_tensor_cannot_be_written_through_a_conversion(library):
    tensor = gb.tensor(make(library, [1, 2]))
    gb.convert(tensor, "torch").add_(1)
    close(tensor, [1, 2], 0)


@pytest.mark.parametrize(
    ("array", "target", "options", "reason"),
    [
        (np.ones(4, "f4")[::-1], "torch", {}, "negative strides"),
        (np.ones(4, ">f4"), "torch", {}, "byte order"),
        (np.ones(4, "f4"), "torch", {"dtype": "float16"}, "cast"),
        (torch.ones(4, 4).T, "jax", {}, "row-major"),
        (torch.ones(32)[1:], "jax", {}, "aligned"),
        (torch.ones(2, dtype=torch.complex64).conj(), "numpy", {}, "conjugation"),
        (jnp.ones(2), "jax", {"device": "cpu:1"}, "move"),
    ],
)
def test_copy_false_says_why_it_cannot_share(array, target, options, reason):
    with pytest.raises(BufferError, match=reason) as caught:
        gb.convert(array, target, copy=False, **options)
    assert isinstance(caught.value, gb.BridgeError)


def test_copy_takes_only_its_three_values():
    with pytest.raises(TypeError, match="None, True or False"):
        gb.convert(np.ones(1), "torch", copy="never")


def test_recording_arrays_are_refused():
    for array in (torch.ones(2, requires_grad=True), gb.tensor([1.0, 1.0], requires_grad=True)):
        with pytest.raises(gb.BridgeError, match=r"(?s)AutodiffBridge.*detach\(\)"):
            gb.convert(array, "numpy")
        close(gb.convert(array.detach(), "numpy"), [1, 1], 0)
        with torch.no_grad(), gb.no_grad():
            close(gb.convert(array, "numpy"), [1, 1], 0)
