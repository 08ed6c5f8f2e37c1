"""A wrapped function as Dynamo, the front end of `torch.compile`, reads it.

A foreign function becomes one opaque node, which the compiler's later stages trace into. A torch
function is left for Dynamo to read.
"""

import pkgutil
import sys
from typing import Any

import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Function, Tree
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.compilable import Compilable, calls

_trees, _graph_break = private.pytree, private.graph_break
# The modules beside this one that are written for the compiler to read.
_TRACED = "compiled_statistics", "compiler", "dynamo", "foreign_module", "partials", "private"
_CARRIED = (torch.Tensor, int, float, complex, str, torch.dtype, torch.device)
_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_EDITS = (
    "A wrapped function changes a container among its arguments, which a compiled graph cannot. "
    "Return the new values, or put the call under torch.compiler.disable."
)


def _hide_our_code() -> None:
    """Keep the compiler out of our own code, whose NumPy calls it would rewrite in torch."""
    adapters = "gradbridge.adapters"
    for module in pkgutil.walk_packages(sys.modules[adapters].__path__, f"{adapters}."):
        if not module.ispkg and module.name.removeprefix(f"{__package__}.") not in _TRACED:
            private.hide_from_dynamo(module.name)
    private.hide_from_dynamo("gradbridge.autodiff")
    private.hide_from_dynamo("array_api_compat.numpy")


_hide_our_code()


class _Constant:
    """A value that a graph cannot carry. It travels in a tree's structure, and comes out bare."""

    def __init__(self, value: object) -> None:
        self.value = value


_trees.register_pytree_node(_Constant, lambda each: ([], each.value), lambda _, value: value)


def trace(call: Compilable, key: str, args: object, kwargs: object) -> Any:
    """The call in the graph if it can be. Otherwise the graph breaks, and it is made eagerly."""
    leaves = _trees.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors or not torch.compiler.is_dynamo_compiling():
        return eagerly(call, args, kwargs)
    function = call.function
    # A graph carries only tensors and plain constants. Any other object may hold tensors that the
    # compiler cannot see, and so cannot cast or move.
    carried = [leaf is None or isinstance(leaf, _CARRIED) for leaf in leaves]
    sees_all = all(plain or callable(leaf) for plain, leaf in zip(carried, leaves, strict=True))
    can_place = sees_all or (function.dtype is None and function.device is None)
    if function.guest.name == "torch" and can_place and not function.scaled:
        return _trace_torch_guest(call, key, tensors, args, kwargs)
    failure = "A wrapped function is compiled only with tensors, numbers, strings and None."
    if all(carried):
        arguments = _trees.tree_map(lambda x: _Constant(x) if x is None else x, (args, kwargs))
        result, failure = _as_one_node(key, arguments)
        if failure is None:
            return result
    # A break inside a loop makes the compiler discard this frame's graph. Else a backend that keeps
    # dead code, such as "eager", would run the node that has just failed.
    for reason in [failure]:
        _graph_break(msg=reason)  # which raises with this reason under `fullgraph=True`
    return eagerly(call, args, kwargs)


@torch.compiler.disable
def eagerly(function: Function, *args: object, **kwargs: object) -> Tree:
    """Call a function outside the graph."""
    return function(*args, **kwargs)


@private.nonstrict_trace
def _as_one_node(key: str, arguments: object) -> Any:
    """Make the call as one node. Returns `result, None`, or `None, message` if it failed.

    Dynamo would replace a raised error by its own, so the error travels as a value.
    """
    # Numbers are static, so a symbolic one is fixed to its value.
    arguments = _trees.tree_map_only(tuple(_NUMBERS), lambda x: _NUMBERS[type(x)](x), arguments)
    try:
        outcome: Any = calls[key].without_edits(*arguments), None
    except Exception as error:
        if not private.faking():
            raise
        outcome = None, " ".join([repr(error), *getattr(error, "__notes__", ())])
    objects = [x for x in _trees.tree_leaves(outcome) if not isinstance(x, torch.Tensor)]
    if calls[key].holds_arrays(objects):
        outcome = None, "A wrapped function is compiled only if torch can open its result."
    return _trees.tree_map(lambda x: x if isinstance(x, torch.Tensor) else _Constant(x), outcome)


def _trace_torch_guest(
    call: Compilable, key: str, given: list[torch.Tensor], args: object, kwargs: object
) -> Any:
    """Let the compiler read a torch function itself, with the parameters that it closes over."""
    if not torch.compiler.is_dynamo_compiling():  # it has given up on this frame
        return eagerly(call, args, kwargs)

    def moved(tree: Tree, leaving: bool) -> Tree:
        return _trees.tree_map_only(torch.Tensor, lambda x: _move(key, given, x, leaving), tree)

    args, kwargs = copy = moved((args, kwargs), False)
    before, structure = _trees.tree_flatten(copy)
    result = call.function.fn(*args, **kwargs)
    after, now = _trees.tree_flatten(copy)
    # The compiler cannot resume inside a loop. So at this break it discards what it has traced,
    # and runs the whole frame eagerly. The error is for a frame that it has begun to run already.
    # It knows a loop by a backward jump after the break, so nothing else may stand in the loop.
    is_same = structure == now and all(old is new for old, new in zip(before, after))  # noqa: B905
    for reason in [] if is_same else [_EDITS]:
        _graph_break(msg=reason)
    if not is_same:
        raise BridgeRuntimeError(_EDITS)
    return moved(result, True)


@private.nonstrict_trace
def _move(key: str, given: list[torch.Tensor], tensor: torch.Tensor, leaving: bool) -> torch.Tensor:
    """An argument or a result of a torch function that is called with the tensors `given`."""
    return calls[key].placed(given, tensor, leaving)
