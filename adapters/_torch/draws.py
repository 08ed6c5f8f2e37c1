"""Random numbers from a seed of our own, so that backward can repeat what forward drew.

Seeding torch's global generator instead would go wrong whenever another thread draws from it.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gradbridge.adapters._calls.calls import Changed
from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.operators import info_for
from gradbridge.adapters._torch.types import Operator

aten = torch.ops.aten
_swapping = threading.Lock()

# Operators that are tagged as random, but draw only if one of these arguments is set.
_SWITCHES = ("dropout_p", "dropout", "train", "training")


class Generators(NamedTuple):
    """The state of torch's global generators."""

    cpu: bytes
    cuda: tuple[tuple[int, int], ...]  # each device's seed and offset


class Draws(private.TorchDispatchMode):
    """A dispatch mode that gives random operators a private generator inside `drawing_from`.

    Outside such a block, it refuses them. `drew` says whether any has run.
    """

    def __init__(self) -> None:
        super().__init__()
        self.drew = False
        self._source: int | Generators | None = None
        self._generators: dict[torch.device, torch.Generator] = {}

    def draw_from(self, source: int | Generators | None) -> None:
        """Start again from a seed, or from a state that the global generators had."""
        self._source, self._generators = source, {}

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.run(op, args, kwargs or {})

    def run(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        info = info_for(op)
        with info.undisturbed() if info else contextlib.nullcontext():
            return (
                self._draw(op, args, kwargs)
                if _is_random(op, args, kwargs)
                else op(*args, **kwargs)
            )

    def _draw(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a random operator on the private generator of its device."""
        if self._source is None:
            raise Changed(
                f"The wrapped torch code drew random numbers ({op}) that backward could not draw "
                "again. For a module, pass key= to the function from gb.wrap_module. Under "
                "jax.jit, draw before any branch on the values, since the trial run that finds "
                "draws takes only one branch. Do not combine randomness with "
                "torch.utils.checkpoint, or under jax.jit with out_shapes=."
            )
        self.drew = True
        first = next((each for each in args if isinstance(each, torch.Tensor)), None)
        device = torch.device(kwargs.get("device") or ("cpu" if first is None else first.device))
        if device not in self._generators:
            self._generators[device] = _generator(device, self._source)
        generator = self._generators[device]
        if type(self._source) is Generators and device.type != "cpu":  # just as it first drew
            with _as_default(generator):
                return op(*args, **kwargs)
        if op is aten.native_dropout.default:  # CUDA's fused kernel takes no generator
            x, p = args[:2]
            mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
            return x * mask * (1 / (1 - p) if p < 1 else 0.0), mask
        if overload := _with_generator(op):
            return overload(*args, **{**kwargs, "generator": generator})
        with _as_default(generator):
            return op(*args, **kwargs)


def drawing_from(source: int | Generators) -> Block[None]:
    """A block in which the innermost `Draws` serves random operators from this source."""

    def start(undo: Undo) -> None:
        draws = next(x for x in reversed(private.modes()) if isinstance(x, Draws))
        undo.append(functools.partial(draws.draw_from, None))
        draws.draw_from(source)

    return Block(start)


def generators() -> Generators:
    """The state of the global generators. To compare two costs far less than a dispatch mode."""
    cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with private.unobserved():
        state = torch.default_generator.get_state().numpy().tobytes()
    return Generators(state, tuple((each.initial_seed(), each.get_offset()) for each in cuda))


def _generator(device: torch.device, source: int | Generators) -> torch.Generator:
    generator = torch.Generator(device)
    if isinstance(source, int):
        return generator.manual_seed(source)
    if device.type == "cpu":
        return generator.set_state(torch.frombuffer(bytearray(source.cpu), dtype=torch.uint8))
    index = torch.cuda.current_device() if device.index is None else device.index
    seed, offset = source.cuda[index] if index < len(source.cuda) else (0, 0)
    return generator.manual_seed(seed).set_offset(offset)


@functools.cache
def _argument_names(op: Operator) -> list[str]:
    return [name for _, name, _ in private.arguments(op) or ()]


def _is_random(op: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator draws from a global generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or "backward" in op.name():
        return False
    given = dict(zip(_argument_names(op), args, strict=False)) | kwargs
    switches = [given.get(name, 0) for name in _SWITCHES if name in _argument_names(op)]
    return given.get("generator") is None and all(each is None or each for each in switches)


@functools.cache
def _with_generator(op: Operator) -> Any:
    """The operator, or the overload of it, that also takes `generator=`."""
    wanted = {*_argument_names(op), "generator"}
    overloads = [op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())]
    same = (each for each in overloads if private.same_but_for_generator(op, each))
    return next((each for each in same if set(_argument_names(each)) == wanted), None)


@contextlib.contextmanager
def _as_default(generator: torch.Generator) -> Iterator[None]:
    """For the few fused kernels that read only the global generator: lend it our state."""
    default = torch.default_generator
    if generator.device.type == "cuda":
        index = generator.device.index
        default = torch.cuda.default_generators[
            torch.cuda.current_device() if index is None else index
        ]
    with _swapping:
        before = default.get_state()
        default.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(before)
