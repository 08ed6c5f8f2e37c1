"""Another library's model as a torch module, which is what `gb.as_module` returns."""

import enum
import functools
import inspect
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.models import ModelResult, PureModel, SplitModel, State
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._torch import compiled_statistics, private
from gradbridge.adapters._torch.foreign_statistics import (
    Cast,
    TrackedStatistics,
    with_tracked_copies,
)

Path = tuple[str, ...]
_STATIC_TYPES = bool, int, float, complex, str, enum.Enum, types.FunctionType
# torch 2.11's compiler cannot read the `__name__` of these.
_TYPE_NAMES: dict[type, str] = {cls: cls.__name__ for cls in (bool, int, float, complex, str)}
_DERIVED = ("_call", "_layout", "_statistics")  # attributes that a copy or a pickle leaves out


class _Layout(NamedTuple):
    """Where the arrays are, for fast lookup. A *part* is a submodule, or the module as number 0."""

    parts: list[tuple[int, str]]  # for each submodule, its parent's number and its name there
    parameters: dict[str, tuple[int, str]]  # the part and the attribute that hold each
    buffers: dict[str, tuple[int, str]]
    statistics: list[str]  # the names of the buffers that a call may write in place


@stored
class Part(torch.nn.Module):
    """Holds some of a foreign model's arrays. A cast keeps the gradient of its statistics."""

    def _apply(self, fn: Cast, recurse: bool = True) -> Self:
        """torch calls this for `to()`, `double()` and the like, which replace the buffers."""
        super()._apply(with_tracked_copies(fn), recurse)
        return self


@stored
class ForeignModule(Part):
    """A module that owns a foreign model's arrays, and passes them to its pure function.

    Its submodules only hold arrays. Each model gets a subclass with its own name and signature,
    since trainers read those from the class.
    """

    _optional: frozenset[str] = frozenset()  # keys that a state_dict from 0.2.0 lacks

    def __init__(self, model: SplitModel) -> None:
        super().__init__()
        self._pure = model.pure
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
        self._optional = frozenset(
            ".".join(_attribute_names(name)) for name in model.unsaved_before
        )
        self.train(model.training)
        self._build_derived()

    def forward(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        parts = self._checked_parts()
        params, buffers = _read(parts, self._layout.parameters), _read(parts, self._layout.buffers)
        if callable(method := kwargs.get("method")) and not _is_static(method):
            kwargs["method"] = self._pure.unbound(method)
        places = [*enumerate(args), *kwargs.items()]
        static = tuple((k, _type_name(x), x) for k, x in places if _is_static(x))
        args = tuple(None if _is_static(x) else x for x in args)
        kwargs = {name: None if _is_static(x) else x for name, x in kwargs.items()}
        tensors = [*params.values(), *buffers.values(), *args, *kwargs.values()]
        device = next((x.device for x in tensors if isinstance(x, torch.Tensor)), None)
        seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)
        is_eager, is_recorded = not torch.compiler.is_compiling(), torch.is_grad_enabled()
        # Compiled, every output requires grad, so the model must say which have a derivative.
        is_reported = is_recorded and not is_eager
        # Backward may read the buffers as they were before this call updated them.
        before = {name: each.clone() for name, each in buffers.items()}
        if is_reported:
            before = before | compiled_statistics.opaque_copies(buffers, self._layout.statistics)
        tracked = self._statistics.current(buffers) if is_eager else {}

        def arguments(given: State) -> tuple[Tree, ...]:
            return self.training, is_reported, static, seed, params, before | given, args, kwargs

        result = ModelResult(*self._call(*arguments({})))
        if result.assigned_params:
            self._refuse_written(result.assigned_params)
        # What a second run of this call would read, and so find changed.
        carried = result.state | {k: x for k, x in result.statistics.items() if k in result.read}
        if is_eager and carried:
            self._refuse_checkpoint(carried, buffers)
        if is_reported:
            result = compiled_statistics.reported(self._statistics.handle, result, buffers)
        elif is_recorded and result.read:
            self._statistics.refuse_unkept(result.read)
        # Only the call shows whether it reads the statistics. If it does, and earlier calls have
        # given them a gradient, it is made again with the tracked ones.
        if tracked and (result.read or private.transforming()):
            result = ModelResult(*self._call(*arguments(tracked)))
        self._store(result, parts, buffers)
        if result.statistics and is_eager and is_recorded:
            self._statistics.record(self._call, arguments(tracked), result, buffers, tracked)
        return result.out

    def _store(self, result: ModelResult, parts: list[torch.nn.Module], buffers: State) -> None:
        """Give the module a call's new statistics and state. `buffers` gets the statistics too."""
        for name, new in (result.statistics | result.state).items():
            number, attribute = self._layout.buffers[name]
            if name in result.state or buffers[name].requires_grad:
                _assign(parts[number], attribute, buffers[name], new)
            elif _fits(new, buffers[name]):
                buffers[name].copy_(new.detach())  # as torch's own BatchNorm does
            else:
                buffers[name] = _assign(parts[number], attribute, buffers[name], new.detach())

    def unwrap(self) -> Tree:
        """What `gb.as_module` was given, with copies of the present weights, in this mode."""
        parts = self._parts()
        for part in parts:
            _recompute_weights(part)
        found = (_read(parts, each) for each in (self._layout.parameters, self._layout.buffers))
        params, buffers = ({name: x.detach() for name, x in each.items()} for each in found)
        return self._pure.restore(params, buffers, self.training)

    def _parts(self) -> list[torch.nn.Module]:
        parts: list[torch.nn.Module] = [self]
        for parent, name in self._layout.parts:
            parts.append(private.submodule(parts[parent], name))
        return parts

    def _checked_parts(self) -> list[torch.nn.Module]:
        """The parts, with their pruned and normalised weights computed anew.

        No submodule is ever called, so this raises for whatever would need such a call.
        """
        parts = self._parts()
        for part in parts[1:]:
            if type(part).forward is not torch.nn.Module.forward:
                raise BridgeRuntimeError(
                    f"{self._name_of(part)} was replaced by a {type(part).__name__}, whose forward "
                    f"would never run, since {self._pure.name} runs as one compiled program. "
                    "Replace the layer in the model, before gb.as_module."
                )
            if part.training != self.training:
                raise BridgeRuntimeError(
                    f"{self._name_of(part)} is not in the mode of the whole {self._pure.name}, "
                    "which has only one. Call train() or eval() on the whole module. To keep one "
                    "layer as it is in eval mode, set its own flag before gb.as_module."
                )
            if (hooks := private.count_hooks(part)) and hooks > _recompute_weights(part):
                raise BridgeRuntimeError(
                    f"{self._name_of(part)} has a hook, which would never run, since "
                    f"{self._pure.name} runs as one compiled program. Hook the whole module or a "
                    "parameter, or have the model return what you want to see."
                )
        return parts

    def _refuse_written(self, unchanged: State) -> None:
        """Raise unless each of these parameters has left the call with the values that it had."""
        message = (
            "{} assigned to its parameter {} in its forward, which the next call would not see. "
            "Keep such state in a variable that is no parameter."
        )
        is_unchanged = torch.stack(list(unchanged.values())).all()
        if torch.compiler.is_compiling():
            private.assert_async(is_unchanged, message.format(self._pure.name, "or parameters"))
        elif not is_unchanged:
            name = next(name for name, each in unchanged.items() if not each)
            raise BridgeRuntimeError(message.format(self._pure.name, name))

    def _refuse_checkpoint(self, state: State, before: State) -> None:
        """Raise if `torch.utils.checkpoint` would repeat this call on the state that it left."""
        reentrant, others = private.checkpoint_frames()
        if not (reentrant or (others and torch.is_grad_enabled())):
            return
        for name, new in state.items():
            if not torch.equal(new.to(before[name].dtype), before[name]):
                raise BridgeRuntimeError(
                    f"{self._pure.name} changed its state {name} inside torch.utils.checkpoint, "
                    "whose second run would start from the new value and give a wrong gradient. "
                    "Call the module outside the checkpoint, and use jax.checkpoint in the model."
                )

    def _name_of(self, part: torch.nn.Module) -> str:
        return next(name for name, each in self.named_modules() if each is part)

    def _place_for(self, name: str) -> tuple[torch.nn.Module, Path]:
        """The submodule that is to hold an array, and the attributes that lead to the array."""
        part, path = self, tuple(_attribute_names(name))
        for step in path[:-1]:
            if not hasattr(part, step):
                part.add_module(step, Part())
            part = getattr(part, step)
            if not isinstance(part, torch.nn.Module):
                break
        if hasattr(part, path[-1]) or not isinstance(part, torch.nn.Module):
            raise BridgeValueError(
                f"Two parts of the model would both be named {name!r}, since torch separates "
                "names by dots. Rename one of them."
            )
        return part, path

    def _build_derived(self) -> None:
        """Set the class and the `_DERIVED` attributes, which copies and pickles leave out."""
        numbers: dict[Path, int] = {(): 0}
        for path in (*self._parameter_paths.values(), *self._buffer_paths.values()):
            for size in range(len(path)):
                numbers.setdefault(path[:size], len(numbers))

        def placed(paths: Mapping[str, Path]) -> dict[str, tuple[int, str]]:
            return {name: (numbers[path[:-1]], path[-1]) for name, path in paths.items()}

        parts = [(numbers[path[:-1]], path[-1]) for path in numbers if path]
        parameters, buffers = placed(self._parameter_paths), placed(self._buffer_paths)
        self._layout = _Layout(parts, parameters, buffers, self._pure.statistic_names())
        self._call, self._statistics = self._pure.compile(), TrackedStatistics()
        self.__class__ = _class_for(self._pure)

    def _load_from_state_dict(self, state: State, prefix: str, *args: Any, **kwargs: Any) -> None:
        if self._optional:
            own = self.state_dict()
            state.update({prefix + k: own[k] for k in self._optional & own.keys()} | state)
        # torch loads in place, which would leave a loaded buffer in the graph of earlier calls.
        for name, buffer in list(self.named_buffers()):
            if buffer.grad_fn is not None and prefix + name in state:
                path, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(path), attribute, buffer.detach().clone())
        if all(prefix + ".".join(self._buffer_paths[x]) in state for x in self._layout.statistics):
            self._statistics.clear()
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state: Any = self.__getstate__()
        return _blank, (), {name: x for name, x in state.items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for part in self.modules():
            if type(part) is torch.nn.Module:  # as a pickle from 0.2.0 has them
                part.__class__ = Part
        self._build_derived()


@stored
def _blank() -> ForeignModule:
    return object.__new__(ForeignModule)


_OWN = "_pure", "_parameter_paths", "_buffer_paths", *_DERIVED
# The names that a model's layer or array cannot have in torch.
_RESERVED = frozenset([*dir(torch.nn.Module()), *dir(ForeignModule), *_OWN, ""])
_classes: weakref.WeakKeyDictionary[PureModel, type[ForeignModule]] = weakref.WeakKeyDictionary()


def _class_for(pure: PureModel) -> type[ForeignModule]:
    """The subclass that has the model's name, and the model's signature on its `forward`."""
    if pure not in _classes:

        def forward(self: ForeignModule, /, *args: Tree, **kwargs: Tree) -> Tree:
            return ForeignModule.forward(self, *args, **kwargs)

        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = inspect.Signature([own, *pure.signature().parameters.values()])
        vars(forward)["__signature__"] = signature
        _classes[pure] = type(pure.name, (ForeignModule,), {"forward": forward})
    return _classes[pure]


def _read(parts: list[torch.nn.Module], places: Mapping[str, tuple[int, str]]) -> State:
    return {name: private.tensor_of(parts[i], attribute) for name, (i, attribute) in places.items()}


def _recompute_weights(part: torch.nn.Module) -> int:
    """Run the hooks of torch's pruning, weight_norm and spectral_norm, and count them."""
    hooks = private.recomputing_hooks(part)
    for hook in hooks.values():
        hook(part, ())
    return len(hooks)


def _assign(part: torch.nn.Module, name: str, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Replace a buffer's tensor. The old one stays as it is, since a user may reset to it later."""
    assigned = new.to(old.dtype if _fits(new, old) else new.dtype, copy=True)
    setattr(part, name, assigned)
    if not torch.compiler.is_compiling() and new.grad_fn is not None:
        end = functools.partial(
            _detach_after_backward, weakref.ref(part), name, weakref.ref(assigned)
        )
        new.grad_fn.register_prehook(end)
    return assigned


def _fits(new: torch.Tensor, old: torch.Tensor) -> bool:
    """Whether `old` could hold the values of `new`, apart from rounding."""
    return new.shape == old.shape and _dtype_rank(new.dtype) <= _dtype_rank(old.dtype)


def _dtype_rank(dtype: torch.dtype) -> int:
    """0 for booleans, 1 for integers, 2 for real and 3 for complex numbers."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _detach_after_backward(
    part: "weakref.ref[torch.nn.Module]",
    name: str,
    assigned: "weakref.ref[torch.Tensor]",
    _: object,
) -> None:
    """Detach a buffer when backward frees the graph of the call that made it.

    The next training step then starts from a constant, as it does in JAX.
    """
    holder, tensor = part(), assigned()
    is_current = getattr(holder, name, None) is tensor
    if tensor is not None and is_current and not private.graph_task_keeps_graph():
        setattr(holder, name, tensor.detach())


def _attribute_names(name: str) -> Iterator[str]:
    return (step + "_" if step in _RESERVED else step for step in name.split("."))


def _type_name(value: object) -> str:
    """Tells apart static arguments that are equal, such as `(1,)`, `(1.0,)` and `(True,)`."""
    if type(value) is tuple:
        return "(" + ",".join([_type_name(each) for each in value]) + ")"
    return _TYPE_NAMES.get(type(value)) or type(value).__name__


def _is_static(value: object) -> bool:
    """Whether an argument is compiled into the program, and not passed as an array."""
    if type(value) is tuple:
        return all(_is_static(each) for each in value)
    return value is None or isinstance(value, _STATIC_TYPES)
