"""A call that its host has put into a program, which runs it later and as often as it likes."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.move import on_host, shape_of
from gradbridge.adapters._calls import runs, scaling, snapshots
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.placement import home_of
from gradbridge.adapters._calls.routes import transit_for
from gradbridge.adapters._calls.saved_graphs import SNAPSHOT, TAG, SavedGraph, SavedGraphs
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.traced_state import TracedState
from gradbridge.adapters._calls.transit import Transit
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array

_UNSEEN = 8 << 20  # bytes that a graph is taken to hold if nothing has measured it


class StagedCall:
    """Runs the steps of one call for a program. Its fields are fixed, and hold no program.

    Args:
        state: What the function's runs see. Without it, they see the function as it is.
        scales: It applies `scale_gradients=True` itself, since its host does not.
    """

    __slots__ = ("_scales", "call", "guest", "state")

    def __init__(
        self, guest: Guest, call: Call, state: TracedState | None, *, scales: bool = False
    ) -> None:
        if state is not None:  # in a program, one call's backward may come before the next call
            call = call._replace(lifetime=weakref.ref(state))
        self.guest, self.call, self.state = guest, call, state
        self._scales = scales and call.function.scaled

    def __repr__(self) -> str:
        return repr(self.call)

    def keyed(self, step: Step, wrt: Sequence[int]) -> Step:
        """A forward step, saving what a backward to the inputs `wrt` needs."""
        return step.keyed(wrt, SavedGraphs(needs_outputs=not self.call.function.compiled))

    # On the host's own arrays

    def run(self, step: Step, arrays: Sequence[Array]) -> list[Array]:
        """A step's outputs in the host. A keyed step's end with its key, as a NumPy array."""
        if not step.derivatives:
            return self.first_run(step, arrays)[0]
        if self._scales:
            return scaling.derivative(self.call.host, step, arrays, self._run_derivative)
        return self._run_derivative(step, arrays)

    def first_run(self, step: Step, arrays: Sequence[Array]) -> tuple[list[Array], Skeleton]:
        """`run` for a step that is no derivative, which also gives the rest of the result."""
        transit = self._transit(arrays)
        with transit.block:
            with self.guest.scope(self.call):
                outputs, result, key = self.forward(step, arrays, transit, {})
            return [*transit.leave(outputs), *([] if key is None else [key])], result

    def _run_derivative(self, step: Step, arrays: Sequence[Array]) -> list[Array]:
        host, transit = self.call.host, self._transit(arrays)
        like_inputs, positions = step.origins()
        likes = [arrays[i] for i in positions if like_inputs]
        with transit.block:
            with self.guest.scope(self.call):
                results = self.derivative(step, arrays, lambda array: array, transit, {})
            found = transit.leave(results, [(host.device_of(x), host.dtype_of(x)) for x in likes])
            return step.with_zeros(found, arrays, host.zeros_like)

    def _transit(self, arrays: Sequence[Array]) -> Transit:
        devices = list(map(self.call.host.device_of, arrays[: len(self.call.dtypes)]))
        return transit_for(self.guest, self.call, home_of(devices))

    # On any arrays, within the guest's scope. The results are the guest's.

    def forward(
        self, step: Step, arrays: Sequence[Array], transit: Transit, addresses: Mapping[int, int]
    ) -> tuple[list[Array], Skeleton, np.ndarray | None]:
        """The outputs of a step that is no derivative, the rest of its result, and its key.

        `addresses` has the inputs that the host may overwrite once this returns. They are copied,
        until a backward has shown that the host leaves them in place.
        """
        guest, graphs = self.guest, step.graphs
        snapshot = self.call.snapshot() if self.state is None else self.state.snapshot()
        call = self._call_for_state(snapshot)
        if graphs is None:
            inputs = transit.enter(arrays)
            return *runs.first_run(guest, call, step, inputs, (), snapshot)[:2], None
        leading = step.leading(list(map(shape_of, arrays))) if step.batches else ()
        key = graphs.new_key(leading, 0 if snapshot is None else snapshot.serial)
        stores, borrowed, copied = step.stores and key.size, [], 0
        if stores:
            # The transit lends by what the trial showed. Where that is void, `Guest.shield` copies.
            arrays, lends = list(arrays), addresses and guest.borrower(self.call) is not None
            for i in addresses:
                if lends and graphs.is_steady(i):
                    borrowed.append(i)
                    continue
                copied += owner_of(arrays[i]).nbytes(arrays[i])
                if lends:
                    arrays[i] = owner_of(arrays[i]).clone(arrays[i])
            graphs.make_room(copied)
        inputs = transit.enter(arrays)
        outputs, result, forward = runs.first_run(guest, call, step, inputs, step.tracked, snapshot)
        if stores and (pullback := forward.pullback) is not None:
            if not graphs.is_sized:
                seen = call.traits.nbytes * math.prod(leading)
                graphs.size(copied + (pullback.weigh() if pullback.weigh else seen or _UNSEEN))
            graphs.add(key, SavedGraph(forward, transit.home, addresses, borrowed))
        return outputs, result, key

    def derivative(
        self,
        step: Step,
        given: Sequence[Any],
        view: Callable[[Any], Array],
        transit: Transit,
        addresses: Mapping[int, int],
    ) -> Sequence[Array]:
        """The outputs of a derived step, with None for zeros.

        `view` makes an array of any of the inputs `given`, most of which a pullback never reads.
        """
        graph, keep, key = None, False, None
        if step.graphs is not None:
            key = on_host(view(given[-1]))
            graph, keep = step.graphs.take(key, addresses)
        first, snapshot, generators = step.derivatives[0], None, None
        if graph is not None:
            forward = graph.forward
            if graph.device == transit.home and runs.pullback_serves(forward, step):
                assert forward.pullback is not None
                _, arity, wrt, of = first
                positions = runs.pulled_positions(forward.pullback, arity, of)
                inputs = transit.enter([view(given[i]) for i in positions], positions)
                return runs.pull(forward, wrt, of, inputs, keep)
            snapshot, generators = forward.snapshot, forward.generators
            del graph, forward  # one that does not serve is freed before it is built again

        own, evidence = step.split(given)
        inputs = transit.enter(list(map(view, own)))
        plain = Step(step.batches, tracked=step.tracked)
        outputs = dict(zip(first.outputs, map(view, evidence[:-1]), strict=False))
        if key is None or step.graphs is None:  # the host transposes a function that is linear
            snapshot, ran = self.call.snapshot(), None
        else:  # a batched branch also runs its backward for the examples that took the other one
            ran = np.asarray(key[..., TAG] == step.graphs.tag)
            snapshot = snapshot or self._snapshot_of(key[..., SNAPSHOT][ran])
        original = runs.Original(plain, inputs[: first.arity], outputs, snapshot, generators, ran)
        return runs.run_again(self.guest, self._call_for_state(snapshot), step, inputs, original)

    def _call_for_state(self, snapshot: snapshots.Snapshot | None) -> Call:
        """The call for a run on this state.

        Once the state has changed since the trial, even if it is changed back, the function may
        write to its arguments or draw random numbers.
        """
        call, state = self.call, self.state
        if state is None or snapshot is None or snapshot.serial == state.trial_serial:
            return call
        return call._replace(traits=call.traits._replace(only_reads_inputs=False, abstract=False))

    def _snapshot_of(self, serials: np.ndarray) -> snapshots.Snapshot | None:
        """The state on which the examples with these keys first ran."""
        if not (self.call.function.has_state and serials.size):
            return self.call.snapshot()
        snapshot = snapshots.BY_SERIAL.get(int(serials[0]))
        if snapshot is None or (serials != serials[0]).any():
            raise BridgeRuntimeError(
                f"{self.call.function.name} runs again for this derivative, but something that it "
                "can reach changes from run to run, and the state of its first run is gone. Pass "
                "what changes in as an argument, or keep it out of the function's reach."
            )
        return snapshot
