"""Finding the line of the user's code that is at work."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

# Another library may stand between the two, as in ``np.asarray(tensor)``.
_LIBRARIES = "dnnbind", "numpy", "torch", "cupy", "jax", "copy", "pickle"


def calling_line() -> str:
    """Return the file's name and the line from which dnnbind was called."""
    frame, number = _first_of_user(traceback.walk_stack(sys._getframe()))
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{number}" if frame else ""


def raising_line(error: BaseException) -> str:
    """Return the path, the line and its text where the user's code met an error, if it did."""
    frame, number = _first_of_user(reversed(list(traceback.walk_tb(error.__traceback__))))
    if frame is None:
        return ""
    code = frame.f_code
    text = traceback.FrameSummary(code.co_filename, number, code.co_name).line
    return f"{code.co_filename}:{number} (line {number}, in {code.co_name}): {text}".rstrip(": ")


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> tuple[FrameType | None, int]:
    for frame, number in frames:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return frame, number
    return None, 0
