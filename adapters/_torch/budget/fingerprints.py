"""Checking that a rerun saved the values that the first run did, by a fingerprint of each tensor.

This catches a dependence on state that cannot be rewound, such as a clock, an iterator or an
unseeded generator. On a CPU a fingerprint is a few sums that cover every value. A GPU's atomic
additions round differently in each run, which would hide a change to a few values in any case, so
there it is a sample.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from gradbridge.adapters._torch import private

_SUMS = 7  # in a fingerprint on a CPU. It is a prime, so that they cut across rows.
_SAMPLES = 64  # in a fingerprint on a GPU
_SUMMED = torch.float32, torch.float64
_SAMPLED = {torch.bool, torch.bfloat16, torch.float16, *_SUMMED}
# The relative difference that counts as a change. On a GPU it must cover half precision's rounding.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-5, 0.05


def can_take(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether the tensor has values on the device, which a fingerprint can be taken of."""
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not plain or tensor.device != device or tensor.is_meta or not tensor.numel():
        return False
    if tensor.is_cpu:
        return not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    return tensor.dtype in _SAMPLED and _is_dense(tensor)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor fills a range of memory, with no gaps."""
    return tensor.is_contiguous() or (
        0 not in tensor.stride() and tensor.nbytes == tensor.untyped_storage().nbytes()
    )


def could_scale(tensor: torch.Tensor, results: Iterable[torch.Tensor]) -> bool:
    """Whether the tensor broadcasts to one of a call's results, as a mask or a random factor does.

    That tells those from a kernel's workspace, parts of which may never have been written.
    """
    return tensor.dtype in _SAMPLED and any(
        tensor.ndim <= result.ndim
        and all(x in (1, y) for x, y in zip(tensor.shape[::-1], result.shape[::-1], strict=False))
        for result in results
        if not result.is_nested
    )


def nbytes_on(device: torch.device) -> int:
    """The size of one fingerprint."""
    return 4 * (_SUMS if device.type == "cpu" else _SAMPLES)


def take(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's fingerprint. Call it under `private.unobserved`."""
    return _sums(tensor) if tensor.is_cpu else _sample(tensor, _SAMPLES)


def _sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    if (size := tensor.numel()) < count:
        return tensor.as_strided((size,), (1,)).repeat(count // size + 1)[:count].float()
    # An odd step, so that the values do not all lie in one column.
    return tensor.as_strided((count,), (size // count - 1 | 1,))


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    """The sums of stretches that cover the memory. Narrow dtypes are summed as bits, exactly."""
    if not _is_dense(tensor):
        tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride())].contiguous()
    if (dtype := tensor.dtype) not in _SUMMED:
        if tensor.itemsize != 2:
            tensor = tensor.as_strided((tensor.numel(),), (1,))
        tensor = tensor.view(dtype := torch.uint8 if tensor.itemsize == 1 else torch.int16)
    if not (step := (size := tensor.numel()) // _SUMS):
        return _sample(tensor, _SUMS)
    return tensor.as_strided((_SUMS, size - (_SUMS - 1) * step), (step, 1)).sum(1, dtype=dtype)


class Fingerprints:
    """Those of some tensors from a list, such as all that a call has saved, by their positions."""

    def __init__(self, rows: dict[int, torch.Tensor]) -> None:
        self.positions, self._rows = list(rows), torch.stack(list(rows.values())).float()

    def row(self, position: int) -> torch.Tensor:
        return self._rows[self.positions.index(position)]

    def changed_in(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Whether any differs in this list. It is a tensor, so that no GPU is waited for."""
        with private.unobserved():
            first = self._rows
            second = torch.stack([take(tensors[each]) for each in self.positions]).float()
            if first.is_cpu and torch.equal(first, second):
                return first.new_zeros((), dtype=torch.bool)
            gaps, sizes = (first - second).abs(), first.abs() + second.abs()
            if not first.is_cpu:
                return (gaps / sizes).nan_to_num(0).mean(1).max() > _GPU_TOLERANCE
            allowed = _CPU_TOLERANCE * sizes.nan_to_num(0, 0).mean(1)
            return (gaps.nan_to_num(0).amax(1) > allowed).any()


def check(changed: torch.Tensor, fail: Callable[[], None]) -> None:
    """Call `fail` if `changed` is true.

    On a GPU that happens at the end of backward, so that the host does not wait at each module.
    """
    now = functools.partial(_check, changed, fail)
    if _is_ready(changed) or private.current_graph_task_id() < 0:
        now()
    else:
        private.queue_callback(now)


def _is_ready(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _check(changed: torch.Tensor, fail: Callable[[], None]) -> None:
    if changed.item():
        fail()
