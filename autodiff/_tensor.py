"""`Tensor`: an array of any library, and the node that made it."""

import copyreg
import numbers
from typing import Any, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt

from gradbridge.adapters._arrays import capsules, dtypes, unknown
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.kernels import Guard
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._call_site import called_by_user
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.graph import Leaf, Node, clock
from gradbridge.autodiff._methods import ArrayMethods
from gradbridge.autodiff._modes import MODES

SCALARS = frozenset({bool, int, float, complex, type(None)})


class Tensor(ArrayMethods):
    """An array of any library, whose operations are recorded for backward.

    Make one with `gb.tensor`. It has the operators and methods of an ndarray, and works with
    NumPy's functions and `gb.xp`. It can be written as its library's arrays can, though a leaf only
    under `gb.no_grad()`. A leaf can be pickled and deep-copied, which gives a new leaf.

    While a Tensor is recording, `np.asarray`, DLPack and `float()` raise, because each would drop
    its gradient. `float()` is among them because `math.exp` calls it. To log a loss, use `item()`
    or a format such as `f"{loss:.3f}"`.
    """

    __slots__ = (
        "__weakref__", "_adapter", "_alias", "_argument", "_created_at", "_data", "_guards",
        "_is_leaf", "_known_node", "_source",
    )  # fmt: skip

    def __init__(
        self,
        data: Array,
        adapter: Adapter = None,  # type: ignore[assignment]
        node: Node | None = None,
        guards: tuple[Guard, ...] = (),
    ) -> None:
        if adapter is None:
            raise BridgeTypeError("Tensor is not called directly. Make one with gb.tensor(array).")
        self._data, self._adapter, self._known_node = data, adapter, node
        # Checks that the owner of shared memory has not written to it. See also `BORROWED`.
        self._guards = guards
        self._source: Any = None  # a `Stored` or a `Recipe`: how "balanced" would keep the value
        self._alias: Any = None  # an `Alias`, once its memory has views or has been written
        self._created_at = clock()  # a checkpointed function may not write to an older Tensor
        self._is_leaf = False  # false for a snapshot of a leaf, though that has the same node
        self._argument: Any = None  # for an argument of a call: its `CallArguments` and position

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` consults this, so a scalar is a number to `np.isscalar` and `numbers`."""
        if type(data := self._data) is np.ndarray or not isinstance(data, np.generic):
            return Tensor
        return _SCALAR_CLASSES[dtypes.KIND[NUMPY.dtype_of(data)]]

    @property
    def _node(self) -> Node | None:
        """The node of the present values, or None if the Tensor is not tracked.

        A write clears `_known_node` in every view of the memory, and this makes the new node on
        demand. Hot paths say `x._known_node or x._node`, which usually spares them the call.
        """
        if self._alias is None or self._alias.is_current:
            return self._known_node
        return self._alias.node_of(self)

    @_node.setter
    def _node(self, node: Node | None) -> None:
        self._known_node = node

    @property
    def data(self) -> Array:
        """The values, as a read-only array of the Tensor's library.

        Assigning an array of the same library, device and shape copies it in, in the Tensor's
        dtype, and leaves recorded graphs alone. Write `w.data = w.data - step`, since `-=` would
        write to the read-only array. The result of a recorded op cannot be given new data.
        """
        if self._node is not None and (peeked := MODES.get().peeked) is not None:
            peeked.append(self)
        return self._adapter.freeze(self._stable() if self._alias else self._checked())

    @data.setter
    def data(self, array: Array) -> None:
        if self._node is not None and not self._is_leaf:
            raise BridgeRuntimeError(
                "This Tensor is the result of recorded ops, so new data would not match its "
                "gradient. Assign to a leaf made by gb.tensor, or make a new Tensor."
            )
        self._data, self._guards = self._own_copy(array, "data"), ()
        self._source = self._alias = None

    @property
    def grad(self) -> Array:
        """A leaf's accumulated gradient, as an array like `data`, or None.

        Assign None to clear it. Only a `backward()` without torch's `inputs=` adds to it.
        """
        return self._node.grad if type(self._node) is Leaf else None

    @grad.setter
    def grad(self, array: Array) -> None:
        if type(self._node) is Leaf:
            self._node.grad = None if array is None else self._own_copy(array, "grad")
        elif array is not None:
            raise BridgeRuntimeError(
                "Only a leaf has a grad. Make one with gb.tensor(array, requires_grad=True)."
            )

    @property
    def requires_grad(self) -> bool:
        """Whether the Tensor is tracked. Set it on a leaf to freeze or unfreeze that."""
        return self._node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if bool(wanted) == self.requires_grad:
            return
        if self._node is not None and not self._is_leaf:
            raise BridgeRuntimeError("Only a leaf can be frozen. Use the Tensor's detach().")
        if (dtype := self._adapter.dtype_of(self._data)) not in dtypes.INEXACT:
            raise BridgeTypeError(
                f"An array of dtype {dtype} has no gradient. Cast it to a floating dtype first."
            )
        if self._alias is not None:
            self._data, self._guards, self._alias = self._stable(), self.detach()._guards, None
        self._node, self._source = Leaf(self._data, self._adapter) if wanted else None, None
        self._is_leaf = bool(wanted)

    def backward(self, grad: Array = None, *, retain_graph: bool = False) -> None:
        """Add the gradient to `.grad` of every leaf that this depends on, torch's included.

        Args:
            grad: The gradient with respect to this Tensor. A real scalar needs none.
            retain_graph: Keep what the graph saved, so that backward can run again.
        """
        self._backward(grad, retain_graph=retain_graph)

    def detach(self) -> "Tensor":
        """The same values, outside any graph."""
        result = self._snapshot()
        result._node = result._source = None
        return result

    def item(self) -> Any:
        """The one value as a Python number, which has no gradient."""
        return self._on_host().item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers, which have no gradient."""
        return self._on_host().tolist()

    def _checked(self) -> Array:
        """The raw array, after checking that nobody outside the tape has written to it."""
        for guard in self._guards:
            guard.check()
        return self._data

    def _stable(self) -> Array:
        """As `_checked`, for a caller that keeps the array: writable memory is copied first."""
        if self._guards is not BORROWED:
            return self._checked()
        alias = self._alias
        if alias is None:
            return self._adapter.copy_in_order(self._data)
        if not alias.is_current:
            alias.node_of(self)
        if alias.kept is None:
            alias.kept = self._adapter.copy_in_order(self._data)
        return alias.kept

    def _snapshot(self) -> "Tensor":
        """The present value and node, in a Tensor that no write to this one reaches."""
        if self._guards is BORROWED:
            return Tensor(self._stable(), self._adapter, self._node)
        result = Tensor(self._data, self._adapter, self._known_node or self._node, self._guards)
        result._source = self._source
        return result

    def _on_host(self) -> np.ndarray:
        return Move(self.data, NUMPY).array

    def _own_copy(self, array: Array, attribute: str) -> Array:
        """A copy of an array that is being assigned to `data` or `grad`, in this Tensor's dtype."""
        if type(array) is Tensor:
            array = array._checked()
        owner = owner_of(array)
        found, wanted = owner.dtype_of(array), self._adapter.dtype_of(self._data)
        expected = self._adapter.name, self._adapter.device_of(self._data), self.shape
        given = owner.name, owner.device_of(array), tuple(owner.shape_of(array))
        if given != expected or not dtypes.applies(wanted, found):
            raise BridgeValueError(
                "This Tensor's {} is a {} array on {} of shape {} and dtype {}, but was given a {} "
                "array on {} of shape {} and dtype {}. Convert it with gb.convert, or make a new "
                "Tensor.".format(attribute, *expected, wanted, *given, found)
            )
        return Move(array, owner, None, wanted, unshared="an assignment", quiet=True).array

    # Conversions to plain values. Each would drop the gradient, so each refuses while recording.

    def _leaving(self, into: str, remedy: str = "detach()") -> Array:
        """The values, for a conversion `into` something else. Raises if that drops a gradient."""
        if self._node is not None and MODES.get().grad:
            by = f" by {name}" if (name := called_by_user()) else ""
            raise BridgeTypeError(
                f"A Tensor that is recording gradients was turned into {into}{by}, which would "
                "drop them. Decorate the function with gb.differentiable, which covers NumPy, "
                "SciPy and math. Other code needs a function of gb.xp, or a derivative from "
                f"gb.primitive. If no gradient is wanted, call {remedy} first."
            )
        return self.data

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        host = Move(self._leaving("a plain array"), NUMPY, copy=None if copy else copy).array
        host = NUMPY.freeze(host)
        if not copy and MODES.get().grad:
            host = self._exported(host)
        return np.asarray(host, dtype, copy=copy)

    def __dlpack__(
        self, *, stream: object = None, copy: bool | None = None, **options: object
    ) -> Any:
        data, adapter = self._leaving("a DLPack capsule"), self._adapter
        options = {key: each for key, each in options.items() if each is not None}
        # A stream of None is the legacy stream. Left out, torch would not synchronise at all.
        if copy is False:
            return adapter.to_dlpack(data).__dlpack__(stream=stream, copy=False, **options)
        # Consumers ignore the read-only flag, and not every library can export a copy itself.
        capsule = adapter.to_dlpack(adapter.clone(data)).__dlpack__(stream=stream, **options)
        capsules.mark_as_copied(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._adapter.to_dlpack(self._checked()).__dlpack_device__()

    @classmethod
    def __torch_function__(cls, function: object, *args: object, **kwargs: object) -> NoReturn:
        """Refuse torch's functions, whose own error would be "must be Tensor, not Tensor"."""
        raise BridgeTypeError(
            f"torch's {getattr(function, '__name__', 'function')} was given a gb.Tensor. Move that "
            "into torch with gb.AutodiffBridge, or with gb.convert if it needs no gradient."
        )

    def __float__(self) -> float:
        self._leaving("a Python float", "item() or detach()")
        return float(self.item())

    def __complex__(self) -> complex:
        self._leaving("a Python complex", "item() or detach()")
        return complex(self.item())

    def __int__(self) -> int:
        return decided("int", (self,), {}, int(self.item()))

    def __index__(self) -> int:
        return self._on_host().__index__()

    def __bool__(self) -> bool:
        return decided("bool", (self,), {}, bool(self._on_host()))

    def __copy__(self) -> "Tensor":
        return self._snapshot()

    def __deepcopy__(self, memo: object) -> "Tensor":
        """A leaf's copy is a new leaf, as in torch. Any other copy passes its gradient on."""
        if not self._is_leaf:
            return self.__copy__()
        return _restore(self._checked(), True, self.grad)

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._checked() if self._is_leaf else self._leaving("a pickle")
        state = data, self._is_leaf, self.grad if self._is_leaf else None
        if self.__class__ is not Tensor:  # pickle holds `__newobj__` to the object's `__class__`
            return _restore, state
        return copyreg.__newobj__, (Tensor,), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[Any, bool, Any]) -> None:
        restored = _restore(*state)
        Tensor.__init__(self, restored._data, restored._adapter, restored._node)
        self._is_leaf = restored._is_leaf

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        tracked = ", requires_grad=True" if self.requires_grad else ""
        return f"Tensor({self._data!r}{tracked})".replace("\n", "\n" + " " * len("Tensor("))


def _scalar_class(kind: Any) -> type:
    return kind.register(type(f"{kind.__name__}Tensor", (Tensor,), {"__slots__": ()}))


# What `__class__` gives for a scalar Tensor, by its kind of dtype. These are never instantiated.
_SCALAR_CLASSES = {
    "bool": _scalar_class(numbers.Number),
    "integer": _scalar_class(numbers.Integral),
    "real": _scalar_class(numbers.Real),
    "complex": _scalar_class(numbers.Complex),
}

# What an op returns: a Tensor if it is given one, and else a plain array. A checker holds code to
# the methods of Tensor, and still lets the result pass for any library's array.
Result: TypeAlias = Tensor | Array


def _restore(data: Array, requires_grad: bool, grad: Array) -> Tensor:
    """Released pickles name this function, so it keeps its name, place and arguments."""
    restored = tensor(data, requires_grad=requires_grad)
    restored.grad = grad
    return restored


class _Unwatched:
    """The guard of `BORROWED`, which has nothing to check."""

    def check(self) -> None:
        pass


# The guards of memory that can change unnoticed: a caller's NumPy array, or memory that the tape
# writes in place. Whoever keeps such values must copy them, as `Tensor._stable` does.
BORROWED: tuple[Guard, ...] = (_Unwatched(),)


def borrow(array: Array, adapter: Adapter) -> Tensor:
    """An untracked Tensor over someone else's array, for the length of one call."""
    data = adapter.values(array)
    adapter.dtype_of(data)  # refuses strings and objects
    if adapter.constant(array):
        return Tensor(data, adapter)
    guard = adapter.guard(data)
    return Tensor(data, adapter, None, BORROWED if guard is None else (guard,))


def data_of(array: object) -> Array:
    """A Tensor's raw array, without a check of its guards. Any other value is returned itself."""
    return array._data if type(array) is Tensor else array


def is_tracked(value: object) -> bool:
    """Whether this is a Tensor that has a node, whether or not recording is on."""
    return type(value) is Tensor and value._node is not None


def refuse_traced(array: Array, adapter: Adapter) -> None:
    if stand_in := adapter.traced(array):
        raise BridgeTypeError(
            f"This array is {stand_in}, so it cannot leave {adapter.name} with its derivative. "
            "Put the foreign code in a function, and call that through gb.wrap."
        )


def refuse_recording(array: Array, adapter: Adapter) -> None:
    """Raise if taking the array's values would drop a gradient of its own library."""
    refuse_traced(array, adapter)
    if adapter.recording(array):
        raise BridgeTypeError(
            f"This {adapter.name} array is recording gradients, which would be dropped here. Move "
            "it with gb.AutodiffBridge or gb.wrap to keep them. To let them go, call detach() or "
            "its library's equivalent."
        )


def tensor(array: Array, *, requires_grad: bool = False, copy: bool | None = True) -> Tensor:
    """A Tensor over an array of any library. Numbers and lists become NumPy arrays.

    Args:
        array: The values.
        requires_grad: Make it a leaf, whose `.grad` each `backward` adds to.
        copy: False shares the array's memory, which the caller must then leave unchanged. None
            shares only memory that cannot change unnoticed.

    Example:
        >>> w = gb.tensor([1.0, 2.0], requires_grad=True)
        >>> (w * w).sum().backward()
        >>> w.grad
        array([2., 4.])
    """
    if type(array) is Tensor:
        array = array._leaving("a new leaf")
    elif adapter_of(array) is None:
        unknown.refuse_recording(array)
        array, copy = np.array(array), False
    adapter = owner_of(array)
    refuse_recording(array, adapter)
    adapter.refuse_unmarked(array)
    result = borrow(array, adapter)
    if copy or (copy is None and result._guards is BORROWED):
        result = Tensor(Move(result._data, adapter, copy=True, quiet=True).array, adapter)
    elif result._guards is BORROWED:
        result._guards = ()
    result.requires_grad = requires_grad
    return result
