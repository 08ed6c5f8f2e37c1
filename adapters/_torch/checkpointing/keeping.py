"""What becomes of a tensor that autograd saves: it is replayed, stored as it is, or packed."""

from collections.abc import Callable

import torch

from gradbridge.adapters._contract import events
from gradbridge.adapters._saving.policy import Policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.checkpointing import packing, values
from gradbridge.adapters._torch.checkpointing.memory import Layout, WatchedMemory, layout_of
from gradbridge.adapters._torch.checkpointing.precision import Precision
from gradbridge.adapters._torch.checkpointing.values import StorageValue, ValueView
from gradbridge.adapters._torch.watch import is_weight

# A replay brings back every saved value on its chain at once, so a long chain is cut by storing
# one. That is cheapest where the recipe would pin new bytes anyway, as on a residual stream.
_MAX_PINNING_DEPTH, _MAX_DEPTH = 6, 32
_NEGLIGIBLE_SHARE = 1 / 16  # the share of a value's bytes that a recipe may pin for free


class SavedView(ValueView):
    """What autograd keeps in place of a tensor. It holds the value for as long as it lives."""

    __slots__ = ()

    # `release` is bound early, since the module may be gone when the interpreter exits.
    def __del__(self, release: Callable[[StorageValue], None] = values.release) -> None:
        try:
            value = self.value
        except AttributeError:  # an interrupt came before it was set
            return
        value.saves -= 1
        release(value)


def keep_or_copy(
    tensor: torch.Tensor,
    value: StorageValue,
    policy: Policy,
    wanted: Precision,
    copy_out: bool = False,
) -> SavedView:
    """As `keep`. `copy_out` first copies the tensor out of a storage that it shares with others.

    A storage is packed as a whole, so only a copy can have a precision of its own.
    """
    if copy_out and value.recipe is None and not value.holds:
        with private.unobserved():
            tensor = tensor.clone()
        value = StorageValue(tensor.nbytes)
    return keep(tensor, value, policy, wanted)


def keep(
    tensor: torch.Tensor, value: StorageValue, policy: Policy, wanted: Precision | None
) -> SavedView:
    """Hold a tensor that autograd saves: by its recipe if that is cheaper, or else as it is.

    `wanted` is the precision that backward needs, or None if no open block compresses.
    """
    exact = None
    if wanted is not None:
        if wanted is Precision.SIGN:
            value = packing.signs(tensor, policy) or value
        exact = packing.exactness(value, wanted)
    stored: list[StorageValue] = []
    where: WatchedMemory | Layout | None = None
    if (
        value.recipe is not None
        and exact is not packing.IMPOSSIBLE
        and _is_worth_replaying(value, policy)
    ):
        if values.hold(value, stored):
            where = layout_of(tensor)
        else:
            values.release(value)
    if where is None:
        where, stored = WatchedMemory(private.alias(tensor), tensor.untyped_storage()), []
        if not value.holds or value.lossy:
            value.forget()
            values.replace_recipe(value, where)
            stored, exact = [value], {value: wanted is not Precision.APPROXIMATE}
            if is_weight(tensor):
                value.price = 0
        value.lossy = False
        value.holds += 1
    value.saves += 1
    saved = SavedView(value, where)
    if policy.packs or events.listeners or (stored and packing.has_masks(stored)):
        packing.store(saved, stored, exact, policy)
    return saved


def _is_worth_replaying(value: StorageValue, policy: Policy) -> bool:
    """Whether a value that is being saved is better replayed than stored."""
    if value.holds:
        return True
    # In 8 bits, a value takes about as much as any that it would pin, so a cut costs nothing.
    limit = 1 if policy.compress else _MAX_PINNING_DEPTH
    if value.price < value.nbytes and value.depth < limit:
        return True
    cost = values.cost(value)
    pins_bytes = cost > _NEGLIGIBLE_SHARE * value.nbytes
    return cost < value.nbytes and value.depth < (limit if pins_bytes else _MAX_DEPTH)
