"""The ops that the engine itself needs, and a first few others."""

import math
from typing import Any

import numpy as np

from gradbridge.adapters._backend import parse_dtype
from gradbridge.autodiff._declare import elementwise, op
from gradbridge.autodiff._fit import cast
from gradbridge.autodiff._pass import Patch
from gradbridge.autodiff._tensor import Tensor

add = elementwise("add", x=1, y=1, wide=False)
subtract = elementwise("subtract", x=1, y=-1, wide=False)
negative = elementwise("negative", x=-1, wide=False)
multiply = elementwise("multiply", x=lambda y: y, y=lambda x: x, wide=False)
divide = elementwise("divide", x=lambda y: 1 / y, y=lambda out, y: (-out, 1 / y))
pow = elementwise("pow", x=lambda x, y: y * x ** (y - 1), y=lambda out, x: out * log(x))
reciprocal = elementwise("reciprocal", x=lambda out: (-out, out))
exp = elementwise("exp", x=lambda out: out, autocast="full")
log = elementwise("log", x=lambda x: 1 / x, autocast="full")
sqrt = elementwise("sqrt", x=lambda out: 0.5 / out)
tanh = elementwise("tanh", x=lambda out: 1 - out * out)
sin = elementwise("sin", x=lambda x: cos(x))
cos = elementwise("cos", x=lambda x: -sin(x))
greater = elementwise("greater", x=None, y=None)
zeros_like = elementwise("zeros_like", x=None)
conj = elementwise("conj", x=lambda grad: conj(grad), wide=False)
real = elementwise("real", x=lambda grad: grad, wide=False)


def asarray(x: Any) -> Any:
    return x if type(x) is Tensor else np.asarray(x)


def astype(x: Any, dtype: Any) -> Any:
    return cast(x, parse_dtype(dtype) or "")


@op(x=lambda grad, ghost: reshape(grad, ghost.shape), memory_bound=True)
def reshape(xp: Any, x: Any, /, shape: Any) -> Any:
    return xp.reshape(x, shape)


@op(x=lambda grad, axes: permute_dims(grad, tuple(np.argsort(axes).tolist())), memory_bound=True)
def permute_dims(xp: Any, x: Any, /, axes: Any) -> Any:
    return xp.permute_dims(x, axes)


@op(x=lambda grad: grad, memory_bound=True)
def broadcast_to(xp: Any, x: Any, /, shape: Any) -> Any:
    return xp.broadcast_to(x, shape)


def _spread(grad: Any, ghost: Any, axis: Any) -> Any:
    axes = range(ghost.ndim) if axis is None else [a % ghost.ndim for a in np.atleast_1d(axis)]
    kept = tuple(1 if i in axes else n for i, n in enumerate(ghost.shape))
    return broadcast_to(reshape(astype(grad, ghost.dtype_name), kept), ghost.shape)


@op(x=_spread, wide=True, autocast="full")
def sum(xp: Any, x: Any, /, axis: Any = None, keepdims: bool = False) -> Any:
    return xp.sum(x, axis=axis, keepdims=keepdims)


def _share(grad: Any, ghost: Any, axis: Any) -> Any:
    return _spread(grad * (math.prod(grad.shape) / math.prod(ghost.shape)), ghost, axis)


@op(x=_share, wide=True, autocast="full")
def mean(xp: Any, x: Any, /, axis: Any = None, keepdims: bool = False) -> Any:
    return xp.mean(x, axis=axis, keepdims=keepdims)


@op(
    x=lambda grad, y: matmul(grad, conj(y).T),
    y=lambda grad, x: matmul(conj(x).T, grad),
    autocast="low",
    fresh=True,
)
def matmul(xp: Any, x: Any, y: Any, /) -> Any:
    return xp.matmul(x, y)


@op(x=lambda grad, key: Patch(key, grad), memory_bound=True)
def getitem(xp: Any, x: Any, /, key: Any) -> Any:
    return x[key]
