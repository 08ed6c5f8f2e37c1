"""NumPy's functions that rearrange elements, where they are not simply those of `gb.xp`."""

from typing import Any

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._ops.shapes import shape_of


def reshape(a: Any, shape: Any = None, order: str = "C", newshape: Any = None) -> Any:
    shape = newshape if shape is None else shape
    if order == "F":
        return xp.permute_dims(xp.reshape(xp.permute_dims(a), shape_of(shape)[::-1]))
    if order not in ("C", None):
        raise unsupported(f"order={order!r}", 'Pass "C" or "F"')
    return xp.reshape(a, shape)


def ravel(a: Any, order: str = "C") -> Any:
    return reshape(a, -1, order)
