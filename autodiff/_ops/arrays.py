"""Helpers for the ops, which take a Tensor, a raw array or a number alike."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradbridge.adapters._arrays.dtypes import INEXACT, KIND
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.backend import parse_dtype
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.adapters._contract.types import Array, Axes, DTypeLike
from gradbridge.autodiff._engine.generic import cast, dtype_of, native_device
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped


def unsupported(what: str, instead: str = "Use another function of gb.xp") -> BridgeTypeError:
    """The error for a call without a derivative. `instead` is a remedy, without its full stop."""
    return BridgeTypeError(
        f"{what} has no derivative here. {instead}, or give the code one with gb.primitive."
    )


def raw(x: Operand) -> Array:
    """A Tensor's own array, for a computation that has no gradient. Other values pass unchanged.

    It raises if the Tensor shares memory that its owner has since written to.
    """
    return x._checked() if type(x) is Tensor else x


def library(x: object) -> Adapter:
    """The adapter of the library that holds the values."""
    return x._adapter if type(x) is Tensor else NUMPY if type(x) is np.ndarray else owner_of(x)


def is_array(x: object) -> bool:
    return type(x) is Tensor or adapter_of(x) is not None


def is_complex(x: Operand) -> bool:
    return type(x) is complex if type(x) in SCALARS else KIND[dtype_of(x)] == "complex"


def on_host(x: Operand) -> np.ndarray:
    """The values as a NumPy array, which has no gradient."""
    return Move(raw(array_of(x)), NUMPY, quiet=True).array


def constant(values: Operand, like: Operand, dtype: str | None = None) -> Array:
    """Host values as a raw array of `like`'s library and device."""
    adapter = library(like)
    device = adapter.device_of(raw(like))
    return Move(np.asarray(values), adapter, device, dtype, quiet=True).array


def constant_like(values: Operand, like: Operand) -> Array:
    """Host values as a raw array of `like`'s library, device and dtype."""
    return constant(values, like, dtype_of(like))


def positions(count: int, like: Operand) -> Array:
    """`arange(count)` as a raw array of `like`'s library and device."""
    return library(like).xp.arange(count, device=native_device(like))


def identity(like: Shaped) -> Array:
    """A raw boolean mask of the diagonal of `like`'s last two axes."""
    rows, columns = (positions(size, like) for size in like.shape[-2:])
    return library(like).xp.equal(rows[:, None], columns)


def to_dtype(x: Operand, dtype: DTypeLike) -> Result:
    """`x` in a dtype of any spelling. None keeps its own."""
    name = parse_dtype(dtype)
    return x if name is None else cast(x, str(name))


def default_float(x: Operand) -> str:
    """The widest floating dtype that `x`'s library allows now.

    JAX may have float64 switched off.
    """
    return "float64" if library(x).holds("float64") else "float32"


def floating(x: Operand) -> Result:
    """An array with integers and booleans cast to floats, as NumPy's statistics do."""
    x = array_of(x)
    return x if dtype_of(x) in INEXACT else cast(x, default_float(x))


def paired(x: Operand, y: Operand) -> tuple[Result, Result]:
    """Two arrays, or an array and a number, as arrays of one floating dtype."""
    x, y = (z if type(z) in SCALARS else floating(z) for z in (x, y))
    like = floating(y if type(x) in SCALARS else x)
    adapter = library(like)
    dtype = adapter.dtype_name(adapter.xp.result_type(*map(raw, (like, x, y))))
    x, y = (constant(z, like, dtype) if type(z) in SCALARS else to_dtype(z, dtype) for z in (x, y))
    return x, y


def axes_of(axis: Axes, ndim: int) -> tuple[int, ...]:
    """An axis, several or None as a tuple without negative numbers."""
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def zero_of(x: Operand) -> int:
    """The number zero, of a type that does not promote `x`."""
    return False if dtype_of(x) == "bool" else 0
