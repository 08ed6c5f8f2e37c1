"""The root finders of `scipy.optimize`, by the implicit function theorem.

SciPy finds the root on plain values. The callback then runs once more, at the root and on the tape.
One op, `implicit`, turns a change of that residual into a change of the root. The starting point
has no effect on the root, and so gets no gradient.
"""

import numpy as np
from scipy import linalg

from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._scipy.branches import Branches, with_branches
from gradbridge.autodiff._scipy.callbacks import InputWatch, with_args
from gradbridge.autodiff._scipy.linearised import Linearised
from gradbridge.autodiff._scipy.no_derivative import without_derivative
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.search import variable
from gradbridge.autodiff._scipy.systems import System, implicit, outer
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, is_tracked, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import as_value

_CALLBACKS = ("f", "fun", "func", "jac", "fprime", "fprime2")
_JACOBIANS = ("fjac", "r", "qtf", "jac", "cov_x")  # what a solver reports of its own estimates
# A point counts as a root if one Newton step moves it by less than this share of its size. The
# first limit applies if SciPy reports success, and the second if it does not.
_SUCCEEDED, _STALLED = 1e-2, 1e-6


def _solve_plainly(
    call: SciPyCall, args: object, *, bracketed: bool = False
) -> tuple[SciPyValue, bool]:
    """Run SciPy's solver. Returns its result, and whether the callback used anything tracked."""
    watch, given = InputWatch(call.name), call.bound.arguments
    changes = {
        key: watch.plain(_with_scipy_args(given[key], args)) for key in _CALLBACKS if key in given
    }
    tried: dict[float, float] = {}
    if bracketed:
        changes["f"] = _recording_values(changes["f"], tried)
    result = call(**changes, args=())
    if watch.inputs and tried and _ends_at_jump(_with_scipy_args(given["f"], args), tried):
        raise BridgeRuntimeError(
            f"{call.name} did not converge to a root, but to a point where its callback jumps past "
            "zero, and the gradient would miss how that moves. Smooth the jump, as with tanh, or "
            "call it under gb.no_grad() if no gradient is wanted."
        )
    return result, bool(watch.inputs)


def _recording_values(callback: Function, tried: dict[float, float]) -> Function:
    """The callback, which also stores in `tried` its value at each point."""

    def noting(x: float) -> SciPyValue:
        result = callback(x)
        if np.isrealobj(x) and not np.ndim(x):
            tried[float(x)] = _scalar_value(result)
        return result

    return noting


def _scalar_value(result: object) -> float:
    """A callback's value, without the derivatives that it may return beside that."""
    return np.ravel(plain(result[0] if type(result) is tuple else result))[0].real


def _ends_at_jump(function: Function, tried: dict[float, float]) -> bool:
    """Whether a bracketing solver has closed in on a jump past zero, and not on a root.

    `tried` has the function's value at each point that the solver tried.
    """

    def sample(x: float) -> tuple[float, Branches]:
        result, branches = with_branches(lambda: function(variable(np.float64(x))))
        return _scalar_value(result), branches

    points, values = np.array(sorted(tried.items())).T
    crossings = np.flatnonzero(np.diff(values > 0))
    if not crossings.size or not values.all():
        return False
    at = crossings[np.argmin(np.diff(points)[crossings])]
    low, high = points[at : at + 2]
    if sample(low)[1].agrees_with(sample(high)[1]):
        return False
    # A branch changes in the bracket. At a kink the gap closes with the bracket, at a jump not.
    width = 1e-13 * max(abs(low), abs(high), high - low)
    while high - low > width:
        middle = (low + high) / 2
        low, high = (middle, high) if (sample(middle)[0] > 0) == (values[at] > 0) else (low, middle)
    around = np.clip([low, high, low - 1e3 * width, high + 1e3 * width], points[0], points[-1])
    (first, branches), (second, others), (before, _), (after, _) = map(sample, around)
    return not branches.agrees_with(others) and abs(second - first) > abs(after - before) / 2


def _with_scipy_args(callback: object, args: object) -> SciPyValue:
    """`with_args`, for solvers that also take one argument in place of a tuple."""
    return with_args(callback, args if isinstance(args, tuple) else (args,))


def _tracked_root(
    call: SciPyCall, function: Function, x: SciPyValue, start: object, ok: bool
) -> Dense:
    """SciPy's root `x` with its derivative. `ok` says whether SciPy reported success."""
    if np.iscomplexobj(x):
        raise call.refusal("for a complex root", "Solve for its real and imaginary parts")
    x = np.asarray(x)
    if not np.isfinite(x).all():
        raise _not_converged(call)
    residual = as_value(xp.reshape(array_of(function(x.copy()[()])), -1))
    point = x + xp.sum(residual[:0])
    near = Linearised(function, point)
    if near.value.size != x.size:
        raise call.refusal("with more equations than unknowns", "Solve the normal equations")
    jacobian = np.array([near.pull(row) for row in np.eye(x.size)], float)
    scaled = jacobian / np.maximum(np.abs(jacobian).max(1, keepdims=True), 1e-300)
    scaled = scaled / np.maximum(np.abs(scaled).max(0), 1e-300)
    if not np.isfinite(jacobian).all() or np.linalg.matrix_rank(scaled) < x.size:
        if not ok:
            raise _not_converged(call)
        raise BridgeValueError(
            f"The Jacobian at the root that {call.name} found is singular, so the root has no "
            "derivative. Remove the equation that is redundant, or add the one that is missing."
        )
    factors = linalg.lu_factor(jacobian)
    sizes = np.maximum(np.abs(x).ravel(), np.abs(plain(start)).ravel()) + 1e-6
    step = linalg.lu_solve(factors, near.value)
    if not np.abs(step).max() <= sizes.max() * (_SUCCEEDED if ok else _STALLED):
        raise _not_converged(call)
    if not ok and np.any(np.abs(step) > _STALLED * sizes):  # a small unknown beside a large one
        after = Linearised(function, point - step.reshape(x.shape)).value
        step = linalg.lu_solve(factors, after, check_finite=False)
        if not np.all(np.abs(step) <= _STALLED * (sizes + 1e-4 * sizes.max())):
            raise _not_converged(call)
    system = System(
        call.name,
        lambda _, b, is_adjoint: linalg.lu_solve(factors, b, int(is_adjoint), check_finite=False),
        outer,
    )
    root = implicit(system, residual, x)
    root = xp.reshape(root, x.shape) if x.ndim else root[0]
    function(root.copy())  # what the callback stores for its caller now moves with the root
    return root


def _not_converged(call: SciPyCall) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"{call.name} did not converge to a root, so its result has no derivative. Try another "
        "start, or more iterations."
    )


def _refuse_grads_of_estimates(call: SciPyCall, report: dict[str, SciPyValue], root: Dense) -> None:
    """Make the Jacobians in a solver's report raise in backward, since they depend on the root."""
    for key in report.keys() & set(_JACOBIANS):
        message = f"The {key} that {call.name} reports has no derivative. Use gb.jacobian."
        if isinstance(report[key], np.ndarray) and type(root) is Tensor and is_tracked(root):
            report[key] = without_derivative(report[key], [root], message)


@rule("optimize", calls_back=True)
def root(
    call: SciPyCall,
    x0: Operand,
    args: object,
    /,
    fun: Function,
    jac: object,
    **_: object,
) -> SciPyValue:
    result, tracked = _solve_plainly(call, args)
    if tracked:
        both = _with_scipy_args(fun, args)
        function = (lambda x: both(x)[0]) if jac and not callable(jac) else both
        result.x = _tracked_root(call, function, result.x, x0, result.success)
        _refuse_grads_of_estimates(call, result, result.x)
    return result


@rule("optimize", calls_back=True)
def fsolve(
    call: SciPyCall,
    x0: Operand,
    args: object,
    /,
    func: Function,
    full_output: bool,
    xtol: float,
    **_: object,
) -> SciPyValue:
    result, tracked = _solve_plainly(call, args)
    if not tracked:
        return result
    if not full_output:  # SciPy then reports no success. Assume it if `xtol` is loose.
        return _tracked_root(call, _with_scipy_args(func, args), result, x0, xtol > _STALLED / 10)
    x = _tracked_root(call, _with_scipy_args(func, args), result[0], x0, result[2] == 1)
    _refuse_grads_of_estimates(call, result[1], x)
    return x, *result[1:]


@rule("optimize", "brentq brenth bisect ridder toms748 newton root_scalar", calls_back=True)
def _of_one_variable(
    call: SciPyCall,
    a: Operand | None,
    b: Operand | None,
    x0: Operand | None,
    x1: Operand | None,
    bracket: object,
    args: object,
    /,
    f: Function | None,
    func: Function | None,
    fprime: object,
    fprime2: object,
    disp: bool | None,
    **_: object,
) -> SciPyValue:
    result, tracked = _solve_plainly(call, args, bracketed=a is not None or bracket is not None)
    if not tracked:
        return result
    all_of = _with_scipy_args(f or func, args)
    function = (lambda x: all_of(x)[0]) if fprime is True or fprime2 is True else all_of
    starts = np.hstack([np.ravel(each) for each in plain((a, b, x0, bracket)) if each is not None])
    if np.size(plain(x0)) > 1:  # newton solves many equations at once
        report, found = None, result[0] if isinstance(result, tuple) else result
    else:
        report = result[1] if isinstance(result, tuple) else result
        found = getattr(report, "root", report)
    ok = bool(getattr(report, "converged", disp and report is not None))  # disp would have raised
    x = _tracked_root(call, function, found, starts, ok)
    if hasattr(report, "root"):
        report.root = x  # type: ignore[union-attr]
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)([x, *result[1:]])
    return result if hasattr(result, "root") else x
