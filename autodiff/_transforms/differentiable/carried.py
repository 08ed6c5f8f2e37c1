"""Tracked values that a buffer carries from one wrapped call to the next, as plain numbers.

Until the first call has had its backward, both calls may lie in one graph, which would miss the
path through that array. An array that is only scratch memory is harmless, though. So a later call
that meets such an array tracks its contents, and raises if its result has a gradient with respect
to them.
"""

import weakref
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Session, Value
from gradbridge.autodiff._transforms.differentiable.values import holds_tracked
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.buffers import CLAIMS, Buffer, new_buffer


class _Carried:
    """The entry of `CLAIMS` for an array between two calls, with the values that the first left."""

    def __init__(self, root: np.ndarray, changed: np.ndarray) -> None:
        key = self._key = id(root)
        self._root = weakref.ref(root, lambda _: CLAIMS.pop(key, None))
        self._values = np.where(changed, root, np.nan).ravel()

    def still_in(self, root: np.ndarray) -> np.ndarray:
        """The elements that nobody has overwritten."""
        return root == self._values.reshape(root.shape)

    def buffer(self) -> Buffer | None:
        session, root = SESSION.get(), self._root()
        if session is None or not session.scope.is_guest or root is None:
            return None
        if not (carried := self.still_in(root)).any() or not root.flags.writeable:
            self.end()
            return None
        source = backward.argument(Tensor(root.copy(), NUMPY))
        session.carried[self._key] = self, source, carried
        session.initial_values[self._key] = source._data
        buffer = new_buffer(root, session.buffers)
        buffer.tensor(root)[...] = source
        return buffer

    def end(self) -> None:
        if CLAIMS.get(self._key) is self:
            del CLAIMS[self._key]


def check_result(session: Session, result: object) -> None:
    """Raise if the result depends on what an earlier call has left."""
    outputs = list(filter(holds_tracked, trees.flatten(result)[0])) if session.carried else []
    if not outputs:
        return
    random = np.random.default_rng(0)
    seeds = [random.uniform(1, 2, each.shape) + 0 * each.detach() for each in outputs]
    _, sources, masks = zip(*session.carried.values(), strict=True)
    slopes = backward.gradients(outputs, seeds, sources, retain_graph=True, create_graph=False)
    for slope, carried in zip(slopes, masks, strict=True):
        if slope is not None and (abs(slope[carried]) > 0).any():
            raise BridgeRuntimeError(
                "A wrapped function read tracked values that an earlier call had left in a plain "
                f"array of shape {carried.shape}, and no gradient can pass that way. Pass the "
                "state in and return it, or put the loop inside the function. If it is meant as a "
                "constant, replace the array by its copy() between the calls."
            )


def watch_outliving(session: Session, result: object) -> Value:
    """Watch the buffers that outlive a wrapped call, until the result has had its backward."""
    claims = []
    for key, buffer in list(session.buffers.items()):
        root, before = buffer.root(), session.initial_values.get(key)
        if (
            root is None
            or before is None
            or key in session.arguments
            or root.dtype.kind not in "fc"
        ):
            continue
        changed = root != before.reshape(root.shape)
        if key in session.carried:
            earlier = session.carried[key][0]
            if not _has_other_source(buffer, session):
                CLAIMS[key] = earlier
                continue
            changed |= earlier.still_in(root)
        CLAIMS[key] = claim = _Carried(root, changed)
        claims.append(claim)
    if not claims:
        return result

    def pull(grads: Sequence[Operand], ghosts: Sequence[object]) -> Sequence[Result]:
        for each in claims:
            each.end()
        return grads

    def watched(leaf: object) -> Value:
        if type(leaf) is not Tensor or not holds_tracked(leaf):
            return leaf
        return attach("carried", [leaf], [leaf._stable()], leaf._adapter, pull)[0]

    leaves, structure = trees.flatten(result)
    return structure.unflatten(map(watched, leaves))


def _has_other_source(buffer: Buffer, session: Session) -> bool:
    """Whether this call has written tracked values of its own to the buffer."""
    sources = [source._node for _, source, _ in session.carried.values() if source._node]
    node = buffer.memory.node
    return node is not None and backward.walk([node], sources).reaches_others
