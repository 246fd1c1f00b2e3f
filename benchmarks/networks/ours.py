"""Plain calls of a compiled network, and the time to its first result."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.measure import queued_microseconds
from benchmarks.networks import fresh_process
from benchmarks.networks.front_ends import FrontEnd, Onnx, Plain, Torch
from benchmarks.networks.modules import (
    check_result,
    images,
    reference,
    seeded_module,
)
from benchmarks.networks.plain import NETWORKS
from benchmarks.networks.workers import CALLS, CASES, Case, in_turns

_MORE_IMAGES, _MORE_PIXELS = 2, 64


class Ours(NamedTuple):
    """What was measured for dnnbind. Seconds are to a finished result, in a fresh process."""

    microseconds: float
    launches: int
    #: From loading the network, while the cases share the machine as Inductor's do.
    cold_cache: float
    warm_cache: float
    #: From the start of the process, with a warm cache. This and the rest have the machine to
    #: themselves, except through PyTorch.
    from_start: float
    #: Of sizes that no cache has seen.
    new_batch: float
    new_image_size: float | None
    #: Of a size after those. Dynamo has stopped tracing by then, unless it began at a batch of 1.
    further_size: float


def time_ours(front_end: FrontEnd, cases: Sequence[Case] = CASES) -> dict[Case, Ours]:
    """Compile the cases in parallel processes, and time one at a time."""
    with tempfile.TemporaryDirectory() as folder:
        return in_turns(functools.partial(_prepare, front_end, Path(folder)), cases)


def _prepare(
    front_end: FrontEnd, folder: Path, name: str, batch: int, gpu: Lock
) -> Callable[[], Ours]:
    (folder := folder / f"{name}-{batch}").mkdir()
    size, path = NETWORKS[name].size, folder / f"network{front_end.suffix}"
    module = seeded_module(name, "cuda", "float16", size)
    front_end.save(name, module, path)
    shapes = [(batch, size), (batch + _MORE_IMAGES, size)]
    if NETWORKS[name].takes_any_size:
        shapes.append((batch, size + _MORE_PIXELS))
    shapes.append((batch + 2 * _MORE_IMAGES, shapes[-1][1]))
    expected = {}
    for i, shape in enumerate(shapes):
        x = images(*shape, "cuda", "float16")
        np.save(file := folder / f"images{i}.npy", x.cpu().numpy())
        expected[file] = reference(module, x).cpu()
    torch.cuda.empty_cache()

    first = dict([next(iter(expected.items()))])
    cold = _fresh_process(name, path, first)[1]
    # Dynamo traces twice more, for seconds. The cases would take minutes to do that in turn.
    warm = _fresh_process(name, path, expected if front_end is Torch else first)
    os.environ.update(_caches(folder))
    time_calls = _compile(front_end(name, path), *first.popitem())

    def measure() -> Ours:
        seconds = warm if front_end is Torch else _fresh_process(name, path, expected)
        from_start, _, new_batch, *image, further = seconds
        return Ours(*time_calls(), cold, warm[1], from_start, new_batch, *image or [None], further)

    return measure


def _compile(
    front_end: Plain | Onnx | Torch, file: Path, expected: torch.Tensor
) -> Callable[[], tuple[float, int]]:
    """Compile a case and call it once. Return a function for its time and its launches."""
    fast, x = front_end.load(), front_end.tensor(np.load(file))
    check_result(fast(x), expected, "float16")

    def measure() -> tuple[float, int]:
        (microseconds,) = queued_microseconds([functools.partial(fast, x)], CALLS)
        check_result(fast(x), expected, "float16")
        (launches,) = re.findall(r"^launches: (\d+)", front_end.explain(x), re.MULTILINE)
        return microseconds, int(launches)

    return measure


def _fresh_process(name: str, path: Path, expected: dict[Path, torch.Tensor]) -> list[float]:
    """Return the seconds from a process's start to its first result, and those of each call.

    Its disk cache is in the folder of the network's file.
    """
    start = time.time()
    output = subprocess.check_output(
        [sys.executable, "-m", fresh_process.__name__, name, "cuda", path, *expected],
        cwd=Path(__file__).parents[2],
        env=os.environ | _caches(path.parent),
    )
    for file, wanted in expected.items():
        check_result(np.load(file.with_suffix(fresh_process.RESULT_SUFFIX)), wanted, "float16")
    finished, *seconds = json.loads(output.splitlines()[-1])
    return [finished - start, *seconds]


def _caches(folder: Path) -> dict[str, str]:
    """Return the variables that name dnnbind's disk cache and CUDA's, which NVRTC may use."""
    return {"DNNBIND_CACHE_DIR": str(folder / "dnnbind"), "CUDA_CACHE_PATH": str(folder / "cuda")}
