"""Checking that a rerun gave the values of the first run, by a sample of what both saved.

This catches a dependence on state that cannot be rewound, such as a clock, an iterator or an
unseeded generator. Such a change spreads to the later activations, so a few values of the last ones
show it. Comparing whole tensors would take two more passes over all that the call saves.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from gradbridge.adapters._torch import private

LAST = 3  # how many of a call's last tensors are sampled, besides one from its middle
_VALUES = 128  # that are sampled of each tensor
NBYTES = 4 * (LAST + 1) * _VALUES  # of a call's sample, in float32
_DTYPES = {torch.bool, torch.bfloat16, torch.float16, torch.float32, torch.float64}
# The mean relative difference that counts as a change. A GPU's atomic additions round differently
# in each run, so the tolerance there must cover the rounding of half precision.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-4, 0.05


def choose(candidates: dict[int, torch.Tensor], device: torch.device) -> list[int]:
    """The keys of the last tensors, and of an earlier one, which may be on another branch."""
    keys = list(candidates)
    earlier = keys[:-LAST]
    chosen = earlier[len(earlier) // 2 :][:1] + keys[-LAST:]
    return [key for key in chosen if _can_sample(candidates[key], device)]


def _can_sample(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether the tensor holds real numbers, in a range of the device's memory with no gaps."""
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not plain or tensor.dtype not in _DTYPES or tensor.device != device:
        return False
    dense = tensor.is_contiguous() or (
        0 not in tensor.stride() and tensor.nbytes == tensor.untyped_storage().nbytes()
    )
    return dense and tensor.numel() > 0 and device.type != "meta"


def could_scale(tensor: torch.Tensor, results: Iterable[torch.Tensor]) -> bool:
    """Whether the tensor broadcasts to one of a call's results, as a mask or a random factor does.

    That tells those from a kernel's workspace, parts of which may never have been written.
    """
    return not tensor.is_nested and any(
        tensor.ndim <= result.ndim
        and all(x in (1, y) for x, y in zip(tensor.shape[::-1], result.shape[::-1], strict=False))
        for result in results
        if not result.is_nested
    )


def take(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """A row of evenly spaced values for each tensor. Call it under `private.unobserved`."""
    rows = []
    for tensor in tensors:
        if (size := tensor.numel()) < _VALUES:
            rows.append(tensor.as_strided((size,), (1,)).repeat(_VALUES // size + 1)[:_VALUES])
        else:  # an odd step, so that the values do not all lie in one column
            rows.append(tensor.as_strided((_VALUES,), (size // _VALUES - 1 | 1,)))
    return torch.stack(rows).float()


def compare(first: torch.Tensor, again: Sequence[torch.Tensor], fail: Callable[[], None]) -> None:
    """Call `fail` unless these tensors give the `first` sample again.

    On a GPU that happens at the end of backward, so that the host does not wait at each module.
    """
    with private.unobserved():
        second = take(again)
        if first.is_cpu and torch.equal(first, second):
            return
        relative = (first - second).abs() / (first.abs() + second.abs())
        difference = relative.nan_to_num(0).mean(1).max()
    check = functools.partial(_check, difference, fail)
    if _is_ready(difference) or private.current_graph_task_id() < 0:
        check()
    else:
        private.queue_callback(check)


def _is_ready(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _check(difference: torch.Tensor, fail: Callable[[], None]) -> None:
    if difference.item() > (_CPU_TOLERANCE if difference.is_cpu else _GPU_TOLERANCE):
        fail()
