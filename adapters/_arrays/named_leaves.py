"""The leaves of a model's state, each under a name of its own."""

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.models import State


def named_leaves(state: State) -> tuple[State, trees.Structure]:
    """The leaves, under names such as `cell.pair[0]`, and the structure that rebuilds the state."""
    leaves, structure = trees.flatten(state, refused=None, ties=False)
    names = (f"{name}{trees.format_path(rest)}" for name, *rest in structure.paths())
    return dict(zip(names, leaves, strict=True)), structure
