"""A partial that `torch.compile` treats as the function inside it. This imports no torch."""

import functools
import inspect
import types
from typing import Any

from gradbridge.adapters._contract.types import Function
from gradbridge.adapters._torch import compiler


class CompilablePartial(functools.partial[Any]):
    """A partial that also binds as a method.

    Unlike a closure, it adds no Python frame to a call.
    """

    __slots__ = ()
    __wrapped__: Function

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        if instance is None:
            return self
        if compiler.in_compiler():  # which cannot follow the making of a method
            return functools.partial(self, instance)
        return types.MethodType(self._function(), instance)

    @property
    def __signature__(self) -> inspect.Signature:
        """Without this, `inspect.getfullargspec` takes an object with `__get__` for a builtin."""
        try:
            return inspect.signature(self.__wrapped__)
        except ValueError:
            return inspect.signature(self.func, follow_wrapped=False)

    def _function(self) -> Function:
        """The plain function, which is given its name and help only when someone can see them."""
        if not hasattr(self.func, "__wrapped__"):
            functools.update_wrapper(self.func, self).__wrapped__ = self.__wrapped__
        return self.func

    # Without these two, all callables that are no functions share one limit on recompilations.

    @property
    def _torchdynamo_orig_callable(self) -> Function:
        return self._function()

    @property
    def _torchdynamo_wrapper_id(self) -> int:
        return id(self)
