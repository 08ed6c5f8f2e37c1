"""Random draws with tracked parameters. Each takes the plain call's numbers from the generator."""

from typing import TypeAlias

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import holds_tracked, stacked, values_of

_Family: TypeAlias = tuple[dict[str, float], Function]
_SHIFTED: _Family = {"loc": 0.0, "scale": 1.0}, lambda draw, loc, scale: loc + scale * draw
_SCALED: _Family = {"scale": 1.0}, lambda draw, scale: scale * draw
# The parameters' defaults, and how a draw with those becomes a draw with others.
_CONTINUOUS: dict[str, _Family] = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _SHIFTED),
    **dict.fromkeys(("exponential", "rayleigh"), _SCALED),
    "lognormal": ({"mean": 0.0, "sigma": 1.0}, lambda draw, m, s: np.exp(m + s * np.log(draw))),
    "uniform": ({"low": 0.0, "high": 1.0}, lambda draw, low, high: low + (high - low) * draw),
}
_COUNTS = {"binomial", "geometric", "multinomial", "negative_binomial", "poisson"}


def draw(method: Function, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """A method of a generator, some of whose arguments are Tensors."""
    name = method.__name__
    if name in ("choice", "permutation", "shuffle") and args and "axis" not in kwargs:
        return _selection(method, args[0], values_of(args[1:]), values_of(kwargs))
    if name in _COUNTS or not holds_tracked((args, kwargs)):
        return method(*values_of(args), **values_of(kwargs))
    if name == "multivariate_normal" and kwargs.get("method", "svd") == "svd":
        return _multivariate_normal(method, *args, **kwargs)
    if name not in _CONTINUOUS:
        raise unsupported(f"The random generator's {name}", "Shift and scale a standard draw")
    defaults, transform = _CONTINUOUS[name]
    given = defaults | dict(zip([*defaults, "size"], args, strict=False)) | kwargs
    parameters = [stacked(given[each]) for each in defaults]
    shape = np.broadcast(*values_of(parameters)).shape
    method(*values_of(parameters), size=(0, *shape))  # which checks them, and draws nothing
    size = given.get("size")
    return transform(method(size=(shape or None) if size is None else size), *parameters)


def _multivariate_normal(
    draw: Value, /, mean: Value, cov: Value, size: Value = None, *args: Value, **options: Value
) -> Value:
    """The factor is the one that NumPy's generators take, from the SVD."""
    mean, cov, generator = stacked(mean), stacked(cov), draw.__self__
    draw(values_of(mean), values_of(cov), 0, *args, **options)  # which checks them
    u, s, vh = np.linalg.svd(cov)
    rows = u.T if isinstance(generator, np.random.Generator) else vh
    shape = () if size is None else np.atleast_1d(size)
    return mean + generator.standard_normal((*shape, len(mean))) @ (np.sqrt(s)[:, None] * rows)


def _selection(
    method: Function, items: object, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> Value:
    if method.__name__ == "shuffle" and type(items) is not Tensor:
        return method(items)
    if type(items := stacked(items)) is not Tensor or not items.ndim:
        return method(values_of(items), *args, **kwargs)
    chosen = method(places := np.arange(len(items)), *args, **kwargs)
    if chosen is not None:
        return items[chosen]
    items[...] = items[places]
    return None
