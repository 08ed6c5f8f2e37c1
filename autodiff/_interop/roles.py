"""The tape in both roles of `wrap`, for each library that has no autograd of its own."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._calls import closures, guests
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.eager import EagerCall
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import Host
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.steps import VALUE, Step
from gradbridge.adapters._calls.types import Flat, Pullback, Spec, Traits, with_replaced
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.types import Array, Function, Namespace, Shape, Tree, TreeLeaf
from gradbridge.autodiff import _modes, xp
from gradbridge.autodiff._engine import fit
from gradbridge.autodiff._engine.backward import gradients, walk
from gradbridge.autodiff._engine.graph import Entry, Node
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._interop import join
from gradbridge.autodiff._tensor import BORROWED, Result, Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import run_inside

_DEFAULT_MODES = dataclasses.asdict(_modes.Modes())


class _Input(Node):
    """An input that a host differentiates for."""

    __slots__ = ()


class TapeGuest(Guest):
    """The function gets a Tensor for each floating array, and any other array raw."""

    def vjp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback]:
        nested = any(map(_is_tracked, inputs))
        chosen = [_input(inputs[i]) for i in wrt]
        outputs = [self._tensor(each) for each in fn(*with_replaced(inputs, wrt, chosen))]
        if _closes_over(outputs, chosen[0]._node, [*chosen, *inputs]):
            raise closures.error("a gb.Tensor")

        def pull(_: object, cotangents: Sequence[Array], keep: bool) -> Sequence[Any]:
            recorded = nested or any(map(_is_tracked, cotangents))
            grads = gradients(outputs, cotangents, chosen, retain_graph=keep, create_graph=recorded)
            return [None if each is None else self._tensor(each) for each in grads]

        weigh = functools.partial(_saved_bytes, outputs)
        constants = [i for i, each in enumerate(outputs) if each._node is None]
        return outputs, Pullback(pull, weigh=weigh, constants=constants)

    @property
    def xp(self) -> Namespace:
        return xp

    def owns(self, leaf: TreeLeaf) -> bool:
        return leaf._adapter is self.adapter if type(leaf) is Tensor else self.adapter.owns(leaf)

    def dtype_of(self, array: Operand) -> str:
        return fit.dtype_of(array)

    def shape_of(self, array: Operand) -> Shape:
        return tuple(fit.shape_of(array))

    def values(self, array: Operand) -> Array:
        return _raw(array)

    def cast(self, array: Operand, dtype: str) -> Result:
        return fit.cast(array, dtype)

    def fit(self, array: Operand, like: Operand) -> Result:
        if array is None:
            return self._tensor(self.adapter.xp.zeros_like(_raw(like)))
        return super().fit(array, like)

    def constant(self, values: np.ndarray, like: Operand) -> Result:
        return self._tensor(super().constant(values, like))

    def shield(self, array: Operand) -> Result:
        return array if type(array) is Tensor else self.adapter.clone(array)

    def version(self, array: Operand) -> Hashable:
        if type(array) is not Tensor:
            return super().version(array)
        return id(array._data), id(array._node)  # the first write moves it to a private copy

    def run(
        self, fn: Function, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf] | None = None
    ) -> Tree:
        return run_inside(fn, leaves, given=given, reruns=given is None, is_guest=True)

    def settings(self, call: Call) -> AbstractContextManager[Any]:
        return _modes.changed(**_DEFAULT_MODES)

    def precision(self, call: Call) -> AbstractContextManager[Any]:
        if call.host is self.adapter or _modes.MODES.get().autocast is None:
            return NOTHING
        return _modes.changed(autocast=None)

    def launch(
        self, call: Call, step: Step, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback | None]:
        start = Node(inputs[0], self.adapter)
        outputs, pullback = super().launch(call, step, fn, self._arguments(inputs), wrt)
        # Even with nothing to differentiate here, such a host's backward is expected to reach it.
        joinable = call.host.autograd is not None
        if joinable and not wrt and _closes_over(list(map(self._tensor, outputs)), start):
            raise closures.error("a gb.Tensor")

        def pull(_: object, cotangents: Sequence[Array], keep: bool) -> list[Any]:
            assert pullback is not None
            return [None if each is None else _raw(each) for each in pullback(cotangents, keep)]

        return list(map(_raw, outputs)), pullback and pullback._replace(function=pull)

    def try_out(
        self, trial: Flat, specs: Sequence[Spec], inputs: Sequence[Array] | None
    ) -> tuple[list[Any], Traits]:
        arguments = self._arguments(inputs or self.stand_ins(specs))
        start = Node(_raw(arguments[0]), self.adapter)
        with np.errstate(all="ignore"):  # stand-ins may be outside the function's domain
            outputs = [self._tensor(each) for each in trial(*arguments)]
        return outputs, Traits(closes_over="a gb.Tensor" if _closes_over(outputs, start) else None)

    def _arguments(self, arrays: Sequence[Array]) -> list[Any]:
        return [self._tensor(each) if self.dtype_of(each) in INEXACT else each for each in arrays]

    def _tensor(self, array: Operand) -> Tensor:
        return array if type(array) is Tensor else Tensor(self.adapter.values(array), self.adapter)


class TapeHost(Host):
    """A foreign step is one node. A recorded backward applies the derived step as another."""

    def apply(
        self, guest: Guest, call: Call, arrays: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Skeleton]:
        eager = EagerCall(guest, call)
        return self._apply(eager, VALUE, arrays), eager.result

    def _apply(self, eager: EagerCall, step: Step, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        adapter, recording = self.adapter, _modes.MODES.get().grad
        wrt = [i for i, each in enumerate(tensors) if each.requires_grad] if recording else []
        if wrt:
            tensors = [_kept(each) for each in tensors]
        arrays = [each._checked() for each in tensors]
        outputs = step.with_zeros(eager.run(step, arrays, wrt), arrays, adapter.zeros_like)
        results = [Tensor(each, adapter) for each in outputs]
        if not wrt or not outputs:
            return results
        constants = set(eager.constants(step))
        moving = [i for i in range(len(outputs)) if i not in constants]

        def backward(grads: Sequence[Any], ghosts: Sequence[Any]) -> list[Any]:
            used = [i for i, grad in zip(moving, grads, strict=True) if grad is not None]
            given = [grad for grad in grads if grad is not None]
            if type(given[0]) is Tensor:
                derived = step.derived(False, len(tensors), wrt, used)
                found = self._apply(eager, derived, [*tensors, *given])
            else:
                found = eager.backward(
                    step, wrt, used, lambda: [x._checked() for x in tensors], given
                )
            return with_replaced([None] * len(tensors), wrt, found)

        attached = attach(
            eager.call.function.name, tensors, [outputs[i] for i in moving], adapter, backward
        )
        return with_replaced(results, moving, attached)


def _with_grad_mode() -> AbstractContextManager[Any]:
    """A guest may call a wrapped function or a bridge, which `gb.no_grad` would cut off."""
    return NOTHING if _modes.MODES.get().grad else _modes.changed(grad=True, no_grad_depth=None)


guests.RESETS.append(_with_grad_mode)


def _raw(array: Operand) -> Array:
    return array._stable() if type(array) is Tensor else array


def _is_tracked(array: Operand) -> bool:
    return type(array) is Tensor and array._node is not None


def _kept(tensor: Tensor) -> Tensor:
    """The Tensor as it is now, whatever is later assigned to it or written to its source."""
    if tensor._guards is BORROWED:
        return transfer(tensor, tensor._adapter, None, None)
    return tensor.__copy__()


def _input(tensor: Tensor) -> Tensor:
    parents = () if tensor._node is None else (tensor._node,)
    node = _Input(tensor._data, tensor._adapter, parents)
    return Tensor(tensor._data, tensor._adapter, node, tensor._guards)


def _saved_bytes(outputs: Sequence[Tensor]) -> int:
    nodes = walk([each._node for each in outputs if each._node is not None]).nodes
    saved = (x for node in nodes for x in (getattr(node, "saved", None) or {}).values())
    arrays = (x for each in saved for x in (each if isinstance(each, tuple | list) else [each]))
    return sum({id(x): getattr(x, "nbytes", 0) for x in (*arrays, *map(_raw, outputs))}.values())


def _closes_over(outputs: Sequence[Tensor], start: Any, inputs: Sequence[Tensor] = ()) -> bool:
    """Whether the outputs depend on a tracked value that was there before the node `start`."""
    roots = [each._node for each in outputs if each._node is not None]
    route = walk(roots)
    sources = [node for node in route.nodes if not node.parents and type(node) is not Entry]
    oldest = min(node.order for node in [start, *sources] if node is start or type(node) is _Input)
    if any(node.order < oldest for node in sources):
        return True
    # An input that the outputs reach only through another library's graph is not among `sources`.
    ends: list[Any] = [*sources, *(each._node for each in inputs if _is_tracked(each))]
    return route.entry is not None and join.reaches_leaves(route.entry, roots, ends)
