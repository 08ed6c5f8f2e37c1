"""Joining the tape to a library that has a graph of its own, so that one backward runs both.

`adapters/_contract/graph.py` has the contract. A node gets its token when a value that depends
on it first leaves the tape, and keeps it while anything in the library's graph needs it.
"""

import contextvars
import functools
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import holding, shared_lock
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.graph import Autograd, Sweep
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine import replay
from gradbridge.autodiff._engine.fit import carry
from gradbridge.autodiff._engine.graph import Entry, Node
from gradbridge.autodiff._engine.passes import RULE_MODES, Pass
from gradbridge.autodiff._engine.sums import within
from gradbridge.autodiff._modes import MODES, changed
from gradbridge.autodiff._tensor import (
    BORROWED,
    Tensor,
    borrow,
    refuse_recording,
    refuse_traced,
)
from gradbridge.autodiff._types import Operand

T = TypeVar("T")

_joining = shared_lock()


def running(sweep: Pass, work: Callable[..., T], *args: object) -> T:
    """`work(*args)` under the conditions for rules, set in a context that no interrupt can leak."""
    return contextvars.copy_context().run(_as_a_rule, sweep, work, args)


def _as_a_rule(sweep: Pass, work: Callable[..., T], args: tuple[object, ...]) -> T:
    MODES.set(RULE_MODES[sweep.create_graph])
    events.IN_BACKWARD.set(True)
    with sweep.lock, np.errstate(all="ignore"):  # inf and NaN are results here, as in torch
        return work(*args)


def enter(array: Operand) -> Tensor:
    """A Tensor over a library's array. If that is recording, the gradient goes on to it."""
    adapter = owner_of(array)
    (refuse_recording if adapter.autograd is None else refuse_traced)(array, adapter)
    adapter.refuse_unmarked(array)
    tensor, modes = borrow(array, adapter), MODES.get()
    if modes.grad and adapter.autograd is not None and adapter.recording(array):
        node = tensor._node = Entry(tensor._data, adapter)
        # The library's edge is captured now. Its closure is weak, or the two would form a cycle.
        token = adapter.autograd.enter(array, functools.partial(_pull, weakref.ref(node)))
        node.token = lambda: token
    if tensor._guards is not BORROWED and adapter.held_anyway(array):
        tensor._source = replay.Stored(tensor, free=True)
    return tensor


def leave(tensor: Tensor, target: Adapter, device: str | None, dtype: str | None) -> Array:
    """The Tensor as an array in the own graph of `target`, which may then write to it."""
    autograd: Any = target.autograd
    unshared = f"a Tensor's memory, which {target.name} could write to"
    array = Move(tensor._checked(), target, device, dtype, unshared=unshared).array
    modes, line = MODES.get(), events.users_line() if events.listeners else None
    if (modes.balanced or modes.packing) and tensor._guards is not BORROWED:
        _offer(array, tensor, target, unshared, line)
    if tensor._node is None or not (modes.grad and autograd.enabled()):
        return array
    push = functools.partial(_push, tensor._node, line)
    return autograd.leave(token_of(tensor._node, autograd), array, push)


def _offer(
    array: Operand, tensor: Tensor, target: Adapter, unshared: str, line: str | None
) -> None:
    source = replay.source_of(tensor)
    pins = replay.payable(source.pins, target, array)
    # What is packed may come back approximate, so then only weights are moved again.
    if pins is not None and not (MODES.get().packing and (source.pins or source.lossy)):
        place = target, target.device_of(array), target.dtype_of(array)
        remake = _Remake(source, place, unshared, line)
        target.offer(array, remake, sum(pin.nbytes for pin in pins.values() if not pin.kept))


class _Remake:
    """Makes an array that left the tape again. It shares the replays of the pass that asks."""

    def __init__(
        self,
        source: replay.Stored | replay.Recipe,
        place: tuple[Adapter, str, str],
        unshared: str,
        line: str | None,
    ) -> None:
        self._source, self._place, self._unshared, self._line = source, place, unshared, line
        if isinstance(source, replay.Recipe):
            source.add_reader(self)

    def __call__(self) -> Array:
        source, autograd = self._source, self._place[0].autograd
        with events.origin("replay", self._line), within(source):
            if isinstance(source, replay.Stored):
                value = source.read()
            else:
                sweep = _pass_of((autograd and autograd.sweep()) or Sweep(False, False))
                with sweep.lock:
                    value = sweep._replays.fetch([source], self)[source]
            return Move(value, *self._place, unshared=self._unshared).array


@holding(_joining)
def token_of(root: Node, autograd: Autograd) -> Array:
    """The node's token, made if need be together with those of its ancestors."""
    tokens: dict[Node, Any] = {}
    stack: list[Any] = [root]
    while stack:
        node = stack.pop()
        if node is None or node in tokens:
            continue
        tokens[node] = node.token and node.token()
        if tokens[node] is None:
            stack += node.parents
        elif type(node) is Entry and node.adapter.autograd is not autograd:
            raise BridgeRuntimeError(
                f"This value depends on the graph of {node.adapter.name}, and cannot join a "
                "second library's. Call the second library's part through gb.wrap."
            )
    missing = [node for node, token in tokens.items() if token is None]
    for node in sorted(missing, key=operator.attrgetter("order")):
        parents = [tokens[parent] for parent in node.parents if parent is not None]
        tokens[node] = autograd.step(parents, types.MethodType(_step, node))
        node.token = weakref.ref(tokens[node])
    return tokens[root]


def run_in_library(
    entry: Entry, sweep: Pass, roots: Sequence[Node], ends: Sequence[Node] | None
) -> None:
    """Have the library that `entry` came from run a pass whose roots are seeded already."""
    autograd: Any = entry.adapter.autograd
    root = autograd.step(
        [token_of(node, autograd) for node in roots], lambda state: setattr(state, "state", sweep)
    )
    inputs = None if ends is None else [token_of(node, autograd) for node in ends]
    modes = {"retain_graph": sweep.retain_graph, "create_graph": sweep.create_graph}
    with changed(grad=True, no_grad_depth=None):  # the library may run parts of forward again
        autograd.backward(root, inputs, **modes)


def reaches_leaves(entry: Entry, roots: Sequence[Node], besides: Sequence[Node]) -> bool:
    """Whether the roots depend, in either graph, on a leaf other than through `besides`."""
    autograd: Any = entry.adapter.autograd
    ends = [token_of(node, autograd) for node in besides]
    return any(autograd.reaches_leaves(token_of(node, autograd), ends) for node in roots)


@holding(_joining)
def _pass_of(state: Sweep) -> Pass:
    if state.state is None:
        state.state = Pass(retain_graph=state.retain_graph, create_graph=state.create_graph)
    return state.state


def _push(node: Node, line: str | None, state: Sweep, grad: Array) -> None:
    sweep = _pass_of(state)
    running(sweep, _receive, sweep, node, line, grad)


def _receive(sweep: Pass, node: Node, line: str | None, grad: Operand) -> None:
    with events.origin("backward", line), within(node):
        refuse_traced(grad, owner_of(grad))
        if sweep.create_graph:
            grad = enter(grad)
            grad._guards = BORROWED
        # The library may go on to accumulate into its array, or hand it to a hook.
        sweep.add(node, *carry(grad, False, node, "a gradient that its library may write to"))


def _step(node: Node, state: Sweep) -> None:
    sweep = _pass_of(state)
    running(sweep, sweep.run, [node])


def _pull(entry: "weakref.ref[Entry]", state: Sweep) -> Array:
    sweep, node = _pass_of(state), entry()
    return None if node is None else running(sweep, _hand_back, sweep, node)


def _hand_back(sweep: Pass, node: Entry) -> Array:
    with sweep.handing_out(node):
        if not sweep.create_graph:
            return sweep.take_owned(node)
        grad = sweep.take(node)[0]
        return None if grad is None else leave(grad, node.adapter, None, None)
