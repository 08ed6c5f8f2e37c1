"""NumPy's protocols for other classes: `__array_ufunc__`, `__array_function__`, `__array_wrap__`.

NumPy would call these methods from compiled code. The same dispatch is done here, to follow them.
"""

import functools
import operator
from collections.abc import Iterable
from types import FunctionType

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import numpy_calls, subclasses
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    BY_TREATMENT,
    BY_TYPE,
    DISPATCHER,
    callee,
    follow_python,
    resolving_to,
)
from gradbridge.autodiff._transforms.differentiable.classes import (
    MISSING,
    invoke,
    is_followed,
    lookup,
)
from gradbridge.autodiff._transforms.differentiable.destinations import note_private
from gradbridge.autodiff._transforms.differentiable.instances import construct
from gradbridge.autodiff._transforms.differentiable.packages import Treatment
from gradbridge.autodiff._transforms.differentiable.session import BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.subclasses import (
    as_array,
    base_view,
    is_subclass_instance,
    objects_in,
)
from gradbridge.autodiff._transforms.differentiable.values import (
    ATOMS,
    holds_tensor,
    is_array,
    is_scalar,
    plain,
    read_all,
    type_of,
)

# NumPy's Python for these ends in compiled routines, so the tape's own rules serve subclasses too.
_COMPILED_INSIDE = {np.interp, np.einsum, np.convolve, np.correlate, np.histogram, np.bincount}
_OPERATORS: dict[Function, Function] = {  # what these do with objects
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.power: operator.pow,
}
# The results of these compiled functions take the subclass of their arguments.
_KEEP_THE_CLASS = {np.concatenate, np.dot, np.inner, np.einsum}


def _overriding(objects: Iterable[Value], protocol: str) -> list[Value]:
    """One object of each class that has its own method, with subclasses before their bases."""
    found: list[Value] = []
    for each in objects:
        method = lookup(type(each), protocol, MISSING)
        if method is MISSING or method is vars(np.ndarray)[protocol]:
            continue
        if type(each) not in map(type, found):
            bases = [i for i, other in enumerate(found) if issubclass(type(each), type(other))]
            found.insert(min(bases, default=len(found)), each)
    return found


def _direct_operands(operands: Iterable[Value]) -> Iterable[Value]:
    """The operands that may override a ufunc, which does not look into lists."""
    return objects_in([each for each in operands if type(each) not in (list, tuple)])


def is_overridden(operands: Iterable[Value]) -> bool:
    return bool(_overriding(_direct_operands(operands), "__array_ufunc__"))


def ufunc_call(ufunc: np.ufunc, method: str, /, *args: object, **kwargs: object) -> Value:
    """A ufunc, or one of its methods, on any objects."""
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    if kwargs.get("out") is ...:  # which asks for an array in the place of a scalar
        result = ufunc_call(ufunc, method, *args, **kwargs | {"out": None})
        return result[...] if is_scalar(result) or isinstance(result, np.generic) else result
    if not any(True for _ in objects_in((*args, *kwargs.values()))):
        return numpy_calls.call(function, *args, **kwargs)
    args, kwargs = _normalized(ufunc, method, args, kwargs)
    outs = kwargs.get("out", ())
    overriding = _overriding(
        _direct_operands((*args, *outs, kwargs.get("where"))), "__array_ufunc__"
    )
    for each in overriding:
        if lookup(type(each), "__array_ufunc__") is None:
            raise TypeError(f"operand {type(each).__name__!r} does not support ufuncs")
        result = invoke(each, "__array_ufunc__", ufunc, method, *args, **kwargs)
        if result is not NotImplemented:
            return result
    if overriding:
        raise TypeError(f"operand type(s) all returned NotImplemented from {ufunc!r}")
    converted = as_array(args)
    if method == "__call__" and ufunc in _OPERATORS and any(True for _ in objects_in(converted)):
        operands = (numpy_calls.call(np.asarray, each, object) for each in converted)
        return np.frompyfunc(callee(_OPERATORS[ufunc]), 2, 1)(*operands)
    result = _call_on_arrays(function, converted, kwargs)
    if method == "at" or not kwargs.get("subok", True):
        return result
    results = result if type(result) is tuple else (result,)
    inputs = args if method in ("__call__", "outer") else args[:1]
    final = []
    for index, (each, out) in enumerate(zip(results, outs or [None] * len(results), strict=True)):
        context = (ufunc, (*args, *outs), index) if method == "__call__" else None
        if out is None:
            each = wrapped(each, inputs, context)
        elif is_followed(lookup(type(out), "__array_wrap__")):
            each = invoke(out, "__array_wrap__", out, context, False)
        else:
            each = out
        final.append(each)
    return tuple(final) if type(result) is tuple else final[0]


def _normalized(
    ufunc: np.ufunc, method: str, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> Value:
    """The arguments as `__array_ufunc__` gets them: inputs by position, and `out` as a tuple."""
    if method == "__call__" and len(args) > ufunc.nin:
        args, kwargs = args[: ufunc.nin], {**kwargs, "out": args[ufunc.nin :]}
    elif method in ("reduce", "accumulate", "reduceat"):
        count = 2 if method == "reduceat" else 1
        names = "axis", "dtype", "out", "keepdims", "initial", "where"
        given = zip(names, args[count:], strict=False)
        args, kwargs = args[:count], {k: x for k, x in given if x is not np._NoValue} | kwargs
    out = kwargs.pop("out", None)
    outs = out if type(out) is tuple else (out,)
    return args, kwargs | ({"out": outs} if any(each is not None for each in outs) else {})


def wrapped(result: Value, inputs: Iterable[Value], context: object) -> Value:
    """A new result, in the class of the input with the highest priority."""
    wrapping = [x for x in inputs if hasattr(type_of(x), "__array_wrap__")]
    best = max(
        wrapping, key=lambda x: (subclasses.priority(x), is_subclass_instance(x)), default=None
    )
    if best is None or not any(True for _ in objects_in([best])):
        return result
    is_one = is_scalar(result) or isinstance(result, np.generic)
    return invoke(best, "__array_wrap__", result[...] if is_one else result, context, is_one)


def function_call(function: Function, /, *args: object, **kwargs: object) -> Value:
    """One of NumPy's functions that other classes can override."""
    if not kwargs and subclasses.PLAIN_TYPES.issuperset(map(type, args)):
        return numpy_calls.call(function, *args)
    if not (objects := list(objects_in((*args, *kwargs.values())))):
        return numpy_calls.call(function, *args, **kwargs)
    overriding = _overriding(objects, "__array_function__")
    arrays = [x for x in (*args, *objects) if hasattr(type_of(x), "__array_function__")]
    kinds = tuple(dict.fromkeys(map(type_of, arrays)))
    for each in overriding:
        result = invoke(each, "__array_function__", function, kinds, args, kwargs)
        if result is not NotImplemented:
            return result
    if overriding and not (np.ndarray in kinds and all(issubclass(x, np.ndarray) for x in kinds)):
        raise TypeError(f"no implementation found for {function.__name__!r} on types {kinds}")
    return implementation(function, args, kwargs)


def implementation(function: Value, args: Value, kwargs: dict[str, Value]) -> Value:
    """What NumPy itself does, once no class has taken the call."""
    objects = list(objects_in((*args, *kwargs.values())))
    python, module = function._implementation, function.__module__
    instances = list(filter(is_subclass_instance, objects))
    is_compiled = function in _COMPILED_INSIDE or module in ("numpy.linalg", "numpy.fft")
    if type(python) is FunctionType and not is_compiled and (instances or _delegates(python)):
        return (
            follow_python(python)(*args, **kwargs)
            if objects
            else _call_on_arrays(function, args, kwargs)
        )
    result = _call_on_arrays(function, args, kwargs)
    if kwargs.get("out") is not None:
        return kwargs["out"]
    if instances and function is np.empty_like and kwargs.get("subok", True):
        return subclasses.in_class_of(instances[0], result)
    if instances and (function in _KEEP_THE_CLASS or module == "numpy.linalg"):
        best = max([x for x in (*args, *instances) if is_array(x)], key=subclasses.priority)
        return subclasses.in_class_of(best, result)
    return result


def _delegates(python: Function) -> bool:
    """Whether the function calls its argument's method of the same name, as `np.sum` does."""
    return python.__globals__["__name__"].endswith(("fromnumeric", "_type_check_impl"))


def _call_on_arrays(function: Function, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    converted = {key: as_array(each) for key, each in kwargs.items()}
    return numpy_calls.call(function, *map(as_array, args), **converted)


def _without_protocol(function: Function, /, *args: Value, **kwargs: object) -> Value:
    """A function or a class of NumPy's that has no protocol."""
    given = (*args, *kwargs.values())
    if ATOMS.issuperset(map(type, given)) and not getattr(function, "__closure__", None):
        return note_private(function(*args, **kwargs))
    objects = list(objects_in(given))
    if _is_python(function) and not numpy_calls.has_stand_in(function):
        follows = objects or any(map(callable, given)) or getattr(function, "__closure__", None)
        if follows or holds_tensor(read_all(given)):
            if isinstance(function, type):
                return construct(function, *args, **kwargs)
            return follow_python(function)(*args, **kwargs)
    if not objects:
        return numpy_calls.call(function, *args, **kwargs)
    kind = _wanted_kind(function, args, kwargs)
    if kind == "O" and type(args[0]) in (list, tuple):
        return numpy_calls.call(function, *args, **kwargs)
    if kind in ("f", "c") and not is_subclass_instance(args[0]):
        args = (subclasses.as_numbers(args[0], kind), *args[1:])
    result = _call_on_arrays(function, args, kwargs)
    keeps_class = function is np.asanyarray or kwargs.get("subok")
    if args and is_subclass_instance(args[0]) and keeps_class:
        return (
            args[0] if _is_unchanged(args[0], result) else subclasses.in_class_of(args[0], result)
        )
    return result


def _is_python(function: Function) -> bool:
    if isinstance(function, type):
        return FunctionType in (type(function.__new__), type(function.__init__))  # type: ignore[misc]
    return type(function) is FunctionType


def _wanted_kind(
    function: Function, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> str | None:
    """The kind of the dtype that a conversion to an array is given."""
    if function is np.float64 and args:
        return "f"
    dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
    converts = args and function in (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
    return np.dtype(as_array(dtype)).kind if converts and dtype is not None else None


def _is_unchanged(array: np.ndarray, result: object) -> bool:
    """Whether a conversion has returned the array's own memory, so that NumPy would return it."""
    data = plain(result)
    return data.shape == array.shape and np.may_share_memory(data, base_view(array))


@functools.lru_cache(maxsize=256)
def _for_ufunc(ufunc: np.ufunc) -> Function | None:
    if getattr(np, ufunc.__name__, None) is ufunc:
        return numpy_calls.with_short_path(ufunc, functools.partial(ufunc_call, ufunc, "__call__"))
    return None


def _for_ufunc_method(method: BoundMethod) -> Function | None:
    if method.__name__ not in ("__call__", "reduce", "accumulate", "reduceat", "outer", "at"):
        return None
    return functools.partial(ufunc_call, method.__self__, method.__name__)


BY_TYPE[np.ufunc] = _for_ufunc
BY_TYPE[DISPATCHER] = resolving_to(function_call)
BY_OWNER[np.ufunc] = _for_ufunc_method
BY_TREATMENT[Treatment.NUMPY] = resolving_to(_without_protocol)
