"""Time from the start of a process to its first finished convolution."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.measure import heading, line, verdict

OURS = """
import dnnbind as db
x = db.full((32, 64, 56, 56), 1, dtype="float16", layout="NHWC", device="cuda")
w = db.full((64, 64, 3, 3), 1, dtype="float16", layout="NHWC", device="cuda")
y = db.conv2d(x, w, padding=1)
"""
THEIRS = """
import torch
kind = dict(dtype=torch.float16, device="cuda", memory_format=torch.channels_last)
x = torch.empty((32, 64, 56, 56), **kind).fill_(1)
w = torch.empty((64, 64, 3, 3), **kind).fill_(1)
y = torch.conv2d(x, w, padding=1)
"""
_SECOND_THREAD = (
    "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
)
_REPORT = "print(y[0, 0, 1, 1].item(), flush=True)"


class Start(NamedTuple):
    """A process up to its first line of output."""

    seconds: float
    host_mib: float
    #: With its context and kernels. Neither library hands memory back, so this is the peak.
    gpu_mib: float
    answer: str


def run() -> None:
    """Time fresh interpreters."""
    heading("Process start to first result (s)", "dnnbind", "PyTorch", "ratio")
    ours, theirs = best_starts(OURS + _REPORT, THEIRS + _REPORT)
    if {ours.answer, theirs.answer} != {"576.0"}:
        raise SystemExit(f"wrong result: {ours.answer!r}, and PyTorch's {theirs.answer!r}")
    line("float16 3x3", ours.seconds, theirs.seconds, theirs.seconds / ours.seconds)
    verdict("start", theirs.seconds / ours.seconds, 4)


def best_starts(*scripts: str) -> list[Start]:
    """Return the quickest of three starts of each, which has warm disk caches."""
    # pip compiles a package's bytecode. Without that, much of a start is Python's compiler.
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        rounds = [[_start(script, environment) for script in scripts] for _ in range(3)]
    return [min(starts) for starts in zip(*rounds, strict=True)]


def _start(script: str, environment: dict[str, str]) -> Start:
    command = [sys.executable, "-c", f"{_SECOND_THREAD}\n{script}\ninput()"]
    root = Path(__file__).parents[1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
    with subprocess.Popen(command, cwd=root, env=environment, text=True, **pipes) as process:
        answer = process.stdout.readline().strip()
        seconds, taken = time.perf_counter() - start, free - torch.cuda.mem_get_info()[0]
        kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        process.communicate("\n")
    if process.returncode:
        raise SystemExit(f"this script failed:\n{script}")
    return Start(seconds, int(kib[1]) / 2**10, taken / 2**20, answer)
