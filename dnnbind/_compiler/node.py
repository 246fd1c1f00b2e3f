"""One step of a graph: a problem, on views of values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dnnbind._compiler.values import Ref, Value
from dnnbind._core.elementwise.expression import Expression, inputs_for
from dnnbind._core.options import Policy
from dnnbind._core.problems.base import Problem, Scalars
from dnnbind._core.problems.elementwise import ElementwiseProblem


@dataclass(frozen=True, eq=False)
class Node:
    """`refs` has a view for each of the problem's `operands`, with that operand's spec."""

    problem: Problem
    refs: tuple[Ref, ...]
    scalars: Scalars
    policy: Policy
    #: The operations whose work it does, and the line that called the first. For `explain`.
    names: tuple[str, ...]
    line: str

    @functools.cached_property
    def outputs(self) -> tuple[Ref, ...]:
        return self.refs[len(self.refs) - len(self.problem.results) :]

    @functools.cached_property
    def inputs(self) -> tuple[Ref, ...]:
        return self.refs[: len(self.refs) - len(self.outputs)]

    @property
    def output(self) -> Ref:
        return self.outputs[0]

    @property
    def output_name(self) -> str:
        """The name of that operand."""
        return list(self.named)[len(self.inputs)]

    @functools.cached_property
    def reads(self) -> tuple[Value, ...]:
        read = self.refs if self.problem.accumulates else self.inputs
        return tuple(dict.fromkeys(ref.value for ref in read))

    @functools.cached_property
    def writes(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(ref.value for ref in self.outputs))

    @functools.cached_property
    def named(self) -> dict[str, Ref]:
        """The views by the names of the problem's operands."""
        return dict(zip(self.problem.operands, self.refs, strict=True))

    @property
    def is_copy(self) -> bool:
        """Whether it moves elements, and does not convert them."""
        moves = isinstance(self.problem, ElementwiseProblem) and self.problem.is_copy
        return moves and self.inputs[0].spec.dtype == self.output.spec.dtype

    def on(self, refs: Sequence[Ref]) -> Node:
        """Return the same work on other views of the same shapes and dtypes."""
        specs = [ref.spec for ref in refs]
        same = all(spec is ref.spec for spec, ref in zip(specs, self.refs, strict=True))
        problem = self.problem if same else self.problem.with_operands(specs)
        return dataclasses.replace(self, problem=problem, refs=tuple(refs))

    def changed(self, **fields: Any) -> Node:
        """Return the node with other fields of its problem. An operand is given as its view."""
        return self.becoming(type(self.problem), self.scalars, **self.fields | fields)

    @property
    def fields(self) -> dict[str, Any]:
        """The problem's fields, as `becoming` takes them. None may be a sequence of operands."""
        names = (field.name for field in dataclasses.fields(self.problem))
        return {name: self.named.get(name, getattr(self.problem, name)) for name in names}

    def becoming(self, kind: type[Problem], scalars: Scalars = (), /, **fields: Any) -> Node:
        """Return a node of this origin for another problem. An operand is given as its view."""
        problem = kind(**{k: v.spec if isinstance(v, Ref) else v for k, v in fields.items()})
        refs = tuple(fields[name] for name in problem.operands)
        return dataclasses.replace(self, problem=problem, refs=refs, scalars=scalars)

    def computing(
        self, expression: Expression, inputs: Sequence[Ref], output: Ref, scalars: Scalars = ()
    ) -> Node:
        """Return an elementwise node of this origin. The inputs have the output's shape."""
        problem = ElementwiseProblem(expression, tuple(ref.spec for ref in inputs), output.spec)
        return dataclasses.replace(self, problem=problem, refs=(*inputs, output), scalars=scalars)

    def copying(self, source: Ref, target: Ref, name: str = "copy") -> Node:
        """Return a copy that this node's line has caused."""
        return self.computing(inputs_for(source.spec)[0], [source], target).called(name)

    def called(self, *names: str) -> Node:
        return dataclasses.replace(self, names=names)

    def __str__(self) -> str:
        return f"{' + '.join(self.names)} ({self.line})"
