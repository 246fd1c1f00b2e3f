"""Call convolutions of many shapes from many threads, and see whether memory stays flat.

Every round has new threads and streams, and all share the operands. Caches fill during the first
half. The status is 1 if a result is wrong, or if anything grows during the second half.
"""

from __future__ import annotations

import argparse
import functools
import gc
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil

import dnnbind as db
from dnnbind.bindings._owner import live_handles
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cudnn._executor import MAX_VARIANT_PACKS

ROUNDS = 10
CHECK_EVERY = 100
MIB = 1 << 20
PACK_BYTES = 4096


class Case(NamedTuple):
    """A call, and the CPU's result. Its values are small integers, whose sums are exact."""

    run: Callable[..., db.Tensor]
    engine: str
    expected: np.ndarray


class Reading(NamedTuple):
    """What the process holds between two rounds. All but the last two are MiB."""

    host: float
    #: On the device: in tensors; in dnnbind's pool; and in all, as the driver counts.
    used: float
    reserved: float
    driver: float
    #: The native handles but for cuDNN's variant packs, whose cache takes long to fill.
    handles: int
    packs: int


def make_case(number: int, device: db.Device) -> Case:
    """Return a case whose shape no other number gives."""
    rng = np.random.default_rng(number)
    dtype, layout = rng.choice(["float16", "float32"]), rng.choice(["NCHW", "NHWC"])
    groups = 8 if number % 5 == 4 else 1
    shape = (1, 8, 4 + number % 37, 4 + number // 37)
    x, w = (rng.integers(-1, 2, size).astype(dtype) for size in (shape, (8, 8 // groups, 3, 3)))
    operation, arrays, keywords = (
        (db.conv2d, {"x": x, "w": w}, {}),
        (db.conv2d, {"x": x, "w": w, "residual": x}, {"activation": "relu"}),
        (db.conv_backward_data, {"dy": x, "w": w}, {"x_shape": x.shape}),
        (db.conv_backward_filter, {"x": x, "dy": x}, {"w_shape": w.shape}),
        (db.conv2d, {"x": x, "w": w}, {"activation": "relu6"}),
    )[number % 5]
    call = functools.partial(operation, padding=1, groups=groups, **keywords)
    with db.options(device="cpu"):
        expected = call(**arrays).numpy()
    placed = {name: db.asarray(a, device=device).to(layout=layout) for name, a in arrays.items()}
    return Case(functools.partial(call, **placed), "direct" if groups > 1 else "auto", expected)


def work(cases: list[Case], device: db.Device, calls: int, seed: int) -> int:
    """Make so many calls on a new stream, and return how many of those checked were wrong."""
    rng, stream, wrong = random.Random(seed), db.Stream(device), 0
    for count in range(calls):
        case = rng.choice(cases)
        with db.options(engine=case.engine):
            result = case.run(stream=stream)
        if count % CHECK_EVERY == 0:
            wrong += not np.array_equal(result.numpy(), case.expected)
    return wrong


def read(device: db.Device) -> Reading:
    """Measure the memory in use, without releasing any cache first."""
    gc.collect()
    db.synchronize(device)
    free, total = cu.cuMemGetInfo() if device != "cpu" else (0, 0)
    sizes = psutil.Process().memory_info().rss, *db.memory_info(device), total - free
    handles = live_handles()
    packs = handles.pop("cudnn.VariantPack", 0)
    return Reading(*(round(size / MIB, 1) for size in sizes), sum(handles.values()), packs)


def limits(middle: Reading, end: Reading) -> Reading:
    """Return the most that the end may hold, given the allocators' granularity."""
    host = middle.host + 32 + max(end.packs - middle.packs, 0) * PACK_BYTES / MIB
    handles = middle.handles + 64 + middle.handles // 20
    return Reading(
        host, middle.used, middle.reserved + 32, middle.driver + 32, handles, MAX_VARIANT_PACKS
    )


def main() -> None:
    """Run the rounds, and print a line for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--device", type=db.Device)
    parser.add_argument(
        "--shared", action="store_true", help="others use the GPU, so its total does not count"
    )
    args, start = parser.parse_args(), time.perf_counter()
    device = args.device or db.default_device()
    cases = [make_case(number, device) for number in range(args.shapes)]
    if device.index is not None:
        db.bindings.cuda.set_device(device.index)
    each = -(-args.calls // (ROUNDS * args.threads))
    readings, wrong = [], 0
    print("| Calls | Host, MiB | Tensors | Pool | GPU in all | Handles | Variant packs |")
    print("| --- " * 7 + "|")
    for done in range(1, ROUNDS + 1):
        seeds = range(done * args.threads, (done + 1) * args.threads)
        with ThreadPoolExecutor(args.threads) as threads:
            wrong += sum(threads.map(functools.partial(work, cases, device, each), seeds))
        readings.append(read(device))
        print(f"| {done * each * args.threads:,}", *readings[-1], sep=" | ", end=" |\n", flush=True)
    end = readings[-1]
    pairs = zip(Reading._fields, end, limits(readings[ROUNDS // 2 - 1], end), strict=True)
    ignored = "driver" if args.shared else None
    grown = [name for name, held, most in pairs if name != ignored and held > most]
    verdict = f"grew: {', '.join(grown)}" if grown else "memory is flat"
    print(f"{time.perf_counter() - start:.0f} s on {device}: {wrong} wrong results; {verdict}")
    sys.exit(bool(wrong or grown))


if __name__ == "__main__":
    main()
