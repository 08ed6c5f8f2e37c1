"""A call that has run on a host's arrays, and the values of its derivatives."""

import functools
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._arrays.scaling import factor_for, first_order_only
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._roles.types import LinearMap
from gradbridge.adapters._steps import purity, runs
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import with_replaced
from gradbridge.adapters._steps.steps import Step


class Recorded:
    """The first derivative for `wrt` uses what the guest saved. Any other runs the call again."""

    __slots__ = ("_places", "_pullback", "_wrt", "call", "outputs")

    def __init__(self, call: Call, arrays: Sequence[Array], wrt: Sequence[int]) -> None:
        host = call.host
        self.call, self._wrt = call, tuple(wrt)
        self.outputs, self._pullback = runs.run(Step(call), arrays, wrt)
        self._places = [(host.device_of(arrays[i]), host.dtype_of(arrays[i])) for i in wrt]

    def derivative(self, step: Step, arrays: Sequence[Array]) -> list[Array]:
        """The outputs of a step that is derived from the call. None stands for zeros."""
        (forward, arity, wrt, used), *higher = step.derivatives
        if forward or higher or wrt != self._wrt or self._pullback is None:
            if self.call.function.scaled:
                raise first_order_only()
            return runs.run(step._replace(call=self.call), arrays)[0]
        given = arrays[arity:]
        if len(given) > 1:
            given = [None if is_zero(self.call.host, each) else each for each in given]
        cotangents = with_replaced([None] * len(self.outputs), used, given)
        read = [arrays[i] for i in self._pullback.reads]
        pull = functools.partial(runs.pull, self.call, self._pullback, read, places=self._places)
        if self.call.function.scaled:
            return _scaled(self.call.host, pull, cotangents)
        return pull(cotangents)


def _scaled(adapter: Adapter, pull: LinearMap, cotangents: Sequence[Array]) -> list[Array]:
    """The pullback, between a scaling of the cotangents into float16's range and its inverse."""
    given = [on_host(adapter, each) for each in cotangents if each is not None]
    with np.errstate(all="ignore"):  # an overflow shows as inf
        factor = factor_for(given, NUMPY.xp) if given else np.float32(1)

    def times(array: Array, factor: np.float32) -> Array:
        if array is None:
            return None
        with np.errstate(all="ignore"):
            product = np.asarray(on_host(adapter, array) * factor)  # in float32 at least
        place = adapter.device_of(array), adapter.dtype_of(array)
        return Move(product, adapter, *place, constant=True, quiet=True).array

    return [times(grad, 1 / factor) for grad in pull([times(x, factor) for x in cotangents])]


def is_zero(adapter: Adapter, cotangent: Array) -> bool:
    """Many libraries give an unused output zeros, which an infinite slope would turn into NaN."""
    return not on_host(adapter, cotangent).any()


def zeros_like(adapter: Adapter, array: Array) -> Array:
    zeros = np.zeros(tuple(array.shape), NUMPY.native_dtype(adapter.dtype_of(array)))
    return Move(zeros, adapter, adapter.device_of(array), constant=True, quiet=True).array


def on_host(adapter: Adapter, array: Array) -> np.ndarray:
    view = adapter.peek(array)
    return Move(array, NUMPY, quiet=True).array if view is None else view


def check_repeated(
    adapter: Adapter, first: Sequence[Array], again: Sequence[Array], name: str
) -> None:
    """Raise unless a second run of a function gave the outputs of the first."""
    for pair in zip(first, again, strict=True):
        if not purity.agree(*pair):
            raise BridgeRuntimeError(
                f"{name} runs again for this derivative, so it must be pure, but it gave other "
                "values for the same arguments. Pass in as arguments whatever changes between its "
                "forward and its backward."
            )
