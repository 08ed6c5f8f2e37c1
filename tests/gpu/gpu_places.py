"""Where the tests' arrays live, and how to make a library's stream fall behind.

Each test body also runs on a few CPU places, which keeps it correct where there is no GPU.
"""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gradbridge as gb

CYCLES = 100_000_000  # about 50 ms
SPIN = r"""
extern "C" __global__ void spin(long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
}
"""


class Place(NamedTuple):
    library: str
    device: str

    def __str__(self):
        return f"{self.library} on {self.device}"

    @property
    def backend(self):
        return gb.Backend(self.library, device=self.device)

    @property
    def on_gpu(self):
        return self.device != "cpu"

    def array(self, values):
        return gb.convert(values, self.backend, copy=True)

    def leaf(self, values):
        if self.library == "torch":
            return self.array(values).requires_grad_()
        return gb.tensor(self.array(values), requires_grad=True)

    def holds(self, array):
        """Whether a raw array is here, by the libraries' own accounts."""
        kind, index = array.__dlpack_device__()
        package = type(array).__module__.partition(".")[0].removesuffix("lib")
        return (package, f"cuda:{index}" if kind == 2 else "cpu") == self

    def side_stream(self):
        """A block on a new stream that no other is ordered with. JAX keeps to its own."""
        if not self.on_gpu or self.library == "jax":
            return contextlib.nullcontext()
        if self.library == "torch":
            return torch.cuda.stream(torch.cuda.Stream(self.device))
        import cupy

        return cupy.cuda.Stream(non_blocking=True)

    def stall(self):
        """Queue slow work, behind which the library's next kernels must wait."""
        if self.library == "jax":
            _products(jnp.zeros((4096 if self.on_gpu else 4,) * 2, device=_jax_device(self)))
        elif self.on_gpu and self.library == "torch":
            torch.cuda._sleep(CYCLES)
        elif self.on_gpu:
            _spin()((1,), (1,), (np.int64(CYCLES),))

    def late(self, values):
        """The values, in memory that they will not reach for a while."""
        half = self.array(values / 2)
        self.stall()
        return half + half


@jax.jit
def _products(matrix):
    for _ in range(12):
        matrix = jnp.matmul(matrix, matrix, precision="highest")
    return matrix


def _jax_device(place):
    return jax.devices("gpu" if place.on_gpu else "cpu")[0]


@functools.cache
def _spin():
    import cupy

    return cupy.RawKernel(SPIN, "spin")


GPUS = [Place(library, "cuda:0") for library in ("torch", "cupy", "jax")]
HOSTS = [Place(library, "cpu") for library in ("torch", "numpy", "jax")]
TORCH, CUPY, JAX = GPUS
REHEARSALS = list(zip(HOSTS, [*HOSTS[1:], HOSTS[0]], strict=True))
ON_ONE_GPU = [(source, target) for source in GPUS for target in GPUS if source != target]
TO_AND_FROM_THE_HOST = [pair for x in GPUS for y in HOSTS for pair in ((x, y), (y, x))]


def over(names, cases):
    """Parametrise by places or tuples of them. A case that has a GPU in it is marked."""

    def parameter(case):
        case = (case,) if isinstance(case, Place) else case
        marks = [pytest.mark.gpu] if any(place.on_gpu for place in case) else []
        return pytest.param(*case, marks=marks, id=", ".join(map(str, case)))

    return pytest.mark.parametrize(names, list(map(parameter, cases)))


def numbers(seed=0, shape=(64, 48)):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32)


def read(array):
    """The values, by the library's own download, on its current stream."""
    if isinstance(array, gb.Tensor):
        array = array.detach().data
    if isinstance(array, torch.Tensor):
        return array.detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(read(found), expected, rtol=tolerance, atol=tolerance)


def functions(place):
    """The namespace for a place's differentiable arrays."""
    return torch if place.library == "torch" else gb.xp
