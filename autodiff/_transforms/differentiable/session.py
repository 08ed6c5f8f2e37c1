"""The state of one call of a differentiable function, with all that it calls."""

from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.graph import Node
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.buffers import Buffers
from gradbridge.autodiff._writes.scope import WriteScope

Value: TypeAlias = Any  # whatever the user's code gives; `object` where we only pass it on


class BoundMethod(Protocol):
    """A method with its object, whether it is compiled or written in Python."""

    __self__: Value
    __name__: str

    def __call__(self, *args: object, **kwargs: object) -> Value: ...


class Stores(dict[tuple[int, Value], Value]):
    """The places in which a call has stored arrays, by the owner's id and a label."""

    sweep_at = 8  # the size at which the entries of freed owners are next removed


@dataclass(slots=True)
class Session:
    """The tables of one call. A nested call with other rules shares them, in a shallow copy."""

    rules: Mapping[Function, Function]
    scope: WriteScope  # that of the innermost transform
    outer: "Session | None"  # the call that started the transform or solver which runs this one
    inputs: list[Value] = field(default_factory=list)  # the call's arguments, while it runs
    stores: Stores = field(default_factory=Stores)
    thread_errors: list[Exception] = field(default_factory=list)  # refusals in other threads

    # Plain arrays. Each key is the id of a root, which is the array that owns the memory.
    buffers: Buffers = field(default_factory=Buffers)
    # The arguments that are plain arrays. One that becomes a buffer gets a copy of itself here.
    arguments: dict[int, np.ndarray | None] = field(default_factory=dict)
    # The arrays that followed code has made, and that no unfollowed code has been given.
    private: set[int] = field(default_factory=set)
    # In a wrapped call, each buffer's values before the first tracked write.
    initial_values: dict[int, np.ndarray] = field(default_factory=dict)
    # The arrays in which an earlier wrapped call left tracked values: claim, Tensor and mask.
    carried: dict[int, tuple[Value, Tensor, np.ndarray]] = field(default_factory=dict)

    # For each `functools.cache` of the user's, this call's own cache of calls with Tensors.
    function_caches: dict[Function, Function] = field(default_factory=dict)

    # For `keys.py`. The tracked keys in use, by the table's id and the key's plain value.
    table_keys: dict[tuple[int, Hashable], Hashable] = field(default_factory=dict)
    # Each digest, with the number that it was made of. None if that was an array.
    digests: dict[Hashable, Value] = field(default_factory=dict)
    # Each digest again, which keeps its id in use, with what it was made of.
    digests_by_id: dict[int, tuple[Hashable, Value]] = field(default_factory=dict)

    # For `caches.py`. The differences of nearly equal values, each with its largest harmless slope.
    ties: dict[Node, float] = field(default_factory=dict)
    differences: dict[Node, Node] = field(
        default_factory=dict
    )  # for a tie that is SciPy's distance
    roundings: set[Node] = field(default_factory=set)  # the results of a fine `np.round`
    # The ties that have passed a test of their size, each with the name of the function that asked.
    matched: dict[Node, str | None] = field(default_factory=dict)


SESSION: ContextVar[Session | None] = ContextVar("gradbridge differentiable", default=None)
