"""`zoom` and `shift` of `scipy.ndimage`. Each is a banded linear map along every axis in turn.

SciPy has many boundary rules, so the matrix of that map is not derived here, but measured. SciPy is
run on a few *combs*: vectors of zeros with ones so far apart that their responses do not overlap.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse

from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.mechanisms import linear
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, SciPyValue
from gradbridge.autodiff._types import Operand

# By the spline's order, the distance beyond which a sample's weight is below rounding.
_REACH = {0: 1, 1: 2, 2: 24, 3: 32, 4: 40, 5: 48}


def _matrix(
    resample: Callable[..., np.ndarray], size: int, reach: int, mode: str
) -> sparse.csr_array:
    """The matrix of `resample`, for a vector of this size."""
    places, width = np.arange(size), min(2 * reach + 1, size)
    # For each sample, the comb that has a 1 there. Ones are a band apart, even around the ends.
    combs = np.concatenate([np.arange(len(x)) for x in np.array_split(places, size // width)])
    responses = np.stack([resample(input=1.0 * (combs == x)) for x in range(combs.max() + 1)], 1)
    # The sample that is nearest to each output, on which that row's band is centred.
    centres = resample(
        input=1.0 * places, order=0, mode=mode if "constant" not in mode else "nearest"
    )
    columns = (centres.astype(int)[:, None] + np.arange(width) - reach) % size
    weights = np.take_along_axis(responses, combs[columns], 1)
    starts = np.arange(0, weights.size + 1, width)
    return sparse.csr_array((weights.ravel(), columns.ravel(), starts), (len(weights), size))


@rule("ndimage", "zoom shift")
def _resampled(
    call: SciPyCall,
    input: Operand,
    /,
    zoom: SciPyValue,
    shift: SciPyValue,
    order: int,
    mode: str,
    cval: float,
    prefilter: bool,
    grid_mode: bool | None,
) -> Dense:
    value, x, again = call(), floating(input), call.for_later("input")
    if grid_mode and np.iscomplexobj(value):
        raise call.refusal("of complex numbers with grid_mode=, which SciPy ignores for them,")
    key, shape = "zoom" if shift is None else "shift", x.shape
    amounts = np.broadcast_to(shift if zoom is None else zoom, x.ndim).astype(float)
    # SciPy just copies if every factor is 1. Where the whole call did not, nor may a single axis.
    if key == "zoom" and np.any(amounts != 1):
        amounts = np.where(amounts == 1, 1 + 1e-12, amounts)

    def adjoint(grad: np.ndarray) -> np.ndarray:
        if not grad.size:
            return np.zeros(shape, grad.dtype)
        for axis, (size, amount) in enumerate(zip(shape, amounts, strict=True)):
            along = functools.partial(again, cval=0.0, **{key: amount})
            matrix = _matrix(along, size, _REACH[order] if prefilter else 4, mode)
            rows = np.moveaxis(grad, axis, 0)
            pulled = matrix.T @ rows.reshape(len(rows), -1)
            grad = np.moveaxis(pulled.reshape(size, *rows.shape[1:]), 0, axis)
        return grad

    return linear(x, forward=lambda x: again(input=x, cval=0.0), adjoint=adjoint, value=value)
