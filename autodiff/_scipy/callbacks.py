"""A solver's callback: plain values for SciPy, and derivatives for whatever it closes over."""

import functools
import gc
import inspect
import types
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _modes, xp
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.decisions import OBSERVER
from gradbridge.autodiff._engine.graph import Entry, Node, Read, Write, clock
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.branches import observing
from gradbridge.autodiff._scipy.mechanisms import linear
from gradbridge.autodiff._scipy.values import Argument, StandIn, each_leaf, is_tracked, plain
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._writes.buffers import read
from gradbridge.autodiff._writes.calls import as_value


@dataclass(frozen=True)
class SolverCallback:
    """A user's function, with the arguments that a solver passes after its own."""

    function: Function
    args: tuple[Argument, ...]

    def __call__(self, *first: Argument) -> Argument:
        return self.function(*first, *self.args)

    def frozen(self) -> "SolverCallback":
        """A copy that later assignments do not reach: by backward, a loop has moved on."""

        def kept(value: Argument) -> Argument:
            if type(value := read(value)) is np.ndarray:
                return value.copy()
            if inspect.isfunction(value) and hasattr(value, "frozen"):  # from gb.differentiable
                return value.frozen()
            return as_value(value)

        return SolverCallback(*each_leaf(kept, (self.function, self.args)))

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


def _like(callback: Function) -> Function:
    """A decorator that passes on a function's attributes, and not the parts of a spline."""
    return (lambda wrapper: wrapper) if isinstance(callback, StandIn) else functools.wraps(callback)


def with_args(callback: Argument, args: tuple[Argument, ...]) -> Argument:
    """An option that may be a callback, with `args` and with the attributes that an event has."""
    if not callable(callback) or not args:
        return callback
    return _like(callback)(lambda *first: callback(*first, *args))


class InputWatch:
    """Finds the tracked values that some callbacks use, in the graphs of their results.

    Whatever was recorded before this was made is an input, however the callback got at it: as an
    argument, a closed-over variable, a global or an attribute. So is what only decides a branch.
    """

    def __init__(self, name: str) -> None:
        self.name, self._start = name, clock()
        self.inputs: dict[Node, None] = {}  # in the order of their first use
        self._followed = weakref.WeakSet[Node]()

    def plain(self, callback: Argument, *, seen_outside: bool = False) -> Argument:
        """The callback for SciPy to call, with Tensors taken out of its results.

        Unless they are `seen_outside`, its decisions are hidden from a solver around this one.
        """
        if not callable(callback):
            return plain(callback)

        @_like(callback)
        def watched(*args: Argument) -> Argument:
            since, used = clock(), list[Node | None]()

            def note(leaf: Argument) -> Argument:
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
            self._follow(used, since)
            return each_leaf(lambda x: plain(x).copy() if type(x) is Tensor else plain(x), result)

        return watched

    def _follow(self, results: list[Node | None], since: int) -> None:
        """What an earlier call left, as in a cache, may lead to inputs that it did not use."""
        ends = [(results, since)]
        while ends:
            inputs, earlier = self.reached(*ends.pop())
            self.inputs.update(dict.fromkeys(inputs))
            ends += [([node], node.order) for node in earlier if node not in self._followed]
            self._followed.update(earlier)

    def reached(self, results: Sequence[Node | None], since: int) -> tuple[list[Node], list[Node]]:
        """The inputs of one call, and what it used of earlier calls, such as a buffer."""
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
        """The inputs' places in the graph. Their values are not needed, and are zeros."""
        if foreign := {node.adapter.name for node in self.inputs} - {NUMPY.name}:
            raise unsupported(
                f"{self.name} with a callback that uses a Tensor of {min(foreign)}",
                "Move that to NumPy before the solve",
            )
        return [_at(node) for node in self.inputs]


def _at(node: Node) -> Tensor:
    return Tensor(np.broadcast_to(np.zeros((), node.dtype), node.shape), NUMPY, node)


class Linearised:
    """A function at one point: its value, and products with its Jacobian and with the adjoint.

    If the function may store what it computes, give the point a past on the tape: a leaf of our own
    would look like someone else's recording.
    """

    def __init__(self, function: Function, point: Operand, watch: InputWatch | None = None) -> None:
        since = clock()
        with _modes.changed(grad=True, balanced=False, autocast=None):
            argument = backward.argument(
                point if type(point) is Tensor else Tensor(np.array(point), NUMPY)
            )
            self._inputs = [_at(argument._node), *(watch.tensors() if watch else ())]  # type: ignore[arg-type]
            self._out = xp.reshape(array_of(function(argument)), -1)
            self._tracked = is_tracked(self._out)
        self.value, self._earlier = np.array(plain(self._out)), []
        if watch and self._tracked:
            inputs, earlier = watch.reached([self._out._node], since)
            if any(node not in watch.inputs for node in inputs):
                raise changed(watch.name)
            self._earlier = list(map(_at, earlier))

    def _gradients(self, weights: Operand, create_graph: bool) -> list[Operand]:
        """A buffer that each call fills again has a long past. That is walked only if it counts."""
        for earlier in self._earlier, []:
            ends = [*self._inputs, *earlier]
            found = backward.gradients(
                [self._out], [weights], ends, retain_graph=True, create_graph=create_graph
            )
            if not any(each is not None and xp.any(each) for each in found[len(self._inputs) :]):
                break
            self._earlier = []
        return found[: len(self._inputs)]

    def pull(self, weights: np.ndarray) -> np.ndarray:
        """The gradients of the point and of the watched inputs, in one vector."""
        weights = weights if np.iscomplexobj(self.value) else weights.real
        found = self._gradients(weights, False) if self._tracked else [None] * len(self._inputs)
        pairs = zip(found, self._inputs, strict=True)
        return np.concatenate([np.zeros(x.size) if g is None else g.ravel() for g, x in pairs])

    def push(self, tangents: np.ndarray) -> np.ndarray:
        """The adjoint of `pull`, which is its own derivative in the weights."""
        if not self._tracked:
            return np.zeros_like(self.value)
        self._earlier = []
        with _modes.changed(grad=True, balanced=False, autocast=None):
            weights = backward.argument(Tensor(np.zeros_like(self.value), NUMPY))
            pairs = zip(self._gradients(weights, True), split(tangents, self._inputs), strict=True)
            used = [(g, t if np.iscomplexobj(g) else t.real) for g, t in pairs if is_tracked(g)]
        grads, seeds = [g for g, _ in used], [t for _, t in used]
        (found,) = backward.gradients(
            grads, seeds, [weights], retain_graph=True, create_graph=False
        )
        return np.zeros_like(self.value) if found is None else found


def split(flat: Operand, like: Sequence[Operand]) -> list[Operand]:
    """The pieces of a vector, in the shapes of some arrays."""
    ends = np.cumsum([each.size for each in like]).tolist()
    return [flat[end - x.size : end].reshape(x.shape) for x, end in zip(like, ends, strict=True)]


def changed(name: str) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"The callback of {name} no longer gives what it gave during the solve, and backward has "
        "to call it again. Pass scratch arrays and what changes later through args=, and draw "
        "random numbers before."
    )


def without_derivative(value: np.ndarray, inputs: Sequence[Tensor], message: str) -> Tensor:
    """A value that depends on the inputs, in a way that backward refuses to follow."""

    def refuse(grads: Argument, ghosts: Argument) -> NoReturn:
        raise BridgeRuntimeError(message)

    return attach("no derivative", inputs, [np.asarray(value)], NUMPY, refuse)[0]


def refused_if_used(value: np.ndarray, inputs: Sequence[Tensor], message: str) -> Tensor:
    """As `without_derivative`, but zeros pass, such as those for a buffer that was filled again."""

    def only_zeros(vector: np.ndarray) -> np.ndarray:
        if np.any(vector):
            raise BridgeRuntimeError(message)
        return vector

    def pull(grads: Argument, ghosts: Argument) -> list[Operand]:
        zero = xp.sum(xp.real(linear(grads[0], forward=only_zeros, adjoint=only_zeros)))
        return [xp.broadcast_to(zero, each.shape) for each in inputs]

    return attach("no derivative", inputs, [value], NUMPY, pull)[0]


def first_order(name: str, grad: Operand, inputs: Sequence[Tensor]) -> Operand:
    """A gradient that can be differentiated in the incoming gradient, but not in the inputs."""
    if type(grad) is not Tensor:
        return grad
    message = f"{name} has no second derivative here. Take differences of its gradient."
    return grad + without_derivative(np.zeros((), grad.dtype), inputs, message)
