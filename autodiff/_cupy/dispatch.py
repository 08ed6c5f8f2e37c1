"""From whatever a user calls in CuPy to the tape's function for it, or to a refusal."""

import functools
import inspect
import operator

import numpy as np

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, DTypeLike, Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._cupy import arrays, scientific, sparse
from gradbridge.autodiff._cupy.names import name_of, paths_of
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.places import is_row_major
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._numpy import dispatch
from gradbridge.autodiff._numpy.table import FUNCTIONS, WITHOUT_GRADIENT
from gradbridge.autodiff._numpy.ufuncs import UFUNCS
from gradbridge.autodiff._ops import products
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.values import SciPyValue, is_tracked, tensors_in
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.functions import WRITERS

Arguments = tuple[SciPyValue, ...]

# Code fills the new arrays of these functions and methods by assignment.
_BUFFERS = frozenset(
    """
    array astype copy empty empty_like eye full full_like identity ones ones_like zeros zeros_like
    """.split()  # noqa: SIM905
)
_HANDED_OVER = frozenset(f"cupyx.scipy.special.{name}" for name in UFUNCS)  # by CuPy itself
_UFUNC_METHODS = "accumulate", "at", "outer", "reduce", "reduceat"


def replacement(callee: Function) -> Function:
    """What to call in place of a function, class, kernel or method of CuPy's."""
    return lambda *args, **kwargs: _call(callee, args, kwargs)


def _call(callee: Function, args: Arguments, kwargs: dict[str, SciPyValue]) -> SciPyValue:
    if not (tensors := tensors_in((args, kwargs))):
        result = callee(*args, **kwargs)
        owner = getattr(callee, "__self__", None)
        is_new = result is not owner and all(result is not x for x in (*args, *kwargs.values()))
        makes_buffer = is_new and getattr(callee, "__name__", None) in _BUFFERS
        owns_memory = makes_buffer and getattr(result, "base", None) is None
        return arrays.as_buffer(result) if owns_memory else result
    if (ours := _function_for(callee)) is not None:
        result = ours(*args, **kwargs)
        return result if ours is _to_host else arrays.beside(tensors[0], result)
    if not is_tracked((args, kwargs)):
        return arrays.call_on_memory(callee, args, kwargs)
    if (twin := scientific.twin_of(callee)) is not None:
        return scientific.call(callee, twin, args, kwargs)
    raise unsupported(name_of(callee), "Say it with other functions, call detach()")


def _function_for(callee: Function) -> Function | None:
    """The function that takes the callee's own arguments, with Tensors among them."""
    owner, name = getattr(callee, "__self__", None), getattr(callee, "__name__", "")
    if sparse.is_sparse(owner):
        return functools.partial(sparse.operate, operator.matmul, owner) if name == "dot" else None
    if registry.adapter_of(owner) is not None:
        return functools.partial(_array_method, callee, owner)
    if owner is not None and name in _UFUNC_METHODS:
        ufunc = _numpy_namesake(owner)
        return None if ufunc is None else functools.partial(dispatch.array_ufunc, None, ufunc, name)
    for path in paths_of(callee):
        if path in _OWN:
            return _OWN[path]
        if path.removeprefix("cupy.") in WITHOUT_GRADIENT or path in _OF_VALUES:
            return functools.partial(_on_values, callee)
    if isinstance(twin := _numpy_namesake(callee), np.ufunc):
        return functools.partial(_as_ufunc, twin)
    if twin is not None:
        return functools.partial(_as_numpy, callee, twin)
    return None if _HANDED_OVER.isdisjoint(paths_of(callee)) else callee


def _array_method(
    method: Function, array: Array, /, *args: SciPyValue, **kwargs: object
) -> SciPyValue:
    """A method of a plain array, which is given Tensors."""
    name = method.__name__
    if name == "dot" and len(args) == 1 and not kwargs:
        return products.dot(array, *args)
    is_operator = name.startswith("__") and name not in ("__getitem__", "__setitem__")
    if is_operator or is_tracked((args, kwargs)):  # CuPy's kernels hand the call to the Tensor
        return method(*args, **kwargs)
    return arrays.call_on_memory(method, args, kwargs)


def _numpy_namesake(callee: Function) -> Function | None:
    """NumPy's function of the same name, if the tape has that."""
    for path in paths_of(callee):
        package, _, name = path.partition(".")
        known = name in FUNCTIONS or name in UFUNCS or getattr(np, name, None) in WRITERS
        if package == "cupy" and known:
            return operator.attrgetter(name)(np)
    return None


def _as_ufunc(ufunc: np.ufunc, *args: object, **kwargs: object) -> SciPyValue:
    if len(args) > ufunc.nin:
        args, kwargs["out"] = args[: ufunc.nin], args[ufunc.nin :]
    if kwargs.get("out") is None:
        kwargs.pop("out", None)
    return dispatch.array_ufunc(None, ufunc, "__call__", *args, **kwargs)


def _as_numpy(callee: Function, twin: Function, /, *args: object, **kwargs: object) -> SciPyValue:
    """Call our version of NumPy's `twin` with the arguments of CuPy's function.

    CuPy has other names for some required parameters, and another order for some options.
    """
    try:
        bound = inspect.signature(callee).bind(*args, **kwargs)
    except ValueError:  # it is compiled
        return dispatch.call(twin, args, kwargs)
    required: list[SciPyValue] = []
    options: dict[str, SciPyValue] = {}
    for name, value in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            required += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            options |= value
        elif parameter.default is parameter.empty or twin is np.where:
            required.append(value)
        elif value is not parameter.default:
            options[name] = value
    return dispatch.call(twin, tuple(required), options)


def _on_values(callee: Function, /, *args: object, **kwargs: object) -> SciPyValue:
    """A function whose result has no gradient, such as a truth or an index."""
    result = callee(*arrays.raw_values(args), **arrays.raw_values(kwargs))
    return decided(name_of(callee), args, kwargs, result)


def _array(
    obj: SciPyValue,
    dtype: DTypeLike = None,
    copy: bool = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    *,
    blocking: bool = False,
) -> Tensor:
    """`cupy.array` of a Tensor, or of a list that holds Tensors."""
    x = array_of(obj)
    if x._adapter is NUMPY:
        gpu = registry.named("cupy")
        x = transfer(x, gpu, gpu.default_device(), None)
    x = xp.astype(x, dtype, copy=False)
    x = xp.reshape(x, (1,) * (ndmin - x.ndim) + x.shape)
    return x.copy(order or "K") if copy else x


def _to_host(a: Tensor, *args: object, **kwargs: object) -> SciPyValue:
    if args or kwargs:
        raise unsupported("cupy.asnumpy with options", "Pass only the array")
    a = array_of(a)
    return transfer(a, NUMPY, None, None) if is_tracked(a) else Move(a.data, NUMPY, copy=True).array


def _scatter_add(a: object, slices: object, value: object) -> None:
    dispatch.array_ufunc(None, np.add, "at", a, slices, value)


# These only look at their arguments.
_OF_VALUES = {"cupy.get_array_module", "cupyx.scipy.get_array_module"}
# CuPy's functions that need a version of their own, since NumPy's namesake will not do.
_OWN: dict[str, Function] = {
    "cupy.array": _array,
    "cupy.asarray": lambda a, dtype=None, order=None, **_: _array(a, dtype, False),
    "cupy.asanyarray": lambda a, dtype=None, order=None, **_: _array(a, dtype, False),
    "cupy.ascontiguousarray": lambda a, dtype=None: _contiguous(_array(a, dtype, False, ndmin=1)),
    "cupy.asnumpy": _to_host,
    "cupy.full": lambda shape, fill_value, dtype=None, order="C": _array(
        xp.broadcast_to(fill_value, shape), dtype, True, order
    ),
    "cupyx.scatter_add": _scatter_add,
}


def _contiguous(x: Tensor) -> Tensor:
    return x if is_row_major(x._data, x._adapter) else x.copy()


# What CuPy's arrays have and a Tensor lacks, as functions of the Tensor.
ATTRIBUTES: dict[str, Function] = {
    "flags": lambda x: x._data.flags,
    "strides": lambda x: x._data.strides,
    "get": lambda x: functools.partial(_to_host, x),
}
