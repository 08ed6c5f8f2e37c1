"""What differs between devices: how time is taken, and what is known of their allocators."""

import sys
import time
from collections.abc import Sequence
from typing import TypeAlias

import torch

from gradbridge.adapters._torch.operators import OperatorInfo

Moment: TypeAlias = "int | torch.cuda.Event"  # the host's nanoseconds, or an event on a GPU

_SPARE, _SPARE_BYTES = 0.08, 256 << 20  # of free memory, for fragmentation and others' workspaces

# A thread's own time leaves out other processes, but Windows counts it in steps of 16 ms.
host_time = time.perf_counter_ns if sys.platform == "win32" else time.thread_time_ns


class Meter:
    """Takes time on the host, and knows nothing of the allocator. That suits the CPU."""

    margin = 0.005  # the share of a budget that a plan leaves unused

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def now(self) -> Moment:
        return host_time()

    def nanoseconds(self, start: Moment, end: Moment) -> int:
        assert isinstance(start, int) and isinstance(end, int)
        return end - start

    def usage(self) -> tuple[int, int] | None:
        """The bytes that are allocated now, and the sum of all that ever were."""
        return None

    def free(self) -> tuple[int, int] | None:
        """The bytes that torch could still allocate, with and without a margin."""
        return None


class CudaMeter(Meter):
    """Uses CUDA's events and statistics. It never resets the peak, which the user may read."""

    margin = 0.02  # the caching allocator rounds blocks up

    def now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def nanoseconds(self, start: Moment, end: Moment) -> int:
        assert not (isinstance(start, int) or isinstance(end, int))
        end.synchronize()
        return int(start.elapsed_time(end) * 1e6)

    def usage(self) -> tuple[int, int]:
        allocated = torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
        return allocated["current"], allocated["allocated"]

    def free(self) -> tuple[int, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        allocated, reserved = (
            stats[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes")
        )
        unclaimed, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        free = min(unclaimed + reserved, allowed) - allocated
        return max(int(free * (1 - _SPARE)) - _SPARE_BYTES, 0), free


def meter_for(device: torch.device) -> Meter:
    return (CudaMeter if device.type == "cuda" else Meter)(device)


def estimate_scratch(
    info: OperatorInfo, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
) -> int:
    """The bytes that an op's kernel allocates and frees again, where no allocator tells.

    The rules are upper bounds on what torch's profiler shows for its CPU kernels.
    """
    name, operands = info.name, [*inputs, *results]
    if not (inputs and results) or "attention" in name:  # which works in small tiles
        return 0
    if "convolution" in name or "rnn" in name:
        return sum(map(_in_onednn_layout, operands))
    floats = [each for each in inputs if each.is_floating_point()]
    scratch = 0
    if name.endswith(("mm", "_backward", "_norm", "_softmax")):  # they copy a strided operand
        scratch += sum(x.nbytes for x in floats if not (x.is_contiguous() or 1 in x.stride()[-2:]))
    if name.endswith(("batch_norm_backward", "_safe_softmax")):
        scratch += results[0].nbytes
    elif name.endswith(("mm", "mean", "sum")) and results[0].itemsize < 4:  # they add in float32
        scratch += 4 * (results if name.endswith("mm") else inputs)[0].numel() + results[0].nbytes
    elif info.replayable and name != "_to_copy":  # they cast their operands to one dtype first
        widest = max(x.itemsize for x in operands)
        scratch += sum(widest * x.numel() for x in floats if x.itemsize < widest)
    return scratch


def _in_onednn_layout(tensor: torch.Tensor) -> int:
    """The bytes of a reordered copy, whose channels come in blocks of 16 if there are over 4."""
    channels = tensor.shape[1] if tensor.ndim > 2 else 0
    return tensor.nbytes if channels <= 4 else tensor.nbytes * (channels + 15 & ~15) // channels
