"""The callbacks of solvers, such as an ODE's rate or the function whose root is sought.

SciPy must get plain values from a callback. Yet the solution depends on every tracked value that
the callback uses, however it reaches them. `InputWatch` finds those in the graphs of its results.
"""

import functools
import gc
import inspect
import types
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.decisions import OBSERVER
from gradbridge.autodiff._engine.graph import Entry, Node, Read, Write, clock
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.branches import observing
from gradbridge.autodiff._scipy.values import SciPyValue, StandIn, each_leaf, is_tracked, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.buffers import read
from gradbridge.autodiff._writes.calls import kept_for_later


@dataclass(frozen=True)
class SolverCallback:
    """A user's function, with the arguments that a solver passes after its own."""

    function: Function
    args: tuple[SciPyValue, ...]

    def __call__(self, *first: object) -> SciPyValue:
        return self.function(*first, *self.args)

    def frozen(self) -> "SolverCallback":
        """A copy with the present values of the closure and arguments, for backward."""

        def copied(value: object) -> SciPyValue:
            if type(value := read(value)) is np.ndarray:
                return value.copy()
            if inspect.isfunction(value) and hasattr(value, "frozen"):  # from gb.differentiable
                return value.frozen()
            return kept_for_later(value)

        return SolverCallback(*each_leaf(copied, (self.function, self.args)))

    def holds_tracked(self) -> bool:
        """Whether a tracked value is in its arguments, its closure or its attributes."""
        pending, seen = [self.function, self.args], {}
        while pending:
            value = pending.pop()
            if id(value) in seen or isinstance(value, type | types.ModuleType | types.FrameType):
                continue
            seen[id(value)] = value
            if type(tensor := read(value)) is Tensor:
                if is_tracked(tensor):
                    return True
            elif type(value) is types.FunctionType and hasattr(value, "frozen"):
                pending.append(value.__wrapped__)  # type: ignore[attr-defined]
            elif type(value) is types.FunctionType:
                pending += value.__closure__, value.__defaults__, value.__kwdefaults__
            else:
                pending += gc.get_referents(value)
        return False


def _with_attributes_of(callback: Function) -> Function:
    """`functools.wraps`, to keep an event's `terminal`, unless it is a tracked spline."""
    return (lambda wrapper: wrapper) if isinstance(callback, StandIn) else functools.wraps(callback)


def with_args(callback: object, args: tuple[SciPyValue, ...]) -> SciPyValue:
    """The callback with SciPy's `args=` appended to each call.

    Any other option is returned itself.
    """
    if not callable(callback) or not args:
        return callback
    return _with_attributes_of(callback)(lambda *first: callback(*first, *args))


class InputWatch:
    """Finds the tracked values that some callbacks use, in the graphs of their results.

    A node that was recorded before this object was made is an *input*, whether the callback reached
    it as an argument, a closed-over variable, a global or an attribute. A tracked value that only
    decides a branch is an input too.
    """

    def __init__(self, name: str) -> None:
        self.name, self._start = name, clock()
        self.inputs: dict[Node, None] = {}  # in the order of their first use
        self._followed = weakref.WeakSet[Node]()

    def plain(self, callback: object, *, seen_outside: bool = False) -> SciPyValue:
        """Wrap a callback for SciPy: note the inputs that each call uses, and return plain arrays.

        With `seen_outside`, an enclosing solver also observes the callback's decisions, such as its
        comparisons. Otherwise they are hidden from that solver.
        """
        if not callable(callback):
            return plain(callback)

        @_with_attributes_of(callback)
        def watched(*args: object) -> SciPyValue:
            since, used = clock(), list[Node | None]()

            def note(leaf: object) -> SciPyValue:
                if type(leaf) is Tensor and is_tracked(leaf):
                    used.append(leaf._node)
                return leaf

            def observer(
                name: str, operands: Sequence[object], options: Mapping[str, object], result: object
            ) -> object:
                each_leaf(note, (operands, options))
                return outer(name, operands, options, result) if outer else result

            outer = OBSERVER.get() if seen_outside else None
            with observing(observer):
                result = each_leaf(note, callback(*args))
            self._add_inputs(used, since)
            return each_leaf(lambda x: plain(x).copy() if type(x) is Tensor else plain(x), result)

        return watched

    def _add_inputs(self, results: list[Node | None], since: int) -> None:
        """Add the inputs behind one call's results, and behind earlier results that it reused."""
        ends = [(results, since)]
        while ends:
            inputs, earlier = self.reached(*ends.pop())
            self.inputs.update(dict.fromkeys(inputs))
            ends += [([node], node.order) for node in earlier if node not in self._followed]
            self._followed.update(earlier)

    def reached(self, results: Sequence[Node | None], since: int) -> tuple[list[Node], list[Node]]:
        """Walk back from the results of a call that began at the clock's time `since`.

        Returns the inputs that it reaches, and the nodes from earlier calls, such as a reused
        buffer's.
        """
        inputs, earlier, seen, stack = [], [], set(), list(results)
        while stack:
            if (node := stack.pop()) in seen or node is None:
                continue
            seen.add(node)
            if type(node) is Entry and node.order > self._start:
                raise unsupported(
                    f"{self.name} with a callback that records in {node.adapter.name}",
                    "Move those values to NumPy before the solve",
                )
            if type(node) is Read and type(node.parents[0]) is Write:
                stack += node.parents  # written memory is one input, by whichever view it is read
            elif node.order < self._start:
                inputs.append(node)
            elif node.order < since:
                earlier.append(node)
            else:
                stack += node.parents
        return inputs, earlier

    def tensors(self) -> list[Tensor]:
        """A Tensor at each input's node, to ask backward for its gradient. The values are zeros."""
        if foreign := {node.adapter.name for node in self.inputs} - {NUMPY.name}:
            raise unsupported(
                f"{self.name} with a callback that uses a Tensor of {min(foreign)}",
                "Move that to NumPy before the solve",
            )
        return [zeros_at(node) for node in self.inputs]


def zeros_at(node: Node) -> Tensor:
    """A Tensor of zeros at this node, for where only its shape and its node are used."""
    return Tensor(np.broadcast_to(np.zeros((), node.dtype), node.shape), NUMPY, node)


def changed(name: str) -> BridgeRuntimeError:
    """The error for a callback that is no longer the function that SciPy solved with."""
    return BridgeRuntimeError(
        f"The callback of {name} no longer gives what it gave during the solve, and backward has "
        "to call it again. Pass scratch arrays and what changes later through args=, and draw "
        "random numbers before."
    )
