"""`piecewise`, `apply_over_axes` and `vectorize`, which call a user's function."""

import re
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, Axes, Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy.table import numpy
from gradbridge.autodiff._ops.arrays import axes_of, on_host, to_dtype
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped


@numpy
def piecewise(
    x: Operand, condlist: Operand, funclist: Sequence[Function | Operand], *args: object
) -> Shaped:
    """Each function sees only its own elements, so one that is NaN elsewhere does no harm."""
    x, conditions = array_of(x), on_host(condlist).astype(bool)
    if not conditions.ndim or (conditions.ndim == 1 and x.ndim):
        conditions = conditions[None]  # there is only one
    if len(funclist) == len(conditions) + 1:
        conditions = np.concatenate([conditions, ~conditions.any(0, keepdims=True)])
    if len(funclist) != len(conditions):
        raise BridgeValueError(
            f"piecewise was given {len(conditions)} conditions and {len(funclist)} functions. Pass "
            "a function for each, and at most one more for the rest."
        )
    lanes = xp.reshape(x, x.shape or 1)
    out = xp.asarray(xp.zeros_like(lanes))
    for condition, piece in zip(map(np.atleast_1d, conditions), funclist, strict=True):
        if condition.any():
            out = out.at[condition].set(
                piece(lanes[condition], *args) if callable(piece) else piece
            )
    return xp.reshape(out, x.shape)


@numpy
def apply_over_axes(func: Function, a: Operand, axes: Axes) -> Shaped:
    a = array_of(a)
    for axis in axes_of(axes, a.ndim):
        result = func(a, axis)
        a = result if result.ndim == a.ndim else xp.expand_dims(result, axis)
    return a


def vectorized(
    settings: np.vectorize, function: Function, /, *args: Shaped, **kwargs: Shaped
) -> Shaped | tuple[Shaped, ...]:
    """Call an `np.vectorize` object, `settings`, with `function` in place of its own."""
    given: dict[int | str, Shaped] = dict(enumerate(args)) | kwargs  # by position or by name
    arrays = {key: array_of(x) for key, x in given.items() if key not in settings.excluded}
    groups = re.findall(r"\((.*?)\)", (settings.signature or "").partition("->")[0])
    cores = [len(re.findall(r"\w+", group)) for group in groups] or [0] * len(arrays)
    splits = {key: x.ndim - core for (key, x), core in zip(arrays.items(), cores, strict=True)}
    shape = np.broadcast_shapes(*(x.shape[: splits[key]] for key, x in arrays.items()))
    arrays = {key: xp.broadcast_to(x, shape + x.shape[splits[key] :]) for key, x in arrays.items()}

    def run(function: Function, changed: dict[int | str, Operand]) -> Result:
        now = given | changed
        return function(*(now[at] for at in range(len(args))), **{key: now[key] for key in kwargs})

    if 0 in shape:  # nothing is called, so there is no gradient to lose
        return run(settings, {key: on_host(x) for key, x in arrays.items()})

    def element(x: Tensor | Array, at: tuple[int, ...]) -> Operand:
        return x[at] if type(x) is Tensor or settings.signature else x[at].item()

    def call(at: tuple[int, ...]) -> tuple[Shaped, ...]:
        result = run(function, {key: element(x, at) for key, x in arrays.items()})
        return result if isinstance(result, tuple) else (result,)

    def joined(index: int, results: Sequence[Operand]) -> Shaped:
        # As in NumPy, the first result sets the dtype of all, unless `otypes` does.
        first = array_of(results[0])
        dtype = np.dtype(settings.otypes[index]) if settings.otypes else dtype_of(first)
        return xp.reshape(to_dtype(xp.stack(results), dtype), shape + first.shape)

    columns = zip(*map(call, np.ndindex(shape)), strict=True)
    outputs = tuple(joined(index, results) for index, results in enumerate(columns))
    return outputs[0] if len(outputs) == 1 else outputs
