"""JIT compilation of the ``.cu`` files of this back end, through the disk cache."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from dnnbind._core import disk_cache
from dnnbind.bindings.cuda import Kernel
from dnnbind.bindings.cuda._kernel import compile_kernel, compiler_version

_ROOT = Path(__file__).parents[1]
_HEADERS = "numeric", "functions", "arithmetic", "indexing", "borders", "thread_groups"

#: Compiling takes a quarter of a second or more. Below this many multiply-adds, even cuDNN's
#: generic engine is done in the time that a launch takes.
WORTH_COMPILING = 1 << 20
# Higher occupancy is faster, until a thread spills more bytes than this.
_TOLERABLE_SPILL = 64


class Compiler(Protocol):
    """Returns the kernel `name` of a file. `generated` is source that defines types in the name."""

    def __call__(self, file: str, name: str, generated: str = "") -> Kernel: ...


def at_best_occupancy(compile_for: Callable[[int], Kernel], most: int) -> tuple[Kernel, int]:
    """Return the kernel for the most resident blocks at which few registers spill, and that count.

    Two blocks are the fewest that are tried.
    """
    for blocks in range(max(most, 2), 1, -1):
        if (kernel := compile_for(blocks))._spilled_bytes <= _TOLERABLE_SPILL:
            break
    return kernel, blocks


def kernel_files() -> list[str]:
    """Return the paths of all ``.cu`` files, as `kernel_source` takes them."""
    return sorted(file.relative_to(_ROOT).as_posix() for file in _ROOT.rglob("*.cu"))


@functools.cache
def kernel_source(file: str) -> str:
    """Return the CUDA C++ of a file of kernels, after the common headers and its folder's."""
    path = _ROOT / file
    common = (_ROOT / f"jit/include/{name}.cuh" for name in _HEADERS)
    parts = *common, *sorted(path.parent.glob("*.cuh")), path
    return "".join(part.read_text("utf-8") for part in parts)


def own_architecture(file: str) -> str | None:
    """Return the one architecture that a file has instructions of, if its name ends in that."""
    return "sm_90a" if file.endswith("_sm90a.cu") else None


def machine_code(file: str, name: str, generated: str, architecture: str) -> tuple[bytes, bytes]:
    """Return a kernel's cubin and mangled name, from the disk cache or else from NVRTC."""
    if cached := cached_machine_code(file, name, generated, architecture):
        return cached
    logging.getLogger("dnnbind").debug("compiling %s", name)
    image, symbol = compile_kernel(kernel_source(file) + generated, name, architecture)
    key = _key(file, name, generated, architecture)
    disk_cache.store("kernel", key, f"{name} for {architecture}", symbol + b" " + image)
    return image, symbol


def cached_machine_code(
    file: str, name: str, generated: str, architecture: str
) -> tuple[bytes, bytes] | None:
    """Like `machine_code`, if the disk cache has it."""
    cached = disk_cache.load("kernel", _key(file, name, generated, architecture)) or b""
    symbol, _, image = cached.partition(b" ")
    return (image, symbol) if cached else None


def _key(file: str, name: str, generated: str, architecture: str) -> disk_cache.Key:
    return str(compiler_version()), architecture, name, kernel_source(file) + generated
