"""JAX as the guest of `wrap`: how a JAX function is differentiated."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradbridge.adapters._arrays.dtypes import numpy_name
from gradbridge.adapters._arrays.objects import SCALARS
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.skeletons import BARE, Skeleton
from gradbridge.adapters._calls.steps import Step
from gradbridge.adapters._calls.types import (
    Flat,
    Pullback,
    Spec,
    StaticArguments,
    Traits,
    with_replaced,
)
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.blocks import NOTHING, Block, Undo
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._jax import compiled, private

_WIDE = frozenset({"float64", "complex128"})


def conjugated(array: jax.Array) -> jax.Array:
    """JAX's complex gradients are the conjugates of torch's."""
    return jnp.conj(array) if jnp.iscomplexobj(array) else array


def _sharded_like(array: jax.Array, like: Any) -> jax.Array:
    """Along an explicit mesh axis, the sharding is part of the type that a cotangent must have."""
    if not like.sharding.mesh.explicit_axes or jax.typeof(array).sharding == like.sharding:
        return array
    return jax.sharding.reshard(array, like.sharding)


def _enable_x64(undo: Undo) -> None:
    """As `with jax.enable_x64(True)` does, which a Ctrl-C could leave switched on."""
    setting = jax.enable_x64
    undo.append(functools.partial(setting.set_local, setting.get_local()))
    setting.set_local(True)


class JaxGuest(Guest):
    def vjp(
        self, fn: Flat, inputs: Sequence[jax.Array], wrt: Sequence[int]
    ) -> tuple[list[jax.Array], Pullback]:
        constants: list[int] = []

        def of_chosen(*chosen: jax.Array) -> list[jax.Array]:
            outputs = fn(*with_replaced(inputs, wrt, chosen))
            constants.extend(i for i, x in enumerate(outputs) if private.is_constant(x, chosen[0]))
            return outputs

        outputs, pullback = jax.vjp(of_chosen, *(inputs[i] for i in wrt))
        residuals, structure = jax.tree.flatten(pullback)
        types = [jax.typeof(output).to_tangent_aval() for output in outputs]

        def pull(
            residuals: Sequence[Any], cotangents: Sequence[jax.Array], keep: bool
        ) -> list[jax.Array]:
            # A symbolic zero, since real ones would turn an unused infinite slope into NaN.
            given = [
                private.Zero(like)
                if each is None
                else _sharded_like(conjugated(self.fit(each, like)), like)
                for each, like in zip(cotangents, types, strict=True)
            ]
            return list(map(conjugated, structure.unflatten(residuals)(given)))

        return outputs, Pullback(pull, residuals, constants=constants)

    def jvp(
        self,
        fn: Flat,
        inputs: Sequence[jax.Array],
        wrt: Sequence[int],
        tangents: Sequence[jax.Array],
    ) -> list[jax.Array]:
        def native() -> list[jax.Array]:
            return jax.jvp(_partial(fn, inputs, wrt), [inputs[i] for i in wrt], list(tangents))[1]

        # A custom_vjp has no forward mode. JAX says so only when it comes to compile or run that.
        staged = any(private.concrete_value(each) is None for each in inputs)
        with contextlib.suppress(TypeError):  # any other cause will raise again below
            if not (staged and private.lacks_forward_mode(jax.make_jaxpr(native)())):
                return native()
        return super().jvp(fn, inputs, wrt, tangents)

    def checked(
        self, results: list[jax.Array], check: Callable[..., None], groups: list[list[jax.Array]]
    ) -> list[jax.Array]:
        if all(private.concrete_value(x) is not None for group in groups for x in group):
            return super().checked(results, check, groups)

        def zero(groups: list[list[jax.Array]]) -> np.ndarray:
            check(*jax.tree.map(np.asarray, groups))
            return np.zeros((), np.float32)

        # The results wait for the check, so that its error reaches whoever reads them.
        blank, given = jax.ShapeDtypeStruct((), np.float32), jax.lax.stop_gradient(groups)
        passed = jax.pure_callback(zero, blank, given, vmap_method="sequential")
        return [each + passed.astype(each.dtype) for each in results]

    def spec_of(self, array: jax.Array) -> Spec:
        return Spec(array.shape, self.dtype_of(array))

    def constant(self, values: np.ndarray, like: jax.Array) -> jax.Array:
        return jnp.asarray(values, like.dtype)

    def vmap(
        self, fn: Flat, inputs: Sequence[jax.Array], batched: Sequence[bool]
    ) -> list[jax.Array]:
        try:
            return jax.vmap(fn, [0 if flag else None for flag in batched])(*inputs)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it looks at the values
            pass
        return super().vmap(fn, inputs, batched)

    def values(self, array: jax.Array) -> jax.Array:
        return private.concrete_value(array)

    def precision(self, call: Call) -> AbstractContextManager[Any]:
        if call.function.dtype is None and call.arguments is BARE:
            wide = not _WIDE.isdisjoint(call.dtypes)
        else:
            leaves = call.arguments.leaves
            leaves = () if SCALARS.issuperset(map(type, leaves)) else leaves
            others = [numpy_name(x.dtype) for x in leaves if x is not None and self.owns(x)]
            dtypes = map(call.wanted, set(call.dtypes))
            wide = not _WIDE.isdisjoint([call.function.dtype, *dtypes, *others])
        return Block(_enable_x64) if wide else NOTHING

    settings = precision

    def static_arguments(self, fn: Callable[..., Any]) -> StaticArguments | None:
        found = private.static_arguments(fn)
        return None if found is None else StaticArguments(*found)

    def borrower(self, call: Call) -> Adapter | None:
        if not call.function.compiled:
            return None
        # A jitted function takes NumPy views at a fraction of the cost of making JAX arrays.
        plain = call.function.device is None and jax.config.jax_default_device is None
        return NUMPY if plain and self._only_on_host else self.adapter

    @functools.cached_property
    def _only_on_host(self) -> bool:
        return self.adapter.default_device() == "cpu"

    def launch_compiled(
        self, call: Call, step: Step, inputs: Sequence[jax.Array], wrt: Sequence[int]
    ) -> tuple[list[jax.Array], Pullback | None, Skeleton]:
        return compiled.launch(self, call, step, inputs, wrt)

    def try_out(
        self, trial: Flat, specs: Sequence[Spec], inputs: Sequence[jax.Array] | None
    ) -> tuple[list[jax.Array], Traits]:
        blanks = [jax.ShapeDtypeStruct(x.shape, self.adapter.native_dtype(x.dtype)) for x in specs]
        try:
            return jax.eval_shape(lambda *arrays: trial(*arrays), *blanks), Traits(abstract=True)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it looks at the values
            pass
        return super().try_out(trial, specs, inputs)


def _partial(fn: Flat, inputs: Sequence[jax.Array], wrt: Sequence[int]) -> Flat:
    return lambda *chosen: fn(*with_replaced(inputs, wrt, chosen))
