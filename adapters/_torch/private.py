"""Every private or experimental name of torch that we use. A test checks that each still exists."""

import torch

current_graph_task_id = torch._C._current_graph_task_id
graph_task_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
is_functorch_tensor = torch._C._functorch.is_functorch_wrapped_tensor
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
is_zero_tensor = torch.Tensor._is_zerotensor


def version(tensor: torch.Tensor) -> int:
    """How often the tensor, or a view of it, was written in place."""
    return tensor._version


def base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether forward-mode autograd is carrying a tangent beside the tensor."""
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
