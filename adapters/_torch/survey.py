"""What is in the graph of a torch function: leaves that it was not given, and custom backwards."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._calls.types import Flat
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private

_OURS = "_gradbridge_leaf"  # set on the leaves that we differentiate for


def tracked(tensor: torch.Tensor) -> torch.Tensor:
    """The same values at a node of their own, which counts only the paths through it."""
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    leaf = tensor.detach().requires_grad_()
    setattr(leaf, _OURS, True)
    return leaf


class Survey(NamedTuple):
    """The graph of one run of a function."""

    nodes: list[Any]
    strays: list[torch.Tensor]  # the leaves that `tracked` did not make
    custom: list[Any]  # the nodes of custom Functions

    def closes_over(self, fn: Flat, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether the function uses a tracked tensor that it was not given. It may run `fn` again.

        A stray leaf may also be an input, or be made by the function. The latter is a new object on
        each run.
        """
        suspects = set(map(id, self.strays)) - set(map(id, inputs))
        return bool(suspects and suspects.intersection(map(id, survey(fn(*inputs)).strays)))

    def refuse_reentrant(self) -> None:
        """Raise for a reentrant checkpoint. torch does so only on the way to an input."""
        if any(node.name() == "CheckpointFunctionBackward" for node in self.custom):
            raise BridgeRuntimeError(
                "A reentrant torch.utils.checkpoint hides the tensors that it uses, so they would "
                "get no gradient here. Pass use_reentrant=False."
            )


def survey(outputs: Sequence[torch.Tensor], inputs: Iterable[torch.Tensor] = ()) -> Survey:
    """The graph behind the outputs, back to these inputs or else to its leaves."""
    strays, nodes, custom = [], [], []
    seen = {None, *(each.grad_fn for each in inputs)} if inputs else {None}
    for each in outputs:
        if (node := each.grad_fn) not in seen:
            seen.add(node)
            nodes.append(node)
        elif node is None and each.requires_grad and not hasattr(each, _OURS):
            strays.append(each)
    accumulate, function = private.AccumulateGrad, private.CustomNode
    for node in nodes:
        if type(node) is accumulate:
            if not hasattr(leaf := node.variable, _OURS):
                strays.append(leaf)
            continue
        if isinstance(node, function):
            custom.append(node)
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return Survey(nodes, strays, custom)


@contextlib.contextmanager
def differentiable(nodes: Sequence[Any]) -> Iterator[None]:
    """A block in which these nodes raise if their backward is not recorded.

    torch would silently take the derivative of such a custom backward for zero.
    """

    def check(name: str, results: Sequence[Any], given: Sequence[Any]) -> None:
        if not any(each is not None and each.requires_grad for each in given):
            return
        # Zeros from outside the graph are a constant, unless zeros are all that it was given.
        probed = any(each is not None and _has_nonzero(each) for each in given)
        for each in results:
            if each is None or not (each.is_floating_point() or each.is_complex()):
                continue
            if (
                private.is_poisoned(each)
                if each.requires_grad
                else not probed or _has_nonzero(each)
            ):
                raise BridgeRuntimeError(
                    f"The wrapped function uses {name}, which cannot itself be differentiated, as "
                    "higher orders and forward mode need. Write that backward in torch operations, "
                    "without once_differentiable, or take first derivatives in reverse mode only."
                )

    with contextlib.ExitStack() as stack:
        for node in nodes:
            hook = node.register_hook(functools.partial(check, node.name()))
            stack.callback(hook.remove)
        yield


def _has_nonzero(tensor: torch.Tensor) -> bool:
    """torch has no `any` for a compressed sparse tensor, so that is made a COO one."""
    return bool((tensor if tensor.layout is torch.strided else tensor.detach().to_sparse()).any())
