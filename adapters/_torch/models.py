"""torch's modules: one of its own as a pure function, and another library's model as one."""

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.models import Models, SplitModel, State, StatelessModule
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._torch.module import PureModule

Path = tuple[str, ...]
_CONSTANTS = bool, int, float, complex, str, enum.Enum, types.FunctionType


class TorchModels(Models):
    def owns(self, model: object) -> bool:
        return isinstance(model, torch.nn.Module)

    def purify(self, module: torch.nn.Module) -> StatelessModule:
        return PureModule(module)

    def assemble(self, model: SplitModel) -> torch.nn.Module:
        return ForeignModule(model)


@stored
class ForeignModule(torch.nn.Module):
    """Another library's model. It owns the arrays, and gives them to a pure function each call."""

    def __init__(self, model: SplitModel) -> None:
        super().__init__()
        self._pure, self._call = model.pure, model.pure.compile()
        self._parameter_paths: dict[str, Path] = {}
        self._buffer_paths: dict[str, Path] = {}
        # Cloned into memory that torch owns, and so can resize and share between processes.
        for name, array in model.params.items():
            part, path = self._place_for(name)
            part.register_parameter(path[-1], torch.nn.Parameter(array.clone()))
            self._parameter_paths[name] = path
        for name, array in model.buffers.items():
            part, path = self._place_for(name)
            part.register_buffer(path[-1], array.clone())
            self._buffer_paths[name] = path
        self.train(model.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_mixed_modes()
        params, buffers = self._state(self._parameter_paths), self._state(self._buffer_paths)
        places = [*enumerate(args), *kwargs.items()]
        constants = tuple((k, type(x).__name__, x) for k, x in places if _is_constant(x))
        args = tuple(None if _is_constant(x) else x for x in args)
        kwargs = {name: None if _is_constant(x) else x for name, x in kwargs.items()}
        tensors = [*params.values(), *buffers.values(), *args, *kwargs.values()]
        device = next((x.device for x in tensors if isinstance(x, torch.Tensor)), None)
        seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)
        # Backward may read the buffers as they were before this call updated them.
        before = {name: each.clone() for name, each in buffers.items()}
        out, updated = self._call(self.training, constants, seed, params, before, args, kwargs)
        for name, each in updated.items():
            buffers[name].copy_(each.detach())
        return out

    def unwrap(self) -> Any:
        """What `gb.as_module` was given, with copies of the present weights, in this mode."""
        params, buffers = self._state(self._parameter_paths), self._state(self._buffer_paths)
        return self._pure.restore(
            {k: x.detach() for k, x in params.items()}, buffers, self.training
        )

    def extra_repr(self) -> str:
        return self._pure.name

    def _refuse_mixed_modes(self) -> None:
        for path in (*self._parameter_paths.values(), *self._buffer_paths.values()):
            if functools.reduce(getattr, path[:-1], self).training != self.training:
                raise BridgeRuntimeError(
                    f"{'.'.join(path[:-1])} is not in the mode of the whole {self._pure.name}, "
                    "which has only one. Call train() or eval() on the whole module. To keep one "
                    "layer as it is in eval mode, set its own flag before gb.as_module."
                )

    def _state(self, paths: dict[str, Path]) -> State:
        """Read as attributes, which pruning, parametrizations and `functional_call` replace."""
        return {name: functools.reduce(getattr, path, self) for name, path in paths.items()}

    def _place_for(self, name: str) -> tuple[torch.nn.Module, Path]:
        """The submodule that is to hold an array, and the attributes that lead to the array."""
        part, path = self, tuple(_attributes(name))
        for step in path[:-1]:
            if not hasattr(part, step):
                part.add_module(step, torch.nn.Module())
            part = getattr(part, step)
        if hasattr(part, path[-1]) or not isinstance(part, torch.nn.Module):
            raise BridgeValueError(
                f"Two parts of the model would both be named {name!r}, since torch separates "
                "names by dots. Rename one of them."
            )
        return part, path


_TAKEN = frozenset([*dir(torch.nn.Module()), *dir(ForeignModule), "_pure", "_call", ""])


def _attributes(name: str) -> Iterator[str]:
    return (step + "_" if step in _TAKEN else step for step in name.split("."))


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(_is_constant(each) for each in value)
    return value is None or isinstance(value, _CONSTANTS)
