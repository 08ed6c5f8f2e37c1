"""Recipes: how a memory-bound result is recomputed from stored arrays, its *sources*.

`replay.py` decides which results get a recipe. This file makes JAX's backward use one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax

from gradbridge.adapters._jax.interceptor import Results, as_list

Op: TypeAlias = Callable[..., Results]
Sources: TypeAlias = dict[int, jax.Array]  # by the `id` of the array that forward computed


class OpCall:
    """One call of an op. It holds no array, since JAX's caches keep the rules that replay it."""

    def __init__(self, op: Op, operands: Sequence["_Input"]) -> None:
        self.op, self.operands = op, operands
        parents = {each.call for each in operands if type(each) is _CallOutput}
        self.ancestors: set[OpCall] = parents.union(*(each.ancestors for each in parents))


class _CallOutput(NamedTuple):
    call: OpCall
    position: int


class _SourceKey(NamedTuple):
    key: int


# An operand of an `OpCall`. The last kind stands for a constant, such as a Python scalar.
_Input: TypeAlias = _CallOutput | _SourceKey | jax.Array


class Recomputation:
    """Runs `OpCall`s on given sources, each call at most once."""

    def __init__(self, keys: Iterable[int] = (), sources: Iterable[jax.Array] = ()) -> None:
        self.sources: Sources = dict(zip(keys, sources, strict=True))
        self.results: dict[OpCall, list[jax.Array]] = {}

    def run(self, call: OpCall) -> list[jax.Array]:
        if call not in self.results:
            self.results[call] = as_list(call.op(*map(self.value_of, call.operands)))
        return self.results[call]

    def value_of(self, operand: _Input) -> jax.Array:
        if isinstance(operand, _CallOutput):
            return self.run(operand.call)[operand.position]
        return self.sources[operand.key] if isinstance(operand, _SourceKey) else operand


class JaxRecipe:
    """An op's call, with the sources that it and its ancestors read."""

    def __init__(
        self, op: Op, args: Sequence[jax.Array], replayable: "Replayable", *, is_linear: bool
    ) -> None:
        stored = {
            at: x for at, x in enumerate(args) if at not in replayable and isinstance(x, jax.Array)
        }
        operands = {at: _SourceKey(id(x)) for at, x in stored.items()} | _call_outputs(replayable)
        self.call = OpCall(op, [operands.get(at, each) for at, each in enumerate(args)])
        self.sources = _sources_of(replayable.values()) | {id(x): x for x in stored.values()}
        # Whether no call's derivative reads a value, so that JAX stores nothing for any of them.
        self.is_linear: bool = is_linear and all(x.recipe.is_linear for x in replayable.values())
        self._checkpointed: list[jax.Array] | None = None

    def checkpointed_results(self) -> list[jax.Array] | None:
        """The results again, under `jax.checkpoint`; or None where JAX stores nothing anyway.

        If later ops read these, no gradient flows through the original results, and JAX drops the
        residuals of the ops that computed them.
        """
        if self._checkpointed is None and not self.is_linear and any_traced(self.sources.values()):
            call, keys = self.call, list(self.sources)
            recompute = jax.checkpoint(lambda *sources: Recomputation(keys, sources).run(call))
            self._checkpointed = recompute(*self.sources.values())
        return self._checkpointed


class RecipeOutput(NamedTuple):
    """One of a recipe's results."""

    recipe: JaxRecipe
    position: int


Replayable: TypeAlias = Mapping[int, RecipeOutput]  # an op's arguments that have recipes, by index


def _call_outputs(replayable: Replayable) -> dict[int, _CallOutput]:
    return {at: _CallOutput(each.recipe.call, each.position) for at, each in replayable.items()}


def _sources_of(outputs: Iterable[RecipeOutput]) -> Sources:
    return {key: array for each in outputs for key, array in each.recipe.sources.items()}


def any_traced(arrays: Iterable[jax.Array]) -> bool:
    return any(isinstance(each, jax.core.Tracer) for each in arrays)


def call_storing_sources(
    op: Op, args: Sequence[jax.Array], replayable: Replayable, policy: Callable[..., bool]
) -> Results:
    """`op(*args)`, whose backward stores the sources of the replayable arguments in their place.

    `policy` is that of `jax.checkpoint`, for the values that the op computes itself.
    """
    sources, outputs = _sources_of(replayable.values()), _call_outputs(replayable)
    keys = list(sources)

    # The identity on the replayable arguments. Under differentiation, it recomputes their values.
    @jax.custom_jvp
    def swap(args: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> dict[int, jax.Array]:
        return {at: args[at] for at in outputs}

    # Gradients still flow through the arguments, so a recipe is differentiated once however many
    # ops read it. Taking every argument makes this rule run even where a recipe has no tangent.
    def swap_jvp(
        primals: Sequence[Sequence[jax.Array]], tangents: Sequence[Sequence[jax.Array]]
    ) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        recomputation = Recomputation(keys, primals[1])
        replays = {at: recomputation.value_of(each) for at, each in outputs.items()}
        return replays, {at: tangents[0][at] for at in outputs}

    swap.defjvp(swap_jvp, symbolic_zeros=True)

    def call(args: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> Results:
        swapped = swap(args, arrays) if outputs else {}
        return op(*(swapped.get(at, each) for at, each in enumerate(args)))

    return jax.checkpoint(call, policy=policy)(args, list(sources.values()))


def replayed_arguments(
    args: Sequence[jax.Array], replayable: Replayable, recomputation: Recomputation
) -> list[jax.Array]:
    """The arguments of an op of backward, with each replayable one recomputed."""
    others = {at: x for at, x in enumerate(args) if at not in replayable and any_traced([x])}
    pending = (x for x in replayable.values() if x.recipe.call not in recomputation.results)
    if sources := _sources_of(pending):
        # The barrier stops XLA from merging the replay with the forward op. It also holds the
        # replay back until the other arguments, among them the cotangent, have been computed.
        arrays, others = jax.lax.optimization_barrier((list(sources.values()), others))
        recomputation.sources.update(zip(sources, arrays, strict=True))
    operands = others | _call_outputs(replayable)
    return [recomputation.value_of(operands.get(at, each)) for at, each in enumerate(args)]
