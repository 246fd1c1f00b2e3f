"""Plain calls of `dnnbind.compile`'s function, and the time to its first result."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import dnnbind as db
from benchmarks.measure import queued_microseconds, second_thread
from benchmarks.networks import fresh_process
from benchmarks.networks.modules import (
    build,
    check_result,
    images,
    reference,
    seeded_module,
    weights_of,
)
from benchmarks.networks.plain import NETWORKS
from benchmarks.networks.workers import CALLS, CASES, Case, in_turns

_MORE_IMAGES, _MORE_PIXELS = 2, 64


class FirstResults(NamedTuple):
    """Seconds from weights on the device to a finished result, in a fresh process."""

    cold_cache: float
    warm_cache: float
    #: The next calls of the process whose cache was cold, so that no cache has seen their sizes.
    new_batch: float
    new_image_size: float | None = None


class Ours(NamedTuple):
    """What was measured for dnnbind."""

    microseconds: float
    launches: int
    first_results: FirstResults | None = None


def time_one(name: str, batch: int) -> Ours:
    """Compile and time a case in this process."""
    with second_thread():
        return _compile(name, batch)()


def time_ours(cases: Sequence[Case] = CASES, *, first_results: bool = True) -> dict[Case, Ours]:
    """Compile the cases in parallel processes, and time one at a time.

    Without `first_results`, no fresh processes are timed, and the usual disk cache is used.
    """
    with tempfile.TemporaryDirectory() as folder:
        return in_turns(functools.partial(_prepare, Path(folder) if first_results else None), cases)


def _prepare(folder: Path | None, name: str, batch: int, gpu: Lock) -> Callable[[], Ours]:
    if folder is None:
        return _compile(name, batch)
    (folder := folder / f"{name}-{batch}").mkdir()
    first_results = time_first_results(name, batch, folder)
    os.environ.update(_caches(folder))  # which are now warm
    measure = _compile(name, batch)
    return lambda: measure()._replace(first_results=first_results)


def _compile(name: str, batch: int) -> Callable[[], Ours]:
    """Compile a case and call it once. Return the function that times it."""
    module, plain, x = build(name, batch=batch)
    expected, own = reference(module, x), db.asarray(x, copy=True)
    torch.cuda.empty_cache()
    fast = db.compile(plain, freeze=True)
    check_result(fast(own), expected)

    def measure() -> Ours:
        (microseconds,) = queued_microseconds([functools.partial(fast, own)], CALLS)
        check_result(fast(own), expected)
        return Ours(microseconds, fast.launches(own))

    return measure


def time_first_results(
    name: str, batch: int, folder: Path, device: str = "cuda", dtype: str = "float16"
) -> FirstResults:
    """Time two fresh processes, whose files and disk cache are in the empty `folder`."""
    size = NETWORKS[name].size
    module = seeded_module(name, device, dtype, size)
    weights_file = folder / "weights.npz"
    np.savez(weights_file, **{key: w.cpu().numpy() for key, w in weights_of(module).items()})
    shapes = [(batch, size), (batch + _MORE_IMAGES, size)]
    if NETWORKS[name].takes_any_size:
        shapes.append((batch, size + _MORE_PIXELS))
    expected = {}
    for i, shape in enumerate(shapes):
        x, path = images(*shape, device, dtype), folder / f"images{i}.npy"
        np.save(path, x.movedim(1, 3).cpu().numpy())
        expected[path] = reference(module, x).cpu()
    torch.cuda.empty_cache()

    def run(paths: list[Path]) -> list[float]:
        output = subprocess.check_output(
            [sys.executable, "-m", fresh_process.__name__, name, device, weights_file, *paths],
            cwd=Path(__file__).parents[2],
            env=os.environ | _caches(folder),
        )
        for path in paths:
            check_result(np.load(path.with_suffix(fresh_process.RESULT_SUFFIX)), expected[path])
        return json.loads(output.splitlines()[-1])

    cold, *new_sizes = run(list(expected))
    (warm,) = run(list(expected)[:1])
    return FirstResults(cold, warm, *new_sizes)


def _caches(folder: Path) -> dict[str, str]:
    """Return the variables that name dnnbind's disk cache and CUDA's, which NVRTC may use."""
    return {"DNNBIND_CACHE_DIR": str(folder / "dnnbind"), "CUDA_CACHE_PATH": str(folder / "cuda")}
