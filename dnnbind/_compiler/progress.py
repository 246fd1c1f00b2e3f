"""A line on the terminal while a first call is slow."""

from __future__ import annotations

import sys
import time

_QUIET_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """Counts up to `total` on standard error, if that is a terminal, and leaves nothing there."""

    def __init__(self, title: str) -> None:
        self.total = 0
        self._title, self._done, self._is_shown = title, 0, False
        self._start = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._start >= _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            self._is_shown = True
            self._show(f"dnnbind: compiling {self._title}, {self._done} of {self.total} steps")

    def close(self) -> None:
        if self._is_shown:
            self._show("")

    def _show(self, text: str) -> None:
        print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)
