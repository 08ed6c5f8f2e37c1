"""`gb.trace`."""

import gc
import inspect
import weakref

import numpy as np
import pytest
import torch
from libraries import close, leaf

import gradbridge as gb

HALF = gb.AutodiffBridge(gb.Backend("torch", dtype="float32"), gb.Backend("numpy", dtype="float16"))


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def test_each_crossing_says_what_moved_why_and_where():
    array = np.ones(4, "float32")
    with gb.trace() as report:
        _, line = gb.convert([array, array[::-1]], "torch"), here()
    gb.convert(array, "torch")
    shared, copied = report.crossings
    assert (shared.copied, copied.copied, copied.reason) == (False, True, "negative strides")
    assert (copied.source, copied.target.library) == (("numpy", "cpu", "float32"), "torch")
    assert (copied.direction, copied.nbytes, copied.line) == ("forward", 16, line)
    assert report.bytes_copied == 16


@pytest.mark.parametrize("library", ["numpy", "jax", "torch"])
def test_backward_crossings_name_the_forward_line(library):
    bridge = gb.AutodiffBridge(HALF.source, gb.Backend(library, dtype="float16"))
    with gb.trace() as report:
        there, first = bridge.into_target(leaf("torch", [1, 2])), here()
        back, second = bridge.from_target(there), here()
        back.sum().backward()
    assert [(x.direction, x.target.dtype, x.nbytes, x.line) for x in report.crossings] == [
        ("forward", "float16", 4, first),
        ("forward", "float32", 8, second),
        ("backward", "float16", 4, second),
        ("backward", "float32", 8, first),
    ]


def test_stored_and_replayed_bytes():
    reports = {}
    for strategy in ("none", "balanced"):
        weight, x = leaf("torch", np.ones((32, 32))), leaf("numpy", np.ones((32, 32)), "float16")
        with gb.trace() as reports[strategy], gb.checkpointing(strategy):
            for _ in range(2):
                h = np.tanh(x @ HALF.into_target(weight))
                (h @ h).sum().backward()
    plain, balanced = reports.values()
    size = 2 * 32 * 32
    assert (plain.bytes_stored // size, plain.bytes_replayed) == (4, 0)
    assert (balanced.bytes_stored // size, balanced.replayed) == (2, {"transfer": 2 * size})
    assert [x.direction for x in balanced.crossings[:3]] == ["forward", "replay", "backward"]


def test_float16_gradients_that_are_lost():
    x = leaf("torch", [1, 1, 1, 1])
    with gb.trace() as report:
        y = HALF.from_target(HALF.into_target(x) * 1e-3)
        y.backward(torch.tensor([1e6, 1e-9, 1e-6, 1.0]))
    arrival = report.crossings[2]
    assert (arrival.overflowed, arrival.flushed) == (1, 1)
    assert report.roundings == [("multiply", 0, 1)]
    assert "1 overflowed and 2 flushed to zero" in str(report)
    assert x.grad[:3].tolist() == [np.inf, 0, 0]


def test_wrap_is_heard_in_both_passes():
    x = leaf("torch", [1, 2])
    with gb.trace() as report:
        gb.wrap(lambda x: x * x, "jax")(x).sum().backward()
    close(x.grad, [2, 4], 0)
    assert [(x.direction, x.target.library) for x in report.crossings] == [
        ("forward", "jax"),
        ("forward", "torch"),
        ("backward", "jax"),
        ("backward", "torch"),
    ]


def test_a_loop_reads_as_one_row():
    with gb.trace() as report:
        for _ in range(3):
            gb.convert(np.ones(256, "float32"), "torch", dtype="float16")
    header, row, *_ = str(report).splitlines()
    assert header.split()[:3] == ["pass", "source", "target"]
    assert "  3  " in row and "1.5 KiB" in row and "copied: a cast to float16" in row
    chart = report.to_mermaid().splitlines()
    assert chart[:3] == [
        "flowchart LR",
        '    n0["numpy cpu float32"]',
        '    n1["torch cpu float16"]',
    ]
    assert chart[3].startswith("    n0 -->|") and len(chart) == 4


def test_names_from_user_code_stay_text():
    name = '<img src=x>"]|`*\nclick n0 href'

    def forward(x):
        return x * 2

    forward.__name__ = name
    op = gb.primitive(forward, lambda grad, *_: grad)
    code = compile("op(HALF.into_target(leaf('torch', [1])))", name, "exec")
    with gb.trace() as report:
        exec(code, {**globals(), "op": op})
    page, chart = report._repr_html_(), report.to_mermaid()
    assert "<img" not in page and page.count("&lt;img") == 2
    label = chart.splitlines()[-1].split('|"')[1].split('"|')[0].replace("<br>", "")
    assert len(chart.splitlines()) == 4 and not set(label) & set('<>"]|`*')


def test_a_trace_keeps_no_array_and_ends_with_its_block():
    with pytest.raises(KeyError), gb.trace() as report:
        array = np.ones(4)
        alive = weakref.ref(array)
        gb.convert(array, "torch")
        raise KeyError
    gb.convert(array, "torch")
    del array
    gc.collect()
    assert alive() is None and len(report.crossings) == 1
