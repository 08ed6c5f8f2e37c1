"""The derivatives of a solver's callback at one point."""

from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _modes, xp
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.graph import clock
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._scipy.callbacks import InputWatch, changed, zeros_at
from gradbridge.autodiff._scipy.values import Dense, is_tracked, plain
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand


class Linearised:
    """A function at one point: its value, and products with its Jacobian and with the adjoint.

    With a `watch`, the Jacobian also covers the tracked values that the function uses. If the
    function may store what it computes, pass a `point` that is tracked already. A new leaf that
    stayed in the function's state would later look like a value that the user is tracking.
    """

    def __init__(self, function: Function, point: Operand, watch: InputWatch | None = None) -> None:
        since = clock()
        with _modes.changed(grad=True, balanced=False, autocast=None):
            argument = backward.argument(
                point if type(point) is Tensor else Tensor(np.array(point), NUMPY)
            )
            self._inputs = [zeros_at(argument._node), *(watch.tensors() if watch else ())]  # type: ignore[arg-type]
            self._out = xp.reshape(array_of(function(argument)), -1)
            self._tracked = is_tracked(self._out)
        self.value, self._earlier = np.array(plain(self._out)), []
        if watch and self._tracked:
            inputs, earlier = watch.reached([self._out._node], since)
            if any(node not in watch.inputs for node in inputs):
                raise changed(watch.name)
            self._earlier = list(map(zeros_at, earlier))

    def _gradients(self, weights: Operand, create_graph: bool) -> list[Result]:
        """The gradient of each input, for these weights on the output.

        A scratch array that each call fills again leads back through every earlier call. So the
        first try stops at what earlier calls left, and the whole graph is walked only if that has a
        gradient.
        """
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
        """The gradients of the point and of the watched inputs, joined in one vector."""
        weights = weights if np.iscomplexobj(self.value) else weights.real
        found = self._gradients(weights, False) if self._tracked else [None] * len(self._inputs)
        pairs = zip(found, self._inputs, strict=True)
        return np.concatenate([np.zeros(x.size) if g is None else g.ravel() for g, x in pairs])

    def push(self, tangents: np.ndarray) -> np.ndarray:
        """The Jacobian-vector product, by the double-backward trick on `pull`."""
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
        return np.zeros_like(self.value) if found is None else np.asarray(found)


def split(flat: Dense, like: Sequence[Dense]) -> list[Dense]:
    """The pieces of a vector, in the shapes of some arrays."""
    ends = np.cumsum([each.size for each in like]).tolist()
    return [flat[end - x.size : end].reshape(x.shape) for x, end in zip(like, ends, strict=True)]
