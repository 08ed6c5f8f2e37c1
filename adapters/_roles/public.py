"""The guest and host roles of `wrap`, as the author of an adapter sees them.

Complex gradients follow torch's convention: that of `abs(z)**2` at `1+2j` is `2+4j`.
"""

import abc
import functools
from collections.abc import Callable, Sequence

import numpy as np

from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.precision import Stage
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.adapters._roles.guest import VjpGuest
from gradbridge.adapters._roles.host import AttachingHost
from gradbridge.adapters._roles.namespace import NumPyNamespace
from gradbridge.adapters._roles.types import LinearMap, PartialShape
from gradbridge.adapters._steps.roles import Guest, Host


class GuestAdapter(Adapter):
    """The adapter of a library that differentiates its own functions. Supply three methods.

    Every host can then call a function of the library. A batch is a loop over its examples.
    Higher orders and forward mode are refused, unless `higher_order` is set.
    """

    higher_order = False  # `vjp` differentiates a function that calls `vjp` and its pullback

    @functools.cached_property
    def xp(self) -> Namespace:
        """The library's array API namespace. Without one, NumPy computes the tape's ops."""
        return NumPyNamespace(self)

    @functools.cached_property
    def computes_in_numpy(self) -> bool:  # type: ignore[override]
        return isinstance(self.xp, NumPyNamespace)

    @abc.abstractmethod
    def vjp(
        self, fn: Callable[..., list[Array]], primals: Sequence[Array]
    ) -> tuple[Sequence[Array], LinearMap]:
        """`fn(*primals)`, and its pullback.

        Args:
            fn: It returns a list of floating arrays, which may be empty.
            primals: The floating arrays to differentiate for. No two are the same object, and `fn`
                closes over none of them.

        Returns:
            The outputs, and a function from a cotangent for each output to a gradient for each
            primal. An unused output's cotangent is None, and a gradient may be None for zero. The
            pullback may be called many times. If it calls `fn` again, the outputs are compared.
        """

    @abc.abstractmethod
    def traced(self, array: Array) -> str | None:
        """What to call the array if the library is differentiating or tracing it, else None."""

    @abc.abstractmethod
    def detach(self, array: Array) -> Array:
        """The same values, cut off from the library's differentiation."""

    # The library must differentiate the next three.

    def snapshot(self, array: Array) -> Array:
        """The array as it is now, such that a write to either one leaves the other alone."""
        return array if self.immutable else self.clone(array)

    def stack(self, arrays: Sequence[Array]) -> Array:
        """The arrays along a new first axis."""
        return self.xp.stack(arrays)

    def move_natively(self, array: Array, device: str, dtype: str) -> Array:
        """The array on a device and in a dtype, either of which it may have already."""
        if dtype != self.dtype_of(array):
            array = self.xp.astype(array, self.native_dtype(dtype))
        return array if device == self.device_of(array) else self.to_device(array, device)

    def guest(self) -> Guest:
        return VjpGuest(self)


class HostAdapter(GuestAdapter):
    """The adapter of a library that also takes a custom gradient. Supply `attach` as well.

    The library can then differentiate a function of every guest, to any order.
    """

    @abc.abstractmethod
    def attach(
        self, inputs: list[Array], outputs: list[Array], vjp: LinearMap, jvp: LinearMap
    ) -> Sequence[Array]:
        """`outputs`, as if an op with these derivatives had computed them from `inputs`.

        Args:
            inputs: The floating arrays that need a gradient.
            outputs: Floating arrays, whose values are already computed.
            vjp: From a cotangent or None for each output, to a gradient or None for each input.
            jvp: From a tangent or None for each input, to a tangent for each output. Only a
                library with a forward mode of its own needs it.
        """

    def needs_gradient(self, array: Array) -> bool:
        """Whether a floating argument is differentiated. A quicker test may err towards True."""
        return self.traced(array) is not None

    def staging(self) -> bool:
        """Whether the library is building a program to run later. It must then have `callback`."""
        return False

    def callback(
        self,
        fn: Callable[..., list[np.ndarray]],
        inputs: Sequence[Array],
        outputs: Sequence[tuple[PartialShape, str]],
    ) -> Sequence[Array]:
        """Add an op to that program, which calls `fn` at every run, with and for NumPy arrays.

        `outputs` has the shape and the dtype of each result, with None for a size that varies.
        The forward runs only once if the program holds on to the very arrays that `fn` returns.
        """
        raise BridgeValueError(
            f"{self.name} is building a program, which cannot call a function of another library. "
            "Call the wrapped function outside it, or give the adapter a callback."
        )

    def scale_gradients(
        self, stage: Stage, arrays: Sequence[Array], *, native: bool
    ) -> list[Array]:
        """Even a native stage is a foreign step here, and the step scales its own pullback."""
        if native and self.staging():
            raise BridgeValueError(
                f"{self.name} is building a program, in which a scaled stage of {self.name} could "
                "lose the gradient of what it closes over. Leave scale_gradients off and scale "
                "the loss, or call the stage eagerly."
            )
        return stage(*arrays)

    def host(self) -> Host:
        return AttachingHost(self)
