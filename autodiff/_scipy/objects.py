"""A spline, a frozen distribution or a factorisation that was made of tracked values."""

from typing import Self

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.dispatch import call_rule
from gradbridge.autodiff._scipy.values import CopiedArray, Dense, SciPyObject, SciPyValue, StandIn


class TrackedObject(StandIn):
    """Stands in for an object of SciPy's: it holds a plain one, and Tensors for some attributes.

    It claims the plain object's class, so `isinstance` works. Its methods go to their rules, which
    get it as `self`, and so read the attributes of a tracked and a plain object in the same way.
    """

    def __init__(self, original: SciPyObject, constants: str = "", **tracked: object) -> None:
        """`tracked` has the tracked attributes. `constants` names those to copy from `original`."""
        vars(self).update(tracked, _original=original, _tracked=tracked, _shared=None)
        vars(self).update({name: getattr(original, name) for name in constants.split()})

    def _tensors(self) -> SciPyValue:
        return self._tracked

    def _plain(self) -> SciPyObject:
        if self._shared is not None:
            self._shared.refuse_if_written(self.__class__)
        return self._original

    def _built_on(self, array: Dense) -> Self:
        """Refuse any use after a write to `array`, which SciPy's object would have shared."""
        vars(self)["_shared"] = CopiedArray(array)
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> SciPyValue:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute, method = getattr(self._original, name), getattr(self.__class__, name, None)
        if not callable(method):
            what = f"The attribute {name} of a tracked {self.__class__.__name__}"
            raise unsupported(what, "Use the values that it was made of")
        return lambda *args, **kwargs: call_rule(method, (self, *args), kwargs, attribute)

    def __setattr__(self, name: str, value: object) -> None:
        raise BridgeTypeError(
            f"A {self.__class__.__name__} made of tracked values cannot be changed. Make a new "
            f"one with that {name}."
        )

    def __call__(self, *args: SciPyValue, **kwargs: SciPyValue) -> SciPyValue:
        return call_rule(self.__class__.__call__, (self, *args), kwargs, self._original)

    def __repr__(self) -> str:
        return f"<tracked {self._original!r}>"
