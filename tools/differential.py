"""Compare random convolutions, over all engines, with PyTorch's and SciPy's float64 results.

A case depends on the seed and its number alone, so --only repeats one. The status is 1 if any is
wrong. It needs the extra "test".
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import math
import multiprocessing
import re
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy import ndimage
from tqdm import tqdm

import dnnbind as db
from dnnbind._backends.cuda.ops.conv import split
from dnnbind._dispatch.plan import plan_cache
from tests.helpers.random_calls import KINDS, LAYERS, SMALL, Call, random_call
from tests.helpers.support import TOLERANCE, VIEW_KINDS, as_float64, awkward_view

#: The options, and how often each set is drawn.
SETTINGS = (
    ({}, 0.37),
    ({"engine": "cudnn"}, 0.2),
    ({"engine": "direct"}, 0.25),
    ({"deterministic": True}, 0.08),
    ({"workspace_limit": 0}, 0.08),
    ({"autotune": True}, 0.02),
)
MANNERS = ("call", "call", "out", "out", "plan", "capture", "again", "pieces")
SCIPY_BORDERS = {
    "constant": "constant",
    "replicate": "nearest",
    "reflect": "reflect",
    "reflect101": "mirror",
    "wrap": "wrap",
}
# From so many multiply-adds on, the manual allows a float32 gradient ten times the usual error.
MAY_TRANSFORM = 1 << 26


class Outcome(NamedTuple):
    """How one case went."""

    engine: str
    #: The largest error, as a share of what its dtype allows.
    error: float
    details: str


def random_filter(seed: list[int]) -> Call:
    """Return a call of `filter2d`, with SciPy's answer."""
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(9, 200, 2), rng.integers(1, 5))
    image = rng.integers(256, size=shape).astype(rng.choice(["uint8", "int16", "float32"]))
    kernel = rng.standard_normal(rng.integers(1, 8, 2)).astype("float32")
    border = str(rng.choice(list(SCIPY_BORDERS)))
    wide = map(as_float64, (image, kernel[..., None]))
    expected = ndimage.correlate(*wide, mode=SCIPY_BORDERS[border])
    arrays, keywords = {"image": image, "kernel": kernel}, {"border": border, "dtype": "float32"}
    start = np.full(shape, np.nan, "float32")
    return Call(rng, db.filter2d, arrays, keywords, start, expected, 255 * np.abs(kernel).sum())


def draw(seed: list[int]) -> Call:
    """Return a call: mostly a small one, as those have the most edge cases."""
    rng = np.random.default_rng([*seed, 1])
    if rng.random() < 0.04:
        return random_filter(seed)
    sizes = SMALL if rng.random() < 0.75 else LAYERS[rng.integers(len(LAYERS))]
    return random_call(rng.choice([*KINDS, "forward"]), seed, sizes)


def place(call: Call) -> dict[str, Any]:
    """Return the operands and `out` on the device: in one layout, or each with its own strides."""
    rng, arrays = call.rng, call.arrays | {"out": call.start}
    kinds = VIEW_KINDS if rng.random() < 0.4 else [rng.choice(["NCHW", "NHWC"])]
    return {name: awkward_view(rng, array, rng.choice(kinds)) for name, array in arrays.items()}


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


def compute(call: Call, manner: str, arrays: dict[str, Any]) -> tuple[db.Tensor, db.Plan]:
    """Run a call in one of the `MANNERS`."""
    inputs = {name: array for name, array in arrays.items() if name != "out"}
    arrays = inputs if manner == "call" and not call.keywords.get("beta") else arrays
    plan = db.plan(call.operation, **arrays, **call.keywords)
    run = functools.partial(call.operation, **arrays, **call.keywords)
    if manner == "plan":
        return plan(**arrays, workspace=db.empty(plan.workspace_bytes, dtype="uint8")), plan
    if manner == "capture":
        return db.capture(run)(), plan
    if manner == "again":  # with the plan and the variant pack from their caches
        run().fill(call.start)
    return run(), plan


def engine_kind(plan: db.Plan) -> str:
    """Return the kind of engine, without the engine's number or the tile's size."""
    words = re.sub(r" engine \d+|, tiles of \S+", "", plan.engine)
    return words + (", in pieces" if "\nsplit:" in plan.explain() else "")


def share_of_tolerance(call: Call, result: Any) -> float:
    """Return the largest error, where 1 is the most allowed. A NaN is an infinite one."""
    values, allowed = np.asarray(result), TOLERANCE[call.start.dtype.name] * call.scale
    if (values.shape, values.dtype) != (call.start.shape, call.start.dtype):
        return math.inf
    if "dy" in call.arrays and values.dtype == np.float32:
        taps = call.arrays.get("w", call.start)[0].size
        allowed *= 10 if call.arrays["dy"].size * taps >= MAY_TRANSFORM else 1
    error = np.abs(as_float64(values) - call.expected).max()
    return float(np.nan_to_num(error / allowed, nan=math.inf, posinf=math.inf))


def run_case(device: str | None, seed: int, number: int) -> Outcome:
    """Run one case. Where a forced engine cannot take it, "auto" does."""
    call = draw([seed, number])
    choices, shares = zip(*SETTINGS, strict=True)
    settings, manner = call.rng.choice(choices, p=shares), call.rng.choice(MANNERS)
    details = f"{call.operation.__name__}, {manner}, {settings}, {call.keywords}"
    try:
        with db.options(device=device, **settings), contextlib.ExitStack() as stack:
            details += f", {(arrays := place(call))}"
            if manner == "pieces":
                stack.enter_context(in_pieces(call))
            if "engine" in settings:
                try:
                    db.plan(call.operation, **arrays, **call.keywords)
                except db.NotSupportedError:
                    stack.enter_context(db.options(engine="auto"))
            result, plan = compute(call, manner, arrays)
            error = share_of_tolerance(call, result)
            return Outcome(engine_kind(plan), error, f"{details}\n{plan.explain()}")
    except Exception:
        return Outcome("an exception", math.inf, f"{details}\n{traceback.format_exc()}")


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
    run = functools.partial(run_case, args.device, args.seed)
    errors = collections.defaultdict(list)
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        outcomes = tqdm(pool.map(run, numbers), total=len(numbers), disable=None)
        for number, outcome in zip(numbers, outcomes, strict=True):
            errors[outcome.engine].append(outcome.error)
            if outcome.error > 1 or args.only is not None:
                tqdm.write(
                    f"case {number}: {outcome.error:.3g} of the tolerance: {outcome.details}"
                )
    print("| Engine | Cases | Largest error, as a share of the tolerance |\n| --- | --- | --- |")
    for engine, each in sorted(errors.items()):
        print(f"| {engine} | {len(each)} | {max(each):.2f} |")
    wrong = sum(error > 1 for each in errors.values() for error in each)
    seconds = time.perf_counter() - start
    print(f"{len(numbers)} cases of seed {args.seed} in {seconds:.0f} s: {wrong} mismatches")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
