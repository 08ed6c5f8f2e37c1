"""Which elements of each value the loss uses, so that the others send no gradient.

The gradient of an unused element is zero, and zero times an infinite or NaN slope is NaN. The
gradient itself cannot show that the element is unused, since a used one may get zero too. So a
second array, the *marks*, travels beside it: NaN where the loss uses the element, and else 0. NaN
survives every sum, cast and linear map, and so marks take the same routes as gradients do.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradbridge.adapters._arrays import cuda
from gradbridge.adapters._arrays.dtypes import KIND, NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.fit import unbroadcast
from gradbridge.autodiff._engine.generic import cast, dtype_of, namespace_of, native_device
from gradbridge.autodiff._engine.graph import Ghost, Node, OpNode
from gradbridge.autodiff._engine.rules import run_rules
from gradbridge.autodiff._engine.saved import Saved
from gradbridge.autodiff._engine.sums import ROUTES, Patch, Sums, within
from gradbridge.autodiff._tensor import Result, Tensor, data_of
from gradbridge.autodiff._types import Operand

_NUMPYS, _BLAS_TYPES = (np.ndarray, np.generic), frozenset("fdFD")


class MaskedGrad(NamedTuple):
    """A gradient, and a mask that broadcasts to it: the elements that the result uses."""

    grad: Result
    used: Array


def has_nan(grad: Operand) -> bool:
    """Whether the array has a NaN. Infinities may count too, which only costs a second pass."""
    data = grad._data if type(grad) is Tensor else grad
    if isinstance(data, _NUMPYS) and data.dtype.char in _BLAS_TYPES:
        flat: Array = data.ravel("K")
        total = np.vdot(flat, flat)
    elif (owner := owner_of(data)).computes_in_numpy:
        return has_nan(Move(data, NUMPY, quiet=True).array)
    else:
        with np.errstate(all="ignore"):
            total = owner.xp.sum(cast(data, "float32", only_from=NARROW))
    return bool(total != total)


def is_captured(node: Ghost) -> bool:
    """Whether a CUDA graph is recording the node's work, so that no value can be looked at."""
    return node.scope is not None and cuda.capturer() is not None


def zero_unused(grad: Operand, used: Array) -> Result:
    """The gradient, with exactly zero for each element that is not used."""
    return namespace_of(grad).where(used, grad, 0)


class Marks(Sums):
    """The marks of each node that has a gradient. They are raw arrays in every pass."""

    def __init__(self, wanted: set[Node] | None) -> None:
        super().__init__(create_graph=False)
        self.wanted = wanted

    def start(self, target: Ghost, grad: Operand, used: Array = None) -> None:
        """Mark these elements of a gradient that comes from elsewhere, or else all of them."""
        if used is None:
            self._add(target, target.adapter.xp.full_like(data_of(grad), _mark_of(target)), False)
        else:
            self._send(target, _marks_for(used, target))

    def used(self, target: Ghost) -> Array:
        """Take the target's marks, as a mask. None if it has no gradient."""
        return _mask_of(self.take(target)[0])

    def route(self, node: Node) -> None:
        """Pass on the marks of a node that has no rules."""
        ROUTES.get(type(node), Sums._hand_on)(self, node)

    def through_rules(
        self,
        node: OpNode,
        saved: Saved,
        grad: Operand,
        parents: Sequence[Node | None],
        run: Callable[..., list[Result]],
    ) -> list[MaskedGrad | None]:
        """Pass on a call's marks. Returns each parent's gradient from the used elements alone.

        `run` is `run_rules`, or gives what that gave before. A mask of None hides nothing.
        """
        outputs = [self.take(each)[0] for each in node.outputs or [node]]
        marks = outputs[0] if node.outputs is None else tuple(outputs)
        sparsity = node.plan.sparsity
        if sparsity in ("linear", "selection", "bilinear"):
            values = {name: data_of(saved[name]) for name, _ in node.plan.arrays}
            if sparsity == "bilinear":
                values = {name: node.adapter.xp.ones_like(each) for name, each in values.items()}
                grads = _products(node, saved, grad, parents, _mask_of(marks))
            else:
                grads = run(node, saved, grad, parents)
            sent = run_rules(node, saved | values, marks, parents)
            for parent, each in zip(parents, sent, strict=True):
                if parent is not None and each is not None:
                    self._send_from(node, parent, each)
            return [None if each is None else MaskedGrad(each, None) for each in grads]

        masks = list(map(_mask_of, outputs))
        found: list[Any]
        if sparsity == "reported":
            found = run(node, saved, grad, parents, tuple(masks) if node.outputs else masks[0])
        else:
            used = _MASKS[sparsity](node, saved, [each for each in masks if each is not None])
            grads = [None] * len(parents) if used is False else run(node, saved, grad, parents)
            found = [None if each is None else MaskedGrad(each, used) for each in grads]
        for parent, each in zip(parents, found, strict=True):
            if parent is not None and each is not None:
                with within(parent):
                    self._send(parent, _marks_for(each.used, parent))
        return [
            x if x is None or x.used is None else MaskedGrad(zero_unused(*x), x.used) for x in found
        ]

    def _send_from(self, node: Node, parent: Node, marks: Array | Patch) -> None:
        if type(marks) is Patch:
            self._add_at(node, parent, *marks)
        else:
            with within(parent):
                self._send(parent, marks)

    def _send(self, target: Ghost, marks: Array) -> None:
        """Fit marks to their target and add them, as `Pass._send` does for a gradient."""
        xp, shape = namespace_of(marks), tuple(target.shape)
        if tuple(marks.shape) != shape:
            marks = xp.broadcast_to(marks, np.broadcast_shapes(marks.shape, shape))
            marks = unbroadcast(marks, shape, "marks")
        if KIND[dtype_of(marks)] == "complex" != KIND[target.dtype_name]:
            marks = xp.real(marks)
        place = target.adapter, target.device, target.dtype_name
        unshared = "another stream's memory" if target.scope else None
        self._add(target, Move(marks, *place, unshared=unshared, quiet=True).array, False)


def _mark_of(target: Ghost) -> float | complex:
    return complex(math.nan, math.nan) if KIND[target.dtype_name] == "complex" else math.nan


def _mask_of(marks: Array) -> Array:
    if marks is None:
        return None
    return namespace_of(marks).isnan(cast(marks, "float32", only_from=NARROW))


def _marks_for(used: Array, target: Ghost) -> Array:
    """Marks in the library of the mask. None stands for every element of the target."""
    if used is None:
        return np.asarray(_mark_of(target), "complex64" if _mark_of(target).imag else "float32")
    xp = namespace_of(used)
    dtype = xp.complex64 if KIND[target.dtype_name] == "complex" else xp.float32
    mark = xp.full((), _mark_of(target), dtype=dtype, device=native_device(used))
    return xp.where(used, mark, xp.zeros_like(mark))


# From the masks of a call's outputs to the mask of its operands' gradients, by the op's sparsity.


def _of_lanes(node: OpNode, saved: Saved, masks: list[Array]) -> Array:
    """An operand's element is used if any result of its lane is."""
    (used,), (operand,), axis = masks, node.parents, saved["axis"]
    xp, shape = namespace_of(used), operand.shape  # type: ignore[union-attr]
    if used.ndim == len(shape):
        return xp.any(used, axis=axis, keepdims=True)
    axes = range(len(shape)) if axis is None else np.atleast_1d(axis) % len(shape)
    return xp.reshape(used, tuple(1 if at in axes else n for at, n in enumerate(shape)))


def _of_matrices(node: OpNode, saved: Saved, masks: list[Array]) -> Array:
    """An operand's element is used if any result of its matrix is."""
    xp, batch = node.adapter.xp, node.parents[0].shape[:-2]  # type: ignore[union-attr]
    rows = [xp.reshape(x, (*batch, 1, math.prod(x.shape[len(batch) :]))) for x in masks]
    return xp.any(xp.concat(rows, axis=-1), axis=-1, keepdims=True)


def _of_everything(node: OpNode, saved: Saved, masks: list[Array]) -> bool | None:
    """For a dense op: None, which hides nothing, if any output is used, and else False."""
    return None if is_captured(node) or any(namespace_of(x).any(x) for x in masks) else False


_MASKS: dict[str, Callable[[OpNode, Saved, list[Array]], Any]] = {
    "elementwise": lambda node, saved, masks: masks[0],
    "lanes": _of_lanes,
    "matrices": _of_matrices,
    "dense": _of_everything,
}


def _products(
    node: OpNode, saved: Saved, grad: Operand, parents: Sequence[Node | None], used: Array
) -> list[Result]:
    """The gradients of a bilinear op, in which an infinite or NaN factor counts only where used.

    The rules run three times: on flags, to count such factors in each element's used products; as
    they are, for the elements that have one; and with such factors set to 0, for the others.
    """
    xp = node.adapter.xp
    finite = {name: xp.isfinite(data_of(saved[name])) for name, _ in node.plan.arrays}
    cleaned = {name: zero_unused(saved[name], mask) for name, mask in finite.items()}
    flags = {name: xp.astype(~mask, xp.float32) for name, mask in finite.items()}
    runs = (
        run_rules(node, saved | flags, xp.astype(used, xp.float32), parents),
        run_rules(node, saved, grad, parents),
        run_rules(node, saved | cleaned, grad, parents),
    )
    return [
        None if count is None else namespace_of(plain).where(count > 0.5, plain, clean)
        for count, plain, clean in zip(*runs, strict=True)
    ]
