"""Giving a function a derivative of your own, with gb.primitive.

SciPy's Lambert W is compiled, and gradbridge has no rule for it. Its slope follows from its
definition, w * exp(w) = x. Written with the op's own output, that serves every order.
"""

import numpy as np
import scipy.special

import gradbridge as gb


def lambert_w(x):
    return scipy.special.lambertw(x).real


def lambert_w_vjp(grad, w, x):
    return grad / (np.exp(w) * (1 + w))


lambert_w_op = gb.primitive(lambert_w, lambert_w_vjp, reads=("output",))


def diode_current(voltage):
    """Through a diode in series with a resistor, in units that make their constants 1."""
    return lambert_w(np.exp(voltage + 1)) - 1


def main():
    """Return the circuit's conductance at a voltage of 0, which is 1/2."""
    gb.check_grads(lambert_w_op, (np.array([0.5, 3.0]),), order=2)
    current = gb.differentiable(diode_current, rules={lambert_w: lambert_w_op})
    conductance = float(gb.grad(current)(0.0))
    print(f"The conductance at rest is {conductance:.6f}.")
    return conductance


if __name__ == "__main__":
    main()
