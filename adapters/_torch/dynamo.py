"""A wrapped function as `torch.compile` reads it: one node, which the later stages trace into."""

import functools
import pkgutil
from typing import Any

import torch

from gradbridge import adapters
from gradbridge.adapters._torch import compiler, private

_trees, _graph_break = private.pytree, private.graph_break
_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_CARRIED = (torch.Tensor, int, float, complex, str, torch.dtype, torch.device)
_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class _Constant:
    """A value that a graph cannot carry. It travels in a tree's structure, and comes out bare."""

    def __init__(self, value: Any) -> None:
        self.value = value


_trees.register_pytree_node(_Constant, lambda each: ([], each.value), lambda _, value: value)


def trace(call: Any, key: str, args: Any, kwargs: Any) -> Any:
    """The call in the graph if it can be. Otherwise the graph breaks, and it is made eagerly."""
    leaves = _trees.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors or not torch.compiler.is_dynamo_compiling():
        return _outside(call, args, kwargs)
    function = call.args[0]
    if function.guest.adapter.name == "torch":
        return _natively(function, tensors, args, kwargs)
    failure = "A wrapped function is compiled only with tensors, numbers, strings and None."
    if all(leaf is None or isinstance(leaf, _CARRIED) for leaf in leaves):
        arguments = _trees.tree_map(lambda x: _Constant(x) if x is None else x, (args, kwargs))
        result, failure = _as_one_node(key, arguments)
        if failure is None:
            return result
    _graph_break(msg=failure)  # which raises with this reason under `fullgraph=True`
    return _outside(call, args, kwargs)


@torch.compiler.disable
def _outside(call: Any, args: Any, kwargs: Any) -> Any:
    return call(args, kwargs)


@torch.compiler.disable
def eagerly(function: Any, args: Any, kwargs: Any) -> Any:
    _hide_the_tape()
    return function(*args, **kwargs)


@functools.cache
def _hide_the_tape() -> None:
    """Or ops on a Tensor that has crossed would have their NumPy calls rewritten in torch."""
    shown = compiler.__name__, __name__, private.__name__
    for module in pkgutil.walk_packages(adapters.__path__, "gradbridge.adapters."):
        if not module.ispkg and module.name not in shown:
            private.hide_from_dynamo(module.name)
    private.hide_from_dynamo("gradbridge.autodiff")
    private.hide_from_dynamo("array_api_compat.numpy")


@private.nonstrict_trace
def _as_one_node(key: str, arguments: Any) -> Any:
    """The result, or else the failure as text, since dynamo would put its own in its place."""
    # Numbers are static, so a symbolic one is fixed to its value.
    arguments = _trees.tree_map_only(tuple(_NUMBERS), lambda x: _NUMBERS[type(x)](x), arguments)
    try:
        outcome: Any = compiler.calls[key](*arguments), None
    except Exception as error:
        if not private.faking():
            raise
        outcome = None, " ".join([repr(error), *getattr(error, "__notes__", ())])
    return _trees.tree_map(lambda x: x if isinstance(x, torch.Tensor) else _Constant(x), outcome)


def _natively(function: Any, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
    """A torch function is left for the compiler to read, with the parameters it closes over."""
    dtype = getattr(torch, function.dtype) if function.dtype else None
    floating = [each.dtype for each in tensors if each.is_floating_point() or each.is_complex()]
    back = functools.reduce(torch.promote_types, floating) if dtype and floating else None

    def enter(tensor: torch.Tensor) -> torch.Tensor:
        applies = dtype and (
            tensor.is_floating_point() or (dtype.is_complex and tensor.is_complex())
        )
        return tensor.to(device=function.device, dtype=dtype if applies else None, copy=True)

    def leave(tensor: torch.Tensor) -> torch.Tensor:
        if back is not None and tensor.is_complex():
            tensor = tensor.to(torch.promote_types(back, torch.complex64))
        elif back is not None and tensor.is_floating_point():
            tensor = tensor.to(_PARTS.get(back, back))
        return tensor.to(tensors[0].device)

    args, kwargs = _trees.tree_map_only(torch.Tensor, enter, (args, kwargs))
    return _trees.tree_map_only(torch.Tensor, leave, function.fn(*args, **kwargs))
