"""`normalize` and `tf2ss` of `scipy.signal`."""

import numpy as np

from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.slopes import check_dropped
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.mechanisms import formula, resized, with_checked_value
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, plain
from gradbridge.autodiff._types import Operand


def _lowest_powers(rows: Dense, count: int) -> Dense:
    """The last `count` coefficients of each row, with zeros in front if there are too few."""
    return resized(rows, [0, rows.shape[1] - count], [len(rows), count])


def _monic(num: Operand, den: Operand) -> tuple[Dense, Dense]:
    """The numerators as rows, and the denominator, over its first nonzero coefficient."""
    den = xp.reshape(floating(den), -1)
    first = np.flatnonzero(plain(den))[0]
    check_dropped(den[:first], plain(den), "scipy.signal.normalize")
    den = den[first:]
    return np.atleast_2d(floating(num)) / den[0], den / den[0]


@rule("signal")
def normalize(call: SciPyCall, b: Operand, a: Operand, /) -> tuple[Dense, Dense]:
    value, (rows, den) = call(), _monic(b, a)
    check_dropped(rows[:, : -value[0].shape[-1]], plain(rows), call.name)
    return with_checked_value(call, value, (_lowest_powers(rows, value[0].shape[-1]), den))


@formula("signal")
def tf2ss(call: SciPyCall, num: Operand, den: Operand, /) -> tuple[Dense | None, ...]:
    """The controller canonical form. A leading coefficient that is 0 keeps its gradient."""
    rows, den = _monic(num, den)
    num = _lowest_powers(rows, len(den))
    direct, states = num[:, :1], len(den) - 1
    if not states:
        return None, None, None, direct
    dynamics = xp.concat([-den[None, 1:], np.eye(states - 1, states)])
    return dynamics, None, num[:, 1:] - direct * den[1:], direct
