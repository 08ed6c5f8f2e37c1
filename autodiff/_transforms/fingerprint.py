"""A few numbers by which a checkpoint knows its outputs again, without keeping them."""

import math
import zlib
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Shape
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._ops.dtypes import finfo
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.numbers import in_double, placed_like

_PARTS = 256


class Fingerprint(NamedTuple):
    shape: Shape
    numbers: np.ndarray
    tolerance: float  # for each of the numbers

    def matches(self, other: "Fingerprint") -> bool:
        alike = (self.shape, self.numbers.shape) == (other.shape, other.numbers.shape)
        return alike and np.allclose(self.numbers, other.numbers, 0, self.tolerance)


def exact(tensor: Tensor) -> Fingerprint:
    """It matches only the same bits."""
    values = Move(tensor._checked(), NUMPY, quiet=True).array
    checksum = zlib.crc32(values.ravel().view(np.uint8).data)
    return Fingerprint(tensor.shape, np.array([checksum]), 0)


def approximate(tensor: Tensor) -> Fingerprint:
    """It matches values that agree in the first half of their digits, as reordered sums do.

    The numbers are randomly weighted sums over parts of the array, so only they leave a GPU.
    """
    data, adapter = tensor._checked(), tensor._adapter
    if adapter.computes_in_numpy:
        data, adapter = Move(data, NUMPY, quiet=True).array, NUMPY
    xp, length = adapter.xp, tensor.size // _PARTS
    flat = xp.reshape(cast(data, "float32", only_from=NARROW), (-1,))
    flat = xp.where(xp.isfinite(flat), flat, 0)
    parts, rest = xp.reshape(flat[: _PARTS * length], (_PARTS, length)), flat[_PARTS * length :]
    weights = np.random.default_rng(0).normal(size=length) / math.sqrt(length or 1)
    sums = xp.sum(parts * placed_like(flat, weights), axis=1) if length else rest[:0]
    numbers = in_double(xp.concat([sums, rest]))
    digits = math.sqrt(float(finfo(dtype_of(data)).eps))
    return Fingerprint(tensor.shape, numbers, digits * abs(numbers).max(initial=0))
