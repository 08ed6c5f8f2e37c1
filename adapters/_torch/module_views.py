"""The tensors of a module that share memory with one of its parameters or buffers.

`apply` is given a separate array for each name, so shared memory would come apart. Instead only
the tensor that spans the memory has a name, and each call makes the others anew as views of it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._torch import private


class View(NamedTuple):
    """A tensor in the memory of a parameter or buffer, as a decoder's `encoder.weight.T` is."""

    tensor: torch.Tensor
    base: str  # the name of that parameter or buffer
    offset: int  # in elements, from the start of the base
    is_tracked: bool  # whether a gradient flows to the base

    def rebuilt_on(self, base: torch.Tensor) -> torch.Tensor:
        """The same view of another base, which must have the strides of the original one."""
        memory = base.permute(_outermost_first(base)).view(-1)
        view = memory[self.offset :].as_strided(self.tensor.shape, self.tensor.stride())
        return view if self.is_tracked else view.detach()


def find_views(module: torch.nn.Module, attributes: Iterable[torch.Tensor]) -> list[View]:
    """Those of the attributes, parameters and buffers that lie within a parameter or a buffer."""
    named = dict([*module.named_parameters(), *module.named_buffers()])
    name_of = {id(x): name for name, x in named.items()}
    members = [x for x in named.values() if _is_dense(x)]
    # A base must come before its views: the larger tensor, and of two alike the trainable one.
    members.sort(key=lambda x: (-len(_addresses(x)), not _is_trainable(x), not _has_no_gaps(x)))
    others = [x for x in attributes if _is_dense(x) and id(x) not in name_of]
    bases: list[tuple[range, torch.Tensor]] = []
    views = []
    for tensor in (*members, *others):
        own = _addresses(tensor)
        around = (x for span, x in bases if span.start <= own.start and own.stop <= span.stop)
        base = next(
            (x for x in around if (x.dtype, x.device) == (tensor.dtype, tensor.device)), None
        )
        if base is None:
            if id(tensor) in name_of and _has_no_gaps(tensor):
                bases.append((own, tensor))
            continue
        is_tied = _is_trainable(tensor) and id(tensor) in name_of
        if is_tied and not _is_trainable(base):
            raise BridgeValueError(
                f"The parameter {name_of[id(tensor)]} lies in the memory of {name_of[id(base)]}, "
                "which is not trained, so params cannot hold it apart from that. Give one of them "
                "memory of its own with clone()."
            )
        # A wholly frozen module is differentiated too, so two frozen parameters are also tied.
        is_tied |= _is_frozen(tensor) and _is_frozen(base)
        is_tracked = is_tied or _is_attached(tensor, base)
        offset = (tensor.data_ptr() - base.data_ptr()) // base.element_size()
        views.append(View(tensor, name_of[id(base)], offset, is_tracked))
    return views


def with_strides_of(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, copied only if its elements are not in the memory order of `like`."""
    order = _outermost_first(like)
    return tensor.permute(order).contiguous().permute([order.index(i) for i in range(like.ndim)])


def _is_attached(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether autograd knows the view to be one of `base`, as it does not after `detach`."""
    return private.base(view) is private.base(base)


def _is_trainable(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad


def _is_frozen(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad


def _outermost_first(tensor: torch.Tensor) -> list[int]:
    """The axes, in the order of their strides."""
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _has_no_gaps(tensor: torch.Tensor) -> bool:
    """Whether the tensor is contiguous in some order of its axes, as a transposed matrix is."""
    return tensor.detach().permute(_outermost_first(tensor)).is_contiguous()


def _addresses(tensor: torch.Tensor) -> range:
    """The bytes from the tensor's first element to its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    is_lazy = tensor.is_conj() or tensor.is_neg()  # its values are not those in its memory
    return plain and not is_lazy and tensor.layout is torch.strided and tensor.data_ptr() != 0
