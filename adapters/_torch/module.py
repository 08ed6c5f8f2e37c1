"""A torch module as a pure function of its parameters and buffers."""

import copy
from typing import Any

import torch

from gradbridge.adapters._errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._torch import private


class PureModule:
    """Each run gets its own light copy of the module, built around the tensors of that run.

    Swapping the tensors into one module would need a lock, since XLA runs calls side by side, and
    a checkpointed layer would find the wrong ones there by the time of its backward.
    """

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise BridgeTypeError(
                f"wrap_module takes a torch.nn.Module that is not scripted, but was given a "
                f"{type(module).__name__}. Use gb.wrap for a plain function."
            )
        if any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            raise BridgeValueError(
                "The module has lazy parameters, which have no shapes yet. Call it once first."
            )
        self.__name__ = type(module).__name__
        # A weight that a hook computes from the parameters, as weight_norm does, cannot be copied.
        attributes = (each for part in module.modules() for each in vars(part).values())
        computed = {id(x): x.detach() for x in attributes if torch.is_tensor(x) and not x.is_leaf}
        self._module = copy.deepcopy(module, computed)
        self.parameters = dict(self._module.named_parameters())
        self.buffers = dict(self._module.named_buffers())
        self._parts = list(self._module.modules())
        state = set(map(id, [*self._parts, *self.parameters.values(), *self.buffers.values()]))
        self._entangled = [
            [name for name, value in _attributes(part) if _refers_to(value, state)]
            for part in self._parts
        ]
        # Code that reaches these past the copy, through a closure, is then refused in backward.
        for each in self.parameters.values():
            each.requires_grad_(each.is_floating_point() or each.is_complex())

    def __call__(self, params: Any, buffers: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = _matched("params", params, self.parameters) | _matched(
            "buffers", buffers, self.buffers
        )
        for each in self.buffers.values():  # the module updates these in place
            given[id(each)] = given[id(each)].detach().clone()
        module = self._around(given)
        out = module(*args, **kwargs)
        updated = dict(module.named_buffers(remove_duplicate=False))
        return out, {name: updated[name].detach() for name in self.buffers}

    def _around(self, memo: dict[int, Any]) -> Any:
        for part in self._parts:
            memo[id(part)] = object.__new__(type(part))
        for part, entangled in zip(self._parts, self._entangled, strict=True):
            state = vars(memo[id(part)])
            state.update(vars(part))
            for name in private.MODULE_MEMBERS:
                state[name] = {key: memo.get(id(each)) for key, each in state[name].items()}
            for name in entangled:
                state[name] = copy.deepcopy(state[name], memo)
        return memo[id(self._module)]


def _attributes(module: Any) -> list[tuple[str, Any]]:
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


def _matched(what: str, given: Any, own: dict[str, Any]) -> dict[int, Any]:
    """The given tensors, by the identity of the module's own that each stands for."""
    if not isinstance(given, dict):
        raise BridgeTypeError(
            f"apply takes the dict of {what} from wrap_module, but was given a "
            f"{type(given).__name__}. Call it as apply(params, buffers, *args)."
        )
    if given.keys() != own.keys():
        raise BridgeValueError(
            f"The {what} lack {sorted(own.keys() - given.keys())} and have the unknown names "
            f"{sorted(given.keys() - own.keys())}. Pass all the names that wrap_module returned."
        )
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
