"""Calling a Flax or Equinox model: its signature, the arguments that are filled in, and errors."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradbridge.adapters._arrays.objects import ABSENT
from gradbridge.adapters._arrays.rebuilders import is_equal
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Function, Tree

Args = Sequence[Tree]
Kwargs = dict[str, Tree]


def signature_of(
    model: Any, offered: Collection[str], hidden: Collection[str] = ()
) -> inspect.Signature:
    """The signature of `__call__`, as a caller of the torch module sees it.

    It gains `method=`. The `offered` parameters, which the module can fill in, get a default. The
    `hidden` ones, which it always fills in, are left out.
    """
    own = model.__call__ if callable(model) else lambda *args, **kwargs: None
    parameters: list[inspect.Parameter] = []
    is_trailing = True  # a positional parameter can have a default only if all later ones do
    for each in reversed(list(inspect.signature(own).parameters.values())):
        if each.name in hidden:
            continue
        by_position = each.kind <= each.POSITIONAL_OR_KEYWORD
        if each.name in offered and each.default is each.empty and (is_trailing or not by_position):
            each = each.replace(default=None)
        is_trailing &= not by_position or each.default is not each.empty
        parameters.insert(0, each)
    if all(each.name != "method" for each in parameters):
        parameters.append(inspect.Parameter("method", inspect.Parameter.KEYWORD_ONLY, default=None))
    return inspect.Signature(sorted(parameters, key=lambda each: each.kind))


def unfilled(method: Function, args: Args, kwargs: Kwargs, offered: Kwargs) -> Kwargs:
    """Those of the offered arguments that the method takes, and the caller has not passed."""
    parameters = inspect.signature(method).parameters.values()
    by_position = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    given = {*by_position[: len(args)], *kwargs}
    return {x.name: offered[x.name] for x in parameters if x.name in offered.keys() - given}


def with_state(method: Function, args: Args, kwargs: Kwargs, state: Tree) -> tuple[Args, Kwargs]:
    """The arguments, with the state as the parameter of that name, or else after the others."""
    if named := unfilled(method, args, kwargs, {"state": state}):
        return args, kwargs | named
    signature = inspect.signature(method)
    names = list(signature.parameters)
    place = names.index("state") if "state" in names else len(args)
    extended = (*args[:place], state, *args[place:])
    try:
        signature.bind_partial(*extended, **kwargs)
    except TypeError:  # a method that uses no stateful layer
        return args, kwargs
    return extended, kwargs


@contextlib.contextmanager
def refusing_changes(
    model: object, attributes: Callable[[Any], Mapping[str, object]]
) -> Iterator[None]:
    """Raise if the block changes one of the model's plain attributes, which are compiled in."""
    before = attributes(model)
    yield
    after = attributes(model)
    for name in {**before, **after}:
        if not is_equal(before.get(name, ABSENT), after.get(name, ABSENT)):
            raise lost_state(type(model).__name__, f"changed its attribute {name}")


def lost_state(model: str, what: str) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"{model} {what} in its forward, which the next call would not see. Keep such state in a "
        "variable that is no parameter, such as an nnx.Variable or an eqx.nn.State, and make that "
        "before gb.as_module."
    )


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_numeric_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and not is_key(leaf)
