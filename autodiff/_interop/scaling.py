"""A stage on the tape between two nodes: one scales its gradient, and the other undoes that.

A token joins the two, and its gradient is the factor.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._arrays.scaling import factor_for, first_order_only
from gradbridge.adapters._contract.precision import Stage
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array, Function
from gradbridge.adapters._steps import closures
from gradbridge.adapters._steps.roles import with_replaced
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.fit import cast, dtype_of
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._interop import join
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._writes.calls import as_value


def scale_gradients(stage: Stage, arrays: Sequence[Operand]) -> list[Operand]:
    if not MODES.get().grad:
        return stage(*arrays)
    wrt, entered = _tracked(arrays), []
    if wrt:
        lead = arrays[wrt[0]]
        token = Tensor(
            lead._adapter.cast(lead._adapter.zeros((), lead._data), "float32"), lead._adapter
        )
        entered = _through([token, *(arrays[i] for i in wrt)], _unscale)
    outputs = stage(*with_replaced(arrays, wrt, entered[1:]))
    if not (of := _tracked(outputs)):
        return outputs
    roots: list[Any] = [outputs[i]._node for i in of]
    ends: list[Any] = [each._node for each in entered]
    route = backward.walk(roots, ends)
    if route.reaches_others or (route.entry and join.reaches_leaves(route.entry, roots, ends)):
        raise closures.error("an array")
    return with_replaced(outputs, of, _through([entered[0], *(outputs[i] for i in of)], _scale)[1:])


def _tracked(arrays: Sequence[Operand]) -> list[int]:
    return [i for i, each in enumerate(arrays) if type(each) is Tensor and each.requires_grad]


def _through(tensors: Sequence[Tensor], rule: Function) -> list[Tensor]:
    """The same values, whose gradients `rule` replaces."""
    tensors = list(map(as_value, tensors))
    arrays = [each._checked() for each in tensors]
    results = attach("scale_gradients", tensors, arrays, tensors[0]._adapter, rule)
    for result, tensor in zip(results, tensors, strict=True):
        result._guards = tensor._guards
    return list(results)


def _scale(grads: Sequence[Operand], ghosts: Sequence[Any]) -> list[Operand]:
    given = [_raw(each) for each in grads[1:] if each is not None]
    adapter, recorded = owner_of(given[0]), MODES.get().grad
    factor = adapter.values(factor_for(given, adapter.xp))
    return [Tensor(factor, adapter) if recorded else factor, *_times(grads[1:], factor)]


def _unscale(grads: Sequence[Operand], ghosts: object) -> list[Operand]:
    factor, *found = grads
    found = found if factor is None else _times(found, 1 / _raw(factor))
    return [None, *(_through([x], _refuse)[0] if type(x) is Tensor else x for x in found)]


def _times(grads: Sequence[Operand], factor: Array) -> list[Operand]:
    def times(grad: Operand) -> Operand:
        adapter = owner_of(_raw(grad))
        beside = Move(factor, adapter, adapter.device_of(_raw(grad)), quiet=True).array
        return cast(cast(grad, "float32", only_from=NARROW) * beside, dtype_of(grad))

    return [None if each is None else times(each) for each in grads]


def _raw(grad: Operand) -> Array:
    return grad._checked() if type(grad) is Tensor else grad


def _refuse(grads: object, ghosts: object) -> NoReturn:
    raise first_order_only()
