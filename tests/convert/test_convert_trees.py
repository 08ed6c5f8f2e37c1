"""A tree's arrays move together, and each arrives as it would alone."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from libraries import read

import gradbridge as gb
from gradbridge.adapters._arrays import batches, host_memory
from gradbridge.adapters._contract import registry


def grid(dtype="float32"):
    return host_memory.aligned_copy(np.arange(6).reshape(2, 3).astype(dtype))


MAKERS = [
    grid,
    lambda: grid().T,
    lambda: grid()[::-1],
    lambda: grid()[:0],
    lambda: grid(">f4"),
    lambda: grid("longlong"),
    lambda: grid("bool"),
    lambda: np.float32(3),
    lambda: np.broadcast_to(grid(), (2, 3)),
    lambda: torch.from_numpy(grid()),
    lambda: torch.from_numpy(grid())[:, 1],
    lambda: torch.from_numpy(grid("complex64") * 1j).conj(),
    lambda: torch.from_numpy(grid()).bfloat16(),
    lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
    lambda: jnp.asarray(grid()),
    lambda: jnp.asarray(grid("int32")),
    lambda: jnp.asarray(grid()).astype("bfloat16"),
    lambda: gb.tensor(grid()),
]


def facts(result, source):
    """What a user can tell of a result: its values, and whose memory it is."""
    view, before = (
        gb.convert(x.resolve_conj() if torch.is_tensor(x) else x, "numpy") for x in (result, source)
    )
    shares = np.shares_memory(view, before)
    return type(result), str(result.dtype), read(result).tolist(), shares, view.flags.writeable


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(MAKERS), min_size=1, max_size=8),
    st.sampled_from(["numpy", "torch", "jax"]),
    st.sampled_from([None, None, "float32", "bfloat16"]),
    st.sampled_from([None, True]),
)
def test_each_array_arrives_as_it_would_alone(makers, library, dtype, copy):
    tree, backend = [make() for make in makers], gb.Backend(library, dtype=dtype)
    for source, found in zip(tree, gb.convert(tree, backend, copy=copy), strict=True):
        assert facts(found, source) == facts(gb.convert(source, backend, copy=copy), source)


def test_tied_memory_crosses_once():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    state = model.state_dict()
    state["transposed"], state["row"] = state["0.weight"].T, state["0.weight"][0]
    for backend in "jax", gb.Backend("numpy", dtype="float16"):
        moved = gb.convert(state, backend)
        assert moved["0.weight"] is moved["1.weight"] and len(set(map(id, moved.values()))) == 5
    x = torch.ones(2, requires_grad=True)
    first, second = gb.AutodiffBridge("torch", "jax").into_target([x, x])
    (first * second).sum().backward()
    assert first is second and x.grad.tolist() == [2, 2]


@pytest.mark.parametrize(("zeros", "copy"), [(jnp.zeros(2), None), (np.zeros(2), True)])
def test_copies_that_were_independent_stay_so(zeros, copy):
    first, second = gb.convert([zeros, zeros], "torch", copy=copy)
    first += 1
    assert second.tolist() == [0, 0]


def test_torch_packs_and_unpacks_small_tensors(monkeypatch):
    """The transfer itself needs a GPU, so here the packs stay on the CPU."""
    adapter, transfers = registry.named("torch"), []
    tensors = [
        torch.arange(6.0).reshape(2, 3),
        torch.tensor(7),
        torch.tensor(8.0),
        torch.ones(0, 2),
    ]
    tensors += [torch.arange(2), torch.ones(2).bfloat16(), torch.zeros(1).bfloat16(), tensors[0].T]

    def moving(move):
        return lambda arrays, *_: transfers.append(len(arrays)) or list(map(move, arrays))

    monkeypatch.setattr(adapter, "to_host_all", moving(adapter.to_host))
    monkeypatch.setattr(adapter, "from_host_all", moving(lambda x: adapter.from_host(x, "cpu")))
    back = batches._upload(adapter, batches._download(adapter, tensors), "cuda:0")
    assert max(transfers) <= 5 and all(map(torch.equal, back, tensors))
    assert len({x.untyped_storage().data_ptr() for x in back}) == len(back)
    assert not any(x._is_view() for x in back[:5])
