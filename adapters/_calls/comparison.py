"""Whether a second run of a function gave the outputs of the first."""

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT, NARROW
from gradbridge.adapters._arrays.move import on_host, shape_of
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array


def not_repeated(name: str) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"{name} runs again for this derivative, so it must be pure, but it gave other values for "
        "the same arguments. Pass in as arguments its random numbers, and whatever else changes "
        "between its forward and its backward."
    )


def agree(first: Array, second: Array, computed_in: str | None = None) -> bool:
    """Whether two arrays are equal, but for the order in which a kernel happened to add."""
    if shape_of(first) != shape_of(second):
        return False
    if _equal_on_device(first, second):
        return True
    a, b = on_host(first), on_host(second)
    dtypes = {NUMPY.dtype_of(a), NUMPY.dtype_of(b), computed_in or NUMPY.dtype_of(a)}
    with np.errstate(all="ignore"):
        if (equal := np.array_equal(a, b)) or not dtypes.issubset(INEXACT):
            return equal
        tolerance = max(2e-2 if x in NARROW else float(np.finfo(x).eps) ** 0.5 for x in dtypes)
        wide = np.float32 if NUMPY.dtype_of(a) in NARROW else a.dtype
        a, b = a.astype(wide, copy=False), b.astype(a.dtype, copy=False).astype(wide, copy=False)
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))


def _equal_on_device(first: Array, second: Array) -> bool:
    """Whether both lie on one accelerator and have the same values, which spares the download."""
    owner = owner_of(first)
    if owner is not owner_of(second) or owner.dtype_of(first) != owner.dtype_of(second):
        return False
    together = owner.device_of(first) == owner.device_of(second) != "cpu"
    return together and not owner.computes_in_numpy and bool(owner.xp.all(first == second))
