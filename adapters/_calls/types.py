"""The values that pass between the core of `wrap`, its hosts and its guests."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gradbridge.adapters._contract.types import Array, Shape

T = TypeVar("T")

Flat: TypeAlias = Callable[..., list[Array]]  # takes arrays one by one, and returns a list of them
LinearMap: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]  # None stands for zeros
PartialShape: TypeAlias = tuple[int | None, ...]  # None for a size that varies from run to run
Place: TypeAlias = tuple[str, str]  # a device and a dtype


class Spec(NamedTuple):
    """An array before it has values."""

    shape: Shape
    dtype: str
    device: str = "cpu"


class StaticArguments(NamedTuple):
    """The arguments that a jitted function takes as they are, and compiles into its program."""

    positions: Sequence[int] = ()
    names: Sequence[str] = ()


class Pullback(NamedTuple):
    """What a guest keeps of one run, to turn the outputs' gradients into the inputs'.

    `function(saved, cotangents, keep)` gives a gradient for each differentiated input. `saved` is
    the residuals and then the inputs that it reads. `keep` says that it may be called again.
    """

    function: Callable[[Sequence[Any], Sequence[Array], bool], Sequence[Array]]
    residuals: Sequence[Any] = ()
    reads: Sequence[int] = ()  # the positions of inputs that the host must keep for it
    weigh: Callable[[], int] | None = None  # gives the bytes that it holds
    constants: Sequence[int] = ()  # the positions of outputs that depend on no such input
    copies_cotangents: bool = False  # it never writes or keeps them, so the host may lend its own

    def __call__(self, cotangents: Sequence[Array], keep: bool = False) -> Sequence[Array]:
        return self.function(self.residuals, cotangents, keep)


class Traits(NamedTuple):
    """What a trial run showed of a function, besides the shapes of its outputs."""

    random: bool = False  # it draws from its library's global generator
    only_reads_inputs: bool = False  # it neither writes to its arguments nor keeps them
    abstract: bool = False  # the trial needed no values, and so cost nothing for any size
    closes_over: str | None = None  # names a tracked array that it uses without being given it
    nbytes: int = 0  # all that it allocated, if that was seen
    has_effects: bool = False  # it changes objects that it can reach, or may do so
    only_appends: bool = True  # those changes, if any, are additions to lists


def with_replaced(items: Sequence[T], positions: Sequence[int], new: Sequence[T]) -> list[T]:
    """A copy of the items, with the new ones at these positions, which are in ascending order."""
    if len(items) == len(positions) == len(new):
        return list(new)
    replaced = list(items)
    for position, item in zip(positions, new, strict=True):
        replaced[position] = item
    return replaced
