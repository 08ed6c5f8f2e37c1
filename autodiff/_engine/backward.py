"""Starting a backward pass: finding its nodes, seeding it, and collecting its gradients."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.fit import carry
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.graph import Entry, Leaf, Node, UnaryNode
from gradbridge.autodiff._engine.passes import Pass
from gradbridge.autodiff._engine.sums import within
from gradbridge.autodiff._engine.usage import MaskedGrad
from gradbridge.autodiff._interop import join
from gradbridge.autodiff._tensor import Result, Tensor, borrow
from gradbridge.autodiff._types import Operand

_Seed: TypeAlias = tuple[Node, Operand, Callable[[], Array] | None]  # as `Pass.add` takes them


class Walk(NamedTuple):
    """The nodes between some roots and some inputs, children first."""

    nodes: list[Node]
    entry: Entry | None  # a node that came from torch's graph, whose engine must then run the pass
    reaches_others: bool  # the roots depend on tracked values other than through the inputs


def walk(roots: Sequence[Node], inputs: Sequence[Node] | None = None) -> Walk:
    """Find the nodes from the roots back to the inputs or, without inputs, to the leaves."""
    ends = set(inputs or ())
    oldest = min((node.order for node in ends), default=-1)  # nothing older depends on an input
    seen: set[Node | None] = {None, *ends}
    nodes: list[Node] = []
    entry, reaches_others = None, False
    stack: list[Any] = list(roots)
    while stack:
        node = stack.pop()
        while type(node) is UnaryNode and node not in seen and node.order > oldest:
            seen.add(node)
            nodes.append(node)
            node = node.operand
        if node in seen:
            continue
        seen.add(node)
        if node.order < oldest:
            reaches_others = True
            continue
        nodes.append(node)
        if node.parents:
            stack += node.parents
        elif type(node) is Entry:
            entry = node
        else:
            reaches_others = True
    nodes.sort(key=operator.attrgetter("order"), reverse=True)
    return Walk(nodes, entry, reaches_others)


def backward(root: Tensor, grad: Operand | None, *, retain_graph: bool) -> None:
    """`Tensor.backward`."""
    if root._node is None:
        raise BridgeRuntimeError(
            "This Tensor is not recording gradients. Make its inputs with "
            "gb.tensor(array, requires_grad=True), and compute it outside no_grad."
        )
    if grad is None:
        grad = unit_seed(root, "Pass backward the gradient of this Tensor, or reduce it first.")
    backward_pass = Pass(retain_graph=retain_graph, create_graph=False)
    _run(backward_pass, walk([root._node]), [(root._node, grad, None)], None)


def gradients(
    outputs: Sequence[Tensor],
    grads: Sequence[Operand],
    inputs: Sequence[Tensor],
    *,
    retain_graph: bool,
    create_graph: bool,
    route: Walk | None = None,
    one_hot: bool = False,
    used: Sequence[Array] | None = None,
) -> list[Result]:
    """The gradient of each tracked input, or None if it has none. No `.grad` is written.

    `grads` has an array, a Tensor or None per output. The results are independent raw arrays or,
    with `create_graph`, Tensors. No input may be computed from another, which holds for those that
    `argument` has made.

    Args:
        route: The `walk` from the outputs to the inputs, if the caller has it already.
        one_hot: `grads` are raw arrays, in which a zero means that the element is not used.
        used: The mask of each output's used elements. Each gradient is then a `MaskedGrad`.
    """
    seeds: list[_Seed] = []
    for index, (output, grad) in enumerate(zip(outputs, grads, strict=True)):
        if output._node is not None and grad is not None:
            mask: Any = used and functools.partial(used.__getitem__, index)
            seeds.append(
                (output._node, grad, functools.partial(_nonzero, grad) if one_hot else mask)
            )
    ends = nodes_of(inputs)
    backward_pass = Pass(retain_graph=retain_graph or create_graph, create_graph=create_graph)
    marks = backward_pass.use_masks() if used else None
    if seeds and ends:
        _run(backward_pass, route or walk([seed[0] for seed in seeds], ends), seeds, ends)
    found = []
    for end in ends:
        with backward_pass.handing_out(end):
            grad = backward_pass.take(end)[0] if create_graph else backward_pass.take_owned(end)
            grad = grad._snapshot() if type(grad) is Tensor else grad
            found.append(
                grad if marks is None or grad is None else MaskedGrad(grad, marks.used(end))
            )
    return found


def _nonzero(seed: Array) -> Array:
    return Move(seed, NUMPY, quiet=True).array != 0


def placeholder_at(node: Node) -> Tensor:
    """A Tensor without values, to name a node as an input of `gradients` or `attach`."""
    return Tensor(None, node.adapter, node)


def argument(tensor: Tensor) -> Tensor:
    """The same value at a node of its own, whose gradient counts only the paths through it."""
    parents = () if tensor._node is None else (tensor._node,)
    result = tensor._snapshot()
    result._node = Node(tensor._data, tensor._adapter, parents)
    return result


def nodes_of(values: Iterable[object]) -> list[Node]:
    """The nodes of those values that are tracked Tensors."""
    return [node for x in values if type(x) is Tensor and (node := x._node) is not None]


def unit_seed(output: Tensor, remedy: str) -> Tensor:
    """The gradient 1, from which the backward pass of a real scalar starts."""
    if output.size != 1 or KIND[dtype_of(output)] == "complex":
        raise BridgeValueError(
            "Only a real scalar has a gradient of its own, but this has shape "
            f"{output.shape} and dtype {dtype_of(output)}. {remedy}"
        )
    data, adapter = output._data, output._adapter
    if adapter is NUMPY:  # several times as quick as ones_like
        return Tensor(np.array(1, data.dtype).reshape(data.shape), NUMPY)
    return Tensor(adapter.xp.ones_like(data), adapter)


def _run(backward_pass: Pass, route: Walk, seeds: list[_Seed], ends: list[Node] | None) -> None:
    """Run a pass on the tape, or hand it to torch's engine if it reaches torch's graph."""
    join.running(backward_pass, _start, backward_pass, route, seeds, ends)
    if route.entry is not None:
        join.run_in_library(route.entry, backward_pass, [seed[0] for seed in seeds], ends)


def _start(backward_pass: Pass, route: Walk, seeds: list[_Seed], ends: list[Node] | None) -> None:
    """Add the seeds, and run the nodes unless torch's engine is going to."""
    for node, grad, used in seeds:
        with within(node):
            backward_pass.add(node, _seed(grad, node, backward_pass.create_graph), False, used)
    if route.entry is None:
        backward_pass.run(_schedule(backward_pass, route, ends))


def _schedule(backward_pass: Pass, route: Walk, ends: list[Node] | None) -> list[Node]:
    """The nodes to run, in order."""
    nodes = route.nodes
    if ends is None:  # leaves go last, so that an error on the way changes no `.grad`
        nodes = sorted(nodes, key=lambda node: type(node) is Leaf)
    elif route.reaches_others:
        wanted = backward_pass.wanted = set(ends)
        wanted.update(node for node in reversed(nodes) if not wanted.isdisjoint(node.parents))
        nodes = [node for node in nodes if node in wanted]
    return nodes


def _seed(grad: Tensor | Array, node: Node, create_graph: bool) -> Result:
    """Check the gradient that a caller gave for an output, and move it to that output's place."""
    data = grad._data if type(grad) is Tensor and not grad._guards else grad
    in_numpy = type(data) is np.ndarray and node.adapter is NUMPY and not create_graph
    if in_numpy and data.dtype is node.dtype and data.shape == node.shape:  # the usual case
        return data
    if type(grad) is not Tensor:
        if adapter_of(grad) is None:
            grad = np.asarray(grad)
        grad = join.enter(grad) if create_graph else borrow(grad, owner_of(grad))
    if grad.shape != tuple(node.shape):
        raise BridgeValueError(
            f"The output has shape {tuple(node.shape)}, but the gradient given for it has shape "
            f"{grad.shape}. Pass one of the output's shape."
        )
    if KIND[dtype_of(grad)] == "complex" != KIND[node.dtype_name]:
        raise BridgeTypeError("A real output was given a complex gradient. Pass its real part.")
    if create_graph:
        return carry(grad, False, node)[0]
    data, adapter = grad._checked(), grad._adapter
    place = adapter, adapter.device_of(data), adapter.dtype_of(data)
    fits = place == (node.adapter, node.device, node.dtype_name)
    return data if fits else carry(data, False, node)[0]
