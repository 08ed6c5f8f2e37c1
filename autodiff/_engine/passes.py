"""One backward pass: running each node's rules, and keeping NaN out of what the result leaves out.

Masks that follow the unused elements would double the cost of a pass, and only matter where a slope
is not finite. So a pass runs without them, and keeps a `Journal` from the first node that leaves an
element out. If a gradient has a NaN when it is about to leave the pass, the journal's nodes run
again with the masks of `usage.py`.
"""

import contextlib
import contextvars
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.events import listeners
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine import findings
from gradbridge.autodiff._engine.accumulator import Accumulator
from gradbridge.autodiff._engine.fit import fit
from gradbridge.autodiff._engine.generic import cast
from gradbridge.autodiff._engine.graph import Ghost, Leaf, Node, OpNode, Read, UnaryNode
from gradbridge.autodiff._engine.journal import Journal, Seed
from gradbridge.autodiff._engine.op import Op
from gradbridge.autodiff._engine.record import record
from gradbridge.autodiff._engine.replay import Replays
from gradbridge.autodiff._engine.rules import run_rules, times_slope
from gradbridge.autodiff._engine.saved import Saved, read, widened
from gradbridge.autodiff._engine.sums import ROUTES, Patch, Sums, within
from gradbridge.autodiff._engine.usage import Marks, has_nan, is_captured, zero_unused
from gradbridge.autodiff._modes import MODES, Modes
from gradbridge.autodiff._tensor import Result, Tensor, data_of
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.scope import CURRENT

RULE_MODES = Modes(grad=False), Modes(grad=True)  # by whether the pass is itself recorded
_SCOPE = operator.attrgetter("scope")


class Pass(Sums):
    """One backward pass. Seed it with `add`, `run` it, and `take` results inside `handing_out`.

    It is in one of three states. At first it has neither a journal nor marks. From the first node
    that leaves an element out, it has a journal. After a NaN, it has marks in place of the journal.
    """

    def __init__(self, *, retain_graph: bool, create_graph: bool) -> None:
        Sums.__init__(self, create_graph=create_graph)
        self.retain_graph = retain_graph
        self.lock = threading.RLock()  # for libraries that run backward on a thread per device
        self._replays = Replays()
        self._journal: Journal | None = None
        self._marks: Marks | None = None
        self._results: dict[Node, list[Result]] = {}  # of the rules that must not run twice
        # For second derivatives; see `_with_masks`. `_masks` collects the mask of each gradient, by
        # op and operand. `_unused` has the masks of the recorded pass that this one differentiates.
        self._masks: dict[tuple[Node, int], Array] | None = None
        self._unused: dict[Node, Array] = {}

    def add(
        self, target: Ghost, grad: Operand, owned: bool, used: Callable[[], Array] | None = None
    ) -> None:
        """Add a gradient that fits its target. `used` gives a mask, if only some elements count."""
        if used is not None and self._journal is self._marks is None:
            self._begin_journal(target, ())
        if self._marks is not None:
            self._marks.start(target, grad, used and used())
        elif self._journal is not None:
            self._journal.seeds.append(Seed(target, grad, used))
            owned = False
        self._add(target, grad, owned)

    def handing_out(self, target: Ghost) -> contextlib.AbstractContextManager[None]:
        """The block in which to take a gradient for a caller, who may be on another stream."""
        if target not in self._grads:
            return NOTHING
        if self._journal is not None:
            self._rerun_if_nan(target, None)
            if self._journal is not None and self._journal.products:
                with within(target):
                    self._grads[target] = self._with_masks(self.take(target)[0], self._journal)
        return NOTHING if target.scope is None else self._on_callers_stream(target)

    @contextlib.contextmanager
    def _on_callers_stream(self, target: Ghost) -> Iterator[None]:
        grad = self._grads[target]  # held until its own stream has waited for this one
        if type(grad) is Accumulator:
            grad = self._grads[target] = grad.value()
            self._owned.add(target)
        scope: Any = target.adapter.scope(data_of(grad))
        if scope is not target.scope:
            self._owned.discard(target)  # memory belongs to the stream that made it, so copy it
        with scope():
            yield

    def run(self, nodes: Sequence[Node]) -> None:
        """Hand each node's gradient, which must be complete by its turn, on to its parents.

        Call it in a context of its own, as `join.running` does.
        """
        CURRENT.set(None)  # a rule is no part of the call in which backward happens to run
        if self._journal is not None:
            self._journal.nodes += nodes
        # Entering a GPU's scope costs more than a kernel's launch, so neighbours share one.
        for scope, group in itertools.groupby(nodes, _SCOPE):
            if scope is None:
                self._run_group(group, nodes)
            else:
                with scope():
                    self._run_group(group, nodes)

    def _run_group(self, upcoming: Iterator[Node], nodes: Sequence[Node]) -> None:
        """Run nodes that share a GPU's scope. `nodes` has all of this run, for a new journal."""
        may_chain = not self.create_graph and self.wanted is None
        node: Any = next(upcoming, None)  # its class is tested by `is`, which mypy cannot follow
        while node is not None:
            kind = type(node)
            if kind is UnaryNode:
                if may_chain and node.saved is not None and node in self._grads and not self._marks:
                    node = self._run_chain(node, upcoming)
                    continue
            elif self._journal is not None:
                if kind is Leaf or (
                    kind is OpNode and node.plan.is_foreign and _needs_nan_check(node)
                ):
                    for target in (kind is OpNode and node.outputs) or [node]:
                        self._rerun_if_nan(target, node)
            elif (
                (node.plan.op if kind is OpNode else kind).leaves_out
                and self._marks is None
                and _leaves_out_computed_elements(node)
            ):
                self._begin_journal(node, nodes)
            step = _STEPS.get(kind, Pass._hand_on) if self._marks is None else Pass._step_with_marks
            step(self, node)
            node = next(upcoming, None)

    def _run_chain(self, link: Any, upcoming: Iterator[Node]) -> Node | None:
        """Carry a gradient down consecutive UnaryNodes, and return the node that is next."""
        (grad, owned), pending, frees = self.take(link), self._grads, not self.retain_graph
        journal = self._journal
        for node in upcoming:
            if listeners:
                findings.received(grad)
            if (rule := link.plan.slope).call is not None:
                slope = rule.function(*link.saved.values()) if rule.reads else rule.call({})
                if owned and slope is not None and type(slope) is not tuple:
                    grad *= slope
                else:
                    grad, owned = times_slope(grad, slope, link, owned), True
                if listeners:
                    findings.sent(link, grad)
                if frees and link.holds:
                    if journal is not None:
                        journal.saved[link] = link.saved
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

    def _accumulate(self, leaf: Leaf) -> None:
        if (grad := self.take_owned(leaf)) is not None:
            leaf.accumulate(grad)

    def _differentiate(self, node: Any) -> None:
        """Run an OpNode's rules, send each parent its gradient, and free what the node saved."""
        plan, saved, parents, journal = node.plan, node.saved, node.parents, self._journal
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
            if self._marks is not None:
                self._send_used(node, saved, grad, parents)
            elif op.joint is not None:
                grads = run_rules(node, saved, grad, parents)
                if journal is not None and op.runs_once:
                    journal.results[node] = grads
                for parent, each in zip(parents, grads, strict=True):
                    if each is not None:
                        self._send(node, parent, each, op.fresh)
            else:
                for index, rule in plan.rules:
                    if (parent := parents[index]) is None:
                        continue
                    if not rule.is_slope:
                        given = {**saved, "grad": grad, "ghost": parent, "used": None}
                        each, fresh = node.adapter.placed(rule.call)(given), op.fresh
                    elif rule.call is None:
                        each, fresh = grad, owned
                    else:
                        each, fresh = times_slope(grad, rule.call(saved), node, owned), True
                    if journal and type(each) is Tensor and plan.is_masked and each is not grad:
                        journal.products[each._known_node] = node, index
                    self._send(node, parent, each, fresh)
        if (node.holds or node.result) and not self.retain_graph:
            if journal is not None:
                journal.keep(node)
            node.release()

    def _take_all(self, node: OpNode) -> tuple[Result, ...] | None:
        """The gradient of each of the node's outputs, or None if no output has one."""
        grads = tuple(self.take(output)[0] for output in node.outputs or ())
        return grads if any(each is not None for each in grads) else None

    def _send(self, node: OpNode, parent: Node, grad: Tensor | Array, owned: bool) -> None:
        """Fit what a rule of `node` returned to its `parent`, and add it to the parent's sum."""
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
            or parent.adapter.computes_in_numpy
            or parent.shape != grad.shape
            or parent.dtype is not grad.dtype
        ):
            grad, owned = fit(grad, owned, node, parent)
        self._add(parent, grad, owned)

    def _send_across(self, node: OpNode, parent: Any, grad: Operand, owned: bool) -> None:
        """As `_send`, to a parent on another device or stream, whose memory the sum must use."""
        with parent.scope():
            fitted, owned = fit(grad, owned, node, parent)
            if fitted is grad and type(grad) is not Tensor:
                fitted, owned = parent.adapter.clone(grad), True
            self._add(parent, fitted, owned)

    # Running again, with masks

    def use_masks(self, upto: Node | None = None) -> Marks:
        """Go on with marks, after running again the journal's nodes that come before `upto`."""
        if self._marks is not None:
            return self._marks
        journal = self._journal or self._new_journal()
        self._journal, self._marks = None, Marks(self.wanted)
        self._grads.clear()
        self._owned.clear()
        self._replays, self._results = Replays(), journal.results
        waiting = (Seed(target, grad, None) for target, grad in journal.waiting.items())
        done = itertools.takewhile(lambda node: node is not upto, journal.nodes)

        def again() -> None:
            MODES.set(RULE_MODES[self.create_graph])
            for target, grad, used in (*waiting, *journal.seeds):
                with within(target):
                    self.add(target, self._as_this_pass_takes(grad), False, used)
            self.run([node for node in done if type(node) is not Leaf])

        with journal.unfreed(), np.errstate(all="ignore"):
            contextvars.copy_context().run(again)
        return self._marks

    def _new_journal(self) -> Journal:
        for target, grad in self._grads.items():
            if type(grad) is Accumulator:
                self._grads[target] = grad.value()
                self._owned.add(target)
        journal = Journal(self._grads.copy(), self._owned)
        self._owned = set()
        return journal

    def _begin_journal(self, at: Ghost, nodes: Sequence[Node]) -> None:
        if listeners or is_captured(at):  # a trace would report the first run's NaNs
            self.use_masks()
        else:
            self._journal = self._new_journal()
            self._journal.nodes += nodes

    def _rerun_if_nan(self, target: Ghost, upto: Node | None) -> None:
        """If the target's gradient has a NaN, run the journal again with masks, up to `upto`.

        This is called before a gradient leaves the pass, for a leaf, a caller or foreign code.
        """
        if (journal := self._journal) is None or (grad := self._grads.get(target)) is None:
            return
        if grad is journal.waiting.get(target):  # nothing was added since the journal began
            if target in journal.owned:
                self._owned.add(target)
            return
        array = grad.array if type(grad) is Accumulator else grad
        if target.scope is None:
            suspect = has_nan(array)
        else:
            with target.scope():
                suspect = has_nan(array)
        if suspect:
            self.use_masks(upto)

    def _as_this_pass_takes(self, grad: Operand) -> Result:
        """A gradient from the journal as a raw array, unless this pass is itself recorded."""
        return grad._checked() if type(grad) is Tensor and not self.create_graph else grad

    def _step_with_marks(self, node: Node) -> None:
        marks = self.use_masks()
        if node in self._unused and node in self._grads:
            used = self._unused.pop(node)
            grad = self._grads[node] = zero_unused(self.take(node)[0], used)
            marks.start(node, grad, marks.used(node) & used)
        if not isinstance(node, OpNode):
            marks.route(node)
        elif node.plan.op is _GRADIENT and node.saved:
            self._unused |= node.saved["masks"]()
        _STEPS.get(type(node), Pass._hand_on)(self, node)

    def _send_used(
        self, node: OpNode, saved: Saved, grad: Operand, parents: Sequence[Node | None]
    ) -> None:
        """Run a node's rules with marks, so that only the used elements send a gradient."""
        found = self.use_masks().through_rules(node, saved, grad, parents, self._rules_or_results)
        for index, (parent, each) in enumerate(zip(parents, found, strict=True)):
            if parent is not None and each is not None:
                self._send(node, parent, each.grad, False)
                if self._masks is not None:
                    self._masks[node, index] = each.used

    def _rules_or_results(self, node: OpNode, *args: Any) -> list[Result]:
        if node in self._results:
            return list(map(self._as_this_pass_takes, self._results[node]))
        return run_rules(node, *args)

    def _with_masks(self, grad: Tensor, journal: Journal) -> Tensor:
        """Put a node on a recorded gradient, which tells a later pass what this one left out.

        A slope may be finite where its own derivative is not, as that of `x ** 1.5` is at 0. Then
        only the second derivative meets a NaN, and needs the masks of the first.
        """
        static = {"masks": functools.partial(_masks_of_products, journal, self.wanted)}
        data, adapter = grad._data, grad._adapter
        return record(_GRADIENT, (grad,), static, data, adapter, grad._guards, RULE_MODES[True])


_STEPS: dict[type, Callable[[Pass, Any], None]] = ROUTES | {
    OpNode: Pass._differentiate,
    UnaryNode: Pass._differentiate,
    Leaf: Pass._accumulate,
}


def _leaves_out_computed_elements(node: Any) -> bool:
    """Whether a node that can leave elements out does so, and of a value that some op computed.

    A leaf has no slope that could be NaN, and a view of a whole array leaves nothing out.
    """
    for parent in node.parents:
        if parent is not None and parent.parents:
            break
    else:
        return False
    if type(node) is Read:
        is_view = not node.place.gathers and node.place.window is None
    else:
        is_view = type(node) is OpNode and node.plan.op.view
    return not is_view or math.prod(node.shape) < math.prod(parent.shape)  # unlike x[:, None]


def _needs_nan_check(node: OpNode) -> bool:
    """Whether to look for NaN before a user's or another library's rule, which may raise at one.

    On a GPU the look waits for the device, so there it is done only for a rule that cannot rerun.
    """
    return node.scope is None or node.plan.op.runs_once


def _unchanged(xp: Namespace, x: Array, /, masks: object) -> Array:
    return x


_GRADIENT = Op("gradient", _unchanged, {"x": lambda grad, masks: grad}, sparsity="selection")
_GRADIENT.is_built_in = True


def _masks_of_products(journal: Journal, wanted: set[Node] | None) -> dict[Node, Array]:
    """Run a recorded pass's journal again, for the mask that each of its products would have."""
    again = Pass(retain_graph=True, create_graph=False)
    masks: dict[tuple[Node, int], Array] = {}
    again.wanted, again._journal, again._masks = wanted, journal, masks
    again.use_masks()
    return {node: masks[key] for node, key in journal.products.items() if node and key in masks}


def _announce_half(node: OpNode, saved: Saved, grad: Operand) -> None:
    """Redo half-precision rules in float32, only so that a trace can tell what they lose."""
    if node.plan.arrays and node.plan.rules:
        for exact in run_rules(node, *widened(node, saved, grad), node.parents):
            if exact is not None and type(exact) is not Patch:
                findings.rounded(node, exact, cast(exact, "float16"))
