"""Tracked numbers as keys of dicts and sets, and the texts and hashes that stand for them.

Tensors hash by identity and numbers by value. The two agree until two keys are equal. A table that
counts would then need the keys to match, and a cache would need them not to, so the call raises.

A digest is a text, a hash or a finely rounded number that was made of tracked values. It has no
gradient, so a cache that is keyed by one could return a result without its gradient.
"""

import contextlib
from collections.abc import Collection
from types import FunctionType

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import caches
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Value
from gradbridge.autodiff._transforms.differentiable.values import (
    ATOMS,
    holds,
    holds_tracked,
    is_array,
    is_scalar,
    leaves_of,
    read_all,
    values_of,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, buffer_of
from gradbridge.autodiff._writes.calls import as_value


def check_key(table: Collection[Value], key: object, *, storing: bool = False) -> None:
    """Raise if the table has a key of equal value, but with another gradient or none."""
    session = SESSION.get()
    if session is None:
        return
    if session.digests or is_keyed_by_buffer(key):
        _check_digest(table, key, storing)
    tracked = type(key) in (Tensor, tuple) and _has_only_scalars(key)
    if not (tracked or session.table_keys):
        return
    value = values_of(key) if tracked else key
    try:
        earlier = session.table_keys.get((id(table), value), value)
    except TypeError:  # it has no hash, which the table will say
        return
    if key not in table and (value in table or earlier in table):
        raise _equal_keys(value)
    if tracked:
        session.table_keys[id(table), value] = key


def is_keyed_by_buffer(key: object) -> bool:
    """Whether the key has an object that may hash by the values of a buffer, as a quantity does."""
    if not CLAIMS or type(key) in ATOMS:
        return False
    objects = [x for x in leaves_of(key) if type(type(x).__hash__) is FunctionType]
    parts = [x for each in objects for x in (each, *getattr(each, "__dict__", {}).values())]
    return any(is_array(x) and buffer_of(x) is not None for x in parts)


def digest(source: object, result: object) -> Value:
    """Note a text or a finely rounded number that stands for tracked values, as a key may."""
    if (session := SESSION.get()) is not None and holds_tracked(made_of := read_all(source)):
        session.digests[result] = values_of(source) if is_scalar(source) else None
        session.digests_by_id[id(result)] = result, as_value(made_of)
    return result


def check_parsed(text: str) -> None:
    """Raise if a tracked number comes back from a text that has all its digits."""
    if (session := SESSION.get()) is not None and text in session.digests:
        value = session.digests[text]
        with contextlib.suppress(ValueError):  # which the caller's own conversion will raise
            if value is not None and float(text) == value:
                raise BridgeTypeError(
                    f"A tracked number was turned into the text {text!r} and back, which would "
                    "drop its gradient. Use the number itself, or call detach() first."
                )


def _check_digest(table: Collection[Value], key: object, storing: bool) -> None:
    """Raise if a key made of tracked values finds an entry that this call did not store."""
    session: Value = SESSION.get()
    parts = key if type(key) is tuple else (key,)
    is_digest = any(isinstance(x, str | float | int) and x in session.digests for x in parts)
    if is_digest or is_keyed_by_buffer(key):
        if not storing and (id(table), key) not in session.table_keys and key in table:
            if is_digest or not any(each is key for each in table):
                raise _equal_keys(key)
            storing = True  # the table has this very object, and so is no cache of its values
        if storing:
            session.table_keys[id(table), key] = key
        elif (stored := session.table_keys.get((id(table), key))) is not None and key in table:
            for pair in zip(parts, stored if type(key) is tuple else (stored,), strict=True):
                caches.check_digests(*pair)  # this call may have stored it for another argument


def with_checked_keys(table: Collection[Value]) -> Collection[Value]:
    """Return a new dict or set, or raise if the plain call would have merged some of its keys."""
    if not {Tensor, tuple}.isdisjoint(map(type, table)):
        seen, session = set(), SESSION.get()
        for key in table:
            if (value := values_of(key) if _has_only_scalars(key) else key) in seen:
                raise _equal_keys(value)
            seen.add(value)
            if session and value is not key:
                session.table_keys[id(table), value] = key
    return table


def _has_only_scalars(key: object) -> bool:
    """Whether the key's Tensors all stand for numbers. An array has no hash in the plain call."""
    return holds(is_scalar, key) and not holds(lambda each: not is_scalar(each), key)


def _equal_keys(value: object) -> BridgeTypeError:
    return BridgeTypeError(
        f"A tracked number is a key of a dict or set that has an equal key, {value}, with another "
        "gradient or none. Empty the dict, if it is a cache. If it only counts or "
        "groups, make the keys integers."
    )
