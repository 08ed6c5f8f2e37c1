"""Calling an op: on raw arrays it just computes, and on Tensors it also records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.kernels import Guard
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine import operands
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.op import Op
from gradbridge.autodiff._engine.record import record
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import BORROWED, SCALARS, Result, Tensor, borrow, refuse_recording
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.memory import is_written, link, written_view

_PLAIN = SCALARS | {np.ndarray, np.float32, np.float64}


def apply(op: Op, args: Sequence[Tensor | Array], static: dict[str, Any]) -> Result:
    """Call an op. `args` are its operands, and `static` its arguments that have no gradient."""
    adapter, guarded = None, False
    values = []
    for arg in args:
        if type(arg) is Tensor:
            if adapter is None:
                adapter = arg._adapter
            elif arg._adapter is not adapter:
                raise operands.mixed_libraries(op.name, adapter, arg._adapter)
            if arg._guards:
                guarded = True
                if arg._guards is not BORROWED:
                    arg._checked()
            values.append(arg._data)
        elif type(arg) in SCALARS:
            values.append(arg)
        else:
            adapter = None
            break
    if adapter is None:
        return _apply_to_others(op, args, static)

    if adapter.computes_in_numpy:
        return _in_numpy(op, args, static, adapter)

    modes = MODES.get()
    if modes.autocast and op.autocast and (cast := _autocast(op, args, modes.autocast)):
        return apply(op, cast, static)
    if static:
        static = operands.unwrap(static, op.name)
    out = op.forwards[adapter](*values, **static)
    if op.decides:
        out = decided(op.name, args, static, out)
    if op.view and adapter.has_views and adapter.lies_in(out, (x := args[0])._data):
        if is_written(x):
            return written_view(out, x._alias)
        if x._guards is not BORROWED:
            return link(record(op, args, static, out, adapter, x._guards, modes), x)
    guards: tuple[Guard, ...] = ()
    if guarded:
        out, guards = _protect(out, args, adapter)
    return record(op, args, static, out, adapter, guards, modes)


def _apply_to_others(op: Op, args: Sequence[Operand], static: dict[str, Any]) -> Result:
    """Call an op whose operands are not just Tensors and Python numbers."""
    first_tensor = None
    adapter: Adapter = NUMPY
    for arg in args:
        if type(arg) in _PLAIN:  # as nearly all are in a rule of a first derivative
            continue
        if type(arg) is Tensor:
            first_tensor = first_tensor if first_tensor is not None else arg
        elif (owner := adapter_of(arg)) is None:
            return _apply_to_others(op, operands.as_arrays(args, op.name), static)
        elif owner is not NUMPY:
            adapter = owner
            refuse_recording(arg, owner)
    if first_tensor is not None:
        return apply(
            op, [operands.as_operand_of(arg, first_tensor, op.name) for arg in args], static
        )
    if adapter.computes_in_numpy:
        out = apply(op, [borrow(x, adapter) if adapter.owns(x) else x for x in args], static)
        return tuple(each._data for each in out) if type(out) is tuple else out._data
    if static:
        static = operands.unwrap(static, op.name)
    return op.forwards[adapter](*args, **static)


def _in_numpy(op: Op, args: Sequence[Operand], static: dict[str, Any], adapter: Adapter) -> Result:
    """Call an op in NumPy, for a library whose adapter has no arithmetic of its own."""
    device = next(adapter.device_of(x._data) for x in args if type(x) is Tensor)

    def back(result: Tensor) -> Tensor:
        dtype = NUMPY.dtype_of(result._data)
        narrower = None if adapter.holds(dtype) else dtypes.NARROWER.get(dtype)
        return transfer(result, adapter, device, narrower)

    moved = [transfer(x, NUMPY, None, None) if type(x) is Tensor else x for x in args]
    out = apply(op, moved, static)
    return tuple(map(back, out)) if type(out) is tuple else back(out)


def _autocast(op: Op, args: Sequence[Operand], low: str) -> list[Any] | None:
    """The operands in the precision that autocast gives this op, or None if they have it."""
    wanted = low if op.autocast == "low" else "float32"
    changes = (dtypes.NARROW | {"float32"}) - {wanted}
    cast = [
        transfer(arg, arg._adapter, None, wanted)
        if type(arg) is Tensor and arg._adapter.dtype_of(arg._data) in changes
        else arg
        for arg in args
    ]
    return None if all(new is old for new, old in zip(cast, args, strict=True)) else cast


def _protect(
    out: Operand, args: Sequence[Operand], adapter: Adapter
) -> tuple[Any, tuple[Guard, ...]]:
    """The result and its guards, for an op with an operand that someone else can write to.

    A view of that operand inherits its guards. If the operand is `BORROWED`, the view is copied.
    """
    if type(out) is tuple:
        outs, guards = zip(*(_protect(each, args, adapter) for each in out), strict=True)
        return outs, sum(guards, ())
    for arg in args:
        if type(arg) is Tensor and arg._guards and adapter.lies_in(out, arg._data):
            return (adapter.clone(out), ()) if arg._guards is BORROWED else (out, arg._guards)
    return out, ()
