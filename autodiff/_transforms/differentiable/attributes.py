"""Reading, assigning and deleting attributes, with properties and descriptors followed."""

import contextlib
import functools
import weakref
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _cupy
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import (
    array_methods,
    boundary,
    instances,
    packages,
    stores,
    subclasses,
)
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    STAND_INS,
    callee,
)
from gradbridge.autodiff._transforms.differentiable.classes import (
    BUILT_IN,
    MISSING,
    bind,
    invoke,
    is_followed,
    lookup,
)
from gradbridge.autodiff._transforms.differentiable.destinations import destination
from gradbridge.autodiff._transforms.differentiable.session import BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.values import (
    PYTHON_NUMBERS,
    is_array,
    over_numpy,
    plain,
    referent,
    type_of,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, read

# Reading an attribute of these classes runs no user code.
_WITHOUT_CODE = BUILT_IN | {ModuleType, FunctionType, np.dtype, np.ufunc}
# These methods give no number that could have a gradient.
_WITHOUT_NUMBERS = {
    f"__{x}__"
    for x in ("repr", "str", "format", "hash", "len", "bool", "eq", "ne", "init_subclass")
}
# Class attributes of these kinds run no code of the user's when they are read.
_INERT = BUILT_IN | {FunctionType, MemberDescriptorType, np.ndarray, staticmethod, type}
_RAW_MEMORY = frozenset({"data", "ctypes", "__array_interface__", "__array_struct__"})
# A Tensor's attributes that mean what NumPy's do, or that NumPy lacks.
_AS_IN_NUMPY = frozenset(
    x for x in dir(Tensor) if x[0] != "_" and x not in ("data", "flags", "flat")
)
# For these attributes, a buffer answers as its Tensor.
_OF_BUFFERS = _RAW_MEMORY | (_AS_IN_NUMPY - {*dir(np.ndarray)})  # such as `detach`
_ONLY_OF_ARRAYS = frozenset(dir(np.ndarray)) - {*dir(float), *dir(complex)}


def attribute(owner: Value, name: str) -> Value:
    """`owner.name`."""
    kind = type(owner)
    if kind is np.ndarray:  # its views are found by their memory, and its methods when called
        return getattr(owner, name) if name not in _OF_BUFFERS else _of_buffer(owner, name)
    if kind in _WITHOUT_CODE:
        return getattr(owner, name)
    if kind is Tensor:
        return _of_tensor(owner, name)
    try:
        getter: Function = kind.__getattribute__
        if getter is object.__getattribute__ and type(lookup(kind, name)) in _INERT:
            return getter(owner, name)
        if type(getter) is FunctionType:
            return callee(getter)(owner, name)
        return _default_get(owner, name)
    except AttributeError:
        if lookup(kind, "__getattr__") is None:
            raise
    return invoke(owner, "__getattr__", name)


def _of_buffer(array: np.ndarray, name: str) -> Value:
    tensor = read(array)
    return getattr(array, name) if tensor is array else _of_tensor(tensor, name)


def _of_tensor(tensor: Tensor, name: str) -> Value:
    if id(tensor) in PYTHON_NUMBERS and name in _ONLY_OF_ARRAYS:
        return getattr(plain(tensor), name)  # raises
    if name in _cupy.ATTRIBUTES and _cupy.belongs(tensor._data):
        return _cupy.ATTRIBUTES[name](tensor)
    if name in _AS_IN_NUMPY or not over_numpy(tensor):
        return getattr(tensor, name)
    return type_of(tensor) if name == "__class__" else array_methods.numpy_attribute(tensor, name)


def _default_get(owner: Value, name: str) -> Value:
    """What `__getattribute__` does for a class that does not define it."""
    kind = type(owner)
    if kind is super:
        return _inherited(owner, name)
    if kind in weakref.ProxyTypes:
        return attribute(referent(owner), name)
    found = lookup(kind, name, MISSING)
    if issubclass(kind, type):
        own = lookup(owner, name, MISSING)
        if own is not MISSING and not _is_data_descriptor(found):
            return bind(own, None, owner)
    elif found is not MISSING and kind.__dictoffset__ and not _is_data_descriptor(found):
        with contextlib.suppress(KeyError, TypeError):  # a compiled proxy may refuse
            return object.__getattribute__(owner, "__dict__")[name]
    if found is MISSING or type(found) is GetSetDescriptorType:
        if CLAIMS and found is not MISSING:
            if found.__objclass__ is np.ndarray and name in _RAW_MEMORY:
                return _of_buffer(subclasses.base_view(owner), name)
            module = found.__objclass__.__module__
            if kind is np.nditer or module == "_ctypes" or packages.is_user_module(module):
                return _compiled_property(found, owner)
        compiled = next(x for x in kind.__mro__ if not is_followed(x.__getattribute__))
        return compiled.__getattribute__(owner, name)  # type: ignore[call-arg]
    return bind(found, owner, kind)


def _compiled_property(descriptor: Value, owner: object) -> Value:
    """Read the property, and refuse it if it may have computed its numbers from a buffer."""
    value = descriptor.__get__(owner)
    is_new_array = is_array(value) and value.dtype.kind in "fc" and read(value) is value
    if isinstance(value, float | complex) or (
        is_new_array and value is not descriptor.__get__(owner)
    ):
        boundary.check_no_buffer(descriptor, [owner])
    return value


def _is_data_descriptor(found: object) -> bool:
    found_type = type(found)
    if found_type is FunctionType or found is MISSING:
        return False
    return hasattr(found_type, "__get__") and (
        hasattr(found_type, "__set__") or hasattr(found_type, "__delete__")
    )


def _inherited(parent: object, name: str) -> Value:
    """`super().name`."""
    get = functools.partial(super.__getattribute__, parent)
    instance, kind = get("__self__"), get("__self_class__")
    bases = kind.__mro__ if kind is not None and name != "__class__" else (get("__thisclass__"),)
    for each in bases[bases.index(get("__thisclass__")) + 1 :]:
        if name in vars(each):
            return bind(vars(each)[name], None if instance is kind else instance, kind)
    return get(name)


def set_attribute(owner: object, name: str, value: object) -> None:
    """`owner.name = value`."""
    if type(owner) is Tensor or type(assign := type(owner).__setattr__) is not FunctionType:
        _default_set(owner, name, value, setattr)
    else:
        callee(assign)(owner, name, value)


def _default_set(owner: object, name: str, value: object, assign: Function) -> None:
    found = lookup(type(owner), name)
    if type(owner) is Tensor or getattr(found, "__objclass__", None) is np.ndarray:
        if name in ("flat", "real", "imag"):
            value = subclasses.as_elements(value, owner)
            owner = destination(subclasses.base_view(owner), value)
        (setattr if type(owner) is Tensor else assign)(owner, name, value)
    elif found is not None and is_followed(setter := lookup(type(found), "__set__")):
        callee(setter)(found, owner, value)
    elif isinstance(found, property) and found.fset is not None:
        callee(found.fset)(owner, value)
    else:
        assign(owner, name, value)
        if stores.may_hold_arrays(value):
            stores.note_attribute(owner, name)


def delete_attribute(owner: object, name: str) -> None:
    """`del owner.name`."""
    if type(delete := type(owner).__delattr__) is FunctionType:
        callee(delete)(owner, name)
    else:
        _default_delete(owner, name, delattr)


def _default_delete(owner: object, name: str, delete: Function) -> None:
    found = lookup(type(owner), name)
    if is_followed(deleter := lookup(type(found), "__delete__")):
        callee(deleter)(found, owner)
    elif isinstance(found, property) and found.fdel is not None:
        callee(found.fdel)(owner)
    else:
        delete(owner, name)


def _getattr(owner: object, name: str, /, *default: object) -> Value:
    try:
        return attribute(owner, name)
    except AttributeError:
        if not default:
            raise
    return default[0]


def _hasattr(owner: object, name: str, /) -> bool:
    if type(owner) is Tensor or (name in _RAW_MEMORY and is_array(owner)):
        return hasattr(plain(owner), name)
    return _getattr(owner, name, MISSING) is not MISSING


def _for_default_method(method: BoundMethod) -> Function | None:
    """For the methods of `object` and `type`, as reached by `super().__setattr__(...)`."""
    owner = method.__self__

    def raw(_: object, *args: object) -> Value:
        return method(*args)

    match method.__name__:
        case "__getattribute__":
            return functools.partial(_default_get, owner)
        case "__setattr__":
            return lambda name, value: _default_set(owner, name, value, raw)
        case "__delattr__":
            return lambda name: _default_delete(owner, name, raw)
        case "__call__" if isinstance(owner, type):
            return functools.partial(instances.construct, owner)
        case "__call__" if type(owner) in (FunctionType, MethodType):
            return callee(owner)
    # What every object inherits only looks at its identity, or lists its parts.
    inherited = (vars(each).get(method.__name__) for each in (object, type))
    is_inherited = getattr(method, "__objclass__", None) in (object, type) or any(
        each is not None and each is lookup(type(owner), method.__name__) for each in inherited
    )
    if method.__name__ == "__new__":
        return method if owner.__module__ == "builtins" and owner is not memoryview else None
    return method if is_inherited or method.__name__ in _WITHOUT_NUMBERS else None


def _for_property_method(method: BoundMethod) -> Function:
    owner = method.__self__
    if method.__name__ == "__get__" and owner.fget is not None:
        return lambda instance, kind=None: (
            owner if instance is None else callee(owner.fget)(instance)
        )
    accessor = {"__set__": owner.fset, "__delete__": owner.fdel}.get(method.__name__)
    return method if accessor is None else callee(accessor)


BY_OWNER.update({object: _for_default_method, property: _for_property_method})
STAND_INS.update(
    {getattr: _getattr, hasattr: _hasattr, setattr: set_attribute, delattr: delete_attribute}
)
