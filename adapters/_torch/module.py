"""A torch module as a pure function of its parameters and its state."""

import contextlib
import copy
import itertools
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._arrays.objects import Reach, is_code
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.models import State
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.audit import ON_STAND_INS, ONLY_READS
from gradbridge.adapters._torch.module_copies import HOOKS, Template, attributes_of, dotted
from gradbridge.adapters._torch.module_norms import TrackedStatisticsAllowed
from gradbridge.adapters._torch.module_overlaps import Placement
from gradbridge.adapters._torch.module_state import IN_PLACE, StatefulCopy
from gradbridge.adapters._torch.module_views import View, find_overlaps, find_views, with_strides_of
from gradbridge.adapters._torch.parameters import is_inexact, recording_writes

_RUNNING = "running_mean", "running_var"


class Container(NamedTuple):
    """Pickles from 0.2.0 name this class, so it must exist. Nothing reads its instances."""

    value: object
    nested: object


@stored
class PureModule:
    """A torch module as a `StatelessModule`.

    It keeps a deep copy of the module as a template. Each call runs a shallow copy of the template,
    with that call's tensors in it.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        _check_supported(module)
        parts = {id(each): each for each in module.modules()}
        values = [x for part in parts.values() for x in attributes_of(part).values()]
        data = _reach(values, parts, is_code)
        tensors: list[torch.Tensor] = [x for x in data.leaves.values() if torch.is_tensor(x)]
        views = find_views(module, tensors)
        # `deepcopy` refuses a tensor with a graph, such as the weight that weight_norm computes.
        # Its stand-in needs a gradient, so that backward refuses one that is not computed anew.
        memo: dict[int, Any] = {
            id(x): x.detach().requires_grad_() for x in tensors if not x.is_leaf
        }
        # Only the shape and strides of a view are used, and `deepcopy` may change its strides.
        memo |= {id(view.tensor): view.tensor.detach() for view in views}
        sparse = (x for x in (*tensors, *_tensors(module)) if x.layout is not torch.strided)
        memo |= {id(x): _sparse_copy(x) for x in sparse if x.is_leaf}
        # `deepcopy` never copies a closure. If a hook's closure holds a list that is also an
        # attribute, the copy must share that list, or it would not see what the hook appends.
        captured = _captured(module, [x for x in data.leaves.values() if callable(x)])
        shared = {key: x.value for key, x in data.holders.items() if key in captured.holders}
        memo |= shared
        stand_ins, overlaps = find_overlaps(
            module, views, data.leaves.values(), captured.leaves.values()
        )
        memo |= stand_ins
        twin = copy.deepcopy(module, memo)
        views = [x._replace(tensor=memo[id(x.tensor)]) for x in views]
        overlaps = [(memo[id(x)], placement) for x, placement in overlaps]
        frozen = frozenset(name for name, x in module.named_parameters() if not x.requires_grad)
        self._set_up(twin, list(shared.values()), views, overlaps, frozen)

    def _set_up(
        self,
        module: torch.nn.Module,
        shared: Sequence[object],
        views: Sequence[View],
        overlaps: Sequence[tuple[torch.Tensor, Placement]],
        frozen: frozenset[str],
    ) -> None:
        self._template = template = Template(module, shared, views, overlaps)
        self.__name__, self.frozen = type(module).__name__, frozen.intersection(template.parameters)
        self.parameters = {name: each.detach() for name, each in template.parameters.items()}
        self.buffers = template.buffers
        classes = {type(each): None for each in template.parts.values()}
        self.shared_objects = [*classes, *shared, *filter(is_code, template.reach.leaves.values())]
        self._shapes = [each.shape for each in self.parameters.values()]
        self._integers = [name for name, each in self.parameters.items() if not is_inexact(each)]
        self._find_statistics()
        # A closure could still reach the template's own parameters. As they need a gradient that
        # they cannot get, backward then raises.
        for each in template.parameters.values():
            each.requires_grad_(is_inexact(each))

    def _find_statistics(self) -> None:
        template, gradient_free = self._template, set[str]()
        dtype_name = registry.named("torch").dtype_name
        plain = {
            template.paths[id(x)] + IN_PLACE: dtype_name(x.dtype) for x in template.plain_tensors
        }
        self.uncast = {
            name: dtype for name, dtype in plain.items() if dtype in dtypes.INEXACT and dtype
        }
        self._running: list[str] = []  # the running statistics of all norm layers
        for path, part in template.parts.items():
            names = [dotted(path, name) for name in private.buffers_without_gradient(part)]
            names = [name for name in names if name in self.buffers]
            running = [name for name in names if name.endswith(_RUNNING)]
            self._running += running
            # Any other forward than torch's own may give them a gradient, or mix up dtypes.
            if names and getattr(part.forward, "__module__", "").startswith("torch.nn."):
                gradient_free.update(names)
                # The kernel takes float32 statistics beside a narrower input, if its weights match.
                affine = [dotted(path, name) for name, _ in part.named_parameters(recurse=False)]
                if running and self.buffers[running[0]].dtype is torch.float32:
                    self.uncast |= dict.fromkeys([*running, *affine], "float32")
        self.statistics = frozenset(gradient_free)

    def __call__(
        self,
        shared_objects: list[object],
        params: State,
        buffers: State,
        /,
        *args: Tree,
        **kwargs: Tree,
    ) -> tuple[Tree, State]:
        own = self._template.parameters
        weights = self._checked_weights({**buffers, **params})
        state = {name: each for name, each in buffers.items() if name not in own}
        for name in self._template.bases.intersection(own):
            weights[name] = with_strides_of(own[name], weights[name])
        # Shape inference passes zeros, and a flag of zeros would make the module initialise itself
        # again. So that run gets the buffers' real values.
        if ON_STAND_INS.get():
            alike = (k for k, x in self.buffers.items() if getattr(state[k], "shape", 0) == x.shape)
            state |= {name: self.buffers[name].to(state[name]) for name in alike}
        # A repeated run gets copies of the shared objects, as they were at its first run.
        pairs = (
            zip(self.shared_objects, shared_objects, strict=True)
            if shared_objects is not self.shared_objects
            else ()
        )
        instance = StatefulCopy(self._template, weights, state, {id(x): twin for x, twin in pairs})
        with contextlib.ExitStack() as stack:
            written = stack.enter_context(recording_writes(weights, by_value=not ONLY_READS.get()))
            written_aliases: list[str] = []
            if guarded := instance.ties.guarded:
                written_aliases = stack.enter_context(recording_writes(guarded, by_value=True))
            if any(_is_tracked(state[name]) for name in self._running):
                stack.enter_context(private.contained(TrackedStatisticsAllowed()))
            out = instance(*args, **kwargs)
        instance.refuse_written(written_aliases)
        for name in params.keys() & written:
            raise BridgeRuntimeError(
                f"{self.__name__} wrote to its parameter {name} in its forward, but apply returns "
                "no params, so the next call would not see that. Keep such state in a buffer, or "
                "freeze the parameter and pass trainable_only=True. If only the first call does "
                "so, make that call before wrapping the module."
            )
        updated = instance.state()
        for name in self.statistics:
            if _is_tracked(updated[name]) and not _is_tracked(state[name]):
                raise BridgeRuntimeError(
                    f"{self.__name__} gave {name} a gradient in its forward. torch's own layer "
                    "takes that buffer for a constant, so the next call would lose the gradient. "
                    "Detach the new value, or keep it in a buffer of your own."
                )
        return out, updated | {name: weights[name] for name in written}

    def _checked_weights(self, given: State) -> dict[str, torch.Tensor]:
        """The tensor given for each parameter. A host may have changed an integer's width."""
        own = self._template.parameters
        weights = dict(zip(own, map(given.__getitem__, own), strict=True))
        shapes = map(getattr, weights.values(), itertools.repeat("shape"), itertools.repeat(None))
        if list(shapes) != self._shapes:
            name = next(k for k, x in own.items() if getattr(weights[k], "shape", None) != x.shape)
            wrong = weights[name]
            found = tuple(wrong.shape) if torch.is_tensor(wrong) else type(wrong).__name__
            raise BridgeValueError(
                f"params[{name!r}] is {found}, but the module's has shape "
                f"{tuple(own[name].shape)}. Pass an array of that shape, and map over several with "
                "vmap."
            )
        return weights | {name: weights[name].to(own[name].dtype) for name in self._integers}

    def __getstate__(self) -> dict[str, Any]:
        template = self._template
        views = list(map(tuple, template.views))
        found = {"_module": template.module, "_shared": template.shared, "frozen": self.frozen}
        return found | {"views": views, "overlaps": [(x, *at) for x, at in template.overlaps]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = list(state["_module"].modules())
        views = [View(*each) for each in state.get("views", ())]
        # A pickle from 0.2.0 gives a view by the number of its module and its attribute's name.
        views += [View(vars(parts[i])[name], *rest) for i, name, *rest in state.get("_views", ())]
        overlaps = [(x, Placement(*at)) for x, *at in state.get("overlaps", ())]
        self._set_up(state["_module"], state["_shared"], views, overlaps, state["frozen"])


def _check_supported(module: torch.nn.Module) -> None:
    if any(isinstance(x, torch.jit.ScriptModule) for x in module.modules()):
        raise BridgeTypeError(
            "wrap_module cannot take a scripted module apart, even as one layer. "
            "Use the module that it was made from. Use gb.wrap for a plain function."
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
    """The objects that the module's closures hold. Raises if any is a layer or tensor of it."""
    parts = {id(each): each for each in module.modules()}
    stateful = [part for part in parts.values() if any(True for _ in _tensors(part))]
    hooks = [vars(part)[name] for part in parts.values() for name in HOOKS]
    originals = set(map(id, [*stateful, *_tensors(module), *hooks]))
    functions = [x for x in functions if type(x) is types.FunctionType]

    def holds_original(reach: Reach) -> bool:
        held = (x() if type(x) is weakref.ref else x for x in reach.leaves.values())
        return not originals.isdisjoint(map(id, held))

    if holds_original(found := _reach(functions, parts)):
        closure = next(x for x in functions if holds_original(_reach([x], parts)))
        raise BridgeValueError(
            f"The function {closure.__qualname__} in {type(module).__name__} closes over the "
            "module or a part of it, so it would ignore the params and buffers that apply is "
            "given. Make it a method, or bind what it needs with functools.partial. If "
            "torch.compile made it, use the module that was compiled."
        )
    return found


def _reach(
    values: Sequence[object], parts: Collection[int], stop: Callable[[object], bool] | None = None
) -> Reach:
    """The objects reachable from `values`, up to a submodule or where `stop` is true."""
    return Reach([values], is_leaf=lambda x: id(x) in parts or bool(stop and stop(x)))


def _sparse_copy(tensor: torch.Tensor) -> torch.Tensor:
    """`copy.deepcopy` fails for a compressed tensor, and for any sparse parameter."""
    clone = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(clone, tensor.requires_grad)
    return clone.requires_grad_(tensor.requires_grad)


def _is_tracked(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from module.parameters()
    yield from module.buffers()
