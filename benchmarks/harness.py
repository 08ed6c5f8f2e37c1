"""Interleaved timing, and reporting against a target. Import it before any array library."""

import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable

_missed: list[str] = []


def one_core() -> None:
    """Pin this process, and the thread pools that start after this call, to one core."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def keep_freed_memory():
    """Stop glibc from handing large blocks back to the system between steps.

    Whether it does depends on the order of earlier allocations. It then triples the time of
    whichever route it hits, in page faults that have nothing to do with that route.
    """
    if sys.platform == "linux":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in (trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25):
            ctypes.CDLL(None).mallopt(option, size)


def interleaved(
    runs: dict[str, Callable[[], object]],
    *,
    rounds: int = 21,
    seconds: float = 0.03,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds per call. Each round gives every run a turn, so that noise hits all alike."""

    def timed(run: Callable[[], object], calls: int) -> float:
        start = clock()
        for _ in range(calls):
            run()
        return (clock() - start) / calls

    for run in runs.values():
        run()
    calls = {name: max(1, int(seconds / timed(run, 2))) for name, run in runs.items()}
    samples = [{name: timed(run, calls[name]) for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in runs}


def report(label: str, figure: float, *, at_most: float | None = None, note: str = "") -> None:
    """Print one figure, beside its target if it has one."""
    verdict = ""
    if at_most is not None:
        verdict = f"target {at_most:g}: {'met' if figure <= at_most else 'MISSED'}"
        if figure > at_most:
            _missed.append(label)
    print(f"{label:<62} {figure:8.3f}  {verdict:<20} {note}".rstrip(), flush=True)
    if path := os.environ.get("GRADBRIDGE_FIGURES"):  # where tests/gpu/run.py collects them
        with open(path, "a") as figures:
            print(json.dumps([label, float(figure), at_most, note]), file=figures)


def compare(
    label: str,
    ours: Callable[[], object],
    baseline: Callable[[], object],
    at_most: float | None = None,
    *,
    wait: Callable[[object], object],
    rounds: int = 21,
) -> None:
    """Report our time over the baseline's. `wait(result)` returns once a device has finished."""
    runs = {"ours": lambda: wait(ours()), "baseline": lambda: wait(baseline())}
    times = interleaved(runs, rounds=rounds)
    note = f"{times['ours'] * 1e3:.3f} ms against {times['baseline'] * 1e3:.3f} ms"
    report(label, times["ours"] / times["baseline"], at_most=at_most, note=note)


def finish() -> None:
    """Exit, with a failure if any target was missed."""
    sys.exit(f"Missed: {'; '.join(_missed)}" if _missed else 0)
