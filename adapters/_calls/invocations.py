"""A call as a function of the guest's flat arrays, which is what a guest differentiates."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import argument_copies, keys, pools, trees
from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._calls import closures
from gradbridge.adapters._calls.calls import Call, Changed
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.placement import REAL_PART, held
from gradbridge.adapters._calls.skeletons import BARE, Skeleton
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._calls.steps import Derivative, Step
from gradbridge.adapters._calls.types import Flat, with_replaced
from gradbridge.adapters._contract import autocast
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array, Function, Tree, TreeLeaf


class Invocation:
    """Puts the arrays into the arguments, calls the function, and takes its result apart.

    Args:
        snapshot: The function's state as the call saw it, if that has to be kept.
        replays: The function has already run on that state, so it must not change it again.
    """

    __slots__ = (
        "__weakref__",  # which `jax.checkpoint` needs of a function
        "call", "guest", "outputs", "replays", "result", "snapshot", "substitutes",
    )  # fmt: skip
    is_trial = False

    def __init__(
        self, guest: Guest, call: Call, snapshot: Snapshot | None = None, *, replays: bool = False
    ) -> None:
        self.guest, self.call, self.snapshot, self.replays = guest, call, snapshot, replays
        self.result = None if call.outline is None else call.outline.result  # without its arrays
        self.outputs: list[Array] | None = None  # of the first replay, before any derivative
        self.substitutes: Mapping[int, object] | None = None  # see `Snapshot.replay`

    def of(self, step: Step) -> Flat:
        """The step as a function. Only its first run can change the function's state."""
        fn: Flat = self
        for batched in step.batches:
            fn = functools.partial(_mapped, self.guest, fn, batched)
        if self.call.function.has_state or self.replays:
            fn = functools.partial(self._then_replaying, fn)
        for derivative in step.derivatives:
            fn = functools.partial(_differentiated, self.guest, fn, derivative)
        return fn

    def _then_replaying(self, fn: Flat, *arrays: Array) -> list[Array]:
        outputs = fn(*arrays)
        if self.replays and self.outputs is None:
            self.outputs = list(map(self.guest.values, outputs))
        self.replays = True
        return outputs

    def __call__(self, *inputs: Array) -> list[Array]:
        guest, call = self.guest, self.call
        arrays = list(inputs[: len(call.dtypes)])
        if not (self.is_trial or call.traits.only_reads_inputs):
            arrays = list(map(guest.shield, arrays))
        if call.function.dtype in REAL_PART:  # here, so that the cast is differentiated
            arrays = [
                guest.cast(array, call.arrives_as(dtype)) if KIND[dtype] == "real" else array
                for array, dtype in zip(arrays, call.dtypes, strict=True)
            ]
        if call.seeded or call.generators is not None:
            with guest.drawing_from(inputs[-1] if call.seeded else None, call.generators):
                result = guest.run(self._on_its_state, arrays)
        else:
            result = guest.run(self._on_its_state, arrays)
        is_bare = guest.owns(result) and not trees.is_sparse(result)
        skeleton, outputs = (BARE, [result]) if is_bare else self._flatten(result)
        expected = self.result or skeleton
        if expected is not skeleton and not expected.matches(skeleton):
            raise Changed(
                f"{call.function.name} returned another tree, or other values besides arrays, than "
                f"expected: {skeleton.describe()}, after {expected.describe()}. Only arrays can "
                "change from run to run here. Return such values as arrays."
            )
        self.result = skeleton
        return outputs

    def _on_its_state(self, *arrays: Array) -> Tree:
        call, snapshot = self.call, self.snapshot
        structure, leaves, slots = call.arguments
        given = arrays if structure is None else with_replaced(leaves, slots, arrays)
        if snapshot is None or not (self.replays or snapshot.differs):
            return invoke(self.guest, call, call.function.fn, structure, given)

        def on_roots(roots: Sequence[Any]) -> Tree:
            with_objects = with_replaced(given, call.object_slots(), roots[1:])
            return invoke(self.guest, call, roots[0], structure, with_objects)

        if self.replays:
            return snapshot.replay(on_roots, call.function.name, self.substitutes)
        return snapshot.run(on_roots, call.function.name)

    def _flatten(self, result: Tree) -> tuple[Skeleton, list[Array]]:
        guest, name = self.guest, self.call.function.name
        leaves, structure = keys.open_in_result(
            trees.flatten(result, refused=None, opens_sparse=True)
        )
        slots, outputs = [], []
        for slot, leaf in enumerate(leaves):
            if not guest.owns(leaf):
                if what := closures.tracked(leaf):
                    raise closures.error(what)
                if self._is_varying_number(leaves, slot):
                    leaf = np.asarray(leaf)
                if (owner := adapter_of(leaf)) is None:
                    trees.refuse_hidden(leaf, guest.owns, structure, slot)
                    continue
                if owner.takes_recording_arrays and guest.adapter.autograd is not None:
                    raise BridgeTypeError(
                        f"{name} returned an array of {owner.name}, whose ops drop the gradients "
                        f"of {guest.adapter.name}. Pass in as arguments the arrays of {owner.name} "
                        "that it uses."
                    )
                dtype = held(owner.dtype_of(leaf), guest.adapter)
                leaf = Move(leaf, guest.adapter, None, dtype, copy=True).array
            slots.append(slot)
            outputs.append(leaf)
        if structure.is_leaf() and slots:
            return BARE, outputs
        return Skeleton.of(structure, leaves, slots), outputs

    def _is_varying_number(self, leaves: Sequence[TreeLeaf], slot: int) -> bool:
        """Whether this is a Python number that a staged program must get from each run.

        What stays in the skeleton is the trial's. A real run checks that, but a host drops a call
        that has no outputs. So an integer stays only if an array stands beside it.
        """
        if not isinstance(leaves[slot], int | float | complex):
            return False
        if self.result is not None:
            return self.result.structure is None or slot in self.result.slots
        stays = isinstance(leaves[slot], int) and any(map(self.guest.owns, leaves))
        return self.is_trial and not stays


def invoke(
    guest: Guest,
    call: Call,
    fn: Function,
    structure: trees.Structure | None,
    leaves: Sequence[TreeLeaf],
) -> Tree:
    """The result of `fn` on the arguments that have these leaves, with its edits to them.

    Without a structure, the leaves are the positional arguments.
    """
    if structure is None:
        return _called(guest, call, fn, leaves, {})
    args, kwargs = arguments = structure.unflatten(leaves)
    may_edit = call.function.has_state and not call.function.takes_key
    if not (may_edit and argument_copies.can_be_edited(structure, leaves)):
        return _called(guest, call, fn, args, kwargs)
    before = argument_copies.ArgumentsCopy(arguments, leaves, guest.version)
    result = _called(guest, call, fn, args, kwargs)
    return before.outcome(result, keeps_identity=call.function.out_shapes is None)


def _called(
    guest: Guest, call: Call, fn: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tree:
    """`fn(*args, **kwargs)`, under the autocast setting that the call was made in."""
    args, kwargs = guest.typed(call, args, kwargs)
    try:
        if call.autocast is None and autocast.current() is None:
            return fn(*args, **kwargs)
        with autocast.entered(call.autocast):
            return fn(*args, **kwargs)
    except Exception as error:
        pools.explain(error)
        if isinstance(error, TypeError | RuntimeError):
            closures.blame(error, fn, guest.owns)
            if call.uncast and not call.function.takes_key:
                error.add_note(
                    f"dtype={call.function.dtype!r} left the model's state uncast, so that its "
                    "updates are not rounded away. If the function needs all in one dtype, use "
                    "gb.amp.autocast instead, or cast the state before the call."
                )
        raise


def _mapped(guest: Guest, fn: Flat, batched: tuple[bool, ...], *arrays: Array) -> list[Array]:
    return guest.vmap(fn, arrays, batched)


def _differentiated(guest: Guest, fn: Flat, derivative: Derivative, *arrays: Array) -> list[Array]:
    forward, arity, wrt, of = derivative
    inputs, given = arrays[:arity], arrays[arity:]
    chosen = [inputs[i] for i in wrt]
    if forward:
        tangents = guest.jvp(fn, inputs, wrt, list(map(guest.fit, given, chosen)))
        return [tangents[i] for i in of]
    outputs, pullback = guest.vjp(fn, inputs, wrt)
    grads = pullback(with_replaced([None] * len(outputs), of, given))
    return list(map(guest.fit, grads, chosen))
