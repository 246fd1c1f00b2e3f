"""The arguments that SciPy's filters share.

A call turns them into a hashable key, and a `describe` checks them against the input's rank.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dnnbind._core.arguments import choice, integer, integers
from dnnbind._core.dtypes import DType, as_dtype
from dnnbind._core.problems.filter import Window
from dnnbind._dispatch.operands import dtype_of
from dnnbind._ops.checks import border_value

_T = TypeVar("_T")
Axes = tuple[int, ...] | None

#: The most weights that are generated for one axis. A plan holds them.
MAX_TAPS = 1 << 22

#: SciPy's modes, as the borders of `filter2d`.
_BORDERS = {
    "reflect": "reflect",
    "constant": "constant",
    "nearest": "replicate",
    "mirror": "reflect101",
    "wrap": "wrap",
    "grid-mirror": "reflect",
    "grid-constant": "constant",
    "grid-wrap": "wrap",
}


def destination(output: Any, out: Any) -> tuple[DType | None, Any]:
    """Return the result's dtype, if it is not the input's, and the array to fill, if any."""
    if isinstance(output, type | np.dtype | str):
        return as_dtype(output), out
    if output is not None and out is not None:
        raise TypeError("output and out are both arrays; pass one of them")
    array = out if output is None else output
    return None if array is None else dtype_of(array), array


def one_or_each(check: Callable[[str, Any], _T], name: str, value: Any) -> _T | tuple[_T, ...]:
    """Return a checked value, or a tuple of them."""
    if type(value) in (int, float) or isinstance(value, str) or not np.iterable(value):
        return check(name, value)
    return tuple([check(name, each) for each in value])


def border_of(name: str, mode: Any) -> str:
    """Return the border that a mode of SciPy's stands for."""
    return _BORDERS[choice(name, mode, _BORDERS)]


def borders_of(mode: Any, cval: Any) -> tuple[str | tuple[str, ...], float]:
    """Return the border of one mode, or those of several, and the value beyond a constant one."""
    borders = one_or_each(border_of, "mode", mode)
    return borders, border_value("cval", cval, borders)


def axes_of(axes: Any) -> Axes:
    """Return one axis, or several, as a tuple."""
    return None if axes is None else integers("axes", axes)


def for_each_axis(name: str, value: Any, count: int) -> tuple[Any, ...]:
    """Repeat a single value for `count` axes, or check that a tuple has one for each."""
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise ValueError(
            f"{name} has {len(value)} entries, but needs one for each of {count} axes; "
            "a single value applies to all"
        )
    return value


def window(axis: int, taps: int, origin: int, border: str, flip: bool = False) -> Window:
    """Return the window of a filter whose centre is moved by `origin`."""
    name = f"the origin of {taps} weights along axis {axis}"
    centre = taps // 2 + integer(name, origin, -(taps // 2), (taps - 1) // 2)
    return Window(axis, taps, taps - 1 - centre if flip else centre, border)
