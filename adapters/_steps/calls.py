"""A wrapped function, and one call of it seen as a function of flat arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradbridge.adapters._arrays import keys, trees
from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Array, Index, Tree
from gradbridge.adapters._steps import closures
from gradbridge.adapters._steps.bindings import Bindings
from gradbridge.adapters._steps.placement import PART, Placement, held
from gradbridge.adapters._steps.roles import Guest, TraceInfo, with_replaced

_REMEMBERED = 256
_UNKNOWN = TraceInfo()


class Changed(BridgeRuntimeError):
    """A function behaved otherwise than it had on an earlier run."""


@dataclasses.dataclass(eq=False)
class WrappedFunction:
    """What `wrap` was given, and what has been learnt about it."""

    fn: Callable[..., Any]
    guest: Guest
    device: str | None = None
    dtype: str | None = None
    out_shapes: Any = None
    keyed: bool = False  # it may draw random numbers only from a seed that the caller gives
    scaled: bool = False  # its host scales the gradient around each call

    def __post_init__(self) -> None:
        self.name = getattr(self.fn, "__name__", type(self.fn).__name__)
        self.compiled = self.guest.is_compiled(self.fn)
        self.memory: dict[Any, Any] = {}  # what can be worked out again
        self.staged: dict[str, Any] = {}  # what compiled graphs refer to by name

    def invoke(
        self, args: Sequence[Any], kwargs: dict[str, Any], bound: Bindings | None = None
    ) -> Tree:
        try:
            return (self.fn if bound is None else bound.function())(*args, **kwargs)
        except (TypeError, RuntimeError) as error:
            closures.blame(error, self.fn, self.guest.owns)
            raise

    def remember(self, key: Index, value: object) -> Any:
        if len(self.memory) >= _REMEMBERED:
            self.memory.clear()
        return self.memory.setdefault(key, value)


class Skeleton(NamedTuple):
    """A tree without its arrays."""

    structure: Any  # None for a lone array, or for arguments that are all positional arrays
    leaves: tuple[Any, ...]  # None in place of each array
    slots: tuple[int, ...]

    @classmethod
    def of(cls, structure: Any, leaves: Sequence[Any], slots: Sequence[int]) -> "Skeleton":
        return cls(
            structure, tuple(with_replaced(leaves, slots, [None] * len(slots))), tuple(slots)
        )

    def fill(self, arrays: Sequence[Array]) -> Tree:
        if self.structure is None:
            return arrays[0]
        return self.structure.unflatten(with_replaced(self.leaves, self.slots, arrays))


LONE = Skeleton(None, (), ())


class Call(Placement):
    """One call. It takes the host's arrays, once they are in the guest, and holds the rest."""

    __slots__ = (
        "__weakref__",
        "arguments",
        "bindings",
        "function",
        "line",
        "outputs",
        "result",
        "seeded",
        "staged",
        "trace_info",
        "transcript",
        "witness",
    )

    def __init__(
        self, function: WrappedFunction, host: Adapter, arguments: Skeleton, dtypes: Sequence[str]
    ) -> None:
        Placement.__init__(self, function.guest, host, function.device, function.dtype, dtypes)
        self.function, self.arguments = function, arguments
        self.result: Skeleton | None = None  # known after the first run or rehearsal
        self.outputs: Any = None  # a Spec of each, if it was rehearsed
        self.bindings: Bindings | None = None  # what the function read, if it is to run later
        self.transcript: Any = None  # and what it did then, until its host has finished tracing
        self.trace_info = _UNKNOWN
        self.line = events.users_line() if events.listeners else None
        self.seeded = False  # a seed follows its inputs
        self.staged = False  # the host runs it when and as often as it likes, so it must be pure
        self.witness: Any = None  # the first run, to hold a second one against

    def __repr__(self) -> str:
        return f"{self.guest.adapter.name}:{self.function.name}"

    def __call__(self, *inputs: Array) -> list[Any]:
        guest, function = self.guest, self.function
        arrays = list(inputs[: len(self.dtypes)])
        if not self.trace_info.only_reads_inputs:
            arrays = list(map(guest.shield, arrays))
        if self.dtype in PART:  # here, so that the cast is differentiated
            arrays = [
                guest.cast(array, self.arrives_as(dtype)) if KIND[dtype] == "real" else array
                for array, dtype in zip(arrays, self.dtypes, strict=True)
            ]
        if self.seeded:
            with guest.seeded(inputs[-1]):
                result = guest.run(self._invoke, arrays)
        else:
            result = guest.run(self._invoke, arrays)
        skeleton, outputs = (LONE, [result]) if guest.owns(result) else self._flatten(result)
        expected = self.result or skeleton
        if expected is not skeleton and not same_skeleton(expected, skeleton):
            raise Changed(
                f"{function.name} returned another tree, or other values besides arrays, than "
                f"expected: {_describe(skeleton)}, after {_describe(expected)}. Only arrays can "
                "change from run to run here. Return such values as arrays."
            )
        self.result = skeleton
        return outputs

    def _invoke(self, *arrays: Array) -> Tree:
        return self.function.invoke(*self.unflatten(arrays), self.bindings)

    def trial(self) -> "Call":
        """The same call, to be run for what it shows."""
        trial = Call(self.function, self.host, self.arguments, self.dtypes)
        trial.staged = True
        return trial

    def unflatten(self, arrays: Sequence[Array]) -> tuple[Sequence[Any], dict[str, Any]]:
        return (arrays, {}) if self.arguments.structure is None else self.arguments.fill(arrays)

    def comes_back(self, array: Array) -> bool:
        """Whether an object in the result is opened for this array's sake."""
        return self.guest.adapter is NUMPY or adapter_of(array) is not NUMPY

    def _is_output(self, leaves: Sequence[Any], slot: int) -> bool:
        """Whether this is a Python number that the host must get from each run, as an array.

        What stays in the skeleton is the trial's. A real run checks it, but a host drops a call
        that has no outputs.
        """
        if not isinstance(leaves[slot], int | float | complex):
            return False
        if self.result is not None:
            return self.result.structure is None or slot in self.result.slots
        return not isinstance(leaves[slot], int) or not any(map(self.guest.owns, leaves))

    def _flatten(self, result: Tree) -> tuple[Skeleton, list[Any]]:
        leaves, structure = keys.release(trees.flatten(result, self.comes_back, None))
        slots, outputs = [], []
        for slot, leaf in enumerate(leaves):
            if not self.guest.owns(leaf):
                if what := closures.tracked(leaf):
                    raise closures.error(what)
                if self.staged and self._is_output(leaves, slot):
                    leaf = np.asarray(leaf)
                if (owner := adapter_of(leaf)) is None:
                    trees.refuse_hidden(leaf, self.guest.owns, structure, slot)
                    continue
                if owner.takes_recording_arrays and self.guest.adapter.autograd is not None:
                    raise BridgeTypeError(
                        f"{self.function.name} returned an array of {owner.name}, whose ops drop "
                        f"the gradients of {self.guest.adapter.name}. Pass in as arguments the "
                        f"arrays of {owner.name} that it uses."
                    )
                dtype = held(owner.dtype_of(leaf), self.guest.adapter)
                leaf = Move(leaf, self.guest.adapter, None, dtype, copy=True).array
            slots.append(slot)
            outputs.append(leaf)
        if structure.is_leaf() and slots:
            return LONE, outputs
        return Skeleton.of(structure, leaves, slots), outputs


def same_skeleton(first: Skeleton, second: Skeleton) -> bool:
    if (first.structure, first.slots) != (second.structure, second.slots):
        return False
    return all(a is b or a == b for a, b in zip(first.leaves, second.leaves, strict=True))


def _describe(skeleton: Skeleton) -> str:
    return repr(skeleton.fill(["array"] * (len(skeleton.slots) if skeleton.structure else 1)))
