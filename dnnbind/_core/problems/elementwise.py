"""Work in which each element of the result depends on the same element of each input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from dnnbind._core.dtypes import bits_dtype
from dnnbind._core.elementwise.expression import Expression, Input, Scalar, inputs_for
from dnnbind._core.problems.base import Problem, indexed_names
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class ElementwiseProblem(Problem):
    """``result = expression(*inputs)``, stored as `convert` does. All have the same shape.

    Casts, copies and fills are such problems too.
    """

    works_in_place = True

    expression: Expression
    inputs: tuple[Spec, ...]
    result: Spec

    @classmethod
    def of(cls, expression: Expression, inputs: Sequence[Spec], result: Spec) -> Self:
        """Return the problem for inputs that are yet to be broadcast."""
        return cls(expression, tuple(spec.broadcast(result.shape) for spec in inputs), result)

    @classmethod
    def copy(cls, src: Spec, dst: Spec) -> Self:
        """Return the problem that broadcasts and converts. Within one dtype it moves the bits."""
        return cls.of(inputs_for(src)[0], [src], dst)

    @classmethod
    def fill(cls, dst: Spec) -> Self:
        """Return the problem whose one scalar is the bits of every element."""
        bits = bits_dtype(dst.dtype)
        return cls(Scalar(0, bits), (), dst.viewed_as(bits))

    @property
    def is_copy(self) -> bool:
        return isinstance(self.expression, Input) and len(self.inputs) == 1

    @property
    def is_fill(self) -> bool:
        bits = self.result.dtype
        return self.expression == Scalar(0, bits) and bits.kind == "u" and not self.inputs


@dataclass(frozen=True)
class ElementwiseBatchProblem(Problem):
    """Independent elementwise problems. The operands are all their inputs, then their results."""

    parts: tuple[ElementwiseProblem, ...]
    #: How many of the scalars each part takes, in turn.
    scalar_counts: tuple[int, ...]

    @property
    def operands(self) -> dict[str, Spec]:
        specs = [*(spec for part in self.parts for spec in part.inputs), *self.results]
        return dict(zip(indexed_names("operands", len(specs)), specs, strict=True))

    @property
    def results(self) -> tuple[Spec, ...]:
        return tuple(part.result for part in self.parts)

    def placed(self) -> Iterator[tuple[ElementwiseProblem, list[int], range]]:
        """Yield each part, with the positions of its operands and of its scalars."""
        first_result = sum(len(part.inputs) for part in self.parts)
        operand = scalar = 0
        for i, (part, count) in enumerate(zip(self.parts, self.scalar_counts, strict=True)):
            inputs = range(operand, operand := operand + len(part.inputs))
            yield part, [*inputs, first_result + i], range(scalar, scalar := scalar + count)
