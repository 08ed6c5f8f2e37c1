"""All of the guest's role, from an adapter's `vjp`."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array, Function, Tree, TreeLeaf
from gradbridge.adapters._roles.recorded import check_repeated, zeros_like
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import NOTHING, Flat, Guest, Pullback, Spec, with_replaced
from gradbridge.adapters._steps.steps import Step

if TYPE_CHECKING:
    from gradbridge.adapters._roles.public import GuestAdapter


class VjpGuest(Guest):
    adapter: "GuestAdapter"

    def vjp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        adapter = self.adapter
        if not adapter.higher_order and any(map(adapter.traced, inputs)):
            raise self._first_order_only()
        results: list[list[Array]] = []  # of each run of `fn` that has not been looked at

        def floating_outputs(*primals: Array) -> list[Array]:
            results.append(outputs := fn(*with_replaced(inputs, wrt, primals)))
            return [each for each in outputs if self.dtype_of(each) in INEXACT]

        values, pullback = adapter.vjp(floating_outputs, [inputs[i] for i in wrt])
        first = results.pop()
        floating = [i for i, each in enumerate(first) if self.dtype_of(each) in INEXACT]
        outputs = with_replaced(first, floating, values)

        def pull(_: object, cotangents: Sequence[Array], keep: bool) -> Sequence[Array]:
            if all(cotangents[i] is None for i in floating):
                return [None] * len(wrt)
            pairs = ((cotangents[i], outputs[i]) for i in floating)
            grads = pullback([None if x is None else self.fit(x, like) for x, like in pairs])
            while results:
                check_repeated(adapter, outputs, results.pop(), f"A function of {adapter.name}")
            return grads

        return outputs, Pullback(pull)

    def jvp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int], tangents: Sequence[Array]
    ) -> list[Array]:
        if not self.adapter.higher_order:
            raise self._first_order_only()
        return super().jvp(fn, inputs, wrt, tangents)

    def vmap(self, fn: Flat, inputs: Sequence[Array], batched: Sequence[bool]) -> list[Array]:
        pairs = list(zip(inputs, batched, strict=True))
        if size := inputs[batched.index(True)].shape[0]:
            results = [fn(*(x[i, ...] if flag else x for x, flag in pairs)) for i in range(size)]
            return [self.adapter.stack(column) for column in zip(*results, strict=True)]
        blank = [self.stand_ins([self._example_of(x)])[0] if flag else x for x, flag in pairs]
        return [self.adapter.stack([each])[:0, ...] for each in fn(*blank)]

    def cast(self, array: Array, dtype: str) -> Array:
        return self.adapter.move_natively(array, self.adapter.device_of(array), dtype)

    def fit(self, array: Array, like: Array) -> Array:
        return zeros_like(self.adapter, like) if array is None else super().fit(array, like)

    def shield(self, array: Array) -> Array:
        return self.adapter.snapshot(array)

    def run(
        self, fn: Function, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf] | None = None
    ) -> Tree:
        if given is not None or not self.adapter.takes_recording_arrays:
            return fn(*leaves)
        with contextlib.ExitStack() as stack:
            for autograd in registry.graphs():
                stack.enter_context(autograd.refusing_exports())
            return fn(*leaves)

    def precision(self, call: Call) -> AbstractContextManager[Any]:
        """Rather than compute in less precision unasked, refuse."""
        for dtype in map(call.wanted, call.dtypes):
            if dtype in INEXACT and not self.adapter.holds(dtype):
                self.adapter.admit(dtype, None, asked=True)
        return NOTHING

    def launch(
        self, step: Step, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Array], Pullback | None]:
        """Derivatives leave detached. The call's own outputs do not, so that a closure shows."""
        outputs, pullback = super().launch(step, inputs, wrt)

        def detached(arrays: Sequence[Array]) -> list[Array]:
            return [None if each is None else self.adapter.detach(each) for each in arrays]

        def pull(_: object, cotangents: Sequence[Array], keep: bool) -> list[Array]:
            assert pullback is not None
            return detached(pullback(cotangents, keep))

        return detached(outputs) if step.derivatives else outputs, pullback and Pullback(pull)

    def _example_of(self, batch: Array) -> Spec:
        return Spec(tuple(batch.shape[1:]), self.dtype_of(batch), self.adapter.device_of(batch))

    def _first_order_only(self) -> BridgeRuntimeError:
        return BridgeRuntimeError(
            f"The adapter of {self.adapter.name} gives first derivatives in reverse mode only, and "
            "this is a higher order or forward mode. Set its higher_order, if its vjp can nest."
        )
