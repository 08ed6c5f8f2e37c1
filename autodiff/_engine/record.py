"""Recording a call: its node, and exactly the values that its rules will read."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.kernels import Guard
from gradbridge.adapters._contract.types import Array, Function, Namespace
from gradbridge.autodiff._engine import findings, packing, replay
from gradbridge.autodiff._engine.graph import Ghost, Node, OpNode, OutputNode
from gradbridge.autodiff._engine.op import OUT, Op
from gradbridge.autodiff._engine.operands import snapshot
from gradbridge.autodiff._modes import MODES, Modes
from gradbridge.autodiff._tensor import BORROWED, SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand


def record(
    op: Op,
    args: Sequence[Operand],
    static: dict[str, Any],
    out: Operand,
    adapter: Adapter,
    guards: tuple[Guard, ...],
    modes: Modes,
) -> Any:
    """The Tensor, or the tuple of Tensors, for what `op` computed from Tensors and numbers."""
    parents: list[Node | None] = []
    tracked, bit = 0, 1
    for arg in args:
        parent = (arg._known_node or arg._node) if type(arg) is Tensor else None
        if parent is not None and bit & op.differentiable:
            parents.append(parent)
            tracked |= bit
        else:
            parents.append(None)
        bit <<= 1
    plan = op.plans[1 if op.variadic else tracked] if tracked and modes.grad else None

    line = findings.computed(op, args, static, out, adapter) if listeners else None

    if type(out) is tuple:
        result: Any = tuple(Tensor(each, adapter, None, guards) for each in out)
        if plan is None:
            return result
        node = OpNode(out[0], adapter, parents, plan)
        node.outputs = tuple(Ghost(each, adapter) for each in out)
        for each, ghost in zip(result, node.outputs, strict=True):
            each._node = (
                OutputNode(each._data, node, ghost) if ghost.dtype_name in INEXACT else None
            )
    elif plan is not None and (node := OpNode(out, adapter, parents, plan)).dtype_name in INEXACT:
        result = Tensor(out, adapter, node, guards)
        if modes.balanced:
            read = [args[index] for _, index in plan.arrays if index != OUT]
            if recipe := replay.recipe_for(result, op, args, static, read):
                result._source, node.result = recipe, weakref.ref(result)
        if modes.packing:
            packing.note(result, op, args, static, modes.packing)
    else:
        result = Tensor(out, adapter, None, guards)
        if modes.balanced and modes.grad:
            result._source = replay.recipe_for(result, op, args, static, ())
        if modes.packing and modes.grad:
            packing.note(result, op, args, static, modes.packing)
        return result

    if line:
        findings.LINES[node] = line
    saved: Any = node.saved
    for name, index in plan.arrays:
        value = result if index == OUT else tuple(args) if op.variadic else args[index]
        saved[name] = value if type(value) in SCALARS else _keep(node, value, modes)
    for name in plan.static:
        value = static.get(name, op.defaults[name])
        saved[name] = snapshot(value)
        node.holds = node.holds or saved[name] is not value or callable(value)
    return result


def _keep(node: OpNode, tensor: Any, modes: Modes) -> Any:
    """What `node` holds in order to read a Tensor, or a tuple of operands, in backward."""
    if type(tensor) is tuple:
        return tuple(x if type(x) in SCALARS else _keep(node, x, modes) for x in tensor)
    node.holds = True
    data = tensor._data
    if tensor._guards is BORROWED:
        data = tensor._stable()
        if modes.packing:
            return _keep(node, Tensor(data, tensor._adapter), modes)
    elif (modes.balanced or modes.packing) and (
        recipe := packing.keep(node, tensor, modes.packing)
        if modes.packing
        else replay.hold(tensor, node)
    ):
        node.replays += (recipe,)
        return recipe
    elif tensor._guards:
        node.guards += tensor._guards
    if listeners and not replay.is_free(tensor):
        replay.announce_stored(node.plan.op.name, tensor._adapter, data)
    return data


@functools.lru_cache(256)
def _attached(name: str, nested: bool) -> Op:
    """The op for the nodes that `attach` makes. Its rule calls the `backward` that was given."""

    def given(xp: Namespace, *inputs: Array, backward: Function) -> None:
        """Only a signature: the outputs are computed elsewhere."""

    def opaque(
        grad: tuple[Operand, ...], ghosts: Sequence[Ghost | None], backward: Function
    ) -> Sequence[Result]:
        return backward(grad, ghosts)

    def with_masks(
        grad: tuple[Operand, ...],
        ghosts: Sequence[Ghost | None],
        used: tuple[Array, ...] | None,
        backward: Function,
    ) -> Sequence[Result]:
        return backward(grad, ghosts, used)

    op = Op(name, given, {}, joint=with_masks if nested else opaque)
    op.leaves_out, op.runs_once = nested, not nested
    return op


def attach(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Array],
    adapter: Adapter,
    backward: Callable[..., Sequence[Operand]],
    *,
    nested: bool = False,
) -> tuple[Tensor, ...]:
    """Record raw `outputs`, which were computed elsewhere and will never change, as one call.

    `backward(grads, ghosts)` returns a gradient or None per input. `grads` has None for each unused
    output, and holds Tensors if backward is itself being recorded, or else raw arrays. `ghosts` has
    None for each input that needs no gradient. `backward` is dropped when the graph is freed.

    A pass calls it once. But a `nested` one is itself a pass of the tape, and may be repeated. It
    also gets the outputs' masks or None, and for masks returns a `MaskedGrad` per input.
    """
    static = {"backward": backward}
    return record(_attached(name, nested), inputs, static, tuple(outputs), adapter, (), MODES.get())
