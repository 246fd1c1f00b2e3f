"""Call operations and a compiled function from many threads, and see whether memory stays flat.

Every round has new threads and streams, and all share the operands. Caches fill during the first
half. The status is 1 if a result is wrong, if anything grows during the second half, or if the pool
keeps more unused memory than it may.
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
# In MiB. The pool holds the most that was ever taken at once, with a cuBLAS workspace for each
# stream. When it gets there depends on the threads' timing, so its limit is not its earlier size.
POOL_SPARE, WORKSPACE = 1024, 32
# In MiB: what the driver's granularity may add.
DRIVER_SLACK = 128
TOLERANCE = {"float16": 1e-2, "float32": 1e-4}


class Case(NamedTuple):
    """A call, and the CPU's result."""

    run: Callable[[], db.Tensor]
    engine: str
    expected: np.ndarray
    #: Relative to the largest value. The convolutions' sums of small integers are exact.
    tolerance: float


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


def block(x: db.Tensor, w: db.Tensor) -> db.Tensor:
    """Return a residual block, for `compile`."""
    y = db.group_norm(db.conv2d(x, w, padding=1), 2, activation="silu")
    return db.ndimage.gaussian_filter(db.conv2d(y, w, padding=1) + x, (0, 0, 1, 1))


COMPILED = db.compile(block)
#: Functions of an (N, 8, H, W) array and an (8, 8, 3, 3) filter.
LAYERS: tuple[Callable[[db.Tensor, db.Tensor], db.Tensor], ...] = (
    COMPILED,
    lambda x, w: db.layer_norm_backward(x, db.rms_norm(x), axis=1)[0],
    lambda x, w: db.attention(*[x[0].permute(1, 2, 0)[None]] * 3, causal=True),
    lambda x, w: db.linear(x.permute(0, 2, 3, 1), w[:, :, 0, 0], activation="gelu"),
    lambda x, w: db.grid_sample(db.resize(x, (9, 9)), x[:, :2].permute(0, 2, 3, 1) / 2),
    lambda x, w: db.ndimage.gaussian_laplace(x, 1, axes=(2, 3)),
    lambda x, w: db.filter2d(db.ndimage.convolve(x[0], w[0], "float32"), w[:, :, 0, 0]),
    lambda x, w: db.rnn(x[0].permute(1, 2, 0)[:3], w[None, ..., 0, 0], w[None, ..., 1, 1] / 8)[0],
    lambda x, w: db.topk(db.cumsum(db.pad(db.where(x > 0, x, 0.5), 1), 1), 3)[0],
)


def make_case(number: int, device: db.Device) -> Case:
    """Return a case whose shape no other number gives."""
    rng = np.random.default_rng(number)
    dtype, layout = rng.choice(["float16", "float32"]), rng.choice(["NCHW", "NHWC"])
    is_layer, kind = number % 2, number // 2
    groups = 8 if kind % 5 == 4 and not is_layer else 1
    shape = (1, 8, 4 + number % 37, 4 + number // 37)
    x, w = (rng.integers(-1, 2, size).astype(dtype) for size in (shape, (8, 8 // groups, 3, 3)))
    operation, arrays, keywords = (
        (db.conv2d, {"x": x, "w": w}, {}),
        (db.conv2d, {"x": x, "w": w, "residual": x}, {"activation": "relu"}),
        (db.conv_backward_data, {"dy": x, "w": w}, {"x_shape": x.shape}),
        (db.conv_backward_filter, {"x": x, "dy": x}, {"w_shape": w.shape}),
        (db.conv2d, {"x": x, "w": w}, {"activation": "relu6"}),
    )[kind % 5]
    call = plain = functools.partial(operation, padding=1, groups=groups, **keywords)
    if is_layer:
        call, arrays = LAYERS[kind % len(LAYERS)], {"x": x, "w": w}
        plain = block if call is COMPILED else call
    with db.options(device="cpu"):
        expected = plain(**{name: db.asarray(a) for name, a in arrays.items()}).numpy()
    placed = {name: db.asarray(a, device=device).to(layout=layout) for name, a in arrays.items()}
    run, engine = functools.partial(call, **placed), "direct" if groups > 1 else "auto"
    return Case(run, engine, expected, TOLERANCE[dtype] if is_layer else 0)


def work(cases: list[Case], device: db.Device, calls: int, seed: int) -> int:
    """Make so many calls on a new stream, and return how many of those checked were wrong."""
    rng, stream, wrong = random.Random(seed), db.Stream(device), 0
    for count in range(calls):
        case = rng.choice(cases)
        with db.options(engine=case.engine, stream=stream):
            result = case.run()
        if count % CHECK_EVERY == 0:
            error = abs(result.numpy() - case.expected).max()
            wrong += not error <= case.tolerance * abs(case.expected).max()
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


def limits(middle: Reading, end: Reading, threads: int) -> Reading:
    """Return the most that the end may hold, given the allocators' granularity."""
    host = middle.host + 32 + max(end.packs - middle.packs, 0) * PACK_BYTES / MIB
    handles = middle.handles + 24 + middle.handles // 20
    reserved = middle.used + POOL_SPARE + threads * WORKSPACE
    driver = middle.driver - middle.reserved + end.reserved + DRIVER_SLACK
    return Reading(host, middle.used, reserved, driver, handles, MAX_VARIANT_PACKS)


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
    allowed = limits(readings[ROUNDS // 2 - 1], end, args.threads)
    pairs = zip(Reading._fields, end, allowed, strict=True)
    ignored = "driver" if args.shared else None
    grown = [name for name, held, most in pairs if name != ignored and held > most]
    db.release_memory()
    released = read(device)
    print("| Released", *released, sep=" | ", end=" |\n")
    if released.reserved > released.used + DRIVER_SLACK:
        grown.append("what the pool cannot release")
    verdict = f"grew: {', '.join(grown)}" if grown else "memory is flat"
    print(f"{time.perf_counter() - start:.0f} s on {device}: {wrong} wrong results; {verdict}")
    sys.exit(bool(wrong or grown))


if __name__ == "__main__":
    main()
