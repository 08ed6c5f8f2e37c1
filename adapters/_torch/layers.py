"""Which layer of a module loses numbers in float16 or float8, forward or backward.

A dispatch mode repeats in float32 each operator whose narrow result holds a zero or is not finite,
so a loss is told from a true zero. Hooks say which layer is running. In backward, a node's sequence
number says in which layer it was made.
"""

import bisect
import contextlib
import functools
import threading
from typing import Any

import torch

from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.blocks import Undo, enter
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.operators import info_for
from gradbridge.adapters._torch.types import Operator

_SHORT = {getattr(torch, name) for name in events.SHORT_RANGE if hasattr(torch, name)}
_OUTSIDE = "", ""


def watch(model: torch.nn.Module, listener: events.Listener, undo: Undo) -> None:
    """The hooks are torch's global ones, so that a copy or a pickle of the model has none."""
    watcher = _LayerWatcher(model, listener)
    hooks = torch.nn.modules.module
    undo.append(hooks.register_module_forward_pre_hook(watcher.push).remove)
    undo.append(hooks.register_module_forward_hook(watcher.pop, always_call=True).remove)
    enter(watcher, undo)


class _LayerWatcher(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module, listener: events.Listener) -> None:
        super().__init__()
        self._paths = {id(layer): (path, layer) for path, layer in model.named_modules()}
        self._listener, self._thread = listener, threading.get_ident()
        self._running = [_OUTSIDE]  # the name and the calling line of each layer that has begun
        self._since, self._layers = [0], [_OUTSIDE]  # from which sequence number on each ran

    def push(self, layer: torch.nn.Module, *_: object) -> None:
        if id(layer) in self._paths and self._is_forward():
            path, kind = self._paths[id(layer)][0], type(layer).__name__
            self._running.append((f"{path} ({kind})" if path else kind, events.users_line()))
            self._note()

    def pop(self, layer: torch.nn.Module, *_: object) -> None:
        if id(layer) in self._paths and self._is_forward() and len(self._running) > 1:
            self._running.pop()
            self._note()

    def _is_forward(self) -> bool:
        return threading.get_ident() == self._thread and private.running_node() is None

    def _note(self) -> None:
        self._since.append(private.next_sequence_number())
        self._layers.append(self._running[-1])

    def _layer_of(self, node: Any) -> tuple[str, str]:
        """A node outside all layers, such as a cast of the loss, counts for the one before it."""
        for each in (node, *(parent for parent, _ in node.next_functions if parent)):
            number = private.sequence_number(each)
            if (layer := self._layers[bisect.bisect_right(self._since, number) - 1]) != _OUTSIDE:
                return layer
        return _OUTSIDE

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, info = kwargs or {}, info_for(op)
        if info is None:
            return op(*args, **kwargs)
        node = private.running_node()
        layer, line = self._running[-1] if node is None else self._layer_of(node)
        repeatable = layer and _can_repeat(op, info.name)
        with info.undisturbed():
            # What it writes to is copied first.
            given = (
                private.pytree.tree_map(_widened, (args, kwargs))
                if repeatable and info.writes and _has_short(args)
                else None
            )
            result = op(*args, **kwargs)
            if not repeatable or not any(map(_is_suspect, results := _flat(result))):
                return result
            if given is None and info.writes:
                return result
            args, kwargs = given or private.pytree.tree_map(_widened, (args, kwargs))
            with contextlib.suppress(RuntimeError), private.no_autocast():  # it has no such kernel
                site = events.Site("backward" if node else "forward", info.name, line, layer)
                for exact, rounded in zip(_flat(op(*args, **kwargs)), results, strict=True):
                    if _is_short(rounded) and exact.shape == rounded.shape:
                        self._listener.narrowed(site, exact.detach(), rounded.detach())
        return result


@functools.cache
def _can_repeat(op: Operator, name: str) -> bool:
    if getattr(op, "namespace", None) != "aten" or "empty" in name:
        return False
    return torch.Tag.nondeterministic_seeded not in op.tags


def _flat(result: object) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _is_short(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return plain and value.dtype in _SHORT and not value.is_meta


def _has_short(args: Any) -> bool:
    return any(map(_is_short, private.pytree.tree_leaves(args)))


def _is_suspect(value: Any) -> bool:
    return _is_short(value) and not bool(((wide := value.float()).isfinite() & (wide != 0)).all())


def _widened(value: Any) -> Any:
    """An argument in float32, and never the caller's own memory."""
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _SHORT else value
    if not isinstance(value, torch.Tensor):
        return value
    return value.float() if value.dtype in _SHORT else value.clone()
