"""The protocols by which NumPy and CuPy hand a call to a Tensor.

A call without a derivative here runs on the plain values if that loses no gradient, or else raises.
"""

import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function, TreeLeaf
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.operands import holds_tensor
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._numpy import ufuncs
from gradbridge.autodiff._numpy.table import FUNCTIONS, WITHOUT_GRADIENT
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._ops.logic import where
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes import functions as writes
from gradbridge.autodiff._writes.permissions import check_writable, is_writable
from gradbridge.autodiff._writes.results import independent, returning_new
from gradbridge.autodiff._writes.views import with_numpys_layout, with_numpys_memory

# The functions in C that take `out` by position, which no signature shows before NumPy 2.4.
OUT_IS_THIRD = (np.dot, np.concatenate)
_UFUNC_MODULES = ("numpy", "scipy.special", "cupy", "cupyx.scipy.special")
# The keywords of a ufunc that change nothing at these values, which are their defaults.
_NO_EFFECT: dict[str, Any] = {"where": True, "casting": "same_kind", "order": "K", "subok": True}
_DECORATE = "Decorate the function with gb.differentiable"
_REWRITE = "Say it with the functions of gb.xp, call detach()"
_by_ufunc: dict[object, Function] = {}  # our function for each ufunc that has been called


def _name_of(ufunc: object) -> str | None:
    """The ufunc's name in `UFUNCS`, or None. This also caches our function in `_by_ufunc`.

    The ufunc is found by identity, since a user's own may have any name.
    """
    for module in map(sys.modules.get, _UFUNC_MODULES):
        for name in ufuncs.UFUNCS if module else ():
            if vars(module).get(name) is ufunc:
                _by_ufunc[ufunc] = returning_new(ufuncs.UFUNCS[name])
                return name
    return None


def array_ufunc(self: Tensor | None, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.__array_ufunc__`: a call of a ufunc, or of a method such as `np.add.reduce`."""
    if not kwargs and method == "__call__" and (function := _by_ufunc.get(ufunc)):
        return function(*args)
    if not kwargs and method == "__call__" and _name_of(ufunc):  # at the ufunc's first call
        return _by_ufunc[ufunc](*args)
    what = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
    if method == "at" and type(args[0]) is Tensor:
        return writes.ufunc_at(ufunc, ufunc.__name__, *args)
    if _can_take_results(kwargs.get("out")):
        elementwise = method == "__call__" and not getattr(ufunc, "signature", None)
        return writes.ufunc_into(
            getattr(ufunc, method), what, args, kwargs, elementwise=elementwise
        )
    given = {
        key: each for key, each in kwargs.items() if not _is_default(each, _NO_EFFECT.get(key))
    }
    remedy = _REWRITE
    if (name := _name_of(ufunc)) and (function := ufuncs.method_of(name, method)):
        if "axis" in kwargs:  # None is not the default here
            given["axis"] = kwargs["axis"]
        if not (unknown := given.keys() - _keywords(function)):
            if method in ("accumulate", "reduceat") and isinstance(ufunc, np.ufunc):
                function = with_numpys_layout(function, getattr(ufunc, method))
            return independent(function(*args, **given), args)
        what = f"{what} with {min(unknown)}="
    elif isinstance(ufunc, np.ufunc) and vars(np).get(ufunc.__name__) is not ufunc:
        remedy = f"{_DECORATE}, which covers most of scipy.special and Numba's ufuncs"
    return _on_values(getattr(ufunc, method), args, kwargs, what, remedy=remedy)


def _can_take_results(out: object) -> bool:
    """Whether `out=` names only Tensors that can be written."""
    outs = [each for each in (out if type(out) is tuple else [out]) if each is not None]
    return bool(outs) and all(type(each) is Tensor and is_writable(each) for each in outs)


def cupy_elementwise(self: Tensor, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """CuPy's counterpart of `__array_ufunc__`. Arguments after the kernel's inputs are outputs."""
    if _can_take_results(args[kernel.nin :]):
        args, kwargs = args[: kernel.nin], {**kwargs, "out": args[kernel.nin :]}
    if _can_take_results(kwargs.get("out")):
        return writes.ufunc_into(kernel, kernel.name, args, kwargs, elementwise=True)
    if not kwargs and (kernel in _by_ufunc or _name_of(kernel)) and len(args) == kernel.nin:
        return _by_ufunc[kernel](*args)
    if not kwargs and kernel.name == "cupy_where":  # the one kernel here without a public name
        return where(*args)
    outs = [*args[kernel.nin :], kwargs.get("out")]
    if any(x is not None for x in outs) and _is_recording(args):  # assignment comes here too
        raise BridgeTypeError(
            "A tracked value would be written into a plain CuPy array, which cannot carry its "
            "gradient. Decorate the function with gb.differentiable, and make the array inside it "
            "with cupy.zeros, one of its kin, or copy(). Or write `a = a + x` for `a += x`, "
            "or give the code a derivative with gb.primitive."
        )
    what = f"CuPy's {kernel.name}" + (f" with {min(kwargs)}=" if kwargs else "")
    return _on_values(kernel, args, kwargs, what, host=False)


def cupy_reduction(self: Tensor, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """CuPy's hook for its reduction kernels, none of which has a derivative here."""
    return _on_values(kernel, (self, *args), kwargs, f"CuPy's {kernel.name}", host=False)


def array_function(
    self: Tensor,
    function: Function,
    types: Collection[type],
    args: tuple[Operand, ...],
    kwargs: dict[str, Operand],
) -> Any:
    """`Tensor.__array_function__`: a call of any of NumPy's functions that is no ufunc."""
    return call(function, args, kwargs)


class _Signature(NamedTuple):
    """How the arguments of one of NumPy's functions reach ours."""

    target: Function
    names: tuple[str, ...]  # of NumPy's parameters that can be given by position
    leading: int  # how many of those the target gets by position; it gets the rest by name
    defaults: dict[str, Any]
    keywords: frozenset[str]  # those that the target takes


def path_of(function: Function) -> str:
    """A function's name below `numpy`, such as "linalg.norm", which is its key in `FUNCTIONS`."""
    return f"{function.__module__}.{function.__name__}".removeprefix("numpy.")


@functools.cache
def _signature_of(function: Function) -> _Signature | None:
    """How to call our version of one of NumPy's functions, or None if we have none."""
    target = FUNCTIONS.get(path_of(function)) if function.__module__.startswith("numpy") else None
    if target is None:
        return None
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # before NumPy 2.4, a function written in C has no signature
        parameters = list(inspect.signature(target).parameters.values())
        if function in OUT_IS_THIRD:
            out = inspect.Parameter("out", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
            parameters.insert(2, out)
    placed = [each for each in parameters if each.kind < each.KEYWORD_ONLY]
    leading = [x for x in placed if x.default is x.empty or x.kind is x.POSITIONAL_ONLY]
    variadic = any(each.kind is each.VAR_POSITIONAL for each in placed)
    return _Signature(
        with_numpys_memory(target, function, path_of(function)),
        tuple(each.name for each in placed),
        sys.maxsize if variadic else len(leading),
        {each.name: each.default for each in parameters},
        _keywords(target),
    )


def call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call our version of one of NumPy's functions, with the arguments that NumPy's was given."""
    if (signature := _signature_of(function)) is None:
        path = path_of(function)
        if writer := writes.WRITERS.get(function):
            written = args[0] if args else kwargs.get(next(iter(_parameters(writer))))
            if type(written) is Tensor:
                check_writable(written, f"np.{path}")
                return writer(*args, **kwargs)
        if _can_take_results(kwargs.get("out")):
            return _call_with_out(kwargs.pop("out"), function, args, kwargs)
        return _on_values(
            function, args, kwargs, f"np.{path}", has_gradient=path not in WITHOUT_GRADIENT
        )
    target, names, leading, defaults, keywords = signature
    if not kwargs and len(args) <= leading:
        return target(*args)
    if _can_take_results(kwargs.get("out")):
        return _call_with_out(kwargs.pop("out"), function, args, kwargs)
    if "out" in names[: len(args)] and _can_take_results(out := args[at := names.index("out")]):
        return _call_with_out(out, function, (*args[:at], None, *args[at + 1 :]), kwargs)
    if function is np.nan_to_num and _can_take_results(args[:1]):
        given = dict(zip(names[1:], args[1:], strict=False), **kwargs)
        if not given.pop("copy", True):
            return _call_with_out(args[0], function, args[:1], given)
    if any(extra is not None for extra in args[max(leading, len(names)) :]):  # None is `out`
        raise BridgeTypeError(f"{function.__name__} takes only {', '.join(names)} by position.")
    given = dict(zip(names[leading:], args[leading:], strict=False), **kwargs)
    if isinstance(given.get("axis"), np.integer):  # not every library takes NumPy's integers
        given["axis"] = int(given["axis"])
    operands = [*args[:leading], *(given.pop(x) for x in names[len(args) : leading] if x in given)]
    for key in given.keys() - keywords:
        value = given.pop(key)
        if not _is_default(value, defaults.get(key)) and not (key == "where" and value is True):
            return _on_values(function, args, kwargs, f"np.{path_of(function)} with {key}=")
    return target(*operands, **{key: x for key, x in given.items() if x is not np._NoValue})


def _call_with_out(
    out: Tensor, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Call the function without its `out=`, and write the result into that Tensor."""
    return writes.function_into(out, function(*args, **kwargs), f"np.{path_of(function)}")


def _parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


@functools.cache
def _keywords(function: Function) -> frozenset[str]:
    """The names of the parameters that the function takes by keyword."""
    parameters = _parameters(function).values()
    return frozenset(
        x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
    )


def _is_default(value: object, default: object) -> bool:
    """Compares only values of one type, so that an array is never compared elementwise."""
    return value is default or (type(value) is type(default) and value == default)


def _writes_to_first(function: Function) -> bool:
    """Whether the function writes to its first argument, as `np.copyto` and `np.add.at` do."""
    return function in writes.WRITERS or getattr(function, "__name__", None) == "at"


def _is_recording(leaves: Iterable[TreeLeaf]) -> bool:
    return MODES.get().grad and any(type(x) is Tensor and x._node is not None for x in leaves)


def _on_values(
    function: Function,
    args: tuple[Operand, ...],
    kwargs: dict[str, Operand],
    what: str,
    *,
    has_gradient: bool = True,
    host: bool = True,
    remedy: str = _REWRITE,
) -> Any:
    """Run a function that has no derivative on plain arrays, or raise if that drops a gradient.

    Args:
        what: The call, for the error's message.
        has_gradient: The result has a gradient in principle, unlike a mask or an index.
        host: Pass the values as NumPy arrays, and not as arrays of each Tensor's library.
    """
    leaves, structure = trees.flatten((tuple(args), kwargs))
    if (has_gradient and _is_recording(leaves)) or holds_tensor(kwargs.get("out")):
        if kwargs.get("out") is not None:
            raise BridgeTypeError(
                f"{what} would write into a plain array or an immutable Tensor, which cannot "
                "carry the gradient. Decorate the function with gb.differentiable, write "
                "`a = a + x` in place of `a += x` or out=, or give the code a derivative with "
                "gb.primitive."
            )
        if _writes_to_first(function):
            raise unsupported(f"{what} into a plain array", _DECORATE)
        raise unsupported(what, remedy)

    def plain(leaf: TreeLeaf) -> Any:
        if type(leaf) is not Tensor:
            return leaf
        return NUMPY.freeze(leaf.detach()._on_host()) if host else leaf.data

    plain_args, kwargs = structure.unflatten(map(plain, leaves))
    result = function(*plain_args, **kwargs)
    return result if has_gradient else decided(what, args, kwargs, result)
