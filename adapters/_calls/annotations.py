"""Giving a function its arguments in the array types that its parameters are annotated with."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.adapters._contract.types import Function, TreeLeaf


class Annotations:
    """The annotations of one function. A function without a signature has none."""

    def __init__(self, fn: Function) -> None:
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        scope = _scope_of(fn)
        self._types = {
            each.name: _evaluated(each.annotation, scope)
            for each in parameters
            if each.annotation is not each.empty
        }
        self._positional = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self._named = {each.name for each in parameters}
        self._rest = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "")
        self._options = next((x.name for x in parameters if x.kind is x.VAR_KEYWORD), "")

    def applied(
        self,
        retype: Callable[[TreeLeaf, object], TreeLeaf],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments, with `retype(argument, annotation)` for each that has an annotation."""
        if not self._types:
            return args, kwargs

        def given(name: str, value: TreeLeaf) -> TreeLeaf:
            try:
                return retype(value, self._types[name]) if name in self._types else value
            except BridgeError as error:
                error.args = (f"For the argument {name}: {error}",)
                raise

        names = [*self._positional, *[self._rest] * len(args)]
        keywords = {
            key: given(key if key in self._named else self._options, each)
            for key, each in kwargs.items()
        }
        return list(map(given, names, args)), keywords


def _scope_of(fn: Function) -> dict[str, Any]:
    """The globals in which the function's annotations were written."""
    inner = inspect.unwrap(fn)
    while hasattr(inner, "func"):  # a partial
        inner = inspect.unwrap(inner.func)
    return getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__globals__", {})


def _evaluated(annotation: object, scope: dict[str, Any]) -> object:
    """`from __future__ import annotations` leaves strings, which may name what is not defined."""
    try:
        return eval(annotation, scope) if isinstance(annotation, str) else annotation
    except (NameError, AttributeError, SyntaxError, TypeError):
        return None
