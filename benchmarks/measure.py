"""Time and memory of one call."""

import statistics
import threading
import time
from dataclasses import dataclass
from unittest.mock import patch

import psutil

from polars_poisson.solver.systems.dense import DenseSystem

LONG = 8  # Seconds after which a call is not repeated.


@dataclass
class Result:
    """`megabytes` is the peak above the start or, for files, that of the whole process."""

    work: str
    seconds: float
    megabytes: float
    peer: str
    peer_seconds: float


def median_time(call, budget=2.0, least=3):
    """The median of repeated calls, and the last call's result."""
    times = []
    while len(times) < least or sum(times) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        if sum(times) > LONG:
            break
    return statistics.median(times), result


def peak_megabytes(call, *, whole_process=False):
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    try:
        call()
    finally:
        done.set()
        watcher.join()
    return (max(sizes) - (0 if whole_process else sizes[0])) / 1e6


def against(work, call, peer, peer_call, *, whole_process=False):
    """Our call beside another one of this process."""
    start = time.perf_counter()
    megabytes = peak_megabytes(call, whole_process=whole_process)
    first = time.perf_counter() - start
    seconds = first if first > LONG else median_time(call)[0]
    return Result(work, seconds, megabytes, peer, median_time(peer_call)[0])


def count_passes(call, rows):
    """The solver's passes over all rows, and those of them with curvature, as a remark."""
    passes, summed = [], DenseSystem._summed

    def counted(system, source, *others):
        sums = summed(system, source, *others)
        passes.extend([sums.information is not None] * (source.length == rows))
        return sums

    with patch.object(DenseSystem, "_summed", counted):
        call()
    return f" ({len(passes)} passes, {sum(passes)} with curvature)" * bool(passes)
