"""What a host asks of a wrapped function: its value, or a derivative or a batch of that.

Each derivative or batch of a step is a step again. That is all a host needs for higher orders,
forward mode and vmap: its rule for each of them applies another step. Every step takes the call's
own inputs first, and then the cotangents or tangents.

In a staged program only arrays pass from forward to backward. So there a step that is
differentiated is *keyed*: its outputs end with a key to its saved graph. The inputs of its
derivatives end with its *evidence*, which is the differentiated outputs and that key. A derivative
that has to run the function again compares the new outputs with the evidence.
"""

import operator
from collections.abc import Callable, Sequence
from types import NoneType
from typing import NamedTuple

from gradbridge.adapters._calls.saved_graphs import KEY_DTYPE, KEY_SIZE, SavedGraphs
from gradbridge.adapters._calls.types import Spec
from gradbridge.adapters._contract.types import Array, Namespace, Shape


class Derivative(NamedTuple):
    """The derivative of the `outputs` of a step for its inputs `wrt`, of `arity` in all.

    Forward, it also takes a tangent for each of `wrt`, and gives one for each of `outputs`. In
    reverse, it takes a cotangent for each of `outputs`, and gives a gradient for each of `wrt`.
    """

    forward: bool
    arity: int
    wrt: tuple[int, ...]
    outputs: tuple[int, ...]


_is_forward = operator.attrgetter("forward")


class Step(NamedTuple):
    """The call, then mapped over leading axes, and then differentiated."""

    batches: tuple[tuple[bool, ...], ...] = ()  # innermost first: which inputs have the axis
    derivatives: tuple[Derivative, ...] = ()
    graphs: SavedGraphs | None = None  # set for a keyed step and its derivatives
    tracked: tuple[int, ...] = ()  # the inputs that a keyed step's function sees as tracked
    stores: bool = False  # a backward may come for its graph

    def derived(self, forward: bool, arity: int, wrt: Sequence[int], of: Sequence[int]) -> "Step":
        derivative = Derivative(forward, arity, tuple(wrt), tuple(of))
        return Step(self.batches, (*self.derivatives, derivative), self.graphs, self.tracked)

    def differentiated(
        self,
        forward: bool,
        wrt: Sequence[int],
        of: Sequence[int],
        arrays: Sequence[Array],
        outputs: Sequence[Array],
        given: Sequence[Array],
    ) -> tuple["Step", list[Array]]:
        """A derivative of this step, which made `outputs` of `arrays`, and the inputs of that.

        `given` has the tangents of the inputs `wrt`, or the cotangents of the outputs `of`.
        """
        inputs, evidence = self.split(arrays)
        if self.is_keyed:
            evidence = self.evidence(outputs, of)
        return self.derived(forward, len(inputs), wrt, of), [*inputs, *given, *evidence]

    def keyed(self, wrt: Sequence[int], graphs: SavedGraphs) -> "Step":
        """This forward step, saving what a backward to the inputs `wrt` needs."""
        tracked = tuple(sorted({*self.tracked, *wrt}))
        return Step(self.batches, (), self.graphs or graphs, tracked, bool(tracked))

    @property
    def is_keyed(self) -> bool:
        return self.graphs is not None and not self.derivatives

    @property
    def direction(self) -> str:
        """What `gb.trace` is told, by a host that has no backward pass to be in."""
        return "forward" if all(map(_is_forward, self.derivatives)) else "backward"

    def evidence(self, outputs: Sequence[Array], of: Sequence[int]) -> list[Array]:
        """What a derivative of the outputs `of` this keyed step takes last."""
        assert self.graphs is not None
        return [*(outputs[i] for i in of if self.graphs.needs_outputs), outputs[-1]]

    def split(self, arrays: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """The inputs proper, and the evidence."""
        if self.graphs is None or not self.derivatives:
            return arrays, ()
        count = 1 + self.graphs.needs_outputs * len(self.derivatives[0].outputs)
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
    ) -> tuple["Step", list[Array]]:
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

    def origins(self) -> tuple[bool, Sequence[int]]:
        """What a derivative's outputs are shaped like: the inputs or the call's outputs, and which.

        The flag is true for inputs.
        """
        *earlier, (is_forward, _, wrt, chosen) = self.derivatives
        if not (is_forward and earlier):
            return not is_forward, chosen if is_forward else wrt
        like_inputs, positions = self._replace(derivatives=tuple(earlier)).origins()
        return like_inputs, [positions[i] for i in chosen]

    def with_zeros(
        self, outputs: list[Array], inputs: Sequence[Array], zeros_like: Callable[[Array], Array]
    ) -> list[Array]:
        """The step's outputs, with zeros for each gradient that is None."""
        if NoneType not in map(type, outputs):
            return outputs
        pairs = zip(outputs, self.origins()[1], strict=True)
        return [zeros_like(inputs[i]) if each is None else each for each, i in pairs]

    def shapes(
        self, inputs: Sequence[Spec], of_call: Callable[[list[Spec]], Sequence[Spec]]
    ) -> list[Spec]:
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


VALUE = Step()  # the call itself
