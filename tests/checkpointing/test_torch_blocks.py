"""However blocks begin and end, each applies to its own code, and torch's stacks end up empty."""

import asyncio
import contextlib
import functools
import gc
import itertools
import os
import sys
import threading

import pytest
import torch
from libraries import run_python
from replay_checks import Spy, assert_same_bits, balanced, grads, leaf

import gradbridge as gb
from gradbridge.adapters._torch import private

OURS = os.path.dirname(gb.__file__)
BLOCKS = {
    "balanced": balanced,
    "none": functools.partial(gb.checkpointing, "none"),
    "int8": functools.partial(gb.checkpointing, "none", compress="int8"),
    "no block": contextlib.nullcontext,
}


def in_force():
    """Which kind of block the running code is in, by what happens to a saved tensor."""
    w = leaf(64, 64)
    with gb.trace() as report:
        (torch.nn.functional.silu(w @ w) + w.exp()).sum().backward()
    return "int8" if report.compressed else "balanced" if report.replayed else "none"


def assert_nothing_is_left():
    assert torch._C._len_torch_dispatch_stack() == 0
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


@pytest.mark.parametrize("names", list(itertools.permutations(BLOCKS, 3)), ids=", ".join)
def test_each_task_has_its_own_block(names):
    async def task(name, turns):
        seen = set()
        with BLOCKS[name]():
            for _ in range(turns):
                await asyncio.sleep(0)
                seen.add(in_force())
        return seen, in_force()

    async def main():
        return await asyncio.gather(*map(task, names, (2, 1, 3)))

    assert asyncio.run(main()) == [({x.replace("no block", "none")}, "none") for x in names]
    assert_nothing_is_left()


def suspended_in(block):
    def generator():
        with block():
            yield

    next(running := generator())
    return running


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_generators_end_their_blocks_in_any_order(order):
    names = ["balanced", "none", "int8"]
    generators = {name: suspended_in(BLOCKS[name]) for name in names}
    for index in order:
        generators.pop(names[index]).close()
        assert in_force() == ["none", *generators][-1]
    assert_nothing_is_left()


def test_a_block_that_ends_under_other_modes_and_hooks():
    packed, generator, w = [], suspended_in(balanced), leaf(4)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t)
    with Spy() as spy, hooks:
        generator.close()
        w.sin()
    assert (spy.calls["sin"], len(packed)) == (1, 1)
    assert_nothing_is_left()


def test_a_block_that_another_thread_ends_lies_idle_until_the_next():
    thread = threading.Thread(target=suspended_in(BLOCKS["int8"]).close)
    thread.start()
    thread.join()
    assert in_force() == "none"
    with BLOCKS["none"]():
        pass
    assert_nothing_is_left()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_line():
    w, kept = leaf(2), []

    def program():
        with balanced():
            loss = w.exp()
            with gb.checkpointing("none"):
                pass
        return grads(loss, [w], grad_outputs=torch.ones(2))

    def tracer(frame, event, arg):
        if frame.f_code is not program.__code__ and not frame.f_code.co_filename.startswith(OURS):
            return None
        if event == "line" and next(lines) == len(kept):
            raise KeyboardInterrupt
        return tracer

    expected = program()
    while True:
        lines = itertools.count()
        sys.settrace(tracer)
        try:
            program()
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)  # with all of its frames, as a notebook keeps it
        else:
            if next(lines) <= len(kept):
                break
            kept.append(None)  # it fell in a destructor
        finally:
            sys.settrace(None)
        assert_nothing_is_left()
        assert torch.is_grad_enabled()
    assert len(kept) > 100
    assert_same_bits(program(), expected)


def interrupts(program):
    """Run the program again and again, with a Ctrl-C at each call and each return from C."""

    def profile(frame, event, arg):
        if event in ("call", "c_return") and next(events) == point:
            raise KeyboardInterrupt

    program()
    for point in itertools.count():
        events = itertools.count()
        try:
            sys.setprofile(profile)
            program()
        except BaseException:  # torch may have wrapped it
            pass
        finally:
            sys.setprofile(None)
        if next(events) <= point:
            return
        gc.collect(0)  # which closes any generator that the interrupt left suspended
        yield


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_call_leaves_autograd_on():
    x = leaf(64, 64)

    def program():
        with balanced():
            torch.nn.functional.dropout(x, 0.1)  # its mask is packed, by ops that are not recorded

    recorded = [(x * 2).requires_grad for _ in interrupts(program)]
    assert len(recorded) > 100
    assert all(recorded)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_call_gives_a_tracer_its_modes_back():
    def program():
        with private.no_tracing():
            assert private.modes() == []

    with Spy() as outer, Spy() as inner:
        found = [private.modes() for _ in interrupts(program)]
    assert len(found) > 10
    assert all(modes == [outer, inner] for modes in found)


def test_a_fork_during_another_threads_replay():
    printed = run_python("""
        import os, signal, threading, torch, gradbridge as gb
        from torch.utils._python_dispatch import TorchDispatchMode

        class Pause(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                if op is torch.ops.aten.exp.default:
                    inside.set(), forked.wait()
                return op(*args, **(kwargs or {}))

        def saved():
            with gb.checkpointing("balanced"):
                return torch.zeros(1, requires_grad=True).exp().grad_fn

        def replay(node):
            with Pause():
                node._saved_result

        inside, forked = threading.Event(), threading.Event()
        threading.Thread(target=replay, args=[saved()]).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(int(saved()._saved_result) + torch._C._len_torch_dispatch_stack())
        forked.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert printed == "1\n"
