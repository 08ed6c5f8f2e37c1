"""One backward pass: running a node's rules, and fitting and summing the gradients."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from gradbridge.adapters._arrays.dtypes import KIND, NARROW
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine import findings
from gradbridge.autodiff._engine.fit import cast, dtype_of, fit, namespace_of
from gradbridge.autodiff._engine.graph import (
    Ghost,
    Leaf,
    Node,
    OpNode,
    Pick,
    Read,
    UnaryNode,
    Write,
    clock,
)
from gradbridge.autodiff._engine.places import WHOLE, Place
from gradbridge.autodiff._engine.replay import Replays
from gradbridge.autodiff._engine.saved import read, widened
from gradbridge.autodiff._engine.totals import Total
from gradbridge.autodiff._tensor import SCALARS, Operand, Tensor
from gradbridge.autodiff._writes.scope import CURRENT

_COMPLEX = frozenset(name for name, kind in KIND.items() if kind == "complex")
_ANYWHERE = contextlib.nullcontext()


def within(node: Any) -> Any:
    """A block that runs on the device and stream of a node or a recipe."""
    return _ANYWHERE if node.scope is None else node.scope()


class Patch(NamedTuple):
    """A gradient that is zero except at one place.

    A rule may return one, so that a loop over an array's rows does not fill a whole array per row.
    """

    place: Place
    values: Operand


class Pass:
    """Gradients on their way. They are raw arrays or, if the pass is itself recorded, Tensors.

    A gradient is *owned* if this pass allocated it and nobody else has seen it. Only those are
    written in place, and only those are handed out without a copy.
    """

    latest = 0  # the clock when the last pass began

    def __init__(self, *, retain_graph: bool, create_graph: bool) -> None:
        Pass.latest = clock()
        self.retain_graph, self.create_graph = retain_graph, create_graph
        self.wanted: set[Node] | None = None  # the only nodes that need gradients, if not all do
        self.lock = threading.RLock()  # for libraries that run backward on a thread per device
        self._grads: dict[Ghost, Any] = {}
        self._owned: set[Ghost] = set()
        self._replays = Replays()

    def add(self, target: Ghost, grad: Operand, owned: bool) -> None:
        """Add a gradient that fits its target."""
        held = self._grads.get(target)
        if type(held) is Total:
            held.add_everywhere(WHOLE, grad)
            return
        if held is not None:
            if self.create_graph:  # a recorded sum would not reuse memory
                grad, owned = held + grad, True
            elif target in self._owned:
                held += grad
                grad = held
            elif owned:
                grad += held
            else:
                grad, owned = held + grad, True
        self._grads[target] = grad
        if owned:
            self._owned.add(target)

    def take(self, target: Ghost) -> tuple[Any, bool]:
        """The summed gradient, or None, and whether it is owned."""
        grad = self._grads.pop(target, None)
        return (grad.value(), True) if type(grad) is Total else (grad, target in self._owned)

    def take_owned(self, target: Ghost) -> Array:
        """The summed gradient as a raw array that shares memory with nothing, or None."""
        grad, owned = self.take(target)
        if type(grad) is Tensor:
            grad, owned = grad._checked(), False
        if grad is None or owned or target.adapter.immutable:
            return grad
        return target.adapter.clone(grad)

    def handing_out(self, target: Ghost) -> Any:
        """The block in which to take a gradient for a caller, who may be on another stream."""
        return (
            _ANYWHERE if target.scope is None or target not in self._grads else self._here(target)
        )

    @contextlib.contextmanager
    def _here(self, target: Ghost) -> Iterator[None]:
        grad = self._grads[target]  # held until its own stream has waited for this one
        if type(grad) is Total:
            grad = self._grads[target] = grad.value()
            self._owned.add(target)
        scope: Any = target.adapter.scope(grad._data if type(grad) is Tensor else grad)
        if scope is not target.scope:
            self._owned.discard(target)  # memory belongs to the stream that made it, so copy it
        with scope():
            yield

    def run(self, nodes: Iterable[Node]) -> None:
        """Hand each node's gradient, which must be complete by its turn, on to its parents."""
        contextvars.copy_context().run(self._run, nodes)

    def _run(self, nodes: Iterable[Node]) -> None:
        CURRENT.set(None)  # a rule is no part of the call in which backward happens to run
        quick = not self.create_graph and self.wanted is None
        upcoming = iter(nodes)
        node = next(upcoming, None)
        while node is not None:
            if quick and type(node) is UnaryNode and node.saved is not None and node in self._grads:
                node = self._run_chain(node, upcoming)
                continue
            run = _RUNS.get(type(node), Pass._hand_on)
            if node.scope is None:
                run(self, node)
            else:
                with node.scope():
                    run(self, node)
            node = next(upcoming, None)

    def _run_chain(self, link: Any, upcoming: Iterator[Node]) -> Node | None:
        """Carry a gradient down consecutive UnaryNodes, and return the node that is next."""
        (grad, owned), pending, frees = self.take(link), self._grads, not self.retain_graph
        for node in upcoming:
            if listeners:
                findings.received(grad)
            if (rule := link.plan.slope).call is not None:
                slope = rule.function(*link.saved.values()) if rule.reads else rule.call({})
                if owned and slope is not None and type(slope) is not tuple:
                    grad *= slope
                else:
                    grad, owned = _times(grad, slope, link, owned), True
                if listeners:
                    findings.sent(link, grad)
                if frees and link.holds:
                    link.saved = None
            follows = node is link.operand and type(node) is UnaryNode and node.saved is not None
            if not follows or node in pending or grad.dtype is not node.dtype:
                self._send(link, link.operand, grad, owned)
                return node
            link = node
        self._grads[link] = grad
        (self._owned.add if owned else self._owned.discard)(link)
        self._differentiate(link)
        return None

    def _hand_on(self, node: Any) -> None:
        if type(node) is Leaf:
            if (grad := self.take_owned(node)) is not None:
                node.accumulate(grad)
        elif node.parents and node in self._grads:
            self.add(node.output if type(node) is Pick else node.parents[0], *self.take(node))

    def _differentiate(self, node: Any) -> None:
        plan, saved, parents = node.plan, node.saved, node.parents
        grad, owned = self.take(node) if node.outputs is None else (self._take_all(node), False)
        if grad is not None and saved is None:
            raise BridgeRuntimeError(
                f"An earlier backward freed what {plan.op.name} had saved. Pass retain_graph=True "
                "to that backward, or run the forward again."
            )
        if grad is not None:
            op, owned = plan.op, owned and len(plan.rules) == 1
            if node.guards or node.replays or self.create_graph:
                saved = read(node, saved, self._replays, as_tensors=self.create_graph)
            if op.wide and node.dtype_name in NARROW:
                (saved, grad), owned = widened(node, saved, grad), len(plan.rules) == 1
            if listeners:
                findings.received(grad)
                if not op.wide and node.dtype_name == "float16":
                    _announce_half(node, saved, grad)
            if self.wanted is not None:
                parents = [parent if parent in self.wanted else None for parent in parents]
            if op.joint is not None:
                given = {**saved, "grad": grad, "ghosts": tuple(parents), "node": node}
                grads = node.adapter.placed(op.joint.call)(given)
                for parent, each in zip(parents, grads, strict=True):
                    if parent is not None and each is not None:
                        self._send(node, parent, each, op.fresh)
            for index, rule in plan.rules:
                if (parent := parents[index]) is None:
                    continue
                if not rule.is_slope:
                    each = node.adapter.placed(rule.call)({**saved, "grad": grad, "ghost": parent})
                    self._send(node, parent, each, op.fresh)
                elif rule.call is None:
                    self._send(node, parent, grad, owned)
                else:
                    self._send(node, parent, _times(grad, rule.call(saved), node, owned), True)
        if (node.holds or node.result) and not self.retain_graph:
            node.release()

    def _take_all(self, node: Any) -> tuple[Any, ...] | None:
        grads = tuple(self.take(output)[0] for output in node.outputs)
        return grads if any(each is not None for each in grads) else None

    def _send(self, node: OpNode, parent: Node, grad: Operand, owned: bool) -> None:
        if grad is None:
            return
        if listeners:
            findings.sent(node, grad.values if type(grad) is Patch else grad)
        if type(grad) is Patch:
            self._add_at(node, parent, *grad)
            return
        if parent.scope is not None and parent.scope is not node.scope:
            self._send_across(node, parent, grad, owned)
            return
        if (
            parent.adapter is not node.adapter
            or parent.device != node.device
            or parent.shape != grad.shape
            or parent.dtype is not grad.dtype
        ):
            grad, owned = fit(grad, owned, node, parent)
        self.add(parent, grad, owned)

    def _send_across(self, node: OpNode, parent: Any, grad: Operand, owned: bool) -> None:
        """A gradient is summed on its own node's device and stream, in memory of that stream."""
        with parent.scope():
            fitted, owned = fit(grad, owned, node, parent)
            if fitted is grad and type(grad) is not Tensor:
                fitted, owned = parent.adapter.clone(grad), True
            self.add(parent, fitted, owned)

    def _wants(self, node: Node | None) -> bool:
        return node is not None and (self.wanted is None or node in self.wanted)

    def _total(self, target: Node, like: Operand) -> Total:
        """The target's gradient so far, in a form that can be changed in place."""
        held = self._grads.get(target)
        if type(held) is Total:
            return held
        if held is None:
            total = Total.empty(target, like, recorded=self.create_graph)
        else:
            node = held._node if type(held) is Tensor else None
            array = target.adapter.values(self.take_owned(target))  # a scalar becomes an array
            total = Total(target, array, node, recorded=self.create_graph)
        self._grads[target] = total
        return total

    def _add_at(self, node: Node, parent: Node, place: Place, grad: Operand) -> None:
        if parent.scope is None or parent.scope is node.scope:
            self._total(parent, grad).add(place, grad)
        else:
            with parent.scope():
                self._total(parent, grad).add(place, grad)

    def _undo_read(self, node: Any) -> None:
        grad, parent = self.take(node)[0], node.parents[0]
        if grad is not None and (self.wanted is None or parent in self.wanted):
            self._add_at(node, parent, node.place, grad)

    def _undo_write(self, node: Any) -> None:
        """The place's gradient goes to the values, and the rest, uncopied, to what was there."""
        if node not in self._grads:
            return
        total, (before, values) = self._total(node, None), node.parents
        del self._grads[node]
        if self._wants(values) and (grad := total.extract(node.place)) is not None:
            self._send_unchanged(node, values, grad)
        if not self._wants(before):
            return
        if not node.adds:
            total.clear(node.place)
        if type(before) is Write and before not in self._grads and before.scope is node.scope:
            self._grads[before] = total
        elif total.is_reached():
            self._send_unchanged(node, before, total.value())

    def _send_unchanged(self, node: Any, parent: Node, grad: Operand) -> None:
        """Send an owned gradient that fits."""
        if parent.scope is None or parent.scope is node.scope:
            self.add(parent, grad, True)
        else:
            with parent.scope():
                raw = type(grad) is not Tensor
                self.add(parent, parent.adapter.clone(grad) if raw else grad, True)


_RUNS: dict[type, Callable[[Pass, Any], None]] = {
    OpNode: Pass._differentiate,
    UnaryNode: Pass._differentiate,
    Read: Pass._undo_read,
    Write: Pass._undo_write,
}


def _times(grad: Operand, slope: Operand, node: OpNode, owned: bool) -> Operand:
    """The gradient times a slope, in a buffer that the pass owns: its own, if it may."""
    if slope is None:  # zero, even where the gradient is not finite
        return namespace_of(grad).zeros_like(grad)
    if type(slope) is tuple:
        for factor in slope:
            grad, owned = _times(grad, factor, node, owned), True
        return grad
    if node.dtype_name in _COMPLEX:
        if type(slope) in SCALARS:
            slope = slope.conjugate()
        elif dtype_of(slope) in _COMPLEX:
            slope = namespace_of(slope).conj(slope)
    if not owned or type(grad) is Tensor:
        return grad * slope
    grad *= slope
    return grad


def _announce_half(node: OpNode, saved: dict[str, Any], grad: Operand) -> None:
    """Redo half-precision rules in float32, only so that a trace can tell what they lose."""
    wide, grad = widened(node, saved, grad)
    for index, rule in node.plan.rules if node.plan.arrays else ():
        if rule.is_slope:
            exact = _times(grad, rule.call(wide) if rule.call else 1, node, False)
        else:
            exact = rule.call({**wide, "grad": grad, "ghost": node.parents[index]})
        if exact is not None and type(exact) is not Patch:
            findings.rounded(node, exact, cast(exact, "float16"))
