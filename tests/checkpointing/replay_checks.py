"""Comparing "balanced" with plain torch, from outside the library."""

import collections
import contextlib
import weakref
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradbridge as gb
from gradbridge.adapters._torch import private

plain = contextlib.nullcontext


def balanced():
    return gb.checkpointing("balanced")


def bf16(enabled=True):
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled)


class Spy(TorchDispatchMode):
    """Counts the operators that run under it, and the bytes that they made and that still live."""

    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()
        self.peak = 0
        self._made = weakref.WeakSet()
        self._cloning = mock.patch.object(private, "lazy_clone", self._lazy_clone)

    def __enter__(self):
        self._cloning.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._cloning.stop()
        super().__exit__(*error)

    def _lazy_clone(self, tensor, clone=private.lazy_clone):
        """A snapshot is made unseen by modes, and can outlive the storage that it copies."""
        copy = clone(tensor)
        if tensor.untyped_storage() in self._made:
            self._made.add(copy.untyped_storage())
        return copy

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op.__name__.partition(".")[0]] += 1
        result = op(*args, **(kwargs or {}))
        self._made |= _storages(result) - _storages((args, kwargs))
        self.peak = max(self.peak, self.alive())
        return result

    def alive(self):
        with private.unobserved():  # a snapshot and its original have one address
            views = [torch.empty(0, dtype=torch.uint8).set_(each) for each in self._made]
        return sum({torch._C._data_address(each): len(each) for each in views}.values())


def _storages(tree):
    dense = (each for each in tree_leaves(tree) if getattr(each, "layout", None) is torch.strided)
    return {each.untyped_storage() for each in dense}


def held(strategy, forward):
    """The bytes that a forward leaves alive for its backward."""
    with Spy() as spy, strategy():
        loss = forward()
    assert loss.requires_grad
    return spy.alive()


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def assert_like_plain(run):
    """`run(strategy)` must return the same tensors under both strategies, from the same seed."""
    torch.manual_seed(0)
    expected = run(plain)
    torch.manual_seed(0)
    assert_same_bits(run(balanced), expected)


def grads(loss, leaves, **options):
    return torch.autograd.grad(loss, list(leaves), **options)


def leaf(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


class Block(nn.Module):
    """A transformer block."""

    def __init__(self, width=32, dropout=0.0):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.dropout = nn.Linear(width, width), nn.Dropout(dropout)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


def transformer(dropout=0.0, depth=3):
    return nn.Sequential(*(Block(dropout=dropout) for _ in range(depth))), torch.randn(2, 16, 32)


def convnet(affine=True):
    def stage(activation):
        return nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, affine=affine), activation

    layers = *stage(nn.ReLU(inplace=True)), *stage(nn.SiLU(inplace=True)), *stage(nn.Hardswish())
    return nn.Sequential(*layers, nn.Conv2d(4, 4, 1)), torch.randn(4, 4, 12, 12)


def score(output):
    return output.float().sin().sum()
