"""A torch module as a pure function of its parameters and buffers."""

import collections
import copy
import functools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._arrays.nodes import is_equal
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.models import State
from gradbridge.adapters._contract.portable import Portable, stored
from gradbridge.adapters._steps.bindings import variables
from gradbridge.adapters._torch import private

_TORCHS_OWN = frozenset(vars(torch.nn.Module()))
_HOOKS = [name for name in _TORCHS_OWN if "hooks" in name and "ward_" in name]
_CONTAINERS = {list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque}


class Container(NamedTuple):
    """A list, dict or the like among a module's attributes."""

    value: Any
    nested: list[Any]  # the keys at which it holds other containers


@stored
class PureModule:
    """Each run gets its own light copy of the module, built around the tensors of that run.

    Swapping the tensors into one module would need a lock, since XLA runs calls side by side, and
    a checkpointed layer would find the wrong ones there by the time of its backward.
    """

    _containers: Sequence[Container] = ()  # each run fills its own copies of these
    _shared: Sequence[object] = ()  # and all runs these, which a closure holds

    def __init__(self, module: torch.nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise BridgeTypeError(
                "wrap_module cannot take a scripted module apart. Pass the module that it was made "
                "from. Use gb.wrap for a plain function."
            )
        if any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            raise BridgeValueError(
                "The module has lazy parameters, which have no shapes yet. Call it once first."
            )
        _refuse_what_a_copy_would_lose(module)
        self.__name__ = type(module).__name__
        # A weight that a hook computes from the parameters, as weight_norm does, cannot be copied.
        # Its stand-in needs a gradient, so that backward refuses one that is not computed anew.
        attributes = [each for part in module.modules() for each in vars(part).values()]
        computed = [x for x in attributes if torch.is_tensor(x) and not x.is_leaf]
        stand_ins = {id(x): x.detach().requires_grad_() for x in computed}
        # A closure is never copied, so a hook that is one would go on filling the original.
        captured = (each for value in attributes for each in _captured(value, False, set()))
        shared = {id(x): x for x in captured if type(x) in _CONTAINERS}
        self._module = copy.deepcopy(module, stand_ins | shared)
        self._shared = list(shared.values())
        self._views = list(_views_of_parameters(module))
        self._parameters = dict(self._module.named_parameters())
        self.parameters = {name: each.detach() for name, each in self._parameters.items()}
        self.frozen = frozenset(k for k, x in self._parameters.items() if not x.requires_grad)
        self.buffers = dict(self._module.named_buffers())
        self._parts = list(self._module.modules())
        state = set(map(id, [*self._parts, *self._parameters.values(), *self.buffers.values()]))
        own = [x for part in self._parts for k, x in vars(part).items() if k not in _TORCHS_OWN]
        plain = (x for x in own if type(x) in _CONTAINERS and not _refers_to(x, state))
        self._containers = list(_containers(plain, set(shared)))
        state.update(id(each.value) for each in self._containers)
        self._entangled = [
            [name for name, value in _attributes(part) if _refers_to(value, state)]
            for part in self._parts
        ]
        # Code that reaches these past the copy, through a closure, is then refused in backward.
        for each in self._parameters.values():
            each.requires_grad_(each.is_floating_point() or each.is_complex())

    def __call__(self, params: State, buffers: State, /, *args: Any, **kwargs: Any) -> Any:
        given = _matched("params", params, self._parameters)
        given |= _matched("buffers", buffers, self.buffers)
        for each in self.buffers.values():  # the module updates these in place
            given[id(each)] = given[id(each)].detach().clone()
        module = self._around(given)
        out = module(*args, **kwargs)
        self._refuse_lost_state(given)
        updated = dict(module.named_buffers(remove_duplicate=False))
        return out, {name: updated[name].detach() for name in self.buffers}

    def _refuse_lost_state(self, copies: dict[int, Any]) -> None:
        """Raise if the run has left its copy with state that the next run should start from."""
        for part in self._parts:
            used = copies[id(part)]
            before, after = (private.buffer_names(each) for each in (part, used))
            if before != after:
                raise BridgeRuntimeError(
                    f"{type(part).__name__} set or cleared the buffers {sorted(before ^ after)} in "
                    "its forward, but apply takes and returns a fixed set of them. Call the module "
                    "once before wrapping it, or give each buffer a value from the start."
                )
            for name, value in vars(used).items():
                if isinstance(value, int | float) and name != "training":
                    old = vars(part).get(name, getattr(type(part), name, None))
                    if isinstance(old, int | float) and not is_equal(old, value):
                        raise BridgeRuntimeError(
                            f"{type(part).__name__} changed its attribute {name!r} from {old} to "
                            f"{value} in its forward, and the next call of apply would not see "
                            "that. Keep such state in a buffer. If it changes only on the first "
                            "call, make that call before wrapping the module."
                        )

    def _around(self, memo: dict[int, Any]) -> Any:
        for part in self._parts:
            memo[id(part)] = object.__new__(type(part))
        memo.update((id(each), each) for each in self._shared)
        for value, _ in self._containers:
            memo[id(value)] = value.copy()
        for value, nested in self._containers:
            for key in nested:
                memo[id(value)][key] = memo[id(value[key])]
        for part, entangled in zip(self._parts, self._entangled, strict=True):
            state = vars(memo[id(part)])
            state.update(vars(part))
            for name in private.MODULE_MEMBERS:
                state[name] = {key: memo.get(id(each)) for key, each in state[name].items()}
            for name in _HOOKS:  # Hugging Face's models add theirs in the first forward
                state[name] = state[name].copy()
            for name in entangled:
                state[name] = copy.deepcopy(state[name], memo)
        for index, name, parameter, offset, tracked in self._views:
            like = vars(self._parts[index])[name]
            flat = memo[id(self._parameters[parameter])].contiguous().view(-1)
            view = flat[offset:].as_strided(like.shape, like.stride())
            vars(memo[id(self._parts[index])])[name] = view if tracked else view.detach()
        return memo[id(self._module)]


def _refuse_what_a_copy_would_lose(module: torch.nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if private.has_gradient_hooks(parameter):
            raise BridgeValueError(
                f"The parameter {name} has a gradient hook, which would never run, since apply is "
                "given other arrays in its place. Remove the hook, and transform the gradient that "
                "the host returns."
            )
    stateful = [x for x in module.modules() if any(True for _ in _state(x))]
    originals = set(map(id, [*stateful, *_state(module)]))
    for part in module.modules():
        for name, value in _attributes(part):
            if not originals.isdisjoint(map(id, _captured(value, False, set()))):
                raise BridgeValueError(
                    f"A function in {type(part).__name__}.{name} closes over the module or a part "
                    "of it, so it would ignore the params and buffers that apply is given. Make it "
                    "a method, or bind what it needs with functools.partial. If torch.compile made "
                    "it, use the module that was compiled."
                )


def _containers(values: Iterable[Any], seen: set[int]) -> Iterator[Container]:
    """These containers and those inside them, each once."""
    for value in values:
        if id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            nested = [key for key, each in items if type(each) in _CONTAINERS]
            yield Container(value, nested)
            yield from _containers([value[key] for key in nested], seen)


def _views_of_parameters(module: torch.nn.Module) -> Iterator[tuple[int, str, str, int, bool]]:
    """Each attribute that lies in a parameter's memory, as a decoder's `encoder.weight.T` does.

    It gives the number of the part, the attribute's name, the parameter's, the offset in that, and
    whether a gradient flows to it.
    """
    dense = [(k, x) for k, x in module.named_parameters() if _is_dense(x) and x.is_contiguous()]
    for index, part in enumerate(module.modules()):
        for name, view in _attributes(part):
            if not _is_dense(view):
                continue
            span = sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
            for parameter, base in dense:
                offset = (view.data_ptr() - base.data_ptr()) // base.element_size()
                alike = (view.dtype, view.device) == (base.dtype, base.device)
                if alike and 0 <= offset < base.numel() - span:
                    yield index, name, parameter, offset, private.base(view) is base


def _is_dense(value: object) -> bool:
    plain = type(value) is torch.Tensor or type(value) is torch.nn.Parameter
    return plain and value.layout is torch.strided and value.data_ptr() != 0  # type: ignore[attr-defined]


def _state(module: torch.nn.Module) -> Iterator[Any]:
    yield from module.parameters()
    yield from module.buffers()


def _captured(value: Any, in_function: bool, seen: set[Any]) -> Iterator[Any]:
    """What the functions in a value hold on to. A deep copy of a function is that function."""
    if (id(value), in_function) in seen:
        return
    seen.add((id(value), in_function))
    if in_function:
        yield value
    held: Any = ()
    if isinstance(value, types.FunctionType):
        # Other functions are followed through cells alone, which keeps out of whole libraries.
        held = [
            x.value
            for x in variables(value)
            if type(x.home) is types.CellType or not isinstance(x.value, types.FunctionType)
        ]
        held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        in_function = True
    elif isinstance(value, Portable):  # its copy is made anew, around a copy of its function
        held = [value.__wrapped__]
    elif isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        held = [value.__func__, value.__self__]
    elif isinstance(value, dict | list | tuple):
        held = list(value.values() if isinstance(value, dict) else value)
    for each in held:
        yield from _captured(each, in_function, seen)


def _attributes(module: torch.nn.Module) -> list[tuple[str, Any]]:
    return [pair for pair in vars(module).items() if pair[0] not in private.MODULE_MEMBERS]


def _refers_to(value: Any, identities: set[int]) -> bool:
    """Whether a copy of the value would copy any of these objects, as a bound method's would."""

    class Spy(dict[int, Any]):
        found = False

        def get(self, key: int, default: Any = None) -> Any:
            self.found |= key in identities
            return self if key in identities else super().get(key, default)

    spy = Spy()
    try:
        copy.deepcopy(value, spy)
    except Exception:  # something took our answer for the real thing
        return True
    return spy.found


def _matched(what: str, given: State, own: State) -> dict[int, Any]:
    """The given tensors, by the identity of the module's own that each stands for."""
    matched = {}
    for name, tensor in own.items():
        new = given[name]
        if not torch.is_tensor(new) or (what == "params" and new.shape != tensor.shape):
            found = tuple(new.shape) if torch.is_tensor(new) else type(new).__name__
            raise BridgeValueError(
                f"{what}[{name!r}] is {found}, but the module's has shape {tuple(tensor.shape)}. "
                "Pass an array of that shape, and map over several with vmap."
            )
        matched[id(tensor)] = (
            new if tensor.is_floating_point() or tensor.is_complex() else new.to(tensor.dtype)
        )
    return matched
