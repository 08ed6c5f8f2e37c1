"""All of the host's role, from an adapter's `attach`.

Each derivative of a step is a step, and is attached in its turn. That gives every order.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._roles import staged
from gradbridge.adapters._roles.recorded import Recorded, is_zero, zeros_like
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import Host, with_replaced
from gradbridge.adapters._steps.steps import Step

if TYPE_CHECKING:
    from gradbridge.adapters._roles.public import HostAdapter


class AttachingHost(Host):
    adapter: "HostAdapter"
    scales_steps = True

    def apply(self, call: Call, arrays: Sequence[Array]) -> Sequence[Array]:
        adapter = self.adapter
        arrays = list(map(adapter.snapshot, arrays))
        wrt = self._differentiated(arrays)
        origin: staged.Origin
        if adapter.staging():
            origin = staged.forward(adapter, call, arrays, wrt)
        elif call.guest.adapter is adapter:  # only a closure may then tie the outputs to the graph
            origin = Recorded(call, list(map(adapter.clone, arrays)), wrt)
        else:
            origin = Recorded(call, arrays, wrt)
        # The caller may write to what it gets, and `origin` may have to compare it with a new run.
        outputs = list(map(adapter.snapshot, origin.outputs))
        return self._attached(origin, Step(call), arrays, wrt, outputs)

    def _differentiated(self, arrays: Sequence[Array]) -> list[int]:
        dtype_of, needs_gradient = self.adapter.dtype_of, self.adapter.needs_gradient
        return [i for i, x in enumerate(arrays) if dtype_of(x) in INEXACT and needs_gradient(x)]

    def _attached(
        self,
        origin: staged.Origin,
        step: Step,
        arrays: list[Array],
        wrt: list[int],
        outputs: list[Array],
    ) -> list[Array]:
        """The outputs of a step, in the library's graph."""
        adapter = self.adapter
        floating = [i for i, x in enumerate(outputs) if wrt and adapter.dtype_of(x) in INEXACT]
        if not floating:
            return outputs

        def vjp(cotangents: Sequence[Array]) -> Sequence[Array]:
            given = self._present(floating, cotangents)
            if len(given) > 1 and not adapter.staging():
                given = {i: x for i, x in given.items() if not self._is_filler(x)} or given
            if not given:
                return [None] * len(wrt)
            derived = step.derived(False, len(arrays), wrt, list(given))
            return self._derivative(origin, derived, [*arrays, *given.values()])

        def jvp(tangents: Sequence[Array]) -> Sequence[Array]:
            given = self._present(wrt, tangents)
            derived = step.derived(True, len(arrays), list(given), floating)
            return self._derivative(origin, derived, [*arrays, *given.values()])

        found = adapter.attach([arrays[i] for i in wrt], [outputs[i] for i in floating], vjp, jvp)
        return with_replaced(outputs, floating, found)

    def _derivative(self, origin: staged.Origin, step: Step, arrays: list[Array]) -> list[Array]:
        wrt = self._differentiated(arrays)
        if self.adapter.staging() or not isinstance(origin, Recorded):
            # This may be another program than the forward's, and the next order sees only this.
            arrays = list(map(self.adapter.snapshot, arrays))
            origin = origin if isinstance(origin, Recorded) else origin.within(self.adapter)
            outputs = staged.derivative(self.adapter, origin, step, arrays)
        else:
            outputs = origin.derivative(step, arrays)
        if wrt:  # a gradient that is absent here may still have a derivative
            likes = staged.likes(origin, step, arrays)
            pairs = zip(outputs, likes, strict=True)
            outputs = [zeros_like(self.adapter, like) if x is None else x for x, like in pairs]
        return self._attached(origin, step, arrays, wrt, outputs)

    def _present(self, positions: list[int], arrays: Sequence[Array]) -> dict[int, Array]:
        pairs = zip(positions, arrays, strict=True)
        return {i: self.adapter.snapshot(each) for i, each in pairs if each is not None}

    def _is_filler(self, cotangent: Array) -> bool:
        return not self.adapter.needs_gradient(cotangent) and is_zero(self.adapter, cotangent)
