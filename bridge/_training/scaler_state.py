"""`ScalerState`: a loss scaler as a tuple of arrays, for a training step that is compiled whole."""

from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Array, Namespace, Tree, TreeLeaf
from gradbridge.autodiff._engine.generic import cast, dtype_of, namespace_of
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._transforms.run import is_floating
from gradbridge.autodiff._types import Operand

VERSION = 1  # of `state_dict`
# A run of NaN losses, or of zero gradients, must not take the scale to where it cannot come back.
SMALLEST, LARGEST = 2.0**-14, 2.0**64


class ScalerState(NamedTuple):
    """A loss scaler as an immutable tuple of arrays, which passes through `jit` and `scan`.

    `LossScaler.state` makes one. It works on gradients that are returned, as those of `jax.grad`
    and `gb.grad` are. Its `value` is the current scale.

    Example:
        >>> state = gb.amp.LossScaler(scale=8).state()
        >>> grads, finite = state.unscale(jax.grad(lambda w: state.scale(w / 0))(1.0))
        >>> float(state.select(finite, 1 - grads, 1.0)), float(state.update(finite).value)
        (1.0, 4.0)
    """

    value: Array
    finite_steps: Array
    growth_factor: Array
    backoff_factor: Array
    growth_interval: Array
    enabled: Array

    def scale(self, loss: Tree) -> Tree:
        """Multiply a loss, or a tree of them, by the scale. Half precision becomes float32 first.

        Raises:
            BridgeTypeError: A loss is not a floating array.
        """
        factor = self._factor()
        return trees.map_leaves(lambda each: widened_loss(each) * factor, loss)

    def unscale(self, grads: Tree) -> tuple[Tree, Array]:
        """Divide a tree of gradients by the scale. Leaves that are not floating stay as they are.

        Returns:
            The new tree, and a 0-d boolean array that says whether all of it is finite.

        Raises:
            BridgeValueError: The tree holds no floating array.
        """
        factor, finite = self._factor(), []

        def divided(grad: TreeLeaf) -> TreeLeaf:
            grad = np.asarray(grad)[()] if isinstance(grad, float) else grad
            if _is_float0(grad) or not is_floating(grad):
                return grad
            xp, dtype = namespace_of(grad), dtype_of(grad)
            grad = _in_dtype(_widened(grad) / factor, dtype)
            finite.append(xp.all(xp.isfinite(_widened(grad))))
            return grad

        with np.errstate(all="ignore"):
            grads = trees.map_leaves(divided, grads)
        if not finite:
            raise BridgeValueError("unscale found no floating array. Pass the tree of gradients.")
        xp = _namespace(*finite, self.enabled)
        return grads, xp.all(xp.stack(list(map(xp.asarray, finite)))) | ~xp.asarray(self.enabled)

    @staticmethod
    def select(finite: Array, updated: Tree, before: Tree) -> Tree:
        """Choose between two trees, so that a compiled step can skip its update after an overflow.

        Args:
            finite: The second result of `unscale`.
            updated: The tree to return if `finite`, such as parameters and their optimizer's state.
            before: The same tree before the update, to return otherwise.

        Raises:
            BridgeValueError: The two trees differ in structure.
            BridgeTypeError: `finite` is not a boolean or a 0-d array.
        """
        leaves, structure = trees.flatten(updated)
        try:
            old = trees.flatten_up_to(structure, before)
        except ValueError as error:
            raise BridgeValueError(
                f"select was given two different trees ({error}). Pass the same parameters and "
                "optimizer state, after the update and before it."
            ) from None
        xp = _namespace(_checked_flag(finite), *leaves)

        def chosen(new: TreeLeaf, old: TreeLeaf) -> TreeLeaf:
            numeric = isinstance(new, int | float | Tensor) or adapter_of(new) is not None
            return xp.where(finite, new, old) if numeric and new is not old else new

        return structure.unflatten(map(chosen, leaves, old))

    def update(self, finite: Array) -> "ScalerState":
        """Return the next step's state, whose scale has changed as in `LossScaler.update`.

        Raises:
            BridgeTypeError: `finite`, the second result of `unscale`, is not a boolean or 0-d.
        """
        xp = _namespace(finite := _checked_flag(finite), *self)
        value, count, growth, backoff, interval, enabled = map(xp.asarray, self)
        value = _widened(value)
        grows = finite & (count + 1 >= interval)
        adapted = xp.where(grows, value * growth, xp.where(finite, value, value * backoff))
        return self._replace(
            value=xp.where(enabled, xp.clip(adapted, SMALLEST, LARGEST), value),
            finite_steps=xp.where(enabled, xp.where(finite & ~grows, count + 1, count * 0), count),
        )

    def state_dict(self) -> dict[str, float]:
        """Return the state as plain numbers, for `LossScaler.load_state_dict`."""
        return {
            "version": VERSION,
            "scale": float(self.value),
            # By way of a string, so that float32's 1.1 comes back as 1.1 and not 1.10000002.
            "growth_factor": float(str(np.float32(float(self.growth_factor)))),
            "backoff_factor": float(str(np.float32(float(self.backoff_factor)))),
            "growth_interval": int(self.growth_interval),
            "finite_steps": int(self.finite_steps),
        }

    def _factor(self) -> Array:
        xp = namespace_of(self.value)
        return _widened(xp.where(self.enabled, self.value, xp.ones_like(self.value)))[()]


def _is_float0(grad: TreeLeaf) -> bool:
    """Whether this is JAX's empty gradient of an integer, as under `jax.grad(allow_int=True)`."""
    return isinstance(grad, np.ndarray) and grad.dtype.names == ("float0",)


def widened_loss(loss: Operand) -> Result:
    """The loss in at least float32, where multiplying it by the scale does not overflow."""
    if not is_floating(loss):
        raise BridgeTypeError(
            f"scale was given a {type(loss).__name__} that can carry no gradient. "
            "Pass the loss itself, as a floating array."
        )
    return _widened(loss)


def _widened(array: Operand) -> Result:
    return _in_dtype(array, "float32") if dtype_of(array) in NARROW else array


def _in_dtype(array: Operand, dtype: str) -> Result:
    """A cast that the array's own autograd or compiler follows."""
    if (adapter := adapter_of(array)) is not None and dtype != dtype_of(array):
        moved = adapter.move_natively(array, adapter.device_of(array), dtype)
        if moved is not None:
            return moved
    return cast(array, dtype)


def _namespace(*values: TreeLeaf) -> Namespace:
    """The namespace of the first array that is not NumPy's. Every library accepts NumPy's."""
    arrays = (x for x in values if type(x) is Tensor or adapter_of(x) not in (None, NUMPY))
    return namespace_of(next(arrays, np.False_))


def _checked_flag(finite: Array) -> Array:
    finite = np.asarray(finite) if isinstance(finite, bool) else finite
    if getattr(finite, "shape", None) != ():
        raise BridgeTypeError(
            f"finite is a {type(finite).__name__}. Pass the second result of unscale: whether the "
            "step's gradients were finite."
        )
    return finite
