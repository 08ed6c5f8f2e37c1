"""A foreign step in a graph that torch traces on fake tensors: one opaque operator."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from gradbridge.adapters._steps import closures, rehearsal, runs
from gradbridge.adapters._steps.calls import Call, WrappedFunction, same_skeleton
from gradbridge.adapters._steps.roles import Spec
from gradbridge.adapters._steps.sizes import fit
from gradbridge.adapters._steps.steps import Step
from gradbridge.adapters._torch import private

# An operator takes no Python objects, so a graph names its steps. They live with their function.
_owners: weakref.WeakValueDictionary[str, WrappedFunction] = weakref.WeakValueDictionary()
_count = itertools.count()


def prepare(call: Call, tensors: Sequence[torch.Tensor]) -> None:
    """Learn the call's result, which its caller needs before any step has run."""
    specs = [_hinted(spec) for spec in _specs(call, tensors)]
    with private.no_tracing(), torch.enable_grad():
        rehearsal.prepare(call, specs)
    if call.trace_info.closes_over:
        raise closures.error(call.trace_info.closes_over)


def run(step: Step, tensors: Sequence[torch.Tensor]) -> list[Any]:
    function = step.call.function
    outputs = step.shapes(_specs(step.call, tensors), lambda specs: _outputs(step.call, specs))
    blanks = [(len(each.shape), each.dtype, each.device) for each in outputs]
    name = f"{function.name} {next(_count)} {blanks}"  # all that compiled code depends on
    function.staged[name], _owners[name] = (step, blanks), function
    return _step(name, list(tensors), [size for each in outputs for size in each.shape])


def _planned(name: str, sizes: Sequence[Any]) -> tuple[Step, list[Spec]]:
    step, blanks = _owners[name].staged[name]
    rest = iter(sizes)
    return step, [Spec(tuple(itertools.islice(rest, rank)), *place) for rank, *place in blanks]


@torch.library.custom_op("gradbridge::step", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _step(name: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    step, expected = _planned(name, sizes)
    outputs, _ = runs.run(step, tensors)
    if step.kept is not None and step.is_keyed:
        key = outputs.pop()
        outputs.append(torch.tensor(key, device="cpu"))
        step.kept.tie(key, outputs[-1].untyped_storage())
    for output, spec in zip(outputs, expected, strict=True):
        rehearsal.check(step.call, output, spec.shape, spec.dtype)
    native = step.call.host.native_dtype
    return [
        x.to(native(spec.dtype)).contiguous() for x, spec in zip(outputs, expected, strict=True)
    ]


@_step.register_fake
def _(name: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    step, expected = _planned(name, sizes)
    native = step.call.host.native_dtype
    return [torch.empty(x.shape, dtype=native(x.dtype), device=x.device) for x in expected]


def _specs(call: Call, tensors: Sequence[torch.Tensor]) -> list[Spec]:
    return [Spec(tuple(x.shape), call.host.dtype_of(x), call.host.device_of(x)) for x in tensors]


def _hinted(spec: Spec) -> Spec:
    return spec._replace(shape=tuple(map(private.size_hint, spec.shape)))


def _outputs(call: Call, specs: Sequence[Spec]) -> Sequence[Spec]:
    """The call's outputs, with symbolic sizes if it can be, or else for these sizes alone."""
    symbols = {str(n): n for spec in specs for n in spec.shape if isinstance(n, torch.SymInt)}
    if not symbols:
        return call.outputs
    if call.function.out_shapes is not None:
        return rehearsal.outline(call, specs).outputs

    def sizes_at(values: Sequence[int]) -> list[int] | None:
        size_of = dict(zip(symbols, values, strict=True))
        trial = [x._replace(shape=tuple(size_of.get(str(n), n) for n in x.shape)) for x in specs]
        try:
            found = rehearsal.recall(call, trial)
        except Exception:  # the function does not take these sizes
            return None
        assert call.result is not None
        ranks = ([len(x.shape) for x in each] for each in (found.outputs, call.outputs))
        alike = same_skeleton(found.result, call.result) and next(ranks) == next(ranks)
        return [size for each in found.outputs for size in each.shape] if alike else []

    now = list(map(private.size_hint, symbols.values()))
    with private.no_tracing():
        formulas = fit(sizes_at, now, free=call.trace_info.abstract)
    if formulas is None:
        for symbol in symbols.values():
            int(symbol)  # makes torch compile again for any other value
        return call.outputs
    sizes = (formula(list(symbols.values())) for formula in formulas)
    return [x._replace(shape=tuple(itertools.islice(sizes, len(x.shape)))) for x in call.outputs]
