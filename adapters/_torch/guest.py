"""torch as the guest of `wrap`: how a torch function is differentiated."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np
import torch

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._arrays.views import LARGE
from gradbridge.adapters._calls import closures
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import Flat, Pullback, Spec, Traits, with_replaced
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import batching, draws, norms, ownership, private
from gradbridge.adapters._torch import tangents as forward_mode
from gradbridge.adapters._torch.audit import ON_STAND_INS, ONLY_READS, Audit
from gradbridge.adapters._torch.survey import differentiable, survey, tracked

# Set while a step runs whose norms are written out: how many times its function is differentiated.
_ORDER = ContextVar("gradbridge order", default=0)
_requires_grad = operator.attrgetter("requires_grad")


class TorchGuest(Guest):
    def vjp(
        self, fn: Flat, inputs: Sequence[torch.Tensor], wrt: Sequence[int]
    ) -> tuple[list[torch.Tensor], Pullback]:
        nested = any(map(_requires_grad, inputs))
        chosen = list(map(tracked, map(inputs.__getitem__, wrt)))
        given = with_replaced(inputs, wrt, chosen)
        outputs = fn(*given)
        custom = _vetted(outputs, fn, given)

        def pull(_: object, cotangents: Sequence[torch.Tensor], keep: bool) -> Sequence[Any]:
            roots, seeds = [], []
            for output, each in zip(outputs, cotangents, strict=True):
                if each is not None and output.requires_grad:
                    roots.append(output)
                    seeds.append(self.fit(each, output))
            if not roots:
                return [None] * len(chosen)
            recorded = nested or any(map(_requires_grad, seeds))
            if custom:  # their backward may write to its gradient, which may not be ours
                seeds = [(tracked(each) if recorded else each).clone() for each in seeds]
            run = private.gradients
            if recorded and custom:
                run = differentiable(custom)(run)
            try:
                grads = run(roots, seeds, chosen, keep or recorded, recorded)
            except RuntimeError as error:
                if "modified by an inplace operation" not in str(error):
                    raise
                raise BridgeRuntimeError(
                    "A tensor that the wrapped function used has other values now than in its "
                    f"forward. Pass it in as an argument, or change it after backward. ({error})"
                ) from error
            return [x if x is None or x.layout is torch.strided else x.to_dense() for x in grads]

        constants = [i for i, each in enumerate(outputs) if not each.requires_grad]
        return outputs, Pullback(pull, constants=constants)

    def jvp(
        self,
        fn: Flat,
        inputs: Sequence[torch.Tensor],
        wrt: Sequence[int],
        tangents: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        given, outputs = with_replaced(inputs, wrt, [tracked(inputs[i]) for i in wrt]), []

        def noted(*duals: torch.Tensor) -> list[torch.Tensor]:
            outputs.extend(fn(*duals))
            return outputs

        found = forward_mode.push(noted, given, wrt, tangents)
        if found is None:
            return super().jvp(fn, inputs, wrt, tangents)
        _vetted(outputs, fn, given)
        pairs = zip(found, outputs, strict=True)
        return [self.fit(x, like) if self.dtype_of(like) in INEXACT else None for x, like in pairs]

    def vmap(
        self, fn: Flat, inputs: Sequence[torch.Tensor], batched: Sequence[bool]
    ) -> list[torch.Tensor]:
        axes = tuple(0 if flag else None for flag in batched)
        # Inside another batch, the outer one's mode still watches.
        wanted = any(not private.is_functorch_tensor(x) and x.requires_grad for x in inputs)
        try:
            with private.contained(mode := batching.OnlyPlain(wanted)):
                outputs = torch.vmap(fn, axes)(*inputs)
            if not mode.stopped:  # even if the function has caught that
                return outputs
        except Exception:  # a branch, a draw or a custom Function; a real fault will recur
            pass

        def on_copies(*given: torch.Tensor) -> list[torch.Tensor]:
            """A row lies at an offset in the batch's storage, which `as_strided` would see."""
            return fn(*(x.clone() if row else x for x, row in zip(given, batched, strict=True)))

        return super().vmap(on_copies, inputs, batched)

    def fit(self, array: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        if array is None:
            return torch.zeros_like(like)
        alike = array.dtype is like.dtype and array.is_cpu and like.is_cpu
        return array if alike else array.to(like.device, like.dtype)

    def shield(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone()

    def version(self, array: object) -> Hashable:
        counts = isinstance(array, torch.Tensor) and not array.is_inference()
        return private.version(array) if counts else super().version(array)

    def borrower(self, call: Call) -> Adapter | None:
        # `shield` gives the function copies, so memory that outlives the call unchanged is enough.
        unchanged = call.host.immutable and call.outline is None
        return self.adapter if unchanged or call.traits.only_reads_inputs else None

    def exclusive(
        self, results: Sequence[torch.Tensor], *, are_gradients: bool
    ) -> dict[int, torch.Tensor]:
        large = [i for i, x in enumerate(results) if x is not None and x.nbytes >= LARGE]
        return {i: results[i] for i in large if ownership.is_alone(results, i)} if large else {}

    def settings(self, call: Call) -> AbstractContextManager[Any]:
        """XLA calls back on the caller's thread or on its own, and no result may show which."""
        plain = torch.is_grad_enabled() and not private.any_autocast()
        if plain and not torch.is_inference_mode_enabled():
            return NOTHING
        return private.plain_thread()

    def precision(self, call: Call) -> AbstractContextManager[Any]:
        return NOTHING if call.host is self.adapter else private.no_autocast()

    def generators(self) -> object:
        return draws.generators()

    def new_seed(self) -> np.ndarray:
        return torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)

    def drawing_from(self, seed: torch.Tensor, generators: Any) -> AbstractContextManager[Any]:
        if seed is None:
            return draws.drawing_from(generators)
        # torch's CPU generator reads only 32 bits, so every word must reach those.
        (mixed,) = np.random.SeedSequence(seed.tolist()).generate_state(1, np.uint64)
        return draws.drawing_from(int(mixed))

    def launch(
        self, call: Call, step: Step, fn: Flat, inputs: Sequence[torch.Tensor], wrt: Sequence[int]
    ) -> tuple[list[torch.Tensor], Pullback | None]:
        order = len(step.derivatives) + bool(wrt)
        if order < 2 and call.function.takes_key:
            (context := copy_context()).run(ONLY_READS.set, call.traits.only_reads_inputs)
            return context.run(self._launch, call, step, fn, inputs, wrt)
        if order < 2:
            return self._launch(call, step, fn, inputs, wrt)

        def written_out() -> tuple[list[torch.Tensor], Pullback | None]:
            _ORDER.set(order + any(each.forward for each in step.derivatives))
            with private.contained(norms.WrittenOut()):
                return self._launch(call, step, fn, inputs, wrt)

        return copy_context().run(written_out)

    def _launch(
        self, call: Call, step: Step, fn: Flat, inputs: Sequence[torch.Tensor], wrt: Sequence[int]
    ) -> tuple[list[torch.Tensor], Pullback | None]:
        """Random numbers come from the call's seed, or else must be safe to draw without one."""
        if not call.seeded and call.generators is None:
            # A trial without values has seen every draw, and a rerun's outputs are compared.
            unseen = not (call.traits.abstract or step.derivatives)
            watched = unseen and (call.function.takes_key or not call.runs_as_asked)
            before = draws.generators() if watched else None
            launched = super().launch(call, step, fn, inputs, wrt)
            _check_lent(call, inputs)
            if not watched or draws.generators() == before:
                return launched
            # Either another thread drew or the function did, which the mode will refuse.
        with private.contained(draws.Draws()):
            outputs, pullback = super().launch(call, step, fn, inputs, wrt)
        _check_lent(call, inputs)

        def pull(*arguments: Any) -> Sequence[torch.Tensor]:
            assert pullback is not None
            with private.contained(draws.Draws()):
                return pullback.function(*arguments)

        return outputs, pullback and pullback._replace(function=pull)

    def joined(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        norms.refuse_later(survey(outputs, inputs).nodes)

    def try_out(
        self, trial: Flat, specs: Sequence[Spec], inputs: Sequence[torch.Tensor] | None
    ) -> tuple[list[torch.Tensor], Traits]:
        try:
            return _audited(trial, lambda: private.fake_tensors(specs, self.adapter.native_dtype))
        except Exception:  # it looks at the values; a real fault will recur
            pass
        given = inputs or self.stand_ins(specs)
        (context := copy_context()).run(ON_STAND_INS.set, not inputs)
        outputs, found = context.run(_audited, trial, lambda: [each.clone() for each in given])
        # Other values may take another branch.
        return outputs, found._replace(only_reads_inputs=False, abstract=False)


def _audited(
    trial: Flat, make: Callable[[], list[torch.Tensor]]
) -> tuple[list[torch.Tensor], Traits]:
    """A trial on plain inputs or, for a function that needs those, on tracked ones."""
    try:
        return _audit(trial, make())
    except RuntimeError:
        with contextlib.suppress(Exception):
            return _audit(trial, _writable_and_tracked(make()))
        raise


def _audit(trial: Flat, inputs: list[torch.Tensor]) -> tuple[list[torch.Tensor], Traits]:
    with private.contained(audit := Audit(inputs)):
        outputs = trial(*inputs)
        closes_over = "a torch tensor" if survey(outputs).closes_over(trial, inputs) else None
    outputs = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in outputs]
    del inputs[:]
    only_reads_inputs = not (audit.wrote or audit.kept_inputs())
    return outputs, Traits(audit.drew, only_reads_inputs, True, closes_over, audit.nbytes)


def _writable_and_tracked(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tracked(x).clone() if x.is_floating_point() or x.is_complex() else x for x in inputs]


def _vetted(
    outputs: Sequence[torch.Tensor], fn: Flat, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Refuse a graph whose derivative would be wrong, and return its custom Functions."""
    found = survey(outputs)
    if found.strays and found.closes_over(fn, inputs):
        raise closures.error("a torch tensor")
    if found.custom:
        found.refuse_reentrant()
    if order := _ORDER.get():
        norms.refuse_order(found.nodes, order)
    return found.custom


def _check_lent(call: Call, inputs: Sequence[torch.Tensor]) -> None:
    if call.traits.only_reads_inputs and any(map(private.version, inputs)):
        call.function.cache.clear()
        raise BridgeRuntimeError(
            f"{call.function.name} wrote to an argument, which it did not do when {call.host.name} "
            "traced it, and so has changed the caller's array. Keep the function as it was when "
            "it was traced, or wrap it again."
        )
