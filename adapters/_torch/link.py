"""torch's copies between a GPU and pinned host memory, for offloading."""

import torch

from gradbridge.adapters._saving.link import Link


class TorchLink(Link):
    def __init__(self, index: int) -> None:
        self._device = torch.device("cuda", index)
        self.side = torch.cuda.Stream(self._device)

    def current(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def record(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        return stream.record_event()

    def wait(self, stream: torch.cuda.Stream, event: torch.cuda.Event) -> None:
        stream.wait_event(event)

    def pin(self, nbytes: int) -> torch.Tensor | None:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:
            return None

    def empty(self, nbytes: int, stream: torch.cuda.Stream) -> torch.Tensor:
        with torch.cuda.stream(stream):
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def download(self, device: torch.Tensor, host: torch.Tensor) -> None:
        with torch.cuda.stream(self.side):
            host.copy_(device, non_blocking=True)

    def upload(self, host: torch.Tensor, device: torch.Tensor) -> None:
        with torch.cuda.stream(self.side):
            device.copy_(host, non_blocking=True)
