"""Calls of NumPy's that its protocols never bring to a Tensor: constructors, writes, lists."""

import functools
from collections.abc import Callable

import numpy as np

from gradbridge.adapters._contract.types import DTypeLike, Function, ShapeLike
from gradbridge.autodiff import xp
from gradbridge.autodiff._numpy import dispatch
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import builtin_calls
from gradbridge.autodiff._transforms.differentiable.buffers import Value, read
from gradbridge.autodiff._transforms.differentiable.values import (
    destination,
    each_item,
    holds_tensor,
    is_discrete,
    is_tracked,
    over_numpy,
    plain,
    read_all,
    settled,
    values_of,
)

DISPATCHER = type(np.sum)  # a function that has the protocol
_WRITERS = {np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis}
_LIKES = {np.zeros_like, np.ones_like, np.empty_like}
_ABOUT_MEMORY = {np.shares_memory, np.may_share_memory, np.can_cast, np.min_scalar_type}


def call(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """A function, ufunc or class of NumPy's, or a method of a ufunc or of a random generator."""
    args, kwargs = read_all(args), kwargs and read_all(kwargs)
    if not holds_tensor(args) and not (kwargs and holds_tensor(kwargs)):
        return function(*args, **kwargs)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, np.ufunc):
        return _ufunc(function, owner, args, kwargs)
    if isinstance(owner, np.random.Generator | np.random.RandomState):
        return _draw(function, args, kwargs)
    if function in _LIKES and args and over_numpy(args[0]):
        return function(plain(args[0]), *args[1:], **kwargs)
    if function in _ABOUT_MEMORY or function.__module__.startswith("numpy.testing"):
        return function(*values_of(args), **values_of(kwargs))
    if function in _WRITERS and args:
        args = (destination(args[0], (args, kwargs)), *read_all(args[1:]))
        if is_discrete(args[0]):
            return function(*values_of(args), **values_of(kwargs))
    if kwargs.get("out") is not None:
        kwargs["out"] = destination(kwargs["out"], args)
        args = read_all(args)  # the output may be an input too
    if function in _CONSTRUCTORS:
        result = _CONSTRUCTORS[function](*args, **kwargs)
    elif isinstance(function, type) and issubclass(function, np.number | np.bool_):
        result = _cast(function, *args, **kwargs)
    elif type(function) is DISPATCHER:
        result = dispatch.array_function(None, function, (), args, kwargs)  # type: ignore[arg-type]
    else:
        result = function(*args, **kwargs)
    return settled(result, args)


def method(bound: Value, /, *args: Value, **kwargs: Value) -> Value:
    """A method of a Tensor, of a plain array, or of one of NumPy's scalars."""
    array, name = bound.__self__, bound.__name__
    args, kwargs = read_all(args), kwargs and read_all(kwargs)
    target = destination(array, args) if name in ("fill", "put") else read(array)
    if kwargs.get("out") is not None:
        kwargs["out"] = destination(kwargs["out"], (target, args))
        target, args = read_all((target, args))
    if type(target) is Tensor:
        if name in ("item", "tolist"):
            return getattr(builtin_calls, name)(target, *args)
        bound = bound if target is array else getattr(target, name)
        return settled(bound(*args, **kwargs), (target, *args))
    if name in ("dot", "clip") and holds_tensor((args, kwargs)):
        return call(getattr(np, name), target, *args, **kwargs)
    return bound(*(values_of(args) if name in ("fill", "put", "searchsorted") else args), **kwargs)


def _ufunc(function: Function, ufunc: np.ufunc, args: Value, kwargs: dict[str, Value]) -> Value:
    if function is ufunc and len(args) > ufunc.nin:
        args, kwargs["out"] = args[: ufunc.nin], args[ufunc.nin :]
    if function.__name__ == "at":
        args = (destination(args[0], args[2:]), values_of(args[1]), *map(stacked, args[2:]))
        return function(*(args if type(args[0]) is Tensor else values_of(args)))
    args = tuple(map(stacked, args))
    if kwargs.get("out") is not None:
        if is_discrete(kwargs["out"]) or not (is_tracked(args) or holds_tensor(kwargs["out"])):
            return function(*values_of(args), **values_of(kwargs))
        kwargs["out"] = each_item(lambda each: destination(each, args), kwargs["out"])
        args = read_all(args)
    return settled(function(*args, **kwargs), args)


def stacked(value: Value) -> Value:
    """A Tensor in place of a list, or an array of objects, that holds any."""
    if type(value) is Tensor or not holds_tensor(value):
        return value
    if isinstance(value, np.ndarray):
        return stacked(value.tolist())
    return np.stack([x if type(x) is Tensor else stacked(x) for x in value])


# Constructors


def _array(
    object: Value,
    dtype: DTypeLike = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Value = None,
    device: str | None = None,
) -> Value:
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        return _without_gradient(object, np.dtype(dtype), copy, order, ndmin)
    result = stacked(object)
    if type(result) is not Tensor:  # only `like` was one
        return np.array(object, dtype, copy=copy, order=order, ndmin=ndmin)  # type: ignore[arg-type]
    if result is object and over_numpy(result):
        data = result._data  # NumPy says whether it would copy
        if np.array(data, dtype, copy=copy or None, order=order) is not data:  # type: ignore[arg-type]
            if copy is False:
                raise ValueError("Unable to avoid copy while creating an array as requested.")
            result = result.copy(order or "K") if result.ndim else result.copy()[...]
    elif order == "F":
        result = result.copy("F")
    if dtype is not None:
        result = result.astype(np.dtype(dtype), copy=False)
    return result if result.ndim >= ndmin else result[(None,) * (ndmin - result.ndim)]


def _without_gradient(
    source: Value, dtype: np.dtype, copy: bool | None, order: Value, ndmin: int
) -> Value:
    if dtype.kind == "O":  # whose elements stay Tensors
        elements = each_item(lambda x: builtin_calls.tolist(x) if type(x) is Tensor else x, source)
        shape = np.array(values_of(elements), dtype, ndmin=ndmin).shape
        result, elements = np.empty(shape, dtype), elements
        for index in np.ndindex(shape):
            result[index] = functools.reduce(lambda x, i: x[i], index, elements)
        return result
    if dtype.kind == "V" and is_tracked(source):
        raise unsupported("A structured array", "Keep an array for each field")
    if type(source) is Tensor and source.dtype == dtype and not copy:
        return source
    return np.array(values_of(source), dtype, order=order, ndmin=ndmin)


def _asarray(a: Value, dtype: DTypeLike = None, order: str | None = None, **more: Value) -> Value:
    return _array(a, dtype, order=order, **{"copy": None} | more)


def _checked_finite(a: Value, *args: Value, **kwargs: Value) -> Value:
    np.asarray_chkfinite(values_of(a))
    return _asarray(a, *args, **kwargs)


def _require(a: Value, dtype: DTypeLike = None, requirements: Value = None) -> Value:
    values = np.require(old := values_of(a), dtype, [x for x in requirements or () if x[0] != "W"])
    order = "F" if values.flags.f_contiguous and not values.flags.c_contiguous else "C"
    return a if values is old else _array(a, dtype, order=order)


def _full(shape: ShapeLike, fill_value: Value, dtype: DTypeLike = None, order: str = "C") -> Value:
    return _array(np.broadcast_to(stacked(fill_value), values_of(shape)), dtype, order=order)


def _full_like(a: Value, fill_value: Value, *args: Value, **kwargs: Value) -> Value:
    if type(a) is Tensor and not over_numpy(a):
        return np.full_like(a, fill_value, *args, **kwargs)
    result = np.full_like(values_of(a), values_of(fill_value), *args, **kwargs)
    if type(target := destination(result, fill_value)) is Tensor:
        target[...] = stacked(fill_value)
    return target


def _arange(*args: Value, dtype: DTypeLike = None, **named: Value) -> Value:
    """The length has no gradient, and neither has the end."""
    values = np.arange(*values_of(args), dtype=dtype, **values_of(named))
    names = ["stop"] if len(args) == 1 and "stop" not in named else ["start", "stop", "step"]
    given = dict(zip(names, args, strict=False)) | named
    start, step = given.get("start", 0), given.get("step", 1)
    if values.dtype.kind not in "fc" or not is_tracked((start, step)):
        return values
    return xp.astype(start + step * np.arange(len(values)), values.dtype)


def _cast(kind: type[np.generic], value: Value) -> Value:
    result = _array(value, kind)
    return result if result.ndim else result[()]


_CONSTRUCTORS: dict[Function, Function] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.asarray_chkfinite: _checked_finite,
    np.ascontiguousarray: lambda a, dtype=None: _asarray(a, dtype, "C", ndmin=1),
    np.asfortranarray: lambda a, dtype=None: _asarray(a, dtype, "F", ndmin=1),
    np.require: _require,
    np.full: _full,
    np.full_like: _full_like,
    np.arange: _arange,
}


def _fromiter(iter: Value, dtype: DTypeLike, count: int = -1) -> Value:
    items = (
        [each for _, each in zip(range(count), iter, strict=False)] if count >= 0 else list(iter)
    )
    values = np.fromiter(values_of(items), dtype, count)
    return _array(read_all(items), dtype) if is_tracked(read_all(items)) else values


builtin_calls.STAND_INS[np.fromiter] = _fromiter

# Random numbers

_STANDARD: dict[str, tuple[dict[str, float], Callable[..., Value]]] = {
    **dict.fromkeys(
        ("normal", "laplace", "logistic", "gumbel"),
        ({"loc": 0.0, "scale": 1.0}, lambda draw, loc, scale: loc + scale * draw),
    ),
    "lognormal": ({"mean": 0.0, "sigma": 1.0}, lambda draw, m, s: np.exp(m + s * np.log(draw))),
    "uniform": ({"low": 0.0, "high": 1.0}, lambda draw, low, high: low + (high - low) * draw),
    **dict.fromkeys(
        ("exponential", "rayleigh"), ({"scale": 1.0}, lambda draw, scale: scale * draw)
    ),
}


def _draw(function: Function, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """A standard draw, shifted and scaled, takes the same numbers from the generator."""
    name = function.__name__
    if not is_tracked((args, kwargs)):
        return function(*values_of(args), **values_of(kwargs))
    if name not in _STANDARD:
        raise unsupported(f"The random generator's {name}", "Detach its arguments")
    defaults, transform = _STANDARD[name]
    given = defaults | dict(zip([*defaults, "size"], args, strict=False)) | kwargs
    parameters = [stacked(given[each]) for each in defaults]
    function(
        *values_of(parameters), size=(0, *np.broadcast(*values_of(parameters)).shape)
    )  # checks
    size = given.get("size")
    shape = np.broadcast(*values_of(parameters)).shape
    return transform(function(size=(shape or None) if size is None else size), *parameters)
