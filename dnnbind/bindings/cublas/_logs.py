"""cuBLAS's own messages: its calls, and the errors and choices of cuBLASLt, which does its work."""

from __future__ import annotations

import ctypes
import logging
import os

from dnnbind.bindings._library import NativeLog
from dnnbind.bindings.cublas import raw
from dnnbind.bindings.cublaslt import raw as lt

# Error, kernel launches, hints, details and calls.
_LT_LEVELS = {
    1: logging.ERROR,
    2: logging.INFO,
    3: logging.INFO,
    4: logging.DEBUG,
    5: logging.DEBUG,
}
_log = NativeLog()


def _receive(message: bytes) -> None:
    _log.write(logging.INFO, message)


def _receive_lt(kind: int, function: bytes, message: bytes) -> None:
    _log.write(_LT_LEVELS.get(kind, logging.DEBUG), b"%s: %s" % (function, message))


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_receive)
_LT_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)(_receive_lt)


def forward(level: int) -> None:
    """Pass on the messages of this level or above."""
    _log.level = level
    raw.cublasLoggerConfigure(level <= logging.INFO, False, False, None)
    raw.cublasSetLoggerCallback(_CALLBACK if level <= logging.INFO else None)
    lt.cublasLtLoggerOpenFile(os.fsencode(os.devnull))  # or cuBLASLt would print the messages too
    lt.cublasLtLoggerSetCallback(_LT_CALLBACK)
    lt.cublasLtLoggerSetLevel(max((k for k, own in _LT_LEVELS.items() if own >= level), default=0))
