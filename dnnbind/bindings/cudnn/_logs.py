"""cuDNN's own messages."""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Callable

from dnnbind.bindings._library import NativeLog
from dnnbind.bindings.cudnn import raw

_LEVELS = {
    raw.CUDNN_SEV_FATAL: logging.CRITICAL,
    raw.CUDNN_SEV_ERROR: logging.ERROR,
    raw.CUDNN_SEV_WARNING: logging.WARNING,
    raw.CUDNN_SEV_INFO: logging.INFO,
}
_log = NativeLog()
_collecting = threading.RLock()
#: The lines for `warnings_of`, by thread.
_collected: dict[int, list[bytes]] = {}


def _receive(severity: int, user_data: int, details: int, message: int) -> None:
    lines = []  # each ends in a NUL, and an empty one ends the message
    while line := ctypes.string_at(message):
        lines.append(line)
        message += len(line) + 1
    _collected.get(threading.get_ident(), []).extend(lines)
    _log.write(_LEVELS.get(severity, logging.INFO), b"\n".join(lines))


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_void_p] * 3)(_receive)


def forward(level: int) -> None:
    """Pass on the messages of this level or above."""
    _log.level = level
    mask = sum(1 << severity for severity, own in _LEVELS.items() if own >= level)
    raw.cudnnSetCallback(mask, None, _CALLBACK)  # without a callback, cuDNN would print its errors


def warnings_of(function: Callable[[], object]) -> list[str]:
    """Call `function`, and return the lines of the errors and warnings that cuDNN logs for it."""
    with _collecting:
        return _collect(function)


def _collect(function: Callable[[], object]) -> list[str]:
    mask, data, callback = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_void_p()
    raw.cudnnGetCallback(mask, data, callback)
    lines: list[bytes] = []
    try:
        _collected[threading.get_ident()] = lines
        raw.cudnnSetCallback(1 << raw.CUDNN_SEV_ERROR | 1 << raw.CUDNN_SEV_WARNING, None, _CALLBACK)
        function()
    finally:
        # A null callback is for those who have asked cuDNN to print, as it now prints any error.
        raw.cudnnSetCallback(mask.value, data, callback if callback or mask else _CALLBACK)
        _collected.pop(threading.get_ident(), None)
    return [line.decode(errors="replace") for line in lines]
