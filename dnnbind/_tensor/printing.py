"""Numbers as text."""

from __future__ import annotations

from typing import Any

from dnnbind._core.dtypes import BOOL, UINT8, Array, widen


def check_format(fmt: Any) -> str:
    """Return how a ``%`` format writes 10, or raise if it is no format for one number."""
    if not isinstance(fmt, str):
        raise TypeError(f"fmt must be a string such as '%g', not {type(fmt).__name__}")
    try:
        return fmt % 10
    except (TypeError, ValueError) as error:
        raise ValueError(f"fmt must write one number, as '%g' does, not {fmt!r}: {error}") from None


def words(values: Array, fmt: str) -> list[str]:
    """Return the text of each value of a vector."""
    numbers = values.astype(UINT8) if values.dtype == BOOL else widen(values)
    try:
        return [fmt % value for value in numbers.tolist()]
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"fmt {fmt!r} cannot write these {values.dtype} values: {error}") from None


def nested(values: Array, fmt: str) -> str:
    """Return an array in brackets: one row a line, and a blank line between matrices."""
    check_format(fmt)

    def block(part: Array) -> str:
        if part.ndim == 1:
            return f"[{' '.join(words(part, fmt))}]"
        gap = "\n" * min(part.ndim - 1, 2) + " " * (values.ndim - part.ndim + 1)
        return f"[{gap.join(map(block, part))}]"

    return block(values) if values.ndim else words(values.reshape(1), fmt)[0]
