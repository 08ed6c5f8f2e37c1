"""A stage on the tape as one node, whose backward is a pass of its own between two scalings."""

from collections.abc import Sequence
from typing import Any, NoReturn

from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._arrays.scaling import factor_for, first_order_only, left_by_the_side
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
    wrt = _tracked(arrays)
    given = [as_value(arrays[i]) for i in wrt]
    entered = _attached(given, given, _refuse_leak) if wrt else []
    ends: list[Any] = [each._node for each in entered]
    outputs = stage(*with_replaced(arrays, wrt, entered))
    if not (of := _tracked(outputs)):
        return outputs
    results = [as_value(outputs[i]) for i in of]
    roots: list[Any] = [each._node for each in results]
    route = backward.walk(roots, ends)
    if route.reaches_others or (route.entry and join.reaches_leaves(route.entry, roots, ends)):
        raise closures.error("an array")

    def pull(grads: Sequence[Operand], ghosts: object) -> list[Operand]:
        raw = [each._checked() if type(each) is Tensor else each for each in grads]
        used = [each for each in raw if each is not None]
        factor = (adapter := owner_of(used[0])).values(factor_for(used, adapter.xp))
        starts, stops = (list(map(backward.standing_for, each)) for each in (roots, ends))
        found = backward.gradients(
            starts, _times(raw, factor), stops, retain_graph=True, create_graph=False
        )
        found = _times(found, 1 / factor)
        if not MODES.get().grad:
            return found
        sources = [*stops, *(each for each in grads if type(each) is Tensor)]
        return [
            x if x is None else _attached(sources, [Tensor(x, owner_of(x))], _refuse_order)[0]
            for x in found
        ]

    return with_replaced(outputs, of, _attached(given, results, pull))


def _tracked(arrays: Sequence[Operand]) -> list[int]:
    return [i for i, each in enumerate(arrays) if type(each) is Tensor and each.requires_grad]


def _attached(sources: Sequence[Tensor], values: Sequence[Tensor], rule: Function) -> list[Tensor]:
    """These values, as if one op with this rule had computed them from `sources`."""
    arrays = [each._checked() for each in values]
    results = attach("scale_gradients", sources, arrays, values[0]._adapter, rule)
    for result, value in zip(results, values, strict=True):
        result._guards = value._guards
    return list(results)


def _times(grads: Sequence[Array], factor: Array) -> list[Array]:
    def times(grad: Array) -> Array:
        adapter = owner_of(grad)
        beside = Move(factor, adapter, adapter.device_of(grad), quiet=True).array
        product = cast(grad, "float32", only_from=NARROW) * beside
        return adapter.values(cast(product, dtype_of(grad)))

    return [None if each is None else times(each) for each in grads]


def _refuse_leak(grads: object, ghosts: object) -> NoReturn:
    raise left_by_the_side()


def _refuse_order(grads: object, ghosts: object) -> NoReturn:
    raise first_order_only()
