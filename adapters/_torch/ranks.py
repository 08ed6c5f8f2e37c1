"""A process group of torch.distributed, over which gradients are averaged.

See `_contract/ranks.py`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradbridge.adapters._contract.errors import BridgeValueError


class TorchRanks:
    def __init__(self, group: Any) -> None:
        self._group = dist.group.WORLD if group is None else group
        if not isinstance(self._group, dist.ProcessGroup):
            raise BridgeValueError(
                f"group={group!r} is not a process group that this rank belongs to. Pass one from "
                "torch.distributed.new_group or DeviceMesh.get_group, on its members only."
            )
        self.size = dist.get_world_size(self._group)
        # As in "cpu:gloo,cuda:nccl". NCCL alone takes no CPU tensor.
        config = dist.get_backend_config(self._group)
        self._kinds = [pair.partition(":")[0] for pair in config.split(",")]

    def device_for(self, device: str) -> str:
        kind = device.partition(":")[0]
        if kind not in self._kinds or not torch.accelerator.is_available():
            kind = "cpu" if "cpu" in self._kinds else self._kinds[0]
        if kind == "cpu":
            return "cpu"
        # A rank talks through one GPU, wherever its arrays are.
        bound = self._group.bound_device_id
        return str(bound) if bound else f"{kind}:{torch.accelerator.current_device_index()}"

    def add(self, array: torch.Tensor) -> None:
        dist.all_reduce(array, dist.ReduceOp.SUM, self._group)

    def largest(self, numbers: Sequence[float]) -> list[float]:
        array = torch.tensor(numbers, dtype=torch.float64, device=self.device_for("cpu"))
        dist.all_reduce(array, dist.ReduceOp.MAX, self._group)
        return array.tolist()
