"""A `gb.primitive` that is itself the guest of `wrap`, in a host that has a graph of its own.

It is one op, which only reads its arguments and closes over no gradient. So it needs no tape and
no copies: the host's memory is lent to its `forward` and its `vjp`, and theirs to the host.
"""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.invocations import Invocation
from gradbridge.adapters._calls.placement import REAL_PART
from gradbridge.adapters._calls.skeletons import BARE, Skeleton
from gradbridge.adapters._calls.steps import VALUE, Step
from gradbridge.adapters._calls.types import Pullback
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array, Function, Tree, TreeLeaf
from gradbridge.autodiff._interop.roles import TapeGuest
from gradbridge.autodiff._modes import MODES, Modes
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._transforms.primitive import Parts, Unread, parts_of, primitive
from gradbridge.autodiff._types import Operand

_KERNEL = "as a kernel"  # its key in a function's cache
_IN_A_RULE = Modes(grad=False)
_SEQUENCES = tuple, list


def as_kernel(guest: Guest, function: WrappedFunction) -> "KernelGuest | None":
    """A guest for one call, which runs this function as a single op, if that can be done now."""
    if _KERNEL not in function.cache:
        parts = parts_of(function.fn)
        able = type(guest) is TapeGuest and function.dtype not in REAL_PART
        function.cache[_KERNEL] = _Kernel(function, parts) if parts is not None and able else None
    kernel, modes = function.cache.get(_KERNEL), MODES.get()
    if kernel is None or kernel.needs_tape or modes.balanced or not modes.grad:
        return None
    return KernelGuest(kernel)


class _Kernel:
    """A primitive, with its own forward as the wrapped function. That costs far less to call."""

    def __init__(self, function: WrappedFunction, parts: Parts) -> None:
        adapter, self.vjp, self.reads = function.guest, parts.vjp, parts.reads
        self.needs_tape = False  # its vjp has given a gradient that the tape had to fit

        def is_array(result: Array) -> bool:
            return adapter_of(result) is adapter and result.ndim > 0

        @functools.wraps(parts.forward, assigned=("__name__",), updated=())
        def run(*args: Any, **keywords: Any) -> Array | tuple[Array, ...]:
            result = parts.forward(*args, **keywords)
            if all(map(is_array, result)) if type(result) is tuple else is_array(result):
                return result
            # The primitive knows what to make of a number, and what to say to anything else.
            given = functools.wraps(run, assigned=("__name__",), updated=())(lambda _: result)
            return primitive(given, parts.vjp)(next(filter(adapter.owns, args)))

        self.function = dataclasses.replace(function, fn=run, compiled=True)


class KernelGuest(TapeGuest):
    """The guest of one call, whose arrays are all positional arguments, and all the host's."""

    _outputs: list[Any]  # of the first run, so that no derivative needs a second
    _is_lone: bool  # the result was one array, and no tuple

    def __init__(self, kernel: _Kernel) -> None:
        self.adapter, self.function, self._kernel = kernel.function.guest, kernel.function, kernel

    def borrower(self, call: Call) -> Adapter:
        return self.adapter

    def shield(self, array: Operand) -> Result:
        return self.adapter.freeze(array)

    def run(
        self, fn: Function, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf] | None = None
    ) -> Tree:
        return fn(*leaves)

    def settings(self, call: Call) -> AbstractContextManager[Any]:
        return NOTHING

    def launch_compiled(
        self, call: Call, step: Step, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Array], Pullback | None, Skeleton]:
        if step.derivatives:
            return *self._on_the_tape(call, step, inputs, wrt), BARE
        outputs = (invocation := Invocation(self, call))(*inputs)
        result, reads = invocation.result or BARE, self._kernel.reads
        if not wrt:
            return self._unshared(outputs), None, result
        self._is_lone = result is BARE
        self._outputs = (
            outputs.copy() if "output" in reads else [Unread(x, "output") for x in outputs]
        )
        unread = [] if "inputs" in reads else [Unread(each, "inputs") for each in inputs]
        pull = functools.partial(self._pull, call, wrt, unread)
        return (
            self._unshared(outputs),
            Pullback(pull, (), () if unread else range(len(inputs))),
            result,
        )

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
        self._kernel.needs_tape = True  # which knows how to fit these, or what to say
        _, pullback = self._on_the_tape(call, VALUE, saved or list(map(self._zeros, unread)), wrt)
        assert pullback is not None
        return pullback(cotangents)

    @np.errstate(all="ignore")
    def _by_vjp(
        self, call: Call, inputs: Sequence[Any], cotangents: Sequence[Array], wrt: Sequence[int]
    ) -> list[Array] | None:
        """The gradients, or None unless each is absent or has just its input's shape and kind."""
        adapter, outputs = self.adapter, self._outputs
        grads = list(map(self._cotangent, cotangents, outputs))
        outputs, given = list(map(self._operand, outputs)), list(map(self._operand, inputs))
        first = (grads[0], outputs[0]) if self._is_lone else (tuple(grads), tuple(outputs))
        args, kwargs = (given, {}) if call.arguments is BARE else call.arguments.fill(given)
        token = MODES.set(_IN_A_RULE)
        try:
            results = self._kernel.vjp(*first, *args, **kwargs)
        finally:
            MODES.reset(token)
        if results is None:
            return None
        results = results if isinstance(results, _SEQUENCES) else [results]
        if len(results) != len(args):
            return None
        by_input = dict(zip(map(id, args), results, strict=True))
        found = []
        for i in wrt:
            if (grad := by_input[id(given[i])]) is not None:
                if not adapter.owns(grad := self.values(grad)) or grad.shape != inputs[i].shape:
                    return None
                if KIND[adapter.dtype_of(grad)] != KIND[call.dtypes[i]]:
                    return None
                grad = adapter.values(grad)
            found.append(grad)
        return found

    def _on_the_tape(
        self, call: Call, step: Step, inputs: Sequence[Array], wrt: Sequence[int]
    ) -> tuple[list[Any], Pullback | None]:
        """Any other derivative, with the forward's results in place of a second run."""
        tape, clone = TapeGuest(self.adapter), self.adapter.clone

        @functools.wraps(call.function.fn, assigned=("__name__",), updated=())
        def remembered(*_: object, **__: object) -> Array | tuple[Array, ...]:
            outputs = [self._zeros(x) if type(x) is Unread else clone(x) for x in self._outputs]
            return outputs[0] if self._is_lone else tuple(outputs)

        fn = primitive(remembered, self._kernel.vjp, reads=self._kernel.reads)
        call = call._replace(function=dataclasses.replace(call.function, fn=fn))
        with tape.scope(call):
            flat = Invocation(tape, call).of(step)
            outputs, pullback = tape.launch(call, step, flat, list(map(clone, inputs)), wrt)

        def pull(_: object, cotangents: Sequence[Array], keep: bool) -> Sequence[Array]:
            with tape.scope(call):
                return pullback(cotangents, keep) if pullback else ()

        return list(map(clone, outputs)), pullback and Pullback(pull)

    def _cotangent(self, array: Array, output: Array) -> Result:
        """An output's cotangent, as the `vjp` gets it. None stands for zeros."""
        if array is None:
            return Tensor(self._zeros(output), self.adapter)
        tensor = Tensor(array, self.adapter)
        is_alike = array.dtype == output.dtype
        return tensor if is_alike else self.cast(tensor, self.adapter.dtype_of(output))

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
