"""Host memory. A NumPy array describes it on its way between any two libraries."""

import types
from collections.abc import Sequence

import numpy as np

ALIGNMENT = 64  # JAX shares only memory that is aligned to this many bytes


def is_host(device: str) -> bool:
    return device.startswith("cpu")


def address(host: np.ndarray) -> int:
    return host.__array_interface__["data"][0]


def aligned_copy(host: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """A compact copy that every library can share."""
    if dtype is None:
        dtype = host.dtype if host.dtype.isnative else host.dtype.newbyteorder("=")
    buffer = np.empty(host.size * dtype.itemsize + ALIGNMENT, np.uint8)
    copy = np.ndarray(host.shape, dtype, buffer, -address(buffer) % ALIGNMENT)
    if dtype is host.dtype:
        copy[...] = host
    else:
        with np.errstate(over="ignore", invalid="ignore"):  # overflow shows as inf, as in torch
            np.copyto(copy, host, casting="unsafe")
    return copy


def stride_obstacle(host: np.ndarray) -> str | None:
    """Why a library that counts strides in whole, forward elements cannot share this memory."""
    for stride in host.strides:
        if stride < 0:
            return "negative strides"
        if stride % host.itemsize:
            return "strides that are not whole elements"
    return None if host.flags.aligned else "misaligned memory"


def is_compact(shape: Sequence[int], strides: Sequence[int], step: int, pointer: int) -> bool:
    """Whether items of size `step` are aligned and row-major, even along axes of length 1."""
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride != step:
            return False
        step *= length
    return pointer % ALIGNMENT == 0


def unlocked(host: np.ndarray) -> np.ndarray:
    """The same memory without the read-only flag, which some consumers refuse."""
    if host.flags.writeable:
        return host
    interface = {**host.__array_interface__, "data": (address(host), False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=host))
