"""Giving a function Tensors of its own, while its edits to lists and dicts reach the caller."""

from collections.abc import Callable, Iterator

import numpy as np

from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.buffers import Value
from gradbridge.autodiff._transforms.differentiable.values import each_item


def arrays_in(value: Value) -> list[Tensor | np.ndarray]:
    """The distinct arrays in lists, tuples and dicts."""
    found: dict[int, Value] = {}
    each_item(lambda each: found.setdefault(id(each), each), value)
    return [each for each in found.values() if isinstance(each, Tensor | np.ndarray)]


def call_with(
    function: Callable[..., Value],
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
    replacements: dict[int, Value],
) -> Value:
    """Call with some arrays replaced, by id. A list or dict that holds one is copied for that."""
    given = each_item(lambda each: replacements.get(id(each), each), (args, kwargs))
    pairs = list(_differences((args, kwargs), given))
    originals = {id(new): old for old, new in pairs}
    copies = [(old, new, _contents(new)) for old, new in pairs if type(new) in (list, dict)]
    try:
        return function(*given[0], **given[1])
    finally:
        for old, new, before in copies:
            if list(map(id, before)) != list(map(id, _contents(new))):
                old.clear()
                if type(old) is dict:
                    old.update({key: originals.get(id(each), each) for key, each in new.items()})
                else:
                    old.extend(originals.get(id(each), each) for each in new)


def _contents(container: Value) -> list[Value]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _differences(old: Value, new: Value) -> Iterator[tuple[Value, Value]]:
    if old is not new:
        yield old, new
        if isinstance(old, list | tuple | dict):
            for pair in zip(_contents(old), _contents(new), strict=True):
                yield from _differences(*pair)
