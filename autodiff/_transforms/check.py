"""`check_grads`: derivatives against central differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.dtypes import INEXACT, KIND, NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.adapters._contract.types import Array, Function, TreeLeaf
from gradbridge.autodiff._engine.fit import dtype_of
from gradbridge.autodiff._modes import no_grad
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._transforms.grad import vjp

_DIRECTIONS = 3


def check_grads(fn: Callable[..., Any], args: Sequence[Any], *, order: int = 1) -> None:
    """Raise AssertionError if a derivative of `fn` at `args`, up to `order`, is wrong.

    Each floating leaf of `args` is checked along a few seeded random directions, in its own dtype:
    to 1e-5 in double precision, and 1e-2 in single. `fn` must be smooth at the point.
    """
    if not isinstance(args, tuple | list):
        raise BridgeTypeError("args must hold the function's arguments. For one, pass (x,).")
    if order < 1:
        raise BridgeValueError(f"order={order} would check nothing. Pass 1 or more.")
    rng = np.random.default_rng(0)
    args = trees.map_leaves(_raw, tuple(args))
    for level in range(1, order + 1):
        with no_grad():
            weights = _check_first_order(fn, args, rng, level)
        fn, args = _pullback_of(fn), (args, weights)


def _pullback_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda args, weights: vjp(fn, *args)[1](weights)


def _check_first_order(fn: Function, args: Any, rng: "np.random.Generator", level: int) -> Any:
    """Compare the slopes of a randomly weighted sum of the outputs, and return those weights."""
    out, pullback = vjp(fn, *args)
    weights = trees.map_leaves(lambda y: _like(y, _noise(y, rng)) if _floats(y) else None, out)
    leaves, structure = trees.flatten(args)
    grads = trees.flatten(pullback(weights))[0]
    dtypes = {dtype_of(x) for x in [*leaves, *trees.flatten(out)[0]] if _floats(x)}
    if dtypes & NARROW:
        raise BridgeTypeError("Half precision is too coarse for differences. Check in float64.")
    epsilon = max(float(np.finfo(dtype).eps) for dtype in dtypes)
    tolerance = 1e-5 if epsilon < 1e-10 else 1e-2

    def terms(index: int, leaf: TreeLeaf) -> np.ndarray:
        moved = vjp(fn, *structure.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]]))[0]
        pairs = zip(trees.flatten(weights)[0], trees.flatten(moved)[0], strict=True)
        return np.concatenate([[], *(_products(w, _host(y)) for w, y in pairs if w is not None)])

    for index, leaf in enumerate(leaves):
        if not _floats(leaf) or not (x := _host(leaf)).size:
            continue
        scale = np.abs(x) + (0.1 * np.abs(x).mean() or 1.0)
        for _ in range(_DIRECTIONS):
            step = epsilon ** (1 / 3) * scale * _noise(leaf, rng) / 4
            ahead, behind = _like(leaf, x + step), _like(leaf, x - step)
            high, low = terms(index, ahead), terms(index, behind)
            claimed = _products(grads[index], _host(ahead) - _host(behind))
            measured, size = (high - low).sum(), np.linalg.norm(claimed)
            rounding = 4 * epsilon * (np.linalg.norm(high) + (level > 1))
            if not abs(claimed.sum() - measured) <= tolerance * size + rounding:
                length = 2 * np.linalg.norm(step)
                where = "".join(f"[{key!r}]" for key in structure.paths()[index][level - 1 :])
                raise AssertionError(
                    f"A derivative of order {level} is wrong: along a random direction in "
                    f"{'args' + where if level == 1 else 'the inputs'} it gives "
                    f"{claimed.sum() / length:.6g}, but central differences give "
                    f"{measured / length:.6g}."
                )
    return weights


def _raw(leaf: TreeLeaf) -> Array:
    if type(leaf) is Tensor:
        return leaf.data
    return np.asarray(leaf) if type(leaf) in (float, complex) else leaf


def _floats(leaf: TreeLeaf) -> bool:
    return adapter_of(leaf) is not None and dtype_of(leaf) in INEXACT


def _host(array: Operand) -> np.ndarray:
    wide = "complex128" if KIND[dtype_of(array)] == "complex" else "float64"
    return Move(array, NUMPY, quiet=True).array.astype(wide)


def _like(array: Operand, host: Any) -> Array:
    owner = owner_of(array)
    return Move(host, owner, owner.device_of(array), dtype_of(array), quiet=True).array


def _noise(array: Operand, rng: "np.random.Generator") -> np.ndarray:
    real, imaginary = rng.standard_normal((2, *array.shape))
    return real + 1j * imaginary if KIND[dtype_of(array)] == "complex" else real


def _products(grad: Operand, change: np.ndarray) -> np.ndarray:
    return np.ravel(np.real(np.conj(_host(grad)) * change))
