"""A torch module as a pure function of its parameters and its state."""

import copy
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._arrays.objects import Reach, is_code
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.models import State
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.audit import ON_STAND_INS
from gradbridge.adapters._torch.module_copies import HOOKS, Template, View, attributes_of, dotted
from gradbridge.adapters._torch.module_state import StatefulCopy, is_inexact
from gradbridge.adapters._torch.parameters import noting_writes


class Container(NamedTuple):
    """Pickles of the first format name this class. Nothing reads its instances."""

    value: object
    nested: object


@stored
class PureModule:
    """A `StatelessModule`. It keeps a deep copy of the module, and each run makes a light one."""

    def __init__(self, module: torch.nn.Module) -> None:
        _refuse_what_has_no_copy(module)
        parts = {id(each): each for each in module.modules()}
        values = [x for part in parts.values() for x in attributes_of(part).values()]
        data = _reach(values, parts, is_code)
        tensors: list[torch.Tensor] = [x for x in data.leaves.values() if torch.is_tensor(x)]
        # A weight that a hook computes from the parameters, as weight_norm does, cannot be copied.
        # Its stand-in needs a gradient, so that backward refuses one that is not computed anew.
        memo = {id(x): x.detach().requires_grad_() for x in tensors if not x.is_leaf}
        sparse = (x for x in (*tensors, *_tensors(module)) if x.layout is not torch.strided)
        memo |= {id(x): _sparse_copy(x) for x in sparse if x.is_leaf}
        # A closure is never copied, so a hook that is one would go on filling the original.
        captured = _captured(module, [x for x in data.leaves.values() if callable(x)])
        shared = {key: x.value for key, x in data.holders.items() if key in captured.holders}
        memo |= shared
        twin = copy.deepcopy(module, memo)
        views = [x._replace(tensor=memo[id(x.tensor)]) for x in _views(module, tensors)]
        frozen = frozenset(name for name, x in module.named_parameters() if not x.requires_grad)
        self._set_up(twin, list(shared.values()), views, frozen)

    def _set_up(
        self,
        module: torch.nn.Module,
        shared: Sequence[object],
        views: Sequence[View],
        frozen: frozenset[str],
    ) -> None:
        self._template = template = Template(module, shared, views)
        self.__name__, self.frozen = type(module).__name__, frozen
        self.parameters = {name: each.detach() for name, each in template.parameters.items()}
        self.buffers = template.buffers
        classes = {type(each): None for each in template.parts.values()}
        self.outside = [*classes, *shared, *filter(is_code, template.reach.leaves.values())]
        gradient_free = {
            dotted(path, name): part.training and name.startswith("running")
            for path, part in template.parts.items()
            for name in private.buffers_without_gradient(part)
        }
        self.statistics = frozenset(gradient_free.keys() & self.buffers.keys())
        # In training, a norm layer's output does not depend on its running statistics.
        self._unread = [name for name in self.statistics if gradient_free[name]]
        # Code that reaches these past the copy, through a closure, is then refused in backward.
        for each in template.parameters.values():
            each.requires_grad_(is_inexact(each))

    def __call__(
        self, outside: list[object], params: State, buffers: State, /, *args: Any, **kwargs: Any
    ) -> tuple[Tree, State]:
        own = self._template.parameters
        weights = {name: _matched(name, params.get(name, buffers.get(name)), own) for name in own}
        state = {name: each for name, each in buffers.items() if name not in own}
        state |= {name: state[name].detach() for name in self._unread}
        if ON_STAND_INS.get():  # a flag of zeros would make the module initialise itself again
            alike = (k for k, x in self.buffers.items() if getattr(state[k], "shape", 0) == x.shape)
            state |= {name: self.buffers[name].to(state[name]) for name in alike}
        pairs = zip(self.outside, outside, strict=True) if outside is not self.outside else ()
        used = StatefulCopy(self._template, weights, state, {id(x): twin for x, twin in pairs})
        with noting_writes(weights) as written:
            out = used.module(*args, **kwargs)
        for name in params.keys() & written:
            raise BridgeRuntimeError(
                f"{self.__name__} wrote to its parameter {name} in its forward, but apply returns "
                "no params, so the next call would not see that. Keep such state in a buffer, or "
                "freeze the parameter and pass trainable_only=True. If only the first call does "
                "so, make that call before wrapping the module."
            )
        return out, used.state() | {name: weights[name] for name in written}

    def __getstate__(self) -> dict[str, Any]:
        template = self._template
        views = list(map(tuple, template.views))
        found = {"_module": template.module, "_shared": template.shared, "frozen": self.frozen}
        return found | {"views": views}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = list(state["_module"].modules())
        views = [View(*each) for each in state.get("views", ())]
        # The first format gave a view by the number of its module and the name of the attribute.
        views += [View(vars(parts[i])[name], *rest) for i, name, *rest in state.get("_views", ())]
        self._set_up(state["_module"], state["_shared"], views, state["frozen"])


def _refuse_what_has_no_copy(module: torch.nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise BridgeTypeError(
            "wrap_module cannot take a scripted module apart. Pass the module that it was made "
            "from. Use gb.wrap for a plain function."
        )
    if any(map(torch.nn.parameter.is_lazy, _tensors(module))):
        raise BridgeValueError(
            "The module has lazy parameters, which have no shapes yet. Call it once first."
        )
    for name, parameter in module.named_parameters():
        if private.has_gradient_hooks(parameter):
            raise BridgeValueError(
                f"The parameter {name} has a gradient hook, which would never run, since apply is "
                "given other arrays in its place. Remove the hook, and transform the gradient that "
                "the host returns."
            )


def _captured(module: torch.nn.Module, functions: Sequence[object]) -> Reach:
    """What the module's functions hold on to, which must be none of its own state."""
    parts = {id(each): each for each in module.modules()}
    stateful = [part for part in parts.values() if any(True for _ in _tensors(part))]
    hooks = [vars(part)[name] for part in parts.values() for name in HOOKS]
    originals = set(map(id, [*stateful, *_tensors(module), *hooks]))
    functions = [x for x in functions if type(x) is types.FunctionType]

    def holds_original(reach: Reach) -> bool:
        held = (x() if type(x) is weakref.ref else x for x in reach.leaves.values())
        return not originals.isdisjoint(map(id, held))

    if holds_original(found := _reach(functions, parts)):
        guilty = next(x for x in functions if holds_original(_reach([x], parts)))
        raise BridgeValueError(
            f"The function {guilty.__qualname__} in {type(module).__name__} closes over the module "
            "or a part of it, so it would ignore the params and buffers that apply is given. Make "
            "it a method, or bind what it needs with functools.partial. If torch.compile made it, "
            "use the module that was compiled."
        )
    return found


def _reach(
    values: Sequence[object], parts: Collection[int], stop: Callable[[object], bool] | None = None
) -> Reach:
    """What the values lead to, short of the module's parts and of where `stop` is true."""
    return Reach([values], is_leaf=lambda x: id(x) in parts or bool(stop and stop(x)))


def _views(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Iterator[View]:
    """Those of the tensors that lie in the memory of a parameter or a buffer."""
    named = dict([*module.named_parameters(), *module.named_buffers()])
    dense = [(name, x) for name, x in named.items() if _is_dense(x) and x.is_contiguous()]
    members = set(map(id, named.values()))
    for view in (x for x in tensors if _is_dense(x) and id(x) not in members):
        span = sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
        for name, base in dense:
            offset = (view.data_ptr() - base.data_ptr()) // base.element_size()
            alike = (view.dtype, view.device) == (base.dtype, base.device)
            if alike and 0 <= offset < base.numel() - span:
                yield View(view, name, offset, private.base(view) is base)


def _sparse_copy(tensor: torch.Tensor) -> torch.Tensor:
    """`copy.deepcopy` fails for a compressed tensor, and for any sparse parameter."""
    clone = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(clone, tensor.requires_grad)
    return clone.requires_grad_(tensor.requires_grad)


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    return plain and tensor.layout is torch.strided and tensor.data_ptr() != 0


def _tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def _matched(name: str, given: Any, own: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """What `apply` was given for a parameter, as the module is to get it."""
    like = own[name]
    if not isinstance(given, torch.Tensor) or given.shape != like.shape:
        found = tuple(given.shape) if torch.is_tensor(given) else type(given).__name__
        raise BridgeValueError(
            f"params[{name!r}] is {found}, but the module's has shape {tuple(like.shape)}. "
            "Pass an array of that shape, and map over several with vmap."
        )
    return given if like.requires_grad else given.to(like.dtype)
