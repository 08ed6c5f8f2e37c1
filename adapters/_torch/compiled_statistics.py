"""A foreign model's running statistics under `torch.compile`.

A compiled graph cannot hand the gradient of its statistics to a later call, as eager code does in
`foreign_statistics.py`. So a call's results pass through an operator that tells the module, each
time that the graph runs, which statistics the call has read and which it has updated. That raises
if it has read one with a gradient. The operator's backward makes the statistics constants again.
"""

from collections.abc import Sequence

import torch

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.models import ModelResult, State
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.foreign_statistics import BY_HANDLE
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


def reported(handle: torch.Tensor, result: ModelResult, buffers: State) -> ModelResult:
    """A call's result, by way of the operator that reports the call. The compiler traces this.

    A buffer that is itself in the graph carries its own gradient, and so is left out.
    """
    read = [name for name in result.read if not buffers[name].requires_grad]
    updated = [name for name in result.differentiable if not buffers[name].requires_grad]
    if not (read or updated):
        return result
    if updated and private.transforming():  # the whole transform then runs eagerly
        private.graph_break(msg="A compiled torch.func transform cannot update these statistics.")
    names = _SEPARATOR.join(read), _SEPARATOR.join(updated)
    # The updated statistics pass through too, so that the next call's report comes after this one.
    tree = result.out, {name: result.statistics[name] for name in updated}, result.state
    leaves, structure = private.pytree.tree_flatten(tree)
    if all(x is None or isinstance(x, torch.Tensor) for x in leaves):
        tree = private.pytree.tree_unflatten(_reported_leaves(handle, names, leaves), structure)
    else:  # an object that torch cannot open, at which the graph has broken already
        tree = torch.compiler.disable(_reported_tree)(handle, names, tree)
    out, statistics, state = tree
    return ModelResult(out, result.statistics | statistics, state, *result[3:])


def _reported_tree(handle: torch.Tensor, names: tuple[str, str], tree: Tree) -> Tree:
    leaves, structure = trees.flatten(tree, refused=None)
    return structure.unflatten(_reported_leaves(handle, names, leaves))


def _reported_leaves(
    handle: torch.Tensor, names: tuple[str, str], leaves: list[object]
) -> list[object]:
    """The leaves, with the operator's copy in the place of each tensor that passes through it."""
    tensors = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    tracked = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.requires_grad]
    # The compiler orders and merges operators by their arguments, so this one needs the results
    # even if none is tracked. torch.func has no rule for it, and so can pass it none.
    slots = [] if private.transforming() else tracked or tensors
    *copies, has_run = _report(handle, *names, len(tracked) > 0, [leaves[i] for i in slots])
    if not slots:  # or the compiler would drop an operator whose results nothing uses
        private.assert_async(has_run, "The check of running statistics has not run.")
    by_slot = dict(zip(slots, copies, strict=True))
    return [by_slot.get(i, leaf) for i, leaf in enumerate(leaves)]


@torch.library.custom_op("gradbridge::copies", mutates_args=())
def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.clone, tensors))


@_copies.register_fake
def _(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.empty_like, tensors))


@torch.library.custom_op("gradbridge::statistics", mutates_args=(), tags=_TAGS)
def _report(
    handle: torch.Tensor, read: str, updated: str, is_tracked: bool, results: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Copies of a call's results, and then True."""
    read_names, updated_names = (x.split(_SEPARATOR) if x else [] for x in (read, updated))
    BY_HANDLE[int(handle)].record_compiled(read_names, updated_names, is_tracked)
    return [*map(torch.clone, results), torch.tensor(True, device="cpu")]


@_report.register_fake
def _(
    handle: torch.Tensor, read: str, updated: str, is_tracked: bool, results: list[torch.Tensor]
) -> list[torch.Tensor]:
    return [*map(torch.empty_like, results), torch.empty((), dtype=torch.bool, device="cpu")]


@torch.library.custom_op("gradbridge::statistics_backward", mutates_args=(), tags=_TAGS)
def _end_training_step(handle: torch.Tensor, grads: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of the results' gradients."""
    if (statistics := BY_HANDLE.get(int(handle))) is not None:
        statistics.end_training_step()
    return list(map(torch.clone, grads))


@_end_training_step.register_fake
def _(handle: torch.Tensor, grads: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.empty_like, grads))


def _save(ctx: Context, inputs: Sequence[object], output: object) -> None:
    ctx.save_for_backward(inputs[0])


def _backward(ctx: Context, grads: list[torch.Tensor]) -> tuple[object, ...]:
    return None, None, None, None, _end_training_step(*ctx.saved_tensors, grads[:-1])


_report.register_autograd(_backward, setup_context=_save)
