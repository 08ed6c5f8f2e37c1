"""Recording a call: its node, and exactly the values that its rules will read."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gradbridge.adapters._adapter import Adapter, Guard
from gradbridge.adapters._dtypes import INEXACT
from gradbridge.adapters._events import listeners
from gradbridge.autodiff import _replay
from gradbridge.autodiff._graph import Call, Ghost, Node, Pick
from gradbridge.autodiff._modes import MODES, Modes
from gradbridge.autodiff._op import OUT, Op
from gradbridge.autodiff._operands import snapshot
from gradbridge.autodiff._tensor import BORROWED, Tensor


def record(
    op: Op,
    args: Sequence[Any],
    static: dict[str, Any],
    out: Any,
    adapter: Adapter,
    guards: tuple[Guard, ...],
    modes: Modes,
) -> Any:
    """The Tensor, or the tuple of Tensors, for what `op` computed from Tensors and numbers."""
    parents: list[Node | None] = []
    tracked, bit = 0, 1
    for arg in args:
        if type(arg) is Tensor and arg._node is not None and bit & op.differentiable:
            parents.append(arg._node)
            tracked |= bit
        else:
            parents.append(None)
        bit <<= 1

    if type(out) is tuple:
        results = tuple(Tensor(each, adapter, None, guards) for each in out)
        if tracked and modes.grad:
            node = Call(out[0], adapter, parents)
            _save(node, op, tracked, args, static, results, modes.balanced)
            node.outputs = tuple(Ghost(each, adapter) for each in out)
            for each, ghost in zip(results, node.outputs, strict=True):
                each._node = Pick(each._data, node, ghost) if ghost.dtype_name in INEXACT else None
        return results

    result = Tensor(out, adapter, None, guards)
    if not modes.grad:
        return result
    if tracked and (node := Call(out, adapter, parents)).dtype_name in INEXACT:
        result._node = node
        _save(node, op, tracked, args, static, result, modes.balanced)
    elif modes.balanced:
        result._source = _replay.recipe_for(result, op, args, static, ())
    return result


def _save(
    node: Call,
    op: Op,
    tracked: int,
    args: Sequence[Any],
    static: dict[str, Any],
    result: Any,
    balanced: bool,
) -> None:
    plan = node.plan = op.plans[1 if op.variadic else tracked]
    saved = node.saved = {}
    node.guards = node.replays = ()
    node.outputs = node.result = None
    node.holds = False
    if balanced and type(result) is Tensor:
        read = [args[index] for _, index in plan.arrays if index != OUT]
        if recipe := _replay.recipe_for(result, op, args, static, read):
            result._source, node.result = recipe, weakref.ref(result)
    for name, index in plan.arrays:
        value = result if index == OUT else tuple(args) if op.variadic else args[index]
        if type(value) is Tensor:
            saved[name] = _keep(node, value, balanced)
        elif type(value) is tuple:
            saved[name] = tuple(_keep(node, x, balanced) if type(x) is Tensor else x for x in value)
        else:
            saved[name] = value
    for name in plan.static:
        value = static.get(name, op.defaults[name])
        saved[name] = snapshot(value)
        node.holds = node.holds or saved[name] is not value or callable(value)


def _keep(node: Call, tensor: Tensor, balanced: bool) -> Any:
    """What `node` holds in order to read the Tensor's value in backward."""
    node.holds = True
    data = tensor._data
    if tensor._guards is BORROWED:
        data = tensor._adapter.clone(data)
    elif balanced and (recipe := _replay.hold(tensor, node)):
        node.replays += (recipe,)
        return recipe
    elif tensor._guards:
        node.guards += tensor._guards
    if listeners and not _replay.is_free(tensor):
        _replay.announce_stored(node.plan.op.name, tensor._adapter, data)
    return data


def _unused(xp: Any, *inputs: Any, backward: Any) -> None:
    raise AssertionError("the outputs were given")


def attach(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Any],
    adapter: Adapter,
    backward: Callable[[tuple[Any, ...], tuple[Ghost | None, ...]], Sequence[Any]],
) -> tuple[Tensor, ...]:
    """Record raw `outputs`, which were computed elsewhere and will never change, as one call.

    `backward(grads, ghosts)` returns a gradient or None per input. `grads` has None for each unused
    output, and holds Tensors if backward is itself being recorded, or else raw arrays. `ghosts` has
    None for each input that needs no gradient. `backward` is dropped when the graph is freed.
    """
    op = Op(name, _unused, {}, joint=lambda grad, ghosts, backward: backward(grad, ghosts))
    return record(op, inputs, {"backward": backward}, tuple(outputs), adapter, (), MODES.get())
