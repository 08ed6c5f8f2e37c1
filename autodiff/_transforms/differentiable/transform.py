"""`differentiable`: existing NumPy and SciPy code, with no edit."""

from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.portable import portable
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.graph import any_leaves
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import hooks as hooks  # fills the tables
from gradbridge.autodiff._transforms.differentiable import running
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Value
from gradbridge.autodiff._writes.calls import is_inside

P = ParamSpec("P")
R = TypeVar("R")


def differentiable(
    fn: Callable[P, R], *, rules: Mapping[Function, Function] | None = None
) -> Callable[P, R]:
    """Make NumPy and SciPy code differentiable as it is written.

    It covers what a Tensor cannot see: filling a plain array, `np.array([a, b])`, `np.asarray`,
    `math`, `float`, type checks and SciPy. For that, `fn` and the Python code that it calls run
    from rewritten source. Put it on the function that `gb.grad` or `gb.wrap` calls.

    Args:
        fn: Any callable. As a decorator, this serves functions and methods.
        rules: For functions that `fn` meets, what to call in their place: usually a `gb.primitive`.

    Returns:
        A function that takes the same arguments. With nothing tracked, it does what `fn` does. It
        can be pickled and deep-copied wherever `fn` can.

    Example:
        >>> @gb.differentiable
        ... def energy(x):
        ...     u = np.zeros(4)
        ...     u[1:-1] = x
        ...     return float(np.sum(np.diff(u) ** 2))
        >>> gb.grad(energy)(np.array([1.0, 3.0]))
        array([-2., 10.])
    """
    if not callable(fn):
        raise BridgeTypeError(
            f"gb.differentiable takes a function, but was given a {type(fn).__name__}. Pass the "
            "function itself, and put the decorator below @classmethod or @property."
        )
    rules = {} if rules is None else rules
    if not isinstance(rules, Mapping) or not all(map(callable, [*rules, *rules.values()])):
        raise BridgeTypeError(
            f"rules= maps functions to functions, but was given {rules!r}. Pass "
            "{their_function: op}, with the function itself as the key."
        )
    rules = dict(rules)

    def call(*args: Value, **kwargs: Value) -> Value:
        outer = SESSION.get()
        if not (outer or is_inside() or any_leaves() or Tensor in map(type, args)):
            return fn(*args, **kwargs)
        return running.run(fn, args, kwargs, rules, outer)

    return portable(call, differentiable, fn, rules=rules)
