"""The setting of `gb.amp.autocast`: how it is read, entered, and applied to torch."""

import itertools
import threading

import numpy as np
import pytest
import torch
from libraries import run_python

import gradbridge as gb
from gradbridge.adapters._contract import autocast


def product_dtypes():
    tape, native = gb.tensor(np.ones((1, 1), "float32")), torch.ones(1, 1)
    return {str((tape @ tape).dtype), str((native @ native).dtype).removeprefix("torch.")}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_one_block_reaches_the_tape_and_torch(dtype):
    with gb.amp.autocast(dtype):
        assert product_dtypes() == {dtype}
        with gb.amp.autocast(None):
            assert product_dtypes() == {"float32"}
        assert product_dtypes() == {dtype}
    assert product_dtypes() == {"float32"}


def test_none_suspends_torchs_own_autocast_but_the_absence_of_a_block_does_not():
    x = torch.ones(1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        with gb.amp.autocast(None):
            assert (x @ x).dtype == torch.float32
        with autocast.entered(None):
            assert (x @ x).dtype == torch.bfloat16


def test_a_setting_can_be_entered_on_another_thread():
    def later(setting):
        seen.append(product_dtypes())
        with autocast.entered(setting):
            seen.append((autocast.current(), product_dtypes()))

    seen = []
    with gb.amp.autocast("bfloat16"):
        thread = threading.Thread(target=later, args=[autocast.current()])
        thread.start()
        thread.join()
        with autocast.entered(None):
            assert (autocast.current(), product_dtypes()) == (None, {"float32"})
    assert seen == [{"float32"}, ("bfloat16", {"bfloat16"})]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_blocks_end_in_any_order(order):
    def batches(dtype):
        with gb.amp.autocast(dtype):
            yield

    dtypes = ["float16", None, "bfloat16"]
    generators = dict(enumerate(map(batches, dtypes)))
    list(map(next, generators.values()))
    for index in order:
        generators.pop(index).close()
        innermost = dtypes[max(generators)] if generators else None
        assert product_dtypes() == {innermost or "float32"}
    assert autocast.current() is None


def test_torch_sees_a_step_that_is_taken_inside_the_block():
    layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    with gb.amp.autocast("bfloat16"):
        with torch.no_grad():
            layer(x)
            layer.weight.fill_(3)
        (out := layer(x)).sum().backward()
    assert (out.item(), layer.weight.grad.item()) == (3, 1)


def test_it_reaches_a_library_that_loads_inside_the_block():
    printed = run_python("""
        import numpy as np, gradbridge as gb
        with gb.amp.autocast("bfloat16"):
            x = gb.convert(np.ones((1, 1), "float32"), "torch")
            print((x @ x).dtype)
        print((x @ x).dtype)
    """)
    assert printed.split() == ["torch.bfloat16", "torch.float32"]
