"""`gb.wrap` against each library's own glue for torch, for Warp and for Dr.Jit.

A step is the forward and backward of tanh(x) * x, on one core. Warp's glue is the autograd.Function
of its manual, and Dr.Jit's is `dr.wrap`. Both share the host's memory and check nothing, so a write
on either side changes the gradient. `wrap` keeps the two sides' memory apart.

On 8 floats, each adapter is also timed alone, with its checks and copies but without the core of
`wrap`. That shows which of the two the time goes to.
"""

import time

import harness

harness.one_core()

import drjit as dr
import numpy as np
import torch
import warp as wp
from drjit.llvm.ad import TensorXf

import gradbridge as gb
from gradbridge.adapters._contract import registry

SIZES = {"8 floats": (8, 1.5), "4M floats": (4_000_000, 1.1)}
wp.config.log_level = wp.LOG_WARNING
dr.set_thread_count(1)


@wp.kernel
def gated(x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = wp.tanh(x[i]) * x[i]


def in_warp(x):
    out = wp.empty_like(x)
    wp.launch(gated, len(x), [x], [out], device=x.device)
    return out


def in_drjit(x):
    return dr.tanh(x) * x


def in_torch(x):
    return torch.tanh(x) * x


class WarpGlue(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = wp.from_torch(x.detach(), requires_grad=True)
        with wp.Tape() as ctx.tape:
            ctx.out = in_warp(ctx.x)
        return wp.to_torch(ctx.out, requires_grad=False)

    @staticmethod
    def backward(ctx, grad):
        ctx.tape.backward(grads={ctx.out: wp.from_torch(grad.contiguous())})
        return wp.to_torch(ctx.x.grad)


def copied_in(adapter, tensor):
    return adapter.from_host(tensor.detach().numpy().copy(), "cpu")


def copied_out(adapter, array):
    return torch.from_numpy(adapter.to_host(array).copy())


def guest_alone(fn, library):
    adapter = registry.named(library)

    class Alone(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (out,), ctx.pullback = adapter.vjp(lambda x: [fn(x)], [copied_in(adapter, x)])
            return copied_out(adapter, out)

        @staticmethod
        def backward(ctx, grad):
            return copied_out(adapter, ctx.pullback([copied_in(adapter, grad)])[0])

    return Alone.apply


def host_alone(x):
    adapter = registry.named("drjit")
    out = in_torch(leaf := copied_out(adapter, x).requires_grad_())

    def vjp(cotangents):
        (grad,) = torch.autograd.grad(out, leaf, copied_out(adapter, cotangents[0]))
        return [copied_in(adapter, grad)]

    return adapter.attach([x], [copied_in(adapter, out)], vjp, None)[0]


def torch_step(fn, values):
    x, grad = torch.tensor(values, requires_grad=True), torch.ones(values.shape)
    return lambda: torch.autograd.grad(fn(x), x, grad)[0]


def drjit_step(fn, values):
    given, grad = TensorXf(values.copy()), TensorXf(np.ones_like(values))

    def step():
        dr.enable_grad(x := dr.detach(given))
        out = fn(x)  # which must live until the backward has run
        dr.set_grad(out, grad)
        return dr.backward_to(x).numpy()

    return step


ROUTES = {
    "Warp in torch": (torch_step, gb.wrap(in_warp, "warp"), WarpGlue.apply),
    "Dr.Jit in torch": (
        torch_step,
        gb.wrap(in_drjit, "drjit"),
        dr.wrap("torch", "drjit")(in_drjit),
    ),
    "torch in Dr.Jit": (
        drjit_step,
        gb.wrap(in_torch, "torch"),
        dr.wrap("drjit", "torch")(in_torch),
    ),
}
ALONE = {
    "Warp in torch": guest_alone(in_warp, "warp"),
    "Dr.Jit in torch": guest_alone(in_drjit, "drjit"),
    "torch in Dr.Jit": host_alone,
}


def main():
    harness.keep_freed_memory()
    for size, (count, target) in SIZES.items():
        values = np.random.default_rng(0).standard_normal(count, np.float32)
        expected = np.tanh(values) + values / np.cosh(values) ** 2
        for label, (step_of, ours, theirs) in ROUTES.items():
            steps = {"wrap": step_of(ours, values), "glue": step_of(theirs, values)}
            if count == 8:
                steps["alone"] = step_of(ALONE[label], values)
            for step in steps.values():
                np.testing.assert_allclose(np.asarray(step()), expected, atol=1e-5)
            # As a host, dr.wrap leaks three arrays a step. New pages would slow it down.
            [np.ones_like(values) for _ in range(60)]
            seconds = harness.interleaved(steps, rounds=15, clock=time.process_time)
            note = f"{seconds['wrap'] * 1e6:,.0f} us against {seconds['glue'] * 1e6:,.0f} us"
            ratio = seconds["wrap"] / seconds["glue"]
            harness.report(f"{label}, {size}", ratio, at_most=target, note=note)
            if "alone" in steps:
                harness.report("  the adapter alone", seconds["alone"] / seconds["glue"])
    harness.finish()


if __name__ == "__main__":
    main()
