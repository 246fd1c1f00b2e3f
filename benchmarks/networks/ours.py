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
from benchmarks.measure import queued_microseconds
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


class Ours(NamedTuple):
    """What was measured for dnnbind. Seconds are to a finished result, in a fresh process."""

    microseconds: float
    launches: int
    #: From weights on the device, while the cases share the machine as Inductor's do.
    cold_cache: float
    warm_cache: float
    #: Of sizes that no cache has seen, with the machine to itself.
    new_batch: float
    new_image_size: float | None = None


def time_ours(cases: Sequence[Case] = CASES) -> dict[Case, Ours]:
    """Compile the cases in parallel processes, and time one at a time."""
    with tempfile.TemporaryDirectory() as folder:
        return in_turns(functools.partial(_prepare, Path(folder)), cases)


def _prepare(folder: Path, name: str, batch: int, gpu: Lock) -> Callable[[], Ours]:
    (folder := folder / f"{name}-{batch}").mkdir()
    time_process = _fresh_processes(name, batch, folder)
    (cold,), (warm,) = time_process(False), time_process(False)
    os.environ.update(_caches(folder))
    time_calls = _compile(name, batch)
    return lambda: Ours(*time_calls(), cold, warm, *time_process(True)[1:])


def _compile(name: str, batch: int) -> Callable[[], tuple[float, int]]:
    """Compile a case and call it once. Return a function for its time and its launches."""
    module, plain, x = build(name, batch=batch)
    expected, own = reference(module, x), db.asarray(x, copy=True)
    torch.cuda.empty_cache()
    fast = db.compile(plain, freeze=True)
    check_result(fast(own), expected)

    def measure() -> tuple[float, int]:
        (microseconds,) = queued_microseconds([functools.partial(fast, own)], CALLS)
        check_result(fast(own), expected)
        return microseconds, fast.launches(own)

    return measure


def _fresh_processes(name: str, batch: int, folder: Path) -> Callable[[bool], list[float]]:
    """Return a function that times a process's first call, and if asked, those on new sizes.

    The processes' files and their disk cache are in the empty `folder`.
    """
    size, device, dtype = NETWORKS[name].size, "cuda", "float16"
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

    def run(new_sizes: bool) -> list[float]:
        paths = list(expected)[: None if new_sizes else 1]
        output = subprocess.check_output(
            [sys.executable, "-m", fresh_process.__name__, name, device, weights_file, *paths],
            cwd=Path(__file__).parents[2],
            env=os.environ | _caches(folder),
        )
        for path in paths:
            check_result(np.load(path.with_suffix(fresh_process.RESULT_SUFFIX)), expected[path])
        return json.loads(output.splitlines()[-1])

    return run


def _caches(folder: Path) -> dict[str, str]:
    """Return the variables that name dnnbind's disk cache and CUDA's, which NVRTC may use."""
    return {"DNNBIND_CACHE_DIR": str(folder / "dnnbind"), "CUDA_CACHE_PATH": str(folder / "cuda")}
