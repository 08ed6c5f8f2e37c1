"""Which of NumPy's functions give views, and how the others lay out their results."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._tensor import Tensor, data_of
from gradbridge.autodiff._writes.results import as_view, in_order_of, independent, laid_out_as

# Our ops give a view, or the array itself, just where NumPy does.
_VIEWS = """
    array_split astype atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to dsplit
    expand_dims flip fliplr flipud hsplit imag linalg.matrix_transpose matrix_transpose moveaxis
    ravel real real_if_close reshape rollaxis split squeeze swapaxes transpose trim_zeros unstack
    vsplit
"""
# Our ops may copy, so NumPy makes the view. True if that is read-only.
_MADE_BY_NUMPY = {
    "diag": True,
    "diagonal": True,
    "einsum": False,
    "lib.stride_tricks.sliding_window_view": True,
    "linalg.diagonal": True,
    "rot90": False,
}
# A result without axes is still an array, and no scalar.
_ARRAYS = """
    copy empty_like full_like linalg.tensordot ones_like piecewise resize roll select tensordot tile
    where zeros_like
"""
# The result is laid out as the first argument is, which decides whether a reshape of it is a view.
_IN_ITS_ORDER = """
    copy delete empty_like fft.fft fft.fft2 fft.fftn fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.irfft
    fft.irfft2 fft.irfftn full_like gradient insert ones_like pad partition piecewise sort tile
    zeros_like
"""
# Only running NumPy's own function on the values shows the layout.
_RUN_FOR_LAYOUT = """
    block cross histogram2d histogramdd linspace nanpercentile nanquantile select unwrap
"""


def _on_values(function: Function, *args: object, **kwargs: object) -> Any:
    return function(*args, **kwargs)


def _on_corners(einsum: Function, *args: Any, **kwargs: Any) -> Any:
    """Run `einsum` on two elements along each axis, which shows the layout at almost no cost."""
    if kwargs.get("optimize"):  # the order of the products depends on the true sizes
        kwargs["optimize"] = np.einsum_path(*args, optimize=kwargs["optimize"])[0]
    corners = (x[(slice(2),) * x.ndim] if isinstance(x, np.ndarray) else x for x in args)
    return einsum(*corners, **kwargs)


def _if_scaling(product: Function, a: Any, b: Any) -> Any:
    """The product if one factor is a number. Any other product is row-major, and needs no model."""
    return None if np.ndim(a) and np.ndim(b) else product(a, b)


# The result's layout follows from the arguments' in a way that only NumPy knows. Each function here
# takes NumPy's function and its arguments, and returns an array with that layout.
_LAID_OUT_BY_NUMPY: dict[str, Function] = {
    **dict.fromkeys(_RUN_FOR_LAYOUT.split(), _on_values),
    "dot": _if_scaling,
    "inner": _if_scaling,
    "einsum": _on_corners,
}


def _raw(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_raw, value))
    return data_of(value)


def with_numpys_layout(target: Function, model: Function) -> Function:
    """The target, with each result laid out as the `model`'s is for the plain values."""

    def call(*args: object, **kwargs: object) -> Any:
        results = target(*args, **kwargs)
        first = results[0] if type(results) is tuple else results
        if type(first) is not Tensor or first._adapter is not NUMPY or first.ndim < 2:
            return results
        args, kwargs = _raw(args), {name: _raw(each) for name, each in kwargs.items()}
        with np.errstate(all="ignore"):
            found = model(*args, **kwargs)
        if found is None:
            return results
        if type(results) is tuple:
            return laid_out_as(found[0], first), *results[1:]
        return laid_out_as(found, first)

    return call


def with_numpys_memory(target: Function, function: Function, path: str) -> Function:
    """Our `target` for NumPy's `function`, with results that share writes as NumPy's do."""
    if path in _VIEWS.split():
        return target
    scalar = path not in _ARRAYS.split()
    if path in _LAID_OUT_BY_NUMPY:
        target = with_numpys_layout(target, functools.partial(_LAID_OUT_BY_NUMPY[path], function))

    def copying(*args: object, **kwargs: object) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        return independent(target(*args, **kwargs), given, scalar=scalar)

    def in_order(*args: Any, **kwargs: object) -> Any:
        result = target(*args, **kwargs)
        if path != "tile" or result.size == getattr(args[0], "size", None):
            result = in_order_of(args[0], result)
        return independent(result, (*args, *kwargs.values()), scalar=scalar)

    if path in _IN_ITS_ORDER.split():
        return in_order
    if path not in _MADE_BY_NUMPY:
        return copying
    if path == "linalg.diagonal":  # which CuPy lacks
        function = lambda x, /, *, offset=0: x.diagonal(offset, -2, -1)  # noqa: E731

    def viewing(*args: object, **kwargs: object) -> Any:
        compute = functools.partial(copying, *args, **kwargs)
        arrays = [each for each in args if type(each) is Tensor or isinstance(each, np.ndarray)]
        x = arrays[0] if len(arrays) == 1 else None
        if type(x) is not Tensor or not hasattr(x._data, "__array_function__"):
            return compute()

        def on(data: object) -> Any:
            return function(*(data if each is x else each for each in args), **kwargs)

        if not _gives_a_view(on, x, path):
            return compute()
        read_only = _MADE_BY_NUMPY[path] and x._adapter is NUMPY
        return as_view(x, on, compute, read_only)

    return viewing


def _gives_a_view(on: Callable[[Any], Any], x: Tensor, path: str) -> bool:
    """Whether NumPy's function, which `on` applies to a raw array, returns a view of `x`."""
    if path != "einsum":
        return x.ndim == 2 or path != "diag"
    corner = x._data[(*[slice(1)] * x.ndim, ...)]  # so that a sum is not computed twice
    try:
        return x.ndim > 0 and x._adapter.lies_in(on(corner), corner)
    except ValueError:  # ours says what is wrong with the subscripts
        return False
