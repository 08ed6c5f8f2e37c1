"""What each of two gloo ranks does for test_ranks.py, which starts this file."""

import functools
import pickle
import traceback
import warnings
from datetime import timedelta

import data_parallel
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.distributed as dist
from forking import run_two_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import gradbridge as gb
from gradbridge._training import averaging

WIDTH, RATE = 16, 0.1
BATCH = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(1))
MIXING = np.random.default_rng(0).normal(0, 0.3, (WIDTH, WIDTH)).astype(np.float32)


def bridged(library):
    def stage(x, weight, mixing):
        bridge = gb.AutodiffBridge("torch", library)
        x, weight = bridge.into_target((x, weight))
        return bridge.from_target(gb.xp.tanh(x @ weight) * weight[0] @ mixing)

    return stage


def wrapped(library, function):
    step, bridge = gb.wrap(function, library), gb.AutodiffBridge("torch", library)
    return lambda x, weight, mixing: step(x, weight, bridge.from_target(mixing))


def written_with(xp):
    return lambda x, weight, mixing: xp.tanh(x @ weight) * weight[0] @ mixing


# name: the library of the tape's leaf, and a stage that also takes a torch weight across
STAGES = {
    "numpy bridge": ("numpy", bridged("numpy")),
    "jax bridge": ("jax", bridged("jax")),
    "numpy wrap": ("numpy", wrapped("numpy", written_with(np))),
    "jax wrap": ("jax", wrapped("jax", written_with(jnp))),
    "jitted wrap": ("jax", wrapped("jax", jax.jit(written_with(jnp)))),
}


class Block(torch.nn.Module):
    def __init__(self, stage, mixing):
        super().__init__()
        self.layer, self.stage = torch.nn.Linear(WIDTH, WIDTH), stage
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) * 0.3)
        self.mixing = [mixing]

    def forward(self, x):
        return x + self.stage(self.layer(x).sin(), self.weight, *self.mixing)


def network(stage, mixing):
    torch.manual_seed(0)
    return torch.nn.Sequential(Block(stage, mixing), Block(stage, mixing))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


PARALLEL = {
    "ddp": functools.partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "ddp finding unused": functools.partial(DistributedDataParallel, find_unused_parameters=True),
    "fsdp": sharded,
}


def whole(tensor):
    return getattr(tensor, "full_tensor", tensor.clone)().detach().numpy()


def train(parallel, stage, strategy):
    """Each of two steps' gradients, the tape's last."""
    library, stage = STAGES[stage]
    mixing = gb.tensor(gb.convert(MIXING, library), requires_grad=True)
    model, scaler = PARALLEL[parallel](network(stage, mixing)), gb.amp.LossScaler()
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=RATE), []
    for _ in range(2):
        optimizer.zero_grad()
        mixing.grad = None
        with gb.checkpointing(strategy):
            loss = model(BATCH.chunk(2)[dist.get_rank()]).square().mean()
        scaler.scale(loss).backward()
        gb.average_gradients(mixing)
        assert scaler.unscale([model.parameters(), mixing])
        scaler.update(True)
        gradients.append([*(whole(p.grad) for p in model.parameters()), np.array(mixing.grad)])
        optimizer.step()
        mixing.data = mixing.data - RATE * mixing.grad
    return gradients


def flattened(stage):
    """The input's gradient under the older FSDP, which flattens the parameters."""
    library, stage = STAGES[stage]
    model = FullyShardedDataParallel(
        network(stage, gb.tensor(gb.convert(MIXING, library))),
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        device_id=torch.device("cpu"),
    )
    x = BATCH.clone().requires_grad_()
    model(x).sum().backward()
    return x.grad


def leaf(grad, library="numpy", dtype="float32", shape=None):
    values = np.zeros(np.shape(grad) if shape is None else shape)
    made = gb.tensor(gb.convert(values, library, dtype=dtype), requires_grad=True)
    made.grad = None if grad is None else gb.convert(np.array(grad), library, dtype=dtype)
    return made


def mine(first, second):
    return (first, second)[dist.get_rank()]


def averaged():
    leaves = {
        "scalar": leaf(mine(1.0, 2.0)),
        "empty": leaf([]),
        "on one rank": leaf(mine(None, [[2.0, 4.0]]), "jax", shape=(1, 2)),
        "on no rank": leaf(None, shape=(3,)),
        "float16": leaf(mine([60000.0], [60064.0]), dtype="float16"),
        "bfloat16": leaf(mine([1.0], [2.0]), "torch", "bfloat16"),
        "float64": leaf(mine([1.0], [1 + 2**-40]), dtype="float64"),
        "huge": leaf([2.0**127]),
        "complex": leaf(mine([1j], [3.0]), dtype="complex64"),
        "long": leaf(np.arange(100.0) * mine(1, 3)),
    }
    gb.average_gradients([leaves, leaves["scalar"]])
    return {
        name: None
        if each.grad is None
        else (type(each.grad) is type(each.data), each.grad.dtype == each.dtype, each.grad.tolist())
        for name, each in leaves.items()
    }


def averaged_in_small_buckets():
    before, averaging._BUCKET = averaging._BUCKET, 8
    try:
        return averaged()
    finally:
        averaging._BUCKET = before


def overflow(where):
    """Whether each of two steps was taken, and the scale after it. Rank 1 overflows first."""
    torch.manual_seed(0)
    model, weights = sharded(torch.nn.Sequential(torch.nn.Linear(2, 2))), leaf([1.0])
    scaler, outcomes = gb.amp.LossScaler(), []
    for bad in (mine(False, True), False):
        model.zero_grad()
        scaler.scale(model(torch.ones(1, 2)).sum()).backward()
        weights.grad = np.array([np.inf if bad and where == "tape" else 1], np.float32)
        if bad and where == "shard":
            model[0].weight.grad.to_local().fill_(np.nan)
        finite = scaler.unscale([model.parameters(), weights])
        scaler.update(finite)
        outcomes.append((finite, scaler.value))
    return outcomes


def dtensor():
    """The refusal of a DTensor, and its gradient by each remedy."""
    whole = torch.arange(4.0)
    x = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    square, messages = gb.wrap(jnp.square, "jax"), []
    for call in square, lambda x: gb.convert(x.detach(), "jax"), gb.wrap(np.square, "numpy"):
        try:
            call(x)
        except gb.BridgeError as error:
            messages.append(str(error))
    waited = x.redistribute(placements=[Replicate()], async_op=True).to_local()
    losses = (square(each).sum() for each in (x.to_local(), x.full_tensor(), waited))
    return messages, [torch.autograd.grad(each, x)[0].full_tensor().tolist() for each in losses]


def in_groups():
    alone = mine(dist.new_group([0]), dist.new_group([1]))
    weights = leaf(mine([1.0], [np.inf]))
    gb.average_gradients(weights, group=alone)
    scalers = (gb.amp.LossScaler(scale=1, group=group) for group in (alone, False, None))
    return [scaler.unscale(weights) for scaler in scalers]


def refusal(call):
    try:
        call()
    except gb.BridgeError as error:
        return str(error)


def refusals():
    outsider = mine(*reversed([dist.new_group([0]), dist.new_group([1])]))
    return {
        "count": refusal(lambda: gb.average_gradients([leaf(1.0) for _ in range(mine(1, 2))])),
        "shape": refusal(lambda: gb.average_gradients(leaf(mine([[1.0, 2.0]], [1.0, 2.0])))),
        "scale": refusal(lambda: gb.amp.LossScaler(scale=mine(2, 4)).unscale(leaf(1.0))),
        "outsider": refusal(lambda: gb.average_gradients(leaf(1.0), group=outsider)),
    }


def example():
    model, losses = data_parallel.train(40)
    return losses, model.mixing.data, whole(model.encoder.weight)


TRAININGS = [
    (parallel, stage, strategy)
    for parallel in PARALLEL
    for stage in STAGES
    for strategy in ("none", "balanced")
    if parallel != "ddp finding unused" or strategy == "none"
]
CASES = {
    **{case: functools.partial(train, *case) for case in TRAININGS},
    **{("flattened", stage): functools.partial(flattened, stage) for stage in STAGES},
    **{("overflow", where): functools.partial(overflow, where) for where in ("tape", "shard")},
    **{
        case.__name__: case
        for case in (averaged, averaged_in_small_buckets, in_groups, refusals, example, dtensor)
    },
}


def outcome(case):
    try:
        return case()
    except Exception:
        return RuntimeError(traceback.format_exc())


def main(folder, rank):
    warnings.simplefilter("error")
    store, patience = dist.FileStore(str(folder / "store"), 2), timedelta(seconds=90)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    results = {name: outcome(case) for name, case in CASES.items()}
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    run_two_ranks(main)
