"""`Tensor`'s arithmetic operators. The operations need `Tensor`, so they are imported late."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_Method = Callable[[Any, Any], Any]


@functools.cache
def _operation(name: str) -> Callable[..., Any]:
    from dnnbind._ops import blas, elementwise  # noqa: PLC0415

    function: Callable[..., Any] = getattr(blas if name == "matmul" else elementwise, name)
    return function


def _methods(name: str) -> tuple[_Method, _Method, _Method]:
    """Return an operator's plain, reflected and in-place forms."""

    def plain(self: Any, other: Any) -> Any:
        return _operation(name)(self, other)

    def reflected(self: Any, other: Any) -> Any:
        return _operation(name)(other, self)

    def in_place(self: Any, other: Any) -> Any:
        return _operation(name)(self, other, out=self)

    return plain, reflected, in_place


class Operators:
    """``+ - * / ** @`` and unary ``-``."""

    __slots__ = ()
    # Makes NumPy hand ``ndarray * tensor`` over, instead of downloading the tensor.
    __array_ufunc__ = None

    __add__, __radd__, __iadd__ = _methods("add")
    __sub__, __rsub__, __isub__ = _methods("subtract")
    __mul__, __rmul__, __imul__ = _methods("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _methods("divide")
    __pow__, __rpow__, __ipow__ = _methods("power")
    __matmul__, __rmatmul__, __imatmul__ = _methods("matmul")

    def __neg__(self) -> Any:
        return self * -1
