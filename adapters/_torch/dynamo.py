"""A wrapped function as `torch.compile` reads it: one node, which the later stages trace into."""

import functools
from typing import Any

import torch

from gradbridge.adapters import _tracing
from gradbridge.adapters._torch import private


def trace(call: Any, key: str, args: Any, kwargs: Any) -> Any:
    leaves = private.pytree.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors:
        return _outside(call, args, kwargs)
    function = call.args[0]
    if function.guest.adapter.name == "torch":
        return _natively(function, tensors, args, kwargs)
    result, failure = _as_one_node(key, args, kwargs)
    if failure is not None:
        raise RuntimeError(failure)  # without fullgraph, torch then makes the call eagerly
    return result


@torch.compiler.disable
def _outside(call: Any, args: Any, kwargs: Any) -> Any:
    return call(args, kwargs)


@private.nonstrict_trace
def _as_one_node(key: str, args: Any, kwargs: Any) -> tuple[Any, str | None]:
    """The result, or else the failure as text, since dynamo would put its own in its place."""
    fixed = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}  # numbers are static
    arguments = private.pytree.tree_map(lambda x: fixed.get(type(x), lambda x: x)(x), (args, kwargs))
    try:
        return _tracing.calls[key](*arguments), None
    except Exception as error:
        if not private.faking():
            raise
        return None, " ".join([repr(error), *getattr(error, "__notes__", ())])


def _natively(function: Any, tensors: list[Any], args: Any, kwargs: Any) -> Any:
    """A torch function is left for the compiler to read, with the parameters it closes over."""
    dtype = getattr(torch, function.dtype) if function.dtype else None
    floating = [each.dtype for each in tensors if each.is_floating_point() or each.is_complex()]
    back = functools.reduce(torch.promote_types, floating) if dtype and floating else None

    def enter(tensor: Any) -> Any:
        applies = dtype and (
            tensor.is_floating_point() or (dtype.is_complex and tensor.is_complex())
        )
        return tensor.to(device=function.device, dtype=dtype if applies else None, copy=True)

    def leave(tensor: Any) -> Any:
        if back is not None and tensor.is_complex():
            tensor = tensor.to(torch.promote_types(back, torch.complex64))
        elif back is not None and tensor.is_floating_point():
            tensor = tensor.to(back.to_real())
        return tensor.to(tensors[0].device)

    args, kwargs = private.pytree.tree_map_only(torch.Tensor, enter, (args, kwargs))
    return private.pytree.tree_map_only(torch.Tensor, leave, function.fn(*args, **kwargs))
