"""Time from the start of a process to its first finished convolution."""

import subprocess
import sys
import time
from pathlib import Path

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
_REPORT = "print(y[0, 0, 1, 1].item(), flush=True)"


def run() -> None:
    """Time fresh interpreters. The best of three has warm disk caches."""
    heading("Process start to first result (s)", "dnnbind", "PyTorch", "ratio")
    rounds = [(_seconds(OURS), _seconds(THEIRS)) for _ in range(3)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    line("float16 3x3", ours, theirs, theirs / ours)
    verdict("start", theirs / ours, 4)


def _seconds(script: str) -> float:
    command, root = [sys.executable, "-c", script + _REPORT], Path(__file__).parents[1]
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        answer = process.stdout.readline()
        seconds = time.perf_counter() - start
    if answer.strip() != "576.0":
        raise SystemExit(f"wrong result: {answer!r}")
    return seconds
