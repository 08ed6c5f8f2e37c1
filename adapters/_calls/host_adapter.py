"""`HostAdapter`: all of the host's role, from a library's way to attach a custom gradient.

Each derivative of a step is a step, and is attached in its turn. That gives every order.
"""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._arrays.move import all_zeros
from gradbridge.adapters._calls import callbacks
from gradbridge.adapters._calls.callbacks import Declared
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.eager import EagerCall
from gradbridge.adapters._calls.guest_adapter import GuestAdapter, floating_among
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import Host
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.staged import StagedCall
from gradbridge.adapters._calls.steps import VALUE, Step
from gradbridge.adapters._calls.types import LinearMap, PartialShape, with_replaced
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array


class HostAdapter(GuestAdapter):
    """The adapter of a library that also takes a custom gradient. Supply `attach` as well.

    The library can then differentiate a function of every guest, to any order.
    """

    @abc.abstractmethod
    def attach(
        self, inputs: list[Array], outputs: list[Array], vjp: LinearMap, jvp: LinearMap
    ) -> Sequence[Array]:
        """`outputs`, as if an op with these derivatives had computed them from `inputs`.

        Args:
            inputs: The floating arrays that need a gradient.
            outputs: Floating arrays, whose values are already computed.
            vjp: From a cotangent or None for each output, to a gradient or None for each input.
            jvp: From a tangent or None for each input, to a tangent for each output. Only a
                library with a forward mode of its own needs it.
        """

    def needs_gradient(self, array: Array) -> bool:
        """Whether a floating argument is differentiated. A quicker test may err towards True."""
        return self.traced(array) is not None

    def is_zero(self, array: Array) -> bool:
        """Whether every element of a cotangent is zero. This default reads it in host memory."""
        return all_zeros(array)

    def staging(self) -> bool:
        """Whether the library is building a program to run later. It must then have `callback`."""
        return False

    def callback(
        self,
        fn: Callable[..., list[np.ndarray]],
        inputs: Sequence[Array],
        outputs: Sequence[tuple[PartialShape, str]],
    ) -> Sequence[Array]:
        """Add an op to that program, which calls `fn` at every run, with and for NumPy arrays.

        `outputs` has the shape and the dtype of each result, with None for a size that varies.
        The forward runs only once if the program holds on to the very arrays that `fn` returns.
        """
        raise BridgeValueError(
            f"{self.name} is building a program, which cannot call a function of another library. "
            "Call the wrapped function outside it, or give the adapter a callback."
        )

    def host(self) -> Host:
        return AttachingHost(self)


class AttachingHost(Host):
    adapter: HostAdapter

    def apply(
        self, guest: Guest, call: Call, arrays: Sequence[Array]
    ) -> tuple[Sequence[Array], Skeleton]:
        adapter = self.adapter
        arrays = list(map(adapter.snapshot, arrays))
        wrt, is_native = _differentiated(adapter, arrays), call.function.guest is adapter
        if not adapter.staging():
            eager = EagerCall(guest, call)
            # A guest of the host's library gets copies, so only a closure can join their graphs.
            outputs = eager.run(
                VALUE, list(map(adapter.clone, arrays)) if is_native else arrays, wrt
            )
            outputs = list(map(adapter.snapshot, outputs))  # the caller may write to what it gets
            if not wrt:
                return outputs, eager.result
            # A derivative may be staged, though the call was not.
            shapes, dtypes = map(adapter.shape_of, outputs), map(adapter.dtype_of, outputs)
            declared: list[Declared] = list(zip(map(tuple, shapes), dtypes, strict=True))
            attached = _Attaching(adapter, eager, declared).outputs(VALUE, arrays, wrt, outputs)
            return attached, eager.result
        if is_native:  # only a scaled stage comes here
            raise BridgeValueError(
                f"{adapter.name} is building a program, in which a scaled stage of {adapter.name} "
                "could lose the gradient of what it closes over. Leave scale_gradients off and "
                "scale the loss, or call the stage eagerly."
            )
        staged, result, declared = callbacks.stage(guest, call, arrays)
        step = staged.keyed(VALUE, wrt)
        run = callbacks.on_numpy(staged, step, declared)
        outputs = list(adapter.callback(run, arrays, [*declared, callbacks.KEY]))
        return _Attaching(adapter, staged, declared).outputs(step, arrays, wrt, outputs)[
            :-1
        ], result


class _Attaching(NamedTuple):
    """Attaches the steps of one call, whose own outputs are as `declared`."""

    adapter: HostAdapter
    runner: EagerCall | StagedCall
    declared: list[Declared]

    def outputs(
        self, step: Step, arrays: list[Array], wrt: list[int], outputs: list[Array]
    ) -> list[Array]:
        """The outputs of a step, in the library's graph."""
        adapter = self.adapter
        if not (floating := wrt and floating_among(adapter, outputs)):
            return outputs

        def vjp(cotangents: Sequence[Array]) -> Sequence[Array]:
            given = self._present(floating, cotangents)
            if len(given) > 1 and not adapter.staging():
                given = {i: x for i, x in given.items() if not self._is_filler(x)} or given
            if not given:
                return [None] * len(wrt)
            derived = step.differentiated(False, wrt, [*given], arrays, outputs, [*given.values()])
            return self._derivative(*derived)

        def jvp(tangents: Sequence[Array]) -> Sequence[Array]:
            given = self._present(wrt, tangents)
            derived = step.differentiated(
                True, [*given], floating, arrays, outputs, [*given.values()]
            )
            return self._derivative(*derived)

        inputs, values = map(arrays.__getitem__, wrt), map(outputs.__getitem__, floating)
        return with_replaced(outputs, floating, adapter.attach([*inputs], [*values], vjp, jvp))

    def _derivative(self, step: Step, arrays: list[Array]) -> list[Array]:
        adapter = self.adapter
        if step.graphs is not None:
            step.graphs.has_backward = True
        if adapter.staging():
            # This may be another program than the forward's, and the next order sees only this.
            arrays = list(map(adapter.snapshot, arrays))
            like_inputs, positions = step.origins()
            declared = [
                callbacks.declared(adapter, arrays[i]) if like_inputs else self.declared[i]
                for i in positions
            ]
            run = callbacks.on_numpy(self.runner, step, declared)
            outputs = list(adapter.callback(run, arrays, declared))
        else:
            outputs = self.runner.run(*callbacks.without_zeros(step, arrays, adapter.is_zero))
        if not (wrt := _differentiated(adapter, step.split(arrays)[0])):
            return outputs
        # A gradient that is absent here may still have a derivative.
        return self.outputs(step, arrays, wrt, step.with_zeros(outputs, arrays, adapter.zeros_like))

    def _present(self, positions: list[int], arrays: Sequence[Array]) -> dict[int, Array]:
        pairs = zip(positions, arrays, strict=True)
        return {i: self.adapter.snapshot(each) for i, each in pairs if each is not None}

    def _is_filler(self, cotangent: Array) -> bool:
        """Whether it is zeros at every order, as those are that stand for an unused output."""
        return not self.adapter.needs_gradient(cotangent) and self.adapter.is_zero(cotangent)


def _differentiated(adapter: HostAdapter, arrays: Sequence[Array]) -> list[int]:
    dtype_of, needs_gradient = adapter.dtype_of, adapter.needs_gradient
    return [i for i, x in enumerate(arrays) if dtype_of(x) in INEXACT and needs_gradient(x)]
