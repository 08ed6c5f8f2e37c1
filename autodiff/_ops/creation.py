"""Making Tensors. A new one is NumPy's, unless its `device` or `dtype` is another library's."""

from typing import Any

import numpy as np

from gradbridge.adapters._arrays import unknown
from gradbridge.adapters._arrays.dtypes import KIND, NARROW
from gradbridge.adapters._arrays.move import Move, adopt
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.backend import parse_device, parse_dtype
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, DeviceLike, DTypeLike, ShapeLike
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.operands import array_of, holds_tensor, unwrap
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._ops.arrays import (
    constant,
    constant_like,
    floating,
    is_array,
    library,
    on_host,
    raw,
    to_dtype,
)
from gradbridge.autodiff._ops.logic import where
from gradbridge.autodiff._ops.shapes import broadcast_to, clone
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor, tensor
from gradbridge.autodiff._types import Operand, Shaped


def _library_of_options(dtype: DTypeLike, device: DeviceLike) -> Adapter | None:
    """The library that a `dtype=` or `device=` object belongs to, such as torch for `torch.int8`.

    None for a name or a NumPy dtype, since those serve every library.
    """
    others = [adapter for adapter in registry.in_use() if adapter is not NUMPY]
    for adapter in others if device is not None else ():
        if adapter.device_name(device):
            return adapter
    foreign = dtype is not None and not isinstance(dtype, str) and not NUMPY.dtype_name(dtype)
    return next((each for each in others if each.dtype_name(dtype)), None) if foreign else None


def _device_name(adapter: Adapter, device: DeviceLike) -> str | None:
    """The full name of a `device=` argument in this library, or None if none was given."""
    name = parse_device(device)
    return None if name is None else adapter.resolve(name)


def _dtype_name(dtype: DTypeLike) -> str | None:
    name = parse_dtype(dtype)
    return None if name is None else str(name)


def _from_numpy(host: np.ndarray, dtype: DTypeLike, device: DeviceLike) -> Tensor:
    """A Tensor of values that NumPy has made from Python's numbers, with the caller's options.

    Without a `dtype`, floats get the default dtype of their library, which in torch is float32.
    """
    adapter, name = _library_of_options(dtype, device) or NUMPY, _dtype_name(dtype)
    if name is None and (found := dtype_of(host)) in ("float64", "complex128"):
        name = dtype_of(adapter.xp.asarray(0.0 if found == "float64" else 0j))  # its default
    return Tensor(
        Move(host, adapter, _device_name(adapter, device), name, quiet=True).array, adapter
    )


def _cast_and_move(x: Operand, dtype: DTypeLike, device: DeviceLike) -> Shaped:
    """`x` in this dtype and on this device, or `x` itself if nothing has to change."""
    x = to_dtype(x, dtype)
    if device is None or (place := _device_name(library(x), device)) == library(x).device_of(
        raw(x)
    ):
        return x
    if type(x) is Tensor:
        return transfer(x, x._adapter, place, None)
    return Move(unwrap(x, "astype"), library(x), place).array


def astype(
    x: Operand, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike = None
) -> Result:
    """`x` in another dtype. With `copy=False`, an `x` that has it already is returned itself."""
    moved = _cast_and_move(x := array_of(x), dtype, device)
    return clone(x) if copy and moved is x else moved


def asarray(
    obj: Operand, /, dtype: DTypeLike = None, *, device: DeviceLike = None, copy: bool | None = None
) -> Result:
    """A Tensor of anything. Lists may hold Tensors, whose gradients flow through it.

    With `copy=False` it shares the memory of `obj`, or else raises `ValueError`.
    """
    if copy is False:
        return _without_copy(obj, dtype, device)
    if holds_tensor(obj):
        return astype(obj, dtype, copy=bool(copy), device=device)
    owner = registry.adapter_of(obj)
    if owner is None or (owner is NUMPY and _library_of_options(dtype, device)):
        unknown.refuse_recording(obj)
        return _from_numpy(np.array(obj), dtype or (owner and dtype_of(obj)), device)
    return _cast_and_move(tensor(obj, copy=copy), dtype, device)


def _without_copy(obj: Operand, dtype: DTypeLike, device: DeviceLike) -> Tensor:
    """`asarray` with `copy=False`."""
    refusal = BridgeValueError(
        f"This {type(obj).__name__} cannot become a Tensor of that dtype and device without a "
        "copy. Leave copy= unset to allow one."
    )
    if isinstance(obj, list | tuple):
        raise refusal
    try:
        x = obj if is_array(obj) else np.asarray(obj, copy=False)
        if registry.adapter_of(x) is NUMPY and (target := _library_of_options(dtype, device)):
            x = Move(x, target, _device_name(target, device), copy=False, quiet=True).array
    except (BufferError, ValueError) as error:
        raise refusal from error
    shared = x if type(x) is Tensor else tensor(x, copy=False)
    if _cast_and_move(shared, dtype, device) is not shared:
        raise refusal
    return shared


def from_dlpack(x: Operand, /, *, device: DeviceLike = None, copy: bool | None = None) -> Result:
    """A Tensor of any object that has `__dlpack__`."""
    array = x if is_array(x) else adopt(x, _library_of_options(None, device) or NUMPY, copy)
    return asarray(array, device=device, copy=copy)


def full(
    shape: ShapeLike, fill_value: Operand, dtype: DTypeLike = None, *, device: DeviceLike = None
) -> Result:
    """A Tensor of this shape, filled with a number, or with a Tensor that gets its gradient."""
    return clone(broadcast_to(asarray(fill_value, dtype, device=device), shape))


def zeros(shape: ShapeLike, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Result:
    """A Tensor of zeros, by default of a floating dtype."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: ShapeLike, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Result:
    """A Tensor of ones, by default of a floating dtype."""
    return full(shape, 1.0, dtype, device=device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike = None,
    *,
    device: DeviceLike = None,
) -> Result:
    """A matrix of zeros with ones on diagonal `k`. It is square unless `n_cols` is given."""
    return _from_numpy(np.eye(n_rows, n_cols, k), dtype, device)


def arange(
    start: Operand,
    /,
    stop: Operand | None = None,
    step: Operand = 1,
    dtype: DTypeLike = None,
    *,
    device: DeviceLike = None,
) -> Result:
    """The values from `start` up to but without `stop`, `step` apart. They have no gradient."""
    return _from_numpy(np.arange(*unwrap((start, stop, step), "arange")), dtype, device)


def linspace(
    start: Tensor | Array,
    stop: Tensor | Array,
    /,
    num: int = 50,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Result:
    """`num` evenly spaced points. `start` and `stop` may be Tensors, and get their gradients."""
    if not holds_tensor([start, stop]):
        return _from_numpy(np.linspace(start, stop, num, endpoint), dtype, device)
    start, stop = (end if type(end) in SCALARS else array_of(end) for end in (start, stop))
    span, steps = floating(stop - start), max(num - 1 if endpoint else num, 1)
    step = cast(span, "float32", only_from=NARROW) / steps
    counts = np.arange(num).reshape(-1, *[1] * span.ndim)
    points = step * constant_like(counts, step) + start  # rounded as NumPy's are
    points = where(constant(counts == steps, step), stop, points)
    return _cast_and_move(points, dtype or dtype_of(span), device)


def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> Result:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart."""
    return _from_numpy(np.fft.fftfreq(n), dtype, device) / d


def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> Result:
    """The frequency of each term of `rfft`, for `n` samples that are `d` apart."""
    return _from_numpy(np.fft.rfftfreq(n), dtype, device) / d


def full_like(
    x: Operand, /, fill_value: Operand, dtype: DTypeLike = None, *, device: DeviceLike = None
) -> Result:
    """A plain array, if `x` is one and `fill_value` is a number. Otherwise a Tensor."""
    x = array_of(x)
    adapter, name = library(x), _dtype_name(dtype) or dtype_of(x)
    if type(fill_value) not in SCALARS:
        fill = array_of(fill_value)
        if type(fill) is not Tensor:
            fill = tensor(constant(on_host(unwrap(fill, "full_like")), x))
        return astype(broadcast_to(fill, x.shape), name, device=device)
    kind = {"bool": bool, "integer": int}.get(KIND[name])
    fill = fill_value if kind is None else kind(fill_value)
    filled = adapter.xp.full_like(raw(x), fill, dtype=adapter.native_dtype(name))
    return _cast_and_move(Tensor(filled, adapter) if type(x) is Tensor else filled, None, device)


def zeros_like(x: Operand, /, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Result:
    """Zeros with the shape and, by default, the dtype and device of `x`."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Operand, /, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Result:
    """Ones with the shape and, by default, the dtype and device of `x`."""
    return full_like(x, 1, dtype, device=device)


def namespace_info() -> Any:
    """The standard's `__array_namespace_info__`. It is NumPy's, as a new Tensor is by default."""
    return NUMPY.xp.__array_namespace_info__()
