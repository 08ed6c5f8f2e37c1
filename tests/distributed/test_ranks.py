"""Bridges, wrap, tape leaves and the loss scaler on two gloo ranks over loopback."""

import os
import pickle
import socket
import subprocess
import sys
import types

import numpy as np
import pytest
import rank_cases
import torch
import torch.distributed as dist

import gradbridge as gb
from gradbridge.adapters._torch.ranks import TorchRanks


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    """A function that gives each rank's result for a case. One launch runs them all."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, rank_cases.__file__, str(folder)]
    subprocess.run(command, env=environment, timeout=400, check=True)
    ranks = [pickle.loads((folder / rank).read_bytes()) for rank in "01"]

    def results(case):
        for rank in ranks:
            if isinstance(rank[case], Exception):
                raise rank[case]
        return [rank[case] for rank in ranks]

    return results


@pytest.fixture(scope="module")
def whole_batch():
    """Two steps' gradients from plain torch, in one process."""
    mixing = torch.tensor(rank_cases.MIXING, requires_grad=True)
    model = rank_cases.network(rank_cases.written_with(torch), mixing)
    leaves, gradients = [*model.parameters(), mixing], []
    optimizer = torch.optim.SGD(leaves, lr=rank_cases.RATE)
    for _ in range(2):
        optimizer.zero_grad()
        model(rank_cases.BATCH).square().mean().backward()
        gradients.append([each.grad.numpy() for each in leaves])
        optimizer.step()
    return gradients


@pytest.mark.parametrize("case", rank_cases.TRAININGS, ids=", ".join)
def test_the_gradients_are_those_of_one_process_on_the_whole_batch(on_both, whole_batch, case):
    first, second = on_both(case)
    torch.testing.assert_close(first, whole_batch, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("stage", rank_cases.STAGES)
def test_the_older_fsdp_can_free_a_weight_that_has_crossed(on_both, stage):
    x = rank_cases.BATCH.clone().requires_grad_()
    model = rank_cases.network(rank_cases.written_with(torch), torch.tensor(rank_cases.MIXING))
    model(x).sum().backward()
    torch.testing.assert_close(on_both(("flattened", stage)), [x.grad, x.grad])


@pytest.mark.parametrize("case", ["averaged", "averaged_in_small_buckets"])
def test_every_kind_of_leaf_gets_the_mean_in_its_own_library_and_dtype(on_both, case):
    means = {
        "scalar": 1.5,
        "empty": [],
        "on one rank": [[1, 2]],
        "float16": [60032],
        "bfloat16": [1.5],
        "float64": [1 + 2**-41],
        "huge": [2.0**127],
        "complex": [1.5 + 0.5j],
        "long": list(range(0, 200, 2)),
    }
    expected = {name: (True, True, mean) for name, mean in means.items()} | {"on no rank": None}
    assert on_both(case) == [expected, expected]


@pytest.mark.parametrize("where", ["tape", "shard"])
def test_an_overflow_on_one_rank_skips_the_step_on_both(on_both, where):
    assert on_both(("overflow", where)) == [[(False, 2.0**14), (True, 2.0**14)]] * 2


def test_only_the_ranks_of_a_group_hear_of_each_other(on_both):
    assert on_both("in_groups") == [[True, True, False], [False, False, False]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("count", "differ in number"),
        ("shape", "differ in number, shape"),
        ("scale", "from 2.0 to 4.0"),
        ("outsider", "members only"),
    ],
)
def test_ranks_that_disagree_all_raise(on_both, mistake, message):
    assert all(message in refused[mistake] for refused in on_both("refusals"))


def test_the_example_learns_and_its_ranks_stay_alike(on_both):
    (losses, *weights), (_, *others) = on_both("example")
    assert np.mean(losses[-5:]) < 0.3 * losses[0]
    np.testing.assert_equal(weights, others)


def test_a_dtensor_is_refused_with_remedies_that_work(on_both):
    for messages, gradients in on_both("dtensor"):
        assert len(messages) == 3 and all("full_tensor()" in each for each in messages)
        assert gradients == [[0, 2, 4, 6]] * 3


def test_averaging_needs_ranks_and_leaves_torchs_parameters_to_torch():
    with pytest.raises(gb.BridgeError, match="init_process_group"):
        gb.average_gradients(gb.tensor(1.0, requires_grad=True))
    with pytest.raises(gb.BridgeError, match="DistributedDataParallel"):
        gb.average_gradients(torch.nn.Linear(1, 1).parameters())


@pytest.mark.parametrize(
    ("config", "bound", "for_host", "for_gpu"),
    [
        ("cuda:nccl", None, "cuda:3", "cuda:3"),
        ("cuda:nccl", torch.device("cuda:2"), "cuda:2", "cuda:2"),
        ("cpu:gloo,cuda:nccl", None, "cpu", "cuda:3"),
        ("cpu:gloo", None, "cpu", "cpu"),
    ],
)
def test_nccl_is_given_tensors_on_the_ranks_own_gpu(monkeypatch, config, bound, for_host, for_gpu):
    monkeypatch.setattr(dist, "ProcessGroup", types.SimpleNamespace)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    ranks = TorchRanks(types.SimpleNamespace(bound_device_id=bound))
    assert (ranks.device_for("cpu:1"), ranks.device_for("cuda:0")) == (for_host, for_gpu)
