"""torch as the guest of `wrap`: how a torch function is differentiated."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._steps import closures
from gradbridge.adapters._steps.calls import Call
from gradbridge.adapters._steps.roles import (
    NOTHING,
    Flat,
    Guest,
    Pullback,
    Spec,
    TraceInfo,
    with_replaced,
)
from gradbridge.adapters._steps.steps import Step
from gradbridge.adapters._torch import draws, private
from gradbridge.adapters._torch.audit import Audit
from gradbridge.adapters._torch.module import PureModule

_OURS = "_gradbridge_leaf"  # set on the leaves that we differentiate for


class TorchGuest(Guest):
    index_dtype = "int64"  # losses and gathers take no other

    def vjp(
        self, fn: Flat, inputs: Sequence[torch.Tensor], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback]:
        nested = any(each.requires_grad for each in inputs)
        chosen = [_tracked(inputs[i]) for i in wrt]
        given = with_replaced(inputs, wrt, chosen)
        outputs = fn(*given)
        strays, custom = _survey(outputs)
        if _closes_over(strays, fn, given):
            raise closures.error("a torch tensor")

        def pull(_: object, cotangents: Sequence[torch.Tensor], keep: bool) -> Sequence[Any]:
            pairs = [
                (output, self.fit(each, output))
                for output, each in zip(outputs, cotangents, strict=True)
                if each is not None and output.requires_grad
            ]
            if not pairs:
                return [None] * len(chosen)
            roots, seeds = zip(*pairs, strict=True)
            recorded = nested or any(each.requires_grad for each in seeds)
            if custom:  # their backward may write to its gradient, which may not be ours
                seeds = tuple((_tracked(each) if recorded else each).clone() for each in seeds)
            with _differentiable(custom) if recorded and custom else NOTHING:
                grads = private.gradients(roots, seeds, chosen, keep or recorded, recorded)
            return [x if x is None or x.layout is torch.strided else x.to_dense() for x in grads]

        return outputs, Pullback(pull)

    def vmap(self, fn: Flat, inputs: Sequence[torch.Tensor], batched: Sequence[bool]) -> list[Any]:
        axes = tuple(0 if flag else None for flag in batched)
        try:
            return torch.vmap(fn, axes)(*inputs)
        except Exception:  # a branch, a draw or a custom Function; a real fault will recur
            pass
        return super().vmap(fn, inputs, batched)

    def fit(self, array: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(like) if array is None else array.to(like.device, like.dtype)

    def shield(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone()

    def scope(self, call: Call) -> AbstractContextManager[Any]:
        plain = torch.is_grad_enabled() and not private.any_autocast()
        return NOTHING if plain and not torch.is_inference_mode_enabled() else _plain_thread()

    def precision(self, call: Call) -> AbstractContextManager[Any]:
        return NOTHING if call.host is self.adapter else private.no_autocast()

    def seeded(self, seed: torch.Tensor) -> AbstractContextManager[Any]:
        # torch's CPU generator reads only 32 bits, so every word must reach those.
        (mixed,) = np.random.SeedSequence(seed.tolist()).generate_state(1, np.uint64)
        return draws.seeded(int(mixed))

    def take_apart(self, module: torch.nn.Module) -> tuple[Any, Any, Any]:
        pure = PureModule(module)
        return pure, {name: each.detach() for name, each in pure.parameters.items()}, pure.buffers

    def modules(self, value: Any) -> Iterable[Any]:
        return value.modules() if isinstance(value, torch.nn.Module) else ()

    def new_seed(self) -> np.ndarray:
        return torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)

    def launch(
        self, step: Step, inputs: Sequence[torch.Tensor], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback | None]:
        call = step.call
        if not call.seeded:
            # A checked step follows a forward that drew nothing, and is held against that.
            watched = (call.staged or call.function.keyed) and not step.checked
            before = draws.fingerprint() if watched else None
            launched = super().launch(step, inputs, wrt)
            _check_lent(call, inputs)
            if not watched or draws.fingerprint() == before:
                return launched
            # Either another thread drew or the function did, which the mode will refuse.
        with draws.Draws():
            outputs, pullback = super().launch(step, inputs, wrt)
        _check_lent(call, inputs)

        def pull(*arguments: Any) -> Sequence[Any]:
            assert pullback is not None
            with draws.Draws():
                return pullback.function(*arguments)

        return outputs, pullback and Pullback(pull)

    def rehearse(
        self, call: Call, specs: Sequence[Spec], inputs: Sequence[torch.Tensor] | None
    ) -> tuple[list[Any], TraceInfo]:
        call.trace_info = TraceInfo(
            only_reads_inputs=True
        )  # unshielded, to see what it does to its arguments
        try:
            return self._audit(call, private.fake_tensors(specs, self.adapter.native_dtype))
        except Exception:  # it looks at the values; a real fault will recur
            call.result = None
        outputs, trace_info = self._audit(call, list(inputs or self.stand_ins(specs)))
        return outputs, trace_info._replace(
            only_reads_inputs=False
        )  # other values may take another branch

    def _audit(self, call: Call, inputs: list[torch.Tensor]) -> tuple[list[Any], TraceInfo]:
        with Audit(inputs) as audit:
            outputs = call(*inputs)
            closes_over = _closes_over(_survey(outputs)[0], call, inputs)
        outputs = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in outputs]
        del inputs[:]
        only_reads_inputs = not (audit.wrote or audit.kept_inputs())
        return outputs, TraceInfo(
            audit.drew, only_reads_inputs, closes_over="a torch tensor" if closes_over else None
        )


@contextlib.contextmanager
def _plain_thread() -> Iterator[None]:
    """XLA calls back on the caller's thread or on its own, and the result must not show which."""
    with torch.inference_mode(False), torch.enable_grad(), private.no_autocast():
        yield


def _check_lent(call: Call, inputs: Sequence[torch.Tensor]) -> None:
    if call.trace_info.only_reads_inputs and any(map(private.version, inputs)):
        call.function.memory.clear()
        raise BridgeRuntimeError(
            f"{call.function.name} wrote to an argument, which it did not do when {call.host.name} "
            "traced it, and so has changed the caller's array. Keep the function as it was when "
            "it was traced, or wrap it again."
        )


def _tracked(tensor: torch.Tensor) -> torch.Tensor:
    """The same values at a node of their own, which counts only the paths through it."""
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    leaf = tensor.detach().requires_grad_()
    setattr(leaf, _OURS, True)
    return leaf


def _survey(outputs: Sequence[torch.Tensor]) -> tuple[list[Any], list[Any]]:
    """In the graph behind the outputs: the leaves that are not ours, and the custom Functions."""
    leaves = [each for each in outputs if each.requires_grad and each.grad_fn is None]
    nodes = list({each.grad_fn for each in outputs} - {None})
    seen, custom = {None, *nodes}, []
    for node in nodes:
        if type(node) is private.AccumulateGrad:
            leaves.append(node.variable)
        elif isinstance(node, private.CustomNode):
            custom.append(node)
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return [leaf for leaf in leaves if not hasattr(leaf, _OURS)], custom


def _closes_over(strays: Sequence[Any], fn: Flat, inputs: Sequence[torch.Tensor]) -> bool:
    """The function may track its inputs, or new leaves, which are other objects on each run."""
    suspects = set(map(id, strays)) - set(map(id, inputs)) if strays else None
    return bool(suspects and suspects.intersection(map(id, _survey(fn(*inputs))[0])))


@contextlib.contextmanager
def _differentiable(nodes: Sequence[Any]) -> Iterator[None]:
    """Refuse a custom backward that leaves the graph. torch would take its derivative for zero."""

    def check(name: str, results: Sequence[Any], given: Sequence[Any]) -> None:
        if not any(each is not None and each.requires_grad for each in given):
            return
        # Zeros from outside the graph are a constant, unless zeros are all that it was given.
        probed = any(each is not None and each.any() for each in given)
        for each in results:
            if each is None or not (each.is_floating_point() or each.is_complex()):
                continue
            if private.is_poisoned(each) if each.requires_grad else not probed or each.any():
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
