"""What an operation declares about itself. Nothing here needs a device or a plan."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dnnbind._core.dtypes import BOOL, FLOAT32, FLOATS, is_float8, is_half
from dnnbind._core.problems.base import Problem, indexed_names
from dnnbind._core.spec import Spec
from dnnbind._core.view import View


class DTypeRule(enum.Enum):
    """Which dtypes an operand may have, and which one a Python list gets."""

    #: The data's dtype, which all such operands share. It is a floating-point type.
    FLOAT = enum.auto()
    #: Like `EXACT`, but not bool.
    NUMBER = enum.auto()
    #: The data's dtype, whichever that is.
    ANY = enum.auto()
    #: Like `ANY`, but a list that an integer type or bool cannot hold is refused, not rounded.
    EXACT = enum.auto()
    #: The data's dtype, or float32 for half data.
    BIAS = enum.auto()
    #: Like `BIAS`, but a list becomes float32: it may leave a half type's range.
    STATISTIC = enum.auto()
    #: Any integer type.
    INDEX = enum.auto()
    #: A dtype of its own, which `describe` checks. A list becomes float32, or float64 if the first
    #: operand is that.
    OWN = enum.auto()
    #: Like `OWN`, but a list of bools or of integers stays so.
    MASK = enum.auto()
    #: Any floating-point type, whatever the data's is. A list gets the data's dtype.
    SCORE = enum.auto()
    #: A dtype of its own. A list gets the one that NumPy gives it.
    LIKE_NUMPY = enum.auto()


FLOAT, NUMBER, ANY, EXACT, BIAS, STATISTIC, INDEX, OWN, MASK, SCORE, LIKE_NUMPY = DTypeRule


@dataclass(frozen=True, eq=False)
class Operation:
    """The schema of an operation.

    Attributes:
        name: As errors call it.
        describe: Takes each operand's spec (``None`` if it is absent), then the arguments. It
            checks the shapes, and returns the problem. It is pure, and runs only when the plan
            cache misses.
        operands: The arrays that it reads, by name.
        optional: The operands that may be ``None``.
        scalars: The numbers that change from call to call without a new plan, by name.
        variadic: Whether its one operand is a sequence, which `describe` gets as a tuple.
        moves_only: Whether it copies elements without looking at them. Only then may it be given
            float8, which has no arithmetic.
        check: Takes the problem, the inputs and the stream before each launch, and may raise.
        finish: Takes the problem, the inputs and the new results, and returns the call's value.
    """

    name: str
    describe: Callable[..., Problem]
    operands: Mapping[str, DTypeRule]
    optional: tuple[str, ...] = ()
    scalars: Mapping[str, type] = field(default_factory=dict)
    variadic: bool = False
    moves_only: bool = False
    check: Callable[[Any, Sequence[View], Any], None] | None = None
    finish: Callable[[Any, Sequence[View], Sequence[View]], Any] | None = None

    def rules(self, count: int) -> Mapping[str, DTypeRule]:
        """Return the name and the rule of each of a call's `count` arrays."""
        if not self.variadic:
            return self.operands
        ((name, rule),) = self.operands.items()
        return dict.fromkeys(indexed_names(name, count), rule)

    def infer(self, specs: Sequence[Spec | None], arguments: Sequence[Hashable]) -> Problem:
        """Check the operands, and return the problem, with its results' shapes and dtypes."""
        # A sequence may have thousands of operands. With one dtype, the first stands for all.
        alike = self.variadic and len({spec and spec.dtype for spec in specs}) == 1
        self.check_dtypes(specs[:1] if alike else specs)
        operands = [tuple(specs)] if self.variadic else specs
        problem = self.describe(*operands, *arguments)
        self.check_results("the result's dtype", problem.results)
        return problem

    def check_results(self, name: str, specs: Sequence[Spec]) -> None:
        """Raise if the operation would compute into float8."""
        for spec in specs:
            if is_float8(spec.dtype) and not self.moves_only:
                remedy = f"a wider result with .to(dtype='{spec.dtype}')"
                raise self._no_arithmetic(name, spec, remedy)

    def check_dtypes(self, specs: Sequence[Spec | None]) -> None:
        """Raise unless each operand that is needed is there, and keeps to its rule."""
        first: tuple[str, Spec] | None = None
        for (name, rule), spec in zip(self.rules(len(specs)).items(), specs, strict=True):
            if spec is None:
                if name not in self.optional:
                    raise TypeError(f"{name} must be an array, a nested list or a number, not None")
            elif rule is INDEX:
                _check_integers(name, spec)
            elif is_float8(spec.dtype) and not self.moves_only:
                raise self._no_arithmetic(name, spec, f"it with asarray({name}, dtype='float32')")
            elif rule is SCORE:
                self._check_floats(name, spec)
            elif rule in (OWN, MASK, LIKE_NUMPY):
                continue
            elif first:
                _check_follows(name, rule, spec, *first)
            else:
                first = name, spec
                if rule is FLOAT:
                    self._check_floats(name, spec)
                elif rule is NUMBER and spec.dtype == BOOL:
                    raise TypeError(
                        f"{name} is bool, but {self.name} takes numbers; "
                        f"convert it with asarray({name}, dtype='int64')"
                    )

    def _no_arithmetic(self, name: str, spec: Spec, remedy: str) -> TypeError:
        return TypeError(
            f"{name} is {spec.dtype}, which has no arithmetic, so {self.name} cannot take it; "
            f"convert {remedy}"
        )

    def _check_floats(self, name: str, spec: Spec) -> None:
        if spec.dtype.name not in FLOATS:
            raise TypeError(
                f"{name} is {spec.dtype}, but {self.name} takes {', '.join(FLOATS)}; "
                f"convert it with asarray({name}, dtype='float32')"
            )


def _check_follows(name: str, rule: DTypeRule, spec: Spec, first: str, data: Spec) -> None:
    may_be_wider = rule in (BIAS, STATISTIC) and is_half(data.dtype)
    if spec.dtype != data.dtype and not (may_be_wider and spec.dtype == FLOAT32):
        wanted = FLOAT32 if may_be_wider and rule is STATISTIC else data.dtype
        raise TypeError(
            f"{name} is {spec.dtype}, but {first} is {data.dtype}; "
            f"convert it with asarray({name}, dtype='{wanted}')"
        )


def _check_integers(name: str, spec: Spec) -> None:
    if spec.dtype.kind not in "iu":
        mask = "; for a mask, pass np.flatnonzero(mask)" if spec.dtype.kind == "b" else ""
        raise TypeError(
            f"{name} must be integers, not {spec.dtype}; "
            f"convert it with asarray({name}, dtype='int64'){mask}"
        )
