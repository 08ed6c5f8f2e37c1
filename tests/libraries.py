"""Making and reading each library's arrays by its own means, so that no test trusts `convert`."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import textwrap
import tracemalloc

import array_api_strict
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import strict_adapter  # noqa: F401 (registers itself)
import torch

import gradbridge as gb

STRICT = "array_api_strict"
LIBRARIES = ["numpy", "torch", "jax"]
STRATEGIES = ["none", "balanced"]
ALL_CASES = bool(os.environ.get("GRADBRIDGE_ALL_CASES"))


def pairings(rows, columns):
    """Each row with one column, in turn. GRADBRIDGE_ALL_CASES=1 gives each row every column."""
    rows, columns = list(rows), list(columns)
    if ALL_CASES:
        return list(itertools.product(rows, columns))
    count = max(len(rows), len(columns))
    return [(rows[i % len(rows)], columns[i % len(columns)]) for i in range(count)]


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, None) or name)


def make(library, values, dtype="float32"):
    host = np.array(values).astype(numpy_dtype(dtype))
    if library == "torch" and hasattr(ml_dtypes, dtype):
        return torch.tensor(host.astype("float32")).to(getattr(torch, dtype))
    makers = {"numpy": np.array, "torch": torch.tensor, "jax": jnp.array}
    return makers.get(library, array_api_strict.asarray)(host)


def raw(array):
    return array.data if isinstance(array, gb.Tensor) else array


def library_of(array):
    kinds = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}
    return next((name for name, kind in kinds.items() if isinstance(raw(array), kind)), STRICT)


def dtype_of(array):
    return str(array.dtype).rpartition(".")[2]


def read(array):
    """A float64 or complex128 NumPy copy."""
    array = raw(array)
    wide = "complex128" if "complex" in dtype_of(array) else "float64"
    if isinstance(array, torch.Tensor):
        array = array.detach().to(getattr(torch, wide)).resolve_conj().resolve_neg().numpy()
    elif library_of(array) == STRICT:
        array = np.from_dlpack(array)
    return np.array(array).astype(wide)


def address(array):
    array = raw(array)
    if isinstance(array, torch.Tensor):
        return array.data_ptr()
    return array.unsafe_buffer_pointer() if isinstance(array, jax.Array) else array.ctypes.data


def leaf(library, values, dtype="float32"):
    """The library's differentiable leaf."""
    array = make(library, values, dtype)
    return array.requires_grad_() if library == "torch" else gb.tensor(array, requires_grad=True)


def close(found, expected, tolerance=1e-5):
    expected = expected if isinstance(expected, list | int | float | complex) else read(expected)
    assert read(found).shape == np.shape(expected)
    np.testing.assert_allclose(read(found), expected, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def numpy_memory():
    """Yields a function that gives the bytes now held, and the peak. No collector helps."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()
        gc.enable()


def run_python(code, **options):
    """Run code in an interpreter of its own, which must survive. Returns what it printed."""
    code = textwrap.dedent(code)
    hidden = [x for x in ("tensorflow", "warp", "drjit") if sys.modules.get(x, True) is None]
    setup = [
        "import atexit, gc, sys",
        f"sys.modules.update(dict.fromkeys({hidden}))",  # as conftest.py has
        f"gc.set_threshold{gc.get_threshold()}",
        "atexit.register(gc.freeze)",  # the collections at exit take a second
    ]
    command = [sys.executable, "-c", f"{'; '.join(setup)}\n{code}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
