"""The gradient of a foreign model's running statistics, from one call to the next.

JAX differentiates through them: a BatchNorm in eval mode depends on the batches that it has seen.
But torch's tools expect statistics without a graph, and a call that only updates them must not be
tied to the graph of the call before. So the buffers stay constants, and a tracked copy of each is
kept aside for a call whose output reads them. Its backward runs the earlier calls again.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract import autocast
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.models import ModelResult, State
from gradbridge.adapters._contract.types import Function, Tree
from gradbridge.adapters._torch import private, watch
from gradbridge.adapters._torch.parameters import is_inexact, versions
from gradbridge.adapters._torch.types import Context

# The most calls in a row whose arguments are kept although no output has read their statistics.
# Without a limit, a loop that never runs a backward would fill the memory.
_MOST_UNREAD = 64
_TOO_MANY_CALLS = (
    f"This call reads running statistics that over {_MOST_UNREAD} calls have given a gradient "
    "since the last backward, and those calls are not kept. Make them, or this one, under "
    "torch.no_grad()."
)
_COMPILED = (
    "This call reads running statistics that another has given a gradient since the last backward, "
    "and torch.compile cannot carry it from one call to the other. Run both calls uncompiled, or "
    "make either one under torch.no_grad()."
)

Cast = Callable[[torch.Tensor], torch.Tensor]  # to another dtype or device
BY_HANDLE: "weakref.WeakValueDictionary[int, TrackedStatistics]" = weakref.WeakValueDictionary()


class TrackedStatistics:
    """A module's statistics with their gradient, until a backward or an optimizer ends the step."""

    def __init__(self) -> None:
        # How a compiled graph finds this object. A tensor, so that one graph serves many modules.
        self.handle = torch.tensor(id(self), device="cpu")
        self.clear()
        BY_HANDLE[id(self)] = self

    def clear(self) -> None:
        self._tracked: State = {}
        self._buffers: dict[str, tuple[torch.Tensor, list[int]]] = {}  # each with its version
        self._weights: watch.Weights | None = None
        self._unread = 0
        self._unkept: dict[str, str] = {}  # why the gradient of each of these was not kept

    def end_training_step(self) -> None:
        """Called by a backward, which makes the statistics constants unless it keeps its graph."""
        if not private.graph_task_keeps_graph():
            self.clear()

    def current(self, buffers: State) -> State:
        """The tracked copies of those buffers that nobody has set since the last call."""
        if self._weights is None or not torch.is_grad_enabled():
            return {}
        self._clear_if_stepped()
        return {k: x for k, x in self._tracked.items() if self._is_copy_of(k, buffers[k])}

    def follow(self, old: torch.Tensor, new: torch.Tensor, cast: Cast) -> None:
        """If `old` has a tracked copy, cast that too, and make it the copy of `new`."""
        for name, tracked in list(self._tracked.items()):
            # A cast under no_grad() cuts the gradient, as it does for any buffer.
            if self._is_copy_of(name, old) and (tracked := cast(tracked)).requires_grad:
                self._tracked[name], self._buffers[name] = tracked, (new, versions([new]))

    def _is_copy_of(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether the tracked copy of this name has the present values of this very tensor."""
        buffer, version = self._buffers.get(name, (None, None))  # a thread may have cleared it
        return buffer is tensor and versions([tensor]) == version

    def refuse_unkept(self, read: Iterable[str]) -> None:
        """Raise if any of the statistics that a call has read has a gradient that was not kept.

        Backward would be too late: `torch.autograd.grad` runs only the nodes on its way.
        """
        for name in self._unkept.keys() & read:
            raise BridgeRuntimeError(self._unkept[name])

    def record_compiled(
        self, read: Collection[str], updated: Collection[str], is_tracked: bool
    ) -> None:
        """Check and note a compiled call, which can neither use a tracked copy nor make one.

        The buffers' versions tell nothing here, since compiled code counts its writes beforehand.
        """
        if private.current_graph_task_id() != -1:  # backward is running that code again
            return
        self._clear_if_stepped()
        self.refuse_unkept(read)
        if not self._tracked.keys().isdisjoint(read):
            raise BridgeRuntimeError(_COMPILED)
        # An update starts from the old values, so it also has a gradient if they have.
        self._give_up([x for x in updated if is_tracked or x in self._tracked], _COMPILED)

    def _give_up(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self._unkept[name] = reason
            self._tracked.pop(name, None)
            self._buffers.pop(name, None)

    def _clear_if_stepped(self) -> None:
        try:
            if self._weights is not None:
                self._weights.check()
        except BridgeRuntimeError:  # an optimizer has stepped
            self.clear()

    def record(
        self, call: Function, arguments: Tree, result: ModelResult, buffers: State, earlier: State
    ) -> None:
        """Note that `call(*arguments)` gives this result, whose statistics `buffers` now hold.

        `earlier` is what `current` gave before the call. The arguments include it.
        """
        out, new, read = result.out, result.statistics, result.read
        names = [k for k in new if is_inexact(buffers[k]) and not buffers[k].requires_grad]
        if not (private.transforming() or earlier):
            names = [name for name in names if new[name].requires_grad]
        if not names or private.current_graph_task_id() != -1:  # or backward is running it again
            return
        leaves, structure = trees.flatten(arguments, refused=None)
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if private.transforming():  # no backward frees a graph there, so the call's own serves
            tracked = {name: new[name] for name in names}
        elif self._unread >= _MOST_UNREAD:
            tracked = {}
            self._give_up(names, _TOO_MANY_CALLS)
        else:

            def rerun(*given: torch.Tensor) -> list[torch.Tensor]:
                rest = iter(given)
                replaced = [next(rest) if isinstance(x, torch.Tensor) else x for x in leaves]
                statistics = ModelResult(*call(*structure.unflatten(replaced))).statistics
                return [statistics[name] for name in names]

            values = [buffers[name] for name in names]
            found = _EarlierCall.apply(rerun, values, self._end_of_step(), *tensors)
            tracked = dict(zip(names, found, strict=True))
        outputs = trees.flatten((out, new), refused=None)[0]
        for node in {x.grad_fn for x in outputs if isinstance(x, torch.Tensor)} - {None}:
            node.register_prehook(self._end_of_step())
        self._tracked |= tracked
        self._buffers |= {name: (buffers[name], versions([buffers[name]])) for name in tracked}
        self._weights, self._unread = watch.Weights(tensors), 0 if read else self._unread + 1

    def _end_of_step(self) -> Callable[..., None]:
        return functools.partial(_end_step, weakref.ref(self))


def with_tracked_copies(cast: Cast) -> Cast:
    """A cast that also casts the tracked copy of any module's buffer that it replaces."""

    def cast_both(tensor: torch.Tensor) -> torch.Tensor:
        if (new := cast(tensor)) is not tensor:
            for reference in BY_HANDLE.valuerefs():  # a list, which other threads cannot change
                if (statistics := reference()) is not None:
                    statistics.follow(tensor, new, cast)
        return new

    return cast_both


def _end_step(statistics: "weakref.ref[TrackedStatistics]", *_: object) -> None:
    if (found := statistics()) is not None:
        found.end_training_step()


class _EarlierCall(torch.autograd.Function):
    """Gives `values` the gradient of `rerun(*tensors)`.

    It keeps the tensors itself, so any number of backwards may pass through it.
    """

    @staticmethod
    def forward(
        ctx: Context,
        rerun: Function,
        values: Sequence[torch.Tensor],
        on_backward: Callable[[], None],
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.rerun, ctx.on_backward, ctx.autocast = rerun, on_backward, autocast.current()
        ctx.tensors, ctx.versions, ctx.weights = tensors, versions(tensors), watch.Weights(tensors)
        return tuple(each.clone() for each in values)

    @staticmethod
    @private.never_compiled
    def backward(ctx: Context, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.on_backward()
        ctx.weights.check()
        if versions(ctx.tensors) != ctx.versions:
            raise BridgeRuntimeError(
                "This gradient flows through running statistics to an earlier call, one of whose "
                "arguments has been changed in place since. Pass that call a clone(), or make it "
                "under torch.no_grad()."
            )
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad(), autocast.entered(ctx.autocast):
            given = [x.view_as(x) if x.requires_grad else x for x in ctx.tensors]
            pairs = zip(ctx.rerun(*given), grads, strict=True)
            used = [
                (x, grad.to(x.dtype)) for x, grad in pairs if grad is not None and x.requires_grad
            ]
        found: Sequence[torch.Tensor | None] = ()
        if used:
            roots, seeds = zip(*used, strict=True)
            wanted = [x for x in given if x.requires_grad]
            found = private.gradients(roots, seeds, wanted, is_recorded, is_recorded)
        rest = iter(found)
        return None, None, None, *(next(rest, None) if x.requires_grad else None for x in given)
