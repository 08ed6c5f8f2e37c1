"""NCCL takes only CUDA tensors. One rank shows that leaves of every kind get to it and back."""

import socket

import numpy as np
import pytest
import torch.distributed as dist
from gpu_places import GPUS, HOSTS, assert_close, numbers

import gradbridge as gb


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_leaves_of_every_place_are_averaged_and_unscaled(backend, tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv(f"{backend.upper()}_SOCKET_IFNAME", loopback)
    places, values = HOSTS + GPUS * (backend == "nccl"), numbers()
    leaves = [gb.tensor(place.array(values), requires_grad=True) for place in places]
    scaler, store = gb.amp.LossScaler(), dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        for leaf in leaves:
            scaler.scale(gb.xp.sin(leaf).sum()).backward()
        gb.average_gradients(leaves)
        assert scaler.unscale(leaves)
    finally:
        dist.destroy_process_group()
    for place, leaf in zip(places, leaves, strict=True):
        assert place.holds(leaf.grad)
        assert_close(leaf.grad, np.cos(values))
