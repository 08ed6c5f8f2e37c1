"""The adapter for MLX. It uses only what an adapter from outside has.

An `mx.array` is a handle on values that never change. Assignment points the handle at new values,
and may reuse the old memory if no other handle has it. So gradbridge holds handles of its own.
The CPU and the GPU share one memory, which is "cpu" here.
"""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar, copy_context

import mlx.core as mx
import numpy as np

from gradbridge.adapters import HostAdapter
from gradbridge.adapters._calls.types import LinearMap
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeTypeError
from gradbridge.adapters._contract.types import NativeDevice, NativeDType

# True while MLX runs a backward rule of ours. Asking MLX whether it is differentiating is slow.
_IN_A_BACKWARD_RULE = ContextVar("gradbridge in an MLX rule", default=False)


class MLXAdapter(HostAdapter):
    name = "mlx"
    immutable = True
    honours_read_only = True
    imports_by_copy = True
    higher_order = True
    takes_recording_arrays = True

    def owns(self, array: object) -> bool:
        return isinstance(array, mx.array)

    def native_dtype(self, name: str) -> NativeDType:
        dtype = getattr(mx, "bool_" if name == "bool" else name, None)
        return dtype if isinstance(dtype, mx.Dtype) else None

    def dtype_name(self, dtype: NativeDType) -> str | None:
        return str(dtype).rpartition(".")[2] if isinstance(dtype, mx.Dtype) else None

    def holds(self, dtype: str) -> bool:
        return mx.default_device() == mx.cpu if dtype == "float64" else super().holds(dtype)

    def native_device(self, array: mx.array) -> NativeDevice:
        return None

    def device_of(self, array: mx.array) -> str:
        return "cpu"

    # Values

    def values(self, array: mx.array) -> mx.array:
        return array.__copy__()

    freeze = snapshot = values

    def to_host(self, array: mx.array) -> np.ndarray:
        if array.dtype == mx.bfloat16:  # the buffer protocol has no name for it
            import ml_dtypes

            return self.to_host(array.view(mx.uint16, stream=mx.cpu)).view(ml_dtypes.bfloat16)
        _evaluate(array)
        return np.asarray(memoryview(array.__copy__()).toreadonly())

    peek = to_host

    def from_host(self, host: np.ndarray, device: str) -> mx.array:
        return mx.array(host, mx.float64 if host.dtype == np.float64 else None)  # or it narrows

    def from_dlpack(self, array: object) -> mx.array:
        return mx.from_dlpack(array)

    def cast(self, array: mx.array, dtype: str) -> mx.array:
        return array.astype(self.native_dtype(dtype), stream=mx.cpu)

    def clone(self, array: mx.array) -> mx.array:
        return self.from_host(np.array(self.to_host(array), order="C"), "cpu")

    def finish(self, array: mx.array) -> None:
        _evaluate(array)

    def edit_mark(self, array: mx.array, *, thorough: bool) -> Hashable:
        """While a backup holds the old memory, an assignment has to use new memory."""
        return None if _is_tracer(array) else self.to_host(array).ctypes.data

    def backup(self, array: mx.array, *, thorough: bool) -> mx.array:
        return array.__copy__()

    # Differentiation

    def needs_gradient(self, array: mx.array) -> bool:
        return _in_transformation()  # an inner mx.grad unmarks the outer one's tracers

    def traced(self, array: mx.array) -> str | None:
        if not _in_transformation():
            return None
        # An inner mx.grad unmarks the outer one's tracers. Each is still a copy of its primal.
        ops = _ops_behind(array)
        is_traced = ("Copy" in ops or _is_tracer(array)) and ops[-1:] != ["StopGradient"]
        return "an array inside mx.grad or another transformation" if is_traced else None

    def refuse_unmarked(self, array: mx.array) -> None:
        """A computed primal that an inner mx.grad has unmarked looks just like a constant."""
        is_floating = mx.issubdtype(array.dtype, mx.inexact)
        if is_floating and _in_transformation() and _ops_behind(array)[-1:] != ["StopGradient"]:
            raise BridgeTypeError(
                "Inside mx.grad or another transformation, MLX does not show whether this array is "
                "being differentiated. To keep its gradient, use gb.wrap. If it is a constant, "
                "pass mx.stop_gradient of it, or convert it outside."
            )

    def detach(self, array: mx.array) -> mx.array:
        return mx.stop_gradient(array) if _in_transformation() else array.__copy__()

    def stack(self, arrays: Sequence[mx.array]) -> mx.array:
        return mx.stack(list(arrays))

    def move_natively(self, array: mx.array, device: str, dtype: str) -> mx.array:
        return array.astype(self.native_dtype(dtype))

    def vjp(
        self, fn: Callable[..., list[mx.array]], primals: Sequence[mx.array]
    ) -> tuple[Sequence[mx.array], LinearMap]:
        """`mx.vjp` wants the cotangents first, so it is given some that are filled in later.

        That serves one plain backward on this thread. Any other runs `fn` again, with the same
        random numbers.
        """
        key, stream = _random_key(), mx.default_stream(mx.default_device())
        outputs: list[mx.array] = []
        if _in_transformation():
            deferred = []
            outputs += map(self.snapshot, fn(*primals))
        else:
            deferred = _deferred_gradient(fn, primals, outputs)

        def pullback(cotangents: Sequence[mx.array]) -> Sequence[mx.array]:
            # Each thread has a stream of its own, and cannot evaluate what another has left lazy.
            is_ours = stream == mx.default_stream(mx.default_device())
            if deferred and is_ours and not _in_transformation():
                values = [None if each is None else self.to_host(each) for each in cotangents]
                if (grads := deferred.pop()(values)) is not None:
                    return grads
            used = [i for i, each in enumerate(cotangents) if each is not None]

            def used_outputs(*arrays: mx.array) -> list[mx.array]:
                # mx.vjp loses a cotangent unless each output is a node of its own, and not stopped.
                found = fn(*arrays)
                return [mx.expand_dims(found[i], 0) for i in used]

            given = [mx.expand_dims(cotangents[i], 0) for i in used]
            later = _random_key()
            mx.random.seed(key)
            try:
                again, grads = mx.vjp(used_outputs, list(primals), given)
            finally:
                mx.random.seed(later)
            _evaluate(again, grads)  # both will be read, and each evaluation has a fixed cost
            return grads

        return outputs, pullback

    def attach(
        self, inputs: list[mx.array], outputs: list[mx.array], vjp: LinearMap, jvp: LinearMap
    ) -> Sequence[mx.array]:
        def backward(_: object, cotangents: list[mx.array], __: object) -> list[mx.array]:
            # The flag ends with this copy of the context, even after a Ctrl-C.
            (context := copy_context()).run(_IN_A_BACKWARD_RULE.set, True)
            pairs = zip(context.run(vjp, cotangents), inputs, strict=True)
            return [mx.zeros_like(like) if grad is None else grad for grad, like in pairs]

        op = mx.custom_function(lambda _: outputs)
        op.vjp(backward)
        op.jvp(lambda _, tangents: jvp(tangents))
        return op(inputs)


def _deferred_gradient(
    fn: Callable[..., list[mx.array]], primals: Sequence[mx.array], outputs: list[mx.array]
) -> list[Callable[[Sequence[np.ndarray | None]], list[mx.array] | None]]:
    """Run `fn`, add its results to `outputs`, and build its gradient without computing that.

    MLX is lazy, so the cotangents can be memory that is written afterwards. Returns a list with the
    function that writes them, which gives the gradients, or None if they are not to be trusted. The
    list is empty if MLX cannot build the gradient of every output.
    """
    memory: list[mx.array] = []
    is_written = mx.array([0])
    # A custom backward in Python may compute with its cotangent at once. That evaluates this too.
    was_written = is_written + 0

    def cotangent(output: mx.array) -> mx.array:
        memory.append(mx.array(np.zeros(output.nbytes, np.uint8)))
        return mx.depends(memory[-1].view(output.dtype).reshape(1, *output.shape), was_written)

    def tapped(*arrays: mx.array) -> mx.array:
        outputs.extend(each.__copy__() for each in fn(*arrays))
        ran.append(True)
        tap = mx.custom_function(lambda _: mx.array(0.0))
        tap.vjp(lambda *_: list(map(cotangent, outputs)))
        return tap([mx.expand_dims(each, 0) for each in outputs])

    def finish(cotangents: Sequence[np.ndarray | None]) -> list[mx.array] | None:
        for buffer, values in zip(memory, cotangents, strict=False):
            if values is not None:
                np.asarray(buffer)[:] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        np.asarray(is_written)[0] = 1
        mx.eval(grads, was_written)
        # The zeros of an unused output turn an infinite slope into NaN.
        unsure = any(each is None for each in cotangents) and any(mx.isnan(x).any() for x in grads)
        return grads if was_written.item() and not unsure else None

    ran: list[bool] = []
    try:
        grads = mx.vjp(tapped, list(primals), [mx.array(1.0)])[1]
    except Exception:
        if not ran:
            raise
        return []
    return [finish]


def _is_tracer(array: mx.array) -> bool:
    # The attempt must fail in any case, since computing would free the array's graph.
    return _is_refused(mx.depends(_blanks()[0], array))


def _in_transformation() -> bool:
    return _IN_A_BACKWARD_RULE.get() or _is_refused(_blanks()[1])


def _is_refused(blank: mx.array) -> bool:
    """MLX shows a tracer in one way only: it refuses even to try computing it in the background."""
    try:
        mx.async_eval(blank)
    except (ValueError, RuntimeError) as error:  # the second says that it found no values
        return isinstance(error, ValueError)
    return False


@functools.cache
def _blanks() -> tuple[mx.array, mx.array]:
    """Two arrays without values. The first is never a tracer; the second, in any transformation."""
    kept: list[mx.array] = []

    def keep(blank: mx.array) -> mx.array:
        kept.extend([blank, mx.stop_gradient(blank)])
        return blank

    def check(tracer: mx.array) -> mx.array:
        if not (_is_refused(kept[1]) and _is_refused(mx.depends(kept[0], tracer))):
            raise BridgeRuntimeError(
                f"MLX {mx.__version__} does not show gradbridge what it is differentiating, so "
                "gradients could be lost. Install MLX 0.32, or upgrade gradbridge."
            )
        return tracer

    mx.vmap(keep)(mx.zeros(1))
    mx.vjp(check, [one := mx.array(1.0)], [one])
    return kept[0], kept[1]


def _ops_behind(array: mx.array) -> list[str]:
    """The ops of the array's graph, its own last. MLX shows that graph only as a drawing."""
    mx.export_to_dot(drawing := io.StringIO(), array)
    return re.findall(r'\[label ="(\w+)"', drawing.getvalue())


def _evaluate(*arrays: mx.array | list[mx.array]) -> None:
    """`mx.eval`, without harm to a derivative that is being taken.

    After an inner `mx.grad`, a plain `mx.eval` frees graph that the outer needs, whose gradient is
    then silently wrong. Inside a backward rule MLX frees nothing, so this evaluates inside one.
    """
    if not _in_transformation():
        return mx.eval(arrays)
    try:
        if _IN_A_BACKWARD_RULE.get():
            return mx.eval(arrays)
        op = mx.custom_function(lambda x: x)
        op.vjp(lambda _, cotangent, __: mx.eval(arrays) or cotangent)
        mx.vjp(op, [one := mx.array(1.0)], [one])
    except ValueError as error:
        raise BridgeTypeError(
            "This MLX array has no values, as inside mx.compile and mx.vmap, from where MLX cannot "
            "reach another library. Call the wrapped function outside the compiled part, and give "
            "it the whole batch or loop over the examples."
        ) from error


def _random_key() -> int:
    """The state of this thread's generator, as the seed that restores it."""
    high, low = mx.random.state[0].tolist()
    return high << 32 | low
