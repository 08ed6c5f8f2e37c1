"""Detecting a forward that writes to a parameter, or reads one inside a reentrant checkpoint.

Under `wrap_module`, the first would be lost and the second would give a zero gradient.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private

_ALIASES = "_gradbridge_aliases"
_data: Any = torch.Tensor.data


class ParameterTable(dict[str, torch.Tensor]):
    """A module's parameters, which refuse to be read inside a reentrant checkpoint.

    If none of its arguments needs a gradient, such a checkpoint leaves no node in the graph, and
    the parameters that it uses would silently get zeros.
    """

    def __getitem__(self, name: str) -> torch.Tensor:
        found = dict.__getitem__(self, name)
        is_hidden = not torch.is_grad_enabled() and found is not None and found.requires_grad
        if is_hidden and private.in_reentrant_checkpoint():
            raise BridgeRuntimeError(
                f"A reentrant torch.utils.checkpoint hides that it uses the parameter {name!r}, "
                "which would get no gradient here. Pass use_reentrant=False."
            )
        return found


@contextlib.contextmanager
def recording_writes(tensors: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    """Yields a list, which after the block has the names of the tensors that were written.

    A write through `tensor.data` leaves the tensor's version unchanged, since the alias has its own
    counter. So during the block each tensor has a subclass that records those aliases. That costs
    far less than comparing values, and never waits for a GPU.
    """
    written: list[str] = []
    classes: list[tuple[torch.Tensor, type]] = [(x, type(x)) for x in tensors.values()]
    before = versions(tensors.values())
    try:
        for tensor, cls in classes:
            tensor.__class__ = _recording_class(cls)
        yield written
    finally:
        for tensor, cls in classes:
            tensor.__class__ = cls
    for (name, tensor), old, new in zip(
        tensors.items(), before, versions(tensors.values()), strict=True
    ):
        aliases = vars(tensor).pop(_ALIASES, ())
        if new != old or (aliases and any(x is None or any(versions([x])) for x in aliases)):
            written.append(name)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def versions(tensors: Collection[torch.Tensor]) -> list[int]:
    """How often each was written in place. Under `vmap`, only the whole batch counts that."""
    plain = map(torch.func.debug_unwrap, tensors) if private.transforming() else tensors
    return list(map(private.version, plain))


@functools.cache
def _recording_class(cls: type) -> type:
    """A subclass that lists each alias that `.data` returns, and None for each assignment to it."""

    def get(tensor: torch.Tensor) -> torch.Tensor:
        vars(tensor).setdefault(_ALIASES, []).append(alias := _data.__get__(tensor))
        return alias

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        vars(tensor).setdefault(_ALIASES, []).append(None)
        _data.__set__(tensor, value)

    members = {"data": property(get, assign), "__torch_function__": private.no_torch_function}
    return type(cls.__name__, (cls,), members)
