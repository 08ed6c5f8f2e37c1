"""The guest's role in `wrap`: how a function of one library is differentiated.

The functions here take flat arrays and return a flat list. None stands for a gradient of zero, and
complex gradients follow torch's convention.
"""

import abc
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._arrays.move import Move, on_host
from gradbridge.adapters._calls import linearity
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import (
    Flat,
    Pullback,
    Spec,
    StaticArguments,
    Traits,
    with_replaced,
)
from gradbridge.adapters._contract import blocks
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array, Function, Namespace, Shape, Tree, TreeLeaf

# Each gives a block that undoes a mode of a layer above, or `NOTHING`. The tape adds its `no_grad`.
RESETS: list[Callable[[], AbstractContextManager[Any]]] = []


class CopyQueue(NamedTuple):
    """Copies that the library makes along with its next work, or else as this block ends.

    Until then, the memory that they are made from must not change.
    """

    copy: Callable[[Array], Array]
    flush: Callable[[], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.flush()


class Guest(abc.ABC):
    """Any host works with any guest. Only `vjp` has no default."""

    copy_queue: CopyQueue | None = None

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    # Transformations. They nest: `fn` may itself call them.

    @abc.abstractmethod
    def vjp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        """`fn(*inputs)`, and its pullback to the inputs at the positions `wrt`."""

    def jvp(
        self, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int], tangents: Sequence[Array]
    ) -> list[Array]:
        """A tangent for each floating output, and None for each other one.

        This default is the double-backward trick: a pullback is linear in its cotangents, so the
        pullback of the pullback is the derivative itself.
        """
        outputs, pullback = self.vjp(fn, inputs, wrt)
        floating = [i for i, each in enumerate(outputs) if self.dtype_of(each) in dtypes.INEXACT]
        absent = [None] * len(outputs)

        def pull(*arrays: Array) -> list[Array]:
            grads = pullback(with_replaced(absent, floating, arrays[: len(floating)]), True)
            return [self.fit(grad, inputs[i]) for grad, i in zip(grads, wrt, strict=True)]

        probes = [
            self.constant(linearity.probe(self.spec_of(outputs[i])), outputs[i]) for i in floating
        ]
        # `inputs` go along to show whether an outer derivative is being taken.
        grads, push = self.vjp(pull, [*probes, *inputs], range(len(probes)))
        pushed = list(map(self.fit, push(tangents, True), probes))
        scaled = [pull(*(self.times(x, factor) for x in probes)) for factor in linearity.FACTORS]
        primal = [inputs[i] for i in wrt], [outputs[i] for i in floating]
        groups = [*primal, list(tangents), pushed, probes, grads, *scaled]
        return with_replaced(absent, floating, self.checked(pushed, linearity.check, groups))

    def checked(
        self, results: list[Array], check: Callable[..., None], groups: list[list[Array]]
    ) -> list[Array]:
        """The results, once `check` has seen the values of each group as a list of NumPy arrays."""
        check(*([on_host(self.values(each)) for each in group] for group in groups))
        return results

    def vmap(self, fn: Flat, inputs: Sequence[Array], batched: Sequence[bool]) -> list[Array]:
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

    def first_example(self, batch: Array) -> Array:
        return batch[0, ...]

    # Arrays as the transformations see them

    @property
    def xp(self) -> Namespace:
        return self.adapter.xp

    def owns(self, leaf: TreeLeaf) -> bool:
        return self.adapter.owns(leaf)

    def dtype_of(self, array: Array) -> str:
        return self.adapter.dtype_of(array)

    def shape_of(self, array: Array) -> Shape:
        return tuple(self.adapter.shape_of(array))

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
        dtype = self.dtype_of(like)
        return array if self.dtype_of(array) == dtype else self.cast(array, dtype)

    def spec_of(self, array: Array) -> Spec:
        adapter = self.adapter
        device = adapter.device_of(self.values(array))
        return Spec(self.shape_of(array), self.dtype_of(array), device)

    def constant(self, values: np.ndarray, like: Array) -> Array:
        """NumPy's values in the dtype and on the device of `like`."""
        _, dtype, device = self.spec_of(like)
        return Move(values, self.adapter, device, dtype, constant=True, quiet=True).array

    def times(self, array: Array, factor: float) -> Array:
        if self.adapter.computes_in_numpy:
            return self.constant(np.asarray(on_host(self.values(array)) * factor), array)
        return array * self.constant(np.array(factor, np.float32), array)

    def shield(self, array: Array) -> Array:
        """A version of the array to which the function may write without harm to the original."""
        return array

    def version(self, array: Array) -> Hashable:
        """Something that differs once the array has been written, or None if nothing tells."""
        owner = adapter_of(array)
        return 0 if isinstance(array, np.generic) or (owner and owner.immutable) else None

    # Running

    def run(
        self, fn: Function, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf] | None = None
    ) -> Tree:
        """`fn(*leaves)`, where it may write. `given` has them as a caller of this library did."""
        return fn(*leaves)

    def typed(
        self, call: Call, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments in the array types that the function asks for, if the library has many."""
        return args, kwargs

    def scope(self, call: Call) -> AbstractContextManager[Any]:
        """The block for all work on a foreign step, which no mode of the caller's reaches."""
        own = self.settings(call)
        for reset in RESETS:
            if (other := reset()) is not NOTHING:
                own = blocks.together(other, own)
        return own

    def settings(self, call: Call) -> AbstractContextManager[Any]:
        """The library's own settings for that work, whichever thread does it."""
        return self.precision(call)

    def precision(self, call: Call) -> AbstractContextManager[Any]:
        """The dtypes that the call needs, and none of the library's own autocast from outside."""
        return NOTHING

    def borrower(self, call: Call) -> Adapter | None:
        """The library to which the call's inputs can be lent, or None if they must be copied.

        They can be lent if the call only reads them, and only until it returns.
        """
        return self.adapter if call.traits.only_reads_inputs else None

    def exclusive(self, results: Sequence[Array], *, are_gradients: bool) -> dict[int, Array]:
        """By position, the values of large results in memory that the function cannot reach.

        Only those are named that cost less than a copy. The caller drops gradients at once, but it
        goes on holding other results, to compare them with a second run's.
        """
        return {}

    def launch(
        self, call: Call, step: Step, fn: Flat, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Array], Pullback | None]:
        """Run `fn`, which is the step as a function, with a pullback if `wrt` names any inputs."""
        return self.vjp(fn, inputs, wrt) if wrt else (fn(*inputs), None)

    def static_arguments(self, fn: Function) -> StaticArguments | None:
        """The static arguments of a jitted `fn`, or None if `fn` is not compiled.

        A compiled function is a fixed program, which never sees, keeps or changes a real array.
        """
        return None

    def launch_compiled(
        self, call: Call, step: Step, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Array], Pullback | None, Skeleton]:
        """`launch` for such a program, which also gives the rest of the function's result."""
        raise NotImplementedError("only a guest that has compiled functions is asked")

    def joined(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:  # noqa: B027
        """Hear of a call that ran in the library's own graph, for another library's backward."""

    # Random numbers, for a library with a global generator

    def generators(self) -> object:
        """The state of the global generators, or None. It equals a later one if nobody draws."""
        return None

    def new_seed(self) -> np.ndarray:
        """Two uint32 from the global generator."""
        return np.zeros(2, np.uint32)

    def drawing_from(self, seed: Array, generators: object) -> AbstractContextManager[Any]:
        """Within `launch`, take random numbers from a seed, or else from such a state."""
        return NOTHING

    # Shape inference

    def try_out(
        self, trial: Flat, specs: Sequence[Spec], inputs: Sequence[Array] | None
    ) -> tuple[list[Array], Traits]:
        """Outputs of the right shapes and dtypes, from real inputs if the host has any.

        `trial` may be called any number of times, and leaves no trace.
        """
        return trial(*(inputs or self.stand_ins(specs))), Traits()

    def stand_ins(self, specs: Sequence[Spec]) -> list[Array]:
        """Inputs that few functions refuse: zeros to index with, and well-conditioned matrices."""

        def stand_in(shape: tuple[int, ...], dtype: str, device: str) -> Array:
            values = np.full(shape, 0.25 if dtype in dtypes.INEXACT else 0, np.float32)
            if dtype in dtypes.INEXACT and len(shape) >= 2:
                values += np.eye(*shape[-2:], dtype=np.float32) / 2
            return Move(values, self.adapter, device, dtype, quiet=True).array

        return [stand_in(*spec) for spec in specs]
