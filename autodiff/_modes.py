"""The modes that ops run under. Each thread, and each asyncio task, has its own."""

import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar, cast

from gradbridge.adapters._contract import autocast as setting
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.backend import parse_dtype
from gradbridge.adapters._contract.blocks import Block, Undo, enter
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.portable import portable
from gradbridge.adapters._contract.types import DTypeLike
from gradbridge.adapters._saving.policy import Policy, check_storage

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(slots=True, eq=False)
class Modes:
    grad: bool = True
    balanced: bool = False
    packing: Policy | None = None  # set if stored values are compressed or offloaded
    autocast: str | None = None
    # Inside a primitive's vjp, this collects the tracked Tensors whose `.data` is read.
    peeked: list[Any] | None = None
    # The `rerun_depth` at which the innermost `no_grad` began, and the innermost `gb.grad` or other
    # transform. Each is None outside such a block.
    no_grad_depth: int | None = None
    functional_depth: int | None = None


MODES = ContextVar("gradbridge modes", default=Modes())  # noqa: B039 (never edited)
_NAMES = [field.name for field in fields(Modes)]


class _Layer(Modes):
    """The modes inside one block.

    A generator or an asyncio task can end a block out of order, or from another context. Resetting
    a ContextVar would not reach the other contexts that hold this layer. So `end` changes the layer
    itself, and every layer that was entered inside it.
    """

    __slots__ = ("__weakref__", "changes", "inner", "outer")

    def __init__(self, changes: dict[str, Any], outer: Modes) -> None:
        self.changes, self.outer = changes, outer  # no changes, once the block has ended
        self.inner: set[weakref.ref[_Layer]] = set()
        self._recompute()

    def _recompute(self) -> None:
        """Compute this layer's modes from the outer layer's, and then those of the inner layers."""
        outer = self.outer = _in_force(self.outer)
        if type(outer) is _Layer:
            outer.inner.add(weakref.ref(self, outer.inner.discard))
        for name in _NAMES:
            setattr(self, name, self.changes.get(name, getattr(outer, name)))
        for reference in tuple(self.inner):
            if (layer := reference()) is not None:
                layer._recompute()

    def end(self) -> None:
        self.changes = {}
        self._recompute()
        MODES.set(_in_force(MODES.get()))


def _in_force(modes: Modes) -> Modes:
    """The innermost layer whose block has not ended."""
    while type(modes) is _Layer and not modes.changes:
        modes = modes.outer
    return modes


def _change(undo: Undo, **changes: object) -> None:
    layer = _Layer(changes, MODES.get())
    undo.append(layer.end)
    MODES.set(layer)


def present() -> dict[str, Any]:
    """The modes that are on, as `changed` takes them."""
    return {name: getattr(MODES.get(), name) for name in _NAMES}


def changed(**changes: Any) -> Block[None]:
    """A block in which these modes have other values."""
    return Block(functools.partial(_change, **changes))


class Mode(Block[None]):
    """A mode, as a context manager or a decorator. It can be entered any number of times."""

    def __call__(self, function: F) -> F:
        later = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(runs_later(function) for runs_later in later):
            raise BridgeTypeError(
                f"The body of {function.__name__} runs after its call has returned, so a decorator "
                "would not reach it. Use a with block inside it."
            )

        def decorated(*args: object, **kwargs: object) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(F, portable(decorated, self, function))


def no_grad() -> Mode:
    """Record nothing on the tape, or across a bridge, in this block or decorated function.

    It leaves torch's own grad mode alone. `torch.utils.checkpoint` does not restore this mode when
    it runs a function again. So if that function crosses a bridge, enter the block inside it: one
    around it raises.
    """
    return Mode(_start_no_grad)


def _start_no_grad(undo: Undo) -> None:
    _change(undo, grad=False, no_grad_depth=rerun_depth())


def checkpointing(
    strategy: Literal["balanced", "none"],
    *,
    compress: Literal["int8"] | None = None,
    offload: Literal["cpu"] | None = None,
) -> Mode:
    """Choose what the forward pass in this block keeps for backward: the tape's, torch's or JAX's.

    Args:
        strategy: "none", which also holds outside any block, stores every value that backward
            reads. "balanced" recomputes a value that is cheap to redo, wherever that holds fewer
            bytes. The gradients have the same bits, though in JAX they may differ by rounding.
        compress: "int8" stores activations in 8 bits. The forward pass is unchanged, but the
            gradients are then approximate.
        offload: "cpu" stores a GPU's activations in pinned host memory, with the same bits.

    Example:
        >>> import numpy as np, gradbridge as gb
        >>> w = gb.tensor(np.zeros(4), requires_grad=True)
        >>> with gb.trace() as report, gb.checkpointing("balanced"):
        ...     loss = np.exp(w).sum()
        >>> report.bytes_stored
        0
    """
    if strategy not in ("balanced", "none"):
        raise BridgeValueError(
            f'There is no checkpointing strategy {strategy!r}. Pass "balanced" or "none".'
        )
    check_storage(compress, offload)
    return Mode(functools.partial(_start_checkpointing, strategy, bool(compress), bool(offload)))


def _start_checkpointing(strategy: str, compress: bool, offload: bool, undo: Undo) -> None:
    policy = Policy(balanced=strategy == "balanced", compress=compress, offload=offload)
    policy.start(undo)
    _change(undo, balanced=policy.balanced, packing=policy if policy.packs else None)
    for adapter in registry.in_use():
        enter(adapter.checkpointing(strategy), undo)


def autocast(dtype: DTypeLike = "float16") -> Mode:
    """Run products in half precision, and sums, norms and exponentials in float32.

    The block, or decorator, applies to the tape, to torch, to native JAX, and to the wrapped
    functions that are called in it. Parameters and their gradients keep their dtypes, and float64
    is never touched.

    Args:
        dtype: "float16" or "bfloat16", or None to suspend an enclosing block and `torch.autocast`.

    Example:
        >>> import numpy as np, gradbridge as gb
        >>> w = gb.tensor(np.ones((2, 2), "float32"), requires_grad=True)
        >>> with gb.amp.autocast("float16"):
        ...     print((w @ w).dtype, (w @ w).sum().dtype)
        float16 float32
    """
    name = parse_dtype(dtype)
    if name not in ("float16", "bfloat16", None):
        raise BridgeValueError(
            f'autocast cannot lower ops to {name}. Pass "float16", "bfloat16" or None.'
        )
    return Mode(functools.partial(_start_autocast, name))


def _start_autocast(name: str | None, undo: Undo) -> None:
    setting.start(cast(setting.Setting, name or setting.SUSPENDED), undo)


def _follow_autocast(dtype: str | None, undo: Undo) -> None:
    _change(undo, autocast=dtype)


setting.followers.append(_follow_autocast)


def rerun_depth(*, opaque: bool = False) -> int:
    """How many checkpoints of a library, such as `torch.utils.checkpoint`, enclose this code.

    With `opaque`, only those count that record no graph in forward, as a reentrant one does.
    """
    return sum(graph.rerun_depth(opaque=opaque) for graph in registry.graphs())


def refuse_lost_modes(modes: Modes) -> None:
    """Raise if backward would run the calling code again, outside a block that it is in now."""
    if modes.no_grad_depth is not None and rerun_depth() > modes.no_grad_depth:
        raise BridgeRuntimeError(
            "gb.no_grad is on outside a checkpointed function that crosses a bridge. Backward runs "
            "that function again without restoring the mode, so the two runs could differ. Enter "
            "the block inside the function."
        )
    if modes.functional_depth is not None and rerun_depth(opaque=True) > modes.functional_depth:
        raise BridgeRuntimeError(
            "gb.grad and gb.vjp cannot see into a reentrant checkpoint. Pass use_reentrant=False."
        )
