"""cuDNN's own messages."""

from __future__ import annotations

import ctypes
import logging

from dnnbind.bindings._library import NativeLog
from dnnbind.bindings.cudnn import raw

_LEVELS = {
    raw.CUDNN_SEV_FATAL: logging.CRITICAL,
    raw.CUDNN_SEV_ERROR: logging.ERROR,
    raw.CUDNN_SEV_WARNING: logging.WARNING,
    raw.CUDNN_SEV_INFO: logging.INFO,
}
_log = NativeLog()


def _receive(severity: int, user_data: int, details: int, message: int) -> None:
    lines = []  # each ends in a NUL, and an empty one ends the message
    while line := ctypes.string_at(message):
        lines.append(line)
        message += len(line) + 1
    _log.write(_LEVELS.get(severity, logging.INFO), b"\n".join(lines))


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_void_p] * 3)(_receive)


def forward(level: int) -> None:
    """Pass on the messages of this level or above."""
    _log.level = level
    mask = sum(1 << severity for severity, own in _LEVELS.items() if own >= level)
    raw.cudnnSetCallback(mask, None, _CALLBACK)  # without a callback, cuDNN would print its errors
