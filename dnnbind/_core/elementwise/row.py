"""What the elementwise table says about an operation."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple


class TypeRule(enum.Enum):
    """Which type `T` the arguments are converted to, and what the result is."""

    #: Their common type, whichever that is. The result has it too.
    ANY = enum.auto()
    #: Their common type, which is not bool. The result has it too, and integers wrap round.
    ARITHMETIC = enum.auto()
    #: Their common type, which is bool or an integer type. The result has it too.
    BITWISE = enum.auto()
    #: Their common type, which is an integer type. The result has it too, and wraps round.
    INTEGER = enum.auto()
    #: Their common type, or float32 for integers and bool. The result has it too.
    FLOATING = enum.auto()
    #: A float keeps its type. Any other argument is the result itself.
    ROUNDING = enum.auto()
    #: Their common type. The result is bool.
    COMPARISON = enum.auto()
    #: bool, which is true for all but zero. The result is bool too.
    LOGICAL = enum.auto()
    #: The first is bool. The others get their common type, which the result has too.
    SELECTION = enum.auto()


class Row(NamedTuple):
    """One operation."""

    arity: int
    rule: TypeRule
    #: A format of the arguments' names and `T`. It may call what the common headers define.
    cuda: str
    #: Takes arrays of type `T`, which it must not change.
    numpy: Callable[..., Any]
