"""Python's operators, on buffers, on Tensors, on SciPy's objects and on objects of any class."""

import functools
import operator
from collections import deque
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _cupy, _scipy
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import (
    boundary,
    caches,
    keys,
    numpy_calls,
    overrides,
    stores,
    subclasses,
)
from gradbridge.autodiff._transforms.differentiable.calls import STAND_INS
from gradbridge.autodiff._transforms.differentiable.classes import (
    BUILT_IN,
    MISSING,
    invoke,
    iterated,
    lookup,
    proxied,
)
from gradbridge.autodiff._transforms.differentiable.destinations import (
    after_refresh,
    destination,
    note_private,
)
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.subclasses import as_array
from gradbridge.autodiff._transforms.differentiable.values import (
    ATOMS,
    NUMBERS,
    PYTHON_NUMBERS,
    holds_tensor,
    is_array,
    is_object_array,
    is_python_number,
    map_nested,
    mark_as_number,
    over_numpy,
    plain,
    read_all,
    rebinds,
    stacked,
    type_of,
    values_of,
)
from gradbridge.autodiff._writes.assign import open_for_writes
from gradbridge.autodiff._writes.buffers import CLAIMS, read


class _BinaryOperator(NamedTuple):
    name: str  # as in its special methods
    ufunc: np.ufunc
    reflected: str  # the special method of the right operand
    apply: Function


def _operator(name: str, ufunc: np.ufunc, reflected: str = "") -> _BinaryOperator:
    apply = getattr(operator, f"__{name}__", divmod)
    return _BinaryOperator(name, ufunc, f"__{reflected or 'r' + name}__", apply)


# By the names of their nodes in a syntax tree.
_ARITHMETIC = {
    "Add": _operator("add", np.add),
    "Sub": _operator("sub", np.subtract),
    "Mult": _operator("mul", np.multiply),
    "Div": _operator("truediv", np.divide),
    "FloorDiv": _operator("floordiv", np.floor_divide),
    "Mod": _operator("mod", np.remainder),
    "Pow": _operator("pow", np.power),
    "MatMult": _operator("matmul", np.matmul),
    "LShift": _operator("lshift", np.left_shift),
    "RShift": _operator("rshift", np.right_shift),
    "BitAnd": _operator("and", np.bitwise_and),
    "BitOr": _operator("or", np.bitwise_or),
    "BitXor": _operator("xor", np.bitwise_xor),
    "DivMod": _operator("divmod", np.divmod),
}
_COMPARISONS = {
    "Eq": _operator("eq", np.equal, "eq"),
    "NotEq": _operator("ne", np.not_equal, "ne"),
    "Lt": _operator("lt", np.less, "gt"),
    "LtE": _operator("le", np.less_equal, "ge"),
    "Gt": _operator("gt", np.greater, "lt"),
    "GtE": _operator("ge", np.greater_equal, "le"),
}
_UNARY = {"USub": "__neg__", "UAdd": "__pos__", "Invert": "__invert__", "Abs": "__abs__"}
# An operator's node, and whether the method is its "" plain, "r" reflected or "i" in-place form.
SPECIAL_METHODS = {
    **{f"__{x}{op.name}__": (node, x) for node, op in _ARITHMETIC.items() for x in ("", "r", "i")},
    **{f"__{op.name}__": (node, "") for node, op in _COMPARISONS.items()},
}
BY_UFUNC = {op.ufunc: op for op in (*_ARITHMETIC.values(), *_COMPARISONS.values())}
_OPERANDS = NUMBERS | {Tensor, np.ndarray}
# By a narrow dtype, the dtype that a Python float takes beside it.
_NARROW = {"float16": "float16", "float32": "float32", "complex64": "float32"}


def _binary(node: str) -> Function:
    """The hook for an operator. It is written out in full, because small-array loops live in it."""
    op = _ARITHMETIC[node]
    apply, subtracts = op.apply, node == "Sub"

    def binary(left: Value, right: Value) -> Value:
        first, second = type(left), type(right)
        if first in ATOMS and second in ATOMS:
            return apply(left, right)
        if first not in _OPERANDS or second not in _OPERANDS:
            return _on_objects(node, op, left, right)
        if first is np.ndarray or second is np.ndarray:
            if (first is np.ndarray and left.dtype.hasobject) or (
                second is np.ndarray and right.dtype.hasobject
            ):
                return _elementwise(node, left, right)
            if CLAIMS:
                left, right = read(left), read(right)
                first, second = type(left), type(right)
            if first is not Tensor and second is not Tensor:
                return note_private(apply(left, right))
        if PYTHON_NUMBERS and (id(left) in PYTHON_NUMBERS or id(right) in PYTHON_NUMBERS):
            result = _with_number(apply, left, right)
        elif first is Tensor:
            result = apply(left, right)
        else:  # the reflected method spares NumPy's search for an override
            result = getattr(right, op.reflected)(left)
        if subtracts:
            caches.note_difference(left, right, result)
        return result

    return binary


BINARY = {node: _binary(node) for node in _ARITHMETIC}


def _with_number(apply: Function, left: Value, right: object) -> Value:
    """One operand is a Tensor that stands for a Python number."""
    if not (is_python_number(left) and is_python_number(right)):
        return apply(_in_precision_of(left, right), _in_precision_of(right, left))
    if type(apply(plain(left), plain(right))) is complex:  # or Python's error is raised
        left = left + 0j
    return map_nested(mark_as_number, apply(left, right))


def _in_precision_of(value: Value, other: object) -> Value:
    """A Python number takes the precision of the array that it meets."""
    if id(value) in PYTHON_NUMBERS and (real := _NARROW.get(dtype_of(other))) is not None:
        return value.astype("complex64" if np.iscomplexobj(value) else real)
    return value


def _elementwise(node: str, left: object, right: object) -> Value:
    """NumPy's loop over an array of objects, with the operator of each element followed."""
    arrays = [numpy_calls.call(np.asarray, x, object) for x in (left, right)]
    if node == "MatMult":
        if CLAIMS:
            boundary.check_no_buffer(np.matmul, arrays)
        return arrays[0] @ arrays[1]
    return np.frompyfunc(BINARY[node], 2, 1)(*arrays)


def _on_objects(node: str, op: _BinaryOperator, left: object, right: object) -> Value:
    """An operator on any objects, by the same search for a special method that Python makes."""
    first, second = type_of(left), type_of(right)
    if first in (str, bytes) and node == "Mod":
        return left % values_of(right)
    if first in BUILT_IN and second in BUILT_IN:
        return op.apply(plain(left), plain(right))  # it joins or repeats sequences, or raises
    objects = [x for x in (left, right) if type(x) not in _OPERANDS and type(x) not in BUILT_IN]
    others = [x for x in objects if type(x) is not np.matrix]  # it defers to a sparse matrix
    if others and all(map(_scipy.belongs, others)):
        return _by_scipy(op.apply, left, right)
    if Tensor in (type(left), type(right)) and any(map(_cupy.is_sparse, objects)):
        return _cupy.operate(op.apply, left, right)
    tries = [(left, f"__{op.name}__", right)]
    if second is not first or node in _COMPARISONS:
        is_special = node in _COMPARISONS or lookup(second, op.reflected) is not lookup(
            first, op.reflected
        )
        goes_first = second is not first and issubclass(second, first) and is_special
        tries.insert(0 if goes_first else 1, (right, op.reflected, left))
    # Joining and repeating come after every arithmetic method.
    tries.sort(key=lambda each: _joins_or_repeats(lookup(type_of(each[0]), each[1])))
    for owner, name, other in tries:
        if (result := _try_method(owner, name, other)) is not NotImplemented:
            return result
    if node in ("Eq", "NotEq"):
        return (left is right) == (node == "Eq")
    raise TypeError(
        f"unsupported operand type(s) for {op.name}: {first.__name__!r} and {second.__name__!r}"
    )


def _by_scipy(apply: Function, left: object, right: object) -> Value:
    """An operator, one of whose operands is an object of SciPy's."""
    operands = subclasses.as_tensors((left, right))
    if any(isinstance(each, _scipy.StandIn) for each in operands):
        operands = tuple(map(subclasses.base_view, operands))  # the tape refuses an np.matrix
    result = _scipy.replacement(apply)(*operands)
    return subclasses.with_matrix_class(result, (left, right))


def _joins_or_repeats(method: Value) -> bool:
    is_compiled = getattr(method, "__objclass__", None) in (list, tuple, str, bytes, deque)
    return is_compiled and method.__name__ in ("__add__", "__mul__", "__rmul__", "__iadd__")


def _try_method(owner: object, name: str, other: object) -> Value:
    """`owner.name(other)`, followed, or NotImplemented if its class has no such method."""
    if owner is None or (method := lookup(type_of(owner), name)) is None:
        return NotImplemented
    if type(owner) is Tensor:
        if not is_python_number(owner):
            return array_operator(name, owner, other)
        if not isinstance(other, int | float | complex):
            return NotImplemented
        return array_operator(name, owner, other + 0)  # an enum, or another subclass of a number
    if method is object.__ne__:  # the opposite of `__eq__`, which it would call unfollowed
        equal = _try_method(owner, "__eq__", other)
        return equal if equal is NotImplemented else not proxied(equal)
    if type(other) is Tensor and getattr(method, "__objclass__", None) in (int, float, complex):
        return NotImplemented
    return invoke(owner, name, other)


def array_operator(name: str, array: Value, other: object, *modulus: None) -> Value:
    """What the special method of this name does in `np.ndarray`, and in NumPy's scalars."""
    node, form = SPECIAL_METHODS[name]
    op = _COMPARISONS.get(node) or _ARITHMETIC[node]
    if type(array) is Tensor and adapter_of(other) not in (None, NUMPY):  # it may be on a GPU
        return getattr(array, name)(other)
    if form != "r" and _defers_to(other, array, in_place=form == "i"):
        return NotImplemented
    operands = (other, array) if form == "r" else (array, other)
    if (
        subclasses.is_subclass_instance(array)
        or subclasses.is_subclass_instance(other)
        or overrides.is_overridden([other])
    ):
        is_numeric = node not in ("Eq", "NotEq") or type(other) not in (type(None), str)
        if is_numeric:
            return overrides.ufunc_call(op.ufunc, "__call__", *operands, *[array] * (form == "i"))
        return op.apply(plain(subclasses.base_view(array)), other)
    converted = stacked(read_all(as_array(other)))
    if type(converted) not in _OPERANDS:
        if type(converted) not in (list, tuple, range) and not is_array(array) and not array.ndim:
            return (
                NotImplemented
                if node not in _COMPARISONS or type(other) not in ATOMS
                else op.apply(plain(array), other)
            )
        converted = np.asarray(converted)
    if form == "i":
        return in_place(node, array, converted)
    operands = (converted, array) if form == "r" else (array, converted)
    result = compare(node, *operands) if node in _COMPARISONS else BINARY[node](*operands)
    return overrides.wrapped(result, [other], None)


def _defers_to(other: object, array: object, *, in_place: bool) -> bool:
    """Whether NumPy leaves an operator to the right operand's reflected method."""
    if type(other) in _OPERANDS or type(other) is type(array):
        return False
    if (method := lookup(type(other), "__array_ufunc__", MISSING)) is not MISSING:
        return method is None and not in_place
    return subclasses.priority(other) > subclasses.priority(array)


def in_place(node: str, target: Value, value: object) -> Value:
    """What `target += value` assigns."""
    op, kind = _ARITHMETIC[node], type(target)
    if kind in ATOMS or rebinds(target):
        return BINARY[node](target, value)
    update = getattr(operator, f"__i{op.name}__")
    if kind in _OPERANDS and type(value) in _OPERANDS:
        if is_object_array(target):
            target[...] = _elementwise(node, target, value)
            return target
        value = stacked(read(value))
        if type(written := destination(target, value)) is not Tensor:
            return update(target, plain(value))
        if not written.ndim and not over_numpy(written):
            open_for_writes(written)  # so it stays an array, and the next `+=` writes too
        result = update(written, read(value))
        return target if result is written else result
    if _scipy.belongs(target) or (kind in _OPERANDS and _scipy.belongs(value)):
        return _by_scipy(update, target, value)
    if kind is list and node == "Add":
        stores.note_growth(target)
        return update(target, iterated(value))
    result = _try_method(target, f"__i{op.name}__", value)
    return BINARY[node](target, value) if result is NotImplemented else result


def unary(node: str, value: Value) -> Value:
    name = _UNARY[node]
    if type(value) not in _OPERANDS and lookup(type(value), name) is not None:
        return invoke(value, name)
    if is_object_array(value):
        return np.frompyfunc(functools.partial(unary, node), 1, 1)(value)
    result = getattr(operator, name)(read(value))
    return mark_as_number(result) if id(value) in PYTHON_NUMBERS else note_private(result)


def compare(node: str, left: object, right: object, is_final: bool = True) -> Value:
    """The hook for a comparison. It has no gradient, so it gives plain masks.

    `is_final` is False for one pair of items of two sequences, which alone is no hit in a cache.
    """
    if (op := _COMPARISONS.get(node)) is None:
        if node in ("Is", "IsNot"):
            return (left is right) == (node == "Is")
        return _contains(right, left) == (node == "In")
    first, second = type(left), type(right)
    if first in ATOMS and second in ATOMS:
        if node in ("Eq", "NotEq") and is_final and left == right:
            caches.check_digests(left, right)
        return op.apply(left, right)
    if first in _OPERANDS and second in _OPERANDS:
        operands = read(left), read(right)
        if Tensor not in map(type, operands):
            return op.apply(left, right)
        result = op.apply(*(plain(x) if over_numpy(x) else x for x in operands))
        if is_final and node in ("Eq", "NotEq"):
            caches.check_match(*operands, result, is_inverted=node == "NotEq")
        caches.check_small(*operands)
        return decided(op.ufunc.__name__, operands, {}, result)
    if first is second and first in (list, tuple):
        return _in_sequence(node, left, right)
    if first in BUILT_IN and second in BUILT_IN:
        return op.apply(left, right)
    return _on_objects(node, op, left, right)


def _is_same(one: object, other: object, *, is_final: bool = True) -> bool:
    return one is other or bool(proxied(compare("Eq", one, other, is_final)))


def _in_sequence(node: str, left: Value, right: Value) -> Value:
    """Lists and tuples are compared by their first pair of items that differ."""
    apply = _COMPARISONS[node].apply
    if ATOMS.issuperset(map(type, left)) and ATOMS.issuperset(map(type, right)):
        if node in ("Eq", "NotEq") and left == right:
            caches.check_sequences(left, right)
        return apply(left, right)
    pairs = zip(left, right, strict=False)
    if node in ("Eq", "NotEq") and len(left) != len(right):
        return node == "NotEq"
    # A tie that later items break is no hit in a cache.
    if (pair := next((x for x in pairs if not _is_same(*x, is_final=False)), None)) is not None:
        return node == "NotEq" if node in ("Eq", "NotEq") else compare(node, *pair)
    if node in ("Eq", "NotEq"):
        caches.check_sequences(left, right)
    return apply(len(left), len(right))


def _contains(container: Value, value: object) -> bool:
    kind = type(container)
    if kind in (dict, set, frozenset):
        keys.check_key(container, after_refresh(value))
    elif kind in (list, tuple, deque):
        if type(value) in ATOMS and ATOMS.issuperset(map(type, container)):
            if found := value in container:
                caches.check_digests(value, container[container.index(value)])
            return found
        return any(_is_same(each, value) for each in container)
    elif kind is Tensor or kind is np.ndarray:
        operands = read(value), read(container)
        found = plain(value) in plain(container)
        return decided("in", operands, {}, found) if holds_tensor(operands) else found
    elif kind not in BUILT_IN and lookup(kind, "__contains__") is None:
        return any(_is_same(each, value) for each in iterated(container))
    return (plain(value) if kind is range else value) in proxied(container)


class Compared:
    """An operand that Python compares itself: in a chain such as `a < b <= c`, or in a sort.

    A chain is rewritten to use `==` only, and each operand names the link that leads to it.
    """

    __slots__ = ("link", "value")

    def __init__(self, value: object, link: str | None = None) -> None:
        self.value, self.link = value, link

    def __eq__(self, other: Value) -> Value:
        return compare(other.link, self.value, other.value)

    def __lt__(self, other: "Compared") -> Value:
        return proxied(compare("Lt", self.value, other.value))

    def __gt__(self, other: "Compared") -> Value:
        return proxied(compare("Gt", self.value, other.value))


def _pow(base: Value, exp: Value, mod: Value = None) -> Value:
    return BINARY["Pow"](base, exp) if mod is None else pow(base, exp, mod)


STAND_INS.update({pow: _pow, abs: functools.partial(unary, "Abs")})
STAND_INS[operator.contains] = _contains
for _node, _op in _ARITHMETIC.items():
    STAND_INS[_op.apply] = BINARY[_node]
    if _node != "DivMod":
        STAND_INS[getattr(operator, f"__i{_op.name}__")] = functools.partial(in_place, _node)
for _node, _op in _COMPARISONS.items():
    STAND_INS[_op.apply] = functools.partial(compare, _node)
for _node, _name in _UNARY.items():
    STAND_INS[getattr(operator, _name)] = functools.partial(unary, _node)
