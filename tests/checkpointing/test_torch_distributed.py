"""Replays under DistributedDataParallel and FSDP2, on two gloo ranks over loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import two_ranks
from replay_checks import assert_same_bits, grads, score, transformer


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """For each rank and case: the results of plain torch, and ours."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    path = os.pathsep.join(sys.path)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": path}
    command = [sys.executable, two_ranks.__file__, str(folder)]
    subprocess.run(command, env=environment, timeout=300, check=True)
    return [torch.load(folder / rank) for rank in "01"]


@pytest.mark.parametrize("case", [*two_ranks.CASES, "collective"])
def test_the_gradients_have_plain_torchs_bits(ranks, case):
    for theirs, ours in (rank[case] for rank in ranks):
        assert_same_bits(ours["gradients"], theirs["gradients"])


@pytest.mark.parametrize("case", ["ddp float32", "fsdp float32"])
def test_the_gradients_are_those_of_one_process_on_the_whole_batch(ranks, case):
    torch.manual_seed(0)
    model, x = transformer(depth=2)
    expected = grads(score(model(x.repeat(4, 1, 1))) / 2, model.parameters())
    for _, ours in (rank[case] for rank in ranks):
        torch.testing.assert_close(ours["gradients"][0], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("case", two_ranks.CASES)
def test_less_is_held_and_no_gathered_weight_is_pinned(ranks, case):
    theirs, ours = ranks[0][case]
    assert ours["held"] < 0.9 * theirs["held"]
    freed = case.startswith("fsdp") and case != "fsdp never resharded"
    assert (ours["whole weights"] == 0) == freed


@pytest.mark.parametrize("case", two_ranks.BUDGETED)
def test_a_memory_budget_holds_on_each_rank(ranks, case):
    for result in (rank["budget"][case] for rank in ranks):
        assert_same_bits(result["found"], result["expected"])
        assert result["overshoot"] <= 1
