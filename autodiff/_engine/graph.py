"""The graph. A result owns its node and a node its parents, so graphs die by reference count."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import holding, shared_lock
from gradbridge.adapters._contract.kernels import Guard
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.op import Plan
from gradbridge.autodiff._engine.places import Place

clock = itertools.count().__next__  # a counter, which orders nodes, Tensors and writes by age
_accumulating = shared_lock()


class Ghost:
    """An array without its data: all that a gradient needs to be made to fit it."""

    __slots__ = ("adapter", "device", "dtype", "dtype_name", "scope", "shape")

    def __init__(self, data: Array, adapter: Adapter) -> None:
        self.adapter = adapter
        self.shape: tuple[int, ...] = adapter.shape_of(data)
        self.dtype = adapter.native_dtype_of(data)
        self.dtype_name = adapter.dtype_of(data)
        self.device = device = adapter.device_of(data)
        # On a GPU, calling this gives a block that restores the array's device and stream.
        self.scope = None if device == "cpu" else adapter.scope(data)

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Node(Ghost):
    """A tracked value's place in the graph. A plain Node is an argument of a transform."""

    __slots__ = ("__weakref__", "order", "parents", "token")

    holds = False  # it has saved values that are worth freeing
    leaves_out = False  # it may use only some elements of a parent. An OpNode asks its op.

    def __init__(
        self, data: Array, adapter: Adapter, parents: Sequence["Node | None"] = ()
    ) -> None:
        Ghost.__init__(self, data, adapter)
        self.parents = parents  # None for each operand that gets no gradient
        self.order = clock()  # parents come before their children
        self.token: Any = None  # gives the tensor that represents this node in torch's graph


class Leaf(Node):
    """A Tensor that the user asked gradients for."""

    __slots__ = ("grad",)

    def __init__(self, data: Array, adapter: Adapter) -> None:
        super().__init__(data, adapter)
        self.grad: Array = None
        _live_leaves.add(self)

    @holding(_accumulating)
    def accumulate(self, grad: Array) -> None:
        # Not in place: the user may hold the earlier array.
        total = grad if self.grad is None else self.adapter.add(self.grad, grad)
        self.grad = self.adapter.values(total)


class Entry(Node):
    """An array that came from a library's own graph, which continues its backward pass."""

    __slots__ = ()

    def __init__(self, data: Array, adapter: Adapter) -> None:
        super().__init__(data, adapter)
        _live_leaves.add(self)


_live_leaves: weakref.WeakSet[Leaf | Entry] = weakref.WeakSet()


def any_leaves() -> bool:
    """Whether a Leaf or an Entry is alive. If not, only a running transform tracks anything."""
    return bool(_live_leaves)


class OpNode(Node):
    """One call of an op, with what its rules will read."""

    __slots__ = ("guards", "holds", "line", "outputs", "plan", "replays", "result", "saved")

    line: str | None  # for a transfer under `gb.trace`, the user's line that made it

    def __init__(
        self, data: Array, adapter: Adapter, parents: Sequence[Node | None], plan: Plan
    ) -> None:
        Ghost.__init__(self, data, adapter)  # Node's constructor is inlined, to save a call
        self.parents, self.order, self.token, self.plan = parents, clock(), None, plan
        self.saved: dict[str, Any] | None = {}  # by the rules' names; None once backward freed it
        self.holds = False
        self.guards: tuple[Guard, ...] = ()
        self.replays: tuple[Any, ...] = ()  # the recipes among the saved values
        # Set only for a call with several outputs, each of which has an OutputNode.
        self.outputs: tuple[Ghost, ...] | None = None
        self.result: Any = None  # a weak reference to the resulting Tensor, if that has a recipe

    def release(self) -> None:
        """Free the saved values, once backward has used them."""
        if self.holds:
            self.saved, self.guards, self.replays = None, (), ()
        if self.result is not None and (tensor := self.result()) is not None:
            tensor._source = None  # a loss that is kept must not pin its ancestors


class UnaryNode(OpNode):
    """The commonest call: elementwise, on one float32 or float64 Tensor and Python numbers.

    Its result has the operand's shape, dtype and device, and its one rule is a slope. So forward
    and backward skip nearly all of their bookkeeping. Code for an OpNode also takes a UnaryNode.
    """

    __slots__ = ("operand",)

    guards, replays, outputs, result = (), (), None, None

    operand: Node

    @property
    def parents(self) -> Sequence[Node | None]:  # type: ignore[override]
        return (None, self.operand) if self.plan.rules[0][0] else (self.operand, None)

    def release(self) -> None:
        if self.holds:
            self.saved = None


class Read(Node):
    """Indexing: the elements at a `Place` in the parent."""

    __slots__ = ("place",)

    leaves_out = True

    def __init__(self, data: Array, whole: Node, place: Place) -> None:
        if data.dtype is whole.dtype and whole.scope is None:  # the short way, as for a UnaryNode
            self.adapter, self.device, self.scope = whole.adapter, whole.device, None
            self.shape, self.dtype, self.dtype_name = data.shape, whole.dtype, whole.dtype_name
        else:
            Ghost.__init__(self, data, whole.adapter)
        self.parents, self.order, self.token, self.place = (whole,), clock(), None, place


class Write(Node):
    """Assignment: `before[place] = values`, or `+=` if it `adds`.

    The parents are `before` and `values`, and either is None if untracked. `values` has the shape
    and dtype of the place. Unless the write adds, the place names no element twice.
    """

    __slots__ = ("adds", "place")

    leaves_out = True

    def __init__(
        self, whole: Ghost, before: Node | None, values: Node | None, place: Place, *, adds: bool
    ) -> None:
        self.adapter, self.device, self.scope = whole.adapter, whole.device, whole.scope
        self.shape, self.dtype, self.dtype_name = whole.shape, whole.dtype, whole.dtype_name
        self.parents, self.order, self.token = (before, values), clock(), None
        self.place, self.adds = place, adds


class OutputNode(Node):
    """One output of an op that has several. Its gradient waits under `output` for the op's node."""

    __slots__ = ("output",)

    def __init__(self, data: Array, call: OpNode, output: Ghost) -> None:
        super().__init__(data, output.adapter, (call,))
        self.output = output
