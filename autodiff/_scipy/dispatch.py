"""From whatever a user calls in SciPy to its rule, or to a refusal."""

import functools
import importlib
import inspect
import itertools
import sys
import types
from typing import Any

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy.ufuncs import UFUNCS
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.registry import PATHS, RULES
from gradbridge.autodiff._scipy.values import (
    OWN_MATRICES,
    SciPyValue,
    StandIn,
    each_leaf,
    is_tracked,
    over_numpy,
    plain,
)
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.buffers import read

# Which of our modules have the rules for each part of SciPy. They load at its first call.
MODULES = {
    "special": ["special", "bessel"],
    "stats": ["stats", "multivariate"],
    "linalg": ["solves", "matrix_functions", "matrix_equations", "decompositions"],
    "sparse": ["sparse.construction", "sparse.operators"],
    "sparse.linalg": ["sparse.solves", "sparse.matrix_free"],
    "fft": ["fft"],
    "fftpack": ["fftpack"],
    "signal": ["convolution", "filters", "transfer_functions"],
    "ndimage": ["ndimage", "resampling"],
    "interpolate": ["splines", "interpolate"],
    "spatial": ["kdtree"],
    "spatial.distance": ["distance"],
    "spatial.transform": ["rotation"],
    "integrate": ["quadrature", "ode"],
    "optimize": ["roots"],
}
_CALLING_BACK = tuple(
    f"scipy.{part}" for part in ("optimize", "integrate", "spatial", "ndimage", "sparse.linalg")
)
_METHODS = types.MethodType, types.BuiltinMethodType


def belongs(thing: object) -> bool:
    """Whether this is a function, class, method or object of SciPy's, or a stand-in for one."""
    return isinstance(thing, StandIn) or _module_of(thing).startswith("scipy.")


def replacement(callee: Function) -> Function:
    """What to call in place of a callee of SciPy's. With nothing tracked, it is SciPy's own.

    A function of the `operator` module stands for an operator with one of SciPy's objects.
    """
    if isinstance(callee, StandIn):
        return callee
    if getattr(callee, "__module__", None) == "_operator":
        return functools.partial(_operate, callee)
    function, receiver = _unbound(callee)
    return lambda *args, **kwargs: call_rule(function, (*receiver, *args), kwargs, callee)


def lacks_rule(callee: Function) -> bool:
    """Whether `replacement` would refuse a callee of SciPy's that is given tracked values."""
    function = _unbound(callee)[0]
    return (
        not isinstance(callee, StandIn) and function not in RULES and not _is_on_the_tape(function)
    )


def _unbound(callee: Function) -> tuple[Function, tuple[object, ...]]:
    """The function that a rule would be declared for, and the `self` that it would be given."""
    _load(_module_of(callee))
    function: Any = callee
    receiver: tuple[object, ...] = ()
    if isinstance(callee, _METHODS):
        if not isinstance(callee.__self__, types.ModuleType | type | None):
            unbound = getattr(type(callee.__self__), callee.__name__, None)
            function, receiver = getattr(callee, "__func__", unbound), (callee.__self__,)
    elif inspect.isfunction(type(callee).__call__) and not isinstance(callee, type):
        function, receiver = type(callee).__call__, (callee,)
    return function, receiver


def call_rule(
    function: Function, args: tuple[SciPyValue, ...], kwargs: dict[str, SciPyValue], callee: object
) -> SciPyValue:
    """Call one of SciPy's functions, or of its methods with the object as the first argument."""
    found = RULES.get(function)
    if _adopt_written(args, kwargs) and inspect.ismethod(callee) and isinstance(args[0], StandIn):
        return getattr(args[0], function.__name__)(*args[1:], **kwargs)
    if not is_tracked((args, kwargs)):
        if found is None or not found.calls_back or not _modes.MODES.get().grad:
            return _call_plain(function, args, kwargs, callee)
    elif found is None and _is_on_the_tape(function):
        return function(*(array_of(x) if type(x) in (list, tuple) else x for x in args), **kwargs)
    if found is None:
        raise unsupported(_name_of(callee), "Call it under gb.no_grad() if no gradient is wanted")
    args, kwargs = over_numpy((args, kwargs), found.name)
    if _modes.MODES.get().autocast is None:
        return found.run(args, kwargs)
    with _modes.changed(autocast=None):  # SciPy has no half precision
        return found.run(args, kwargs)


def _operate(operator: Function, *operands: SciPyValue) -> SciPyValue:
    sparse = sys.modules.get("scipy.sparse")
    if sparse is None or not any(map(sparse.issparse, operands)):
        # SciPy's own method, as of a Rotation, would take a stand-in for one of its objects.
        name = f"__{operator.__name__.removeprefix('i')}__"
        _load(_module_of(operands[0]))
        if (method := getattr(type(operands[0]), name, None)) in RULES:
            return call_rule(method, operands, {}, method)
        return operator(*operands)
    _adopt_written(operands)
    if not is_tracked(operands):
        return operator(*(x if isinstance(x, StandIn) else plain(x) for x in operands))
    return _sparse_operators().operate(operator, *over_numpy(operands, "scipy.sparse"))


def _sparse_operators() -> types.ModuleType:
    return importlib.import_module(f"{__package__}.sparse.operators")


def _adopt_written(*values: SciPyValue) -> bool:
    """Make each sparse matrix tracked whose `data` was given tracked values. True if any was."""
    sparse, written = sys.modules.get("scipy.sparse"), []

    def look(leaf: SciPyValue) -> SciPyValue:
        is_plain = sparse and not isinstance(leaf, StandIn) and sparse.issparse(leaf)
        if is_plain and type(data := read(getattr(leaf, "data", None))) is Tensor:
            written.append(_sparse_operators().tracked_in_place(leaf, data))
        return leaf

    each_leaf(look, values)
    return bool(written)


def _module_of(thing: object) -> str:
    if isinstance(thing, np.ufunc):  # which does not know its own
        special = sys.modules.get("scipy.special._ufuncs")
        return "scipy.special" if getattr(special, thing.__name__, None) is thing else ""
    if isinstance(thing, types.BuiltinMethodType) and thing.__module__ is None:
        thing = type(thing.__self__)
    if type(thing).__name__ == "fortran":  # BLAS and LAPACK
        return "scipy.linalg" if "scipy.linalg" in sys.modules else ""
    module = getattr(thing, "__module__", None) or type(thing).__module__
    if module == "builtins" and "SuperLU" in (getattr(thing, "__name__", ""), type(thing).__name__):
        return "scipy.sparse.linalg"
    return module if isinstance(module, str) else ""


@functools.cache
def _load(module: str) -> None:
    module = module.replace("scipy._lib._sparse", "scipy.sparse")  # where `issparse` is defined
    for part, ours in MODULES.items():
        if f"{module}.".startswith(f"scipy.{part}."):
            for each in ours:
                importlib.import_module(f"{__package__}.{each}")


def functions_with_rules() -> list[tuple[str, str]]:
    """The module below `scipy`, and the name, of each. This imports all of SciPy."""
    for part in MODULES:
        _load(f"scipy.{part}")
    return sorted(PATHS)


def _name_of(callee: object) -> str:
    if getattr(callee, "__name__", None) == "__new__":  # as a subclass of the user's calls it
        return f"A subclass of {callee.__qualname__.split('.')[0]}"  # type: ignore[attr-defined]
    path = list(itertools.takewhile(lambda part: part[:1] != "_", _module_of(callee).split(".")))
    owner = getattr(callee, "__self__", None if hasattr(callee, "__name__") else callee)
    owner = getattr(owner, "dist", owner)  # a frozen distribution goes by its family's name
    if owner is not None and not isinstance(owner, types.ModuleType):
        path.append(getattr(owner, "name", None) or type(owner).__name__.removesuffix("_gen"))
    return ".".join([*path, getattr(callee, "__name__", "__call__")])


def _is_on_the_tape(function: Function) -> bool:
    """Whether it is a ufunc that hands a Tensor to the tape itself, on any device."""
    special = sys.modules.get("scipy.special")
    return any(getattr(special, name, None) is function for name in UFUNCS)


def _call_plain(
    function: Function, args: tuple[SciPyValue, ...], kwargs: dict[str, SciPyValue], callee: object
) -> SciPyValue:
    """SciPy's own call. It may write to an argument, so it gets copies of the Tensors."""
    lent: list[tuple[Tensor, np.ndarray]] = []
    calls_back = _module_of(callee).startswith(_CALLING_BACK)

    def lowered(leaf: SciPyValue) -> SciPyValue:
        if type(leaf) is Tensor and leaf.ndim:
            lent.append((leaf, np.array(plain(leaf))))
            return lent[-1][1]
        if calls_back and isinstance(leaf, types.FunctionType) and not belongs(leaf):
            return _watched(leaf, callee)
        return plain(leaf)

    args, kwargs = each_leaf(lowered, (args, kwargs))
    result = function(*args, **kwargs)
    if hasattr(result, "tolil") and not any(result is each for each in args):
        OWN_MATRICES[id(result)] = result
    for tensor, array in lent:
        if tensor.requires_grad or array.tobytes() == plain(tensor).tobytes():
            continue
        tensor[...] = array
        result = tensor if result is array else result
    return result


def _own_array(leaf: SciPyValue) -> SciPyValue:
    """SciPy may write to what a callback returns."""
    return plain(leaf).copy() if type(leaf) is Tensor else leaf


def _watched(callback: Function, callee: object) -> Function:
    """The callback of a solver that has no rule, made to raise if its result is tracked."""

    @functools.wraps(callback)
    def watched(*args: SciPyValue, **kwargs: SciPyValue) -> SciPyValue:
        try:
            result = callback(*args, **kwargs)
        except BridgeTypeError as error:
            error.add_note(f"This was in a callback of {_name_of(callee)}, which has no rule.")
            raise
        if is_tracked(result):
            raise unsupported(_name_of(callee), "Detach what its callback closes over")
        return plain(each_leaf(_own_array, result))

    return watched
