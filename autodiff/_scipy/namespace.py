"""The functions of `gb.xp.special`, which have SciPy's names and defaults."""

import importlib

from gradbridge.adapters._contract.errors import BridgeImportError
from gradbridge.adapters._contract.types import Axes, Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._numpy.ufuncs import UFUNCS
from gradbridge.autodiff._scipy.values import over_numpy
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand


def logsumexp(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """`log(sum(exp(a)))`, without overflow."""
    return xp.logsumexp(array_of(a), axis, keepdims=keepdims)


def softmax(x: Operand, axis: Axes = None) -> Result:
    """`exp(x)` over its sum. As in SciPy, that is over all axes by default."""
    return xp.softmax(array_of(x), axis)


def log_softmax(x: Operand, axis: Axes = None) -> Result:
    """The logarithm of `softmax`, without underflow."""
    return xp.log_softmax(array_of(x), axis)


_ON_ANY_DEVICE: dict[str, Function] = {
    **UFUNCS,
    **{each.__name__: each for each in (logsumexp, softmax, log_softmax)},
    "psi": xp.digamma,
}


def special_function(name: str) -> Function:
    """Make `gb.xp.special.<name>`: the tape's op if it has one, or else SciPy's, on the host."""

    def on_the_host(*operands: Operand) -> Result:
        try:
            for family in "special", "bessel":
                importlib.import_module(f"{__package__}.{family}")
            function = importlib.import_module(f"{__package__}.elementwise").ELEMENTWISE[name]
        except ModuleNotFoundError as error:
            raise BridgeImportError(
                f"gb.xp.special.{name} is computed by SciPy, which cannot be imported. Install "
                "scipy with pip."
            ) from error
        out = function(*over_numpy(operands, f"gb.xp.special.{name}"))
        like = next((each for each in operands if type(each) is Tensor), None)
        return out if like is None else transfer(out, like._adapter, None, None)

    on_the_host.__name__ = on_the_host.__qualname__ = name
    on_the_host.__doc__ = f"`scipy.special.{name}`, for Tensors on the host and NumPy's arrays."
    return _ON_ANY_DEVICE.get(name, on_the_host)
