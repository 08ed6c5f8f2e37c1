"""Running a step inside a compiled XLA program, on XLA's own buffers and stream."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._jax import private
from gradbridge.adapters._steps import purity, rehearsal, runs
from gradbridge.adapters._steps.steps import Step


def call(
    step: Step, arrays: Sequence[jax.Array], types: Sequence[Any], platform: str
) -> Sequence[Any]:
    """Stage the step. Device memory is copied to the host only for a guest that cannot reach it."""
    outputs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
    if platform == "cpu":
        run = functools.partial(_on_host, step)
    elif platform == "cuda" and "cuda:0" in step.call.guest.adapter.devices():
        run = functools.partial(_on_device, step)
    else:
        return jax.pure_callback(functools.partial(_through_host, step, outputs), outputs, *arrays)
    return private.buffer_callback(run, outputs)(*arrays)


def _on_host(step: Step, context: Any, outputs: Sequence[jax.Array], *inputs: jax.Array) -> None:
    outputs, views = [each.__array__() for each in outputs], [each.__array__() for each in inputs]
    with runs.labelled(step):
        _fill(step, outputs, views)


def _on_device(step: Step, context: Any, outputs: Sequence[jax.Array], *inputs: jax.Array) -> None:
    """The guest works on XLA's stream, which orders every read, write and reuse of the buffers."""
    adapter = step.call.guest.adapter
    device = f"cuda:{inputs[0].__dlpack_device__()[1]}"
    with adapter.on_stream(device, context.stream), runs.labelled(step):
        views = [adapter.from_dlpack(_OnThisStream(each)) for each in (*outputs, *inputs)]
        _fill(step, views[: len(outputs)], views[len(outputs) :])


def _through_host(step: Step, types: Sequence[Any], *inputs: jax.Array) -> list[Any]:
    outputs = [np.empty(each.shape, each.dtype) for each in types]
    with runs.labelled(step):
        _fill(step, outputs, inputs)
    return outputs


class _OnThisStream:
    """A buffer for a consumer on XLA's own stream, where there is nothing to wait for."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self.__dlpack_device__ = buffer, buffer.__dlpack_device__

    def __dlpack__(self, **_: object) -> Any:
        return self._buffer.__dlpack__()


def _fill(step: Step, outputs: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> None:
    """Write the step's results into `outputs`. All the arrays are views that end with this call."""
    call = step.call
    inputs, samples = step.split(inputs)
    with call.guest.scope(call):
        results, _ = purity.launch(step, runs.enter(call, inputs), (), samples)
    for output, result in zip(outputs, results, strict=True):
        holder = owner_of(output)
        dtype = holder.dtype_of(output)
        found = rehearsal.check(call, result, output.shape, dtype)
        if found != dtype and found not in dtypes.INEXACT:
            with jax.enable_x64(False):
                call.host.admit(found, result, asked=False)  # raises if an integer does not fit
        between, device = (call.guest.adapter.name, call.host.name), holder.device_of(output)
        output[...] = Move(result, holder, device, dtype, lent=True, between=between).array
