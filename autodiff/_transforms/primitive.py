"""`primitive`: the user's own function, with the user's own derivative."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, ParamSpec

from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.portable import Portable, portable
from gradbridge.adapters._contract.registry import adapter_of, owner_of
from gradbridge.adapters._contract.types import Array, Function, Namespace
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine import operands
from gradbridge.autodiff._engine.apply import apply
from gradbridge.autodiff._engine.generic import native_device
from gradbridge.autodiff._engine.graph import Ghost, OpNode
from gradbridge.autodiff._engine.op import Op, Rule
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._tensor import Result, Tensor, borrow, refuse_recording
from gradbridge.autodiff._types import Operand

P = ParamSpec("P")


class Parts(NamedTuple):
    """What a primitive was made from."""

    forward: Function
    vjp: Function
    reads: tuple[str, ...]


def parts_of(fn: object) -> Parts | None:
    """The parts of a function that `primitive` returned, and None for any other."""
    return getattr(fn.func, "parts", None) if type(fn) is Portable else None


def primitive(
    forward: Callable[P, Any],
    vjp: Function,
    *,
    reads: Sequence[str] = ("inputs", "output"),
    memory_bound: bool = False,
) -> Callable[P, Any]:
    """Make a differentiable op of any function of arrays, such as a kernel or a solver.

    Args:
        forward: `forward(*inputs, **keywords)` gets plain arrays, and returns an array or a tuple
            of them. It must not write to its inputs, or later to an array that it has returned.
            Keywords, and inputs that are not arrays, get no gradient: a tracked Tensor among them
            raises.
        vjp: `vjp(grad, output, *inputs, **keywords)` gets Tensors, which it must not write to. It
            returns a gradient or None for each positional input. With several outputs, `grad` and
            `output` are tuples, and an unused output's gradient is zeros. Written with ops and
            primitives, it can be differentiated again. If it reads `.data`, the first derivative
            works and the second raises. What it detaches counts as constant.
        reads: Which of "inputs" and "output" `vjp` reads. The rest is not kept for backward, and
            arrives as a ghost, with only a shape, a dtype and a device.
        memory_bound: `forward` is cheap and deterministic, so that "balanced" may run it again.

    Example:
        >>> cube = gb.primitive(lambda x: x**3, lambda grad, out, x: 3 * x**2 * grad)
        >>> float(gb.grad(cube)(2.0))
        12.0
    """
    for role, given in (("forward", forward), ("vjp", vjp)):
        if not callable(given):
            raise BridgeTypeError(
                f"primitive was given a {type(given).__name__} as its {role}. Pass a function."
            )
    kept = {reads} if isinstance(reads, str) else set(reads)
    if not kept <= {"inputs", "output"}:
        raise BridgeValueError(
            f'reads= takes "inputs" and "output", but was given {sorted(kept)}. Use those names.'
        )
    name = getattr(forward, "__name__", "primitive")

    def compute(
        xp: Namespace,
        *inputs: Array,
        others: dict[int, object],
        keywords: dict[str, Any],
        unread: object,
    ) -> Any:
        frozen = [owner_of(each).freeze(each) for each in inputs]
        return _each(_result, forward(*_merged(frozen, others), **keywords), inputs[0], name)

    def rule(saved: dict[str, Any]) -> list[Any]:
        grad, ghosts, node = saved["grad"], saved["ghosts"], saved["node"]
        recorded = _modes.MODES.get().grad
        out = saved["out"] if "out" in saved else _each(Unread, node.outputs or node, "output")
        if node.outputs:
            grad = _with_zeros(grad, node.outputs)
        inputs = saved.get("inputs") or saved["unread"]
        given = [_each(_as_tensor, each) for each in (grad, out, inputs)]
        peeked: list[Tensor] = []
        with _modes.changed(peeked=peeked):
            grads = vjp(*given[:2], *_merged(given[2], saved["others"]), **saved["keywords"])

        if grads is None:
            raise BridgeTypeError(
                f"The vjp of {name} returned nothing. Return its gradient, or (None,) for none."
            )
        grads = grads if isinstance(grads, tuple | list) else [grads]
        if len(grads) != (count := len(inputs) + len(saved["others"])):
            raise BridgeValueError(
                f"The vjp of {name} returned {len(grads)} gradients for {count} inputs. Return a "
                "tuple with one per positional input, and None for those that have none."
            )
        grads = [each for index, each in enumerate(grads) if index not in saved["others"]]
        grads = [_gradient(each, ghost, node) for each, ghost in zip(grads, ghosts, strict=True)]
        if not recorded:
            return [None if each is None else each._checked() for each in grads]
        return [_sealed(each, peeked, name) for each in grads] if peeked else grads

    names = ["grad", "ghosts", "node", "others", "keywords"]
    names += ["inputs" if "inputs" in kept else "unread"] + ["out"] * ("output" in kept)
    op = Op(name, compute, {}, joint=Rule(rule, tuple(names), False), memory_bound=memory_bound)

    def function(*args: Any, **keywords: Any) -> Any:
        others = {i: x for i, x in enumerate(args) if type(x) is not Tensor and not adapter_of(x)}
        arrays = [arg for index, arg in enumerate(args) if index not in others]
        if not arrays:
            return forward(*operands.unwrap(args, name), **operands.unwrap(keywords, name))
        unread = () if "inputs" in kept else tuple(Unread(each, "inputs") for each in arrays)
        return apply(op, arrays, {"others": others, "keywords": keywords, "unread": unread})

    function.parts = Parts(forward, vjp, tuple(kept))  # type: ignore[attr-defined]
    return portable(function, primitive, forward, vjp, reads=reads, memory_bound=memory_bound)


class Unread:
    """What a `vjp` gets in place of a value that `reads=` left out. Using its values raises."""

    def __init__(self, like: Tensor | Array, role: str) -> None:
        device = like.device if isinstance(like, Ghost) else native_device(like)
        self.shape, self.dtype, self.device = tuple(like.shape), like.dtype, device
        self.ndim, self.size, self._role = len(self.shape), math.prod(self.shape), role

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BridgeTypeError(
            f'The vjp used values that were not kept for it. Add "{self._role}" to reads=.'
        )

    data = property(_refuse)
    __array_ufunc__ = __array_function__ = _refuse
    __array__ = __getitem__ = __bool__ = __neg__ = __abs__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse


def _each(function: Function, value: Operand, *args: Any) -> Any:
    """`function` of one value, or of each in a tuple."""
    if isinstance(value, tuple):
        return tuple(function(each, *args) for each in value)
    return function(value, *args)


def _merged(arrays: Sequence[Array], others: dict[int, Any]) -> list[Any]:
    """The inputs in their order. `others` has those that are not arrays, by position."""
    merged = list(arrays)
    for position, other in others.items():
        merged.insert(position, other)
    return merged


def _as_tensor(value: Operand) -> Result:
    """A Tensor of the vjp's own: its writes reach neither the pass nor what was saved."""
    if type(value) is Tensor:
        return value._snapshot()
    return value if type(value) is Unread else Tensor(value, owner_of(value))


def _with_zeros(grads: tuple[Any, ...], outputs: tuple[Ghost, ...]) -> tuple[Any, ...]:
    device = native_device(next(grad for grad in grads if grad is not None))
    return tuple(
        out.adapter.xp.zeros(out.shape, dtype=out.dtype, device=device) if grad is None else grad
        for grad, out in zip(grads, outputs, strict=True)
    )


def _result(value: Operand, like: Operand, name: str) -> Array:
    adapter = owner_of(like)
    if type(value) in (bool, int, float, complex):
        return adapter.xp.asarray(value, device=native_device(like))
    if adapter_of(value) is not adapter:
        raise BridgeTypeError(
            f"{name} was given {adapter.name} arrays, but returned a {type(value).__name__}. "
            "Return arrays of the same library, and pass in as inputs any Tensors that it uses."
        )
    refuse_recording(value, adapter)
    return adapter.values(value)


def _gradient(grad: Operand, ghost: Ghost | None, node: OpNode) -> Tensor | None:
    if grad is None or ghost is None:
        return None
    if type(grad) is not Tensor and adapter_of(grad) is node.adapter:
        grad = borrow(grad, node.adapter)
    if type(grad) is not Tensor or grad._adapter is not node.adapter:
        raise BridgeTypeError(
            f"The vjp of {node.plan.op.name} returned a {type(grad).__name__} as a gradient. "
            f"Return a Tensor or an array of {node.adapter.name}, or None."
        )
    if grad.shape not in (ghost.shape, node.shape):
        raise BridgeValueError(
            f"The vjp of {node.plan.op.name} returned shape {grad.shape} for an input of shape "
            f"{tuple(ghost.shape)}. Return that shape or, for a broadcast input, the output's."
        )
    # A kernel may return the same buffer each time, and this gradient may wait for others.
    if grad._guards:
        return Tensor(node.adapter.clone(grad._checked()), node.adapter, grad._node)
    return grad._snapshot()


def _sealed(grad: Tensor | None, peeked: list[Tensor], name: str) -> Tensor | None:
    """The gradient, with a node that raises if it is differentiated.

    The vjp read the `.data` of the `peeked` Tensors, so its dependence on them was not recorded.
    """

    def refuse(grads: Sequence[Operand], ghosts: Sequence[Ghost | None]) -> NoReturn:
        raise BridgeRuntimeError(
            f"The vjp of {name} reads the raw data of a Tensor, so it cannot be differentiated "
            "again. Write it with gb.xp and primitives, or detach() what is meant to be constant."
        )

    if grad is None:
        return None
    return attach(name, [grad, *peeked], [grad._data], grad._adapter, refuse)[0]
