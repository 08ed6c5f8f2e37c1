"""A large result of a torch guest is copied only if the function can still reach it."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gradbridge as gb

SIZE = 2**16
HOLDERS = {  # how to keep a tensor, and how to get it back
    "itself": (lambda x: x, lambda x: x),
    "a view": (lambda x: x[:], lambda x: x),
    "detached": (torch.Tensor.detach, lambda x: x),
    "its storage": (torch.Tensor.untyped_storage, torch.empty(0).set_),
    "NumPy's view": (lambda x: x.detach().numpy(), torch.from_numpy),
    "a capsule": (lambda x: x.detach().__dlpack__(), torch.from_dlpack),
    "a weak reference": (weakref.ref, lambda reference: reference()),
}


def value_and_gradient(keep):
    """Those of `3 * x`, with what `keep` has made of each in torch."""
    kept = []

    def fn(x):
        x.register_hook(lambda grad: kept.append(keep(grad)))
        kept.append(keep(out := 3 * x))
        return out

    value, pullback = jax.vjp(gb.wrap(fn, "torch"), jnp.ones(SIZE))
    return [value, *pullback(jnp.ones(SIZE))], kept, pullback


def test_what_nobody_holds_is_handed_over():
    results, addresses, _ = value_and_gradient(torch.Tensor.data_ptr)
    assert [each.unsafe_buffer_pointer() for each in results] == addresses
    np.testing.assert_array_equal(results, 3)


def test_memory_that_is_known_by_a_weak_reference_is_copied():
    results, kept, _ = value_and_gradient(
        lambda x: (weakref.ref(x.untyped_storage()), x.data_ptr())
    )
    assert results[0].unsafe_buffer_pointer() != kept[0][1]


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_the_function_holds_is_copied(holder):
    keep, find = HOLDERS[holder]
    results, kept, _pullback = value_and_gradient(keep)
    for tensor in map(find, kept):
        if tensor is not None:
            tensor.detach().zero_()
    np.testing.assert_array_equal(results, 3)


def test_the_tape_gets_a_copy_of_a_buffer_that_the_function_reuses():
    buffer = np.zeros(1)
    noted = gb.wrap(lambda x: torch.from_numpy(buffer).copy_(x.detach()), "torch")
    assert gb.grad(lambda x: (x * noted(x) + noted(5 * x)).sum())(np.array([2.0])) == 2
