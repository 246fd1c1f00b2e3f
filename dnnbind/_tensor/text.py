"""The text dump that C++ helpers write: six lines of header, then one value a line."""

from __future__ import annotations

import decimal
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from dnnbind._core.arguments import Shape, choice
from dnnbind._core.device import CPU, DeviceLike
from dnnbind._core.dtypes import FLOAT8S, FLOATS, Array, DType, as_dtype, convert, is_float8, widen
from dnnbind._core.files import replace_file
from dnnbind._core.layout import Layout
from dnnbind._core.spec import check_size
from dnnbind._runtime.devices import resolve_device
from dnnbind._tensor import printing
from dnnbind._tensor.creation import asarray
from dnnbind._tensor.tensor import Tensor

_FLOATS = FLOATS + FLOAT8S
# Each line as it is written, and the pattern that reads it once its blanks are gone.
_HEADER = (
    ("=== Meta data ===:", r"===Metadata===:()"),
    ("Shape: [{shape}]", r"Shape:\[((?:[0-9]{1,40}(?:,[0-9]{1,40})*)?)\]"),
    ("Numel: {count}", r"Numel:([0-9]{1,80})"),
    ("Dtype: {dtype}", f"Dtype:(bool|u?int(?:8|16|32|64)|{'|'.join(_FLOATS)})"),
    ("Size_byte: {bytes}", r"Size_byte:([0-9]{1,80})"),
    ("===== Values ====", r"=====Values====()"),
)
# The digits that identify every value of a type.
_EXACT = dict(zip(_FLOATS, ("%.5g", "%.4g", "%.9g", "%.17g", "%.3g", "%.3g"), strict=True))
_MOST_AXES = 64
_LONGEST_LINE = 1024
_LINES_AT_ONCE = 1 << 14

#: A line's number, and its text without the blanks around it.
_Line = tuple[int, str]


def save_text(
    path: str | os.PathLike[str],
    t: Any,
    *,
    layout: Layout | str | None = None,
    fmt: str | None = None,
    stream: Any = None,
) -> None:
    """Write any array as a text dump. A failure leaves an old file as it was.

    The values of a 4-D array come in the order of `layout`, NHWC by default, whatever its strides.
    Other ranks are row-major. The file does not record the layout.

    By default the values read back exactly. ``layout=t.layout, fmt="%g"`` gives the text of a C++
    program that streams its memory out.
    """
    channels_last = _is_channels_last(layout)
    values = asarray(t, device=CPU, stream=stream).numpy()
    fmt = _EXACT.get(values.dtype.name, "%d") if fmt is None else fmt
    if not re.fullmatch(r" *\+?0*(10\.?0*|1\.?0*[eE]\+01) *", printing.check_format(fmt)):
        raise ValueError(f"fmt must write one decimal number alone, as '%g' does, not {fmt!r}")
    fields = {"shape": ",".join(map(str, values.shape)), "count": values.size}
    fields |= {"dtype": values.dtype.name, "bytes": values.nbytes}
    header = "".join(f"{line}\n" for line, _ in _HEADER).format(**fields)
    ordered = values.transpose(0, 2, 3, 1) if channels_last and values.ndim == 4 else values
    ordered = ordered.squeeze()  # as `flat` takes fewer axes than an array can have
    starts = range(0, values.size, _LINES_AT_ONCE)
    body = (_text(ordered.flat[start : start + _LINES_AT_ONCE], fmt) for start in starts)
    replace_file(Path(path), map(str.encode, itertools.chain([header], body)))


def load_text(
    path: str | os.PathLike[str],
    *,
    layout: Layout | str | None = None,
    device: DeviceLike | None = None,
    stream: Any = None,
) -> Tensor:
    """Read a text dump. `layout` must be the one that it was saved with; a 4-D result has it too.

    Line ends, a byte-order mark, blank lines and spaces around a value make no difference.
    The last line needs no line end, so a file cut inside its last value may give a wrong one.

    Raises:
        OSError: The file cannot be opened.
        ValueError: Anything else is wrong with it. The message names the line. Lines may have
            1024 characters, and the header may claim what the file has room for.
    """
    channels_last, place = _is_channels_last(layout), resolve_device(device)
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
        lines = _lines(file)
        try:
            shape, dtype, last = _read_header(lines, os.fstat(file.fileno()).st_size)
            values = _read_values(lines, math.prod(shape), dtype, last)
        except ValueError as error:
            raise ValueError(f"{path}, {error}") from None
    if channels_last and len(shape) == 4:
        n, c, h, w = shape
        return Tensor.from_nhwc(values.reshape(n, h, w, c), device=place, stream=stream)
    return asarray(values.reshape(shape), device=place, stream=stream).contiguous()


def _is_channels_last(layout: Any) -> bool:
    return layout is None or choice("layout", layout, ("NCHW", "NHWC")) == "NHWC"


def _text(values: Array, fmt: str) -> str:
    words = printing.words(values, fmt)
    if values.dtype.name in _FLOATS:
        wide = widen(values)
        for i in np.flatnonzero(~np.isfinite(wide)):  # C++ pads these with blanks, never zeros
            words[i] = words[i].replace("0", "").rjust(len(words[i]))
        # C++ shows the sign of a NaN, and Python does not.
        for i in np.flatnonzero(np.isnan(wide) & np.signbit(wide)):
            words[i] = f"-{words[i].lstrip('+ ')}"
    if max(map(len, words)) > _LONGEST_LINE:
        raise ValueError(f"fmt {fmt!r} writes more than the {_LONGEST_LINE} characters of a line")
    return "\n".join(words) + "\n"


def _lines(file: TextIO) -> Iterator[_Line]:
    """Yield the lines that are not blank, without ever holding one that is too long."""
    for number, line in enumerate(iter(functools.partial(file.readline, _LONGEST_LINE + 1), ""), 1):
        if len(line) > _LONGEST_LINE and line[-1] != "\n":
            raise ValueError(
                f"line {number}: {_quoted(line)} is over the limit of {_LONGEST_LINE} characters"
            )
        if text := line.strip():
            yield number, text


def _read_header(lines: Iterator[_Line], file_bytes: int) -> tuple[Shape, DType, int]:
    """Return the shape, the dtype and the last line's number, having checked what they claim."""
    numbers, fields, number = [], [], 0
    for written, pattern in _HEADER:
        number, text = next(lines, (number + 1, ""))
        # Blanks may come and go, but not between digits, where they would join two numbers.
        match = re.fullmatch(pattern, "".join(text.split()))
        if match is None or re.search(r"[0-9]\s+[0-9]", text):
            found = _quoted(text) if text else "the end of the file"
            raise ValueError(f"line {number}: expected {written!r}, but found {found}")
        numbers.append(number)
        fields.append(match[1])
    shape = tuple(int(size) for size in fields[1].split(",") if size)
    dtype = as_dtype(fields[3])
    if len(shape) > _MOST_AXES:
        raise ValueError(f"line {numbers[1]}: {len(shape)} axes are over the limit of {_MOST_AXES}")
    count, room = math.prod(shape), file_bytes // 2  # a digit and a line end for each
    if count > room:
        raise ValueError(
            f"line {numbers[1]}: shape {list(shape)} has {count} values, but the limit for a file "
            f"of {file_bytes} bytes is {room}"
        )
    check_size(f"line {numbers[1]}: shape", shape, dtype)
    for i, name, expected in ((2, "Numel", count), (4, "Size_byte", count * dtype.itemsize)):
        if int(fields[i]) != expected:
            raise ValueError(
                f"line {numbers[i]}: {name} is {fields[i]}, but {dtype} of shape {list(shape)} "
                f"makes it {expected}"
            )
    return shape, dtype, number


def _read_values(lines: Iterator[_Line], count: int, dtype: DType, last: int) -> Array:
    values = np.empty(count, dtype)
    for start in range(0, count, _LINES_AT_ONCE):
        wanted = values[start : start + _LINES_AT_ONCE]
        batch = list(itertools.islice(lines, len(wanted)))
        wanted[: len(batch)] = _parse(batch, dtype)
        last = batch[-1][0] if batch else last
        if len(batch) < len(wanted):
            raise ValueError(
                f"line {last}: the file ends after {start + len(batch)} of {count} values"
            )
    for number, text in lines:
        raise ValueError(f"line {number}: {_quoted(text)} follows the last of {count} values")
    return values


def _parse(lines: Sequence[_Line], dtype: DType) -> Array:
    """Return the lines' values. If any is wrong, halve them until the first such one is found."""
    try:
        return _numbers([text for _, text in lines], dtype)
    except (ValueError, ArithmeticError):
        if len(lines) == 1:
            raise ValueError(
                f"line {lines[0][0]}: {_quoted(lines[0][1])} is no {dtype} value"
            ) from None
    half = len(lines) // 2
    return np.concatenate([_parse(lines[:half], dtype), _parse(lines[half:], dtype)])


def _numbers(words: list[str], dtype: DType) -> Array:
    joined = "".join(words)
    if "_" in joined or not joined.isascii():  # Python reads 1_0, and the digits of other scripts
        raise ValueError
    if dtype.name not in _FLOATS:
        whole = [_whole(word) for word in words]
        if dtype.kind == "b" and set(whole) - {0, 1}:
            raise ValueError
        return np.array(whole, dtype)
    if "(" in joined:  # Microsoft's C++ prints -nan(ind)
        words = [re.sub(r"(?i)(?<=nan)\([a-z]+\)$", "", word) for word in words]
    numbers = np.fromiter(map(float, words), np.float64, len(words))
    values = _float8_values(numbers, dtype) if is_float8(dtype) else convert(numbers, dtype)
    if any("inf" not in words[i].lower() for i in np.flatnonzero(np.isinf(widen(values)))):
        raise OverflowError
    return values


def _float8_values(numbers: Array, dtype: DType) -> Array:
    """Round without saturating, so that a dump's infinities return and an overflow shows."""
    with np.errstate(over="ignore", invalid="ignore"):
        unsaturated = numbers.astype(dtype)
    if (np.isnan(unsaturated) & ~np.isnan(numbers)).any():  # float8_e4m3fn has no infinity
        raise OverflowError
    return np.where(np.isfinite(unsaturated), convert(numbers, dtype), unsaturated)


def _whole(word: str) -> int:
    """Read an integer, which a format such as ``%g`` may have written as 1e+06 or 7.0."""
    number = decimal.Decimal(word)
    if not -(2**63) <= number < 2**64 or number != int(number):
        raise ValueError
    return int(number)


def _quoted(text: str) -> str:
    shown = repr(text if len(text) <= 60 else f"{text[:57]}...")
    return f"{shown} (not UTF-8: save the file as that)" if "\ufffd" in text else shown
