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


@wp.kernel
def scaled_sum(x: Floats, steps: int, out: Floats, squared: Floats):
    total = wp.float32(0.0)
    for j in range(steps):
        total += x[j] * x[j]
    out[0] = 2.0 * total / float(steps)
    squared[0] = total * total


@wp.func
def sum_of(x: Floats):
    total = wp.float32(0.0)
    for j in range(x.shape[0]):
        total += x[j]
    return total


@wp.kernel
def loops(x: Floats, unrolled: Floats, called: Floats, dynamic: Floats, counted: Floats):
    first, second = wp.float32(1.0), wp.float32(1.0)
    for j in range(3):
        first *= x[j]
    for k in range(len(x)):
        second *= x[k]
    total, i = wp.float32(0.0), wp.int32(0)
    while i < 2:
        total += x[i] * x[i]
        i += 1
    unrolled[0] = first
    called[0] = wp.sin(sum_of(x))
    dynamic[0] = second
    counted[0] = total


@wp.kernel
def appended(x: Floats, count: wp.array[int], out: Floats):
    slot = wp.atomic_add(count, 0, 1)
    out[slot] = x[wp.tid()]


@wp.kernel
def either_in_place(x: Floats, y: Floats, first: bool):
    i = wp.tid()
    chosen = wp.where(first, x, y)
    chosen[i] = chosen[i] * chosen[i]


@wp.func
def packed(before: Floats, after: Floats):
    state = State()
    state.before = before
    state.after = after
    return state


@wp.kernel
def advance_packed(before: Floats, after: Floats):
    store_sine(packed(before, after), wp.tid())


@wp.kernel
def advance_first(states: wp.array[State]):
    store_sine(states[0], wp.tid())


@wp.kernel
def sine_of_first(states: wp.array[State], out: Floats):
    i = wp.tid()
    out[i] = wp.sin(states[0].before[i])


@wp.kernel
def components(x: Floats, start: wp.array[wp.vec2], out: Floats):
    sums = start[0]
    for j in range(x.shape[0]):
        sums[0] += x[j]
    out[0] = sums[0] * sums[0]


@wp.kernel
def mesh_heights(meshes: wp.array[wp.uint64], out: Floats, squared: Floats, evaluated: Floats):
    total = wp.float32(0.0)
    for j in range(wp.tid() + 2):
        total += wp.mesh_get(meshes[0]).points[j][2]
    out[0] = total
    squared[0] = total * total
    evaluated[0] = wp.mesh_eval_position(meshes[0], 0, 0.5, 0.25)[2]


@wp.kernel
def reversed_steps(
    x: Floats, n: int, kept: Floats, squared: Floats, grown: Floats, drawn: Floats,
    broken: Floats, returned: Floats,
):  # fmt: skip
    """Only `kept` has the right adjoint in Warp."""
    total = x[0]
    power = wp.exp(x[1])
    state = wp.rand_init(1)
    square, double = total * total, 2.0 * total
    for j in range(n):
        term = x[j]
        total += term * term
        power += term
        drawn[0] += term * wp.randf(state)
    for j in range(n):
        term = 2.0 * x[j]
        total += term * term
    kept[0] = total + double * double
    squared[0] = square
    grown[0] = power
    for j in range(8):
        if j == n:
            break
        broken[0] += x[j]
    for j in range(n):
        if x[j] < 0.0:
            returned[0] = x[j]
            return


@wp.kernel
def assigned_components(
    x: Floats, built: Floats, measured: Floats, replaced: Floats, twice: Floats, counted: Floats
):
    """Only `built` has the right adjoint in Warp."""
    vector = wp.vec3()
    for j in range(3):
        vector[j] = x[j]
    vector[0] += x[1]
    built[0] = wp.length_sq(vector)
    pair = wp.vec2(x[0], x[1])
    measured[0] = wp.length(pair)
    pair.y = 0.0
    replaced[0] = wp.length(pair)
    other = wp.vec2()
    other[0] = x[0]
    other.x += x[1]
    twice[0] = other[0]
    count = wp.int32(0)
    for _ in range(x.shape[0]):
        count += 1
    for _ in range(count):
        counted[0] += x[0]


@wp.struct
class Particle:
    height: float


@wp.kernel
def to_particles(x: Floats, out: wp.array[Particle]):
    particle = Particle()
    particle.height = x[wp.tid()]
    out[wp.tid()] = particle


@wp.kernel
def heights(particles: wp.array[Particle], out: Floats):
    out[wp.tid()] = particles[wp.tid()].height


def launched(kernel, *inputs, like=None, **options):
    """The new array that the kernel has written, which has no requires_grad unless it is asked."""
    like = inputs[0] if like is None else like
    out = wp.zeros(like.shape, float, like.device, **options)
    wp.launch(kernel, like.shape, inputs, [out], device=like.device)
    return out
