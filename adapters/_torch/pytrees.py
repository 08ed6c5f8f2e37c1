"""torch's registry of pytrees."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from gradbridge.adapters._contract.models import Attribute, NodeParts, Pytrees
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._torch import private


class TorchPytrees(Pytrees):
    def take_apart(self, node: object) -> NodeParts | None:
        functions = private.pytree.SUPPORTED_NODES.get(type(node))
        if functions is None or type(node).__module__ in ("builtins", "collections"):
            return None
        children, context = functions.flatten_fn(node)
        steps: Sequence[Hashable] = range(len(children))
        if functions.flatten_with_keys_fn is not None:
            steps = [_step_of(key) for key, _ in functions.flatten_with_keys_fn(node)[0]]
        return NodeParts(children, steps, _Registered(functions.unflatten_fn, context), [context])


class _Registered(NamedTuple):
    """Rebuilds a node with the function and the context that torch's registry gave."""

    build: Callable[[Iterable[Tree], Any], Tree]
    context: Any

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        return self.build(list(children), self.context)

    def __hash__(self) -> int:  # a context may be a list
        return hash(self.build)


def _step_of(key: object) -> Hashable:
    if isinstance(key, private.pytree.GetAttrKey):
        return Attribute(key.name)
    return key.idx if isinstance(key, private.pytree.SequenceKey) else getattr(key, "key", key)
