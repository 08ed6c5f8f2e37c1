"""How a memory-bound result is made again from stored values, and how JAX is told to do so."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from gradbridge.adapters._jax.interceptor import Results, listed

Op: TypeAlias = Callable[..., Results]
Sources: TypeAlias = dict[int, jax.Array]  # the stored values that a recipe reads, by their `id`


class OpCall:
    """One call of an op. It holds no array, since JAX's caches keep the rules that replay it."""

    def __init__(self, op: Op, operands: Sequence[object]) -> None:
        self.op, self.operands = op, operands  # each an `_CallOutput`, a `_SourceKey` or a constant
        parents = {each.step for each in operands if type(each) is _CallOutput}
        self.ancestors: set[OpCall] = parents.union(*(each.ancestors for each in parents))

    def replay(self, known: dict[Any, Any]) -> list[jax.Array]:
        """The results again. `known` starts as the sources, and collects each step's results."""
        if self not in known:
            known[self] = listed(self.op(*(_value(each, known) for each in self.operands)))
        return known[self]


class _CallOutput(NamedTuple):
    step: OpCall
    position: int


class _SourceKey(NamedTuple):
    key: int


def _value(operand: object, known: dict[Any, Any]) -> Any:
    if type(operand) is _CallOutput:
        return operand.step.replay(known)[operand.position]
    return known[operand.key] if type(operand) is _SourceKey else operand


class JaxRecipe:
    """A step, with the sources from which it is replayed."""

    def __init__(
        self, op: Op, args: Sequence[jax.Array], made: Mapping[int, "Made"], *, is_linear: bool
    ) -> None:
        """`made` says, by position, which of the op's arguments have recipes themselves."""
        own = {at: x for at, x in enumerate(args) if at not in made and isinstance(x, jax.Array)}
        operands = {at: _SourceKey(id(x)) for at, x in own.items()} | _outputs(made)
        self.step = OpCall(op, [operands.get(at, each) for at, each in enumerate(args)])
        self.sources = sources_of(made.values()) | {id(each): each for each in own.values()}
        # Whether no step's derivative reads a value, so that JAX stores nothing for any of them.
        self.is_linear: bool = is_linear and all(x.recipe.is_linear for x in made.values())
        self._carriers: list[jax.Array] | None = None

    def carriers(self) -> list[jax.Array] | None:
        """The results under `jax.checkpoint`, or None if the plain results store nothing either.

        No gradient then flows through the plain results, so JAX drops what it stored for them.
        """
        if self._carriers is None and not self.is_linear and any_traced(self.sources.values()):
            step, keys = self.step, list(self.sources)
            redone = jax.checkpoint(
                lambda *arrays: step.replay(dict(zip(keys, arrays, strict=True)))
            )
            self._carriers = redone(*self.sources.values())
        return self._carriers


class Made(NamedTuple):
    """One of a recipe's results."""

    recipe: JaxRecipe
    position: int


def _outputs(made: Mapping[int, Made]) -> dict[int, _CallOutput]:
    return {at: _CallOutput(each.recipe.step, each.position) for at, each in made.items()}


def sources_of(made: Iterable[Made]) -> Sources:
    return {key: array for each in made for key, array in each.recipe.sources.items()}


def any_traced(arrays: Iterable[jax.Array]) -> bool:
    return any(isinstance(each, jax.core.Tracer) for each in arrays)


def read_replays(
    op: Op, args: Sequence[jax.Array], made: Mapping[int, Made], policy: Callable[..., bool]
) -> Results:
    """`op(*args)`, whose backward keeps the sources of the `made` arguments in their place."""
    sources, outputs = sources_of(made.values()), _outputs(made)
    keys = list(sources)

    @jax.custom_jvp
    def swap(args: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> dict[int, jax.Array]:
        return {at: args[at] for at in outputs}

    # Gradients still flow through the arguments, so a recipe is differentiated once however many
    # ops read it. Taking every argument makes this rule run even where a recipe has no tangent.
    def swap_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[object, object]:
        known = dict(zip(keys, primals[1], strict=True))
        replays = {at: _value(each, known) for at, each in outputs.items()}
        return replays, {at: tangents[0][at] for at in outputs}

    swap.defjvp(swap_jvp, symbolic_zeros=True)

    def read(args: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> Results:
        swapped = swap(args, arrays) if outputs else {}
        return op(*(swapped.get(at, each) for at, each in enumerate(args)))

    return jax.checkpoint(read, policy=policy)(args, list(sources.values()))


def with_replays(
    args: Sequence[jax.Array], made: Mapping[int, Made], known: dict[Any, Any]
) -> list[jax.Array]:
    """The arguments of an op of backward, with a replay in place of each that is `made`."""
    others = {at: x for at, x in enumerate(args) if at not in made and any_traced([x])}
    if sources := sources_of(each for each in made.values() if each.recipe.step not in known):
        # The barrier stops XLA from merging the replay with the forward op. It also holds the
        # replay back until the other arguments, among them the cotangent, have been computed.
        arrays, others = jax.lax.optimization_barrier((list(sources.values()), others))
        known.update(zip(sources, arrays, strict=True))
    operands = others | _outputs(made)
    return [_value(operands.get(at, each), known) for at, each in enumerate(args)]
