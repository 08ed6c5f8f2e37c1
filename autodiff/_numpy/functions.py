"""NumPy's functions by their paths, such as "linalg.norm"."""

from gradbridge.autodiff import xp
from gradbridge.autodiff._numpy import shapes
from gradbridge.autodiff._ops.arrays import Function

FUNCTIONS: dict[str, Function] = {
    **{name: getattr(xp, name) for name in xp.__all__ if callable(getattr(xp, name))},
    **{f"fft.{name}": getattr(xp.fft, name) for name in xp.fft.__all__},
    "concatenate": xp.concat,
    "transpose": xp.permute_dims,
    "reshape": shapes.reshape,
    "ravel": shapes.ravel,
}
WITHOUT_GRADIENT = {"shape", "ndim", "size", "allclose", "isclose", "array_equal"}
