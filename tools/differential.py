"""Compare random convolutions, layers and filters with PyTorch's and SciPy's float64 results.

The cases are those of ``doctor --verify``. cuDNN here gets some convolutions in pieces.
A case depends on the seed and its number alone, so --only repeats one. The status is 1 if any is
wrong. It needs the extra "test".
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from tqdm import tqdm

from dnnbind._backends.cuda.ops.conv import split
from dnnbind._dispatch.plan import plan_cache
from dnnbind._verify import report
from dnnbind._verify.calls import Call
from dnnbind._verify.cases import CONVOLUTIONS, Outcome, draw, run_case
from dnnbind._verify.layers import LAYER_FAMILIES
from tests.helpers.random_calls import with_pytorch

SHARE_IN_PIECES = 1 / 8


@contextlib.contextmanager
def in_pieces(call: Call) -> Iterator[None]:
    """Make cuDNN get this call in pieces, as it does one past 2 GiB."""
    tensors = call.arrays | {"out": call.start}
    taps = tensors.get("w", tensors.get("kernel", call.start))
    limit = max(max(each.nbytes for each in tensors.values()) // 3, 8 * taps.nbytes)
    try:
        with mock.patch.object(split, "LARGEST_TENSOR", limit):
            yield
    finally:
        plan_cache().clear()


def compare(device: str | None, seed: int, number: int) -> Outcome:
    """Run one case against PyTorch."""
    case = draw(seed, number, (*CONVOLUTIONS, *LAYER_FAMILIES))
    is_split = case.kind in CONVOLUTIONS and case.rng.random() < SHARE_IN_PIECES
    with in_pieces(case.call) if is_split else contextlib.nullcontext():
        return run_case(case, device, with_pytorch)


def main() -> None:
    """Run the cases, and print each mismatch and a table of the engines."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--only", type=int, metavar="CASE")
    parser.add_argument("--device")
    parser.add_argument("--processes", type=int, default=min(multiprocessing.cpu_count(), 16))
    args, start = parser.parse_args(), time.perf_counter()
    numbers = range(args.count) if args.only is None else [args.only]
    run, outcomes = functools.partial(compare, args.device, args.seed), []
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        for outcome in tqdm(pool.map(run, numbers), total=len(numbers), disable=None):
            outcomes.append(outcome)
            if outcome.failed or args.only is not None:
                tqdm.write(f"{outcome}\n{outcome.details}")
    print(*report.table("engine", report.tally(outcomes, "engine_kind")), sep="\n")
    wrong = sum(outcome.failed for outcome in outcomes)
    seconds = time.perf_counter() - start
    print(f"{len(numbers)} cases of seed {args.seed} in {seconds:.0f} s: {wrong} mismatches")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
