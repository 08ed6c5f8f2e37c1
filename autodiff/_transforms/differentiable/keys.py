"""Tracked numbers as keys of dicts and sets. Tensors hash by identity, and numbers by value.

The two agree until keys are equal. A count would then need them to match, and a cache would need
them not to, so that each has its own gradient. Nothing shows which is meant, and so it is refused.
"""

from collections.abc import Collection

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.buffers import SESSION, Value
from gradbridge.autodiff._transforms.differentiable.values import (
    holds,
    is_scalar,
    is_tracked,
    read_all,
    values_of,
)


def check_key(table: Collection[Value], key: Value) -> None:
    """Raise if the plain call would find this key in the table, and a Tensor would not."""
    session, tracked = SESSION.get(), type(key) in (Tensor, tuple) and _has_only_scalars(key)
    if session is None or not (tracked or session.keys):
        return
    value = values_of(key) if tracked else key
    try:
        earlier = session.keys.get((id(table), value), value)
    except TypeError:  # it has no hash, which the table will say
        return
    if key not in table and (value in table or earlier in table):
        raise _equal_keys(value)
    if tracked:
        session.keys[id(table), value] = key


def distinct(table: Collection[Value]) -> Collection[Value]:
    """A new dict or set, unless the plain call's would have merged some of its keys."""
    if not {Tensor, tuple}.isdisjoint(map(type, table)):
        seen, session = set(), SESSION.get()
        for key in table:
            if (value := values_of(key) if _has_only_scalars(key) else key) in seen:
                raise _equal_keys(value)
            seen.add(value)
            if session and value is not key:
                session.keys[id(table), value] = key
    return table


def same_arrays(compare: Function, a1: Value, a2: Value, *args: Value, **kwargs: Value) -> bool:
    """`np.array_equal`, by which a cache finds the result that it has kept for a plain array."""
    same = compare(values_of(a1), values_of(a2), *args, **kwargs)
    if same and is_tracked(read_all(a1)) != is_tracked(read_all(a2)):
        raise BridgeTypeError(
            f"np.{compare.__name__} finds a tracked array equal to a plain one, so the code may "
            "take a result that it has kept, which has no gradient. If this is a cache, empty it "
            "before each call. Otherwise compare with np.all(a == b)."
        )
    return same


def _has_only_scalars(key: Value) -> bool:
    """The plain call could not have an array for a key, so such a Tensor is meant as itself."""
    return holds(is_scalar, key) and not holds(lambda each: not is_scalar(each), key)


def _equal_keys(value: Value) -> BridgeTypeError:
    return BridgeTypeError(
        f"A tracked number is a key of a dict or set that has an equal key, {value}, with another "
        "gradient or none. Empty the dict, if it is a cache. If it only counts or "
        "groups, round() the keys."
    )
