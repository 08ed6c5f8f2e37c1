"""Warp's arrays as plain memory. Nothing in this file is recorded on a tape.

Warp keeps the axes of a vector or a matrix in the dtype, allows four others, and has no array
without axes. An array's full shape has all of its axes, as NumPy would give them. So an array of
five or six axes has vectors or matrices as its elements, and a scalar is an array of one element
that is marked with its full shape.
"""

import ctypes
import functools
import math
import types
import zlib
from typing import Any

import numpy as np
import warp as wp
from warp._src.codegen import Struct

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, Shape

_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES: dict[str, type] = {name: getattr(wp, name) for name in ("bool", *_INTEGERS, *_FLOATS)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MOST_AXES = 4
_FULL_SHAPE = "_gradbridge_shape"  # an attribute of the arrays whose shape Warp cannot spell
_CHECKSUM_THREADS = 1 << 14


def scalar_type(dtype: type) -> type:
    return getattr(dtype, "_wp_scalar_type_", dtype)


@functools.cache
def dtype_name(dtype: type) -> str | None:
    """The name of a type's scalars, or None for a struct."""
    return _NAMES.get(scalar_type(dtype))


def element_shape(dtype: type) -> Shape:
    return getattr(dtype, "_shape_", ())


def is_floating(array: wp.array) -> bool:
    return dtype_name(array.dtype) in _FLOATS


def can_have_gradient(array: wp.array) -> bool:
    return is_floating(array) or isinstance(array.dtype, Struct)


def shape_of(array: wp.array) -> Shape:
    marked = getattr(array, _FULL_SHAPE, None)
    return (*array.shape, *element_shape(array.dtype)) if marked is None else marked


def nbytes_of(array: wp.array) -> int:
    return array.size * wp.types.type_size_in_bytes(array.dtype)


def root_of(array: wp.array) -> wp.array:
    """The array of which this is a view, or itself."""
    while isinstance(array._ref, wp.array):
        array = array._ref
    return array


def storage_of(value: object) -> Array:
    """The plain array behind an indexed array. Any other value is returned as it is."""
    return value.data if isinstance(value, wp.indexedarray) else value


def is_made_from_address(root: wp.array) -> bool:
    """Whether a user has made this array over memory that it does not own."""
    return root.deleter is None and not hasattr(root, "_gradbridge_owner")


def holds(array: wp.array, address: int) -> bool:
    """Whether the address lies in the array's memory."""
    return bool(array.size) and 0 <= address - array.ptr < array.capacity


# Making arrays


def laid_out(shape: Shape, scalar: type, element: type | None = None, **place: object) -> wp.array:
    """A row-major array of a full shape. `place` has `device`, and `ptr` for existing memory."""
    if not shape or 0 in shape[_MOST_AXES:]:
        array = wp.array(shape=(math.prod(shape),), dtype=scalar, **place)
        setattr(array, _FULL_SHAPE, shape)
        return array
    element = element or _element_for(shape, scalar)
    outer = shape[: len(shape) - len(element_shape(element))]
    return wp.array(shape=outer or (1,), dtype=element, **place)


def _element_for(shape: Shape, scalar: type) -> type:
    if len(shape) > _MOST_AXES + 2:
        raise BridgeValueError(
            f"A Warp array has at most {_MOST_AXES} axes, and two more in its matrices, but this "
            f"has shape {shape}. Reshape it first."
        )
    return _composite(shape[_MOST_AXES:], scalar) if len(shape) > _MOST_AXES else scalar


@functools.cache
def _composite(shape: Shape, scalar: type) -> type:
    return wp.types.matrix(shape, scalar) if shape[1:] else wp.types.vector(shape[0], scalar)


def reshaped(array: wp.array, shape: Shape, element: type | None = None, row: int = 0) -> wp.array:
    """A view of a row-major array and of its gradient. `row` picks a block of this shape."""
    scalar = scalar_type(array.dtype)
    offset = row * math.prod(shape) * wp.types.type_size_in_bytes(scalar)
    view = laid_out(shape, scalar, element, ptr=(array.ptr or 0) + offset, device=array.device)
    view._ref = array
    if array.grad is not None:
        view.grad = reshaped(array.grad, shape, element, row)
    return view


def alias(array: wp.array) -> wp.array:
    """An array over the same memory that has no gradient, and is a root of its own."""
    twin = _with_attributes(vars(array), array.ptr, array)
    twin.requires_grad = False
    return twin


def _with_attributes(attributes: dict[str, object], address: int, owner: object) -> wp.array:
    """An array with another's attributes. Warp's constructor takes eight times as long."""
    array = object.__new__(wp.array)
    vars(array).update(attributes, ptr=address, deleter=None, _ref=None, _gradbridge_owner=owner)
    return array


def alias_at(address: int, like: wp.array, owner: object) -> wp.array:
    """An array with the layout of `like`, over other memory, which `owner` keeps alive."""
    twin = wp.array(
        ptr=address, dtype=like.dtype, shape=like.shape, strides=like.strides, device=like.device
    )
    twin._gradbridge_owner = owner
    if hasattr(like, _FULL_SHAPE):
        setattr(twin, _FULL_SHAPE, shape_of(like))
    return twin


def give_gradient(array: wp.array) -> None:
    """`array.requires_grad = True`, which in host memory can be done much faster."""
    if array.is_contiguous and array.device.is_cpu:
        zeros = np.zeros(nbytes_of(array), np.uint8)
        attributes = _host_attributes(array.shape, array.dtype)
        array.grad = _with_attributes(attributes, zeros.__array_interface__["data"][0], zeros)
    else:
        array.requires_grad = True


@functools.lru_cache(1024)
def _host_attributes(shape: Shape, dtype: type) -> dict[str, object]:
    return vars(wp.array(ptr=0, shape=shape, dtype=dtype, device="cpu"))


def detached(array: wp.array) -> wp.array:
    return array if array.grad is None else alias(array)


def gradient_of(array: wp.array) -> wp.array:
    """The array's `grad`, with the array's full shape."""
    is_marked = hasattr(array, _FULL_SHAPE)
    return alias_at(array.grad.ptr or 0, array, array.grad) if is_marked else array.grad


def clone(array: wp.array, device: wp.Device | str | None = None) -> wp.array:
    copy = laid_out(shape_of(array), array.dtype, array.dtype, device=device or array.device)
    wp.copy(copy, detached(array))
    return copy


def compact(array: wp.array) -> wp.array:
    return array if array.is_contiguous else clone(array)


# Crossing


def on_host(array: wp.array) -> np.ndarray:
    """A view of an array in host memory, or a download of any other."""
    host = np.asarray(array if array.device.is_cpu else _downloaded(array))
    if dtype_name(array.dtype) == "bfloat16":
        import ml_dtypes

        host = host.view(ml_dtypes.bfloat16)
    return host.reshape(shape_of(array)) if hasattr(array, _FULL_SHAPE) else host


def _downloaded(array: wp.array) -> wp.array:
    copy = clone(array, "cpu")
    wp.synchronize_stream(array.device.stream)
    return copy


def over_host(host: np.ndarray) -> wp.array:
    """An array over row-major host memory."""
    attributes = _attributes_for(host.shape, host.dtype)
    return _with_attributes(attributes, host.__array_interface__["data"][0], host)


@functools.lru_cache(1024)
def _attributes_for(shape: Shape, dtype: np.dtype) -> dict[str, object]:
    return vars(laid_out(shape, DTYPES[dtype.name], ptr=0, device="cpu"))


class _DLTensor(ctypes.Structure):
    """The start of dlpack.h's structure of this name."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_capsule(capsule: object) -> wp.array:
    """`wp.from_dlpack`, also for a row-major array with no axes, or with more than Warp takes."""
    tensor = _open_capsule(capsule, b"dltensor").contents
    shape = tuple(tensor.shape[: tensor.ndim])
    if 0 < len(shape) <= _MOST_AXES:
        return wp.from_dlpack(capsule)
    steps = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    strides = tensor.strides[: tensor.ndim] if tensor.strides else steps
    if any(n > 1 and a != b for n, a, b in zip(shape, strides, steps, strict=True)):
        raise BridgeValueError(f"Warp takes an array of shape {shape} only if it is row-major.")
    original = bytes(tensor)
    tensor.ndim, tensor.shape, tensor.strides = 1, (ctypes.c_int64 * 1)(math.prod(shape)), None
    try:
        flat = wp.from_dlpack(capsule)
    finally:
        ctypes.memmove(ctypes.byref(tensor), original, len(original))  # its deleter may read it
    return reshaped(flat, shape)


def exported(array: wp.array) -> wp.array:
    """An array whose `__dlpack__` gives the full shape. Warp cannot compute with it."""
    if not hasattr(array, _FULL_SHAPE):
        return array
    twin, shape = alias(array), shape_of(array)
    twin.ndim, twin.shape, twin.strides = len(shape), shape, (0,) * len(shape)
    return twin


# Computing. NumPy does it in host memory, which spares compiling a kernel.


def cast(array: wp.array, scalar: type) -> wp.array:
    result = laid_out(shape_of(array), scalar, device=array.device)
    if array.device.is_cpu:
        with np.errstate(all="ignore"):
            np.copyto(on_host(result), on_host(array), casting="unsafe")
    else:
        cast_by_kernel(result, array)
    return result


def cast_by_kernel(result: wp.array, array: wp.array) -> None:
    size = (math.prod(shape_of(array)),)
    flat = [reshaped(detached(each), size) for each in (result, compact(array))]
    wp.launch(_cast, size, flat, device=array.device, record_tape=False)


def assign(array: wp.array, values: wp.array) -> None:
    """`array[...] = values`, for arrays of one full shape and scalar type."""
    if not (array.is_contiguous and values.is_contiguous and array.device is values.device):
        array.zero_()
        accumulate(array, values)
    elif not array.device.is_cpu:
        wp.copy(array, reshaped(values, shape_of(values), array.dtype))
    elif array.size:
        ctypes.memmove(array.ptr, values.ptr, nbytes_of(array))


def accumulate(total: wp.array, part: wp.array) -> None:
    """`total += part`, for arrays of one full shape, in any dtype and on any device."""
    if part.device != total.device:
        part = _downloaded(part) if total.device.is_cpu else clone(part, total.device)
    if total.device.is_cpu:
        with np.errstate(all="ignore"):
            host = on_host(total)
            _add_on_host(host, on_host(part).reshape(host.shape))
    elif isinstance(total.dtype, Struct):  # which no kernel can add
        accumulate(downloaded := _downloaded(total), part)
        wp.copy(total, downloaded)
    else:
        accumulate_by_kernel(total, part)


def _add_on_host(total: np.ndarray, part: np.ndarray) -> None:
    if total.dtype.names is None:
        np.add(total, part, out=total, casting="unsafe")
    for field in total.dtype.names or ():
        _add_on_host(total[field], part[field])


def accumulate_by_kernel(total: wp.array, part: wp.array) -> None:
    size, dense = (math.prod(shape_of(total)),), compact(total)
    flat = [reshaped(each, size) for each in (dense, compact(part))]
    wp.launch(_accumulate, size, flat, device=total.device, record_tape=False)
    if dense is not total:
        wp.copy(total, dense)


def overlap(first: wp.array, second: wp.array) -> bool:
    """Whether two arrays have an element's memory in common."""

    def addresses(array: wp.array) -> np.ndarray:
        """A NumPy array of the same addresses. It is never read, so they may be a GPU's."""
        item = f"|V{wp.types.type_size_in_bytes(array.dtype)}"
        layout = {"shape": array.shape, "strides": array.strides, "typestr": item, "version": 3}
        interface = {**layout, "data": (array.ptr, True)}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    if root_of(first) is not root_of(second) or not (first.size and second.size):
        return False
    return np.shares_memory(addresses(first), addresses(second))


class Checksum:
    """A hash of an array's present bytes. On a GPU, only reading `value` waits for the device."""

    __slots__ = ("_value", "array")

    def __init__(self, array: wp.array, *, by_kernel: bool = False) -> None:
        self.array = array
        self._value: int | wp.array = 0
        if not array.size:
            return
        array = compact(array)
        nbytes = nbytes_of(array)
        if array.device.is_cpu and not by_kernel:
            self._value = zlib.crc32((ctypes.c_char * nbytes).from_address(array.ptr))
            return
        word, size = (wp.uint8, nbytes) if (nbytes | array.ptr) % 4 else (wp.uint32, nbytes // 4)
        words = wp.array(ptr=array.ptr, dtype=word, shape=(size,), device=array.device)
        self._value = wp.zeros(1, wp.uint64, array.device)
        threads = min(size, _CHECKSUM_THREADS)
        inputs = [words, threads, self._value]
        wp.launch(_checksum, threads, inputs, device=array.device, record_tape=False)

    @property
    def value(self) -> int:
        if not isinstance(self._value, int):
            self._value = int(on_host(self._value)[0])
        return self._value


wp.set_module_options({"enable_backward": False})


@wp.kernel
def _cast(result: wp.array[Any], source: wp.array[Any]):  # type: ignore[no-untyped-def]
    i = wp.tid()
    result[i] = result.dtype(source[i])


@wp.kernel
def _accumulate(total: wp.array[Any], part: wp.array[Any]):  # type: ignore[no-untyped-def]
    i = wp.tid()
    total[i] = total[i] + total.dtype(part[i])


@wp.kernel
def _checksum(words: wp.array[Any], threads: int, total: wp.array[wp.uint64]):  # type: ignore[no-untyped-def]
    """The sum of a hash of each word and its position, so that threads may add in any order."""
    own = wp.uint64(0)
    for i in range(wp.tid(), words.shape[0], threads):
        mixed = ((wp.uint64(i) << wp.uint64(32)) | wp.uint64(words[i])) * wp.uint64(0x5851F42D)
        own += (mixed ^ (mixed >> wp.uint64(29))) * wp.uint64(0x4C957F2D)
    wp.atomic_add(total, 0, own)
