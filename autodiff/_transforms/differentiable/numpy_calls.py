"""NumPy's functions on plain arrays, Tensors and lists of them.

NumPy's own protocols bring a call to a Tensor only if that is a direct argument. The rest is done
here: writes to plain arrays, Tensors in lists, and the functions that have no protocol.
"""

import contextlib
import functools
import inspect
import sys
from types import FunctionType

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._numpy import dispatch
from gradbridge.autodiff._numpy.table import FUNCTIONS, WITHOUT_GRADIENT
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import boundary, caches, keys
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    DISPATCHER,
    follow_python,
    resolving_to,
)
from gradbridge.autodiff._transforms.differentiable.constructors import CONSTRUCTORS, cast
from gradbridge.autodiff._transforms.differentiable.destinations import destination, note_private
from gradbridge.autodiff._transforms.differentiable.draws import draw
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import (
    NUMBERS,
    holds_tensor,
    holds_tracked,
    is_integer_array,
    is_object_array,
    map_nested,
    note_cast,
    over_numpy,
    plain,
    read_all,
    stacked,
    values_of,
    with_plain_integers,
)
from gradbridge.autodiff._writes.buffers import CLAIMS

# These write to their first argument.
_WRITERS: set[Function] = {
    np.copyto,
    np.put,
    np.place,
    np.putmask,
    np.fill_diagonal,
    np.put_along_axis,
}
_OPERANDS = NUMBERS | {Tensor}
_LIKES: set[Function] = {np.zeros_like, np.ones_like, np.empty_like}
_COMPARISONS: set[Function] = {
    np.equal,
    np.not_equal,
    np.isclose,
    np.allclose,
    np.array_equal,
    np.array_equiv,
}
_ZERO_TESTS: set[Function] = {np.any, np.count_nonzero}
_ROUNDINGS: set[Function] = {np.round, np.around}
_WATCHED = {*_COMPARISONS, *_ZERO_TESTS, *_ROUNDINGS, np.subtract}  # a cache may use these
# These only ask about shapes, dtypes or memory, or make text, so they are given plain values.
_ON_VALUES = {
    *(np.shares_memory, np.may_share_memory, np.can_cast, np.min_scalar_type, np.finfo, np.dtype),
    *(np.result_type, np.isscalar, np.iterable, np.array_str, np.array_repr, np.issubdtype),
    *(np.format_float_positional, np.format_float_scientific, np.ndindex, np.broadcast_shapes),
}


def has_stand_in(function: Function) -> bool:
    """Whether `call` does this function's work itself, though it is written in Python."""
    return function in CONSTRUCTORS or _takes_values(function)


def _takes_values(function: Function) -> bool:
    return function in _ON_VALUES or str(getattr(function, "__module__", "")).startswith(
        "numpy.testing"
    )


def with_short_path(ufunc: np.ufunc, general: Function) -> Function:
    """A ufunc's stand-in, which leaves all but Tensors and numbers to `general`."""

    def call(*args: object, **kwargs: object) -> Value:
        if kwargs or len(args) != ufunc.nin or not _OPERANDS.issuperset(map(type, args)):
            return general(*args, **kwargs)
        return with_plain_integers(ufunc(*args), args)

    return general if ufunc in _WATCHED else call


def call(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """A function, ufunc or class of NumPy's, or a method of a ufunc or of a random generator."""
    first = args[0] if args else None
    if CLAIMS:
        args, kwargs = read_all((args, kwargs))
    is_usual = not kwargs and type(function) is DISPATCHER and _are_operands(args)
    if is_usual and _tape_takes_directly(function, len(args)):
        result = with_plain_integers(dispatch.call(function, args, {}), args)
        return first if result is args[0] else result
    given = (*args, *kwargs.values()) if kwargs else args
    if not holds_tensor(given) or _only_moves_objects(function, args, kwargs):
        return _without_tensors(function, args, kwargs)
    if _takes_values(function):
        result = function(*values_of(args), **values_of(kwargs))
        return keys.digest(args[0], result) if type(result) is str and args else result
    result = _with_tensors(function, args, kwargs)
    if function in _COMPARISONS and len(args) > 1:
        caches.check_match(args[0], args[1], result, is_inverted=function is np.not_equal)
    elif function in _ZERO_TESTS and args:
        caches.check_distance(args[0])
    elif function in _ROUNDINGS:
        caches.note_rounding(result, args[1] if len(args) > 1 else kwargs.get("decimals", 0))
    elif function is np.subtract and Tensor in map(type, args[:2]):
        caches.note_difference(args[0], args[1], result)
    return first if args and result is args[0] else result


def _are_operands(args: tuple[Value, ...]) -> bool:
    """Whether they are Tensors, numbers and plain arrays of numbers, with at least one Tensor."""
    has_tensor = False
    for each in args:
        if (kind := type(each)) is Tensor:
            has_tensor = True
        elif kind not in NUMBERS and (kind is not np.ndarray or each.dtype.hasobject):
            return False
    return has_tensor


@functools.lru_cache(maxsize=1024)
def _tape_takes_directly(function: Function, count: int) -> bool:
    """Whether the tape can take a call with `count` positional operands as it is."""
    if count > _place_of_out(function):
        return False
    special = {*CONSTRUCTORS, *_WRITERS, *_LIKES, *_WATCHED}
    return not (function in special or _takes_values(function) or _lacks_a_rule(function))


def _without_tensors(
    function: Function, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> Value:
    if CLAIMS and isinstance(getattr(function, "__self__", function), np.ufunc):
        boundary.check_no_buffer(
            function, [x for x in args if is_object_array(x)]
        )  # it runs their operators
    if CLAIMS and function in _WRITERS:
        boundary.check_no_buffer(function, args[1:])  # it may call an object's `__float__`
    result = boundary.call_pure(function, *args, **kwargs)
    is_new = type(result) is np.ndarray and not any(result is each for each in args)
    return note_private(result) if is_new and "out" not in kwargs else result


def _only_moves_objects(
    function: Function, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> bool:
    """Whether all the Tensors are elements of arrays of objects, which NumPy can handle itself."""
    if not any(map(is_object_array, args)):
        return False
    if function in CONSTRUCTORS or isinstance(function, type):
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
        wants_numbers = (
            function is not np.nditer and dtype is not None and np.dtype(dtype) != object
        )
        if wants_numbers or (isinstance(function, type) and issubclass(function, np.generic)):
            return False
    elif isinstance(getattr(function, "__self__", function), np.ufunc):
        return False
    return not holds_tensor([x for x in (*args, *kwargs.values()) if not is_object_array(x)])


def _with_tensors(function: Function, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    owner = getattr(function, "__self__", function)
    if isinstance(owner, np.ufunc):
        return _ufunc(function, owner, args, kwargs)
    if isinstance(owner, np.random.Generator | np.random.RandomState):
        return draw(function, args, kwargs)
    kwargs.pop("overwrite_input", None)  # a permission, which need not be used
    if function in _LIKES and args and over_numpy(args[0]):
        return note_private(function(plain(args[0]), *args[1:], **kwargs))
    if function in _WRITERS and args:
        args = (destination(args[0], (args, kwargs)), *read_all(args[1:]))
        if is_integer_array(args[0]):
            return function(*note_cast(args, values_of(args)), **values_of(kwargs))
    if kwargs.get("out") is not None:
        kwargs["out"] = destination(kwargs["out"], args)
        args = read_all(args)  # the output may be an input too
    elif type(function) is DISPATCHER and (at := _place_of_out(function)) < len(args):
        args = read_all((*args[:at], destination(args[at], args), *args[at + 1 :]))
    if function in CONSTRUCTORS:
        result = CONSTRUCTORS[function](*args, **kwargs)
    elif isinstance(function, type) and issubclass(function, np.number | np.bool_):
        result = cast(function, *args, **kwargs)
    elif type(function) is not DISPATCHER:
        result = boundary.call_unfollowed(function, *args, **kwargs)
    elif _lacks_a_rule(function):
        result = follow_python(inspect.unwrap(function))(*args, **kwargs)
    else:
        result = dispatch.call(function, args, kwargs)
    return with_plain_integers(result, args)


@functools.cache
def _lacks_a_rule(function: Value) -> bool:
    """Whether the tape does not know the function, and NumPy's own Python has to serve."""
    path = dispatch.path_of(function)
    known = path in FUNCTIONS or path in WITHOUT_GRADIENT or function in _WRITERS
    return not known and type(function._implementation) is FunctionType and "save" not in path


@functools.cache
def _place_of_out(function: Function) -> int:
    """The index of `out` among the positional parameters, or a huge one if it is not there."""
    with contextlib.suppress(ValueError):  # it has no signature, or no `out`
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL].index("out")
    return 2 if function in dispatch.OUT_IS_THIRD else sys.maxsize


def _ufunc(
    function: Function, ufunc: np.ufunc, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> Value:
    if function is ufunc and len(args) > ufunc.nin:
        args, kwargs["out"] = args[: ufunc.nin], args[ufunc.nin :]
    if function.__name__ == "at":
        args = (destination(args[0], args[2:]), values_of(args[1]), *map(stacked, args[2:]))
        return function(*(args if type(args[0]) is Tensor else values_of(args)))
    args = tuple(map(stacked, args))
    kwargs.pop("subok", None)
    outs = kwargs.pop("out", None)
    outs = outs if type(outs) is tuple else (outs,)
    if any(each is not None for each in outs):
        if all(map(is_integer_array, outs)) or not (holds_tracked(args) or holds_tensor(outs)):
            return function(*values_of(args), out=outs, **values_of(kwargs))
        kwargs["out"] = map_nested(lambda each: destination(each, args), outs)
        args = read_all(args)
    return with_plain_integers(function(*args, **kwargs), args)


BY_OWNER.update(dict.fromkeys((np.random.Generator, np.random.RandomState), resolving_to(call)))
