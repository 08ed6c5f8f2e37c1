"""A foreign step in a graph that torch traces on fake tensors: one opaque operator."""

import itertools
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch

from gradbridge.adapters._calls import closures, shape_inference
from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.sizes import fit
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._calls.staged import StagedCall
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.traced_state import traced_state
from gradbridge.adapters._calls.types import Spec, Traits
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._torch import private

# An operator takes no Python objects, so a graph names its steps. They live with their function.
_owners: weakref.WeakValueDictionary[str, WrappedFunction] = weakref.WeakValueDictionary()
_count = itertools.count()


def stage(guest: Guest, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[StagedCall, Skeleton]:
    """The staged call, and the skeleton of its result, which is needed before any step has run."""
    specs = [_hinted(spec) for spec in _specs(call, tensors)]
    with private.no_tracing(), private.contained(torch.enable_grad()):
        outline = shape_inference.outline_of(guest, call, specs)
        snapshot = call.snapshot()
    if outline.traits.closes_over:
        raise closures.error(outline.traits.closes_over)
    is_compile = private.current_compile() is not None
    if is_compile and snapshot is not None:
        _refuse_shared_state(call.function.name, snapshot, outline.traits)
    # Under make_fx and torch.export, the caller's Python has really run, as it has under jax.jit.
    state = traced_state(snapshot, is_deferred=not is_compile)
    return StagedCall(guest, call.outlined(outline), state), outline.result


def _refuse_shared_state(name: str, snapshot: Snapshot, traits: Traits) -> None:
    """Raise, and so break the graph, if the function and the compiled code share changing state.

    Compiled code reads Python's objects before its graph runs, and changes them only after that.
    """
    if not traits.only_appends:
        raise BridgeRuntimeError(
            f"{name} changes objects that it can reach, which the compiled code around it would "
            "not see in time. If it only fills a cache, call it once beforehand."
        )
    changed, names, tensors = private.pending_writes()
    holders, leaves = snapshot.reach.holders, snapshot.reach.leaves.values()
    scopes = (contents for x, contents in holders.values() if type(x) is FunctionType)
    arrays = [x for x in leaves if isinstance(x, torch.Tensor | np.ndarray)] if tensors else []
    if (
        not changed.isdisjoint(holders)
        or any(not names.isdisjoint(contents) for contents in scopes)
        or any(_overlap(array, tensor) for array in arrays for tensor in tensors)
    ):
        raise BridgeRuntimeError(
            f"The compiled code has changed something that {name} can reach, and would make that "
            "change only after its graph has run. Pass what changes in as an argument."
        )


def _overlap(array: torch.Tensor | np.ndarray, tensor: torch.Tensor) -> bool:
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
    storage = tensor.untyped_storage()
    return 0 <= address - storage.data_ptr() < storage.nbytes()


def run(staged: StagedCall, step: Step, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Put the step into the graph that is being traced, and return its outputs there."""
    function = staged.call.function
    outputs = step.shapes(_specs(staged.call, tensors), lambda specs: _outputs(staged, specs))
    blanks = [(len(each.shape), each.dtype, each.device) for each in outputs]
    name = f"{function.name} {next(_count)} {blanks}"  # all that compiled code depends on
    function.staged[name], _owners[name] = (staged, step, blanks), function
    return _step(name, list(tensors), [size for each in outputs for size in each.shape])


def _planned(name: str, sizes: Sequence[Any]) -> tuple[StagedCall, Step, list[Spec]]:
    staged, step, blanks = _owners[name].staged[name]
    rest = iter(sizes)
    return (
        staged,
        step,
        [Spec(tuple(itertools.islice(rest, rank)), *place) for rank, *place in blanks],
    )


@torch.library.custom_op("gradbridge::step", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _step(name: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    staged, step, expected = _planned(name, sizes)
    outputs = staged.run(step, tensors)
    if step.graphs is not None and step.is_keyed:
        key = outputs.pop()
        outputs.append(torch.tensor(key, device="cpu"))
        step.graphs.tie(key, outputs[-1].untyped_storage())
    for output, spec in zip(outputs, expected, strict=True):
        shape_inference.check(staged.call, output, spec.shape, spec.dtype)
    native = staged.call.host.native_dtype
    return [
        x.to(native(spec.dtype)).contiguous() for x, spec in zip(outputs, expected, strict=True)
    ]


@_step.register_fake
def _(name: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    staged, _, expected = _planned(name, sizes)
    native = staged.call.host.native_dtype
    return [torch.empty(x.shape, dtype=native(x.dtype), device=x.device) for x in expected]


def _specs(call: Call, tensors: Sequence[torch.Tensor]) -> list[Spec]:
    return [Spec(tuple(x.shape), call.host.dtype_of(x), call.host.device_of(x)) for x in tensors]


def _hinted(spec: Spec) -> Spec:
    """The spec with each symbolic size replaced by its present value."""
    return spec._replace(shape=tuple(map(private.size_hint, spec.shape)))


def _outputs(staged: StagedCall, specs: Sequence[Spec]) -> Sequence[Spec]:
    """The call's outputs, with symbolic sizes if it can be, or else for these sizes alone."""
    guest, call, outline = staged.guest, staged.call, staged.call.outline
    assert outline is not None
    symbols = {str(n): n for spec in specs for n in spec.shape if isinstance(n, torch.SymInt)}
    if not symbols:
        return outline.outputs
    if call.function.out_shapes is not None:
        return shape_inference.outline_of(guest, call, specs).outputs

    def sizes_at(values: Sequence[int]) -> list[int] | None:
        size_of = dict(zip(symbols, values, strict=True))
        trial = [x._replace(shape=tuple(size_of.get(str(n), n) for n in x.shape)) for x in specs]
        try:
            found = shape_inference.outline_of(guest, call, trial)
        except Exception:  # the function does not take these sizes
            return None
        ranks = ([len(x.shape) for x in each] for each in (found.outputs, outline.outputs))
        alike = found.result.matches(outline.result) and next(ranks) == next(ranks)
        return [size for each in found.outputs for size in each.shape] if alike else []

    now = list(map(private.size_hint, symbols.values()))
    with private.no_tracing():
        formulas = fit(sizes_at, now, free=outline.traits.abstract)
    if formulas is None:
        for symbol in symbols.values():
            int(symbol)  # makes torch compile again for any other value
        return outline.outputs
    sizes = (formula(list(symbols.values())) for formula in formulas)
    return [x._replace(shape=tuple(itertools.islice(sizes, len(x.shape)))) for x in outline.outputs]
