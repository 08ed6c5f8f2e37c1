"""A `gb.primitive` that is itself the guest of `wrap`, in a host that has a graph of its own.

It is one op, which only reads its arguments and closes over no gradient. So it needs no tape and
no copies: the host's memory is lent to its `forward` and its `vjp`, and theirs to the host.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array, Function, Tree, TreeLeaf
from gradbridge.adapters._steps.calls import LONE, Call, WrappedFunction
from gradbridge.adapters._steps.placement import PART
from gradbridge.adapters._steps.roles import NOTHING, Pullback
from gradbridge.adapters._steps.steps import Step
from gradbridge.autodiff._interop.roles import TapeGuest
from gradbridge.autodiff._modes import MODES, Modes
from gradbridge.autodiff._tensor import Operand, Tensor
from gradbridge.autodiff._transforms.primitive import Parts, Unread, parts_of, primitive

_KERNEL = "as a kernel"  # in a function's memory
_IN_A_RULE = Modes(grad=False)


def as_kernel(function: WrappedFunction) -> WrappedFunction | None:
    """The function as a `KernelGuest`'s, if it can be one now."""
    if _KERNEL not in function.memory:
        parts, kernel = parts_of(function.fn), None
        if parts is not None and type(function.guest) is TapeGuest and function.dtype not in PART:
            guest = KernelGuest(function.guest.adapter, parts)
            kernel = dataclasses.replace(function, fn=guest.checked(parts.forward), guest=guest)
        function.memory[_KERNEL] = kernel
    kernel, modes = function.memory.get(_KERNEL), MODES.get()
    if kernel is None or kernel.guest.needs_tape or modes.balanced or not modes.grad:
        return None
    return kernel


class KernelGuest(TapeGuest):
    """The call's arrays are all positional arguments, and all the host's."""

    def __init__(self, adapter: Adapter, parts: Parts) -> None:
        super().__init__(adapter)
        self._vjp, self._reads = parts.vjp, parts.reads
        self.needs_tape = False  # its vjp has given a gradient that the tape had to fit

    def checked(self, forward: Function) -> Function:
        """A primitive's own forward, for a fraction of what it costs to call the primitive."""

        @functools.wraps(forward, assigned=("__name__",), updated=())
        def run(*args: Any, **keywords: Any) -> Array | tuple[Array, ...]:
            result = forward(*args, **keywords)
            arrays = result if type(result) is tuple else (result,)
            if all(adapter_of(x) is self.adapter and x.ndim for x in arrays):
                return result
            # The primitive knows what to make of a number, and what to say to anything else.
            given = functools.wraps(run, assigned=("__name__",), updated=())(lambda _: result)
            return primitive(given, self._vjp)(next(filter(self.adapter.owns, args)))

        return run

    def is_compiled(self, fn: Callable[..., Any]) -> bool:
        return True

    def borrower(self, call: Call) -> Adapter:
        return self.adapter

    def shield(self, array: Operand) -> Operand:
        return self.adapter.freeze(array)

    def run(
        self, fn: Function, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf] | None = None
    ) -> Tree:
        return fn(*leaves)

    def scope(self, call: Call) -> AbstractContextManager[Any]:
        return NOTHING

    def launch(
        self, step: Step, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback | None]:
        call = step.call
        if step.derivatives:
            return self._on_the_tape(step, inputs, wrt)
        outputs = call(*inputs)
        if not wrt:
            return self._unshared(outputs), None
        held = outputs.copy() if "output" in self._reads else []
        call.witness = held or [Unread(each, "output") for each in outputs]
        unread = [] if "inputs" in self._reads else [Unread(each, "inputs") for each in inputs]
        pull = functools.partial(self._pull, call, wrt, unread)
        return self._unshared(outputs), Pullback(pull, (), () if unread else range(len(inputs)))

    def _pull(
        self,
        call: Call,
        wrt: Sequence[int],
        unread: Sequence[Unread],
        saved: Sequence[Array],
        cotangents: Sequence[Array],
        keep: bool,
    ) -> Sequence[Array]:
        found = self._by_vjp(call, unread or saved, cotangents, wrt)
        if found is not None:
            return self._unshared(found)
        self.needs_tape = True  # which knows how to fit these, or what to say
        _, pullback = self._on_the_tape(Step(call), saved or list(map(self._zeros, unread)), wrt)
        assert pullback is not None
        return pullback(cotangents)

    def _by_vjp(
        self, call: Call, inputs: Sequence[Any], cotangents: Sequence[Array], wrt: Sequence[int]
    ) -> list[Array] | None:
        """The gradients, or None unless each is absent or has just its input's shape and kind."""
        adapter, outputs = self.adapter, call.witness
        pairs = zip(cotangents, outputs, strict=True)
        grads = [self._operand(self._zeros(like) if x is None else x) for x, like in pairs]
        for i, like in enumerate(outputs):
            if grads[i].dtype != like.dtype:
                grads[i] = self.cast(grads[i], adapter.dtype_of(like))
        outputs, given = list(map(self._operand, outputs)), list(map(self._operand, inputs))
        first = (grads[0], outputs[0]) if call.result is LONE else (tuple(grads), tuple(outputs))
        args, kwargs = call.unflatten(given)
        token = MODES.set(_IN_A_RULE)
        try:
            with np.errstate(all="ignore"):
                results = self._vjp(*first, *args, **kwargs)
        finally:
            MODES.reset(token)
        if results is None:
            return None
        results = results if isinstance(results, tuple | list) else [results]
        if len(results) != len(args):
            return None
        by_input = dict(zip(map(id, args), results, strict=True))
        found = []
        for i in wrt:
            if (grad := by_input[id(given[i])]) is not None:
                if not self.owns(grad) or grad.shape != given[i].shape:
                    return None
                if KIND[self.dtype_of(grad)] != KIND[call.dtypes[i]]:
                    return None
                grad = adapter.values(self.values(grad))
            found.append(grad)
        return found

    def _on_the_tape(
        self, step: Step, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback | None]:
        """Any other derivative, with the forward's results in place of a second run."""
        call, tape, clone = step.call, TapeGuest(self.adapter), self.adapter.clone

        @functools.wraps(call.function.fn, assigned=("__name__",), updated=())
        def remembered(*_: object, **__: object) -> Array | tuple[Array, ...]:
            outputs = [self._zeros(x) if type(x) is Unread else clone(x) for x in call.witness]
            return outputs[0] if call.result is LONE else tuple(outputs)

        fn = primitive(remembered, self._vjp, reads=self._reads)
        function = dataclasses.replace(call.function, fn=fn, guest=tape)
        step = step._replace(call=Call(function, call.host, call.arguments, call.dtypes))
        with tape.scope(step.call):
            outputs, pullback = tape.launch(step, list(map(clone, inputs)), wrt)

        def pull(_: object, cotangents: Sequence[Array], keep: bool) -> Sequence[Array]:
            with tape.scope(step.call):
                return pullback(cotangents, keep) if pullback else ()

        return list(map(clone, outputs)), pullback and Pullback(pull)

    def _operand(self, array: Array) -> Any:
        return array if type(array) is Unread else Tensor(array, self.adapter)

    def _zeros(self, like: Array) -> Array:
        device = like.device if type(like) is Unread else self.adapter.native_device(like)
        return self.adapter.xp.zeros(like.shape, dtype=like.dtype, device=device)

    def _unshared(self, arrays: list[Array]) -> list[Array]:
        """The arrays, with a copy for each that anything but this list can reach."""
        arrays.append(object())  # held by the list alone
        *counts, alone = map(sys.getrefcount, arrays)
        adapter = self.adapter
        return [
            x if x is None or (count == alone and adapter.owns_memory(x)) else adapter.clone(x)
            for x, count in zip(arrays, counts, strict=False)
        ]
