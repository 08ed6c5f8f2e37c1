"""`checkpoint`: a call that keeps its inputs, and runs again in backward.

The first run is recorded too, and its graph then dropped. That shows which tracked values the
function used, whether it was given them or closes over them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract import autocast
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeTypeError
from gradbridge.adapters._contract.portable import portable
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Function, Tree, TreeLeaf
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.graph import Entry, Ghost, Leaf, Node, OpNode, clock
from gradbridge.autodiff._engine.operands import snapshot
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._engine.transfer import TRANSFER
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._transforms import fingerprint
from gradbridge.autodiff._transforms.run import is_tracked, recording
from gradbridge.autodiff._writes.calls import as_value, run_inside

P = ParamSpec("P")
R = TypeVar("R")


def checkpoint(fn: Callable[P, R]) -> Callable[P, R]:
    """A function that keeps only its inputs for backward, which then runs `fn` again.

    Around each run of k steps of a loop of n, it holds n / k states and the graph of k steps. It
    nests, and what `fn` closes over gets its gradient. If `fn` gives other values the second time,
    backward raises. It works on copies of its arguments, so it must return what it changes.

    A GPU's kernel, another library's or a primitive may add in no fixed order. With one of those,
    the two runs need to agree only in the first half of their digits.

    Example:
        >>> @gb.checkpoint
        ... def ten_steps(u):
        ...     for _ in range(10):
        ...         u = 2 * u
        ...     return u
        >>> float(gb.grad(lambda u: ten_steps(ten_steps(u)))(1.0))
        1048576.0
    """

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return _Segment(fn, (args, kwargs)).forward()

    return portable(checkpointed, checkpoint, fn)


class _Segment:
    """One call, with what it takes to make it again."""

    def __init__(self, fn: Function, arguments: Tree) -> None:
        leaves, self._arguments = trees.flatten(arguments, opens_sparse=True)
        self._fn, self._leaves = fn, list(map(_kept, leaves))
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._modes, self._autocast = _modes.present(), autocast.current()
        self._repeats_exactly = True  # until the first run shows a node that need not
        self._first: list[fingerprint.Fingerprint] = []

    def forward(self) -> Tree:
        outputs, structure, self._made, self._sources = self._run()
        if structure.is_leaf() and outputs[0] is None:
            raise BridgeTypeError(
                f"{self._name} returned None, and its writes to its arguments do not leave a "
                "checkpoint. Return the new state, and assign it in the caller."
            )
        self._fingerprint = fingerprint.exact if self._repeats_exactly else fingerprint.approximate
        self._first = [self._fingerprint(outputs[i]) for i in self._made]
        sources = list(map(backward.standing_for, self._sources))
        # A node has one library and one device, and so each that occurs gets its own.
        groups: dict[object, list[int]] = {}
        for i in self._made:
            groups.setdefault((outputs[i]._adapter, outputs[i]._node.device), []).append(i)
        for group in groups.values():
            arrays, adapter = [outputs[i]._checked() for i in group], outputs[group[0]]._adapter
            pull = functools.partial(self._pull, group)
            attached = attach(self._name, sources, arrays, adapter, pull, nested=True)
            for i, tensor in zip(group, attached, strict=True):
                tensor._guards, outputs[i] = outputs[i]._guards, tensor
        return structure.unflatten(outputs)

    def _run(self) -> tuple[list[TreeLeaf], trees.Structure, list[int], list[Node]]:
        """The result's leaves and structure, which leaves it computed, and from which nodes."""

        def call(*leaves: TreeLeaf) -> Tree:
            args, kwargs = self._arguments.unflatten(leaves)
            return self._fn(*args, **kwargs)

        start = clock()
        leaves, structure = trees.flatten(
            run_inside(call, list(map(_kept, self._leaves)), reruns=True), opens_sparse=True
        )
        outputs = list(map(as_value, leaves))
        made = [i for i, x in enumerate(outputs) if is_tracked(x) and x._node.order > start]
        return outputs, structure, made, self._sources_of([outputs[i]._node for i in made], start)

    def _sources_of(self, roots: list[Node], start: int) -> list[Node]:
        """The nodes from before `start` that the roots were computed from, oldest first."""
        seen: set[Node | None] = {None}
        sources, stack = [], list[Any](roots)
        while stack:
            if (node := stack.pop()) in seen:
                continue
            seen.add(node)
            if node.order < start or type(node) is Leaf:
                sources.append(node)
            elif type(node) is Entry:
                raise BridgeRuntimeError(
                    f"{self._name} sends a gradient through the graph of {node.adapter.name}, "
                    "which gb.checkpoint cannot run again. Cross outside the checkpoint, or use "
                    "that library's own checkpoint."
                )
            else:
                stack += node.parents
                if self._repeats_exactly and not self._first and not _adds_in_order(node):
                    self._repeats_exactly = False
        return sorted(sources, key=lambda node: node.order)

    def _pull(
        self,
        group: list[int],
        grads: Sequence[Operand],
        ghosts: Sequence[Ghost | None],
        used: Sequence[Array] | None,
    ) -> list[Operand]:
        recorded = _modes.MODES.get().grad
        with autocast.entered(self._autocast), _modes.changed(**self._modes):
            outputs, _, made, sources = recording(self._run)
        again = (self._fingerprint(outputs[i]) for i in made)
        if (made, sources) != (self._made, self._sources) or not all(
            map(fingerprint.Fingerprint.matches, self._first, again)
        ):
            raise BridgeRuntimeError(
                f"{self._name} runs again for its gradient, and gave other values or used "
                "other Tensors than the first time. Pass in as arguments its random numbers, "
                "and whatever else changes between its forward and its backward."
            )
        ends = list(map(backward.standing_for, sources))
        roots = [outputs[i] for i in group]
        return backward.gradients(
            roots, grads, ends, retain_graph=False, create_graph=recorded, used=used
        )


def _adds_in_order(node: Node) -> bool:
    """NumPy's kernels do. Those of a GPU, of a library with threads or of a user may not."""
    if node.adapter is not NUMPY or not isinstance(node, OpNode):
        return node.adapter is NUMPY
    if node.plan.op.is_built_in or node.plan.op is TRANSFER:
        return True
    pull = (node.saved or {}).get("backward")  # a checkpoint inside this one knows for itself
    inner = getattr(getattr(pull, "func", None), "__self__", None)
    return isinstance(inner, _Segment) and inner._repeats_exactly


def _kept(leaf: TreeLeaf) -> TreeLeaf:
    """An argument as it is now, which neither the caller's writes nor the function's can reach."""
    return as_value(leaf) if type(leaf) is Tensor or trees.is_key(leaf) else snapshot(leaf)
