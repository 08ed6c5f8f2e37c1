"""Rotations in the tape's ops. A quaternion's scalar part comes last, as in SciPy."""

import functools

import numpy as np

from gradbridge.autodiff import xp
from gradbridge.autodiff._scipy.values import Dense, plain
from gradbridge.autodiff._types import Operand

CONJUGATE = np.array([-1.0, -1, -1, 1])
_UNIT = np.eye(4)


def product(p: Operand, q: Operand) -> Dense:
    """The rotation that applies `q`, and then `p`."""
    p, q = xp.broadcast_arrays(p, q)
    u, a, v, b = p[..., :3], p[..., 3:], q[..., :3], q[..., 3:]
    return xp.concat([a * v + b * u + xp.linalg.cross(u, v), a * b - _dot(u, v)], -1)


def _dot(u: Dense, v: Dense) -> Dense:
    return xp.sum(u * v, -1, keepdims=True)


def normalised(q: Dense) -> Dense:
    return q / xp.sqrt(_dot(q, q))


def signed_like(q: Operand, other: np.ndarray) -> Dense:
    """Whichever of `q` and `-q`, which are the same rotation, is nearer to `other`."""
    return q * np.where(_dot(plain(q), other) < 0, -1.0, 1.0)


# The entry (i, j) of a rotation's matrix is the quadratic form _FORMS[i, j] of its quaternion.
_TURNED_AXES = product(product(_UNIT[:, None], _UNIT[:3, None, None]), _UNIT * CONJUGATE)
_FORMS = xp.moveaxis(_TURNED_AXES[..., :3], -1, 0)
_FORMS = (_FORMS + _FORMS.mT) / 2


def to_matrix(q: Dense) -> Dense:
    return xp.tensordot(q[..., None] * q[..., None, :], _FORMS, ((-2, -1), (2, 3)))


def alignment(matrix: Operand) -> Dense:
    """The symmetric 4 by 4 matrix K for which `q @ K @ q` is `sum(matrix * to_matrix(q))`."""
    return xp.tensordot(matrix, _FORMS, 2)


def from_matrix(matrix: Operand) -> Dense:
    """For a rotation, `alignment` plus the identity is `4 * outer(q, q)`. Take its largest row."""
    outer = alignment(matrix) + _UNIT
    largest = np.argmax(np.linalg.diagonal(plain(outer)), -1)
    return normalised(xp.sum(outer * _UNIT[largest][..., None], -2))


def orthogonalised(matrix: Dense) -> Dense:
    """The nearest orthogonal matrix, by Newton's iteration.

    An SVD would have no derivative here, since a rotation's singular values are all equal.
    """
    converged = 0
    while converged < 3:  # the first two derivatives settle a step later each
        size = np.cbrt(np.abs(np.linalg.det(plain(matrix))))[..., None, None]
        previous, matrix = plain(matrix), (matrix / size + xp.linalg.inv(matrix).mT * size) / 2
        converged += not np.abs(plain(matrix) - previous).max(initial=0) > 1e-12
    return matrix


def from_rotvec(vector: Dense) -> Dense:
    """The quaternion of a rotation vector. Near 0 it is a series, as the angle has a kink there."""
    square = _dot(vector, vector)
    small = plain(square) < 1e-4
    angle = xp.sqrt(xp.where(small, 1.0, square))
    sinc = 1 / 2 - square / 48 * (1 - square / 80 * (1 - square / 168))
    cosine = 1 - square / 8 * (1 - square / 48 * (1 - square / 120))
    scale = xp.where(small, sinc, xp.sin(angle / 2) / angle)
    return xp.concat([scale * vector, xp.where(small, cosine, xp.cos(angle / 2))], -1)


def to_rotvec(q: Dense) -> Dense:
    """The rotation vector of a quaternion whose scalar part is not negative."""
    vector, scalar = q[..., :3], q[..., 3:]
    square = _dot(vector, vector)
    small = plain(square) < 1e-4
    sine = xp.sqrt(xp.where(small, 1.0, square))
    series = 2 + square * (1 / 3 + square * (3 / 20 + square * 5 / 56))  # of 2 asin(s) / s
    return vector * xp.where(small, series, 2 * xp.atan2(sine, scalar) / sine)


def _axes(sequence: str) -> list[int]:
    return ["xyz".index(letter) for letter in sequence.lower()]


def from_euler(sequence: str, angles: Dense) -> Dense:
    """The quaternion of Euler angles.

    Capital letters in `sequence` are axes that turn with the body.
    """
    halves = xp.unstack(angles[..., None] / 2, axis=-2)
    turns = [
        xp.sin(half) * _UNIT[axis] + xp.cos(half) * _UNIT[3]
        for axis, half in zip(_axes(sequence), halves, strict=True)
    ]
    return functools.reduce(product, turns if sequence.isupper() else turns[::-1])


def to_euler(sequence: str, q: Dense) -> tuple[Dense, Dense]:
    """The angles, up to whole turns, and the sine of the middle one's distance from gimbal lock."""
    order = 1 if sequence.isupper() else -1
    i, j, last = _axes(sequence)[::order]
    k, sign = 3 - i - j, 1 if (j - i) % 3 == 1 else -1
    matrix = to_matrix(q)
    row, column = (xp.unstack(x, axis=-1) for x in (matrix[..., i, :], matrix[..., last]))
    if last == i:
        clearance = xp.hypot(row[j], row[k])
        sides = (column[j], -sign * column[k]), (clearance, row[i]), (row[j], sign * row[k])
    else:
        clearance = xp.hypot(row[i], row[j])
        sides = (-sign * column[j], column[k]), (sign * row[k], clearance), (-sign * row[j], row[i])
    return xp.stack([xp.atan2(*each) for each in sides[::order]], -1), clearance
