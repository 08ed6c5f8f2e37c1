"""A `LinearOperator` whose `matvec` closes over tracked values, and the preconditioner `spilu`."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from scipy.sparse import linalg

from gradbridge.adapters._contract.types import Function, Shape
from gradbridge.autodiff import _modes, xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.callbacks import SolverCallback
from gradbridge.autodiff._scipy.dispatch import replacement
from gradbridge.autodiff._scipy.linearised import Linearised
from gradbridge.autodiff._scipy.no_derivative import without_derivative
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, SciPyValue, is_tracked, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import run_inside


class MatrixFree(TrackedObject):
    """A `LinearOperator` whose function uses tracked values, beside SciPy's own for plain ones."""

    def dot(self, x: Operand) -> Dense:
        if (x := array_of(x)).ndim > 1:
            return xp.stack([self.dot(column) for column in x.T], 1)
        return xp.reshape(array_of(self.function(x)), self.shape[:1])

    def _combined(self, *other: object) -> NoReturn:
        raise unsupported("Arithmetic with a tracked LinearOperator", "Do it inside one matvec")

    __add__ = __radd__ = __sub__ = __rsub__ = __rmul__ = __truediv__ = __neg__ = _combined
    matvec = matmat = __matmul__ = __mul__ = __call__ = dot


def _untracked(function: Function) -> Function:
    def untracked(x: np.ndarray) -> np.ndarray:
        with _modes.changed(grad=False):
            return np.array(plain(function(x)))

    return untracked


@rule("sparse.linalg", calls_back=True)
def LinearOperator(
    call: SciPyCall, args: Sequence[SciPyValue], kwargs: dict[str, SciPyValue], /
) -> SciPyObject:
    names = "shape", "matvec", "rmatvec", "matmat", "dtype", "rmatmat"
    given = dict(zip(names, args, strict=False)) | kwargs
    if not callable(function := given.get("matvec")) or len(given.get("shape", ())) != 2:
        return call()
    probe = function(np.zeros(given["shape"][1], given.get("dtype")))
    if type(probe) is not Tensor and not is_tracked(probe):
        return call(args=(), kwargs=given)
    lowered = {key: _untracked(x) for key, x in given.items() if "mat" in key and callable(x)}
    original = linalg.LinearOperator(**given | lowered)
    if not is_tracked(probe):
        return original
    return MatrixFree(original, "shape dtype ndim", function=function, probe=probe)


def frozen(operator: object) -> SciPyObject:
    """A plain operator with the present values, for backward.

    The tape gives a tracked one's adjoint.
    """
    if isinstance(operator, MatrixFree):
        return _with_adjoint(operator.function, operator.shape, operator.dtype)
    operator = plain(operator)
    return linalg.aslinearoperator(operator.copy() if hasattr(operator, "copy") else operator)


def _with_adjoint(function: Function, shape: Shape, dtype: np.dtype) -> SciPyObject:
    """A plain `LinearOperator` for a copy of the function, whose `rmatvec` is its gradient."""
    callback = SolverCallback(function, ()).frozen()

    def adjoint(x: np.ndarray) -> np.ndarray:
        return run_inside(lambda: Linearised(callback.frozen(), 0 * x).pull(x), [])

    def product(x: np.ndarray) -> np.ndarray:
        return run_inside(lambda: _untracked(callback.frozen())(x), [])

    return linalg.LinearOperator(shape, product, adjoint, dtype=dtype)


@rule("sparse.linalg")
def spilu(call: SciPyCall, A: SciPyValue, /, **_: object) -> TrackedObject:
    """It serves as a preconditioner, which needs no derivative in the matrix."""
    factors, values = call(), A._tensors()
    message = f"{call.name} has no derivative. Use it only as a preconditioner, or call splu."
    guard = without_derivative(np.zeros((), values.dtype), [values], message)

    def solve(*args: object, **kwargs: object) -> Dense:
        return replacement(factors.solve)(*args, **kwargs) + guard

    return TrackedObject(factors, "shape", solve=solve, guard=guard)
