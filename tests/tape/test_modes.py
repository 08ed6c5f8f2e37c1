"""No mode or lock is left behind: not by an interrupt, a generator, a task, or a fork."""

import asyncio
import contextlib
import itertools
import os
import sys
import threading

import numpy as np
import pytest
import torch
from libraries import run_python

import gradbridge as gb
from gradbridge.autodiff._writes.scope import current_scope

BRIDGE = gb.AutodiffBridge("torch", "numpy")
OURS = os.path.dirname(gb.__file__)


def recording():
    return (gb.tensor([1.0], requires_grad=True) * 2).requires_grad


def assert_no_mode_is_on():
    x = torch.ones(1, 1, requires_grad=True)
    there = BRIDGE.into_target(x)
    product = there @ there
    assert product.dtype == np.float32
    (BRIDGE.from_target(product) + x).sum().backward()
    assert x.grad.item() == 3
    assert np.geterr()["divide"] == "warn"
    assert current_scope() is None


def across_a_bridge():
    x = torch.ones(1, requires_grad=True)
    BRIDGE.from_target(np.sin(BRIDGE.into_target(x))).sum().backward()


def on_the_tape():
    (gb.tensor([1.0], requires_grad=True) * 2).sum().backward()


def in_blocks():
    with gb.no_grad(), gb.amp.autocast():
        pass
    gb.no_grad()(int)()


def in_a_trace():
    with gb.trace() as report:
        REPORTS.append(report)


REPORTS = []
CUBE = gb.primitive(lambda x: x**3, lambda grad, out, x: 3 * x * x * grad)
PROGRAMS = [across_a_bridge, on_the_tape, in_blocks, in_a_trace, lambda: gb.grad(CUBE)(1.0)]


def interrupted(program, at):
    """The KeyboardInterrupt from the `at`th line of the program or of ours, or None if it ends."""
    lines = itertools.count()

    def tracer(frame, event, arg):
        file = frame.f_code.co_filename
        if not (
            file.startswith(OURS) or file == __file__ or "errstate" in frame.f_code.co_qualname
        ):
            return None
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return tracer

    sys.settrace(tracer)
    try:
        program()
    except KeyboardInterrupt as interrupt:
        return interrupt  # kept, with all of its frames, as a notebook keeps it
    finally:
        sys.settrace(None)
    return None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_an_interrupt_at_any_line(program):
    program()
    kept = []
    while (interrupt := interrupted(program, len(kept))) is not None:
        kept.append(interrupt)
        assert_no_mode_is_on()
    assert len(kept) > 10
    assert not any(report.crossings for report in REPORTS)
    other = threading.Thread(target=lambda: (across_a_bridge(), on_the_tape()), daemon=True)
    other.start()
    other.join(30)
    assert not other.is_alive(), "this thread still holds a lock"


def batches(mode):
    with mode:
        yield


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("shared", [False, True])
def test_generators_end_their_blocks_in_any_order(order, shared):
    off = gb.no_grad()
    modes = [off, gb.amp.autocast(), off if shared else gb.no_grad()]
    generators, ended = list(map(batches, modes)), set()
    list(map(next, generators))
    for index in order:
        list(generators[index])
        ended.add(index)
        assert recording() == ended.issuperset({0, 2})
        square = gb.tensor(np.ones((1, 1), "float32"))
        assert (square @ square).dtype == (np.float32 if 1 in ended else np.float16)
    assert_no_mode_is_on()


def test_a_generator_that_another_thread_finishes():
    generator = batches(gb.no_grad())
    next(generator)
    assert not recording()
    thread = threading.Thread(target=list, args=[generator])
    thread.start()
    thread.join()
    assert_no_mode_is_on()


def test_a_generator_that_is_left_suspended_inside_grad():
    generator = batches(gb.amp.autocast())
    assert gb.grad(lambda x: next(generator) or 2 * x)(1.0) == 2
    generator.close()
    assert_no_mode_is_on()


def test_tasks_have_modes_of_their_own():
    async def task(mode, turns):
        with mode:
            for _ in range(turns):
                await asyncio.sleep(0)
            inside = recording()
        return inside, recording()

    async def main():
        off = gb.no_grad()
        return await asyncio.gather(task(off, 1), task(contextlib.nullcontext(), 2), task(off, 3))

    assert asyncio.run(main()) == [(False, True), (True, True), (False, True)]


def test_an_async_generator_that_is_abandoned():
    async def stream():
        with gb.no_grad():
            yield
            yield

    async def main():
        async for _ in stream():
            break
        for _ in range(3):  # the loop closes it, in a task of its own
            await asyncio.sleep(0)
        return recording()

    assert asyncio.run(main())


def test_a_mode_that_is_entered_by_hand():
    off = gb.no_grad()
    with contextlib.ExitStack() as stack:
        stack.enter_context(off)
        off.__enter__()
        with off:
            assert not recording()
        off.__exit__(None, None, None)
        assert not recording()
    assert recording()


def test_a_fork_while_another_thread_holds_our_locks():
    printed = run_python("""
        import os, signal, threading, numpy as np, gradbridge as gb

        class Slow(np.ndarray):
            def __add__(self, other):
                inside.set(), forked.wait()
                return np.add(self, other)

        inside, forked = threading.Event(), threading.Event()
        w = gb.tensor(np.ones(2), requires_grad=True)
        w._node.grad = np.zeros(2).view(Slow)
        threading.Thread(target=w.sum().backward).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            v = gb.tensor(np.ones(2), requires_grad=True)
            (v * 3).sum().backward()
            os._exit(int(v.grad[0]))
        forked.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert printed == "3\n"
