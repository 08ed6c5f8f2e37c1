"""The calls that Python itself makes of a class's methods, done by hand so as to follow them."""

from collections.abc import Callable

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import source
from gradbridge.autodiff._transforms.differentiable.buffers import Value
from gradbridge.autodiff._transforms.differentiable.reach import is_users, is_users_callable

Follow = Callable[[Function], Function]


def special_method(instance: Value, name: str) -> Value:
    """What the instance's class has under this name, or None. No descriptor is run."""
    for kind in type(instance).__mro__:
        if name in kind.__dict__:
            return kind.__dict__[name]
    return None


def has_users_code(kind: Value) -> bool:
    """Whether making an instance runs any."""
    usual = special_method(kind, "__call__") is type.__call__
    return usual and (is_users_callable(kind.__init__) or is_users(kind.__new__))


def construct(follow: Follow, kind: Value, /, *args: Value, **kwargs: Value) -> Value:
    """`kind(*args, **kwargs)`, with `__new__`, `__init__` and `__post_init__` followed."""
    if kind.__new__ is object.__new__:
        instance = object.__new__(kind)
    else:
        instance = follow(kind.__new__)(kind, *args, **kwargs)
    if kind not in type(instance).__mro__:
        return instance
    initialize = type(instance).__init__
    generated = is_users(initialize) and source.rewritten(initialize) is None
    if generated and "__post_init__" in initialize.__code__.co_names:
        initialize(_Fields(instance, follow), *args, **kwargs)
    elif initialize is not object.__init__:
        follow(initialize)(instance, *args, **kwargs)
    return instance


class _Fields:
    """The `self` for a dataclass's `__init__`, which has no source, but calls a method that has."""

    __slots__ = ("__dict__", "__follow", "__instance")

    def __init__(self, instance: Value, follow: Follow) -> None:
        self.__instance, self.__follow = instance, follow

    def __post_init__(self, *args: Value) -> None:
        instance = self.__instance
        assign = object.__setattr__ if instance.__dataclass_params__.frozen else setattr
        for name, value in vars(self).items():
            assign(instance, name, value)
        self.__follow(instance.__post_init__)(*args)
