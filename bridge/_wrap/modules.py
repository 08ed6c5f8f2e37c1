"""`wrap_module`: a torch module, as a pure function of any other library."""

from typing import Any

from gradbridge._convert import convert
from gradbridge._wrap import dispatch
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.backend import Backend, as_backend
from gradbridge.adapters._contract.types import Array, Tree
from gradbridge.adapters._steps.calls import WrappedFunction


def wrap_module(module: Any, host: Backend | str = "jax") -> tuple[Any, Any, Any]:
    """A torch module as a pure function, with its parameters and buffers as the host's arrays.

    Returns `apply, params, buffers`; the last two are dicts keyed by torch's names.
    `apply(params, buffers, *args, key=None, **kwargs)` returns the module's output and its new
    buffers. It works on a private copy of the module, in the train or eval mode that it has now,
    and draws any random numbers from `key`: a JAX key, or an integer.
    """
    backend = as_backend(host)
    guest = dispatch.guest_of(registry.named("torch"))
    forward, params, buffers = guest.take_apart(module)
    function = WrappedFunction(forward, guest, keyed=True)

    def apply(params: Tree, buffers: Tree, /, *args: Any, key: Array = None, **kwargs: Any) -> Any:
        out, updated = dispatch.call(function, (params, buffers, *args), kwargs, key)
        return out, {name: dispatch.detached(each) for name, each in updated.items()}

    return apply, convert(params, backend, copy=True), convert(buffers, backend, copy=True)
