"""What `gb.differentiable` says when it cannot go on: the blocker, and the way past it."""

import re
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from gradbridge.adapters._contract.errors import BridgeError, BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import packages, source

HARMLESS_MATCH = "If the outcome cannot matter to the gradient, compare under gb.no_grad()."
# The tape's own errors recommend the decorator, which is in use already.
_DECORATOR_ADVICE = re.compile(
    r"Decorate the function with gb\.differentiable(, which covers .*?\. |, (?:or )?)"
)


def name_of(function: Function) -> str:
    """The dotted path by which a program can name a function."""
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    module = getattr(getattr(function, "__objclass__", function), "__module__", None)
    name = name if isinstance(name, str) else type(function).__qualname__
    return _path(module, name.partition("[")[0])  # Cython lists a variant's types there


def _path(module: object, name: str) -> str:
    """The public path of a name: through the shortest prefix of its module that has the object."""
    name = name.rpartition("<locals>.")[2]
    if module in ("builtins", "__main__", None):
        return name
    first, parts = name.partition(".")[0], str(module).split(".")
    prefixes = [".".join(parts[: count + 1]) for count in range(len(parts))]
    found = [getattr(sys.modules.get(each), "__dict__", {}).get(first, each) for each in prefixes]
    return f"{prefixes[[each is found[-1] for each in found].index(True)]}.{name}"


def rules_line(name: str) -> str:
    return f"rules={{{name}: gb.primitive({name}, vjp)}}"


def cannot_follow(function: Function, why: str, remedy: str = "") -> BridgeTypeError:
    name = name_of(function)
    return BridgeTypeError(
        f"gb.differentiable cannot follow {name}, {why}. {remedy}Give it a derivative with "
        f"{rules_line(name)}, or call it under gb.no_grad() if no gradient is wanted."
    )


def refusal_in(error: BaseException | None) -> BridgeTypeError | None:
    """The refusal that an error is, or that NumPy has wrapped in it."""
    for each in (error, error and error.__cause__):
        if isinstance(each, BridgeTypeError):
            return each
    return None


def as_refusal(error: Exception) -> Exception:
    """Our own error for one that the plain call would not have raised, or else the error itself."""
    if isinstance(error, AttributeError) and type(error.obj) is Tensor:
        frame = [each for each, _ in traceback.walk_tb(error.__traceback__)][-1]
        name = _path(module := frame.f_globals.get("__name__"), frame.f_code.co_qualname)
        if packages.is_user_module(module):
            return BridgeTypeError(
                f"{name} was called by code that gb.differentiable cannot follow, and asked a "
                f"tracked array for its {error.name}. Give its caller a derivative with rules=."
            ).with_traceback(error.__traceback__)
    return refusal_in(error) or error


def reraise_refusal() -> None:
    """Starts each `except` clause. The plain call raises no refusal, so none may be handled."""
    if refusal := refusal_in(sys.exception()):
        raise refusal


def explain(error: BridgeError) -> None:
    """Add to a refusal the followed function that met it, and the rule that would replace that."""
    if not error.args or "This was in " in (message := str(error.args[0])):
        return
    message = _DECORATOR_ADVICE.sub("", message)
    message = re.sub(r"(?<=\. )(?:write|give)\b", lambda word: word[0].title(), message)
    error.args = (message, *error.args[1:])
    located(error, followed_function(reversed(list(traceback.walk_tb(error.__traceback__)))))


def followed_function(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The name of the first followed function of the user's among these frames."""
    for frame, _ in frames:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if source.is_rewritten(code) and packages.is_user_module(module) and code.co_name[0] != "<":
            return _path(module, code.co_qualname)
    return None


def located(error: BridgeError, name: str | None) -> BridgeError:
    """The refusal, which now says that the function of this name met it."""
    if name is None:
        return error
    if "rules={" in (message := str(error.args[0])):
        message += f" This was in {name}, which a rule can replace as well."
    elif message.endswith(HARMLESS_MATCH):
        message += f" This was in {name}: rules={{{name}: gb.no_grad()({name})}} does so."
    else:
        message += f" This was in {name}. To replace that, pass {rules_line(name)}."
    error.args = (message, *error.args[1:])
    return error
