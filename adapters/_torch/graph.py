"""The tape's nodes as tokens in torch's graph. `_contract/graph.py` has the contract."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradbridge.adapters._calls import closures
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.graph import Sweep
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.survey import survey
from gradbridge.adapters._torch.types import Context

_sweeps: weakref.WeakValueDictionary[int, Sweep] = weakref.WeakValueDictionary()


def _sweep() -> Sweep:
    task = private.current_graph_task_id()
    sweep = _sweeps.get(task)
    if sweep is None:
        fresh = Sweep(private.graph_task_keeps_graph(), create_graph=torch.is_grad_enabled())
        sweep = _sweeps.setdefault(task, fresh)
        # The callback is the one strong reference, so the sweep dies with torch's task.
        private.queue_callback(lambda: sweep)
    return sweep


def _token() -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu")


def dense_gradient(grad: torch.Tensor) -> torch.Tensor:
    """A gradient that torch's backward has brought, in a form that can leave torch."""
    if private.is_legacy_batched(grad):
        raise BridgeTypeError(
            "A batch of gradients from is_grads_batched=True or vectorize=True cannot leave torch. "
            "Use torch.func.jacrev or torch.vmap instead, on a function from gb.wrap."
        )
    return grad if grad.layout is torch.strided else grad.to_dense()


class _Exports(torch.overrides.TorchFunctionMode):
    """Raises at its end if a tensor that needs a gradient was asked for through DLPack.

    torch refuses such an export itself, but a consumer may catch that error and copy the values.
    """

    asked = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__dlpack__ and args[0].requires_grad and torch.is_grad_enabled():
            self.asked = True
        return func(*args, **(kwargs or {}))

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        if self.asked:
            raise closures.error("a torch tensor")


class TapeNode(torch.autograd.Function):
    """Calls back into the tape once everything that depends on it has run."""

    @staticmethod
    def forward(ctx: Context, callback: Any, value: list[Any], *inputs: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.callback = callback
        return value.pop()  # in a list, or torch would take it for an input and return a view

    @staticmethod
    @private.never_compiled
    def backward(ctx: Context, grad: torch.Tensor) -> tuple[Any, ...]:
        # The tokens are only held: the tape finds one for as long as something uses it.
        function, takes_grad, *_tokens = ctx.callback
        found = None
        if not takes_grad:
            found = function(_sweep())
        elif grad is not None:
            function(_sweep(), dense_gradient(grad))
        return None, None, *[found] * (len(ctx.needs_input_grad) - 2)


_record = private.plain_apply(TapeNode)


def _link(callback: tuple[Any, ...], value: Any, *inputs: torch.Tensor) -> torch.Tensor:
    """A node from `inputs` to `value`, or to a new token if that is None.

    `callback` has the function for backward, whether it takes the gradient, and the tokens to keep
    alive. It is one flat tuple, since a long graph has many, and the collector visits each object.
    """
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        apply = TapeNode.apply if private.transforming() else _record  # the first only refuses
        return apply(callback, [_token() if value is None else value], *inputs)
    with torch.inference_mode(False):  # which turns grad mode on as well
        return _link(callback, value, *inputs)


class TorchAutograd:
    def enabled(self) -> bool:
        return torch.is_grad_enabled()

    def enable(self) -> Any:
        return torch.inference_mode(False)  # which turns grad mode on as well

    def refusing_exports(self) -> "_Exports":
        return _Exports()

    def in_backward(self) -> bool:
        return private.current_graph_task_id() >= 0

    def sweep(self) -> Sweep | None:
        return _sweep() if self.in_backward() else None

    def rerun_depth(self, *, opaque: bool) -> int:
        reentrant, others = private.checkpoint_frames()
        return reentrant + (others if torch.is_grad_enabled() and not opaque else 0)

    def observe(self, array: torch.Tensor, see: Callable[[Any], None]) -> None:
        def hook(grad: torch.Tensor) -> None:
            if grad is not None and grad.layout is torch.strided:
                see(grad.detach())

        array.register_hook(hook)

    def enter(self, array: torch.Tensor, pull: Callable[[Sweep], Any]) -> torch.Tensor:
        return _link((pull, False), None, array)

    def step(self, tokens: Sequence[Any], run: Callable[[Sweep], None]) -> torch.Tensor:
        if tokens:
            return _link((run, False, *tokens), None, *tokens)
        with self.enable():
            return _link((run, False), None, _token().requires_grad_())

    def leave(
        self, token: torch.Tensor, value: Any, push: Callable[[Sweep, Any], None]
    ) -> torch.Tensor:
        return _link((push, True, token), value.detach(), token)

    def backward(
        self,
        root: torch.Tensor,
        inputs: Sequence[torch.Tensor] | None,
        *,
        retain_graph: bool,
        create_graph: bool,
    ) -> None:
        modes = {"retain_graph": retain_graph, "create_graph": create_graph}
        with private.no_autocast():  # each op's backward keeps the precision of its forward
            if inputs is None:
                torch.autograd.backward(root, _token(), **modes)
            else:
                survey([root], inputs).refuse_reentrant()
                torch.autograd.grad(root, inputs, _token(), allow_unused=True, **modes)

    def reaches_leaves(self, root: torch.Tensor, besides: Sequence[Any]) -> bool:
        seen = {root.grad_fn, None, *(token.grad_fn for token in besides)}
        todo = [root.grad_fn]
        for node in todo:
            if hasattr(node, "variable"):
                return True
            fresh = {parent for parent, _ in node.next_functions} - seen
            seen |= fresh
            todo += fresh
        return False

    def is_leaf(self, array: torch.Tensor) -> bool:
        return array.is_leaf

    def takes_gradient(self, leaf: torch.Tensor) -> bool:
        return leaf.requires_grad or leaf.grad is not None

    def gradient_memory(self, leaf: torch.Tensor) -> dict[Any, Any]:
        if leaf.grad is None:
            return {}
        if leaf.grad.is_sparse:  # repeated indices can overflow when they are summed
            leaf.grad = leaf.grad.coalesce()
        parts = (part.detach() for part in private.inner_tensors(leaf.grad) or [leaf.grad])
        return {(part.device, part.data_ptr(), part.shape, part.stride()): part for part in parts}
