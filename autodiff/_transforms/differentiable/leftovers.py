"""The Tensors that differentiable code leaves in its objects, such as a warm start or a history.

Once the derivative is taken they would only get in the way of the next call, and so become what
the plain call leaves. Until then backward may run code that reads them.
"""

import collections
import itertools
from collections.abc import Callable, Sequence

from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import reach
from gradbridge.autodiff._transforms.differentiable.buffers import Value
from gradbridge.autodiff._transforms.differentiable.values import is_scalar, over_numpy, plain
from gradbridge.autodiff._writes.scope import WriteScope


def make_plain(scope: WriteScope, still_needed: Callable[[Sequence[Tensor]], bool]) -> None:
    """Replace the Tensors of a finished call, unless someone else needs their gradient."""
    found = list(itertools.islice(reach.references(scope.holders.values()), reach.LOOKED_AT))
    scope.holders.clear()
    tensors = {id(x): x for x, _ in found if over_numpy(x) and x._born > scope.start}
    if not tensors or still_needed(list(tensors.values())):
        return
    sharers = collections.Counter(id(x._alias.memory) for x in tensors.values() if x._alias)
    values = {
        key: plain(x) if is_scalar(x) else x._checked().copy("K")
        for key, x in tensors.items()
        # A copy would miss the writes to the other views of its memory.
        if not x._alias or (sharers[id(x._alias.memory)] == 1 and x._alias.memory.adopted is None)
    }

    def value_of(each: Value) -> Value:
        return values.get(id(each), each)

    reach.replace(found, value_of)
