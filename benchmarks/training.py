"""The training steps that the memory benchmarks measure, and the ways to save memory in them."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils.checkpoint import checkpoint

import gradbridge as gb

transformers.logging.set_verbosity_error()


class Workload(NamedTuple):
    model: torch.nn.Module
    blocks: list[torch.nn.Module]
    inputs: torch.Tensor
    labels: torch.Tensor | None = None  # if the model has a head, and computes its own loss

    def loss(self) -> torch.Tensor:
        options = {} if self.inputs.is_floating_point() else {"use_cache": False}
        if self.labels is not None:
            return self.model(self.inputs, labels=self.labels, **options).loss
        return self.model(self.inputs, **options).last_hidden_state.float().square().mean()


def gpt2(layers: int, width: int, heads: int, batch: tuple[int, int], words: int = 0) -> Workload:
    """With `words`, the model has a head for a vocabulary of that size."""
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": batch[1]}
    config = transformers.GPT2Config(vocab_size=words or 1000, **sizes, **rates)
    model = (transformers.GPT2LMHeadModel if words else transformers.GPT2Model)(config)
    tokens = torch.randint(config.vocab_size, batch)
    return Workload(model.train(), list(model.base_model.h), tokens, tokens if words else None)


def llama(layers: int, width: int, heads: int, batch: tuple[int, int], words: int = 0) -> Workload:
    config = transformers.LlamaConfig(
        vocab_size=words or 1000,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
    )
    model = (transformers.LlamaForCausalLM if words else transformers.LlamaModel)(config)
    tokens = torch.randint(config.vocab_size, batch)
    return Workload(model.train(), list(model.base_model.layers), tokens, tokens if words else None)


def vit(
    layers: int, width: int, heads: int, batch: tuple[int, int], patch: int = 16, classes: int = 0
) -> Workload:
    side = patch * int(batch[1] ** 0.5)
    config = transformers.ViTConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        image_size=side,
        patch_size=patch,
        num_labels=classes or 2,
    )
    if classes:
        model = transformers.ViTForImageClassification(config)
    else:
        model = transformers.ViTModel(config, add_pooling_layer=False)
    blocks = [each for each in model.modules() if type(each).__name__ == "ViTLayer"]
    labels = torch.randint(classes, batch[:1]) if classes else None
    return Workload(model.train(), blocks, torch.randn(batch[0], 3, side, side), labels)


def resnet(width: int, images: int, side: int) -> Workload:
    """ResNet-50, whose first stage has a `width` of 256."""
    sizes = {"embedding_size": width // 4, "hidden_sizes": [width << stage for stage in range(4)]}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    blocks = [each for stage in model.resnet.encoder.stages for each in stage.layers]
    pixels, labels = torch.randn(images, 3, side, side), torch.randint(2, (images,))
    return Workload(model.train(), blocks, pixels, labels)


class Way(NamedTuple):
    """How a step saves memory."""

    strategy: str | None = None
    compress: str | None = None
    offload: str | None = None
    checkpointed: int | None = 0  # how many of the first blocks; None for all
    compiled: bool = False

    def __str__(self) -> str:
        some = "every block" if self.checkpointed is None else f"{self.checkpointed} blocks"
        parts = {
            "compiled": self.compiled,
            f"a checkpoint on {some}": self.checkpointed != 0,
            '"balanced"': self.strategy == "balanced",
            "int8": self.compress,
            "offloaded": self.offload,
        }
        return " + ".join(part for part, used in parts.items() if used) or "plain torch"


PLAIN, BALANCED, INT8 = Way(), Way("balanced"), Way("balanced", "int8")
PER_BLOCK, COMPILED = Way(checkpointed=None), Way(compiled=True)
COMPILED_INT8 = Way("none", "int8", compiled=True)
RIVALS = PER_BLOCK, Way("none", "int8", checkpointed=None), COMPILED, COMPILED_INT8

_compiled = functools.cache(torch.compile)


@contextlib.contextmanager
def _applied(way: Way, blocks: list[torch.nn.Module]) -> Iterator[None]:
    for block in blocks if way.compiled else ():
        block.forward = _compiled(block.forward)
    for block in blocks[: way.checkpointed]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    options: Any = {"compress": way.compress, "offload": way.offload}
    with gb.checkpointing(way.strategy, **options) if way.strategy else contextlib.nullcontext():
        yield
    for block in blocks:
        vars(block).pop("forward", None)


def forward(workload: Workload, way: Way) -> torch.Tensor:
    """The loss, under bf16 autocast."""
    device = workload.inputs.device.type
    with _applied(way, workload.blocks), torch.autocast(device, torch.bfloat16):
        return workload.loss()


def fair_rival(workload: Workload, peak_of: Callable[[Way], int], peak: int) -> Way:
    """A checkpoint on the fewest blocks that give no higher a peak, or else on all of them."""
    blocks, highest = len(workload.blocks), peak_of(PLAIN)
    at_most = (highest - peak_of(PER_BLOCK)) / (blocks - 1)  # what one more block saves
    counts = range(int((highest - peak) / at_most), blocks)
    enough = (count for count in counts if peak_of(Way(checkpointed=count)) <= peak)
    return Way(checkpointed=next(enough, blocks))


def step(workload: Workload, way: Way = PLAIN) -> None:
    # Gradients stay allocated, as under accumulation, so that the peak is what comes on top.
    workload.model.zero_grad(set_to_none=False)
    forward(workload, way).backward()


def peak_of(workload: Workload, way: Way = PLAIN) -> int:
    """By the allocator's own account. torch's profiler hears every call of the CPU's."""
    if workload.inputs.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(workload, way)
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step(workload, way)
    events = (each for each in profile.kineto_results.events() if each.name() == "[memory]")
    changes = sorted((each.start_ns(), each.nbytes()) for each in events)
    return max(itertools.accumulate(nbytes for _, nbytes in changes))


def seconds_of(workload: Workload, way: Way = PLAIN) -> float:
    """CPU time, or on a GPU the time until it is idle."""

    def now() -> float:
        if not workload.inputs.is_cuda:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    step(workload, way)
    return now() - start
