"""The example of a textbook solver inside a torch model."""

import numpy as np
import torch
import wave_inversion as example
from numpy.testing import assert_allclose


def test_the_solvers_gradient_in_torch():
    speed = example.true_speed()
    direction = np.random.default_rng(0).normal(size=speed.shape)
    tracked = torch.tensor(speed, requires_grad=True)
    example.solve(tracked)[0].square().sum().backward()
    up, down = (np.sum(example.simulate(speed + h * direction)[0] ** 2) for h in (1e-6, -1e-6))
    assert_allclose(np.sum(tracked.grad.numpy() * direction), (up - down) / 2e-6, rtol=1e-6)


def test_training_lowers_the_loss():
    losses = example.main(steps=12)
    assert losses[-1] < losses[0] / 2
