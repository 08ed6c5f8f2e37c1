"""Calling a class or an instance, with `__new__`, `__init__` and `__call__` followed."""

import dataclasses
import functools
from types import FunctionType, MethodType, SimpleNamespace

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable.calls import BY_TYPE, GENERATED, callee
from gradbridge.autodiff._transforms.differentiable.classes import invoke, is_followed, lookup
from gradbridge.autodiff._transforms.differentiable.packages import Treatment, treatment
from gradbridge.autodiff._transforms.differentiable.session import Value

_HEAP_TYPE = 1 << 9  # among a class's flags: it was made at run time


def construct(kind: Value, /, *args: object, **kwargs: object) -> Value:
    """`type.__call__(kind, ...)`, with `__new__` and `__init__` followed."""
    if kind.__new__ is object.__new__:
        if kind.__init__ is object.__init__:
            return type.__call__(kind, *args, **kwargs)  # which takes no arguments
        instance = object.__new__(kind)
    else:
        instance = callee(kind.__new__)(kind, *args, **kwargs)
    if kind not in type(instance).__mro__:
        return instance
    initialize = lookup(type(instance), "__init__")
    if initialize is not object.__init__:
        invoke(instance, "__init__", *args, **kwargs)
    return instance


def _recorded_fields(
    initialize: Function, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> tuple[dict[str, Value], Value]:
    """What a dataclass's `__init__` would assign, and its arguments for `__post_init__` or None.

    That method is generated without source. It only assigns, so it can run on a blank object.
    """
    post_init_args: list[Value] = []
    blank = SimpleNamespace(__post_init__=lambda *given: post_init_args.append(given))
    initialize(blank, *args, **kwargs)
    del blank.__post_init__
    return vars(blank), post_init_args[0] if post_init_args else None


def _is_dataclass_init(function: Function) -> bool:
    code = function.__code__
    return code.co_filename == "<string>" and code.co_qualname == _DATACLASS_INIT


@dataclasses.dataclass
class _EmptyDataclass:
    pass


_DATACLASS_INIT = _EmptyDataclass.__init__.__code__.co_qualname


def _for_class(kind: Value) -> Function | None:
    if is_followed(call := lookup(type(kind), "__call__")):
        return MethodType(callee(call), kind)
    is_python = any(type(each) is FunctionType for each in (kind.__new__, kind.__init__))
    how = treatment(kind.__module__)
    if how is Treatment.FOLLOWED and (is_python or kind.__flags__ & _HEAP_TYPE):
        return functools.partial(construct, kind)
    return kind if issubclass(kind, BaseException) else None


def _for_instance(instance: object) -> Function | None:
    call = lookup(type(instance), "__call__")
    if is_followed(call) or isinstance(call, staticmethod | functools.partial):
        return functools.partial(invoke, instance, "__call__")
    return None


def _for_dataclass_init(function: Value) -> Function | None:
    if not _is_dataclass_init(function):
        return None

    def initialize(instance: Value, /, *args: object, **kwargs: object) -> None:
        fields, post_init_args = _recorded_fields(function, args, kwargs)
        is_frozen = instance.__dataclass_params__.frozen
        for name, value in fields.items():
            callee(object.__setattr__ if is_frozen else setattr)(instance, name, value)
        if post_init_args is not None:
            invoke(instance, "__post_init__", *post_init_args)

    return initialize


GENERATED.append(_for_dataclass_init)
BY_TYPE.update({type: _for_class, object: _for_instance})
