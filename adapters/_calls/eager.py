"""A call that runs when it is made, and the derivatives that its host asks for later."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Self

from gradbridge.adapters._arrays import edits
from gradbridge.adapters._arrays.loans import Views
from gradbridge.adapters._calls import runs, scaling
from gradbridge.adapters._calls.calls import Call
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
            wrt: For the first run, the inputs that a backward may come for.
        """
        if not step.derivatives:
            return self._first_run(step, arrays, wrt)
        if self._scales:
            return scaling.derivative(self.call.host, step, arrays, self._derivative)
        return self._derivative(step, arrays)

    def backward(
        self,
        step: Step,
        wrt: Sequence[int],
        of: Sequence[int],
        inputs: Callable[[], Sequence[Array]],
        cotangents: Sequence[Array],
    ) -> list[Array]:
        """The gradients of `step`, for a backward that builds no graph.

        `inputs()` gives the step's inputs. It is called only if they are read, since the host
        raises for an input that has been edited.
        """
        if step.derivatives:
            arrays = inputs()
            return self.run(step.derived(False, len(arrays), wrt, of), [*arrays, *cotangents])
        assert self.forward.pullback is not None
        arrays = inputs() if self.forward.pullback.reads else ()
        if self._scales:
            pull = functools.partial(self._pull, wrt, of, arrays)
            return scaling.rescaled(self.call.host, pull, cotangents)
        return self._pull(wrt, of, arrays, cotangents)

    def constants(self, step: Step) -> Sequence[int]:
        """The outputs that the host need not track, since no differentiated input reaches them.

        State such as BatchNorm's statistics then does not chain one step's graph to the next. If
        all outputs are constants, and none is state, none is named: a backward gives zeros.
        """
        pullback = self.forward.pullback
        if pullback is None or not pullback.constants or step.derivatives:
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
        self._transit = transit if transit.is_reusable else None
        self._first_arrays = ((), ()) if call.function.compiled else (inputs, outputs)
        if transit.loan and (pullback := self.forward.pullback) and pullback.reads:
            self._views = transit.loan.views([arrays[i] for i in pullback.reads])
        return results

    def _derivative(self, step: Step, arrays: Sequence[Array]) -> list[Array]:
        if runs.pullback_serves(self.forward, step):
            _, arity, wrt, of = step.derivatives[0]
            return self._pull(wrt, of, arrays[:arity], arrays[arity:])
        guest, call = self.guest, self.call
        transit = self._transit or transit_for(guest, call, self.home)
        with origin(step.direction, call.line), transit.block:
            with guest.scope(call):
                results = runs.run_again(guest, call, step, transit.enter(arrays), self._original())
            return transit.leave(results, self._places_of(step, arrays))

    def _pull(
        self,
        wrt: Sequence[int],
        of: Sequence[int],
        inputs: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array]:
        """The gradients from the saved pullback. Of the `inputs`, it takes those that it reads."""
        guest, call, pullback, places = self.guest, self.call, self.forward.pullback, self.places
        assert pullback is not None
        transit = self._transit or transit_for(guest, call, self.home)
        with origin("backward", call.line) if listeners else NOTHING, transit.block:
            with guest.scope(call):
                lent = self._still_lent(inputs) if self._views and transit.loan else []
                read = () if lent else map(inputs.__getitem__, pullback.reads)
                positions = runs.pulled_positions(pullback, len(places), of)[len(lent) :]
                given = transit.enter([*read, *cotangents], positions, pullback.copies_cotangents)
                grads = runs.pull(self.forward, wrt, of, lent + given, keep=True)
            return transit.leave(grads, list(map(places.__getitem__, wrt)))

    def _places_of(self, step: Step, arrays: Sequence[Array]) -> list[Place]:
        """Where the results of a derivative belong, if that is where some of its inputs are."""
        like_inputs, positions = step.origins()
        host, places = self.call.host, self.places
        if like_inputs and len(step.derivatives) > 1:
            places = places + [(host.device_of(x), host.dtype_of(x)) for x in arrays[len(places) :]]
        return list(map(places.__getitem__, positions)) if like_inputs else []

    def _still_lent(self, inputs: Sequence[Array]) -> list[Array]:
        """The guest's views of the inputs that the pullback reads, unless any has moved."""
        assert self._views is not None and self.forward.pullback is not None
        addresses = [self.call.host.address(inputs[i]) for i in self.forward.pullback.reads]
        return self._views.arrays if addresses == self._views.addresses else []

    def _original(self) -> runs.Original:
        batches, wrt, _, _, snapshot, generators = self.forward
        inputs, outputs = self._first_arrays
        step = Step(batches, tracked=tuple(wrt))
        return runs.Original(step, inputs, dict(enumerate(outputs)), snapshot, generators)
