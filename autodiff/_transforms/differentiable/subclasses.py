"""Subclasses of `np.ndarray` that hold tracked values, and other objects that act as arrays.

A Tensor stands for an `np.ndarray` only. An instance of a subclass stays itself, over the memory of
a buffer. Its own Python is followed, and NumPy's methods work on the Tensor for its memory.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType

import numpy as np

from gradbridge.adapters._contract import registry
from gradbridge.autodiff._methods import ArrayMethods
from gradbridge.autodiff._scipy import MatrixResult
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import boundary
from gradbridge.autodiff._transforms.differentiable.calls import callee
from gradbridge.autodiff._transforms.differentiable.classes import (
    invoke,
    is_followed,
    iterated,
    lookup,
)
from gradbridge.autodiff._transforms.differentiable.destinations import running_session
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import (
    ATOMS,
    NUMBERS,
    is_array,
    is_scalar,
    map_nested,
    over_numpy,
    plain,
    read_all,
    referent,
    stacked,
)
from gradbridge.autodiff._writes.buffers import cannot_hold, plain_view, read

# What NumPy takes as it is, without calling any method of it.
PLAIN_TYPES = ATOMS | {np.ndarray, Tensor, slice, type, type(...), type(np._NoValue), np._CopyMode}
_FUNCTIONS = FunctionType, BuiltinFunctionType, MethodType, np.ufunc


class Unfinalized(np.ndarray):
    """A new view's first class, so that NumPy calls no `__array_finalize__` unfollowed."""


def objects_in(values: Iterable[Value]) -> Iterator[Value]:
    """The objects in nested lists and tuples that NumPy would ask how they become arrays."""
    for each in () if PLAIN_TYPES.issuperset(map(type, values)) else values:
        if (kind := type(each)) is list or kind is tuple:
            yield from objects_in(each)
        elif kind in PLAIN_TYPES or issubclass(kind, (np.dtype, type, dict, *_FUNCTIONS)):
            continue
        elif issubclass(kind, np.ndarray) or registry.adapter_of(each) is None:
            yield each


def is_subclass_instance(value: object) -> bool:
    return type(value) is not np.ndarray and is_array(value)


def base_view(value: Value) -> Value:
    """An instance of a subclass as an `np.ndarray`. Any other value is returned itself."""
    return np.ndarray.view(value, np.ndarray) if is_subclass_instance(value) else value


def as_array(value: object) -> Value:
    """Convert an array-like to plain arrays, Tensors and lists, and follow its own conversion."""
    kind = type(value := referent(value))
    if kind in PLAIN_TYPES:
        return value
    if kind is list or kind is tuple:
        return value if PLAIN_TYPES.issuperset(map(type, value)) else kind(map(as_array, value))
    if issubclass(kind, np.ndarray):
        return base_view(value)
    if issubclass(kind, ArrayMethods):  # the `flat` of a Tensor
        return value.flatten()
    if kind is np.flatiter:
        return read(base_view(value.base)).flatten()
    if is_followed(lookup(kind, "__array__")):
        return base_view(invoke(value, "__array__"))
    if issubclass(kind, list | tuple | deque) or _is_sequence(kind):
        return list(map(as_array, iterated(value)))
    return value if (dtype := numba_dtype(value)) is None else dtype


def as_numbers(value: object, kind: str) -> Value:
    """`as_array(value)`, with other objects converted for a dtype of the kind "f" or "c"."""
    names = ("__complex__", "__float__", "__index__")[kind == "f" :]

    def number(each: object) -> Value:
        if type(each) is np.ndarray and each.dtype.kind == "O":
            return as_numbers(each.tolist(), kind)
        converts = any(is_followed(lookup(type(each), name)) for name in names)
        return callee(float if kind == "f" else complex)(each) if converts else each

    return map_nested(number, as_array(value))


def as_elements(value: object, array: Value) -> Value:
    """What to assign to elements of an array in the place of `value`: a Tensor, if it holds any."""
    if type(value) in NUMBERS or type(value) is Tensor:
        return value
    kind = array.dtype.kind if is_array(array) or over_numpy(array) else "f"
    if kind == "O":
        return value
    value = stacked(read_all(as_numbers(value, kind) if kind in "fc" else as_array(value)))
    if kind in "fc" and type(value) is not Tensor:
        boundary.check_no_buffer(
            np.ndarray.__setitem__, [value]
        )  # NumPy converts what is left, unfollowed
    return value


def numba_dtype(value: object) -> np.dtype | None:
    """Code for Numba may spell a dtype as `numba.float64`, which NumPy does not take."""
    return np.dtype(str(value)) if type(value).__module__ == "numba.core.types.scalars" else None


def as_tensors(value: object) -> Value:
    """Tensors for the buffers in lists, tuples and dicts, whichever class they have."""

    def tensor(each: object) -> Value:
        base = base_view(each)
        return each if (found := read(base)) is base else found

    return map_nested(tensor, value)


def _is_sequence(kind: type) -> bool:
    has_methods = all(is_followed(lookup(kind, name)) for name in ("__len__", "__getitem__"))
    return has_methods and not issubclass(kind, dict) and not hasattr(kind, "__array_interface__")


def instance_of(kind: type, value: object, parent: object = None) -> Value:
    """`value.view(kind)`, for a Tensor or a plain array. `__array_finalize__` is given `parent`."""
    if kind is np.ndarray:
        return value
    if type(value) is Tensor:
        if not over_numpy(value):
            raise cannot_hold(f"A {kind.__name__}, in {value._adapter.name},", "Use a plain array")
        if value.dtype.kind not in "fc":
            value = np.array(plain(value))
        else:
            value = plain_view(value[...] if is_scalar(value) else value, running_session().buffers)
    if not is_followed(lookup(kind, "__array_finalize__")):
        return np.asarray(value).view(kind)
    instance = np.asarray(value).view(Unfinalized)
    try:
        instance.__class__ = kind
    except TypeError:  # it has slots
        return np.asarray(value).view(kind)
    callee(lookup(kind, "__array_finalize__"))(instance, parent)
    return instance


def in_class_of(parent: object, result: object) -> Value:
    """A method's result in the class of the array that it was called on, or a scalar."""
    if type(result) is tuple:
        return tuple(in_class_of(parent, each) for each in result)
    if is_array(result) or (type(result) is Tensor and not is_scalar(result)):
        return instance_of(type(parent), base_view(result), parent)
    return result


def with_matrix_class(result: object, operands: tuple[Value, ...] = ()) -> Value:
    """The result of a sparse matrix's method or operator, as an `np.matrix` if SciPy's is one."""
    if type(result) is MatrixResult:
        return instance_of(np.matrix, result.A)
    if type(result) is Tensor and result.ndim == 2 and np.matrix in map(type, operands):
        sparse = sys.modules.get("scipy.sparse")
        if sparse and any(isinstance(each, sparse.spmatrix) for each in operands):
            return instance_of(np.matrix, result)  # a product keeps the dense factor's class
    return result


def priority(value: object) -> float:
    """NumPy's `__array_priority__`, which decides whose class a result takes."""
    if type(value) in ATOMS or is_scalar(value):
        return -1e6
    if type(value) in (np.ndarray, Tensor):
        return 0.0
    return float(callee(getattr)(value, "__array_priority__", 0.0 if is_array(value) else -1e6))
