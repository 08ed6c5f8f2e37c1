"""Giving a gradient its operand's shape, dtype, device and library, so that no rule has to."""

from gradbridge.adapters._arrays.dtypes import KIND, NARROW
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine import findings
from gradbridge.autodiff._engine.generic import cast, dtype_of, namespace_of, shape_of
from gradbridge.autodiff._engine.graph import Ghost, OpNode
from gradbridge.autodiff._engine.transfer import TRANSFER, transfer
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand


def fit(grad: Operand, owned: bool, node: OpNode, parent: Ghost) -> tuple[Result, bool]:
    """What `node`'s rule gave, as a gradient for `parent`, and whether the pass owns that."""
    if shape_of(grad) != parent.shape:
        grad, owned = unbroadcast(grad, parent.shape, node.plan.op.name), True
    if node.plan.op is TRANSFER:
        with events.origin("backward", node.line):
            return carry(grad, owned, parent)
    if (parent.adapter, parent.device) != (node.adapter, node.device):
        return carry(grad, owned, parent)
    grad, owned = _real_part(grad, owned, parent)
    fitted = cast(grad, parent.dtype_name)
    if events.listeners and fitted is not grad:
        findings.rounded(node, grad, fitted)
    return fitted, owned or fitted is not grad


def carry(
    grad: Operand, owned: bool, to: Ghost, unshared: str | None = None
) -> tuple[Result, bool]:
    """The reverse of a transfer: a gradient of any library, moved to where `to` lives."""
    grad, owned = _real_part(grad, owned, to)
    if type(grad) is Tensor:
        return transfer(grad, to.adapter, to.device, to.dtype_name), False
    source = owner_of(grad)
    move = Move(grad, to.adapter, to.device, to.dtype_name, unshared=unshared)
    if source.immutable and not to.adapter.immutable:
        return move.array, False  # even a copy may be a view of the source library's memory
    if to.scope is not None and source is not to.adapter:
        owned = False  # the library could not protect foreign memory on its other streams
    return move.array, owned or move.copied is not None


def _real_part(grad: Operand, owned: bool, of: Ghost) -> tuple[Result, bool]:
    if KIND[dtype_of(grad)] == "complex" != KIND[of.dtype_name]:
        return namespace_of(grad).real(grad), False
    return grad, owned


def unbroadcast(grad: Tensor | Array, shape: tuple[int, ...], op: str) -> Result:
    """Sum a gradient over the axes along which an operand of this shape was broadcast."""
    extra = len(grad.shape) - len(shape)
    if extra < 0 or any(n not in (1, m) for n, m in zip(shape, grad.shape[extra:], strict=True)):
        raise BridgeValueError(
            f"The derivative of {op} has shape {tuple(grad.shape)} for an input of shape "
            f"{tuple(shape)}. Return the input's shape, or one that it broadcasts to."
        )
    axes = (*range(extra), *(extra + i for i, n in enumerate(shape) if n != grad.shape[extra + i]))
    xp = namespace_of(grad)
    total = xp.sum(cast(grad, "float32", only_from=NARROW), axis=axes)
    return total if total.shape == shape else xp.reshape(total, tuple(shape))
