"""Raising where `torch.compile` would lose a gradient through a foreign model's running statistics.

A compiled graph cannot hand the gradient of its statistics to a later call, as eager code does in
`foreign_statistics.py`. So a call's results pass through an operator that tells the module, each
time that the graph runs, which statistics the call updates and which it reads. The operator's
backward raises if the call read one that had a gradient.
"""

from collections.abc import Sequence

import torch

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.models import ModelResult, State
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.foreign_statistics import BY_HANDLE, LOST_IN_COMPILED_CODE
from gradbridge.adapters._torch.types import Context

_SEPARATOR = "\n"  # between names, since an operator takes no list of strings
_TAGS = [torch.Tag.cudagraph_unsafe]


def opaque_copies(buffers: State, names: Sequence[str]) -> State:
    """Copies of those of the named buffers that a call writes in place, for its backward to read.

    The compiler drops a plain `clone()` and saves the buffer itself, so backward would see the
    updated statistics. It cannot drop an operator that it does not know.
    """
    names = [name for name in names if not buffers[name].requires_grad]
    if not names or private.transforming():  # torch.func has no rule for the operator
        return {}
    return dict(zip(names, _copies([buffers[name] for name in names]), strict=True))


@torch.library.custom_op("gradbridge::copies", mutates_args=())
def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.clone, tensors))


@_copies.register_fake
def _(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.empty_like, tensors))


def with_gradient_check(
    handle: torch.Tensor, result: ModelResult, buffers: State
) -> tuple[Tree, State, State]:
    """A call's output, statistics and state, after the operator. The compiler traces this.

    A buffer that is itself in the graph carries its own gradient, and so is left out.
    """
    read = [name for name in result.read if not buffers[name].requires_grad]
    updated = [name for name in result.differentiable if not buffers[name].requires_grad]
    if not (read or updated):
        return result.out, result.statistics, result.state
    if updated and private.transforming():  # the whole transform then runs eagerly
        private.graph_break(msg="A compiled torch.func transform cannot update these statistics.")
    # The updated statistics pass through too, so that the next call's report comes after this one.
    tree = result.out, {name: result.statistics[name] for name in updated}, result.state
    leaves, structure = private.pytree.tree_flatten(tree)
    if all(x is None or isinstance(x, torch.Tensor) for x in leaves):
        tree = private.pytree.tree_unflatten(_checked(handle, updated, read, leaves), structure)
    else:  # an object that torch cannot open, at which the graph has broken already
        tree = torch.compiler.disable(_checked_tree)(handle, updated, read, tree)
    out, statistics, state = tree
    return out, result.statistics | statistics, state


def _checked_tree(handle: torch.Tensor, updated: list[str], read: list[str], tree: Tree) -> Tree:
    leaves, structure = trees.flatten(tree, refused=None)
    return structure.unflatten(_checked(handle, updated, read, leaves))


def _checked(
    handle: torch.Tensor, updated: list[str], read: list[str], leaves: list[object]
) -> list[object]:
    """The leaves, with the operator's copy in the place of each tensor that passes through it."""
    names = _SEPARATOR.join(updated), _SEPARATOR.join(read)
    tensors = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    tracked = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.requires_grad]
    # The compiler orders and merges operators by their arguments, so this one needs the results
    # even if none is tracked. torch.func has no rule for it, and so can pass it none.
    slots = [] if private.transforming() else tracked or tensors
    is_tracked = bool(slots) and bool(tracked)
    *copies, is_lost = _report(handle, *names, is_tracked, [leaves[i] for i in slots])
    if not is_tracked:  # no backward will reach the operator, so the forward raises
        private.assert_async(~is_lost, LOST_IN_COMPILED_CODE)
    by_slot = dict(zip(slots, copies, strict=True))
    return [by_slot.get(i, leaf) for i, leaf in enumerate(leaves)]


@torch.library.custom_op("gradbridge::statistics", mutates_args=(), tags=_TAGS)
def _report(
    handle: torch.Tensor, updated: str, read: str, is_tracked: bool, results: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Copies of a call's results, and then a flag that says whether it lost a gradient."""
    statistics = BY_HANDLE[int(handle)]
    is_lost = statistics.has_gradient(read.split(_SEPARATOR))
    names = updated.split(_SEPARATOR) if updated else []
    if is_tracked or statistics.has_gradient(names):  # an update starts from the old values
        statistics.record_compiled(names)
    return [*map(torch.clone, results), torch.tensor(is_lost, device="cpu")]


@_report.register_fake
def _(
    handle: torch.Tensor, updated: str, read: str, is_tracked: bool, results: list[torch.Tensor]
) -> list[torch.Tensor]:
    return [*map(torch.empty_like, results), torch.empty((), dtype=torch.bool, device="cpu")]


@torch.library.custom_op("gradbridge::statistics_backward", mutates_args=(), tags=_TAGS)
def _raise_if_lost(
    handle: torch.Tensor, is_lost: torch.Tensor, grads: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Copies of the results' gradients. A result that the loss does not use has zeros."""
    if (statistics := BY_HANDLE.get(int(handle))) is not None:
        statistics.end_training_step()
    if is_lost and any(each.any() for each in grads):
        raise BridgeRuntimeError(LOST_IN_COMPILED_CODE)
    return list(map(torch.clone, grads))


@_raise_if_lost.register_fake
def _(handle: torch.Tensor, is_lost: torch.Tensor, grads: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.empty_like, grads))


def _save(ctx: Context, inputs: Sequence[object], output: Sequence[torch.Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[-1])


def _backward(ctx: Context, grads: list[torch.Tensor]) -> tuple[object, ...]:
    return None, None, None, None, _raise_if_lost(*ctx.saved_tensors, grads[:-1])


_report.register_autograd(_backward, setup_context=_save)
