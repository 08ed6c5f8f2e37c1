"""An array library whose arrays have no attributes and no operators at all, and its adapter.

Whatever gradbridge does with such an array, it must do through the adapter.
"""

import weakref

import numpy as np

from gradbridge.adapters import HostAdapter


class Bare:
    __slots__ = ("__weakref__",)


# All that is known of an array: its values, and for each parent a function to that one's gradient.
VALUES, PARENTS = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
WATCHED = weakref.WeakSet()


def bare(values, *parents):
    array = Bare()
    VALUES[array], PARENTS[array] = np.asarray(values), parents
    return array


def add(x, y):
    return bare(VALUES[x] + VALUES[y], (x, lambda g: g), (y, lambda g: g))


def multiply(x, y):
    a, b = VALUES[x], VALUES[y]
    return bare(a * b, (x, lambda g: g * b), (y, lambda g: g * a))


def is_recorded(array):
    return array in WATCHED or any(is_recorded(parent) for parent, _ in PARENTS[array])


def backward(array, grad, totals):
    if array in totals:
        totals[array] = totals[array] + grad
    for parent, pull in PARENTS[array]:
        backward(parent, pull(grad), totals)


class BareAdapter(HostAdapter):
    name = "bare"
    immutable = honours_read_only = True

    def owns(self, array):
        return type(array) is Bare

    def native_dtype(self, name):
        return np.dtype(name) if name in ("bool", "int32", "float32", "float64") else None

    def dtype_of(self, array):
        return VALUES[array].dtype.name

    def shape_of(self, array):
        return VALUES[array].shape

    def to_host(self, array):
        return VALUES[array]

    def from_host(self, host, device):
        return bare(host)

    def traced(self, array):
        return "an array that is being differentiated" if is_recorded(array) else None

    def detach(self, array):
        return bare(VALUES[array])

    def stack(self, arrays):
        rows = [(row, lambda g, i=i: g[i]) for i, row in enumerate(arrays)]
        return bare([VALUES[row] for row in arrays], *rows)

    def unstack(self, array):
        picks = np.eye(len(VALUES[array]), dtype=VALUES[array].dtype)
        pulls = [lambda g, pick=pick: np.multiply.outer(pick, g) for pick in picks]
        return [bare(row, (array, pull)) for row, pull in zip(VALUES[array], pulls, strict=True)]

    def move_natively(self, array, device, dtype):
        return bare(VALUES[array].astype(dtype), (array, lambda g: g.astype(VALUES[array].dtype)))

    def vjp(self, fn, primals):
        leaves = list(map(self.detach, primals))
        WATCHED.update(leaves)
        outputs = fn(*leaves)
        WATCHED.difference_update(leaves)

        def pullback(cotangents):
            totals = {leaf: np.zeros_like(VALUES[leaf]) for leaf in leaves}
            for output, cotangent in zip(outputs, cotangents, strict=True):
                if cotangent is not None:
                    backward(output, VALUES[cotangent], totals)
            return [bare(totals[leaf]) for leaf in leaves]

        return outputs, pullback

    def attach(self, inputs, outputs, vjp, jvp):
        def edge(i, o):
            def pull(g):
                grad = vjp([bare(g) if each == o else None for each in range(len(outputs))])[i]
                return np.zeros_like(VALUES[inputs[i]]) if grad is None else VALUES[grad]

            return inputs[i], pull

        edges = [[edge(i, o) for i in range(len(inputs))] for o in range(len(outputs))]
        return [bare(VALUES[output], *each) for output, each in zip(outputs, edges, strict=True)]
