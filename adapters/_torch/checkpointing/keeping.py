"""What becomes of a tensor that autograd saves: it is replayed, stored as it is, or packed."""

from typing import Any

import torch

from gradbridge.adapters._contract import events
from gradbridge.adapters._saving.policy import Policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.checkpointing import packing, values
from gradbridge.adapters._torch.checkpointing.memory import Memory, layout_of
from gradbridge.adapters._torch.checkpointing.precision import Precision
from gradbridge.adapters._torch.checkpointing.values import Argument, Value
from gradbridge.adapters._torch.watch import is_weight

# A replay brings back every saved value on its chain at once, so a long chain is cut by storing
# one. That is cheapest where a value would pin new bytes anyway, as on a residual stream.
_DEPTH_OF_A_PAID_CHAIN, _DEPTH_OF_ANY_CHAIN = 6, 32
_TRIFLE = 1 / 16  # of a value's bytes, such as a norm's statistics: too little to count as paying


class Saved(Argument):
    """What autograd keeps in place of a tensor. It holds the value for as long as it lives."""

    __slots__ = ()

    def __del__(self, release: Any = values.release) -> None:  # bound early, for interpreter exit
        try:
            value = self.value
        except AttributeError:  # an interrupt came before it was set
            return
        value.saves -= 1
        release(value)


def keep_or_copy(
    tensor: torch.Tensor, value: Value, policy: Policy, wanted: Precision, apart: bool = False
) -> Saved:
    """With `apart`, a part of a storage is copied out, to be kept at a precision of its own."""
    if apart and value.recipe is None and not value.holds:
        with private.unobserved():
            tensor = tensor.clone()
        value = Value(tensor.nbytes)
    return keep(tensor, value, policy, wanted)


def keep(tensor: torch.Tensor, value: Value, policy: Policy, wanted: Precision | None) -> Saved:
    """Hold a value that autograd saves. `wanted` is None as long as nothing is approximated."""
    exact = None
    if wanted is not None:
        if wanted is Precision.SIGN:
            value = packing.signs(tensor, policy) or value
        exact = packing.exactness(value, wanted)
    stored: list[Value] = []
    where: Any = None
    if value.recipe is not None and exact is not packing.IMPOSSIBLE and _pays(value, policy):
        if values.hold(value, stored):
            where = layout_of(tensor)
        else:
            values.release(value)
    if where is None:
        where, stored = Memory(private.alias(tensor), tensor.untyped_storage()), []
        if not value.holds or value.lossy:
            value.forget()
            values.settle(value, where)
            stored, exact = [value], {value: wanted is not Precision.APPROXIMATE}
            if is_weight(tensor):
                value.price = 0
        value.lossy = False
        value.holds += 1
    value.saves += 1
    saved = Saved(value, where)
    if policy.packs or events.listeners or (stored and packing.has_masks(stored)):
        packing.store(saved, stored, exact, policy)
    return saved


def _pays(value: Value, policy: Policy) -> bool:
    """Whether a value that is being saved is better replayed than stored."""
    if value.holds:
        return True
    # In 8 bits, a value takes about as much as any that it would pin, so a cut costs nothing.
    limit = 1 if policy.compress else _DEPTH_OF_A_PAID_CHAIN
    if value.price < value.nbytes and value.depth < limit:
        return True
    cost = values.cost(value)
    paid = cost > _TRIFLE * value.nbytes
    return cost < value.nbytes and value.depth < (limit if paid else _DEPTH_OF_ANY_CHAIN)
