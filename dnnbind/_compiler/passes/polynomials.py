"""A normal form for formulas of one array, in which their usual spellings are equal.

A formula is a sum of products of *atoms*: the array itself, or a function of other formulas. Each
has a `shape`, which is its text without the coefficients, and those coefficients as `numbers`.

>>> ((X + 1) * X / 2).match(0.5 * X + X * X * ANY, 1e-9)
[0.5]
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

_MAX_TERMS, _MAX_POWER = 16, 3


class UnmatchedError(Exception):
    """The formula has no normal form, and so matches no pattern."""


class Atom(NamedTuple):
    shape: str
    numbers: tuple[float, ...]


#: Atoms with their exponents, in order.
Monomial = tuple[tuple[Atom, float], ...]


class Polynomial:
    """Has the operators ``+ - * / **``, with other polynomials and with numbers."""

    def __init__(self, terms: Iterable[tuple[Monomial, float]]) -> None:
        sums: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            # Terms that cancel, or a factor of 0, would hide a rounding or a NaN.
            if (monomial and not coefficient) or sums.get(monomial, 0) * coefficient < 0:
                raise UnmatchedError
            sums[monomial] = sums.get(monomial, 0) + coefficient
        self.terms = sorted(term for term in sums.items() if term[1])
        if len(self.terms) > _MAX_TERMS:
            raise UnmatchedError
        products = ("*".join(f"{atom.shape}^{n:g}" for atom, n in m) for m, _ in self.terms)
        self.shape = "+".join(f"c{product}" for product in products)
        self.numbers = tuple(
            number
            for monomial, coefficient in self.terms
            for number in (coefficient, *(n for atom, _ in monomial for n in atom.numbers))
        )

    @property
    def number(self) -> float | None:
        """Its value, if it does not depend on the array."""
        return None if any(monomial for monomial, _ in self.terms) else sum(self.numbers)

    def match(self, pattern: Polynomial, tolerance: float) -> list[float] | None:
        """Return a list of the number for any `ANY` in a pattern; ``None`` if the two differ."""
        if self.shape != pattern.shape:
            return None
        pairs = list(zip(self.numbers, pattern.numbers, strict=True))
        free = {own for own, wanted in pairs if math.isnan(wanted)}
        fixed = ((own, wanted) for own, wanted in pairs if not math.isnan(wanted))
        is_close = all(math.isclose(*pair, rel_tol=tolerance) for pair in fixed)
        return list(free) if is_close and len(free) <= 1 else None

    def __add__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial([*self.terms, *as_polynomial(other).terms])

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        factors = self.terms or [((), 0)], as_polynomial(other).terms or [((), 0)]
        return Polynomial((_product(a, b), p * q) for a, p in factors[0] for b, q in factors[1])

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return self + -other

    def __truediv__(self, other: Polynomial | float) -> Polynomial:
        return self * as_polynomial(other) ** -1

    def __pow__(self, exponent: float) -> Polynomial:
        if (number := self.number) is not None:
            try:
                return as_polynomial(math.pow(number, exponent))
            except (ValueError, OverflowError):
                raise UnmatchedError from None
        if exponent in range(1, _MAX_POWER + 1):
            return self if exponent == 1 else self * self ** (exponent - 1)
        if exponent == -1 and len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms
            return Polynomial([(tuple((atom, -n) for atom, n in monomial), 1 / coefficient)])
        return Polynomial([(((Atom(f"({self.shape})", self.numbers), exponent),), 1)])


def as_polynomial(value: Polynomial | float) -> Polynomial:
    """Return a number as a polynomial."""
    return value if isinstance(value, Polynomial) else Polynomial([((), value)])


def function(name: str, *arguments: Polynomial | float) -> Polynomial:
    """Return the atom for a function of these arguments."""
    given = list(map(as_polynomial, arguments))
    shape = f"{name}({','.join(each.shape for each in given)})"
    return Polynomial([(((Atom(shape, tuple(n for each in given for n in each.numbers)), 1),), 1)])


def _product(first: Monomial, second: Monomial) -> Monomial:
    exponents: dict[Atom, float] = collections.defaultdict(float)
    for atom, exponent in (*first, *second):
        if exponents[atom] * exponent < 0:  # x / x is not 1
            raise UnmatchedError
        exponents[atom] += exponent
    return tuple(sorted(exponents.items()))


#: The array, and in a pattern any one number.
X, ANY = function("x"), math.nan
