"""The methods of `np.ndarray`, on Tensors, on plain arrays and on instances of subclasses."""

import functools
from types import MethodType

import numpy as np
import numpy.typing as npt
from numpy._core import _methods as reductions

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import (
    boundary,
    caches,
    items,
    numpy_calls,
    operators,
    overrides,
    subclasses,
)
from gradbridge.autodiff._transforms.differentiable.calls import BY_OWNER, STAND_INS, follow_python
from gradbridge.autodiff._transforms.differentiable.destinations import (
    destination,
    note_private,
    running_session,
)
from gradbridge.autodiff._transforms.differentiable.numbers import item, tolist
from gradbridge.autodiff._transforms.differentiable.session import BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.subclasses import as_array, base_view
from gradbridge.autodiff._transforms.differentiable.values import (
    holds_tensor,
    holds_tracked,
    is_scalar,
    over_numpy,
    plain,
    read_all,
    values_of,
    with_plain_integers,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, plain_view, read


def _is_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, np.ndarray)


def view(x: Value, dtype: npt.DTypeLike | None = None, type: Value = None) -> Value:
    """`x.view(...)`, which is how an instance of a subclass comes to hold tracked values."""
    if _is_class(dtype):
        dtype, type = None, dtype
    result = read(base_view(x))
    if dtype is not None and np.dtype(dtype) != x.dtype:
        if holds_tracked(result):
            what = f"A view of {x.dtype} as {np.dtype(dtype)}"
            raise unsupported(what, "Use astype, or real and imag")
        result = plain(result).view(dtype)
    kind = type or (x.__class__ if subclasses.is_subclass_instance(x) else np.ndarray)
    return subclasses.instance_of(kind, result[...], x)


def astype(
    x: Tensor,
    dtype: npt.DTypeLike,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Value:
    if casting != "unsafe":
        np.empty(0, x.dtype).astype(dtype, casting=casting)  # type: ignore[call-overload]
    if np.dtype(dtype).kind not in "biufc":
        return numpy_calls.call(np.array, x, dtype)
    result = x.astype(np.dtype(dtype), copy=copy)
    laid_out = order not in "CF" or result._data.flags[f"{order}_CONTIGUOUS"]
    return result if laid_out else result.copy(order)


def argpartition(x: Tensor, *args: object, **kwargs: object) -> np.ndarray:
    return decided("int", (x,), {}, plain(x).argpartition(*args, **kwargs))


def compress(x: Tensor, condition: Value, *args: Value, **kwargs: Value) -> Tensor:
    return np.compress(condition, x, *args, **kwargs)  # type: ignore[return-value]


def _to_array(x: Tensor, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Value:
    return numpy_calls.call(np.array, x, dtype, copy=copy)


def _array_wrap(
    x: object, array: object, context: object = None, return_scalar: bool = False
) -> Value:
    if not subclasses.is_subclass_instance(x):
        return read(base_view(array))[()] if return_scalar else base_view(array)
    return array if type(array) is type(x) else subclasses.instance_of(type(x), base_view(array), x)


def _array_function(
    x: object,
    function: Function,
    kinds: tuple[type, ...],
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
) -> Value:
    if not all(issubclass(each, np.ndarray) for each in kinds):
        return NotImplemented
    return overrides.implementation(function, args, kwargs)


def _array_ufunc(
    x: object, ufunc: np.ufunc, method: str, /, *args: Value, **kwargs: Value
) -> Value:
    if overrides.is_overridden((*args, *kwargs.get("out", ()))):
        return NotImplemented
    return overrides.ufunc_call(ufunc, method, *args, **kwargs)


def _with_ufunc(ufunc: np.ufunc, method: str = "__call__") -> Function:
    return functools.partial(overrides.ufunc_call, ufunc, method)


def _cumulative(ufunc: np.ufunc) -> Function:
    def method(x: object, axis: int | None = None, *args: object, **kwargs: object) -> Value:
        lanes = _call_method(x, "ravel") if axis is None else x
        return overrides.ufunc_call(ufunc, "accumulate", lanes, axis or 0, *args, **kwargs)

    return method


def _in_python(name: str) -> Function:
    return lambda *args, **kwargs: follow_python(getattr(reductions, name))(*args, **kwargs)


def _on_values(name: str) -> Function:
    return lambda x, *args: getattr(plain(base_view(x)), name)(*values_of(args))


# The methods that a Tensor lacks, or has with other arguments.
_OF_TENSORS: dict[str, Function] = {
    **{each.__name__: each for each in (argpartition, astype, compress, item, tolist)},
    "__array__": _to_array,
    "__array_namespace__": lambda x, api_version=None: np,
    "__copy__": lambda x: x.copy("K"),
    "setflags": lambda x, write=None: None,  # code that runs on plain arrays respects its own locks
}
# The methods that have one stand-in for every kind of array.
_OF_ALL: dict[str, Function] = {
    "view": view,
    "__array_wrap__": _array_wrap,
    "__array_function__": _array_function,
    "__array_ufunc__": _array_ufunc,
    "__array_finalize__": lambda x, parent: None,
    "__float__": lambda x: STAND_INS[float](read(base_view(x))),
    "__complex__": lambda x: STAND_INS[complex](read(base_view(x))),
    "__contains__": lambda x, value: operators.compare("In", value, base_view(x)),
    "__iter__": lambda x: (items.get_item(x, index) for index in range(len(x))),
    "__setitem__": lambda x, key, value: items.set_elements(base_view(x), as_array(key), value),
    **{x: _on_values(x) for x in ("is_integer", "__bool__", "__int__", "__index__", "__len__")},
    **{x: functools.partial(operators.array_operator, x) for x in operators.SPECIAL_METHODS},
}
# For a subclass, NumPy does these with ufuncs, which the subclass may override.
_OF_SUBCLASSES: dict[str, Function] = {
    **{x: _in_python(f"_{x}") for x in ("sum", "prod", "mean", "var", "std", "any", "all", "clip")},
    **{"max": _in_python("_amax"), "min": _in_python("_amin")},
    **{"cumsum": _cumulative(np.add), "cumprod": _cumulative(np.multiply)},
    **{"conj": _with_ufunc(np.conjugate), "conjugate": _with_ufunc(np.conjugate)},
    **{"__neg__": _with_ufunc(np.negative), "__pos__": _with_ufunc(np.positive)},
    **{"__abs__": _with_ufunc(np.absolute), "__invert__": _with_ufunc(np.invert)},
}
# These are about the array as an object, or give only text.
_OF_THE_OBJECT = {"setflags", "resize", "__repr__", "__str__", "__format__", "__init__"}
# With tracked arguments, these run as NumPy's functions of the same names.
_AS_FUNCTIONS = {"choose", "clip", "dot", "searchsorted"}


def numpy_attribute(x: Tensor, name: str) -> Value:
    """An attribute of `np.ndarray` that a Tensor over NumPy lacks, or has with another meaning."""
    found = getattr(x._data if name in ("flags", "strides") else plain(x), name)  # or its error
    if name == "flat" or (name == "data" and not holds_tracked(x)):
        return getattr(x, name)
    if name in _OF_TENSORS or name in _OF_ALL or (callable(found) and hasattr(Tensor, name)):
        return MethodType(_Method(name), x)
    if name in ("flags", "strides", "__array_priority__", "__doc__"):
        return found
    if name == "base":
        is_view = x._alias is not None and x._data.base is not None and not is_scalar(x)
        return NUMPY.root(plain_view(x, running_session().buffers)) if is_view else None
    if holds_tracked(x):
        raise unsupported(f"An array's {name}", "Call detach() first if no gradient is wanted")
    return found


class _Method:
    """An unbound method of `np.ndarray`, by name, that a Tensor can be bound to."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, x: Tensor, /, *args: object, **kwargs: object) -> Value:
        return _call_method(x, self.__name__, *args, **kwargs)


def _call_method(array: Value, name: str, /, *args: Value, **kwargs: Value) -> Value:
    """`np.ndarray.name(array, ...)`, for a Tensor, a plain array or an instance of a subclass."""
    if name in _OF_ALL:
        return _OF_ALL[name](array, *args, **kwargs)
    if name == "__deepcopy__" and (type(array) is Tensor or array.dtype.kind != "O"):
        name, args = "copy", ("K",)
    if subclasses.is_subclass_instance(array):
        return _of_subclass(array, name, args, kwargs)
    if name == "dot" and not kwargs and subclasses.PLAIN_TYPES.issuperset(map(type, args)):
        return numpy_calls.call(np.dot, array, *args)
    if (args or kwargs) and name != "__deepcopy__":
        if name in _AS_FUNCTIONS and any(True for _ in subclasses.objects_in(args)):
            return overrides.implementation(getattr(np, name), (array, *args), kwargs)
        args, kwargs = read_all(as_array(args)), kwargs and subclasses.as_tensors(kwargs)
    if name in ("fill", "put") and args:
        at = min(name == "put", len(args) - 1)  # of the values
        args = (*args[:at], subclasses.as_elements(args[at], array), *args[at + 1 :])
    target = destination(array, args) if name in ("fill", "put") else read(array)
    if kwargs.get("out") is not None:
        kwargs["out"] = destination(base_view(kwargs["out"]), (target, args))
        target, args = read_all((target, args))
    if type(target) is not Tensor:
        return _of_plain(target, name, args, kwargs)
    if name == "backward":  # which frees the graph that the check needs
        caches.check_matched()
    if name == "any":
        caches.check_distance(target)
    if name in ("item", "tolist") or (name in _OF_TENSORS and over_numpy(target)):
        result = _OF_TENSORS[name](target, *args, **kwargs)
    elif hasattr(Tensor, name) and not name.startswith("__reduce"):
        result = getattr(target, name)(*args, **kwargs)
    elif holds_tracked(target):
        raise unsupported(f"An array's {name}", "Call detach() first if no gradient is wanted")
    else:
        return getattr(plain(target), name)(*args, **kwargs)
    if name == "round":
        caches.note_rounding(result, args[0] if args else kwargs.get("decimals", 0))
    return array if result is target else with_plain_integers(result, (target, *args))


def _of_plain(array: Value, name: str, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    if array.dtype.kind == "O":
        if name == "astype" and holds_tensor(array):
            return numpy_calls.call(np.array, array, args[0] if args else kwargs["dtype"])
        if CLAIMS and (
            name in _OF_SUBCLASSES or name in ("astype", "dot", "trace", "__deepcopy__")
        ):
            boundary.check_no_buffer(
                getattr(array, name), [array]
            )  # it runs the operators of the elements
    elif (args or kwargs) and holds_tensor((args, kwargs)):
        is_write = name in ("fill", "put")
        if name in _AS_FUNCTIONS or (holds_tracked((args, kwargs)) and not is_write):
            if not hasattr(np, name):
                raise unsupported(f"An array's {name} of tracked values", "Call detach() on them")
            return numpy_calls.call(getattr(np, name), array, *args, **kwargs)
        args, kwargs = values_of((args, kwargs))  # indices, or values for an array of integers
    result = getattr(array, name)(*args, **kwargs)
    return result if result is array or "out" in kwargs else note_private(result)


def _of_subclass(
    array: object, name: str, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> Value:
    if name in _OF_SUBCLASSES:
        return _OF_SUBCLASSES[name](array, *args, **kwargs)
    base = base_view(array)
    if read(base) is base and not holds_tensor(read_all(as_array((*args, *kwargs.values())))):
        return getattr(np.ndarray, name)(array, *args, **kwargs)
    if name == "__getitem__":
        return subclasses.in_class_of(array, read(base)[as_array(args[0])])
    result = _call_method(base, name, *args, **kwargs)
    if kwargs.get("out") is not None:
        return kwargs["out"]
    if name == "__array__" or not kwargs.get("subok", True):
        return result
    return array if result is base else subclasses.in_class_of(array, result)


def _for_method(method: BoundMethod) -> Function | None:
    owner, name = method.__self__, method.__name__
    if name in ("__getattribute__", "__setattr__", "__delattr__", "__class_getitem__"):
        return None
    if name in _OF_THE_OBJECT and type(owner) is not Tensor:
        return method
    return functools.partial(_call_method, owner, name)


def _new(kind: type, /, *args: Value, **kwargs: Value) -> Value:
    """`np.ndarray.__new__`, whose `buffer=` may be a tracked array."""
    names = "shape", "dtype", "buffer", "offset", "strides", "order"
    given = dict(zip(names, args, strict=False)) | kwargs
    memory = read(base_view(given.get("buffer")))
    if type(memory) is Tensor:
        given["buffer"] = subclasses.instance_of(subclasses.Unfinalized, memory)
    return subclasses.instance_of(kind, note_private(np.ndarray(**given)))


def _for_iterator_method(method: BoundMethod) -> Function | None:
    """For `np.flatiter`, `np.nditer` and `np.broadcast`, whose arrays may have become buffers."""
    owner, name = method.__self__, method.__name__
    if type(owner) is np.flatiter:
        if name == "__iter__" and owner.index == 0:
            return lambda: (items.get_item(owner, index) for index in range(len(owner)))
        if name in ("copy", "__array__"):
            return lambda: as_array(owner)
    elif type(owner) is np.nditer and name == "__getitem__":
        return lambda key: _in_operands(owner, method(key), owner.operands[key])
    elif type(owner) is np.nditer and name == "__next__":
        return lambda: _in_operands(owner, method(), owner.operands)
    if name in ("__next__", "__getitem__", "__setitem__", "copy"):
        return functools.partial(boundary.call_unfollowed, method)
    return None if name == "__getattribute__" else method


def _in_operands(iterator: np.nditer, elements: Value, operands: Value) -> Value:
    """The elements from `np.nditer` as views of its operands, so that they count as buffers."""
    if type(elements) is tuple:
        return tuple(map(functools.partial(_in_operands, iterator), elements, operands))
    operand = operands[0] if type(operands) is tuple else operands
    root = NUMPY.root(operand)
    offset = NUMPY.address(elements) - NUMPY.address(root)
    if operand.dtype.kind not in "fc" or not (0 <= offset < root.nbytes and root.flags.forc):
        boundary.check_no_buffer(
            np.nditer, [operand] if operand.dtype.kind != "O" else []
        )  # it made a copy
        return elements
    view = np.ndarray(elements.shape, elements.dtype, root.ravel("K"), offset, elements.strides)
    view.flags.writeable = elements.flags.writeable
    return view


STAND_INS[np.ndarray.__new__] = _new
STAND_INS[np.ndarray] = functools.partial(_new, np.ndarray)
BY_OWNER.update(dict.fromkeys((np.ndarray, np.generic, Tensor), _for_method))
BY_OWNER.update(dict.fromkeys((np.flatiter, np.nditer, np.broadcast), _for_iterator_method))
