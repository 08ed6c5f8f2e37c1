"""Train a torch network with a float16 NumPy stage in its middle, on several processes.

    torchrun --nproc-per-node 2 examples/data_parallel.py

DistributedDataParallel averages the gradients of torch's parameters, and `gb.average_gradients`
those of the NumPy weights. One loss scaler covers both, and every rank skips the same steps.
"""

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradbridge as gb

WIDTH, BATCH, RATE = 32, 64, 0.1


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = torch.nn.Linear(4, WIDTH), torch.nn.Linear(WIDTH, 1)
        # Seeded alike on every rank: DistributedDataParallel broadcasts only torch's parameters.
        start = np.random.default_rng(0).normal(0, WIDTH**-0.5, (WIDTH, WIDTH))
        self.mixing = gb.tensor(start.astype(np.float32), requires_grad=True)
        self.bridge = gb.AutodiffBridge(gb.Backend("torch", dtype="float32"), "numpy")

    def forward(self, x):
        hidden = self.bridge.into_target(self.encoder(x))
        with gb.amp.autocast("float16"):
            hidden = np.tanh(hidden @ self.mixing)
        return self.head(self.bridge.from_target(hidden))


def train(steps):
    """The network, and this rank's loss at each step."""
    torch.manual_seed(0)
    network = Network()
    model, scaler = DistributedDataParallel(network), gb.amp.LossScaler()
    optimizer, mixing = torch.optim.SGD(model.parameters(), lr=RATE), network.mixing
    data, losses = torch.Generator().manual_seed(1 + dist.get_rank()), []
    for _ in range(steps):
        x = torch.randn(BATCH, 4, generator=data)
        loss = torch.nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
        optimizer.zero_grad()
        mixing.grad = None
        scaler.scale(loss).backward()
        gb.average_gradients(mixing)
        if finite := scaler.unscale([model.parameters(), mixing]):
            optimizer.step()
            mixing.data = mixing.data - RATE * mixing.grad
        scaler.update(finite)
        losses.append(loss.item())
    return network, losses


def main(steps=200):
    dist.init_process_group("gloo")
    try:
        network, losses = train(steps)
        print(
            f"rank {dist.get_rank()}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, "
            f"sum of the NumPy weights {network.mixing.data.sum():.6f}\n",
            end="",  # one write, so that the ranks' lines do not run into each other
        )
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
