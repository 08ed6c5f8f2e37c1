"""`checkpoint`: a call that keeps its inputs, and runs again in backward.

The first run is recorded too, and its graph then dropped. That shows which tracked values the
function used, whether it was given them or closes over them.

The second run must record the same graph. So it sees the function's state as a `Snapshot` took it
at the call. State that no snapshot reaches, such as a file or the clock, shows only if the outputs'
fingerprints differ.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._contract import autocast
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeTypeError
from gradbridge.adapters._contract.portable import portable
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Array, Function, Tree, TreeLeaf
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.graph import Entry, Ghost, Leaf, Node, OpNode, clock
from gradbridge.autodiff._engine.operands import snapshot
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._engine.transfer import TRANSFER
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor, is_tracked
from gradbridge.autodiff._transforms import fingerprint, global_random
from gradbridge.autodiff._transforms.run import recording
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import as_value, run_inside

P = ParamSpec("P")
R = TypeVar("R")


def checkpoint(fn: Callable[P, R]) -> Callable[P, R]:
    """Make a function that keeps only its inputs for backward, which then runs `fn` again.

    Around each run of k steps of a loop of n, it holds n / k states and the graph of k steps.
    Checkpoints nest, and what `fn` closes over gets its gradient. `fn` works on copies of its
    arguments, so it must return what it changes.

    The second run sees the closure, globals, attributes and random generators of `fn` as they were
    at the call. To notice a change, each call takes a checksum of the plain arrays among those.

    Args:
        fn: A function of trees, which returns a tree.

    Raises:
        BridgeTypeError: `fn` returns None, or writes to a Tensor that it closes over.
        BridgeRuntimeError: A gradient's path crosses torch's graph inside `fn`. In backward: `fn`
            gives other values than the first time, or it can reach a large plain array that has
            been written since the call.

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


class _Result(NamedTuple):
    """What one run of a checkpointed function returned."""

    outputs: list[TreeLeaf]
    structure: trees.Structure
    computed: list[int]  # the positions of the tracked outputs that this run recorded
    sources: list[Node]  # the nodes from before the run on which those depend, oldest first


class _Segment:
    """One call of a checkpointed function, with all that backward needs to repeat it."""

    def __init__(self, fn: Function, arguments: Tree) -> None:
        leaves, self._arguments = trees.flatten(arguments, opens_sparse=True)
        self._fn, self._leaves = fn, list(map(_private, leaves))
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._modes, self._autocast = _modes.present(), autocast.current()
        self._repeats_exactly = True  # until the first run records an op that need not
        self._fingerprints: list[fingerprint.Fingerprint] = []  # of the first run's outputs

    def forward(self) -> Tree:
        self._state = Snapshot([self._fn, *filter(_is_object, self._leaves)])
        random_state = global_random.state()
        outputs, structure, self._computed, self._sources = self._run(self._state.roots)
        self._random_state = None if global_random.state() == random_state else random_state
        if structure.is_leaf() and outputs[0] is None:
            raise BridgeTypeError(
                f"{self._name} returned None, and its writes to its arguments do not leave a "
                "checkpoint. Return the new state, and assign it in the caller."
            )
        self._fingerprint = fingerprint.exact if self._repeats_exactly else fingerprint.approximate
        self._fingerprints = [self._fingerprint(outputs[i]) for i in self._computed]
        sources = list(map(backward.placeholder_at, self._sources))
        # A node has one library and one device, so the outputs are grouped by those.
        groups: dict[object, list[int]] = {}
        for i in self._computed:
            groups.setdefault((outputs[i]._adapter, outputs[i]._node.device), []).append(i)
        for group in groups.values():
            arrays, adapter = [outputs[i]._checked() for i in group], outputs[group[0]]._adapter
            pull = functools.partial(self._pull, group)
            attached = attach(self._name, sources, arrays, adapter, pull, nested=True)
            for i, tensor in zip(group, attached, strict=True):
                tensor._guards, outputs[i] = outputs[i]._guards, tensor
        return structure.unflatten(outputs)

    def _run(self, roots: Sequence[TreeLeaf]) -> _Result:
        """Run the function. `roots` has the function, and then its arguments that are objects."""
        fn, *objects = roots
        leaves = [objects.pop(0) if _is_object(x) else _private(x) for x in self._leaves]

        def call(*leaves: TreeLeaf) -> Tree:
            args, kwargs = self._arguments.unflatten(leaves)
            return fn(*args, **kwargs)

        start = clock()
        leaves, structure = trees.flatten(run_inside(call, leaves, reruns=True), opens_sparse=True)
        outputs = list(map(as_value, leaves))
        computed = [i for i, x in enumerate(outputs) if is_tracked(x) and x._node.order > start]
        sources = self._sources_of([outputs[i]._node for i in computed], start)
        return _Result(outputs, structure, computed, sources)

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
                if self._repeats_exactly and not self._fingerprints and not _adds_in_order(node):
                    self._repeats_exactly = False
        return sorted(sources, key=lambda node: node.order)

    def _pull(
        self,
        group: list[int],
        grads: Sequence[Operand],
        ghosts: Sequence[Ghost | None],
        used: Sequence[Array] | None,
    ) -> list[Result]:
        recorded = _modes.MODES.get().grad
        with (
            autocast.entered(self._autocast),
            _modes.changed(**self._modes),
            global_random.rewound_to(self._random_state),
        ):
            outputs, _, computed, sources = recording(self._state.replay, self._run, self._name)
        again = (self._fingerprint(outputs[i]) for i in computed)
        if (computed, sources) != (self._computed, self._sources) or not all(
            map(fingerprint.Fingerprint.matches, self._fingerprints, again)
        ):
            raise BridgeRuntimeError(
                f"{self._name} runs again for its gradient, and gave other values or used "
                "other Tensors than the first time. Pass in as arguments its random numbers, "
                "and whatever else changes between its forward and its backward."
            )
        ends = list(map(backward.placeholder_at, sources))
        roots = [outputs[i] for i in group]
        return backward.gradients(
            roots, grads, ends, retain_graph=False, create_graph=recorded, used=used
        )


def _adds_in_order(node: Node) -> bool:
    """Whether the node's op adds in a fixed order, and so gives the same bits in every run.

    NumPy's kernels do. Those of a GPU, of a library with threads or of a user may not.
    """
    if node.adapter is not NUMPY or not isinstance(node, OpNode):
        return node.adapter is NUMPY
    if node.plan.op.is_built_in or node.plan.op is TRANSFER:
        return True
    pull = (node.saved or {}).get("backward")  # a checkpoint inside this one knows for itself
    inner = getattr(getattr(pull, "func", None), "__self__", None)
    return isinstance(inner, _Segment) and inner._repeats_exactly


def _is_object(leaf: TreeLeaf) -> bool:
    """Whether an argument is passed as it is, and so may hold state that changes."""
    return not (type(leaf) is Tensor or type(leaf) in SCALARS or adapter_of(leaf))


def _private(leaf: TreeLeaf) -> TreeLeaf:
    """An argument as it is now, which neither the caller's writes nor the function's can reach."""
    return as_value(leaf) if type(leaf) is Tensor or trees.is_key(leaf) else snapshot(leaf)
