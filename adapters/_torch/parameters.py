"""Detecting a forward that writes to a parameter, or reads one inside a reentrant checkpoint.

Under `wrap_module`, the first would be lost and the second would give a zero gradient.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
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

    __slots__ = ()

    def __getitem__(self, name: str) -> torch.Tensor:
        if torch.is_grad_enabled():
            return dict.__getitem__(self, name)
        found = dict.__getitem__(self, name)
        if found is not None and found.requires_grad and private.in_reentrant_checkpoint():
            raise BridgeRuntimeError(
                f"A reentrant torch.utils.checkpoint hides that it uses the parameter {name!r}, "
                "which would get no gradient here. Pass use_reentrant=False."
            )
        return found


@contextlib.contextmanager
def recording_writes(tensors: Mapping[str, torch.Tensor], *, by_value: bool) -> Iterator[list[str]]:
    """Yields a list, which after the block has the names of the tensors that were written.

    A write through `tensor.data` leaves the tensor's version unchanged, since the alias has its own
    counter. So during the block each tensor has a subclass that records those aliases, which also
    works in a trial without values. `by_value` finds any other write too, such as NumPy's.
    """
    backups = {name: _backups(x) for name, x in tensors.items()} if by_value else {}
    written: list[str] = []
    values, attribute = list(tensors.values()), itertools.repeat("__class__")
    classes, before = list(map(type, values)), versions(values)
    try:
        exhaust(map(setattr, values, attribute, map(_recording_class, classes)))
        yield written
    finally:
        exhaust(map(setattr, values, attribute, classes))
    aliases = [vars(each).pop(_ALIASES, ()) for each in values]
    if (after := versions(values)) == before and not (by_value or any(aliases)):
        return
    for name, old, new, own in zip(tensors, before, after, aliases, strict=True):
        is_counted = new != old or any(x is None or any(versions([x])) for x in own)
        if is_counted or (by_value and any(itertools.starmap(_differs, backups[name]))):
            written.append(name)


def exhaust(calls: Iterable[object]) -> None:
    """Run a `map` for its effects, in a third of the time of a `for` loop."""
    collections.deque(calls, maxlen=0)


def _backups(tensor: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The dense tensors that hold this one's values, each with a copy.

    A copy of torch's own memory is lazy. It is made only if something asks for the right to write.
    """
    plain = torch.func.debug_unwrap(tensor)
    with private.unobserved():
        parts = [x for x in private.inner_tensors(plain) or [plain] if _has_values(x)]
        return [
            (x, private.bare_lazy_clone(x) if x.untyped_storage().resizable() else x.clone())
            for x in parts
        ]


def _has_values(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and private.has_storage(tensor) and not tensor.is_meta


def _differs(tensor: torch.Tensor, backup: torch.Tensor) -> bool:
    if private.address(tensor) == private.address(backup):  # so on a GPU nothing waits
        return False
    with private.unobserved():
        return not has_same_values(tensor, backup)


def has_same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """`torch.equal`, except that NaN equals NaN."""
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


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
