"""Declaring a rule for one of SciPy's functions, and running a call through it."""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gradbridge.adapters._contract.errors import BridgeError, BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.operands import snapshot
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.values import SciPyValue, is_tracked, plain, tensors_in

F = TypeVar("F", bound=Function)

_NO_EFFECT = ("check_finite", "workers")  # options that no derivative depends on
# What a rule gets for SciPy's `*args` or `**kwargs` if the caller gave none.
_EMPTY: dict[int, SciPyValue] = {
    inspect.Parameter.VAR_POSITIONAL: (),
    inspect.Parameter.VAR_KEYWORD: {},
}


@dataclass
class SciPyCall:
    """One call of a function of SciPy's.

    `call()` runs that function on plain values, and `call(x=...)` does so with an argument
    replaced.
    """

    name: str
    function: Function
    bound: inspect.BoundArguments  # only what the caller gave
    lower: Function = plain  # from arguments with Tensors to those that the function takes

    def __call__(self, **changes: object) -> SciPyValue:
        arguments = self.lower(self.bound.arguments | changes)
        bound = inspect.BoundArguments(self.bound.signature, arguments)
        return self.function(*bound.args, **bound.kwargs)

    def for_later(self, *without: str) -> "SciPyCall":
        """A copy of this call for backward to repeat, with arrays copied and `without` left out."""
        kept = {key: x for key, x in self.bound.arguments.items() if key not in without}
        bound = inspect.BoundArguments(self.bound.signature, snapshot(self.lower(kept)))
        return SciPyCall(self.name, self.function, bound, self.lower)

    def decision(self, result: object = None) -> SciPyValue:
        """Report a discrete result, by default the call's own, to an enclosing ODE's rule."""
        operands = tensors_in(self.bound.arguments)
        return decided(self.name, operands, {}, self() if result is None else result)

    def refusal(self, detail: str, instead: str = "Leave that out") -> BridgeTypeError:
        """The error for a call without a derivative.

        `detail` says which, and `instead` is the remedy.
        """
        return unsupported(f"{self.name} {detail}", instead)


class SciPyRule:
    """Checks a call's arguments against a rule's body, and runs that. `rule` has the details."""

    def __init__(
        self,
        name: str,
        function: Function,
        body: Function,
        calls_back: bool,
        lower: Function = plain,
    ) -> None:
        self.name, self.function, self.body, self.calls_back = name, function, body, calls_back
        self.lower = lower
        own = list(inspect.signature(body).parameters.values())[1:]
        self._operands = [each.name for each in own if each.kind is each.POSITIONAL_ONLY]
        self._options = [each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in own)
        self._fallback = inspect.Signature(
            [x.replace(kind=x.POSITIONAL_OR_KEYWORD) for x in own if x.kind is not x.VAR_KEYWORD]
        )

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.function)
        except ValueError:  # it is compiled
            return self._fallback

    def _is_callback(self, value: object) -> bool:
        """Whether an argument is a solver's callback. It may be tracked, as a spline can be."""
        return self.calls_back and callable(value)

    def run(self, args: tuple[SciPyValue, ...], kwargs: dict[str, SciPyValue]) -> SciPyValue:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BridgeTypeError(f"{self.name}: {error}. Check the call.") from None
        call, given = SciPyCall(self.name, self.function, bound, self.lower), bound.arguments
        parameters, options = self._signature.parameters, [each.name for each in self._options]
        for key, value in list(given.items()):
            if key.startswith("overwrite"):  # SciPy need not, and backward may read the array
                given[key] = False
            elif key not in self._operands and not self._is_callback(value) and is_tracked(value):
                raise call.refusal(f"with a tracked {key}", "Detach it")
            elif not (
                key in self._operands
                or key in options
                or key in _NO_EFFECT
                or self._takes_any
                or _is_default(value, parameters[key].default)
            ):
                collects = parameters[key].kind is inspect.Parameter.VAR_KEYWORD
                raise call.refusal(f"with {min(value) if collects else key}=")

        def argument(key: str) -> SciPyValue:
            if key in given or key not in parameters:  # one body may serve unlike functions
                return given.get(key)
            return _EMPTY.get(parameters[key].kind, parameters[key].default)

        chosen = {key: argument(key) for key in options}
        chosen = {key: x if self._is_callback(x) else plain(x) for key, x in chosen.items()}
        try:
            return self.body(call, *map(argument, self._operands), **chosen)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if self.calls_back or isinstance(error, BridgeError):
                raise
            failure = error
        call()  # If the arguments are bad, SciPy says so. Otherwise the rule falls short of them.
        raise call.refusal("with these arguments", "Try its default options") from failure


RULES: dict[Function, SciPyRule] = {}  # by SciPy's function; a method's takes `self` first
PATHS: list[tuple[str, str]] = []  # the module and the name of each, for the manual


def rule(module: str, names: str = "", *, calls_back: bool = False) -> Callable[[F], F]:
    """Declare `body(call, operand, ..., /, option, ...)` for some functions of `scipy.<module>`.

    The body runs in place of a call that has a tracked argument. Its parameters have SciPy's names
    and get SciPy's defaults, or None where this function has no such parameter. Only the operands,
    which are positional-only, may be tracked. An argument that the body does not name is refused,
    unless it is at its default or the body takes `**_` to say that no other argument matters.

    Args:
        module: Such as "sparse.linalg".
        names: Separated by spaces, with a dot for a method. By default, the body's own name.
        calls_back: The function takes a callback, which may close over tracked values. The body
            then runs for every call.
    """

    def declare(body: F) -> F:
        for name in names.split() or [body.__name__]:
            found = importlib.import_module(f"scipy.{module}")
            function = functools.reduce(lambda x, y: getattr(x, y, None), name.split("."), found)  # type: ignore[arg-type,return-value]
            if callable(function):  # or else this version of SciPy lacks it
                PATHS.append((module, name))
                register(f"scipy.{module}.{name}", function, body, calls_back=calls_back)
        return body

    return declare


def register(name: str, function: Function, body: Function, *, calls_back: bool = False) -> None:
    """Declare a rule for a function that has no public path."""
    RULES.setdefault(function, SciPyRule(name, function, body, calls_back))


def _is_default(value: object, default: object) -> bool:
    simple = isinstance(value, int | float | str | np.number | np.bool_)
    return value is default or (simple and bool(value == default))
