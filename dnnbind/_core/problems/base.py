"""What all problems have in common: they are validated, frozen, and free of addresses.

Numbers that may change from call to call, such as a factor, are not part of a problem. An
executable gets them as *scalars*, in the order that the problem's docstring names them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from dnnbind._core.spec import Spec

Scalars = tuple[Any, ...]


@dataclass(frozen=True)
class Problem:
    """The fields that hold specs are its operands: the inputs in their order, then the results."""

    #: The fields that describe results. One that holds ``None`` is returned as ``None``.
    outputs: ClassVar[tuple[str, ...]] = ("result",)
    #: Whether a result may be the very memory of an input, element for element.
    works_in_place: ClassVar[bool] = False

    @property
    def operands(self) -> dict[str, Spec]:
        """The problem's tensors by name, in the order of an executable's pointers."""
        named = {}
        for name, value in self._fields().items():
            if isinstance(value, Spec):
                named[name] = value
            elif _is_specs(value):
                named.update(zip(indexed_names(name, len(value)), value, strict=True))
        return named

    @property
    def results(self) -> tuple[Spec, ...]:
        return tuple(spec for name in self.outputs if (spec := getattr(self, name)))

    @property
    def returns(self) -> tuple[bool, ...]:
        """For each place in the call's value, whether a result is there."""
        return tuple(getattr(self, name) is not None for name in self.outputs)

    @property
    def accumulates(self) -> bool:
        """Whether the results' old content is read."""
        return False

    @property
    def terms(self) -> int:
        """The multiply-adds per element of the result, on average."""
        return 1

    @property
    def sample_scalars(self) -> Scalars:
        """Valid scalars, for autotuning."""
        return ()

    @property
    def settings(self) -> tuple[object, ...]:
        """What a reader needs, besides `str`, to tell this problem from a similar one."""
        return ()

    @property
    def signature(self) -> str:
        """A key that identifies the problem, and is the same in any process and on any device."""
        specs = [
            (name, str(spec), spec.strides, spec.alignment, spec.channels_last)
            for name, spec in self.operands.items()
        ]
        fields = self._fields().items()
        rest = [(n, v) for n, v in fields if not (isinstance(v, Spec) or _is_specs(v))]
        return repr((type(self).__name__, specs, rest))

    def writing_to(self, results: Sequence[Spec]) -> Self:
        """Return the same work for results of other strides or alignment."""
        names = itertools.compress(self.outputs, self.returns)
        changes: dict[str, Any] = dict(zip(names, results, strict=True))
        return dataclasses.replace(self, **changes)

    def with_operands(self, specs: Sequence[Spec]) -> Self:
        """Like `writing_to`, for all of `operands`."""
        given = dict(zip(self.operands, specs, strict=True))
        changes: dict[str, Any] = {}
        for name, value in self._fields().items():
            if _is_specs(value):
                changes[name] = tuple(map(given.get, indexed_names(name, len(value))))
            elif name in given:
                changes[name] = given[name]
        return dataclasses.replace(self, **changes)

    def __str__(self) -> str:
        operands = ", ".join(f"{name} {spec}" for name, spec in self.operands.items())
        return f"{type(self).__name__.removesuffix('Problem').lower()} of {operands}"

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@functools.lru_cache(8)
def indexed_names(name: str, count: int) -> tuple[str, ...]:
    """Return the names of a sequence's operands. Planning asks for them several times."""
    return tuple([f"{name}[{i}]" for i in range(count)])


def _is_specs(value: Any) -> bool:
    return type(value) is tuple and bool(value) and isinstance(value[0], Spec)
