"""The forward of a step that is measured for the planner: the first step of each kind.

Nothing is known of the step beforehand, so it holds as little as it can, by `least_memory.py`.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence

import torch

from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget import fingerprints, least_memory, techniques
from gradbridge.adapters._torch.budget.backward import MeasuredBackward
from gradbridge.adapters._torch.budget.copies import tensors_in
from gradbridge.adapters._torch.budget.ledger import Ledger, Lifetime, Timing, total_bytes
from gradbridge.adapters._torch.budget.meters import Meter, host_time
from gradbridge.adapters._torch.budget.profiles import Measurement
from gradbridge.adapters._torch.budget.records import CallPart, CallRecord, SaveRecord, StepRecord
from gradbridge.adapters._torch.budget.rerun import Rerun, SavedSlot, start_hooks
from gradbridge.adapters._torch.budget.sites import Arguments, CallInterceptor, CallSite, Forward
from gradbridge.adapters._torch.budget.state import by_place
from gradbridge.adapters._torch.watch import is_weight

# For a loss outside the model, in bytes for each element of the largest output. Cross entropy has
# three float32 tensors at once: the logarithms, their gradient and the logits' gradient.
_LOSS_BYTES = 12


class MeasuredForward:
    """Runs one forward under a `Ledger`, and records its module calls and its saved tensors."""

    def __init__(
        self,
        sites: Sequence[CallSite],
        meter: Meter,
        packing_options: techniques.PackingOptions,
        budget: int,
        report: Callable[[Measurement], None],
    ) -> None:
        self._sites, self._ledger = sites, Ledger(meter)
        self._record = StepRecord(sites[0].module, self._ledger)
        self._backward = MeasuredBackward(self._record, packing_options, budget, report)
        self._kinds = collections.Counter(site.kind for site in sites)
        self._packing = packing_options.packing_policy()
        # The calls that have begun, from the outermost. One that cannot be repeated has no `Rerun`.
        self._running: list[tuple[CallRecord, Rerun | None]] = []
        self._slots: list[weakref.ref[SavedSlot]] = []

    def run(self, forward: Forward, arguments: Arguments) -> object:
        args, kwargs = arguments
        ledger, record = self._ledger, self._record
        weights = list(record.model.parameters())
        gradients = [each.grad for each in weights if each.is_leaf and each.grad is not None]
        for tensor in *weights, *gradients, *record.model.buffers(), *tensors_in((args, kwargs)):
            if not torch.nn.parameter.is_lazy(tensor):
                ledger.add(tensor, new=False)
        first_node, root = private.next_sequence_number(), CallRecord(self._sites[0], 0, 0, 0)
        self._running.append((root, None))
        with Block(self._start):
            result = forward(*args, **kwargs)
        record.reruns = [part.call for part in root.parts if part.call is not None]
        outputs = [each for each in tensors_in(result) if each.requires_grad]
        if outputs and all(each.ndim for each in outputs):  # so the loss is yet to be computed
            record.loss_tick = ledger.advance()
            record.loss_bytes = _LOSS_BYTES * max(each.numel() for each in outputs)
        self._backward.attach(outputs, first_node)
        return result

    def _start(self, undo: Undo) -> None:
        undo.append(self._ledger.end_forward)
        self._ledger.on_write, self._ledger.on_collective = self._before_write, self._forbid_reruns
        CallInterceptor(self._call).start(self._sites[1:], undo)
        start_hooks(self._pack, self._backward.unpack, undo)
        undo.append(self._ledger.uninstall)
        private.push_mode(self._ledger)

    @private.never_compiled
    def _pack(self, tensor: torch.Tensor) -> tuple[SavedSlot, SaveRecord]:
        ledger, slot = self._ledger, SavedSlot(tensor, private.alias(tensor))
        lifetime = ledger.find(tensor) or ledger.follow(tensor, new=not is_weight(tensor))
        lifetime.keep(since=ledger.tick)
        save = SaveRecord(lifetime, ledger.tick)
        save.watch = weakref.ref(slot, functools.partial(save.release, weakref.ref(ledger)))
        self._slots.append(weakref.ref(slot))
        self._record.saves.append(save)
        self._running[-1][0].parts.append(CallPart({lifetime}, lifetime.nbytes, None))
        return slot, save

    def _call(self, site: CallSite, number: int, forward: Forward, arguments: Arguments) -> object:
        args, kwargs = arguments
        ledger, hooks = self._ledger, private.top_hooks(True)
        self._record.called.add(site)
        if hooks is None or hooks[0] != self._pack:  # such as in the model's own checkpoint
            return forward(*args, **kwargs)
        ledger.count_gathered_weights()
        call = CallRecord(site, number, ledger.advance(), len(self._slots))
        self._running.append((call, self._prepare(call, forward, arguments)))
        outer, timing, start = ledger.where, ledger.timing, ledger.meter.now()
        ledger.where, ledger.timing = site.path, timing and not site.compiled
        ledger.rerun_bytes += (copied := call.held)
        try:
            result = forward(*args, **kwargs)
            if site.compiled:  # no mode sees its kernels
                ledger.timings.append(Timing(call.start, call.work_key, start, ledger.meter.now()))
            self._finish(*self._running[-1], tensors_in(result))
        finally:
            ledger.where, ledger.timing = outer, timing
            ledger.rerun_bytes -= copied
            self._running.pop()
            self._running[-1][0].parts += call.parts
        return result

    def _prepare(self, call: CallRecord, forward: Forward, arguments: Arguments) -> Rerun | None:
        site = call.site
        if not site.repeatable:
            return None
        rerun = Rerun(site, forward, arguments, self._ledger.meter.device)
        call.overhead = rerun.overhead
        call.held = sum(x.nbytes for x in rerun.state.copied())
        given = {at: x for at, x in by_place(*arguments).items() if isinstance(x, torch.Tensor)}
        call.inputs = set(map(self._lifetime, rerun.state.shared()))
        call.writable = set(map(self._lifetime, rerun.state.copied()))
        call.given = {place: self._lifetime(each) for place, each in given.items()}
        tensors = [*given.values(), *site.module.parameters()]
        call.work_key = (
            site.kind,
            *((x.shape, x.dtype, x.requires_grad) for x in tensors if not x.is_nested),
        )
        return rerun

    def _lifetime(self, tensor: torch.Tensor) -> Lifetime:
        """Memory that the ledger has not seen is older than the step, unless it has a graph."""
        ledger = self._ledger
        return ledger.find(tensor) or ledger.follow(tensor, new=tensor.grad_fn is not None)

    def _before_write(self, tensor: torch.Tensor, is_out: bool) -> None:
        """A call that writes to older memory, other than a buffer of its own, cannot run twice."""
        ledger, lifetime = self._ledger, self._ledger.find(tensor)
        if lifetime is None and (is_out or not ledger.counts(tensor)):
            return  # compiled code has allocated it, or it is on another device
        for index, (call, _) in enumerate(self._running):
            if lifetime is None or (lifetime.born <= call.start and lifetime not in call.writable):
                self._running[index] = call, None
        if lifetime is not None and lifetime.nbytes and lifetime in self._record.pinned:
            ledger.move_for_write(tensor, lifetime)

    def _forbid_reruns(self) -> None:
        """Each rank makes its own plan, so none may repeat a collective."""
        self._running[:] = [(call, None) for call, _ in self._running]

    def _finish(self, call: CallRecord, rerun: Rerun | None, results: list[torch.Tensor]) -> None:
        ledger, record = self._ledger, self._record
        outputs = set(map(self._lifetime, results))
        call.end, call.saves = ledger.advance(), range(call.saves.start, len(self._slots))
        if rerun is None or not call.saves or not rerun.outer.review():
            return
        began = host_time()
        if not rerun.finish():
            return
        call.overhead += host_time() - began
        call.held += len(call.saves) * fingerprints.nbytes_on(ledger.meter.device)
        record.calls.append(call)
        record.pinned |= call.inputs
        saves = record.saves[call.saves.start :]
        saved = {each.lifetime for each in saves}
        held = call.inputs | (saved & outputs)
        if not least_memory.reruns_whole(call, saved, held, others=self._kinds[call.site.kind] - 1):
            return
        rerun.drop(self._slots[call.saves.start :], results)
        call.parts = [CallPart(held, total_bytes(saved), call)]
        for lifetime in call.inputs:
            lifetime.keep(since=call.start)
        for save in saves:
            save.dropped_by = call
        if self._packing is not None:
            call.packing = techniques.pack_inputs(rerun, self._packing, ledger.meter)
