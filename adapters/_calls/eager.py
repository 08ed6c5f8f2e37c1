"""A call that runs when it is made, and the derivatives that its host asks for later."""

import copy
from collections.abc import Sequence
from typing import Self

from gradbridge.adapters._arrays import edits
from gradbridge.adapters._arrays.loans import Views
from gradbridge.adapters._calls import runs, scaling
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.cpu_transit import CpuTransit
from gradbridge.adapters._calls.forwards import Forward
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.placement import home_of
from gradbridge.adapters._calls.routes import transit_for
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import Place, Pullback
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.events import listeners, origin
from gradbridge.adapters._contract.types import Array


class EagerCall:
    """Runs the steps of one call on the host's arrays. The host's graph keeps it alive.

    Args:
        may_rerun: A derivative may come even if no input of the first run needs a gradient.
        scales: It applies `scale_gradients=True` itself, since its host does not.
    """

    __slots__ = (
        "_first_arrays", "_may_rerun", "_scales", "_transit", "_views", "call", "forward", "guest",
        "home", "places", "result",
    )  # fmt: skip
    forward: Forward
    home: str
    places: list[Place]  # of the first run's inputs
    result: Skeleton

    def __init__(
        self, guest: Guest, call: Call, *, may_rerun: bool = False, scales: bool = True
    ) -> None:
        self.guest, self.call, self._may_rerun = guest, call, may_rerun
        self._scales = scales and call.function.scaled
        self._views: Views | None = None  # of the inputs that the pullback reads, on a GPU

    def run(self, step: Step, arrays: Sequence[Array], wrt: Sequence[int] = ()) -> list[Array]:
        """The outputs of a step, in the host. A derivative gives None for zeros.

        Args:
            step: First the call itself, or a batch of it, and then any of its derivatives.
            arrays: The first run's inputs may be None, unless the step `needs_inputs`.
            wrt: For the first run, the inputs that a backward may come for.
        """
        if not step.derivatives:
            return self._first_run(step, arrays, wrt)
        if self._scales:
            return scaling.derivative(self.call.host, step, arrays, self._derivative)
        return self._derivative(step, arrays)

    def needs_inputs(self, step: Step) -> bool:
        """Whether a derivative reads any input of the first run."""
        pullback = self.forward.pullback
        return pullback is None or bool(pullback.reads) or not runs.reusable(self.forward, step)

    def constants(self, step: Step) -> Sequence[int]:
        """The outputs that the host need not track, since no differentiated input reaches them.

        State such as BatchNorm's statistics then does not chain one step's graph to the next. If
        all outputs are constants, and none is state, none is named: a backward gives zeros.
        """
        if step.derivatives or (pullback := self.forward.pullback) is None:
            return ()
        is_some = len(pullback.constants) < self.forward.outputs
        return pullback.constants if is_some or edits.has_changes(self.result.leaves) else ()

    def with_pullback(self, pullback: Pullback) -> Self:
        """The same call, for a host that takes over the pullback's residuals or gives them back."""
        twin = copy.copy(self)
        twin.forward, twin._views = self.forward._replace(pullback=pullback), None
        return twin

    def _first_run(self, step: Step, arrays: Sequence[Array], wrt: Sequence[int]) -> list[Array]:
        guest, call = self.guest, self.call
        devices = call.host.devices_of(arrays)
        self.home, self.places = home_of(devices), list(zip(devices, call.dtypes, strict=False))
        snapshot = call.snapshot() if wrt or self._may_rerun else None
        transit = transit_for(guest, call, self.home)
        with transit.block:
            with guest.scope(call):
                inputs = transit.enter(arrays)
                outputs, self.result, self.forward = runs.first_run(
                    guest, call, step, inputs, tuple(wrt), snapshot
                )
            results = transit.leave(outputs)
        self._transit = transit if type(transit) is CpuTransit else None
        self._first_arrays = ((), ()) if call.function.compiled else (inputs, outputs)
        if transit.loan and (pullback := self.forward.pullback) and pullback.reads:
            self._views = transit.loan.views([arrays[i] for i in pullback.reads])
        return results

    def _derivative(self, step: Step, arrays: Sequence[Array]) -> list[Array]:
        guest, call = self.guest, self.call
        transit = self._transit or transit_for(guest, call, self.home)
        forward = runs.reusable(self.forward, step)
        pullback, positions = forward and forward.pullback, runs.needed_inputs(step, forward)
        with origin(step.direction, call.line) if listeners else NOTHING, transit.block:
            with guest.scope(call):
                lent = self._still_lent(positions, arrays) if self._views and transit.loan else []
                rest = positions[len(lent) :]
                only_read = bool(pullback and pullback.copies_cotangents)
                inputs = lent + transit.enter([arrays[i] for i in rest], rest, only_read)
                results = runs.derivative(guest, call, step, inputs, forward or self._original())
            return transit.leave(results, self._places_of(step, arrays))

    def _places_of(self, step: Step, arrays: Sequence[Array]) -> list[Place]:
        """Where the results of a derivative belong, if that is where some of its inputs are."""
        like_inputs, positions = step.origins()
        host, places = self.call.host, self.places
        if like_inputs and len(step.derivatives) > 1:
            places = places + [(host.device_of(x), host.dtype_of(x)) for x in arrays[len(places) :]]
        return list(map(places.__getitem__, positions)) if like_inputs else []

    def _still_lent(self, positions: Sequence[int], arrays: Sequence[Array]) -> list[Array]:
        """The guest's views of the inputs that come first, if the host has not moved those."""
        assert self._views is not None and self.forward.pullback is not None
        reads = list(self.forward.pullback.reads)
        if list(positions[: len(reads)]) != reads:
            return []
        addresses = [self.call.host.address(arrays[i]) for i in reads]
        return self._views.arrays if addresses == self._views.addresses else []

    def _original(self) -> runs.Original:
        batches, wrt, _, _, snapshot, generators = self.forward
        inputs, outputs = self._first_arrays
        step = Step(batches, tracked=tuple(wrt))
        return runs.Original(step, inputs, dict(enumerate(outputs)), snapshot, generators)
