"""`gb.wrap` against hand-written glue, for torch in TensorFlow and MLX and each of those in torch.

A step is the forward and backward of tanh(x) * x, on one core. The glue runs the forward once
where the libraries can, and checks nothing. One kind shares memory through DLPack, so that a write
on either side corrupts the other. The other copies through NumPy, which is safe, as `wrap` is.
"""

import os

import harness

harness.one_core()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import mlx.core as mx
import numpy as np
import tensorflow as tf
import torch

import gradbridge as gb

SIZES = {"8 floats": (8, 1.5), "4M floats": (4_000_000, 1.1)}


def in_torch(x):
    return torch.tanh(x) * x


def in_tensorflow(x):
    return tf.tanh(x) * x


def in_mlx(x):
    return mx.tanh(x) * x


def share_with_tensorflow(x):
    return tf.experimental.dlpack.from_dlpack(x.detach().contiguous().__dlpack__())


def copy_to_tensorflow(x):
    return tf.constant(x.detach().numpy())


def copy_to_torch(x):
    return torch.from_numpy(np.array(x))


def to_mlx(x):
    return mx.array(x.detach().numpy())


def torch_glue(there, back):
    """Forward and backward of the torch function, for a host whose arrays `back` makes."""

    def run(x):
        leaf = there(x).requires_grad_()
        out = in_torch(leaf)
        return back(out), lambda g: back(torch.autograd.grad(out, leaf, there(g))[0])

    return run


def mlx_host(run):
    def by_hand(x):
        out, pull = run(x)
        op = mx.custom_function(lambda _: out)
        op.vjp(lambda _, grad, __: pull(grad))
        return op(x)

    return by_hand


def tensorflow_guest(there, back):
    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = there(x)
            with tf.GradientTape() as ctx.tape:
                ctx.tape.watch(ctx.x)
                ctx.out = in_tensorflow(ctx.x)
            return back(ctx.out)

        @staticmethod
        def backward(ctx, grad):
            return back(ctx.tape.gradient(ctx.out, ctx.x, there(grad)))

    return ByHand.apply


def mlx_guest(back):
    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = to_mlx(x)
            return back(in_mlx(ctx.x))

        @staticmethod
        def backward(ctx, grad):
            return back(mx.vjp(in_mlx, [ctx.x], [to_mlx(grad)])[1][0])

    return ByHand.apply


def torch_step(fn, values):
    x, grad = torch.tensor(values, requires_grad=True), torch.ones(values.shape)
    return lambda: torch.autograd.grad(fn(x), x, grad)[0]


def tensorflow_step(fn, values):
    x, grad = tf.constant(values), tf.ones(values.shape)

    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = fn(x)
        return tape.gradient(out, x, grad)

    return step


def mlx_step(fn, values):
    x, grad = mx.array(values), mx.ones(values.shape)

    def step():
        mx.eval(both := mx.vjp(fn, [x], [grad]))
        return both[1][0]

    return step


def glue(to_torch, to_tensorflow):
    return {
        "torch in TensorFlow": tf.custom_gradient(torch_glue(to_torch, to_tensorflow)),
        "TensorFlow in torch": tensorflow_guest(to_tensorflow, to_torch),
        "torch in MLX": mlx_host(torch_glue(to_torch, to_mlx)),
        "MLX in torch": mlx_guest(to_torch),
    }


SHARING = glue(torch.from_dlpack, share_with_tensorflow)
COPYING = glue(copy_to_torch, copy_to_tensorflow)
ROUTES = {
    "torch in TensorFlow": (tensorflow_step, gb.wrap(in_torch, "torch")),
    "TensorFlow in torch": (torch_step, gb.wrap(in_tensorflow, "tensorflow")),
    "torch in MLX": (mlx_step, gb.wrap(in_torch, "torch")),
    "MLX in torch": (torch_step, gb.wrap(in_mlx, "mlx")),
}


def main():
    harness.keep_freed_memory()
    for size, (count, target) in SIZES.items():
        values = np.random.default_rng(0).standard_normal(count, np.float32)
        expected = np.tanh(values) + values / np.cosh(values) ** 2
        for label, (step_of, ours) in ROUTES.items():
            routes = {"wrap": ours, "sharing": SHARING[label], "copying": COPYING[label]}
            steps = {name: step_of(fn, values) for name, fn in routes.items()}
            for step in steps.values():
                np.testing.assert_allclose(np.asarray(step()), expected, atol=1e-5)
            seconds = harness.interleaved(steps, rounds=15)
            for name in ("sharing", "copying"):
                note = f"{seconds['wrap'] * 1e6:,.0f} us against {seconds[name] * 1e6:,.0f} us"
                ratio = seconds["wrap"] / seconds[name]
                harness.report(f"{label}, {size}, {name} glue", ratio, at_most=target, note=note)
    harness.finish()


if __name__ == "__main__":
    main()
