"""Programs in the styles that scientists write. Each maps three parameters to one number."""

import cmath
import copy
import heapq
import math
from collections import deque, namedtuple
from dataclasses import dataclass, field
from math import cos, sin

import numpy as np
from numpy import array, empty, zeros

# Stencils


def heat_rod(p):
    u = np.zeros(12)
    u[4:8] = p[0]
    for _ in range(10):
        u[1:-1] += 0.1 * p[1] * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[0], u[-1] = p[2], u[-2]
    return np.sum(u**2)


def wave_with_three_rotating_levels(p):
    x = np.linspace(0, 1, 9)
    new, now, old = zeros(9), np.sin(np.pi * x), np.sin(np.pi * x)
    for _ in range(8):
        for i in range(1, 8):
            new[i] = 2 * now[i] - old[i] + 0.2 * p[i % 3] * (now[i - 1] - 2 * now[i] + now[i + 1])
        new[0] = new[-1] = 0
        old, now, new = now, new, old
    return now @ x


def gauss_seidel_to_a_tolerance(p):
    phi = np.zeros((5, 5))
    phi[0, :], phi[:, 0] = p[0], p[1] ** 2
    change = 1.0
    while change > 1e-11:
        before = phi.copy()
        for i in range(1, 4):
            phi[i, 1:4] = (phi[i - 1, 1:4] + phi[i + 1, 1:4] + phi[i, :3] + phi[i, 2:] + p[2]) / 4
        change = np.abs(phi - before).max()
    return phi[2, 2]


def upwind_with_ghost_cells(p):
    padded = np.ones(14)
    cells = padded[1:-1]  # a plain view, made before there is anything to track
    cells[3:6] = 1 + p[0]
    for _ in range(6):
        padded[0], padded[-1] = cells[-1], cells[0]
        flux = 0.5 * padded**2
        cells -= 0.1 * p[1] * (flux[1:-1] - flux[:-2])
    return np.dot(cells, np.arange(12)) * p[2]


def yee_grid(p):
    ez, hy = np.zeros(15), np.zeros(14)
    eps = np.ones(15)
    eps[7:] = 1 + p[0]
    for t in range(14):
        hy += 0.5 * np.diff(ez)
        ez[1:-1] += 0.5 * np.diff(hy) / eps[1:-1]
        ez[3] += math.exp(-(((t - p[2]) / p[1]) ** 2))
    return float((eps * ez * ez).sum())


def lattice_boltzmann(p):
    speeds, weights = [0, 1, -1], np.array([4, 1, 1]) / 6
    f = np.ones((8, 3)) * weights
    f[2] *= 1 + 0.1 * p
    for _ in range(5):
        for i, c in enumerate(speeds):
            f[:, i] = np.roll(f[:, i], c)
        rho = f.sum(axis=1)
        u = f.dot(speeds) / rho
        equilibrium = np.zeros(f.shape)
        for i, (c, w) in enumerate(zip(speeds, weights, strict=True)):
            equilibrium[:, i] = rho * w * (1 + 3 * c * u)
        f += (equilibrium - f) / p[1]
    return np.sum(rho**3)


def multigrid_cycle(p):
    def cycle(u, rhs, h):
        for _ in range(2):
            u[1:-1] = (u[:-2] + u[2:] + h * h * rhs[1:-1]) / 2
        if len(u) > 3:
            residual = np.zeros_like(u)
            residual[1:-1] = rhs[1:-1] + (u[:-2] - 2 * u[1:-1] + u[2:]) / h**2
            error = cycle(np.zeros(len(u) // 2 + 1), residual[::2], 2 * h)
            u[::2] += error
            u[1::2] += (error[:-1] + error[1:]) / 2
        return u

    return cycle(np.zeros(9), np.polyval(p, np.linspace(0, 1, 9)) ** 2, 1 / 8).sum()


def split_step_schroedinger(p):
    x = np.linspace(-4, 4, 16, endpoint=False)
    psi = np.exp(-(x**2)).astype(complex)
    k = 2 * np.pi * np.fft.fftfreq(16, 0.5)
    for _ in range(4):
        psi *= np.exp(-0.1j * p[0] * (x - p[1]) ** 2)
        psi[:] = np.fft.ifft(np.fft.fft(psi) * np.exp(-0.1j * k**2 / p[2]))
    return np.sum(x * abs(psi) ** 2)


# Factorisations


def _matrix(p):
    return np.array([[4 + p[0], p[1], 1], [p[1], 5, p[0] * p[2]], [1, p[0] * p[2], 6.0]])


def cholesky_by_elements(p):
    a = _matrix(p)
    low = np.zeros((3, 3))
    for i in range(3):
        for j in range(i + 1):
            s = sum(low[i][k] * low[j][k] for k in range(j))
            low[i][j] = math.sqrt(a[i, i] - s) if i == j else (a[i, j] - s) / low[j, j]
    return low.sum()


def elimination_with_pivoting(p):
    a = np.asarray(_matrix(p)[::-1], dtype=float).copy()
    b = np.ones(3)
    for k in range(2):
        pivot = k + int(np.argmax(abs(a[k:, k])))
        a[[k, pivot]], b[[k, pivot]] = a[[pivot, k]], b[[pivot, k]]
        for i in range(k + 1, 3):
            factor = a[i, k] / a[k, k]
            a[i, k:] -= factor * a[k, k:]
            b[i] -= factor * b[k]
    x = empty(3)
    for i in reversed(range(3)):
        x[i] = (b[i] - a[i, i + 1 :].dot(x[i + 1 :])) / a[i, i]
    return x.prod()


def householder_qr(p):
    r, q = _matrix(p), np.eye(3)
    for k in range(2):
        v = r[k:, k].copy()
        v[0] += math.copysign(np.linalg.norm(v), v[0])
        v /= np.linalg.norm(v)
        r[k:] -= 2 * np.outer(v, v @ r[k:])
        q[:, k:] -= 2 * np.outer(q[:, k:].dot(v), v)
    return q[0].sum() + np.trace(r)


def jacobi_rotations(p):
    a = _matrix(p)
    for i, j in [(0, 1), (0, 2), (1, 2)] * 2:
        angle = 0.5 * math.atan2(2 * a[i, j], a[j, j] - a[i, i])
        turn = np.identity(3)
        turn[np.ix_([i, j], [i, j])] = [[cos(angle), sin(angle)], [-sin(angle), cos(angle)]]
        a = turn.T.dot(a).dot(turn)
    return max(a.diagonal())


def thomas_algorithm(p):
    n = 6
    below, middle, above = np.full(n, -p[0]), np.full(n, 2 + p[2]), -np.ones(n)
    d = np.arange(n, dtype=float)
    for i in range(1, n):
        w = below[i] / middle[i - 1]
        middle[i] -= w * above[i - 1]
        d[i] -= w * d[i - 1] * p[1]
    d[-1] /= middle[-1]
    for i in range(n - 2, -1, -1):
        d[i] = (d[i] - above[i] * d[i + 1]) / middle[i]
    return math.fsum(d)


def conjugate_gradients_with_out(p):
    a, x, r = _matrix(p), np.zeros(3), np.ones(3)
    d, ad, scratch = r.copy(), np.empty(3), np.empty(3)
    for _ in range(2):
        np.matmul(a, d, out=ad)
        size = r.dot(r)
        step = size / d.dot(ad)
        x += np.multiply(step, d, scratch)
        np.subtract(r, step * ad, out=r)
        d *= r.dot(r) / size
        d += r
    return x.sum()


def truss_assembly(p):
    nodes = array([[0, 0], [1, 0], [0.4, p[0]]])
    stiffness = zeros((6, 6))
    for a, b in [(0, 1), (1, 2), (0, 2)]:
        length = math.dist(nodes[a], nodes[b])
        c, s = (nodes[b] - nodes[a]) / length
        axis = array([-c, -s, c, s])
        dofs = [2 * a, 2 * a + 1, 2 * b, 2 * b + 1]
        stiffness[np.ix_(dofs, dofs)] += p[1] / length * np.outer(axis, axis)
    free, moved = [2, 4, 5], zeros(6)
    moved[free] = np.linalg.solve(stiffness[free][:, free], [0, p[2], -1])
    return np.linalg.norm(moved)


# Particles and differential equations


def lennard_jones_pairs(p):
    pos = np.array([[0.0, 0], [1.1, 0], [0.3, 1.2], [1.4, 1.3]])
    vel = np.zeros_like(pos)
    for _ in range(3):
        force = np.zeros((4, 2))
        for i in range(4):
            for j in range(i):
                d = pos[i] - pos[j]
                d -= 2 * p[2] * np.round(d / (2 * p[2]))
                r2 = float(np.dot(d, d))
                f = p[0] * (2 * r2**-7 - r2**-4) * d
                force[i] += f
                force[j] -= f
        vel += 0.05 * force / p[1]
        pos += 0.05 * vel
    return (pos**2).sum()


def particle_in_cell(p):
    x = (np.linspace(0.1, 5.6, 9) + 0.1 * p[0] * np.sin(np.arange(9))) % 6
    cell = np.floor(x).astype(int)
    share = x - cell
    density = np.zeros(6)
    np.add.at(density, cell, 1 - share)
    np.add.at(density, (cell + 1) % 6, share)
    field = np.cumsum(density - density.mean()) * p[1]
    return np.sum((np.arange(6.0)[cell] + field[cell] * share) ** 2) / p[2]


def bouncing_with_masks(p):
    height, speed = np.array([0.2, 0.5, 1.1, 0.05]), np.zeros(4)
    for _ in range(12):
        speed -= 0.1 * p[2]
        height += 0.1 * speed
        under = height < 0
        height[under] *= -1
        speed[under] = -p[0] * speed[under]
    return height.dot(speed) * p[1]


def runge_kutta_pendulum(p):
    def slope(state, g, damping):
        angle, speed = state
        return np.array([speed, -g * sin(angle) - damping * speed])

    path = np.zeros((7, 2))
    path[0] = p[0], 0
    for n in range(6):
        k1 = slope(path[n], p[1], p[2])
        k2 = slope(path[n] + 0.05 * k1, *p[1:])
        k3 = slope(path[n] + 0.05 * k2, *p[1:])
        k4 = slope(path[n] + 0.1 * k3, g=p[1], damping=p[2])
        path[n + 1] = path[n] + 0.1 / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return path[:, 0].var()


def epidemic_in_lists(p):
    beta, gamma, seed = p.tolist()
    s, i = [100.0], [seed]
    for _ in range(10):
        new = min(s[-1], beta * s[-1] * i[-1] / 100)
        s.append(s[-1] - new)
        i.append(max(0.0, i[-1] + new - i[-1] / (1 + gamma)))
    return np.mean(i) + np.std(np.array(s)) + np.trapezoid(i)


def kepler_by_newton(p):
    def anomaly(mean, e):
        guess = mean
        while abs(step := (guess - e * sin(guess) - mean) / (1 - e * cos(guess))) > 1e-14:
            guess -= step
        return guess

    angles = np.array(list(map(lambda m: anomaly(m * p[1], p[0] / 2), [0.3, 1.0, 2.0])))  # noqa: C417
    return np.sum(p[2] * np.cos(angles))


def thin_film_reflectance(p):
    total = np.eye(2, dtype=complex)
    for index, depth in [(1 + p[0], p[1]), (complex(1.5, 0.1 * p[2]), 0.4)]:
        c, s = cmath.cos(index * depth), cmath.sin(index * depth)
        total = total @ np.array([[c, 1j * s / index], [1j * index * s, c]])
    b, c = total.dot([1, 1.5])
    return abs((b - c) / (b + c)) ** 2


# Filters and statistics

_DATA = np.array([0.3, -0.8, 1.4, 0.2, 0.9, -0.1, 2.0, 1.1])


def garch_likelihood(p):
    omega, alpha, beta = p / 4
    variance = np.empty_like(_DATA)
    variance[0] = _DATA.var()
    for t in range(1, len(_DATA)):
        variance[t] = omega + alpha * _DATA[t - 1] ** 2 + beta * variance[t - 1]
    return sum(math.log(2 * math.pi * v) + y * y / v for v, y in zip(variance, _DATA, strict=True))


def hidden_markov_forward(p):
    move = np.ones((2, 2))
    np.fill_diagonal(move, 1 + p[:2])
    move /= move.sum(axis=1, keepdims=True)
    alpha = np.zeros((len(_DATA), 2))
    for t, y in enumerate(_DATA):
        seen = [math.exp(-((y - mean) ** 2)) for mean in (0, p[2])]
        alpha[t] = (alpha[t - 1] @ move if t else 0.5) * np.asarray(seen)
    return np.log(alpha[-1].sum())


def mixture_by_expectation_maximisation(p):
    means, widths, shares = np.array([-p[0], p[1]]), np.ones(2) * p[2], np.full(2, 0.5)
    owned = np.zeros((len(_DATA), 2))
    for _ in range(3):
        for k in range(2):
            owned[:, k] = shares[k] / widths[k] * np.exp(-(((_DATA - means[k]) / widths[k]) ** 2))
        owned /= owned.sum(1)[:, np.newaxis]
        for k, column in enumerate(owned.T):
            shares[k], means[k] = column.mean(), np.average(_DATA, weights=column)
    return means.dot(shares**2)


def gaussian_process_evidence(p):
    n = len(_DATA)
    kernel = np.empty((n, n))
    for i, j in np.ndindex(n, n):
        kernel[i, j] = p[0] * math.exp(-(((i - j) / p[1]) ** 2))
    kernel.flat[:: n + 1] += p[2]
    return _DATA.dot(np.linalg.solve(kernel, _DATA)) + np.linalg.slogdet(kernel)[1]


def recursive_filter_with_a_delay_line(p):
    delayed, out = deque([0.0, 0.0], maxlen=2), np.zeros(len(_DATA), dtype=np.float64)
    for n, sample in enumerate(_DATA):
        out[n] = p[0] * sample + 0.3 * p[1] * delayed[0] - 0.2 * p[2] * delayed[1]
        delayed.appendleft(out[n])
    return np.abs(np.fft.rfft(out))[1]


def monte_carlo_option(p):
    rng = np.random.default_rng(0)
    paths = np.ones((20, 5))
    for t in range(1, 5):
        paths[:, t] = paths[:, t - 1] * np.exp(rng.normal(0.01 * p[1], 0.1 * p[0], 20))
    closed = 0.5 * (1 + math.erf(math.log(p[2]) / math.sqrt(2)))
    return np.maximum(paths.mean(axis=1) - 1, 0).mean() + closed


def dynamic_time_warping(p):
    cost = np.full((4, 6), np.inf)
    cost[0, 0] = 0
    for i in range(1, 4):
        for j in range(1, 6):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (p[i - 1] - _DATA[j - 1]) ** 2 + best
    return cost[-1, -1]


def shortest_path(p):
    roads = {0: [(1, p[0]), (2, p[2] ** 2)], 1: [(2, p[1]), (3, 9.0)], 2: [(3, p[0] * p[1])], 3: []}
    distance, queue = np.full(4, math.inf), [(0.0, 0)]
    while queue:
        so_far, town = heapq.heappop(queue)
        if so_far < distance[town]:
            distance[town] = so_far
            for other, length in roads[town]:
                heapq.heappush(queue, (so_far + length, other))
    return distance.sum()


# Classes with state


class _Kalman:
    def __init__(self, noise, error):
        self.x, self.P = np.zeros((2, 1)), np.eye(2)
        self.F, self.H = np.array([[1.0, 1], [0, 1]]), np.array([[1.0, 0]])
        self.Q, self.R = np.diag([noise, noise / 2]), np.atleast_2d(error)
        self.log_likelihood = 0

    def predict(self):
        self.x = self.F.dot(self.x)
        self.P = self.F.dot(self.P).dot(self.F.T) + self.Q

    def update(self, z):
        y, S = z - self.H @ self.x, self.H @ self.P @ self.H.T + self.R
        gain = self.P @ self.H.T @ np.linalg.inv(S)
        self.x += gain @ y
        self.P -= gain @ S @ gain.T
        self.log_likelihood -= (y.T @ y / S).item() + math.log(S[0, 0])


def kalman_filter(p):
    tracker = _Kalman(p[0], p[1])
    tracker.x[0] = p[2]
    for z in _DATA:
        tracker.predict()
        tracker.update(z)
    return tracker.log_likelihood


@dataclass
class _Body:
    mass: float
    position: np.ndarray
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2))

    def __post_init__(self):
        self.position = np.array(self.position, dtype=float)

    @property
    def energy(self):
        return self.mass * math.hypot(*self.velocity) ** 2 / 2


def bodies_as_dataclasses(p):
    bodies = [_Body(p[0], [0, 0]), _Body(1.0, [p[1], 0]), _Body(2.0, (0, p[2]))]
    start = copy.deepcopy(bodies)
    for _ in range(3):
        for body in bodies:
            for other in (each for each in bodies if each is not body):
                d = other.position - body.position
                body.velocity += 0.1 * other.mass * d / np.linalg.norm(d) ** 3
        for body in bodies:
            body.position += 0.1 * body.velocity
    return sum(b.energy + (b.position - s.position)[0] for b, s in zip(bodies, start, strict=True))


class _Field:
    def __init__(self, n):
        self.__values = np.zeros(n + 2)

    def __getitem__(self, i):
        return self.__values[i + 1]

    def __setitem__(self, i, value):
        self.__values[i + 1] = value

    def __iter__(self):
        yield from self.__values[1:-1]


class _Solver:
    def __init__(self, n):
        self.n, self.u = n, _Field(n)

    def __call__(self, steps):
        for _ in range(steps):
            for i in range(self.n):
                self.u[i] += self.rate(i)
        return self.u

    def rate(self, i):
        return 0.2 * (self.u[i - 1] - 2 * self.u[i] + self.u[i + 1])


class _Burning(_Solver):
    def __init__(self, n, heat, barrier):
        super().__init__(n)
        self.heat, self.barrier = heat, barrier

    def rate(self, i):
        return super().rate(i) + self.heat * math.exp(-self.barrier / (1 + self.u[i]))


def solver_hierarchy(p):
    solver = _Burning(4, p[0], p[1])
    solver.u[1] = p[2]
    return sum(value**2 for value in solver(steps=3))


class _Vector(namedtuple("_Vector", "x y")):
    def __add__(self, other):
        return _Vector(float(self.x + other.x), float(self.y + other.y))

    def __rmul__(self, factor):
        return _Vector(factor * self.x, factor * self.y)

    def __neg__(self):
        return _Vector(*np.array([-self.x, -self.y]))


def projectile_with_its_own_vectors(p):
    at, speed = _Vector(0, 0), _Vector(p[2] * cos(p[0]), p[2] * sin(p[0]))
    for _ in range(5):
        speed += 0.1 * (_Vector(0, -1) + float(p[1]) * -speed)
        at = at + 0.1 * speed
    return math.degrees(math.atan2(at.y, at.x))
