"""The two roles that a library plays in `wrap`. Any host works with any guest.

The *guest* is the library that a function is written in, and says how such a function is
differentiated. The *host* is the library of the arguments, and says how a foreign step joins its
autograd. Between them, functions take flat arrays and return a flat list, None stands for a
gradient that is absent, and complex gradients follow torch's convention.
"""

import abc
import contextlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._arrays.loans import Views
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.types import Array, Function, Namespace, Tree, TreeLeaf

if TYPE_CHECKING:
    from gradbridge.adapters._steps.calls import Call
    from gradbridge.adapters._steps.steps import Step

Flat = Callable[..., list[Any]]
NOTHING = contextlib.nullcontext()


class Spec(NamedTuple):
    """An array before it has values."""

    shape: tuple[int, ...]
    dtype: str
    device: str = "cpu"


class Pullback(NamedTuple):
    """`function(saved, cotangents, keep)` gives a gradient for each differentiated input.

    `saved` is `residuals`, followed by the inputs at the positions `reads`, which the host keeps.
    `keep` says that it will be called again. `weigh` gives the bytes that it holds besides.
    `views` of the inputs that it reads spare them a second crossing.
    """

    function: Callable[[Sequence[Any], Sequence[Any], bool], Sequence[Any]]
    residuals: Sequence[Any] = ()
    reads: Sequence[int] = ()
    weigh: Callable[[], int] | None = None
    views: Views | None = None

    def __call__(self, cotangents: Sequence[Array], keep: bool = False) -> Sequence[Any]:
        return self.function(self.residuals, cotangents, keep)


class TraceInfo(NamedTuple):
    """What a trial run showed of a function."""

    random: bool = False  # it draws from its library's global generator
    only_reads_inputs: bool = False  # it neither writes to them nor keeps them
    abstract: bool = False  # the trial needed no values, and so cost nothing for any size
    closes_over: str | None = None  # a tracked array that it uses without being given it
    nbytes: int = 0  # all that it allocated, if that was seen


def with_replaced(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    if len(items) == len(positions) == len(new):  # positions are always in order
        return list(new)
    replaced = list(items)
    for position, item in zip(positions, new, strict=True):
        replaced[position] = item
    return replaced


class Guest(abc.ABC):
    """How a function of one library is differentiated. Only `vjp` has no default."""

    index_dtype = "int32"  # what a host that has no wider integers means by int32

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    # Transformations. They nest: `fn` may itself call them.

    @abc.abstractmethod
    def vjp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback]:
        """`fn(*inputs)`, and its pullback to the inputs at the positions `wrt`."""

    def jvp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int], tangents: Sequence[Array]
    ) -> list[Any]:
        """A tangent for each floating output, and None for each other one."""
        outputs, pullback = self.vjp(fn, inputs, wrt)
        floating = [i for i, each in enumerate(outputs) if self.dtype_of(each) in dtypes.INEXACT]
        absent = [None] * len(outputs)

        # The pullback is linear, and the pullback of that is the derivative itself.
        def pull(*arrays: Array) -> list[Any]:
            grads = pullback(with_replaced(absent, floating, arrays[: len(floating)]), True)
            return [self.fit(grad, inputs[i]) for grad, i in zip(grads, wrt, strict=True)]

        ones = [self.fit(None, outputs[i]) + 1 for i in floating]
        # `inputs` go along to show whether an outer derivative is being taken.
        grads, push = self.vjp(pull, [*ones, *inputs], range(len(ones)))
        self.check_linear(pull, ones, grads)
        return with_replaced(absent, floating, list(map(self.fit, push(tangents, True), ones)))

    def check_linear(self, pull: Flat, seeds: Sequence[Array], grads: Sequence[Array]) -> None:
        """Raise if the backward that gave `grads` is not linear, as one that clips is not."""
        return

    def vmap(self, fn: Flat, inputs: Sequence[Array], batched: Sequence[bool]) -> list[Any]:
        """`fn` over the first axis of the batched inputs."""
        size = inputs[batched.index(True)].shape[0]
        rows = [
            self.xp.unstack(each) if flag else [each] * size
            for each, flag in zip(inputs, batched, strict=True)
        ]
        if size:
            results = [fn(*example) for example in zip(*rows, strict=True)]
            return [self.xp.stack(column) for column in zip(*results, strict=True)]
        blank = [
            self.xp.sum(each, axis=0, dtype=each.dtype) if flag else each
            for each, flag in zip(inputs, batched, strict=True)
        ]
        return [each[None, ...][:0, ...] for each in fn(*blank)]

    # Arrays as the transformations see them

    @property
    def xp(self) -> Namespace:
        return self.adapter.xp

    def owns(self, leaf: TreeLeaf) -> bool:
        return self.adapter.owns(leaf)

    def dtype_of(self, array: Array) -> str:
        return self.adapter.dtype_of(array)

    def values(self, array: Array) -> Array:
        """The library's own array behind one that is being differentiated."""
        return self.adapter.detach(array)

    def cast(self, array: Array, dtype: str) -> Array:
        """A cast that is differentiated."""
        return self.xp.astype(array, self.adapter.native_dtype(dtype))

    def fit(self, array: Array, like: Array) -> Array:
        """The array in the dtype and on the device of `like`. None becomes zeros."""
        if array is None:
            return self.xp.zeros_like(like)
        return array if array.dtype == like.dtype else self.cast(array, self.dtype_of(like))

    def shield(self, array: Array) -> Array:
        """The array as a function may have it that could write to its arguments."""
        return array

    # Running

    def run(
        self, fn: Function, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf] | None = None
    ) -> Tree:
        """`fn(*leaves)`, where it may write. `given` has them as a caller of this library did."""
        return fn(*leaves)

    def scope(self, call: "Call") -> AbstractContextManager[Any]:
        """The settings for all work on a foreign step, whichever thread does it."""
        return self.precision(call)

    def precision(self, call: "Call") -> AbstractContextManager[Any]:
        """The dtypes that the call needs, and no autocast from a caller of another library."""
        return NOTHING

    def seeded(self, seed: Array) -> AbstractContextManager[Any]:
        """Within `scope`, take the library's random numbers from a seed, a vector of uint32."""
        return NOTHING

    def modules(self, value: object) -> Iterable[Any]:
        """If the value is a module of the library: all its parts, each with a `training` flag."""
        return ()

    def new_seed(self) -> np.ndarray:
        """A seed from the library's global generator."""
        raise NotImplementedError("only a guest whose rehearsal finds random draws is asked")

    def is_compiled(self, fn: Callable[..., Any]) -> bool:
        """Whether `fn` is a fixed program, which never sees, keeps or changes a real array."""
        return False

    def borrower(self, call: "Call") -> Adapter | None:
        """If a call only reads its inputs, and only until it returns: whose arrays it takes."""
        return self.adapter if call.trace_info.only_reads_inputs else None

    def launch(
        self, step: "Step", inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback | None]:
        """Run a step on raw arrays, with a pullback if `wrt` names any inputs."""
        if wrt:
            return self.vjp(step.function(), inputs, wrt)
        return step.function()(*inputs), None

    def joined(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:  # noqa: B027
        """Hear of a call that ran in the library's own graph, for another library's backward."""

    def rehearse(
        self, call: "Call", specs: Sequence[Spec], inputs: Sequence[Array] | None
    ) -> tuple[list[Any], TraceInfo]:
        """Outputs of the right shapes and dtypes, from real inputs if the host has any."""
        return call(*(inputs or self.stand_ins(specs))), TraceInfo()

    def transcribe(self, call: "Call", specs: Sequence[Spec], notes: list[object]) -> bool:
        """Note the ops of a trial, forward and backward, or say that only its values can tell."""
        return False

    def stand_ins(self, specs: Sequence[Spec]) -> list[Any]:
        """Inputs that few functions refuse: zeros to index with, and well-conditioned matrices."""

        def stand_in(shape: tuple[int, ...], dtype: str, device: str) -> Array:
            values = np.full(shape, 0.25 if dtype in dtypes.INEXACT else 0, np.float32)
            if dtype in dtypes.INEXACT and len(shape) >= 2:
                values += np.eye(*shape[-2:], dtype=np.float32) / 2
            return Move(values, self.adapter, device, dtype, quiet=True).array

        return [stand_in(*spec) for spec in specs]


class Host(abc.ABC):
    """How a foreign step joins one library's autograd."""

    scales_steps = False  # it scales gradients inside a foreign step, so a scaled call must be one

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    @abc.abstractmethod
    def apply(self, call: "Call", arrays: Sequence[Array]) -> Sequence[Any]:
        """The call's flat outputs, as if an op of the library had computed them from `arrays`."""

    def is_eager(self, arrays: Sequence[Array]) -> bool:
        """Whether the arrays are plain values, outside any transformation."""
        return not any(map(self.adapter.traced, arrays))
