"""A CUDA kernel with a hand-written derivative, as a layer of a torch model. It needs a GPU.

    python examples/cupy_kernel.py

The layer integrates dx/dt = rate * sin(x) for one unit of time, with a learned rate per column.
Written in torch, it would store arrays at every step. These kernels keep the steps in registers.
"""

import cupy
import numpy as np
import torch

import gradbridge as gb

SOURCE = r"""
extern "C" __global__ void flow(
    const float* start, const float* rates, float* end, long long size, int columns, int steps
) {
    long long i = (long long) blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= size) return;
    float x = start[i], rate = rates[i % columns], dt = 1.0f / steps;
    for (int step = 0; step < steps; ++step) x += dt * rate * sinf(x);
    end[i] = x;
}

// The same steps, carrying the derivatives of x for its start and for the rate.
extern "C" __global__ void flow_backward(
    const float* start, const float* rates, const float* grad, float* for_start, float* for_rate,
    long long size, int columns, int steps
) {
    long long i = (long long) blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= size) return;
    float x = start[i], rate = rates[i % columns], dt = 1.0f / steps, by_start = 1, by_rate = 0;
    for (int step = 0; step < steps; ++step) {
        float growth = 1 + dt * rate * cosf(x);
        by_start *= growth;
        by_rate = by_rate * growth + dt * sinf(x);
        x += dt * rate * sinf(x);
    }
    for_start[i] = grad[i] * by_start;
    for_rate[i] = grad[i] * by_rate;
}
"""
KERNELS = {name: cupy.RawKernel(SOURCE, name) for name in ("flow", "flow_backward")}
THREADS = 256


def launch(name, inputs, outputs, steps):
    """Run a kernel on float32 inputs, of which the first is a matrix, into new such matrices."""
    inputs = [cupy.ascontiguousarray(each) for each in inputs]  # a kernel sees only an address
    x = inputs[0]
    results = [cupy.empty_like(x) for _ in range(outputs)]
    sizes = np.int64(x.size), np.int32(x.shape[1]), np.int32(steps)
    KERNELS[name]((x.size // THREADS + 1,), (THREADS,), (*inputs, *results, *sizes))
    return results


def forward(x, rates, *, steps):
    return launch("flow", [x, rates], 1, steps)[0]


def vjp(grad, output, x, rates, *, steps):
    for_start, for_rate = launch("flow_backward", [x.data, rates.data, grad.data], 2, steps)
    return for_start, for_rate.sum(axis=0)


flow = gb.primitive(forward, vjp, reads=("inputs",))


def flow_in_torch(x, rates, *, steps):
    for _ in range(steps):
        x = x + rates * x.sin() / steps
    return x


class Flow(torch.nn.Module):
    def __init__(self, columns, function):
        super().__init__()
        self.rates, self.function = torch.nn.Parameter(torch.randn(columns)), function

    def forward(self, x):
        return self.function(x, self.rates, steps=32)


def train(function, device, steps):
    """The loss at each step of fitting a small model around the layer."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 64), Flow(64, function), torch.nn.Linear(64, 1))
    x = torch.randn(256, 2).to(device)
    optimizer, losses = torch.optim.Adam(model.to(device).parameters(), lr=1e-2), []
    for _ in range(steps):
        loss = torch.nn.functional.mse_loss(model(x), x.sin().prod(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps=100):
    # With dtype=, the kernels get float32 whatever the model computes in.
    kernel = gb.wrap(flow, "cupy", dtype="float32")
    for name, function in ("CuPy kernel", kernel), ("plain torch", flow_in_torch):
        losses = train(function, "cuda", steps)
        print(f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
