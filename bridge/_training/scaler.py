"""`LossScaler`: keeping small gradients from vanishing in float16."""

import contextlib
import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from gradbridge._training import averaging
from gradbridge._training.leaves import trainable_leaves
from gradbridge._training.scaler_state import LARGEST, SMALLEST, VERSION, ScalerState, widened_loss
from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.dtypes import KIND, NARROW
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.graph import Leaf
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand

# For each field of the state: what an error asks for, and the test of a valid value.
_RULES = {
    "scale": ("a number from 2**-14 to 2**64", lambda x: SMALLEST <= x <= LARGEST),
    "growth_factor": ("a finite number of at least 1", lambda x: 1 <= x < np.inf),
    "backoff_factor": ("a number above 0 and at most 1", lambda x: 0 < x <= 1),
    "growth_interval": ("a whole number of at least 1", lambda x: x >= 1 and x % 1 == 0),
    "finite_steps": ("a whole number of at least 0", lambda x: x >= 0 and x % 1 == 0),
}
_COUNTS = ("growth_interval", "finite_steps")


class LossScaler:
    """One dynamic loss scale for torch's leaves and the tape's.

    A training step looks like this::

        scaler.scale(loss).backward()
        if finite := scaler.unscale([model.parameters(), weights]):
            step()
        scaler.update(finite)

    Args:
        scale: The first scale, as a number or a 0-d array of any library and real dtype. The
            default is the largest power of two that float16 holds.
        growth_factor: Multiplies the scale after `growth_interval` finite steps in a row.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: How many finite steps in a row make the scale grow.
        group: The ranks of torch.distributed that skip a step together. By default that is all of
            them, if there are any. False leaves this process to itself.
        enabled: False makes every call do nothing, so that one loop also serves bfloat16.

    Raises:
        BridgeValueError: A setting is out of range. The scale must be from `2**-14` to `2**64`.
    """

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(LossScaler()) | state)  # an older pickle has fewer fields

    def __init__(
        self,
        *,
        scale: float | Array = 2.0**15,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        group: object = None,
        enabled: bool = True,
    ) -> None:
        given = scale, growth_factor, backoff_factor, growth_interval, 0
        self._state = _checked(dict(zip(_RULES, given, strict=True)))
        self._group, self._enabled = group, bool(enabled)
        self._applied: float | None = None  # the scale that the latest loss was given
        # The leaves that this step has unscaled, by `id`. Holding them keeps each `id` unique.
        self._unscaled: dict[int, object] = {}
        # The gradients that this step has divided, by their memory, which two leaves may share.
        self._done: dict[Hashable, Array] = {}

    @property
    def value(self) -> float:
        """The current scale. Divide by it the gradients that `gb.grad` or `jax.grad` return."""
        return self._state["scale"] if self._enabled else 1.0

    def state(self) -> ScalerState:
        """Return the state as a tuple of arrays, to carry through a jitted training step."""
        state = self._state
        return ScalerState(
            np.float32(state["scale"]),
            np.int32(state["finite_steps"]),
            np.float32(state["growth_factor"]),
            np.float32(state["backoff_factor"]),
            np.int32(min(state["growth_interval"], 2**31 - 1)),
            np.bool_(self._enabled),
        )

    def scale(self, loss: Operand) -> Tree:
        """Multiply a loss, or a tree of them, by the scale. Half precision becomes float32 first.

        Raises:
            BridgeTypeError: A loss is not a floating array.
            BridgeRuntimeError: The call is being compiled, as under `jax.jit`. Use `state` there.
        """
        self._applied = self.value
        return trees.map_leaves(self._scale_one, loss) if self._enabled else loss

    def _scale_one(self, loss: Operand) -> Result:
        loss = widened_loss(loss)
        # `jax.grad` traces the loss too, but only `jax.jit` traces a product of two constants.
        adapter = registry.adapter_of(loss)
        traced = adapter is not None and adapter.autograd is None and adapter.traced(loss)
        if adapter and traced and adapter.traced(adapter.xp.ones(()) * self.value):
            raise BridgeRuntimeError(
                "scale was called in a function that is being compiled, which would keep today's "
                "scale for ever. Pass scaler.state() in as an argument, and use its methods, or "
                "multiply by an argument that holds scaler.value."
            )
        return loss * self.value

    def unscale(self, leaves: Tree) -> bool:
        """Divide each leaf's `.grad` by the scale, and say whether all of them are finite.

        Call it after the step's last backward. With several optimizers, call it once for each and
        give `update` whether all were finite. Every rank makes the same calls, and gets the same
        answers. A tied leaf is divided once, a leaf without a gradient is skipped, a sparse
        gradient stays sparse, and a `DTensor` is divided shard by shard.

        Args:
            leaves: A tree of Tensors and torch parameters. It may hold iterators such as
                `model.parameters()`, and an optimizer's `param_groups`.

        Raises:
            BridgeTypeError: An item is not a leaf, and so has no `.grad`.
            BridgeValueError: There is no leaf, or an iterator was already used up.
            BridgeRuntimeError: A leaf was already unscaled in this step, the scale has changed
                since the loss was scaled, or the ranks have different scales.
        """
        if not self._enabled:
            return True
        found = trainable_leaves(leaves, "unscale")
        if any(id(leaf) in self._unscaled for leaf in found):
            raise BridgeRuntimeError(
                "One of these leaves has been unscaled already, and would be divided twice. Call "
                "unscale once per leaf, after the step's last backward, and then call update."
            )
        if self._applied not in (None, self.value):
            raise BridgeRuntimeError(
                f"The loss was scaled by {self._applied}, but the scale is now {self.value}. Call "
                "unscale for all of a step's leaves first, and then call update once."
            )
        self._unscaled.update((id(leaf), leaf) for leaf in found)
        grads: dict[Hashable, Array] = {}
        with np.errstate(all="ignore"):
            for leaf in found:
                if type(leaf) is not Leaf:
                    self._divide_in_place(leaf, grads)
                elif leaf.grad is not None:
                    leaf.grad = grads[leaf] = self._divided(leaf.grad)
            finite = _all_finite(list(grads.values()))
        return self._finite_on_every_rank(finite)

    def _finite_on_every_rank(self, finite: bool) -> bool:
        connection = None if self._group is False else averaging.connected(self._group)
        if connection is None:
            return finite
        overflow, largest, negated = connection[1].largest([not finite, self.value, -self.value])
        if largest != -negated:
            raise BridgeRuntimeError(
                f"The ranks have loss scales from {-negated} to {largest}, so their averaged "
                "gradients are wrong. Load the same state_dict, and call update, on every rank."
            )
        return not overflow

    def _divided(self, grad: Array) -> Array:
        with _on_device_of(grad):
            quotient = cast(grad, "float32", only_from=NARROW) / self.value
        return registry.owner_of(grad).values(cast(quotient, dtype_of(grad)))

    def _divide_in_place(self, leaf: TreeLeaf, found: dict[Hashable, Array]) -> None:
        """In place, because the gradient may be a view of a bucket that its library reduces."""
        autograd: Any = registry.owner_of(leaf).autograd
        for key, grad in autograd.gradient_memory(leaf).items():
            found[key] = grad
            if key not in self._done:
                self._done[key] = grad
                if dtype_of(grad) in NARROW:
                    grad[...] = self._divided(grad)
                else:
                    grad /= self.value

    def update(self, finite: bool) -> None:
        """End the step: shrink the scale after an overflow, or grow it after enough finite steps.

        The scale stays between `2**-14` and `2**64`.

        Raises:
            BridgeTypeError: `finite`, the result of `unscale`, is not a boolean or a 0-d array.
        """
        if not isinstance(finite, bool) and getattr(finite, "shape", None) != ():
            raise BridgeTypeError(
                f"update was given a {type(finite).__name__}. Pass what unscale returned: "
                "whether the step's gradients were finite."
            )
        if not self._enabled:
            return
        state, factor = self._state, 1.0
        state["finite_steps"] += 1
        if not finite or state["finite_steps"] >= state["growth_interval"]:
            factor = state["growth_factor" if finite else "backoff_factor"]
            state["finite_steps"] = 0
        state["scale"] = min(max(self.value * factor, SMALLEST), LARGEST)
        self._unscaled, self._done = {}, {}

    def state_dict(self) -> dict[str, float]:
        """Return the scale, settings and step count as plain numbers, which later releases load."""
        return {"version": VERSION, **self._state}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Take the scale, the settings and the step count from a `state_dict`.

        Raises:
            BridgeValueError: `state` is not a scaler's, has a bad value, or is a newer release's.
        """
        if not isinstance(state, Mapping) or "version" not in state:
            raise BridgeValueError(
                "This is not a LossScaler's state, which is a dict with a version. Pass what "
                'state_dict returned, or start from a GradScaler\'s with scale=state["scale"].'
            )
        if state["version"] != VERSION:
            raise BridgeValueError(
                f"This state has version {state['version']!r}, but this release reads only version "
                f"{VERSION}. Upgrade gradbridge."
            )
        self._state = _checked(state)
        self._unscaled, self._done = {}, {}

    def __repr__(self) -> str:
        return f"LossScaler(scale={self.value})"


def _checked(state: Mapping[str, object]) -> dict[str, float]:
    checked = {}
    for name, (wanted, holds) in _RULES.items():
        if (value := _as_number(state.get(name))) is None or not holds(value):
            raise BridgeValueError(
                f"A LossScaler's {name} cannot be {state.get(name)!r}. Give {wanted}."
            )
        checked[name] = int(value) if name in _COUNTS else value
    return checked


def _as_number(value: Tensor | Array) -> float | None:
    """A real number or 0-d array as a float, or None. In float16, a range check overflows."""
    if type(value) is Tensor:
        value = value.data
    if isinstance(value, numbers.Real):
        return float(value)
    adapter = registry.adapter_of(value)
    if adapter is None or value.shape != () or adapter.traced(value):
        return None
    return None if KIND[adapter.dtype_of(value)] == "complex" else float(adapter.detach(value))


def _on_device_of(array: Operand) -> contextlib.AbstractContextManager[object]:
    return (registry.owner_of(array).scope(array) or contextlib.nullcontext)()


def _all_finite(grads: list[Array]) -> bool:
    """A finite sum proves that all elements are finite, with only one wait for each device."""
    totals: dict[Hashable, Array] = {}
    for grad in grads:
        adapter = registry.owner_of(grad)
        place = adapter, adapter.device_of(grad)
        with _on_device_of(grad):
            total = adapter.xp.sum(cast(grad, "float32", only_from=NARROW))
            totals[place] = totals.get(place, 0) + total
    return all(map(_finite, totals.values())) or all(map(_finite, grads))  # a sum can overflow


def _finite(array: Operand) -> bool:
    xp = registry.owner_of(array).xp
    with _on_device_of(array):
        return bool(xp.all(xp.isfinite(cast(array, "float32", only_from=NARROW))))
