"""The few ways in which a value that SciPy has computed gets its derivative.

`host_op` declares an op with its own rules. `formula`, `with_checked_value` and `with_value` take
the derivative from an equivalent expression in ops. `linear` needs only a linear map's adjoint, and
`rearranged` serves a function that only moves elements. Linear solves are in `systems.py`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Function, Namespace
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.apply import apply
from gradbridge.autodiff._engine.declare import Slope
from gradbridge.autodiff._engine.op import Op, Sparsity
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._scipy.registry import F, SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand

Map = Callable[[np.ndarray], np.ndarray]


def host_op(
    *, joint: Function | None = None, sparsity: Sparsity | None = None, **rules: Slope
) -> Callable[[Function], Function]:
    """As `declare.op`, for a `forward(operand, ..., /, static, ...)` that takes NumPy's arrays.

    The op stays out of the table of built-in ops. Callers pass static arguments by keyword. They
    may also pass `value=`, a result that SciPy has computed already, in which case `forward` is
    skipped.
    """

    def declare(forward: Function) -> Function:
        def run(xp: Namespace, *args: Operand, value: Any = None, **static: Any) -> np.ndarray:
            out = forward(*args, **static) if value is None else value
            if not isinstance(out, np.ndarray):
                return np.asarray(out)[()] if adapter_of(out) in (None, NUMPY) else out  # cupyx's
            return out if out.flags.writeable else out.copy()  # SciPy handed an argument back

        # Op reads the names of the operands from the signature, after the namespace.
        signature = inspect.signature(forward)
        first = inspect.Parameter("xp", inspect.Parameter.POSITIONAL_ONLY)
        run.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
        declared = Op(forward.__name__.lstrip("_"), run, rules, joint=joint, sparsity=sparsity)
        return functools.wraps(forward)(lambda *args, **static: apply(declared, args, static))

    return declare


@host_op(x=1)
def _scipy_value(x: np.ndarray, /) -> np.ndarray:
    """The identity. Called with `value=`, it gives those values the derivative of `x`."""
    return x


def with_checked_value(call: SciPyCall, value: SciPyValue, expression: SciPyValue) -> SciPyValue:
    """SciPy's value, with the derivatives of our own expression for it. The two must agree.

    Both may be tuples. A part of the expression that is no Tensor, such as None, has no gradient.
    """
    if isinstance(expression, tuple):
        pairs = zip(value, expression, strict=True)
        return type(value)(with_checked_value(call, *pair) for pair in pairs)
    if type(expression) is not Tensor:
        return value
    value = value if isinstance(value, np.ndarray) else np.asarray(value)[()]
    if expression.shape != value.shape and expression.size == value.size:
        expression = xp.reshape(expression, value.shape)
    if expression.shape != value.shape or not _agree(value, np.asarray(plain(expression))):
        raise call.refusal("with these arguments", "Try its default options")
    return _scipy_value(expression, value=value)


def with_value(value: SciPyValue, expression: Operand) -> SciPyValue:
    """As `with_checked_value`, but only the expression's derivatives need to be right."""
    if type(expression) is not Tensor:
        return value
    return _scipy_value(xp.broadcast_to(expression, np.shape(value)), value=value)


def _agree(value: np.ndarray, ours: np.ndarray) -> bool:
    """A loose comparison, to catch an option of SciPy's that our expression does not follow."""
    finite = np.isfinite(value)
    if not finite.all():
        value, ours = value[finite], ours[finite]
    tolerance = 1e-4 if ours.dtype in (np.float64, np.complex128) else 1e-2
    return bool(np.abs(value - ours).max(initial=0) <= tolerance * np.abs(value).max(initial=1e-2))


def formula(module: str, names: str = "") -> Callable[[F], F]:
    """As `rule`, for a body that computes the function with ops. SciPy still gives the value."""

    def declare(body: F) -> F:
        @functools.wraps(body)
        def checked(call: SciPyCall, *operands: object, **options: object) -> SciPyValue:
            value = call()  # first, so that bad arguments get SciPy's own errors
            with np.errstate(all="ignore"):
                return with_checked_value(call, value, body(call, *operands, **options))

        rule(module, names)(checked)
        return body

    return declare


@host_op(
    x=lambda grad, forward, adjoint: linear(grad, forward=adjoint, adjoint=forward),
    sparsity="linear",
)
def linear(x: np.ndarray, /, forward: Map, adjoint: Map) -> np.ndarray:
    """Apply the linear map `forward`.

    Its derivatives of every order need only it and its `adjoint`.
    """
    return forward(x)


def labels_for(arrays: Sequence[Operand]) -> tuple[list[np.ndarray], Dense]:
    """*Labels* for the arrays' elements, and a vector that has each element at its label.

    The labels are float arrays of the same shapes, which number all the elements from 1. A function
    that only moves elements about, run on the labels, shows where each one goes. 0 stands for a
    zero.
    """
    arrays = [array_of(each) for each in arrays]
    ends = np.cumsum([1, *(each.size for each in arrays)])
    labels = [
        np.arange(start, start + each.size, dtype=float).reshape(each.shape)
        for each, start in zip(arrays, ends, strict=False)
    ]
    return labels, xp.concat([np.zeros(1, bool), *(xp.reshape(each, -1) for each in arrays)])


def picked(elements: Operand, labels: Operand) -> Dense:
    """The elements that these labels stand for. The label 0 stands for a zero."""
    return xp.take(elements, np.asarray(labels).real.astype(np.intp))


def rearranged(function: Function, *arrays: Operand) -> Dense:
    """`function(*arrays)`, for a function that only moves and repeats elements, and adds zeros."""
    labels, elements = labels_for(arrays)
    return picked(elements, function(*labels))


def resized(x: Dense, starts: Sequence[int], shape: Sequence[int]) -> Dense:
    """The block of `x` with this corner and shape, with zeros where it reaches past `x`."""
    edges = [(at, at + n, size) for at, n, size in zip(starts, shape, x.shape, strict=True)]
    block = x[tuple(slice(max(start, 0), max(stop, 0)) for start, stop, _ in edges)]
    before = [min(max(-start, 0), stop - start) for start, stop, _ in edges]
    widths = [(at, n - at - got) for at, n, got in zip(before, shape, block.shape, strict=True)]
    return xp.pad(block, widths) if any(map(any, widths)) else block
