"""Which method of a model, or of one of its layers, `method=` stands for."""

import collections
import functools
import inspect
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Function, Tree


@stored
class LayerPaths:
    """Where each layer of the user's own model is. It keeps none of them alive.

    A bound method would read that model's arrays, so its counterpart in the module has to run.
    """

    def __init__(
        self, model: object = None, layer_class: type | tuple[()] = (), *, ties: bool = False
    ) -> None:
        layers = list(_layers(model, layer_class, ()))
        # Without `ties`, a layer that stands at two places becomes two, and so has no one path.
        places = collections.Counter(id(x) for _, x in layers)
        self._paths = {
            id(x): (weakref.ref(x), path) for path, x in layers if ties or places[id(x)] == 1
        }
        # Whether some layer is named like the whole model, as in a Sequential of Sequentials.
        self._is_nested = any(type(x).__name__ == type(model).__name__ for _, x in layers[1:])

    def unbound(self, method: object, model: str) -> Hashable:
        """What `chosen_method` takes for a bound method, or a layer, of the model of this name."""
        owner, function = getattr(method, "__self__", method), getattr(method, "__func__", None)
        layer, path = self._paths.get(id(owner), (None, ""))
        if layer is not None and layer() is owner:
            name = "__call__" if function is None else function.__name__
            if function is None or getattr(type(owner), name, None) is function:
                return f"{path}.{name}" if path else name  # which a compiler takes, too
            return path, function
        is_whole = type(owner).__name__ == model and not self._is_nested
        if function is not None and (is_whole or isinstance(owner, type)):
            return function
        raise BridgeValueError(
            f"method= is bound to a {type(owner).__name__} that has no one place in this {model}, "
            'so it would ignore the module\'s parameters. Pass its path, such as "encoder.embed".'
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_paths": {}}


def chosen_method(model: Any, kwargs: dict[str, Tree]) -> tuple[Function, dict[str, Tree]]:
    """The bound method that `method=` names, and the other keywords.

    That is a dotted path, a function of the model, or a pair of a layer's path and either of those.
    A model whose own `__call__` has a parameter of that name gets the keyword instead.
    """
    if callable(model) and "method" in inspect.signature(model.__call__).parameters:
        return model.__call__, kwargs
    method = kwargs.get("method") or "__call__"
    path, last = method if type(method) is tuple else ("", method)
    owner = _at(model, path)
    found = _at(owner, last) if isinstance(last, str) else last.__get__(owner)
    if owner is None or not callable(found):
        raise BridgeValueError(
            f"{type(model).__name__} has no method {method!r}. Pass the name of one as method=."
        )
    # A layer that is an attribute serves as a method too.
    found = found if hasattr(found, "__func__") or inspect.isroutine(found) else found.__call__
    return found, {name: each for name, each in kwargs.items() if name != "method"}


def _at(model: object, path: str) -> Any:
    """The attribute or item at a dotted path, or None."""

    def child(holder: object, step: str) -> object:
        if isinstance(holder, Mapping | list | tuple):
            return _children(holder).get(step, getattr(holder, step, None))
        return getattr(holder, step, None)

    return functools.reduce(child, path.split(".") if path else (), model)


def _children(holder: Any) -> dict[str, object]:
    if isinstance(holder, Mapping):
        return {str(key): each for key, each in holder.items()}
    if isinstance(holder, list | tuple):
        return {str(index): each for index, each in enumerate(holder)}
    return vars(holder)


def _layers(
    value: object, layer_class: type | tuple[()], around: tuple[int, ...], path: str = ""
) -> Iterator[tuple[str, object]]:
    """Each layer with its path. `around` has the `id` of each object on the way to `value`."""
    is_layer = isinstance(value, layer_class)
    if id(value) in around or not (is_layer or isinstance(value, Mapping | list | tuple)):
        return
    if is_layer:
        yield path, value
    for step, child in _children(value).items():
        inner = f"{path}.{step}" if path else step
        yield from _layers(child, layer_class, (*around, id(value)), inner)
