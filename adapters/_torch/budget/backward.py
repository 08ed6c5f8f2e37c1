"""The backward of a measured step: when each saved tensor is read, and what each node allocates."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget import profiles, techniques
from gradbridge.adapters._torch.budget.ledger import total_bytes
from gradbridge.adapters._torch.budget.records import CallRecord, SaveRecord, StepRecord
from gradbridge.adapters._torch.budget.rerun import Rerun, SavedSlot

Gradients = Sequence[torch.Tensor | None]

# Under any dispatch mode, torch takes other formulas for these nodes, which can round differently.
# So they run unobserved, and are assumed to make a few tensors of their gradient's size.
_UNOBSERVED = "Prod", "Cumprod", "MaskedFillBackward1", "IndexFillBackward1", "Linalg"
_TEMPORARIES = 3


class MeasuredBackward:
    """Hooks into a step's graph, and calls `report` at the end of each backward through it."""

    def __init__(
        self,
        record: StepRecord,
        packing: techniques.PackingOptions,
        budget: int,
        report: Callable[[profiles.Measurement], None],
    ) -> None:
        self._record, self._ledger = record, record.ledger
        self._packing, self._budget, self._report = packing, budget, report
        self._task = -1  # torch's id of the backward that is running
        self._reading: list[SaveRecord] = []  # what the running node has unpacked
        self._last_read = 0  # the tick at which that node unpacked its last tensor
        # The estimated bytes of that node's temporaries, if the ledger cannot see its ops.
        self._hidden_bytes: int | None = None
        self._usage_after_forward: tuple[int, int] | None = None

    def attach(self, outputs: list[torch.Tensor], first_node: int) -> None:
        """Put a hook on each node that the forward has made, from number `first_node` on."""
        self._ledger.advance()
        self._usage_after_forward = self._ledger.meter.usage()
        nodes = list({each.grad_fn for each in outputs} - {None})
        seen, on_leaves = set(nodes), []
        for node in nodes:
            if isinstance(node, private.AccumulateGrad):  # which may outlive the step
                hook = functools.partial(_before_leaf, weakref.ref(self))
                on_leaves.append(node.register_prehook(hook))
            elif private.sequence_number(node) >= first_node:
                node.register_prehook(functools.partial(self._before_node, node.name()))
                parents = {parent for parent, _ in node.next_functions} - {None}
                nodes += parents - seen
                seen |= parents
        weakref.finalize(self, _remove_all, on_leaves)

    @private.never_compiled
    def _before_node(self, name: str, gradients: Gradients) -> None:
        ledger, task = self._ledger, private.current_graph_task_id()
        if self._task != task:
            self._begin(task)
        self._end_node()
        ledger.where = f"backward ({name})"
        ledger.count_gathered_weights()
        given = {ledger.follow(each, new=True) for each in gradients if each is not None}
        if name.startswith(_UNOBSERVED):
            self._hidden_bytes = _TEMPORARIES * total_bytes(given)
            return
        self._hidden_bytes = 0 if name.startswith("CompiledFunction") else None
        if ledger not in private.modes():
            private.push_mode(ledger)  # torch's engine restores the thread's modes after each node

    def _begin(self, task: int) -> None:
        self._task = task
        private.queue_callback(self._end)
        now, then = self._ledger.meter.usage(), self._usage_after_forward
        if now is not None and then is not None:  # leave out what was allocated since forward
            self._ledger.baseline += max(now[0] - then[0], 0)
            self._usage_after_forward = None

    def _end_node(self) -> None:
        """Kernels that no mode sees are assumed to need as much again as they read."""
        read = total_bytes({save.lifetime for save in self._reading})
        if self._hidden_bytes is not None:
            self._ledger.scratch[self._last_read if self._reading else -1] += (
                self._hidden_bytes + read
            )
        for save in self._reading:
            if not save.kept_by_double_backward:
                save.done = self._ledger.tick
        self._reading, self._hidden_bytes = [], None
        self._ledger.advance()

    @private.never_compiled
    def unpack(self, saved: tuple[SavedSlot, SaveRecord]) -> torch.Tensor:
        (slot, save), ledger = saved, self._ledger
        if save.read is None and self._task >= 0:  # not for a gradient that forward takes
            save.read, self._last_read = ledger.advance(), ledger.advance()
            save.kept_by_double_backward = torch.is_grad_enabled()
            self._reading.append(save)
        if slot.tensor is not None or slot.rerun is None or save.dropped_by is None:
            return slot.read()
        with ledger.paused():  # the planner computes the memory of a rerun itself
            self._try_balanced(save.dropped_by, slot.rerun)
            return slot.read()

    def _try_balanced(self, call: CallRecord, rerun: Rerun) -> None:
        """Measure "balanced" on the call: once for each `work_key`, if there is memory to spare."""
        record, ledger = self._record, self._ledger
        if call.work_key in record.trials or call.site.compiled or private.top_hooks(True):
            return
        waiting = {each for x in record.reruns if x.start <= call.start for each in x.inputs}
        # At worst, the recorder holds all that the call allocates, and copies of its inputs.
        made = (each for each in ledger.lifetimes if call.start <= each.born <= call.end)
        needed = total_bytes([*waiting, *made, *call.inputs, *call.inputs]) + call.parts[0].nbytes
        if ledger.live + needed + max(ledger.scratch[call.start : call.end]) < self._budget:
            record.trials[call.work_key] = techniques.trials(rerun, self._packing, ledger.meter)

    def _end(self) -> None:
        self._end_node()
        self._task = -1
        self._ledger.forget_emptied()
        for each in self._record.model.parameters():
            if each.is_leaf and each.grad is not None and (found := self._ledger.find(each.grad)):
                found.what = profiles.GRADIENTS
        self._report(profiles.measurement_of(self._record))


def _before_leaf(reference: weakref.ref[MeasuredBackward], gradients: Gradients) -> None:
    backward = reference()
    if backward is not None and backward._task == private.current_graph_task_id():
        backward._before_node("AccumulateGrad", gradients)


def _remove_all(handles: Iterable[torch.utils.hooks.RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
