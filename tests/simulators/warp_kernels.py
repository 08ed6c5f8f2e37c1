"""All kernels of the tests, in one module, since Warp takes seconds to compile each module."""

import warp as wp

wp.config.log_level = wp.LOG_WARNING
wp.init()

Floats = wp.array[float]


@wp.kernel
def product(x: Floats, y: Floats, out: Floats):
    i = wp.tid()
    out[i] = x[i] * y[i]


@wp.kernel
def plus(x: Floats, y: Floats, out: Floats):
    i = wp.tid()
    out[i] = x[i] + y[i]


@wp.kernel
def sine(x: Floats, out: Floats):
    i = wp.tid()
    out[i] = wp.sin(x[i])


@wp.kernel
def root(x: Floats, out: Floats):
    i = wp.tid()
    out[i] = wp.sqrt(x[i])


@wp.kernel
def add_squares(x: Floats, total: Floats):
    i = wp.tid()
    total[0] += x[i] * x[i]


@wp.kernel
def square_in_place(x: Floats):
    i = wp.tid()
    x[i] = x[i] * x[i]


@wp.kernel
def gathered(x: Floats, index: wp.array[int], scale: float, out: Floats):
    i = wp.tid()
    out[i] = scale * x[index[i]]


@wp.kernel
def turned(
    points: wp.array[wp.vec3],
    turn: wp.array[wp.mat33],
    moved: wp.array[wp.vec3],
    outer: wp.array[wp.mat33],
):
    i = wp.tid()
    point = points[i]
    point[2] += 1.0  # a local copy, and so no write to `points`
    moved[i] = turn[0] * point
    outer[i] = wp.outer(points[i], points[i])


@wp.struct
class State:
    before: Floats
    after: Floats


@wp.func
def store_sine(state: State, i: int):
    after = state.after
    after[i] = wp.sin(state.before[i])


@wp.kernel
def advance(state: State):
    store_sine(state, wp.tid())


@wp.kernel
def advance_row(rows: wp.array2d[float], t: int):
    i = wp.tid()
    old = rows[t]
    rows[t + 1, i] = wp.sin(old[i])


@wp.kernel
def corner_heights(mesh: wp.uint64, out: Floats):
    out[0] = wp.mesh_get(mesh).points[1][2]


def launched(kernel, *inputs, like=None, **options):
    """The new array that the kernel has written, which has no requires_grad unless it is asked."""
    like = inputs[0] if like is None else like
    out = wp.zeros(like.shape, float, like.device, **options)
    wp.launch(kernel, like.shape, inputs, [out], device=like.device)
    return out
