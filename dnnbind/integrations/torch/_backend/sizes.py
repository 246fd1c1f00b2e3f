"""A graph's symbolic sizes, and their values in one call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_symbols
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Symbols:
    """Those that a graph takes as inputs. Dynamo passes every size that may change as one."""

    def __init__(self, graph: fx.Graph) -> None:
        values = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")}
        inputs = {n: v.node for n, v in values.items() if isinstance(v, torch.SymInt)}
        known = {n: v for n, v in inputs.items() if v.expr.is_Symbol and v.hint is not None}
        self.placeholders = list(known)
        self._symbols = [each.expr for each in known.values()]
        #: Their values in the call that was traced.
        self.example = tuple(each.hint for each in known.values())

    def determine(self, value: Any) -> bool:
        """Tell whether a number, or the shapes of tensors, depend on these symbols alone."""
        if isinstance(value, tuple | list):
            return all(map(self.determine, value))
        is_symbolic = isinstance(value, (torch.Tensor, *SYMBOLIC))
        return not is_symbolic or set(free_symbols(value)) <= set(self._symbols)

    def at(self, numbers: Sequence[int]) -> Sizes:
        return Sizes(dict(zip(map(str, self._symbols), numbers, strict=True)))


class Sizes:
    """The values of the symbols, by name."""

    def __init__(self, numbers: dict[str, int]) -> None:
        self._names = SYMPY_INTERP | numbers

    def of(self, value: Any) -> Any:
        """Return a number for a symbolic one, and a tuple of them for a shape."""
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        if not isinstance(value, SYMBOLIC):
            return value
        return value.node.pytype(eval(_code(value.node.expr), self._names))


@functools.lru_cache(4096)
def _code(expression: Any) -> CodeType:
    """An expression as Python, which is how Dynamo's guards evaluate it too."""
    return compile(PythonPrinter().doprint(expression), "<size>", "eval")
