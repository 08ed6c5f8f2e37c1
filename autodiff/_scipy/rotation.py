"""`scipy.spatial.transform.Rotation`. A tracked one keeps its unit quaternions on the tape."""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from gradbridge.adapters._contract.types import Index
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating, to_dtype
from gradbridge.autodiff._scipy import quaternions
from gradbridge.autodiff._scipy.dispatch import call_rule
from gradbridge.autodiff._scipy.mechanisms import formula, with_checked_value
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, SciPyValue, plain
from gradbridge.autodiff._types import Operand

_MODULE = "spatial.transform"
_DEGREE = math.pi / 180


class TrackedRotation(TrackedObject):
    """A `Rotation` of tracked values.

    Its operators are listed, as `__getattr__` cannot serve those.
    """

    def _call_operator(self, name: str, *args: object) -> Self:
        return call_rule(getattr(Rotation, name), args, {}, getattr(self._original, name))

    def __mul__(self, other: SciPyObject) -> Self:
        if not isinstance(other, Rotation):
            return NotImplemented
        return self._call_operator("__mul__", self, other)

    def __pow__(self, n: Operand) -> Self:
        return self._call_operator("__pow__", self, n)

    def __getitem__(self, indexer: Index) -> Self:
        return self._call_operator("__getitem__", self, indexer)

    def __len__(self) -> int:
        return len(self._original)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))


def _in_float64(x: Operand) -> Dense:
    return to_dtype(floating(x), "float64")


def _quaternion(rotation: SciPyObject) -> Dense:
    return rotation.quaternion if type(rotation) is TrackedRotation else rotation.as_quat()


def _canonical(rotation: SciPyObject) -> Dense:
    """The rotation's quaternion, with the sign that SciPy calls canonical."""
    return quaternions.signed_like(_quaternion(rotation), plain(rotation).as_quat(canonical=True))


def _tracked(call: SciPyCall, original: SciPyObject, q: Operand) -> TrackedRotation:
    """SciPy's rotation `original`, with the derivatives of the quaternions `q`."""
    value = original.as_quat()
    q = with_checked_value(call, value, quaternions.signed_like(xp.reshape(q, value.shape), value))
    constants = "single shape" if hasattr(original, "shape") else "single"
    return TrackedRotation(original, constants, quaternion=q)


def _writable_copies(*operands: Operand) -> list[np.ndarray]:
    """Copies for SciPy's compiled code, which takes no read-only array."""
    return [np.array(plain(floating(each))) for each in operands]


@rule(_MODULE, "Rotation Rotation.from_quat")
def _from_quat(
    call: SciPyCall, quat: Operand, /, scalar_first: bool, normalize: bool | None, **_: object
) -> TrackedRotation:
    original, q = call(quat=_writable_copies(quat)[0]), _in_float64(quat)
    q = xp.roll(q, -1, -1) if scalar_first else q
    return _tracked(call, original, q if normalize is False else quaternions.normalised(q))


@rule(_MODULE, "Rotation.from_rotvec")
def _from_rotvec(call: SciPyCall, rotvec: Operand, /, degrees: bool) -> TrackedRotation:
    original, vector = call(rotvec=_writable_copies(rotvec)[0]), _in_float64(rotvec)
    return _tracked(call, original, quaternions.from_rotvec(vector * (_DEGREE if degrees else 1)))


@rule(_MODULE, "Rotation.from_euler")
def _from_euler(call: SciPyCall, angles: Operand, /, seq: str, degrees: bool) -> TrackedRotation:
    original = call(angles=_writable_copies(angles)[0])
    angles = xp.reshape(_in_float64(angles), (-1, len(seq))) * (_DEGREE if degrees else 1)
    return _tracked(call, original, quaternions.from_euler(seq, angles))


@rule(_MODULE, "Rotation.from_matrix")
def _from_matrix(call: SciPyCall, matrix: Operand, /, assume_valid: bool) -> TrackedRotation:
    original, matrix = call(matrix=_writable_copies(matrix)[0]), _in_float64(matrix)
    matrix = matrix if assume_valid else quaternions.orthogonalised(matrix)
    return _tracked(call, original, quaternions.from_matrix(matrix))


@rule(_MODULE, "Rotation.from_mrp")
def _from_mrp(call: SciPyCall, mrp: Operand, /) -> TrackedRotation:
    original, mrp = call(mrp=_writable_copies(mrp)[0]), _in_float64(mrp)
    square = xp.sum(mrp * mrp, -1, keepdims=True)
    return _tracked(call, original, xp.concat([2 * mrp, 1 - square], -1) / (1 + square))


@rule(_MODULE, "Rotation.concatenate")
def _concatenate(call: SciPyCall, rotations: SciPyValue, /) -> TrackedRotation:
    original, parts = call(), [rotations] if isinstance(rotations, Rotation) else rotations
    return _tracked(call, original, xp.concat([xp.reshape(_quaternion(x), -1) for x in parts]))


@rule(_MODULE, "Rotation.__getitem__")
def _getitem(call: SciPyCall, self: SciPyObject, /, indexer: Index) -> TrackedRotation:
    return _tracked(call, call(), _quaternion(self)[indexer])


@rule(_MODULE, "Rotation.__mul__")
def _compose(call: SciPyCall, self: SciPyObject, other: SciPyObject, /) -> TrackedRotation:
    original, q = call(), quaternions.product(_quaternion(self), _quaternion(other))
    return _tracked(call, original, quaternions.normalised(q))


@rule(_MODULE, "Rotation.__pow__")
def _power(call: SciPyCall, self: SciPyObject, n: Operand, /) -> TrackedRotation:
    vector = quaternions.to_rotvec(_canonical(self))
    return _tracked(call, call(), quaternions.from_rotvec(n * vector))


@rule(_MODULE, "Rotation.inv")
def _inverse(call: SciPyCall, self: SciPyObject, /) -> TrackedRotation:
    return _tracked(call, call(), _quaternion(self) * quaternions.CONJUGATE)


def _maximising_quaternion(form: Operand) -> Dense:
    """The unit quaternion for which a quadratic form is largest."""
    return xp.linalg.eigh(form).eigenvectors[:, -1]


@rule(_MODULE, "Rotation.mean")
def _mean(call: SciPyCall, self: SciPyObject, weights: Operand, /) -> TrackedRotation:
    original = call() if weights is None else call(weights=_writable_copies(weights)[0])
    q = _quaternion(self)
    weighted = q if weights is None else q * _in_float64(weights)[..., None]
    return _tracked(
        call,
        original,
        _maximising_quaternion(xp.reshape(weighted, (-1, 4)).T @ xp.reshape(q, (-1, 4))),
    )


@rule(_MODULE, "Rotation.align_vectors")
def _align_vectors(
    call: SciPyCall, a: Operand, b: Operand, weights: Operand, /
) -> tuple[TrackedRotation, Dense]:
    given = {"a": a, "b": b} | ({} if weights is None else {"weights": weights})
    original, distance = call(**dict(zip(given, _writable_copies(*given.values()), strict=True)))
    a, b = (xp.reshape(_in_float64(each), (-1, 3)) for each in (a, b))
    weights = xp.reshape(_in_float64(1.0 if weights is None else weights), (-1, 1))
    if len(a) < 2 or not np.isfinite(plain(weights)).all():
        raise call.refusal("with one pair or an infinite weight", "Pass more, with finite weights")
    rotation = _tracked(
        call, original, _maximising_quaternion(quaternions.alignment((weights * a).T @ b))
    )
    misses = a - b @ quaternions.to_matrix(_quaternion(rotation)).T
    square = xp.sum(weights * misses * misses)
    return rotation, with_checked_value(call, distance, xp.sqrt(square) if distance else 0 * square)


@rule(_MODULE, "Rotation.apply")
def _apply(call: SciPyCall, self: SciPyObject, vectors: Operand, /, inverse: bool) -> Dense:
    value, matrix = (
        call(vectors=_writable_copies(vectors)[0]),
        quaternions.to_matrix(_quaternion(self)),
    )
    matrix = matrix if inverse else matrix.mT
    vectors = _in_float64(vectors)
    turned = vectors @ matrix if matrix.ndim == 2 else (vectors[..., None, :] @ matrix)[..., 0, :]
    return with_checked_value(call, value, turned)


@formula(_MODULE, "Rotation.as_quat")
def _as_quat(call: SciPyCall, self: SciPyObject, /, canonical: bool, scalar_first: bool) -> Dense:
    q = _canonical(self) if canonical else _quaternion(self)
    return xp.roll(q, 1, -1) if scalar_first else q


@formula(_MODULE, "Rotation.as_matrix")
def _as_matrix(call: SciPyCall, self: SciPyObject, /) -> Dense:
    return quaternions.to_matrix(_quaternion(self))


@formula(_MODULE, "Rotation.as_rotvec")
def _as_rotvec(call: SciPyCall, self: SciPyObject, /, degrees: bool) -> Dense:
    return quaternions.to_rotvec(_canonical(self)) / (_DEGREE if degrees else 1)


@formula(_MODULE, "Rotation.as_mrp")
def _as_mrp(call: SciPyCall, self: SciPyObject, /) -> Dense:
    q = _quaternion(self)
    q = xp.where(q[..., 3:] < 0, -q, q)
    return q[..., :3] / (1 + q[..., 3:])


@formula(_MODULE, "Rotation.magnitude")
def _magnitude(call: SciPyCall, self: SciPyObject, /) -> Dense:
    return xp.linalg.vector_norm(quaternions.to_rotvec(_canonical(self)), axis=-1)


@rule(_MODULE, "Rotation.as_euler")
def _as_euler(call: SciPyCall, self: SciPyObject, /, seq: str, degrees: bool, **_: object) -> Dense:
    value, unit = call(), _DEGREE if degrees else 1
    angles, clearance = quaternions.to_euler(seq, _quaternion(self))
    if np.any(plain(clearance) < 1e-6):
        raise call.refusal("in gimbal lock", "Use another sequence of axes, or as_rotvec")
    turns = np.round((value * unit - plain(angles)) / math.tau)
    return with_checked_value(call, value, (angles + math.tau * turns) / unit)


@rule(_MODULE, "Rotation.approx_equal")
def _approx_equal(
    call: SciPyCall, self: SciPyObject, other: SciPyObject, /, **_: object
) -> np.ndarray:
    return call.decision()
