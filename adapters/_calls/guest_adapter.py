"""`GuestAdapter`, which makes a library a guest of every host, given only the library's `vjp`.

Complex gradients follow torch's convention: that of `abs(z)**2` at `1+2j` is `2+4j`.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._arrays.namespace import NumPyNamespace
from gradbridge.adapters._arrays.views import LARGE
from gradbridge.adapters._calls.annotations import Annotations
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.comparison import agree, not_repeated
from gradbridge.adapters._calls.guests import CopyQueue, Guest
from gradbridge.adapters._calls.hosts import AutogradAdapter
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import Flat, LinearMap, Pullback, Spec, with_replaced
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import (
    Array,
    Function,
    Namespace,
    NativeDevice,
    NativeDType,
    Shape,
    Tree,
    TreeLeaf,
)


class GuestAdapter(AutogradAdapter):
    """The adapter of a library that differentiates its own functions.

    Supply `vjp`, `traced` and `detach`. Every host can then call a function of the library. A
    batch is a loop over its examples.
    Higher orders and forward mode are refused, unless `higher_order` is set.
    """

    higher_order = False  # `vjp` differentiates a function that calls `vjp` and its pullback
    copies_cotangents = False  # a pullback never writes, keeps or returns one, so none is copied
    queues_copies = False  # it has `queue_copy`, and its arrays are immutable

    @functools.cached_property
    def xp(self) -> Namespace:
        """The library's array API namespace. Without one, NumPy computes the tape's ops."""
        return NumPyNamespace(self)

    @functools.cached_property
    def computes_in_numpy(self) -> bool:  # type: ignore[override]
        return isinstance(self.xp, NumPyNamespace)

    @abc.abstractmethod
    def vjp(
        self, fn: Callable[..., list[Array]], primals: Sequence[Array]
    ) -> tuple[Sequence[Array], LinearMap]:
        """`fn(*primals)`, and its pullback.

        Args:
            fn: It returns a list of floating arrays, which may be empty.
            primals: The floating arrays to differentiate for. No two are the same object, and `fn`
                closes over none of them.

        Returns:
            The outputs, and a function from a cotangent for each output to a gradient for each
            primal. An unused output's cotangent is None, and a gradient may be None for zero. The
            pullback may be called many times. If it calls `fn` again, that sees the state of its
            first run, and the outputs are compared.
        """

    @abc.abstractmethod
    def traced(self, array: Array) -> str | None:
        """What to call the array if the library is differentiating or tracing it, else None."""

    @abc.abstractmethod
    def detach(self, array: Array) -> Array:
        """The same values, cut off from the library's differentiation."""

    def evaluate(self, fn: Callable[..., list[Array]], inputs: Sequence[Array]) -> list[Array]:
        """`fn(*inputs)`, for a call that is not differentiated.

        An output must be `traced` only if it depends on a traced array that `fn` closes over.
        """
        return fn(*inputs)

    def queue_copy(self, array: Array) -> Array:
        """A copy in new memory, which the library may put off until its next work, or `flush`."""
        return self.clone(array)

    def flush(self) -> None:
        """Finish the copies that this thread has queued."""

    def zeros(self, shape: Shape, like: Array) -> Array:
        zeros = np.zeros(shape, NUMPY.native_dtype(self.dtype_of(like)))
        return Move(zeros, self, self.device_of(like), constant=True, quiet=True).array

    def zeros_like(self, array: Array) -> Array:
        return self.zeros(tuple(self.shape_of(array)), array)

    def native_dtype_of(self, array: Array) -> NativeDType:
        return self.native_dtype(self.dtype_of(array))

    def native_device(self, array: Array) -> NativeDevice:
        return getattr(array, "device", None)

    def to_dlpack(self, array: Array) -> Array:
        """An array without DLPack of its own leaves as NumPy's, if `to_host` can make that."""
        has_protocol = hasattr(type(array), "__dlpack__")
        return (
            array if has_protocol or type(self).to_host is Adapter.to_host else self.to_host(array)
        )

    # The library must record the next five methods, so that gradients pass through them.

    def as_annotated(self, array: Array, annotation: object) -> Array:
        """An argument in the array type that its parameter's annotation names, if it names one."""
        return array

    def snapshot(self, array: Array) -> Array:
        """The array as it is now, such that a write to either one leaves the other alone."""
        return array if self.immutable else self.clone(array)

    def stack(self, arrays: Sequence[Array]) -> Array:
        """The arrays along a new first axis."""
        return self.xp.stack(arrays)

    def unstack(self, array: Array) -> Sequence[Array]:
        """The arrays along the first axis."""
        return [array[i, ...] for i in range(self.shape_of(array)[0])]

    def move_natively(self, array: Array, device: str, dtype: str) -> Array:
        """The array on a device and in a dtype, either of which it may have already."""
        if dtype != self.dtype_of(array):
            array = self.xp.astype(array, self.native_dtype(dtype))
        return array if device == self.device_of(array) else self.to_device(array, device)

    def guest(self) -> Guest:
        return VjpGuest(self)


def floating_among(adapter: Adapter, arrays: Sequence[Array]) -> list[int]:
    """The positions of the floating arrays."""
    return [i for i, dtype in enumerate(map(adapter.dtype_of, arrays)) if dtype in INEXACT]


class VjpGuest(Guest):
    """The guest's role, built from the methods of a `GuestAdapter`."""

    adapter: GuestAdapter

    def __init__(self, adapter: GuestAdapter) -> None:
        super().__init__(adapter)
        if adapter.queues_copies:
            self.copy_queue = CopyQueue(adapter.queue_copy, adapter.flush)

    def vjp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int], *, detaches: bool = False
    ) -> tuple[list[Array], Pullback]:
        """With `detaches`, the gradients leave the library, and nothing differentiates them."""
        adapter = self.adapter
        if not adapter.higher_order and any(map(adapter.traced, inputs)):
            raise self._first_order_only()
        results: list[list[Array]] = []  # a pullback that runs `fn` again adds to these
        floating: list[int] = []

        def floating_outputs(*primals: Array) -> list[Array]:
            results.append(outputs := fn(*with_replaced(inputs, wrt, primals)))
            floating[:] = floating_among(adapter, outputs)
            return list(map(outputs.__getitem__, floating))

        values, pullback = adapter.vjp(floating_outputs, list(map(inputs.__getitem__, wrt)))
        outputs, dtype_of = with_replaced(results.pop(), floating, values), adapter.dtype_of

        def pull(_: object, cotangents: Sequence[Array], keep: bool) -> Sequence[Array]:
            seeds, is_used = [], False
            for i in floating:
                if (seed := cotangents[i]) is not None:
                    if not adapter.higher_order and adapter.traced(seed):
                        raise self._first_order_only()
                    if dtype_of(seed) != (dtype := dtype_of(outputs[i])):
                        seed = self.cast(seed, dtype)
                    is_used = True
                seeds.append(seed)
            grads = pullback(seeds) if is_used else [None] * len(wrt)
            while results:
                if not all(map(agree, outputs, results.pop())):
                    raise not_repeated(f"A function of {adapter.name}")
            return self._detached(grads) if detaches else grads

        return outputs, Pullback(pull, copies_cotangents=adapter.copies_cotangents)

    def jvp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int], tangents: Sequence[Array]
    ) -> list[Array]:
        if not self.adapter.higher_order:
            raise self._first_order_only()
        return super().jvp(fn, inputs, wrt, tangents)

    def vmap(self, fn: Flat, inputs: Sequence[Array], batched: Sequence[bool]) -> list[Array]:
        pairs = list(zip(inputs, batched, strict=True))
        if size := self.shape_of(inputs[batched.index(True)])[0]:
            rows = [self.adapter.unstack(x) if flag else [x] * size for x, flag in pairs]
            results = [fn(*example) for example in zip(*rows, strict=True)]
            return [self.adapter.stack(column) for column in zip(*results, strict=True)]
        blank = [self.stand_ins([self._example_of(x)])[0] if flag else x for x, flag in pairs]
        return [self.adapter.zeros((0, *self.shape_of(each)), each) for each in fn(*blank)]

    def first_example(self, batch: Array) -> Array:
        return self.adapter.unstack(batch)[0]

    def cast(self, array: Array, dtype: str) -> Array:
        return self.adapter.move_natively(array, self.adapter.device_of(array), dtype)

    def fit(self, array: Array, like: Array) -> Array:
        return self.adapter.zeros_like(like) if array is None else super().fit(array, like)

    def shield(self, array: Array) -> Array:
        return self.adapter.snapshot(array)

    def exclusive(self, results: Sequence[Array], *, are_gradients: bool) -> dict[int, Array]:
        if self.copy_queue is None:
            return {}
        copy, nbytes = self.copy_queue.copy, self.adapter.nbytes
        large = [(i, x) for i, x in enumerate(results) if x is not None and nbytes(x) >= LARGE]
        return {i: x if are_gradients else copy(x) for i, x in large}  # see `_detached`

    def run(
        self, fn: Function, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf] | None = None
    ) -> Tree:
        """If the library would take another's recording array silently, that export raises."""
        if given is not None or not self.adapter.takes_recording_arrays:
            return fn(*leaves)
        with contextlib.ExitStack() as stack:
            for autograd in registry.graphs():
                stack.enter_context(autograd.refusing_exports())
            return fn(*leaves)

    def typed(
        self, call: Call, args: Sequence[Tree], kwargs: dict[str, Tree]
    ) -> tuple[Sequence[Tree], dict[str, Tree]]:
        if type(self.adapter).as_annotated is GuestAdapter.as_annotated:
            return args, kwargs
        function = call.function
        if (annotations := function.cache.get(Annotations)) is None:
            function.remember(Annotations, annotations := Annotations(function.fn))
        return annotations.applied(self._as_annotated, args, kwargs)

    def _as_annotated(self, argument: TreeLeaf, annotation: object) -> TreeLeaf:
        return self.adapter.as_annotated(argument, annotation) if self.owns(argument) else argument

    def precision(self, call: Call) -> AbstractContextManager[object]:
        """Raise for a floating dtype that the library lacks, rather than narrow it silently."""
        changes = call.function.dtype is not None  # or else floating dtypes arrive as they are
        for dtype in map(call.wanted, call.dtypes) if changes else call.dtypes:
            if dtype in INEXACT and not self.adapter.holds(dtype):
                self.adapter.admit(dtype, None, asked=True)
        return NOTHING

    def launch(
        self, call: Call, step: Step, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Array], Pullback | None]:
        """Run a step, and detach its results if they are derivatives.

        The function's own outputs stay attached. If one depends on a recording array that the
        function closes over, the caller can then see that, and raise.
        """
        if wrt:
            outputs, pullback = self.vjp(fn, inputs, wrt, detaches=True)
        else:
            outputs, pullback = self.adapter.evaluate(fn, inputs), None
        return self._detached(outputs) if step.derivatives else outputs, pullback

    def _detached(self, arrays: Sequence[Array]) -> list[Array]:
        """Derivatives, to leave the library. A lazy one computes them straight into new memory."""
        detach = self.copy_queue.copy if self.copy_queue else self.adapter.detach
        return [None if each is None else detach(each) for each in arrays]

    def _example_of(self, batch: Array) -> Spec:
        return Spec(self.shape_of(batch)[1:], self.dtype_of(batch), self.adapter.device_of(batch))

    def _first_order_only(self) -> BridgeRuntimeError:
        return BridgeRuntimeError(
            f"A function of {self.adapter.name} has first derivatives in reverse mode only, and "
            "this is a higher order or forward mode. Use reverse mode, or finite differences of "
            "the gradient. An adapter whose vjp can nest says so with higher_order."
        )
