"""Calling a Flax or Equinox model: which method, which arguments, and on one example or a batch."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradbridge.adapters._arrays.objects import ABSENT
from gradbridge.adapters._arrays.rebuilders import is_equal
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.types import Function, Tree

Args = Sequence[Tree]
Kwargs = dict[str, Tree]

_ODD_SIZE = 1009  # a batch size that no layer's shape matches by chance


def chosen_method(model: Any, kwargs: Kwargs) -> tuple[Function, Kwargs]:
    """The bound method that `method=` names, and the other keywords.

    A model whose own `__call__` has a parameter of that name gets the keyword instead.
    """
    if callable(model) and "method" in inspect.signature(model.__call__).parameters:
        return model.__call__, kwargs
    method = kwargs.get("method") or "__call__"
    found = getattr(model, method, None) if isinstance(method, str) else method.__get__(model)
    if not callable(found):
        raise BridgeValueError(
            f"{type(model).__name__} has no method {method!r}. Pass the name of one as method=."
        )
    # A layer that is an attribute serves as a method too.
    found = found if hasattr(found, "__func__") or inspect.isroutine(found) else found.__call__
    return found, {name: each for name, each in kwargs.items() if name != "method"}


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


def is_numeric(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and not is_key(leaf)


def call_on_batch(
    as_written: Function, probe: Function, mapped: Function, arrays: Tree, key: jax.Array
) -> Tree:
    """Call an Equinox model, which does not declare whether it takes one example or a batch.

    A model that accepts a batch of any size runs as written. Any other is mapped, if it can be.

    Args:
        as_written: Calls the model on `arrays` and `key`.
        probe: The same, but it fails where a layer for one example takes a batch only by chance.
        mapped: `as_written` under `jax.vmap`.
        arrays: The arguments that have a leading axis.
        key: The random key.
    """
    odd = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_ODD_SIZE, *x.shape[1:]), x.dtype), arrays)
    if _accepts(probe, odd, key):
        return as_written(arrays, key)
    try:
        result = mapped(arrays, key)
    except Exception:  # a single example; if this fails too, the traceback shows both errors
        return as_written(arrays, key)
    if _accepts(as_written, arrays, key):
        # Both ways fit. Mapping is right for a square layer that is given a square batch, and then
        # no example needs broadcasting. Any other case is ambiguous.
        shapes = [x.shape for x in jax.tree.leaves(arrays)]
        with jax.numpy_rank_promotion("raise"):
            if min(map(len, shapes)) < 2 or not _accepts(mapped, arrays, key):
                raise BridgeValueError(
                    f"The model takes arguments of the shapes {shapes} both as they are and as a "
                    "batch of examples, with different results. Give each a leading axis of size "
                    "1 to pass them as they are, or call jax.vmap in the model to map it."
                )
    return result


def _accepts(function: Function, arrays: Tree, key: jax.Array) -> bool:
    try:
        jax.eval_shape(function, arrays, key)
    except Exception:  # if the model itself is at fault, the real call will raise again
        return False
    return True
