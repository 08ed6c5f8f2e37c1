"""Running a step inside a compiled XLA program, on XLA's own buffers and stream."""

import atexit
import collections
import contextlib
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from gradbridge.adapters._arrays import dtypes, host_memory, views
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._calls import shape_inference
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.routes import transit_for_buffers
from gradbridge.adapters._calls.staged import StagedCall
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._jax import nesting, private

_shape = operator.attrgetter("shape")


class XlaBuffer(Protocol):
    """XLA's memory, until the callback returns."""

    def __array__(self) -> np.ndarray: ...
    def __dlpack__(self) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


def call(
    staged: StagedCall, step: Step, arrays: Sequence[jax.Array], types: Sequence[Any], platform: str
) -> Sequence[jax.Array]:
    """Stage the step. Device memory is copied to the host only for a guest that cannot reach it."""
    _finish_at_exit(staged.call.host)
    outputs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
    on_device = platform == "cuda" and _joins_xlas_stream(staged.guest.adapter)
    callback = _Callback(staged, step, arrays, outputs, on_device)
    if platform != "cpu" and not on_device:
        return jax.pure_callback(callback.through_host, outputs, *arrays)
    run = callback.on_device if on_device else callback.on_host
    return private.buffer_callback(run, outputs)(*arrays)


class _Callback:
    """One step of one program. The arrays that it is given end with each run."""

    def __init__(
        self,
        staged: StagedCall,
        step: Step,
        inputs: Sequence[jax.Array],
        outputs: Sequence[Any],
        on_device: bool,
    ) -> None:
        self._staged, self._step, self._outputs = staged, step, outputs
        self._direction = step.direction
        given = [each.dtype for each in inputs]
        self._transit = functools.cache(
            functools.partial(transit_for_buffers, staged.guest, staged.call, given)
        )
        self._spare = nesting.spare_device()
        own = inputs[: step.derivatives[0].arity] if step.derivatives else inputs
        sizes = [each.size * each.dtype.itemsize for each in own]
        sizes = sizes if step.graphs else []
        # XLA may reuse an input's memory before backward. So it is watched by address, or copied.
        self._watched = [i for i, size in enumerate(sizes) if on_device or size > views.SMALL]
        self._copied = [i for i in range(len(own)) if i not in self._watched and step.stores]
        # Where each output would lie in one pack, if they are many and small, as gradients can be.
        self._shapes = list(map(_shape, outputs))
        ends = list(itertools.accumulate(map(math.prod, self._shapes), initial=0))
        is_many = len(outputs) >= views.MANY and ends[-1] * outputs[0].dtype.itemsize <= views.LARGE
        is_alike = len({each.dtype for each in outputs}) == 1
        packs = is_many and is_alike and staged.call.function.guest.packs_transfers
        self._parts = list(map(slice, ends, ends[1:])) if packs else []

    def on_host(self, _: object, outputs: Sequence[XlaBuffer], *inputs: XlaBuffer) -> None:
        nesting.run_apart(self._spare, self._fill, outputs, inputs, NUMPY, "cpu", np.asarray)

    def on_device(self, context: Any, outputs: Sequence[XlaBuffer], *inputs: XlaBuffer) -> None:
        """The guest works on XLA's stream, which orders every read, write and reuse of a buffer."""
        adapter = self._staged.guest.adapter
        device = f"cuda:{inputs[0].__dlpack_device__()[1]}"

        def view(buffer: XlaBuffer) -> Array:
            return adapter.from_dlpack(buffer.__dlpack__())

        with adapter.on_stream(device, context.stream):
            nesting.run_apart(self._spare, self._fill, outputs, inputs, adapter, device, view)

    def through_host(self, *inputs: jax.Array) -> list[np.ndarray]:
        outputs = [np.empty(each.shape, each.dtype) for each in self._outputs]
        self.on_host(None, outputs, *inputs)
        return outputs

    def _fill(
        self,
        outputs: Sequence[XlaBuffer],
        inputs: Sequence[XlaBuffer],
        holder: Adapter,
        device: str,
        view: Callable[[XlaBuffer], Array],
    ) -> None:
        """Write the step's results into `outputs`. `view` gives a buffer as `holder`'s array."""
        staged, step, call = self._staged, self._step, self._staged.call
        with events.origin(self._direction, call.line), staged.guest.scope(call):
            transit, addresses = self._transit(device), {}
            arrays = [] if step.derivatives else list(map(view, inputs))
            for i in self._watched:
                addresses[i] = _address(arrays[i] if arrays else view(inputs[i]), holder)
            if step.derivatives:
                results = staged.derivative(step, inputs, view, transit, addresses)
            else:
                for i in self._copied:
                    arrays[i] = arrays[i].copy()
                results, _, key = staged.forward(step, arrays, transit, addresses)
                if key is not None:
                    _write_key(view(outputs[-1]), key, holder, device)
            targets = list(map(view, outputs[: len(results)]))
            if holder is NUMPY:
                self._write_on_host(results, targets)
            else:
                _write_all(call, results, targets, holder, device)

    def _write_on_host(self, results: Sequence[Array], outputs: Sequence[np.ndarray]) -> None:
        if self._parts and (pack := self._as_one(results)) is not None:
            for output, part in zip(outputs, self._parts, strict=True):
                output.ravel()[...] = pack[part]
            return
        call = self._staged.call
        found = views.peeked(results)
        for i, output in enumerate(outputs):
            if (
                (view := found[i]) is None
                or view.shape != output.shape
                or view.dtype != output.dtype
            ):
                output[...] = 0 if results[i] is None else _fitted(call, results[i], output)
                continue
            output[...] = view
            if events.listeners:
                events.announce_crossing(results[i], view, None, call.outward)

    def _as_one(self, results: Sequence[Array]) -> views.View:
        """The results end to end, if all are as expected. One view costs far less than many."""
        guest = self._staged.call.function.guest
        if events.listeners or len(set(map(type, results))) > 1 or not guest.owns(results[0]):
            return None
        found = list(map(_shape, results)), set(guest.dtypes_of(results))
        if found != (self._shapes, {self._outputs[0].dtype.name}):
            return None
        is_on_cpu = set(guest.devices_of(results)) == {"cpu"}
        return guest.peek(guest.packed(results)) if is_on_cpu else None


def _write_all(
    call: Call, results: Sequence[Array], outputs: Sequence[Array], holder: Adapter, device: str
) -> None:
    """Copy the results to their outputs on a GPU, with a kernel and at most one wait per dtype."""
    groups = collections.defaultdict(list)
    for result, output in zip(results, outputs, strict=True):
        if result is None:
            output[...] = 0
            continue
        found = shape_inference.check(call, result, output.shape, dtype := holder.dtype_of(output))
        moved = Move(
            result, holder, device, found, lent=True, between=(holder.name, call.host.name)
        )
        groups[found, dtype].append((moved.array, output))
    for (found, dtype), pairs in groups.items():
        sources, targets = zip(*pairs, strict=True)
        if found != dtype and found not in dtypes.INEXACT:
            _check_range(call, holder.packed(sources), found)
        elif found != dtype:
            sources = tuple(holder.cast(each, dtype) for each in sources)
        holder.copy_all(sources, targets)


def _check_range(call: Call, integers: Array, dtype: str) -> None:
    """Raise unless the integers fit the narrower dtype that JAX has for them."""
    with jax.enable_x64(False):
        call.host.admit(dtype, integers, asked=False)


def _fitted(call: Call, result: Array, output: np.ndarray) -> np.ndarray:
    """The result in NumPy, to be copied to `output`. A cast is all that it may need."""
    dtype = NUMPY.dtype_of(output)
    found = shape_inference.check(call, result, output.shape, dtype)
    if found != dtype and found not in dtypes.INEXACT:
        _check_range(call, result, found)
    return Move(result, NUMPY, "cpu", dtype, lent=True, between=call.outward).array


def _joins_xlas_stream(guest: Adapter) -> bool:
    streams = guest.streams
    return streams is not None and streams.takes_capsules and "cuda:0" in guest.devices()


def _address(array: Array, holder: Adapter) -> int:
    return host_memory.address(array) if holder is NUMPY else holder.buffer(array)[0]


def _write_key(output: Array, key: np.ndarray, holder: Adapter, device: str) -> None:
    if holder is NUMPY:
        output[...] = key
    elif key.ndim == 1:  # as kernels' arguments, where an upload would wait for the stream
        output[:1], output[1:2], output[2:] = key.tolist()
    else:
        output[...] = Move(key, holder, device, quiet=True).array


@functools.cache
def _finish_at_exit(adapter: Adapter) -> None:
    """A callback that starts while the interpreter ends aborts the process, so wait for them."""
    process = os.getpid()

    @atexit.register  # later than JAX's own handler, and so run before it
    def finish() -> None:
        if os.getpid() != process:  # a forked child has none of XLA's threads
            return
        for device in adapter.devices():  # a new program runs after all that were dispatched
            with contextlib.suppress(RuntimeError):
                adapter.drain(device)
        for array in jax.live_arrays():  # but for those that span several devices
            with contextlib.suppress(RuntimeError, ValueError):
                array.block_until_ready()
