"""The training steps that the memory benchmarks measure, and the ways to save memory in them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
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

    def loss(self) -> torch.Tensor:
        options = {} if self.inputs.is_floating_point() else {"use_cache": False}
        return self.model(self.inputs, **options).last_hidden_state.float().square().mean()


def gpt2(layers: int, width: int, heads: int, batch: tuple[int, int]) -> Workload:
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": batch[1]}
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=1000, **sizes, **rates))
    return Workload(model.train(), list(model.h), torch.randint(1000, batch))


def llama(layers: int, width: int, heads: int, batch: tuple[int, int]) -> Workload:
    config = transformers.LlamaConfig(
        vocab_size=1000,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
    )
    model = transformers.LlamaModel(config)
    return Workload(model.train(), list(model.layers), torch.randint(1000, batch))


def vit(layers: int, width: int, heads: int, batch: tuple[int, int], patch: int = 16) -> Workload:
    side = patch * int(batch[1] ** 0.5)
    config = transformers.ViTConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        image_size=side,
        patch_size=patch,
    )
    model = transformers.ViTModel(config, add_pooling_layer=False)
    blocks = [each for each in model.modules() if type(each).__name__ == "ViTLayer"]
    return Workload(model.train(), blocks, torch.randn(batch[0], 3, side, side))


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


Points = dict[Way, tuple[float, float]]  # peak and time, over plain torch's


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


def draw(models: dict[str, Points], title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    grid: dict[str, Any] = {"sharey": True, "squeeze": False, "layout": "constrained"}
    figure, (panels,) = plt.subplots(1, len(models), figsize=(3.4 * len(models), 4.2), **grid)
    for panel, (name, points) in zip(panels, models.items(), strict=True):
        for (way, point), marker in zip(
            ({PLAIN: (1, 1)} | points).items(), "soPD^vX*<>", strict=False
        ):
            label = "a checkpoint on just enough blocks" if way.checkpointed else str(way)
            panel.plot(*point, marker, markersize=8, label=label)
        panel.set(title=name, xlabel="peak memory / plain torch", xlim=(0, 1.05))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("step time / plain torch")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
