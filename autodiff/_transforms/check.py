"""`check_grads`: derivatives against central differences."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradbridge.adapters._arrays import sparse, trees
from gradbridge.adapters._arrays.dtypes import KIND, NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Array, Function, Tree, TreeLeaf
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._modes import no_grad
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms import derived
from gradbridge.autodiff._transforms.grad import vjp
from gradbridge.autodiff._transforms.numbers import in_double, placed_like, real_products
from gradbridge.autodiff._transforms.run import is_floating

_DIRECTIONS = 3


class _Slopes(NamedTuple):
    """One output's slope along a direction."""

    claimed: float
    measured: float
    allowed: float  # between the two


def check_grads(fn: Function, args: Sequence[Any], *, order: int = 1) -> None:
    """Compare the derivatives of `fn` at `args` with central differences.

    Each output is checked for each floating leaf of `args`, along three seeded random directions,
    to a relative 1e-5 in double precision and 1e-2 in single. Half precision is refused. A slope
    that is lost in the rounding of a large output cannot be seen, so prefer float64.

    Args:
        fn: It must be smooth at the point. If it also takes plain arrays, it must give the same
            value for them.
        args: Its arguments, each of which may be a tree.
        order: The highest derivative to check.

    Raises:
        AssertionError: If a derivative, or the value, differs.

    Example:
        >>> gb.check_grads(lambda x: np.tanh(x) ** 2, (np.array([0.5, 2.0]),), order=2)
    """
    if not isinstance(args, tuple | list):
        raise BridgeTypeError("args must hold the function's arguments. For one, pass (x,).")
    if order < 1:
        raise BridgeValueError(f"order={order} would check nothing. Pass 1 or more.")
    rng = np.random.default_rng(0)
    leaves, structure = trees.flatten_each(args)
    args = structure.unflatten(map(_raw, leaves))
    with no_grad():
        _check_value(fn, args)
    fn = _of_fields(fn)
    for level in range(1, order + 1):
        with no_grad():
            weights = _check_first_order(fn, args, rng, level)
        fn, args = _pullback_of(fn), (args, weights)


def _check_value(fn: Function, args: tuple[Tree, ...]) -> None:
    """Raise if `fn` gives another value for Tensors than for plain arrays.

    Central differences run on Tensors too, so they cannot show that.
    """
    recorded = vjp(fn, *args)[0]
    try:
        plain = fn(*trees.map_leaves(_writable, args))
    except Exception:  # it takes only Tensors
        return
    if (complaint := _difference(recorded, plain)) is None:
        return
    # A Tensor always reads an index as NumPy does, and torch reads x[0, :, [1]] otherwise.
    with contextlib.suppress(Exception):
        if _difference(recorded, fn(*trees.map_leaves(_in_numpy, args))) is None:
            return
    raise AssertionError(complaint)


def _difference(for_tensors: Tree, for_arrays: Tree) -> str | None:
    (recorded, structure), (plain, plain_structure) = map(trees.flatten, (for_tensors, for_arrays))
    if plain_structure != structure:  # it returns only the Tensors among its results, say
        return None
    for path, found, expected in zip(structure.paths(), recorded, map(_raw, plain), strict=True):
        if not is_floating(found):
            continue
        ours, theirs = (
            in_double(found),
            in_double(expected if is_floating(expected) else np.asarray(expected)),
        )
        double = (
            dtype_of(found) in ("float64", "complex128")
            and is_floating(expected)
            and dtype_of(expected) == dtype_of(found)
        )
        tolerance, size = 1e-7 if double else 1e-3, abs(theirs[np.isfinite(theirs)]).max(initial=0)
        close = ours.shape == theirs.shape and np.allclose(
            ours, theirs, rtol=0, atol=tolerance * (size + 1e-3), equal_nan=True
        )
        if not close:
            return (
                f"The value is wrong: result{trees.format_path(path)} is {ours} for Tensors, but "
                f"{theirs} for plain arrays. Look for a branch on the type, and try "
                "gb.differentiable."
            )
    return None


def _in_numpy(leaf: TreeLeaf) -> TreeLeaf:
    return leaf if adapter_of(leaf) is None else _writable(Move(leaf, NUMPY, quiet=True).array)


def _writable(leaf: TreeLeaf) -> TreeLeaf:
    """A copy, so that the function cannot change the caller's array."""
    owner = adapter_of(leaf)
    return leaf if owner is None or owner.immutable or np.isscalar(leaf) else owner.clone(leaf)


def _of_fields(fn: Function) -> Function:
    """`fn`, with each `__post_init__` run again, so that a step also moves what that derives."""
    return lambda *args: fn(*derived.refreshed(args))


def _pullback_of(fn: Function) -> Function:
    return lambda args, weights: vjp(fn, *args)[1](weights)


def _check_first_order(fn: Function, args: Any, rng: "np.random.Generator", level: int) -> Any:
    """Compare the slopes of a randomly weighted sum of each output, and return those weights."""
    out, pullback = vjp(fn, *args)
    values, results = trees.flatten(
        out, ties=False, opens_sparse=True
    )  # as the pullback counts each place
    flat_weights = [placed_like(y, _noise(y, rng)) if is_floating(y) else None for y in values]
    leaves, structure = trees.flatten_each(args)
    used = [i for i, weight in enumerate(flat_weights) if weight is not None]
    alone = ([w if i == j else None for j, w in enumerate(flat_weights)] for i in used)

    def as_result(weights: list[Array]) -> Tree:
        return results.unflatten(sparse.with_patterns(results, weights, values))

    grads = [trees.flatten_up_to(structure, pullback(as_result(x))) for x in alone]
    dtypes = {dtype_of(x) for x in [*leaves, *values] if is_floating(x)}
    if dtypes & NARROW:
        raise BridgeTypeError("Half precision is too coarse for differences. Check in float64.")
    epsilon = max(float(np.finfo(dtype).eps) for dtype in dtypes)
    tolerance = 1e-5 if epsilon < 1e-10 else 1e-2

    def terms(index: int, leaf: TreeLeaf) -> list[np.ndarray]:
        moved = vjp(fn, *structure.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]]))[0]
        outputs = trees.flatten(moved, ties=False, opens_sparse=True)[0]
        return [real_products(in_double(flat_weights[i]), in_double(outputs[i])) for i in used]

    def slopes(index: int, step: np.ndarray) -> list[_Slopes]:
        leaf, found = leaves[index], []
        ahead, behind = (placed_like(leaf, in_double(leaf) + each) for each in (step, -step))
        length = 2 * np.linalg.norm(step)
        for grad, high, low in zip(grads, terms(index, ahead), terms(index, behind), strict=True):
            claimed = real_products(in_double(grad[index]), in_double(ahead) - in_double(behind))
            rounding = 4 * epsilon * (np.linalg.norm(high) + (level > 1))
            allowed = tolerance * np.linalg.norm(claimed) + rounding
            found.append(_Slopes(*np.array([claimed.sum(), (high - low).sum(), allowed]) / length))
        return found

    for index, leaf in enumerate(leaves):
        if not is_floating(leaf) or not (x := in_double(leaf)).size:
            continue
        scale = np.abs(x) + (0.1 * np.abs(x).mean() or 1.0)
        for _ in range(_DIRECTIONS):
            step = epsilon ** (1 / 3) * scale * _noise(leaf, rng) / 4
            for output, (claimed, measured, allowed) in enumerate(slopes(index, step)):
                if abs(claimed - measured) <= allowed:
                    continue
                # As for x**3 at 0, the error may be the difference's, and shrink with its step.
                finer = slopes(index, step / 2)[output]
                if not abs(finer.claimed - finer.measured) <= abs(claimed - measured) / 3:
                    where = trees.format_path(structure.paths()[index][level - 1 :])
                    raise AssertionError(
                        f"A derivative of order {level} is wrong: along a random direction in "
                        f"{'args' + where if level == 1 else 'the inputs'} it gives "
                        f"{claimed:.6g}, but central differences give {measured:.6g}."
                    )
    return as_result(flat_weights)


def _raw(leaf: TreeLeaf) -> Array:
    if type(leaf) is Tensor:
        return leaf.data
    return np.asarray(leaf)[()] if type(leaf) in (float, complex) else leaf


def _noise(array: Tensor | Array, rng: "np.random.Generator") -> np.ndarray:
    real, imaginary = rng.standard_normal((2, *array.shape))
    return real + 1j * imaginary if KIND[dtype_of(array)] == "complex" else real
