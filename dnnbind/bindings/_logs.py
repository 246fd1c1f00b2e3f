"""Sending NVIDIA's own messages to `logging`."""

from __future__ import annotations

import atexit
import importlib
import logging

from dnnbind._core.arguments import choice, integer
from dnnbind.bindings._library import NativeLog
from dnnbind.errors import LibraryNotFoundError


def forward_native_logs(level: int | str | None = logging.WARNING) -> None:
    """Send cuDNN's and cuBLAS's messages of `level` or above to ``logging.getLogger("dnnbind")``.

    `level` is a level of `logging`, or its name; ``None`` stops them. Their errors are ``ERROR``,
    cuDNN's warnings ``WARNING``, and a trace of every call, which slows each one down, ``INFO``.
    This holds for the whole process, so PyTorch's calls are included. Both libraries are loaded;
    one that is not installed has nothing to say.
    """
    if isinstance(level, str):
        names = logging.getLevelNamesMapping()
        level = names[choice("level", level.upper(), names)]
    least = NativeLog.level if level is None else integer("level", level, 0)
    for library in ("cudnn", "cublas"):
        try:
            importlib.import_module(f"dnnbind.bindings.{library}._logs").forward(least)
        except LibraryNotFoundError as error:
            logging.getLogger("dnnbind").info("no messages to forward: %s", error)
    # A library that logs while the interpreter shuts down must not call into it.
    atexit.unregister(forward_native_logs)
    if level is not None:
        atexit.register(forward_native_logs, None)
