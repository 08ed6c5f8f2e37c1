"""What an `np.ndarray` has and a Tensor lacks, or takes fewer arguments for."""

from types import MethodType

import numpy as np

from gradbridge.adapters._contract.types import DTypeLike, Function
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import subclasses
from gradbridge.autodiff._transforms.differentiable.buffers import Value
from gradbridge.autodiff._transforms.differentiable.builtin_calls import item, tolist
from gradbridge.autodiff._transforms.differentiable.values import is_tracked, plain


def view(x: Tensor, dtype: DTypeLike = None, type: Value = None) -> Tensor:
    for kind in (dtype, type):
        if kind is not np.ndarray and callable(kind) and subclasses.makes_subclass(kind):
            raise subclasses.refusal(kind.__name__)
    if dtype is None or dtype is np.ndarray or np.dtype(dtype) == x.dtype:
        return x.view()
    if not is_tracked(x):
        return plain(x).view(dtype)
    raise unsupported(f"A view of {x.dtype} as {np.dtype(dtype)}", "Use astype, or real and imag")


def astype(
    x: Tensor,
    dtype: DTypeLike,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tensor:
    if casting != "unsafe":
        np.empty(0, x.dtype).astype(dtype, casting=casting)  # type: ignore[call-overload]
    result = x.astype(dtype, copy=copy)
    laid_out = order not in "CF" or result._data.flags[f"{order}_CONTIGUOUS"]
    return result if laid_out else result.copy(order)


def argpartition(x: Tensor, *args: Value, **kwargs: Value) -> np.ndarray:
    return plain(x).argpartition(*args, **kwargs)


def compress(x: Tensor, condition: Value, *args: Value, **kwargs: Value) -> Tensor:
    return np.compress(condition, x, *args, **kwargs)  # type: ignore[return-value]


def is_integer(x: Tensor) -> bool:
    return plain(x).is_integer()


def setflags(x: Tensor, write: bool | None = None) -> None:
    """Code that runs on plain arrays writes to none that it has locked, so this has no effect."""


METHODS: dict[str, Function] = {
    each.__name__: each
    for each in (argpartition, astype, compress, is_integer, item, setflags, tolist, view)
}


def missing(x: Tensor, name: str) -> Value:
    """An attribute that a Tensor over NumPy lacks."""
    found = getattr(plain(x), name)  # or the plain call's error
    if name in METHODS:
        return MethodType(METHODS[name], x)
    if is_tracked(x) or name == "base":
        raise unsupported(f"An array's {name}", "Call detach() first if no gradient is wanted")
    return found
