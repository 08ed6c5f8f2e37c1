"""One recorded call of a function, from which `grad` and the other transforms differentiate."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from gradbridge.adapters._arrays import sparse, trees
from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.adapters._contract.types import Function, Tree, TreeLeaf
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine import backward, replay
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.graph import Entry, Node
from gradbridge.autodiff._interop import join
from gradbridge.autodiff._tensor import (
    BORROWED,
    Result,
    Tensor,
    borrow,
    is_tracked,
    refuse_recording,
)
from gradbridge.autodiff._transforms import derived
from gradbridge.autodiff._transforms.differentiable import stores
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import as_value, run_inside
from gradbridge.autodiff._writes.scope import current_scope

T = TypeVar("T")


class Argnums:
    """Which of a function's positional arguments are differentiated."""

    def __init__(self, argnums: int | Sequence[int]) -> None:
        self._given, self._several = argnums, isinstance(argnums, Sequence)
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        self._numbers = list(map(operator.index, numbers))

    def split(
        self, fn: Function, args: Sequence[Tree], kwargs: dict[str, Tree]
    ) -> tuple[Function, list[Tree]]:
        """`fn` as a function of those arguments alone, and their values."""
        positions = [n % len(args) for n in self._numbers if -len(args) <= n < len(args)]
        if len(set(positions)) != len(self._numbers):
            raise BridgeValueError(
                f"argnums={self._given} does not pick distinct arguments among the {len(args)} "
                "given by position. Pass each one to differentiate by position, and name it once."
            )

        def partial(*chosen: Tree) -> Tree:
            replaced = dict(zip(positions, chosen, strict=True))
            merged = [replaced[i] if i in replaced else as_value(x) for i, x in enumerate(args)]
            return fn(*merged, **{name: as_value(each) for name, each in kwargs.items()})

        return partial, [args[position] for position in positions]

    def pack(self, per_argument: tuple[Tree, ...]) -> Tree:
        return per_argument if self._several else per_argument[0]


class Run:
    """A recorded call of `fn`. With `has_aux`, `fn` returns a pair, whose second part is `aux`.

    Values and derivatives are handed out as raw arrays, unless that would drop a gradient: that of
    an outer `grad`, or of a leaf that `fn` was given or closes over. Then they are tracked Tensors.

    Attributes:
        arguments: The structure of the arguments, and `leaves` their leaves.
        inputs: Those of `leaves` that are differentiated.
        structure: The structure of the result, and `outputs` its leaves.
        route: The nodes between the outputs and the inputs.
    """

    def __init__(self, fn: Function, args: Sequence[Tree], *, has_aux: bool = False) -> None:
        given, self.arguments = trees.flatten_each(args)
        self._given_tensors = Tensor in map(type, given)
        self.leaves = trees.mapped(_track, given, self.arguments)
        self.inputs: list[Tensor] = list(filter(is_tracked, self.leaves))
        if not self.inputs:
            raise BridgeTypeError(
                "Nothing here can be differentiated: integers, and objects that are no trees, pass "
                "through. Pass a floating array, or a number such as 2.0."
            )
        self._aux: list[TreeLeaf] = []
        self.derived: set[int] = set()  # the leaves that a `__post_init__` computed from others
        recording(self._call, fn, given, has_aux)

        roots = backward.nodes_of(self.outputs)
        ends = backward.nodes_of(self.inputs)
        route = self.route = backward.walk(roots, ends)
        self._nested = _reaches_others(route, roots, ends)

    def _call(self, fn: Function, given: list[TreeLeaf], has_aux: bool) -> None:
        def call(*leaves: TreeLeaf) -> Tree:
            self._scope = current_scope()
            arguments, derived_ids = derived.followed(self.arguments, leaves, given)
            self.derived = {i for i, leaf in enumerate(leaves) if id(leaf) in derived_ids}
            return fn(*arguments)

        result = run_inside(call, self.leaves, given=given)
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise BridgeTypeError(
                    f"With has_aux=True the function returned a {type(result).__name__}, which is "
                    "no pair. Return (result, aux), with any tree as aux."
                )
            result, aux = result
            leaves, self._aux_structure = trees.flatten(aux, opens_sparse=True)
            self._aux = list(map(as_value, leaves))
        outputs, self.structure = trees.flatten(result, opens_sparse=True)
        self.outputs = list(map(_as_tensor, outputs))

    def is_recorded(self, seeds: Sequence[TreeLeaf] = ()) -> bool:
        """Whether the derivative for these seeds must itself be recorded, for an outer gradient."""
        return _modes.MODES.get().grad and (self._nested or any(map(_is_recording, seeds)))

    def value(self) -> Tree:
        recorded = self.is_recorded()
        return self.structure.unflatten([self._value(each, recorded) for each in self.outputs])

    def aux(self) -> Tree:
        recorded = _modes.MODES.get().grad and self._depend_on_others(self._aux)
        return self._aux_structure.unflatten([self._value(each, recorded) for each in self._aux])

    def finish(self, seeds: Sequence[TreeLeaf] = ()) -> None:
        """After the last derivative, make plain the Tensors that `fn` has stored in objects."""
        scope = self._scope
        if scope and scope.stores and scope.outer is None and not self.is_recorded(seeds):
            stores.make_plain(scope, self._depend_on_others)

    def _depend_on_others(self, leaves: Sequence[TreeLeaf]) -> bool:
        roots = backward.nodes_of(leaves)
        ends = backward.nodes_of(self.inputs)
        return _reaches_others(backward.walk(roots, ends), roots, ends)

    def _value(self, output: TreeLeaf, recorded: bool) -> TreeLeaf:
        if type(output) is not Tensor or recorded:
            return as_value(output)
        if self._given_tensors:
            return as_value(output.detach())
        data = output._checked()
        if output._adapter is NUMPY and not data.shape:
            return data[()]
        return data if output._adapter.immutable else output._adapter.clone(data)

    def pull(
        self,
        seeds: Sequence[Operand | None],
        *,
        recorded: bool,
        retain_graph: bool = True,
        one_hot: bool = False,
    ) -> list[Result]:
        """The gradient of each of `inputs`, or None, given one or None for each of `outputs`."""
        pairs = [pair for pair in zip(self.outputs, seeds, strict=True) if is_tracked(pair[0])]
        return backward.gradients(
            [output for output, _ in pairs],
            [as_value(seed) for _, seed in pairs],
            self.inputs,
            retain_graph=retain_graph,
            create_graph=recorded,
            route=self.route,
            one_hot=one_hot,
        )

    def handed_out(self, derivative: Operand | None, like: Tensor, recorded: bool) -> Result:
        """A derivative, raw or as a Tensor, as the caller gets it. None is zeros like `like`."""
        if type(derivative) is Tensor:
            return as_value(derivative)
        adapter = like._adapter
        if derivative is None:
            derivative = adapter.xp.zeros_like(like._data)
        derivative = adapter.values(derivative)
        return Tensor(derivative, adapter) if recorded or self._given_tensors else derivative

    def like_arguments(self, per_input: Sequence[Operand]) -> tuple[Tree, ...]:
        """The arguments' trees, with these in place of `inputs` and None for other leaves."""
        rest = iter(per_input)
        found = (next(rest) if is_tracked(x) else None for x in self.leaves)
        return self.arguments.unflatten(sparse.with_patterns(self.arguments, found, self.leaves))

    def gradients(self, seeds: Sequence[Operand], *, retain_graph: bool) -> tuple[Tree, ...]:
        recorded = self.is_recorded(seeds)
        found = self.pull(seeds, recorded=recorded, retain_graph=retain_graph)
        return self.like_arguments(
            [self.handed_out(grad, x, recorded) for grad, x in zip(found, self.inputs, strict=True)]
        )


def recording(fn: Callable[..., T], *args: object) -> T:
    """Call `fn` with recording on, on the tape and in every library that has a graph.

    An outer `no_grad` is about other gradients than the one that is being taken.
    """
    for graph in registry.graphs():
        if not graph.enabled():  # as it also is in a reentrant checkpoint
            with _modes.changed(functional_depth=_modes.rerun_depth(opaque=True)), graph.enable():
                return recording(fn, *args)
    depth = _modes.MODES.get().functional_depth or 0
    with _modes.changed(grad=True, no_grad_depth=None, functional_depth=depth):
        return fn(*args)


def is_floating(leaf: TreeLeaf) -> bool:
    """Whether the leaf is an array, raw or as a Tensor, that can carry a gradient."""
    if type(leaf) is not Tensor and (adapter_of(leaf) is None or trees.is_key(leaf)):
        return False
    return dtype_of(leaf) in INEXACT


def _reaches_others(route: backward.Walk, roots: list[Node], ends: list[Node]) -> bool:
    """Whether the roots depend on a tracked value of the caller's, beyond this run's own inputs."""
    return (
        (route.reaches_others and _has_other_source(route, roots, ends))
        or any(end.parents for end in ends)
        or (route.entry is not None and join.reaches_leaves(route.entry, roots, ends))
    )


def _has_other_source(route: backward.Walk, roots: list[Node], ends: list[Node]) -> bool:
    """Whether the route reaches a leaf or an older node. An inner `grad`'s argument is neither."""
    if any(not node.parents and type(node) not in (Node, Entry) for node in route.nodes):
        return True
    parents = (parent for node in route.nodes for parent in node.parents)
    return not {None, *ends, *route.nodes}.issuperset([*roots, *parents])


def _is_recording(leaf: TreeLeaf) -> bool:
    return is_tracked(leaf) or ((owner := adapter_of(leaf)) is not None and owner.recording(leaf))


def _track(leaf: TreeLeaf) -> TreeLeaf:
    """A floating array or number as an argument to differentiate. Any other leaf passes through."""
    if type(leaf) in (float, complex):
        leaf = np.asarray(leaf)
    if not is_floating(leaf):
        return leaf
    if type(leaf) is Tensor:
        return backward.argument(as_value(leaf))
    refuse_recording(leaf, owner := owner_of(leaf))
    leaf = borrow(leaf, owner)
    if leaf._guards is BORROWED:
        leaf = Tensor(owner.copy_in_order(leaf._data), owner)
    leaf._source = replay.Stored(leaf, free=True)  # the call holds its arguments
    return backward.argument(leaf)


def _as_tensor(output: TreeLeaf) -> TreeLeaf:
    if type(output) in (bool, int, float, complex):
        output = np.asarray(output)
    if type(output) is Tensor or adapter_of(output) is None or trees.is_key(output):
        return as_value(output)
    return join.enter(output)
