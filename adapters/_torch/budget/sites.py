"""The modules of a model whose calls a budget can take over, and how a step intercepts them."""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator

import torch
from torch import nn

from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._torch import private

Forward = Callable[..., object]
Arguments = tuple[tuple[object, ...], dict[str, object]]  # of a call: `args` and `kwargs`

_SHORTEST_CUT = 6  # children of an `nn.Sequential` that is run in segments


class CallSite:
    """A module, with what is known of it before it runs."""

    def __init__(self, path: str, module: nn.Module) -> None:
        self.path, self.module, self.members = path, module, list(module.modules())
        self.entry = private.entry_point(module)
        self.compiled = private.is_compiled(module)
        # Modules of one kind have the same class, and children of the same classes.
        self.kind: Hashable = type(module), *map(type, module.children())
        self.segments: list[nn.Sequential] = []  # the parts of a long `nn.Sequential`
        # A lazy module creates its weights in its first call.
        self.lazy = any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
        # FSDP's hooks on a submodule would gather and free its weights out of turn. TorchScript
        # keeps a module's state where no copy of its attributes reaches.
        scripted = any(isinstance(each, torch.jit.ScriptModule) for each in self.members)
        self.repeatable = not (self.lazy or scripted or any(map(_is_sharded, self.members[1:])))
        classes = list(dict.fromkeys(map(type, self.members)))
        patched = [x for x in self.members if "forward" in vars(x) and not private.is_compiled(x)]
        # Where a walk of the outer state starts. It follows the globals of an installed package
        # only if its first root is from that package.
        self.code = [*classes, *(each.forward for each in patched)]
        self.package_root = _package_root(classes)
        self.snapshot: Snapshot | None = None  # of the outer state, kept for the next call to reuse

    def run_segments(self, input: object) -> object:  # `nn.Sequential`'s name for the argument
        for segment in self.segments:
            input = segment.forward(input)
        return input


def _package_root(classes: list[type]) -> object:
    """The `forward` of the outermost class that is not torch's."""
    forwards = (vars(x).get("forward") for x in classes if not x.__module__.startswith("torch."))
    return next(filter(None, forwards), None)


def _is_sharded(module: nn.Module) -> bool:
    return any(x.__module__.startswith("torch.distributed.fsdp") for x in type(module).__mro__)


def sites_of(model: nn.Module, forward: Forward) -> list[CallSite]:
    """The site of the model, and then of each submodule that is not inside a compiled one."""
    return list(_walk("", model, forward, set()))


def _walk(path: str, module: nn.Module, forward: Forward, seen: set[int]) -> Iterator[CallSite]:
    if id(module) in seen:
        return
    seen.add(id(module))
    yield (site := CallSite(path, module))
    if site.compiled:
        return
    if getattr(forward, "__func__", None) is nn.Sequential.forward:
        for start, stop in itertools.pairwise(_cuts(children := list(module))):
            site.segments.append(segment := nn.Sequential(*children[start:stop]))
            yield CallSite(f"{path}[{start}:{stop}]", segment)
    for name, child in module.named_children():
        yield from _walk(f"{path}.{name}".lstrip("."), child, child.forward, seen)


def _cuts(children: list[nn.Module]) -> list[int]:
    """Where to cut a long chain of layers, of which no single one is worth running again."""
    if len(children) < _SHORTEST_CUT:
        return []
    cuts, length = [0], math.isqrt(len(children) - 1) + 1
    for index, child in enumerate(children):
        # A segment that began in place would overwrite its own input.
        if index - cuts[-1] >= length and not getattr(child, "inplace", False):
            cuts.append(index)
    return [*cuts, len(children)]


# Makes a call. It gets the site, the number of earlier calls of that site in this step, the
# module's own forward and the arguments.
Handler = Callable[[CallSite, int, Forward, Arguments], object]


class CallInterceptor:
    """Hands the calls of some sites to a handler, for the length of one forward."""

    def __init__(self, handler: Handler) -> None:
        self._handler: Handler | None = handler
        self._counts: collections.Counter[CallSite] = collections.Counter()
        self._place = threading.get_ident(), private.current_graph_task_id()

    def start(self, sites: Iterable[CallSite], undo: Undo) -> None:
        undo.append(self._end)
        for site in sites:
            attributes, entry = vars(site.module), site.entry
            own = forward = getattr(site.module, entry)
            if site.segments:
                forward = site.run_segments
            if entry in attributes:
                undo.append(functools.partial(attributes.__setitem__, entry, own))
            else:
                undo.append(functools.partial(attributes.pop, entry, None))
            attributes[entry] = stand_in = functools.partial(self._call, site, forward)
            vars(stand_in)["__wrapped__"] = own  # for code that reads the signature

    def _end(self) -> None:
        self._handler = None  # a rerun still calls the stand-ins, from its copy of the attributes

    def _call(self, site: CallSite, forward: Forward, /, *args: object, **kwargs: object) -> object:
        if (
            torch.compiler.is_compiling()
            or self._handler is None
            or not torch.is_grad_enabled()
            or private.transforming()
            or self._place != (threading.get_ident(), private.current_graph_task_id())
        ):
            return forward(*args, **kwargs)
        self._counts[site] += 1
        return self._handler(site, self._counts[site] - 1, forward, (args, kwargs))
