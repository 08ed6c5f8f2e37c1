"""Declaring an elementwise function of `scipy.special` as an op."""

import contextlib
import inspect
from collections.abc import Iterable

import numpy as np
from scipy import special

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.declare import Slope
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import is_complex, unsupported
from gradbridge.autodiff._scipy.mechanisms import host_op
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, is_tracked
from gradbridge.autodiff._types import Operand

ELEMENTWISE: dict[str, Function] = {}  # each function that `elementwise` has made, by name


def elementwise(name: str, *, holomorphic: bool = True, **slopes: Slope) -> Function:
    """Declare an op and a rule for `scipy.special.<name>`, and return the op's function.

    Args:
        holomorphic: The slopes hold for complex arguments too. Otherwise those are refused.
        slopes: For each argument in turn, its slope as `declare.op` takes it, or None to refuse a
            tracked value there.
    """
    function, path = getattr(special, name), f"scipy.special.{name}"

    def forward(*operands: Operand) -> np.ndarray:
        return function(*operands)

    def run(*operands: Operand) -> Dense:
        for (key, slope), each in zip(slopes.items(), operands, strict=True):
            if slope is None and is_tracked(each):
                raise unsupported(f"{path} with a tracked {key}", "Detach it")
        if not holomorphic and any(is_complex(array_of(each)) for each in operands):
            raise unsupported(f"{path} of a complex number", "Pass a real one")
        return declared(*operands)

    def body(call: SciPyCall, *operands: Operand) -> Dense:
        return run(*operands)

    forward.__name__ = name
    declared = host_op(joint=None, sparsity=None, **slopes)(_with_parameters(slopes, forward))
    names: Iterable[str] = slopes
    with contextlib.suppress(ValueError):  # before NumPy 2.4, a ufunc has no signature
        names = list(inspect.signature(function).parameters)[: len(slopes)]
    rule("special", name)(_with_parameters(["call", *names], body))
    ELEMENTWISE[name] = run
    return run


def _with_parameters(names: Iterable[str], function: Function) -> Function:
    """Give a function of `*args` a signature, from which ops and rules read the names."""
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function
