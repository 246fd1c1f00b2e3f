"""Keeping waits for a whole GPU apart from the captures that dnnbind starts by itself.

CUDA fails such a wait while any stream is being captured, and spoils that capture too. Both sides
enter a token and then look for the other's. That takes no lock for an interrupt to leave held.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sized
from typing import Any, TypeVar

_T = TypeVar("_T")

# A capture gives up after the first time, as a wait may last for ever. A capture takes
# milliseconds, so a wait passes the second only in a signal handler that has interrupted one.
_CAPTURE_PATIENCE_SECONDS, _WAIT_PATIENCE_SECONDS, _POLL_SECONDS = 0.02, 10, 1e-4

_waits: set[object] = set()
_wanted_captures: set[object] = set()
_open_captures: set[object] = set()


def wait_for_device(function: Callable[..., _T], *args: Any) -> _T:
    """Call a function that waits for the whole GPU, once no `capture_between_waits` is open."""
    token = object()
    try:
        _sleep_while(_wanted_captures, _CAPTURE_PATIENCE_SECONDS)
        _waits.add(token)
        _sleep_while(_open_captures, _WAIT_PATIENCE_SECONDS)
        return function(*args)
    finally:
        _waits.discard(token)


def capture_between_waits(capture: Callable[[], _T]) -> _T | None:
    """Call a function that captures, unless another thread goes on waiting for the whole GPU."""
    token = object()
    try:
        _wanted_captures.add(token)
        _sleep_while(_waits, _CAPTURE_PATIENCE_SECONDS)
        _open_captures.add(token)
        return None if _waits else capture()
    finally:
        _open_captures.discard(token)
        _wanted_captures.discard(token)


def _sleep_while(tokens: Sized, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while tokens and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
