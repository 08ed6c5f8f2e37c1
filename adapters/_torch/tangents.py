"""Forward mode by torch's own dual tensors, where that agrees with what backward would give.

Wherever it might not, `push` gives up, and its caller uses the double-backward trick.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from gradbridge.adapters._calls.types import Flat, with_replaced
from gradbridge.adapters._contract.blocks import Block, Undo, shared_lock
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.batching import HOOKING, name_of

# What forward mode treats otherwise than backward does, as a sweep of torch's samples shows.
_DIFFERENT = {
    *HOOKING,
    "embedding",  # its padding row
    *("cholesky", "linalg_cholesky", "linalg_cholesky_ex", "linalg_eigh"),  # an asymmetric tangent
    *("max_unpool1d", "max_unpool2d", "max_unpool3d"),  # an index that is repeated
    *("as_strided_scatter", "scatter_reduce", "scatter_reduce_", "triangular_solve"),  # wrong
}
_level = shared_lock()  # torch has one level of forward mode for all threads
_LOCK_TIMEOUT = 20  # seconds; the thread that has the level may be waiting for this one


def push(
    fn: Flat, inputs: Sequence[torch.Tensor], wrt: Sequence[int], tangents: Sequence[torch.Tensor]
) -> list[torch.Tensor | None] | None:
    """The tangent of each output, with None for zeros; or None if torch cannot give them."""
    if _level._is_owned():  # type: ignore[attr-defined]
        return None
    with Block(_claim_level) as is_claimed:
        if not is_claimed or private.transforming():
            return None
        try:
            return _push_duals(fn, inputs, wrt, tangents)
        except Exception:  # an op has no forward mode; a real fault will recur
            return None


def _claim_level(undo: Undo) -> bool:
    """Take the lock on torch's forward mode for a block. False if that timed out."""

    def release() -> None:
        with contextlib.suppress(RuntimeError):  # this thread does not have it
            _level.release()

    undo.append(release)
    return _level.acquire(timeout=_LOCK_TIMEOUT)


def _push_duals(
    fn: Flat, inputs: Sequence[torch.Tensor], wrt: Sequence[int], tangents: Sequence[torch.Tensor]
) -> list[torch.Tensor | None] | None:
    with private.dual_level():
        # Copies, which own their tangents even if the function writes to them.
        pairs = zip(wrt, tangents, strict=True)
        duals = [forward_ad.make_dual(inputs[i].clone(), x.clone()) for i, x in pairs]
        with private.contained(mode := _SameAsBackward()):
            outputs = fn(*with_replaced(inputs, wrt, duals))
        return None if mode.differs else [forward_ad.unpack_dual(x).tangent for x in outputs]


class _SameAsBackward(TorchFunctionMode):
    """Notices what forward mode would ignore, such as hooks and `no_grad` blocks."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks, self.differs = private.top_hooks(True), False

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        try:
            result = function(*args, **kwargs)
        except Exception:  # the function may catch it, and go another way than without tangents
            self.differs = True
            raise
        self.differs |= private.top_hooks(True) != self._hooks  # they may change what is saved
        # Tangents also pass through an inner backward that is not recorded.
        if name in _DIFFERENT or (name in ("grad", "backward") and not kwargs.get("create_graph")):
            self.differs = True
        elif not torch.is_grad_enabled():
            # An autograd.Function's forward has no tangents, and may have a jvp of its own.
            made = result if isinstance(result, tuple | list) else [result, *args[:1]]
            self.differs |= private.forward_grad_enabled() and any(
                isinstance(x, torch.Tensor) and private.has_tangent(x) for x in made
            )
        return result
