"""Deciding whether `torch.vmap` may replace a loop over examples whose gradient is wanted.

A batched tensor claims to need no gradient, to Python and to torch's own kernels, which then skip
hooks or take shortcuts. So a function is batched only if all its ops are *plain*: known to do
neither.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradbridge.adapters._torch import private

# By name, which is the same for torch.x, Tensor.x, functional.x and the operator __x__.
PLAIN = frozenset(
    """
    shape ndim dtype device layout size dim numel len is_floating_point is_complex
    add radd iadd sub rsub isub mul rmul imul div rdiv truediv rtruediv pow rpow neg abs square sqrt
    rsqrt reciprocal exp expm1 log log1p sin cos tan sinh cosh tanh atan erf conj real imag
    eq ne lt le gt ge and or invert where clamp maximum minimum masked_fill
    relu leaky_relu gelu silu elu sigmoid softplus softmax log_softmax
    sum mean amax amin logsumexp cumsum var std
    matmul rmatmul mm bmm dot outer einsum linear conv1d conv2d avg_pool2d layer_norm
    getitem view reshape flatten squeeze unsqueeze expand permute transpose t T mT movedim
    cat stack unbind split chunk flip roll contiguous clone to float double type_as
    zeros_like ones_like
    """.split()  # noqa: SIM905
)
HOOKING = frozenset({"register_hook", "grad_fn"})  # the ways to put a hook on a gradient


class NotPlain(Exception):
    """The function has to run in a loop."""


class OnlyPlain(TorchFunctionMode):
    """Stops a batched function at the first op whose result might differ from a loop's.

    That is any op that fails. If a gradient is wanted, it is also a hook, or an op on batched
    tensors that is not in `PLAIN`. `stopped` stays set even if the function catches the exception.
    """

    def __init__(self, for_gradient: bool) -> None:
        super().__init__()
        self._for_gradient = for_gradient
        self._hooks, self.stopped = private.top_hooks(True), False

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            if self._for_gradient and not self._is_plain(function, [*args, *kwargs.values()]):
                raise NotPlain
            return function(*args, **kwargs)
        except Exception:
            self.stopped = True
            raise

    def _is_plain(self, function: Callable[..., Any], arguments: Sequence[object]) -> bool:
        name = name_of(function)
        # Saved-tensor hooks, as in a checkpoint, would meet batched tensors after vmap has ended.
        if name in PLAIN and private.top_hooks(True) == self._hooks:
            return True
        # A hook on a tensor that the examples share would get only the sum of their gradients.
        return name not in HOOKING and not _has_batched(arguments)


def name_of(function: Callable[..., Any]) -> str:
    """The plain name of one of torch's functions, methods or attributes."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
    return name[2:-2] if name.startswith("__") else name


def _has_batched(values: Sequence[object]) -> bool:
    return any(
        _has_batched(each)
        if isinstance(each, list | tuple)
        else isinstance(each, torch.Tensor) and private.is_functorch_tensor(each)
        for each in values
    )
