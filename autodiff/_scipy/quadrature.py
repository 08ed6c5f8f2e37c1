"""The integrals of samples in `scipy.integrate`."""

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.mechanisms import formula
from gradbridge.autodiff._scipy.registry import SciPyCall
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._types import Operand


def _samples(y: Operand, x: Operand | None, dx: Operand, axis: int) -> tuple[Dense, Dense]:
    """The samples and the steps between them, along the last axis."""
    y = xp.moveaxis(floating(y), axis, -1)
    if x is None:
        shape = [*y.shape[:-1]]  # an array of steps is laid out as the samples were
        shape.insert(axis % y.ndim, max(y.shape[-1] - 1, 0))
        return y, xp.moveaxis(xp.broadcast_to(floating(dx), tuple(shape)), axis, -1)
    x = floating(x)
    return y, xp.diff(x if x.ndim == 1 else xp.moveaxis(x, axis, -1))


def _trapezoid_areas(y: Dense, steps: Operand) -> Dense:
    return steps * (y[..., 1:] + y[..., :-1]) / 2


@formula("integrate")
def trapezoid(call: SciPyCall, y: Operand, x: Operand | None, dx: Operand, /, axis: int) -> Dense:
    return xp.sum(_trapezoid_areas(*_samples(y, x, dx, axis)), -1)


@formula("integrate")
def cumulative_trapezoid(
    call: SciPyCall, y: Operand, x: Operand | None, dx: Operand, /, axis: int, initial: float | None
) -> Dense:
    areas = _trapezoid_areas(*_samples(y, x, dx, axis))
    return xp.moveaxis(xp.cumulative_sum(areas, -1, include_initial=initial is not None), -1, axis)


@formula("integrate")
def simpson(call: SciPyCall, y: Operand, x: Operand | None, dx: Operand, /, axis: int) -> Dense:
    """The trapezoid rule, less each step's second divided difference times `step ** 3 / 6`."""
    y, steps = _samples(y, x, dx, axis)
    total, count = xp.sum(_trapezoid_areas(y, steps), -1), steps.shape[-1]
    if count < 2:
        return total
    bends = xp.diff(xp.diff(y) / steps) / (steps[..., 1:] + steps[..., :-1])
    parabolas = [min(step - step % 2, count - 2) for step in range(count)]  # one for each step
    return total - xp.sum(xp.take(bends, parabolas, -1) * steps**3, -1) / 6
