"""Compare `dnnbind.compile` with the eager function, on seeded random programs.

The programs have the seeds from --seed on, so "--seed N --count 1" repeats one, and prints it.
The status is 1 if any fails.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tqdm import tqdm

import dnnbind as db
from tools.random_programs.compare import check, describe


class Worker(threading.local):
    """A thread's process. It is replaced after a crash, or an error that ruins its GPU context."""

    process: ProcessPoolExecutor | None = None

    def check(self, seed: int, device: str) -> str | None:
        """Run the program of a seed, and return a report if it fails."""
        if self.process is None:
            self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            report = self.process.submit(check, seed, device).result()
        except BrokenProcessPool:
            report = f"{describe(seed)}\nThe process died.\n"
        except Exception as error:
            report = f"# seed {seed}\nNo program could be drawn: {error!r}\n"
        if report and not self._is_usable(device):
            self.process.shutdown()
            self.process = None
        return report

    def _is_usable(self, device: str) -> bool:
        try:
            self.process.submit(db.synchronize, device).result()
        except Exception:
            return False
        return True


def main() -> None:
    """Run the programs, and print each that fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--jobs", type=int, default=min(multiprocessing.cpu_count(), 14))
    args, start = parser.parse_args(), time.perf_counter()
    device, seeds = (
        args.device or str(db.default_device()),
        range(args.seed, args.seed + args.count),
    )
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers, which fill the cores
    worker, failed = Worker(), []
    with ThreadPoolExecutor(args.jobs) as threads:
        reports = threads.map(lambda seed: worker.check(seed, device), seeds)
        for seed, report in zip(seeds, tqdm(reports, total=len(seeds), disable=None), strict=True):
            if report:
                failed.append(seed)
            if report or args.count == 1:
                tqdm.write(report or describe(seed))
                sys.stdout.flush()
    seconds = time.perf_counter() - start
    print(
        f"{len(seeds)} programs on {device} in {seconds:.0f} s: {len(failed)} failed", *failed[:50]
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
