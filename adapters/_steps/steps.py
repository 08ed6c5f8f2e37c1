"""A call with transformations applied to it. Each derivative or batch of a step is a step again.

That is all a host needs for higher orders, forward mode and vmap: its rule for each of them applies
another step. Every step takes the call's own inputs first, and then the cotangents or tangents.

A staged call that is differentiated is *keyed*: its outputs end with a key to what it has kept. Its
derivatives are *checked*: their inputs end with its witnesses, which are the differentiated outputs
and that key.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradbridge.adapters._contract.types import Array, Namespace, Shape
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.kept import KEY_DTYPE, KEY_SIZE, Kept
from gradbridge.adapters._steps.roles import Flat, Guest, Spec, with_replaced


class Derivative(NamedTuple):
    """The derivative of the `outputs` of a step for its inputs `wrt`, of `arity` in all.

    Forward, it also takes a tangent for each of `wrt`, and gives one for each of `outputs`. In
    reverse, it takes a cotangent for each of `outputs`, and gives a gradient for each of `wrt`.
    """

    forward: bool
    arity: int
    wrt: tuple[int, ...]
    outputs: tuple[int, ...]

    def evaluate(self, guest: Guest, fn: Flat, *arrays: Array) -> list[Any]:
        inputs, given = arrays[: self.arity], arrays[self.arity :]
        chosen = [inputs[i] for i in self.wrt]
        if self.forward:
            tangents = guest.jvp(fn, inputs, self.wrt, list(map(guest.fit, given, chosen)))
            return [tangents[i] for i in self.outputs]
        outputs, pullback = guest.vjp(fn, inputs, self.wrt)
        grads = pullback(with_replaced([None] * len(outputs), self.outputs, given))
        return list(map(guest.fit, grads, chosen))


class Step(NamedTuple):
    """A call, then mapped over leading axes, and then differentiated."""

    call: Call
    batches: tuple[tuple[bool, ...], ...] = ()  # innermost first: which inputs have the axis
    derivatives: tuple[Derivative, ...] = ()
    kept: Kept | None = None  # set for a keyed step and its derivatives
    tracked: tuple[int, ...] = ()  # the inputs that a keyed step's function sees as tracked
    stores: bool = False  # a backward may come for its record
    seen: list[Any] | None = None  # collects the values of the outputs that are differentiated

    def function(self) -> Flat:
        guest = self.call.guest
        fn: Flat = self.call
        for batched in self.batches:
            fn = functools.partial(_mapped, guest, fn, batched)
        if self.seen is not None:
            fn = functools.partial(_observed, guest, fn, self.seen)
        for derivative in self.derivatives:
            fn = functools.partial(derivative.evaluate, guest, fn)
        return fn

    def derived(self, forward: bool, arity: int, wrt: Sequence[int], of: Sequence[int]) -> "Step":
        derivative = Derivative(forward, arity, tuple(wrt), tuple(of))
        return self._replace(derivatives=(*self.derivatives, derivative), stores=False)

    def keyed(self, wrt: Sequence[int]) -> "Step":
        """This forward step, keeping what a backward to the inputs `wrt` needs."""
        tracked = tuple(sorted({*self.tracked, *wrt}))
        return self._replace(kept=self.kept or Kept(), tracked=tracked, stores=bool(tracked))

    @property
    def is_keyed(self) -> bool:
        return self.kept is not None and not self.derivatives

    @property
    def direction(self) -> str:
        """What `gb.trace` is told, by a host that has no backward pass to be in."""
        return "forward" if all(each.forward for each in self.derivatives) else "backward"

    def witnesses(self, outputs: Sequence[Array], of: Sequence[int]) -> list[Array]:
        """What a derivative of the outputs `of` this keyed step takes last."""
        return [*([] if self.call.function.compiled else (outputs[i] for i in of)), outputs[-1]]

    def split(self, arrays: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """The inputs proper, and the witnesses."""
        if self.kept is None or not self.derivatives:
            return arrays, ()
        count = 1 if self.call.function.compiled else 1 + len(self.derivatives[0].outputs)
        return arrays[:-count], arrays[-count:]

    def leading(self, shapes: Sequence[Shape]) -> Shape:
        """The sizes of the batches, outermost first, for inputs of these shapes."""
        peeled, sizes = [0] * len(shapes), []
        for batched in reversed(self.batches):
            first = batched.index(True)
            sizes.append(shapes[first][peeled[first]])
            peeled = [count + flag for count, flag in zip(peeled, batched, strict=False)]
        return tuple(sizes)

    def batched(
        self, arrays: Sequence[Array], flags: Sequence[bool], xp: Namespace
    ) -> tuple["Step", list[Any]]:
        """This step over the first axis of the flagged arrays, and the arrays to give that.

        A batch of derivatives is the derivative of a batch, once each example has its own copy of
        what is differentiated. So a guest only ever batches the function as it was written.
        """
        size = arrays[list(flags).index(True)].shape[0]
        arity = self.derivatives[0].arity if self.derivatives else len(arrays)
        differentiated = {*self.tracked, *(i for each in self.derivatives for i in each.wrt)}
        wanted = [flag or i >= arity or i in differentiated for i, flag in enumerate(flags)]
        arrays = [
            xp.broadcast_to(array, (size, *array.shape)) if want and not flag else array
            for array, flag, want in zip(arrays, flags, wanted, strict=True)
        ]
        return self._replace(batches=(*self.batches, tuple(wanted[:arity]))), arrays

    def origin(self, output: int) -> tuple[bool, int]:
        """What an output is shaped like: (True, i) for input i, (False, i) for call output i."""
        for derivative in reversed(self.derivatives):
            if not derivative.forward:
                return True, derivative.wrt[output]
            output = derivative.outputs[output]
        return False, output

    def shapes(self, inputs: Sequence[Spec], of_call: Callable[[list[Spec]], Any]) -> list[Spec]:
        """The outputs for these inputs, given the outputs of the plain call for any inputs."""
        specs = list(inputs[: self.derivatives[0].arity] if self.derivatives else inputs)
        leading = self.leading([spec.shape for spec in specs])
        for batched in reversed(self.batches):
            specs = [
                spec._replace(shape=spec.shape[1:]) if flag else spec
                for spec, flag in zip(specs, batched, strict=True)
            ]
        outputs = [spec._replace(shape=(*leading, *spec.shape)) for spec in of_call(specs)]
        for forward, _, wrt, chosen in self.derivatives:
            outputs = [outputs[i] for i in chosen] if forward else [inputs[i] for i in wrt]
        return [*outputs, Spec((*leading, KEY_SIZE), KEY_DTYPE)] if self.is_keyed else outputs


def _observed(guest: Guest, fn: Flat, seen: list[Any], *arrays: Array) -> list[Any]:
    outputs = fn(*arrays)
    seen.append(list(map(guest.values, outputs)))
    return outputs


def _mapped(guest: Guest, fn: Flat, batched: tuple[bool, ...], *arrays: Array) -> list[Any]:
    return guest.vmap(fn, arrays, batched)
