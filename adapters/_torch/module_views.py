"""The tensors of a module that share memory with one of its parameters or buffers.

`apply` is given a separate array for each name, so shared memory would come apart. Instead only
the tensor that spans the memory has a name, and each call makes the others anew as views of it.
Where none spans it, see `module_overlaps.py`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, NoReturn

import torch

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._torch import module_overlaps, private
from gradbridge.adapters._torch.module_overlaps import Placement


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
    named = [*module.named_parameters(), *module.named_buffers()]
    name_of = {id(x): name for name, x in reversed(named)}  # a parameter may be a buffer as well
    members = [x for name, x in named if name_of[id(x)] == name and _is_plain_view(x)]
    # A base must come before its views: the larger tensor, and of two alike the trainable one.
    members.sort(key=lambda x: (-len(_addresses(x)), not _is_trainable(x), not _has_no_gaps(x)))
    others = [x for x in attributes if _is_plain_view(x) and id(x) not in name_of]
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


@stored
class OutOfDate:
    """Stands for an attribute that held a parameter's values, and that cannot follow new ones."""

    def __init__(self, parameter: str) -> None:
        self._parameter = parameter

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise BridgeValueError(
            "The forward uses an attribute that shares memory with the parameter "
            f"{self._parameter}, and would not follow the params that apply is given. Compute it "
            "from the parameter in forward, or give it memory of its own."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in ("requires_grad", "grad_fn"):  # asked of any object
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: Tree = (), kwargs: Tree = None
    ) -> NoReturn:
        leaves = trees.flatten((args, kwargs), refused=None, opens_objects=False)[0]
        next(each for each in leaves if type(each) is cls)._refuse()

    __array__ = __getitem__ = __setitem__ = __len__ = __neg__ = __pow__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = object.__hash__
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse


def find_overlaps(
    module: torch.nn.Module,
    views: Sequence[View],
    attributes: Iterable[object],
    captured: Iterable[object],
) -> tuple[dict[int, OutOfDate], list[tuple[torch.Tensor, Placement]]]:
    """What shares memory in any other way than as one of the `views`.

    Returns by `id` a stand-in for each attribute that overlaps a parameter, and the placement of
    each other tensor. Raises if a parameter overlaps another, a buffer or what a closure holds.
    """
    parameters = dict(module.named_parameters())
    named: dict[str, object] = {**parameters, **dict(module.named_buffers())}
    held = {f"a {type(x).__name__} in a closure (#{i})": x for i, x in enumerate(captured)}
    unique: dict[int, tuple[str, object]] = {}
    for name, value in (*named.items(), *held.items(), *((f"#{id(x)}", x) for x in attributes)):
        unique.setdefault(id(value), (name, value))
    rebuilt = {id(each.tensor) for each in views} - set(map(id, held.values()))
    values = dict(each for key, each in unique.items() if key not in rebuilt)
    extents = {name: module_overlaps.extent_on_device(x) for name, x in values.items()}
    pairs, stand_ins = list(module_overlaps.overlapping(extents)), {}
    for pair in (each for each in pairs if not parameters.keys().isdisjoint(each)):
        parameter, other = sorted(pair, key=lambda name: name not in parameters)
        if other in named or other in held:
            raise BridgeValueError(
                f"The parameter {parameter} shares memory with {other.partition(' (#')[0]}, which "
                "apply cannot make anew from params. Give one of them memory of its own with "
                "clone(), or make the whole memory one parameter and slice it in forward."
            )
        stand_ins[id(values[other])] = OutOfDate(parameter)
    rest = (x for x in pairs if stand_ins.keys().isdisjoint(id(values[name]) for name in x))
    placed = []
    for group, names in enumerate(module_overlaps.connected(rest), 1):
        # No copy of the module can replace what a closure holds.
        members = [None if name in held else values[name] for name in names]
        starts = [extent.start for name in names if (extent := extents[name])]
        found = module_overlaps.placements(group, members, starts)
        placed += [x for x in zip(members, found, strict=True) if isinstance(x[0], torch.Tensor)]
    return stand_ins, placed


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


def _is_plain_view(tensor: torch.Tensor) -> bool:
    """Whether its shape, strides and address say all there is to know of it."""
    plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    is_lazy = tensor.is_conj() or tensor.is_neg()  # its values are not those in its memory
    return plain and not is_lazy and tensor.layout is torch.strided and tensor.data_ptr() != 0
