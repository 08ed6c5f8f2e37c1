"""torch's norms for running statistics that are tracked, which their kernels refuse.

A host may ask for the gradient of any buffer. One that traces also tracks each array that an
earlier call has returned.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class TrackedStatisticsAllowed(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.batch_norm or function is functional.instance_norm:
            return _norm(function, *args, **kwargs)
        return function(*args, **(kwargs or {}))


def _norm(
    function: Callable[..., torch.Tensor],
    x: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    **options: Any,
) -> torch.Tensor:
    """`function`, with its arguments as torch's own dispatch passes them to a mode."""
    mean, var = running_mean, running_var
    if mean is None or var is None or not (mean.requires_grad or var.requires_grad):
        return function(x, mean, var, weight, bias, **options)
    if options.get("training") or options.get("use_input_stats"):
        # The output does not read them, and the kernel updates them outside autograd.
        return function(x, mean.detach_(), var.detach_(), weight, bias, **options)
    # The statistics get their gradient through the weight and the bias, whose values stay the same.
    spread = (var + options["eps"]).sqrt()
    scale = 1 if weight is None else weight
    shift = (mean - mean.detach()) * scale / spread
    weight, bias = scale * (spread.detach() / spread), -shift if bias is None else bias - shift
    return function(x, mean.detach(), var.detach(), weight, bias, **options)
