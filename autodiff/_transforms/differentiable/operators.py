"""Python's operators, on buffers, on Tensors, on SciPy's objects and on the user's own."""

import operator
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _scipy
from gradbridge.autodiff._engine.decisions import OBSERVER, decided
from gradbridge.autodiff._engine.fit import dtype_of
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import keys, reach
from gradbridge.autodiff._transforms.differentiable.buffers import Value, read
from gradbridge.autodiff._transforms.differentiable.calls import callee, unfollowed
from gradbridge.autodiff._transforms.differentiable.classes import special_method
from gradbridge.autodiff._transforms.differentiable.reach import ATOMS
from gradbridge.autodiff._transforms.differentiable.subclasses import unmasked
from gradbridge.autodiff._transforms.differentiable.values import (
    PYTHON_NUMBERS,
    as_number,
    destination,
    is_number,
    is_scalar,
    over_numpy,
    plain,
    read_all,
    stacked,
    values_of,
)


class _Operator(NamedTuple):
    name: str  # as in its special methods
    apply: Function
    update: Function


_NAMES = {
    "Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv",
    "Mod": "mod", "Pow": "pow", "MatMult": "matmul", "LShift": "lshift", "RShift": "rshift",
    "BitAnd": "and", "BitOr": "or", "BitXor": "xor",
}  # fmt: skip
BINARY = {
    node: _Operator(name, getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"))
    for node, name in _NAMES.items()
}
_UNARY = {"USub": "__neg__", "UAdd": "__pos__", "Invert": "__invert__"}
_COMPARISONS: dict[str, Function] = {
    "Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le,
    "Gt": operator.gt, "GtE": operator.ge,
    "In": lambda x, items: x in items, "NotIn": lambda x, items: x not in items,
}  # fmt: skip
_ORDERINGS = {
    "Eq": "equal", "NotEq": "not_equal", "Lt": "less", "LtE": "less_equal", "Gt": "greater",
    "GtE": "greater_equal",
}  # fmt: skip
_ARRAYS = ATOMS - {str, bytes} | {Tensor, np.ndarray}
_NARROW = {"float16": "float16", "float32": "float32", "complex64": "float32"}


def binary(node: str, left: Value, right: Value) -> Value:
    """`left + right`, or the operator whose node in the syntax tree has this name."""
    op = BINARY[node]
    if type(left) in ATOMS and type(right) in ATOMS:
        return op.apply(left, right)
    if type(left) is not Tensor or type(right) is not Tensor:
        left, right = read(left), read(right)
        if type(left) not in _ARRAYS or type(right) not in _ARRAYS:
            return _on_objects(op, op.apply, left, right)
    if id(left) not in PYTHON_NUMBERS and id(right) not in PYTHON_NUMBERS:
        return op.apply(left, right)
    if is_number(left) and is_number(right):
        if type(op.apply(plain(left), plain(right))) is complex:  # or Python's error is raised
            left = left + 0j
        return as_number(op.apply(left, right))
    return op.apply(_weak(left, right), _weak(right, left))


def in_place(node: str, target: Value, value: Value) -> Value:
    """What `target += value` assigns."""
    op = BINARY[node]
    if type(target) in ATOMS or isinstance(target, np.generic) or is_scalar(target):
        return binary(node, target, value)
    if not isinstance(target, Tensor | np.ndarray):
        return _on_objects(op, op.update, target, read(value))
    value = stacked(read_all(value))
    if type(value) not in _ARRAYS and _scipy.belongs(value):
        return _scipy.replacement(op.update)(read(target), value)
    written = destination(target, value)
    if type(written) is not Tensor:
        return op.update(target, value if written.dtype.kind == "O" else plain(value))
    result = op.update(written, value)
    return target if result is written else result


def unary(node: str, value: Value) -> Value:
    value, name = read(value), _UNARY[node]
    if type(value) not in _ARRAYS and reach.is_users(method := special_method(value, name)):
        return callee(method)(value)
    result = getattr(operator, name)(value)
    return as_number(result) if type(value) is Tensor and is_number(value) else result


def compare(node: str, left: Value, right: Value) -> Value:
    test = _COMPARISONS[node]
    if type(left) in ATOMS and (type(right) in ATOMS or type(right) in (list, tuple)):
        return test(left, right)
    if node in ("In", "NotIn") and isinstance(right, dict | set | frozenset):
        keys.check_key(right, left)
        return test(left, right)
    operands = read(left), read(right)
    left, right = (plain(each) if over_numpy(each) else each for each in operands)
    if type(left) in _ARRAYS and type(right) in _ARRAYS:
        result = test(left, right)
    else:
        result = unfollowed(test, left, right)
    if left is operands[0] and right is operands[1]:
        return result
    return decided(_ORDERINGS.get(node, "in"), operands, {}, result)


def compared(value: Value) -> Value:
    """An operand in a chain of comparisons. Those have no gradient, so NumPy makes them."""
    if OBSERVER.get() is not None:
        return _InChain(value)
    return plain(value) if over_numpy(value := read(value)) else value


class _InChain:
    """Sends each link of a chain such as `start < t < end` to `compare`, for a solver to see."""

    def __init__(self, value: Value) -> None:
        self.value = value

    @staticmethod
    def _link(node: str) -> Function:
        return lambda self, other: compare(node, self.value, other.value)

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_link, _ORDERINGS)

    def __contains__(self, other: "_InChain") -> bool:
        return compare("In", other.value, self.value)


def _weak(value: Value, other: Value) -> Value:
    """A Python number takes the precision of the array that it meets."""
    if (
        type(value) is Tensor
        and is_number(value)
        and isinstance(other, Tensor | np.ndarray | np.generic)
    ):
        real = _NARROW.get(dtype_of(other))
        if real is not None:
            return value.astype("complex64" if np.iscomplexobj(value) else real)
    return value


def _on_objects(op: _Operator, apply: Function, left: Value, right: Value) -> Value:
    """Python's own search for a special method, so that the user's are followed."""
    if isinstance(left, str | bytes):
        return apply(left, values_of(right))
    if Tensor in (type(left), type(right)) and np.ma.MaskedArray in (type(left), type(right)):
        return op.apply(unmasked(left), unmasked(right))
    if isinstance(left, Tensor | np.ndarray | np.generic) and type(right) in (list, tuple):
        return apply(left, stacked(read_all(right)))
    if type(left) in (list, tuple) and isinstance(right, Tensor | np.ndarray):
        return op.apply(stacked(read_all(left)), right)
    if type(left) in (list, tuple, set, dict) and type(right) in (type(left), int):
        return apply(left, right)

    tries = [(left, f"__{op.name}__", right)]
    if type(right) is not type(left):
        reflected = (right, f"__r{op.name}__", left)
        overrides = special_method(right, reflected[1]) is not special_method(left, reflected[1])
        tries.insert(0 if isinstance(right, type(left)) and overrides else 1, reflected)
    if apply is op.update:
        tries.insert(0, (left, f"__i{op.name}__", right))
    methods = [(special_method(owner, name), owner, other) for owner, name, other in tries]
    if not any(reach.is_users(method) for method, _, _ in methods):
        if _scipy.belongs(left) or _scipy.belongs(right):
            return _scipy.replacement(apply)(left, right)
        return unfollowed(apply, left, right)
    for method, owner, other in methods:
        if method is None or (type(owner) is Tensor and _defers(owner, other)):
            continue
        if _is_sequences(method) and methods[-1][0] is not method:
            methods.append((method, owner, other))  # a sequence is asked last
            continue
        result = callee(method)(owner, other) if reach.is_users(method) else method(owner, other)
        if result is not NotImplemented:
            return result
    raise TypeError(
        f"unsupported operand type(s) for {op.name}: "
        f"{type(left).__name__!r} and {type(right).__name__!r}"
    )


def _is_sequences(method: Function) -> bool:
    return getattr(method, "__objclass__", None) in (list, tuple)


def _defers(tensor: Tensor, other: Value) -> bool:
    """Whether what the Tensor stands for would leave an operator to this object."""
    opted_out = getattr(other, "__array_ufunc__", False) is None
    alone = is_number(tensor) or (is_scalar(tensor) and not hasattr(other, "__len__"))
    return alone or opted_out or getattr(other, "__array_priority__", 0) > 0
