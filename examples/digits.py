"""A hybrid, mixed-precision classifier, trained by one `loss.backward()`.

A float32 torch encoder feeds a trainable float16 NumPy stage, which feeds a torch head. The same
model in pure float32 torch trains beside it, from the same weights and on the same batches.
"""

import copy

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import gradbridge as gb

WIDTH, BATCH, RATE = 64, 16, 0.1

HALF = gb.Backend("numpy", dtype="float16")
activations = gb.AutodiffBridge(gb.Backend("torch", dtype="float32"), HALF)
precision = gb.AutodiffBridge(gb.Backend("numpy", dtype="float32"), HALF)


class Hybrid:
    """`twin`, with its middle layer in NumPy. That layer's master weights stay in float32."""

    def __init__(self, twin):
        self.encoder, middle, self.head = copy.deepcopy(twin)
        arrays = gb.convert([middle[0].weight.detach().T, middle[0].bias.detach()], "numpy")
        self.stage = [gb.tensor(array, requires_grad=True) for array in arrays]
        self.parameters = [*self.encoder.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.SGD(self.parameters, RATE)
        self.scaler = gb.amp.LossScaler()

    def __call__(self, images):
        weight, bias = precision.into_target(self.stage)
        hidden = activations.into_target(self.encoder(images))
        hidden = np.tanh(hidden @ weight + bias)
        return self.head(activations.from_target(hidden))

    def step(self, images, labels):
        with gb.checkpointing("balanced"):  # casts are redone in backward, and not stored
            loss = nn.functional.cross_entropy(self(images), labels)
        self.scaler.scale(loss).backward()
        if finite := self.scaler.unscale([self.parameters, self.stage]):
            self.optimizer.step()
            for leaf in self.stage:
                leaf.data = leaf.data - RATE * leaf.grad
        self.scaler.update(finite)
        for leaf in (*self.parameters, *self.stage):
            leaf.grad = None
        return loss.item()


def main(epochs=20):
    """Train both models, and return their held-out accuracies."""
    pixels, digits = load_digits(return_X_y=True)
    split = train_test_split(
        (pixels / 16).astype("float32"), digits, test_size=0.25, stratify=digits, random_state=0
    )
    images, test_images, labels, test_labels = gb.convert(split, "torch")

    torch.manual_seed(0)
    torch.set_num_threads(1)  # at this size, threads only get in each other's way
    twin = nn.Sequential(
        nn.Sequential(nn.Linear(64, WIDTH), nn.GELU()),
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()),
        nn.Linear(WIDTH, 10),
    )
    optimizer, hybrid = torch.optim.SGD(twin.parameters(), RATE), Hybrid(twin)

    print("epoch  hybrid loss  torch loss")
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in torch.randperm(len(labels)).split(BATCH)[:-1]:
            loss = nn.functional.cross_entropy(twin(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append((hybrid.step(images[batch], labels[batch]), loss.item()))
        print("{:5}  {:11.4f}  {:10.4f}".format(epoch, *np.mean(losses, axis=0)), flush=True)

    with torch.no_grad(), gb.no_grad():
        guesses = [model(test_images).argmax(1) for model in (hybrid, twin)]
    accuracies = [(guess == test_labels).float().mean().item() for guess in guesses]
    print("Held-out accuracy: {:.1%} hybrid, {:.1%} pure float32 torch".format(*accuracies))
    return accuracies


if __name__ == "__main__":
    main()
