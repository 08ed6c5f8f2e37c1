"""What each of two gloo ranks does for test_torch_distributed.py, which starts this file."""

import functools
from datetime import timedelta

import torch
import torch.distributed as dist
from budget_checks import peak_of
from forking import run_two_ranks
from replay_checks import Block, Spy, balanced, bf16, plain, score, transformer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import gradbridge as gb


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def norms_apart(model):
    """The next layer's backward needs tanh's result while the norm's weights are still freed."""
    for block in model:
        block.norm = torch.nn.Sequential(block.norm, torch.nn.Tanh())
        fully_shard(block.norm, mesh=init_device_mesh("cpu", (2,)))
    return sharded(model)


def flattened(model):
    policy = ModuleWrapPolicy({Block, torch.nn.LayerNorm})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def partly_frozen(model):
    model[1].requires_grad_(False)
    return sharded(model)


HALF = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
# name: how to wrap the model, and whether to use autocast
CASES = {
    "ddp": (DistributedDataParallel, True),
    "ddp float32": (
        functools.partial(DistributedDataParallel, gradient_as_bucket_view=True),
        False,
    ),
    "fsdp": (sharded, True),
    "fsdp float32": (sharded, False),
    "fsdp norms apart": (norms_apart, True),
    "fsdp 1": (flattened, True),
    "fsdp frozen": (partly_frozen, True),
    "fsdp mixed precision": (functools.partial(sharded, mp_policy=HALF), False),
    "fsdp never resharded": (functools.partial(sharded, reshard_after_forward=False), True),
}


def train(wrap, autocast, strategy):
    """The gradients of two steps, and what the last forward held."""
    torch.manual_seed(0)
    model, x = transformer(depth=2)
    wrapped, rows = wrap(model), x[dist.get_rank()][None].repeat(4, 1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    gathered, gradients = [], []
    for block in model:
        block.qkv.register_forward_hook(lambda layer, *_: gathered.append(layer.weight))
    for _ in range(2):
        optimizer.zero_grad()
        with Spy() as spy, strategy(), bf16(autocast):
            loss = score(wrapped(rows))
        held, weights = spy.alive(), sum(each.untyped_storage().nbytes() for each in gathered[-2:])
        loss.backward()
        whole = (each.grad for each in model.parameters() if each.requires_grad)
        # Gathering a sharded gradient is slow, and only float32 is compared with one process.
        method = "to_local" if autocast else "full_tensor"
        gradients.append([getattr(each, method, each.detach)().clone() for each in whole])
        optimizer.step()
    return {"gradients": gradients, "held": held, "whole weights": weights}


def train_within(wrap, autocast, share):
    """The gradients with and without a budget, which is a share of the plain peak."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(Block(dropout=0.1) for _ in range(4)))
    wrapped, rows = wrap(model), torch.randn(2, 16, 32, 32)[dist.get_rank()]

    def step():
        model.zero_grad()
        with bf16(autocast):
            loss = score(wrapped(rows))
        loss.backward()

    def steps(first):
        torch.manual_seed(0)
        peaks = [first(step), peak_of(step)]
        whole = (each.grad for each in model.parameters() if each.requires_grad)
        return peaks, [getattr(each, "to_local", each.detach)().clone() for each in whole]

    (_, peak), expected = steps(lambda step: step())
    gb.memory_budget(model, budget := share * peak)
    peaks, found = steps(peak_of)
    return {"expected": expected, "found": found, "overshoot": max(peaks) / budget}


BUDGETED = "ddp", "fsdp", "fsdp norms apart"


def reduce_in_place(strategy):
    """A collective writes to a tensor without saying so in its schema."""
    w = torch.full((4,), dist.get_rank() + 1.0, requires_grad=True)
    with strategy():
        source, result = torch.full((4,), 0.5), w.detach() + 1
        early = (w.exp() + source).sin()
        dist.all_reduce(source)
        dist.all_reduce(result)
        loss = (early * result).sum()
    return {"gradients": torch.autograd.grad(loss, [w])}


def main(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    runs = {name: functools.partial(train, *case) for name, case in CASES.items()}
    runs["collective"] = reduce_in_place
    results = {name: (run(plain), run(balanced)) for name, run in runs.items()}
    # The ranks have different budgets, and so different plans.
    results["budget"] = {name: train_within(*CASES[name], 0.8 + rank / 10) for name in BUDGETED}
    torch.save(results, folder / f"{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # before the fork, so that it loads once

    run_two_ranks(main)
