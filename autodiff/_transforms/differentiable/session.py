"""The state of one call of a differentiable function, with all that it calls."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.graph import Node
from gradbridge.autodiff._writes.buffers import Buffers
from gradbridge.autodiff._writes.scope import WriteScope

Value: TypeAlias = Any  # whatever an expression of the user's gives


class Stores(dict[tuple[int, Value], Value]):
    """The places in which a call has stored arrays, by the owner's id and a label."""

    sweep_at = 8  # the size at which the abandoned ones are next removed


@dataclass(slots=True)
class Session:
    """A nested call with other rules gets a shallow copy, which shares all the tables."""

    rules: Mapping[Function, Function]
    scope: WriteScope
    outer: "Session | None"  # the one that started the transform or solver which runs this one
    buffers: Buffers = field(default_factory=Buffers)
    # The plain arguments, by the id of each root. One that becomes a buffer gets a copy here.
    arguments: dict[int, np.ndarray | None] = field(default_factory=dict)
    # The ids of the arrays that followed code has made, and that no other code has been given.
    private: set[int] = field(default_factory=set)
    stores: Stores = field(default_factory=Stores)  # see `stores.py`
    carried: dict[int, Value] = field(default_factory=dict)  # see `carried.py`
    before: dict[int, np.ndarray] = field(default_factory=dict)  # the same
    memos: dict[Function, Function] = field(default_factory=dict)  # by `functools.cache`'s own
    keys: dict[tuple[int, Value], Value] = field(default_factory=dict)  # see `caches.py`
    ties: dict[Node, float] = field(default_factory=dict)  # the same
    digests: dict[Value, Value] = field(default_factory=dict)  # the same
    digests_by_id: dict[int, Value] = field(default_factory=dict)
    roundings: set[Node] = field(default_factory=set)
    convergence_tests: set[tuple[tuple[int, int], ...]] = field(default_factory=set)
    inputs: list[Value] = field(default_factory=list)
    failures: list[Exception] = field(default_factory=list)  # our errors in its other threads


SESSION: ContextVar[Session | None] = ContextVar("gradbridge differentiable", default=None)
