"""`Tensor`'s operators. The operations need `Tensor`, so they are imported late."""

from __future__ import annotations

import array
import functools
import numbers
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from dnnbind._core.arguments import is_number_type
from dnnbind._tensor.foreign import is_array
from dnnbind._tensor.literals import is_literal

_Method = Callable[[Any, Any], Any]

# A lookup in a weak dictionary or set compares its key with itself, which is no mistake.
_WEAK_CONTAINERS = ("weakref", "_weakrefset")


@functools.cache
def _operation(name: str) -> Callable[..., Any]:
    from dnnbind._ops import blas, elementwise, logic, unary  # noqa: PLC0415

    module = next(each for each in (blas, elementwise, logic, unary) if hasattr(each, name))
    function: Callable[..., Any] = getattr(module, name)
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


def _unary(name: str) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        return _operation(name)(self)

    return method


def _equality(name: str) -> _Method:
    """Return ``==`` or ``!=``. Python falls back on identity where both sides decline."""

    def compare(self: Any, other: Any) -> Any:
        if not isinstance(other, Equality):
            is_mine = _has_elements(other) and _fits(other, self) and self._compares_with(other)
            return _operation(name)(self, other) if is_mine else NotImplemented
        if sys._getframe(1).f_globals.get("__name__") not in _WEAK_CONTAINERS:
            warnings.warn(
                "== and != between two of dnnbind's arrays compare identity, and will compare "
                "elements in a later release; use `is`, or dnnbind.equal and not_equal",
                FutureWarning,
                stacklevel=2,
            )
        return (self is other) == (name == "equal")

    return compare


def _has_elements(other: Any) -> bool:
    """Tell whether `other` is a number, an array, or a nested list of those."""
    if isinstance(other, numbers.Number | range | memoryview | array.array):
        return True
    if isinstance(other, np.generic):
        return is_number_type(type(other))
    if is_literal(other):
        return bool(other) and all(not isinstance(n, Equality) and _has_elements(n) for n in other)
    return is_array(other)


def _fits(other: Any, own: Any) -> bool:
    """A list that does not broadcast is just another object, as in ``t in [(1, 2), t]``."""
    try:
        if isinstance(other, list | tuple):
            np.broadcast_shapes(np.shape(other), getattr(own, "shape", ()))
    except ValueError:
        return False
    return True


class Equality:
    """``==`` and ``!=``: identity among dnnbind's own arrays, and else element by element."""

    __slots__ = ()

    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __hash__ = object.__hash__

    def _compares_with(self, other: Any) -> bool:
        """Tell whether to compare with a number, list or array, rather than leave that to it."""
        return True


class Operators(Equality):
    """``+ - * / // % ** @ & | ^ << >> < <= > >=``, and unary ``- ~ abs()``."""

    __slots__ = ()
    # Makes NumPy hand ``ndarray * tensor`` over, instead of downloading the tensor.
    __array_ufunc__ = None

    __add__, __radd__, __iadd__ = _methods("add")
    __sub__, __rsub__, __isub__ = _methods("subtract")
    __mul__, __rmul__, __imul__ = _methods("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _methods("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _methods("floor_divide")
    __mod__, __rmod__, __imod__ = _methods("remainder")
    __pow__, __rpow__, __ipow__ = _methods("power")
    __matmul__, __rmatmul__, __imatmul__ = _methods("matmul")
    __and__, __rand__, __iand__ = _methods("bitwise_and")
    __or__, __ror__, __ior__ = _methods("bitwise_or")
    __xor__, __rxor__, __ixor__ = _methods("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _methods("left_shift")
    __rshift__, __rrshift__, __irshift__ = _methods("right_shift")
    __lt__, __le__ = _methods("less")[0], _methods("less_equal")[0]
    __gt__, __ge__ = _methods("greater")[0], _methods("greater_equal")[0]
    __neg__, __invert__, __abs__ = _unary("negative"), _unary("invert"), _unary("abs")
