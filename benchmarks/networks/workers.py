"""One process for each case: all compile side by side, then take turns to time on the GPU."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier, Lock
from typing import TypeVar

import torch

from benchmarks.measure import second_thread
from benchmarks.networks.plain import NETWORKS

Result = TypeVar("Result")
#: A network's name, and a batch size.
Case = tuple[str, int]
#: Takes a case and the GPU's lock, does the slow work, and returns the function that times.
Prepare = Callable[[str, int, Lock], Callable[[], Result]]

CASES = [(name, batch) for name in NETWORKS for batch in (1, 32)]
#: Between a pair of events.
CALLS = 20

# A worker's barrier and lock, which can only be handed over as the process starts.
_shared: list[Barrier | Lock] = []


def in_turns(prepare: Prepare[Result], cases: Sequence[Case]) -> dict[Case, Result]:
    """Return each case's result. A case that fails prints its traceback, and is left out.

    The workers import the main module, which must therefore guard its work by `__name__`.
    """
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(cases)), context.Lock()
    with ProcessPoolExecutor(len(cases), context, _start, shared) as pool:
        futures = {case: pool.submit(_work, prepare, case) for case in cases}
        results = {case: future.result() for case, future in futures.items()}
    return {case: result for case, result in results.items() if result is not None}


def _start(barrier: Barrier, gpu: Lock) -> None:
    _shared[:] = barrier, gpu
    torch.set_num_threads(1)


def _work(prepare: Prepare[Result], case: Case) -> Result | None:
    barrier, gpu = _shared
    with second_thread(), torch.no_grad():
        measure = _attempt(case, lambda: prepare(*case, gpu))
        barrier.wait()
        with gpu:
            result = measure and _attempt(case, measure)
        barrier.wait()  # a process that exits would disturb the one that is timing
    return result


def _attempt(case: Case, work: Callable[[], Result]) -> Result | None:
    try:
        return work()
    except (Exception, SystemExit):
        print(f"{case[0]}, batch {case[1]}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        return None
