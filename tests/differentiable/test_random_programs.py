"""Random programs with classes and special methods, against the plain call and its differences."""

import linecache
import random
import textwrap

import pytest
from plain_call import assert_right

# Each method reads or writes the buffer `self.u`.
METHODS = {
    "iter": "def __iter__(self): return (math.sin(v) for v in self.u if v > 0.4)",
    "getitem": "def __getitem__(self, i): return float(self.u[i]) * 0.5",
    "setitem": "def __setitem__(self, i, v): self.u[i] = math.cos(v)",
    "delitem": "def __delitem__(self, i): self.u[i] = self.u[i - 1] * 0.5",
    "len": "def __len__(self): return int((self.u > 0.4).sum())",
    "bool": "def __bool__(self): self.seen = self.u[2] * 1; return bool(self.u[0] > 0.4)",
    "contains": "def __contains__(self, v): self.u[1] += 0.1 * v; return self.u[2] > v",
    "reversed": "def __reversed__(self): yield from np.array([self.u[2], self.u[0]])",
    "call": "def __call__(self, v): self.u *= math.cos(v); return self.u.sum()",
    "with": """
        def __enter__(self): self.u[0] = math.sin(self.u[1]); return self.u
        def __exit__(self, *error): self.u[2] *= 0.5
    """,
    "add": "def __add__(self, o): return type(self)(self.u + getattr(o, 'u', o))",
    "radd": "def __radd__(self, o): return type(self)(np.sin(self.u) + getattr(o, 'u', o))",
    "iadd": "def __iadd__(self, o): self.u += 0.3 * getattr(o, 'u', o); return self",
    "neg": "def __neg__(self): return type(self)(1 - self.u)",
    "abs": "def __abs__(self): return math.hypot(*self.u)",
    "lt": "def __lt__(self, o): self.seen = self.u[0] * 2; return self.u[0] < o.u[1] - 0.013",
    "eq": """
        def __eq__(self, o): return (self.u[0] > 0.4) == (o.u[0] > 0.4)
        def __hash__(self): return int(self.u[0] > 0.4)
    """,
    "float": "def __float__(self): return float(self.u.mean())",
    "index": "def __index__(self): return int(self.u.argmax())",
    "round": "def __round__(self, n=0): return math.tanh(self.u[n])",
    "format": "def __format__(self, spec): return 'x' * int((self.u > 0.4).sum())",
    "getattr": """
        def __getattr__(self, name):
            if name != 'extra': raise AttributeError(name)
            return math.exp(-self.u[1] ** 2)
    """,
    "getattribute": "def __getattribute__(self, name): return super().__getattribute__(name)",
    "setattr": """
        def __setattr__(self, name, v):
            super().__setattr__(name, math.sin(v) if name == 'seen' else v)
    """,
    "array": "def __array__(self, dtype=None, copy=None): return np.array([*self.u]) * 2",
    "ufunc": """
        def __array_ufunc__(self, ufunc, method, *args, **kwargs):
            return getattr(ufunc, method)(*[np.asarray(getattr(v, 'u', v)) for v in args], **kwargs)
    """,
    "function": "def __array_function__(self, f, types, args, kwargs): return math.fsum(self.u)",
    "property": "@property\ndef level(self): return float(self.u[0]) + getattr(super(),'level',1)",
    "descriptor": "weight = Weight()",
    "mapping": "def keys(self): return []",
}
PRELUDE = """
import contextlib, copy, functools, math, operator
import numpy as np

class Weight:
    def __get__(self, owner, kind): return math.cos(owner.u[2])
    def __set__(self, owner, v): owner.u[1] = float(v)

class Scaled(np.ndarray):
    def __array_finalize__(self, parent): self.by = getattr(parent, 'by', 1.0)
    def total(self): return float(self.sum()) * self.by

class Base:
    seen, itself = 0.0, property(lambda self: self)
    def __init__(self, values):
        self.u = np.zeros(3)
        self.u[:] = values
"""
STATEMENTS = [
    "A.u[:] = np.sin(x * K)",
    "A.u[I] += 0.2 * x[I]",
    "A.u = B.u[::-1]",
    "t += sum(A)",
    "t += math.fsum(v * w for v, w in zip(A, B))",
    "t += max(A, default=0.0) + sum(sorted(A)[:1])",
    "t += sum(reversed(A))",
    "t += sum(i * v for i, v in enumerate([*A]))",
    "(first, *rest), _ = both = A, B; t += first",
    "t += len(A) * x[I]",
    "t += x[0] if A else x[1] ** 2",
    "t += (A and B or A).u[I] + (not B)",
    "t += x[I] * (x[I] * K in A)",
    "t += A[I]",
    "A[I] = x[I] * K",
    "A[I] += t",
    "del A[I]",
    "t += A(x[I])",
    "with A as (p, q, r): t += p * q + r",
    "with contextlib.ExitStack() as stack: t += stack.enter_context(A)[I]",
    "A = (A + B).itself",
    "A = (x[I] + B).itself",
    "t += float(np.sum(getattr(sum([A, B]), 'u', 0)))",
    "A = operator.iadd(A, x[I]).itself",
    "A = -B",
    "t += abs(A)",
    "t += x[I] * (A < B) + min(A, B).u[0] + (A > B < A)",
    "t += x[I] * (len({A, B}) + (A != B) + [A].count(B) + (A in [B]))",
    "t += float(A) + math.sin(B)",
    "t += [x[0], x[1], x[2]][A] + len(range(B))",
    "t += round(A, I)",
    "t += x[I] * len(f'{A:3}')",
    "t += A.extra",
    "t += getattr(A, 'level', 0) + operator.attrgetter('seen')(B)",
    "t += A.weight",
    "A.weight = x[I]",
    "t += np.asarray(A, float)[I]",
    "t += np.sum(np.multiply(A, x))",
    "t += np.mean(A) if hasattr(type(A), '__array_function__') else 0",
    "A = copy.deepcopy(B)",
    "A = copy.copy(B)",
    "s = A.u.view(Scaled); s.by = x[I]; s[I] = x[0]; t += (np.cos(s)[1:] * 2).total()",
    "t += eval('A.u[I] * x[0]')",
]


def program(seed):
    draw, text = random.Random(seed), PRELUDE
    for name, base in ("One", "Base"), ("Two", draw.choice(["Base", "One"])):
        chosen = (textwrap.dedent(x) for x in METHODS.values() if draw.random() < 0.6)
        text += f"\nclass {name}({base}):\n" + textwrap.indent("\n".join(["pass", *chosen]), "    ")
    text += "\ndef program(x):\n    a, b, t = One(0.53), Two(np.cos(x * 0.9)), x[0]\n"
    for statement in draw.choices(STATEMENTS, k=12):
        one, other = draw.sample("ab", 2)
        fill = {"A": one, "B": other, "I": str(draw.randrange(3)), "K": str(draw.uniform(0.5, 1))}
        statement = "".join(fill.get(x, x) for x in statement)
        # What a class lacks raises, and must do so in both runs.
        text += f"    try:\n        {statement}\n"
        text += (
            "    except (TypeError, AttributeError, ValueError, IndexError):\n        t = t * 1.1\n"
        )
    text += "    return np.real(t + a.seen + b.seen + a.u @ x + b.u @ x)\n"
    name, namespace = f"<program {seed}>", {"__name__": "program"}
    linecache.cache[name] = 0, None, text.splitlines(True), name
    exec(compile(text, name, "exec"), namespace)
    return namespace["program"]


@pytest.mark.parametrize("seed", range(60))
def test_value_and_gradient(seed):
    assert_right(program(seed))
