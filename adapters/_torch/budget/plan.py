"""A model's memory budget: each step is either measured, or follows the plan of an earlier one."""

import collections
import functools
import operator
from collections.abc import Hashable
from typing import NoReturn

import torch
from torch import nn

from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._saving.policy import Policy, current_policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget import reports, techniques
from gradbridge.adapters._torch.budget.measuring import MeasuredForward
from gradbridge.adapters._torch.budget.meters import meter_for
from gradbridge.adapters._torch.budget.profiles import Measurement
from gradbridge.adapters._torch.budget.signatures import StepSignature, signature_of
from gradbridge.adapters._torch.budget.sites import (
    Arguments,
    CallInterceptor,
    CallSite,
    Forward,
    sites_of,
)

_NEAR_SIZE = 0.9  # a step of at least this share of a measured one's size follows that one's plan
_SLACK = 1.05  # by which free memory must grow before the plan is made anew
_MAX_SCHEDULES = 64  # measured steps


class _Schedule:
    """A measured step, and the plan that was last made from it."""

    def __init__(
        self, signature: StepSignature, sites: list[CallSite], measurement: Measurement
    ) -> None:
        self.signature, self.sites, self.measurement = signature, sites, measurement
        self.plain_peak, self.budget, self.peak = measurement.planner.peak([]), 0, 0
        self.on_cuda = signature.device is not None and signature.device.type == "cuda"
        self.choice: list[int] = []
        self.techniques: dict[tuple[CallSite, int], str] = {}
        self.intercepted: list[CallSite] = []

    def fit(self, budget: int, margin: float) -> None:
        """Plan for this budget, unless the present plan fits it and wastes little of it."""
        if budget == self.budget or self.peak <= budget * (1 - margin) < self.budget * _SLACK:
            return
        planner, calls = self.measurement.planner, self.measurement.calls
        self.choice = planner.choose(budget * (1 - margin))
        self.budget, self.peak = budget, planner.peak(self.choice)
        options = [planner.profile.options[each] for each in self.choice]
        self.techniques = {calls[option.call]: option.technique for option in options}
        if self.choice:  # a block that the measured step skipped, as LayerDrop does, is run again
            blocks = {
                calls[planner.profile.options[x].call][0].kind for x in planner.profile.least_choice
            }
            skipped = (x for x in self.sites[1:] if x not in self.measurement.called)
            self.techniques |= {
                (x, 0): techniques.RERUN for x in skipped if x.kind in blocks and x.repeatable
            }
        wanted = {site.module for site, _ in self.techniques}
        self.intercepted = [
            x for x in self.sites if x.module in wanted or not wanted.isdisjoint(x.segments)
        ]


class MemoryPlan:
    """What `gb.memory_budget` returns. Print it to see what the latest step redid."""

    def __init__(
        self, model: nn.Module, budget: int | None, packing: techniques.PackingOptions
    ) -> None:
        self._model, self._budget, self._packing = model, budget, packing
        self._schedules: collections.deque[_Schedule] = collections.deque(maxlen=_MAX_SCHEDULES)
        # The kinds of step whose integer arguments have turned out not to affect their memory.
        self._counts_ignored: set[Hashable] = set()
        self._latest: _Schedule | None = None
        self._stepping = False  # a forward is running, so a nested or concurrent one is left alone
        self._removed = False
        _check(model, budget)
        if isinstance(earlier := vars(model).get("forward"), _BudgetedForward):
            earlier.plan.remove()
        self._entry = vars(model)["forward"] = _BudgetedForward(self, model)

    def remove(self) -> None:
        """Take the budget off the model. A backward that is still to come works as before."""
        self._removed, self._latest = True, None
        self._schedules.clear()
        attributes = vars(self._model)
        if attributes.get("forward") is self._entry:  # otherwise it is wrapped, and passes calls on
            del attributes["forward"]
            attributes.update(self._entry.replaced)

    def __repr__(self) -> str:
        if self._removed:
            return "This memory budget has been removed."
        if (latest := self._latest) is None:
            return "Memory budget: no step has been measured yet. Run a forward and its backward."
        if latest.measurement.least > latest.budget:
            return self._refusal(latest, latest.budget)
        return reports.describe(latest.measurement, latest.choice, latest.budget)

    @private.never_compiled
    def _step(
        self, forward: Forward, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if self._removed or self._stepping or _is_overridden():
            return forward(*args, **kwargs)
        signature = signature_of(self._model, args, kwargs)
        if signature.device is None:
            return forward(*args, **kwargs)
        with Block(self._start_step):
            meter = meter_for(signature.device)
            budget, limit = (
                (self._budget,) * 2 if self._budget else meter.free() or _raise_budget_needed()
            )
            if (schedule := self._schedule_for(signature, budget)) is not None:
                self._fit_or_raise(schedule, budget, limit)
                with Block(functools.partial(self._follow, schedule)):
                    root = schedule.sites[0]
                    return (root.run_segments if root.segments else forward)(*args, **kwargs)
            _check(self._model, self._budget)
            sites = sites_of(self._model, forward)
            report = functools.partial(self._remember, signature, sites, budget, limit)
            step = MeasuredForward(sites, meter, self._packing, budget, report)
            return step.run(sites[0].run_segments if sites[0].segments else forward, (args, kwargs))

    def _start_step(self, undo: Undo) -> None:
        undo.append(functools.partial(setattr, self, "_stepping", False))
        self._stepping = True

    def _schedule_for(self, signature: StepSignature, budget: int) -> _Schedule | None:
        """The smallest measured step that covers this one, unless its plan would redo too much."""
        if self._counts_ignored and signature.kind in self._counts_ignored:
            signature = signature._replace(counts=(0,) * len(signature.counts))
        covering = [
            each
            for each in self._schedules
            if each.signature.kind == signature.kind and each.signature.covers(signature)
        ]
        found = min(covering, key=lambda each: each.signature.size, default=None)
        if found is None or found.signature.size == signature.size:
            return found
        if found.measurement.least > budget:
            return None
        is_near = signature.size >= _NEAR_SIZE * found.signature.size
        return found if is_near or found.plain_peak <= budget else None

    def _remember(
        self,
        signature: StepSignature,
        sites: list[CallSite],
        budget: int,
        limit: int,
        measurement: Measurement,
    ) -> None:
        """Keep a step's measurement, and plan from it. This runs at the end of its backward."""
        if self._removed or sites[0].lazy:  # a lazy model is measured again, with its weights
            return
        plain_peak = measurement.planner.peak([])
        for earlier in list(self._schedules):
            if earlier.signature == signature:
                self._schedules.remove(earlier)
            elif earlier.signature[:2] == signature[:2] and plain_peak == earlier.plain_peak:
                self._counts_ignored.add(signature.kind)  # such as the number of the step
        self._schedules.append(schedule := _Schedule(signature, sites, measurement))
        self._fit_or_raise(schedule, budget, limit)

    def _fit_or_raise(self, schedule: _Schedule, budget: int, limit: int) -> None:
        """Plan for `budget`, or raise if the step cannot fit even `limit`.

        They differ only if the budget is a GPU's free memory: `budget` then leaves a margin.
        """
        self._latest, least = schedule, schedule.measurement.least
        if least > limit:
            schedule.budget = limit
            raise BridgeRuntimeError(self._refusal(schedule, limit))
        schedule.fit(max(budget, least), meter_for(schedule.signature.device).margin)

    def _refusal(self, schedule: _Schedule, budget: int) -> str:
        remedies = [
            "Raise the budget" if self._budget else "Free some memory",
            "use a smaller batch",
        ]
        if not self._packing.compress:
            remedies.append('allow compress="int8"')
        if not self._packing.offload and schedule.on_cuda:
            remedies.append('allow offload="cpu"')
        return reports.refusal(schedule.measurement, budget, remedies)

    def _follow(self, schedule: _Schedule, undo: Undo) -> None:
        if schedule.techniques:
            packing, device = self._packing.packing_policy(), schedule.signature.device
            handler = functools.partial(_call_as_planned, schedule.techniques, device, packing)
            sites = [each for each in schedule.intercepted if each.module is not self._model]
            CallInterceptor(handler).start(sites, undo)


def _call_as_planned(
    planned: dict[tuple[CallSite, int], str],
    device: torch.device,
    packing: Policy | None,
    site: CallSite,
    number: int,
    forward: Forward,
    arguments: Arguments,
) -> object:
    if (technique := planned.get((site, number))) is None:
        return forward(*arguments[0], **arguments[1])
    return techniques.call_with(technique, site, forward, arguments, device, packing)


def _is_overridden() -> bool:
    """Whether a tracer, `torch.func` or saved-tensor hooks around the model are in charge."""
    hooked = private.top_hooks(True) is not None and current_policy() is None
    return hooked or private.transforming() or private.is_tracing() or not private.hooks_allowed()


def _raise_budget_needed() -> NoReturn:
    raise BridgeValueError(
        "gb.memory_budget can tell the free memory only of a CUDA GPU, and this model runs "
        'elsewhere. Pass a budget, such as "4GiB", or move the model to the GPU.'
    )


def _check(model: nn.Module, budget: int | None) -> None:
    if private.is_compiled(model):
        raise BridgeValueError(
            "gb.memory_budget chooses among a model's modules, and this one is compiled as a "
            "whole. Compile its blocks instead, with `block.compile()` on each."
        )
    devices = {
        each.device for each in model.parameters() if each.device.type not in ("cpu", "meta")
    }
    if len(devices) > 1:
        raise BridgeValueError(
            f"This model lies on {', '.join(sorted(map(str, devices)))}, and a memory budget is "
            "for one device. Give each device's part of the model a budget of its own."
        )
    if budget is None and not torch.cuda.is_available():
        _raise_budget_needed()


class _BudgetedForward:
    """Stands in for the model's `forward`, which some wrappers call without the model's hooks."""

    def __init__(self, plan: MemoryPlan, model: nn.Module) -> None:
        self.plan, self._model, self.__wrapped__ = plan, model, model.forward
        self.replaced = {name: each for name, each in vars(model).items() if name == "forward"}
        self.__name__, self.__doc__ = "forward", model.forward.__doc__

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if not torch.is_grad_enabled() or torch.compiler.is_exporting():
            return self.__wrapped__(*args, **kwargs)
        return self.plan._step(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle of the model gets its own `forward`, and needs no gradbridge."""
        if self.replaced:
            return operator.getitem, (self.replaced, "forward")
        return getattr, (self._model, "forward")
