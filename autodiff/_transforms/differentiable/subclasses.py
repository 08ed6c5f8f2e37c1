"""NumPy's other kinds of array. A Tensor stands for an `np.ndarray`, and for no subclass of it."""

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable.buffers import Value
from gradbridge.autodiff._transforms.differentiable.values import is_tracked, stacked, values_of

_MAKERS = np.ndarray.__new__, np.asmatrix, np.bmat
_ASKING = {np.ma.getmask, np.ma.getmaskarray, np.ma.is_masked, np.ma.isMaskedArray, np.ma.count}


def unmasked(value: Value) -> Value:
    """Beside a Tensor, a masked array in which nothing is masked counts as its data."""
    if type(value) is not np.ma.MaskedArray or np.ma.is_masked(value):
        return value
    return value.data


def makes_subclass(function: Function) -> bool:
    if isinstance(function, type):
        return issubclass(function, np.ndarray)
    return f"{getattr(function, '__module__', '')}.".startswith("numpy.ma.") or function in _MAKERS


def call(function: Function, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """A function that `makes_subclass`, or one of `np.ma`, with Tensors among its arguments."""
    if function in _ASKING or not is_tracked((args, kwargs)):
        return function(*values_of(args), **values_of(kwargs))
    if function in (np.ma.getdata, np.ma.filled) and args and is_tracked(args[0]):
        return stacked(args[0])
    if function is np.ndarray.__new__:
        raise refusal(args[0].__name__)
    raise refusal(f"The result of {getattr(function, '__name__', 'np.ma')}")


def refusal(what: str) -> BridgeTypeError:
    return BridgeTypeError(
        f"{what} cannot hold tracked values, as no subclass of np.ndarray can. Use a plain array, "
        "with np.where for a mask and @ for np.matrix's product, or give the code that uses it a "
        "derivative with rules=."
    )
