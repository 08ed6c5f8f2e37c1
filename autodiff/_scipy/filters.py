"""The recursive filters of `scipy.signal`. A filter's adjoint is that filter, run backwards."""

import itertools

import numpy as np
from scipy import signal

from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.mechanisms import (
    formula,
    host_op,
    linear,
    resized,
    with_checked_value,
)
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, is_tracked, plain
from gradbridge.autodiff._types import Operand

_ONE = np.ones(1, np.float32)  # the coefficients of a filter that changes nothing
_BLOCK = 2**14  # samples, few enough to stay in the cache for every lag


def _adjoint_filter(b: Operand, a: Operand, x: Operand) -> Dense:
    """The adjoint of a filter: the conjugate filter, run from the last sample to the first."""
    return xp.flip(_filtered(xp.conj(b), xp.conj(a), xp.flip(x, -1), None), -1)


def _filter_vjp(
    grad: Dense,
    ghosts: tuple[Ghost | None, ...],
    b: Dense,
    a: Dense,
    x: Operand,
    out: Dense,
) -> list[Dense | None]:
    """The gradients of `b`, `a`, `x` and `start`, from `a * y = b * x + start` in convolutions."""
    wanted = [each is not None for each in ghosts]
    if wanted == [False, False, True, False]:
        return [None, None, _adjoint_filter(b, a, grad), None]
    inner = _adjoint_filter(_ONE, a, grad).copy()  # in the order of the samples, for the sums below
    grad_x: Dense | None = None
    if wanted[2] and type(inner) is type(b) is np.ndarray and inner.ndim == 1 and inner.size:
        grad_x = np.correlate(inner, b, "full")[len(b) - 1 :]  # much faster than feedback
    elif wanted[2]:
        grad_x = _adjoint_filter(b, a, grad)
    return [
        _lags(inner, x, count=len(b)) if wanted[0] else None,
        -_lags(inner, out, count=len(a)) if wanted[1] else None,
        grad_x,
        _window(inner, ghosts[3].shape[-1]) if ghosts[3] is not None else None,
    ]


@host_op(joint=_filter_vjp)
def _filtered(b: np.ndarray, a: np.ndarray, x: np.ndarray, start: np.ndarray, /) -> np.ndarray:
    """`lfilter` along the last axis. `start` is the initial state, times `a[0]`."""
    if start is None:
        return signal.lfilter(b, a, x)
    return signal.lfilter(b, a, x, zi=start / a[0])[0]


@host_op(
    late=lambda grad, early: _filtered(grad, _ONE, early, None),
    early=lambda grad, late: _adjoint_filter(grad, _ONE, late),
)
def _lags(late: np.ndarray, early: np.ndarray, /, count: int) -> np.ndarray:
    """The sums of `late[..., n + k] * conj(early[..., n])`, for each k below `count`."""
    sums = np.zeros(count, np.result_type(late, early))
    for start, k in itertools.product(range(0, late.shape[-1], _BLOCK), range(count)):
        shifted = late[..., start + k : start + k + _BLOCK]
        products = np.vecdot(early[..., start : start + shifted.shape[-1]], shifted)
        sums[k] += products.sum() if products.ndim else products
    return sums


def _window(x: Dense, count: int, start: int = 0) -> Dense:
    """`count` samples of the last axis from `start` on, with zeros beyond either end."""
    return resized(x, [0] * (x.ndim - 1) + [start], [*x.shape[:-1], count])


def _filter_from_state(
    b: Operand, a: Dense, x: Dense, state: Dense | None, value: Operand | None = None
) -> Dense:
    """`lfilter` from an initial `state` or None. `value` is SciPy's result, if it is known."""
    if state is not None:
        state = xp.broadcast_to(state * a[0], (*x.shape[:-1], state.shape[-1]))
    return _filtered(b, a, x, state, value=value)


def _final_state(b: Operand, a: Dense, x: Dense, y: Dense, state: Dense) -> Dense:
    """The state after the filter has turned `x` into `y`, which `lfilter` returns if given `zi`.

    It is what the last samples, and the rest of the initial `state`, would add to the next outputs.
    """
    order, size = state.shape[-1], x.shape[-1]
    spills = [
        _filtered(taps, _ONE, _window(_window(samples, order, size - order), 2 * order), None)
        for taps, samples in ((b, x), (a, y))
    ]
    return (spills[0] - spills[1])[..., order:] / a[0] + _window(state, order, size)


def _coefficient_vectors(*coefficients: Operand) -> list[Dense]:
    return [xp.reshape(floating(each), -1) for each in coefficients]


@rule("signal")
def lfilter(
    call: SciPyCall, b: Operand, a: Operand, x: Operand, zi: Operand | None, /, axis: int
) -> Dense | tuple[Dense, Dense]:
    value, (b, a), x = call(), _coefficient_vectors(b, a), floating(x)
    if zi is None and x.ndim == 1:  # a view of a long signal would be copied when it is kept
        return _filter_from_state(b, a, x, None, value)
    x = xp.moveaxis(x, axis, -1)
    state = None if zi is None else xp.moveaxis(floating(zi), axis, -1)
    y = _filter_from_state(b, a, x, state, np.moveaxis(value if zi is None else value[0], axis, -1))
    if state is None:
        return xp.moveaxis(y, -1, axis)
    final = xp.moveaxis(_final_state(b, a, x, y, state), -1, axis)
    return xp.moveaxis(y, -1, axis), with_checked_value(call, value[1], final)


@rule("signal")
def sosfilt(
    call: SciPyCall, sos: Operand, x: Operand, zi: Operand | None, /, axis: int
) -> Dense | tuple[Dense, Dense]:
    value, x = call(sos=np.array(plain(sos))), floating(x)  # it takes no read-only array
    if zi is None and not is_tracked(sos):
        again = call.for_later("x")
        return linear(
            x,
            forward=lambda x: again(x=x),
            adjoint=lambda grad: np.flip(again(x=np.flip(grad, axis).conj()), axis).conj(),
            value=value,
        )
    x, finals = xp.moveaxis(x, axis, -1), []
    for index, section in enumerate(_sections(sos)):
        state = None if zi is None else xp.moveaxis(floating(zi)[index], axis, -1)
        x, before = _filter_from_state(*section, x, state), x
        if state is not None:
            finals.append(xp.moveaxis(_final_state(*section, before, x, state), -1, axis))
    y = xp.moveaxis(x, -1, axis)
    return with_checked_value(call, value, y if zi is None else (y, xp.stack(finals)))


def _sections(sos: Operand) -> list[tuple[Dense, Dense]]:
    """The coefficients `b` and `a` of each second-order section."""
    return [(row[:3], row[3:]) for row in xp.reshape(floating(sos), (-1, 6))]


def _steady_state(b: Dense, a: Dense) -> Dense:
    """The state that a constant input of 1 settles in."""
    size = max(len(b), len(a))
    b, a = (_window(each / a[0], size) for each in (b, a))
    return xp.flip(xp.cumulative_sum(xp.flip((b - a * (xp.sum(b) / xp.sum(a)))[1:])))


@formula("signal")
def lfilter_zi(call: SciPyCall, b: Operand, a: Operand, /) -> Dense:
    return _steady_state(*_coefficient_vectors(b, a))


@rule("signal", "filtfilt sosfiltfilt")
def _filtfilt(
    call: SciPyCall,
    b: SciPyValue,
    a: SciPyValue,
    sos: Operand | None,
    x: Operand,
    /,
    axis: int,
    padtype: str | None,
    padlen: int | None,
) -> Dense:
    """Pad the signal as SciPy does, and filter it forwards and backwards from steady states."""
    value = call() if sos is None else call(sos=np.array(plain(sos)))
    sections = [_coefficient_vectors(b, a)] if sos is None else _sections(sos)
    if sos is None:
        taps = max(map(len, sections[0]))
    else:  # as SciPy counts them
        taps = 2 * len(sections) + 1 - min(sum(int(s[k][2] == 0) for s in sections) for k in (0, 1))
    width = 0 if padtype is None else 3 * taps if padlen is None else padlen
    x = xp.moveaxis(floating(x), axis, -1)
    size, places = x.shape[-1], np.arange(x.shape[-1])
    mirrored, ends = (xp.take(x, np.pad(places, width, mode), -1) for mode in ("reflect", "edge"))
    x = 2 * ends - mirrored if padtype == "odd" else mirrored if padtype == "even" else ends
    for _ in range(2):
        level = x[..., :1]
        for b, a in sections:
            x = _filter_from_state(
                b, a, x, _steady_state(b, a) * level if max(len(b), len(a)) > 1 else None
            )
            level = level * (xp.sum(b) / xp.sum(a))
        x = xp.flip(x, -1)
    return with_checked_value(call, value, xp.moveaxis(x[..., width : width + size], -1, axis))
