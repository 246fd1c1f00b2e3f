"""The text of a compiled function's `explain`."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dnnbind._compiler.node import Node
from dnnbind._compiler.program import Program

_HEADINGS = "step", "launches", "operations", "result", "engine", "line"


class Origin(NamedTuple):
    """What is kept of a step's node."""

    operations: str
    result: str
    line: str

    @classmethod
    def of(cls, node: Node) -> Origin:
        counts = collections.Counter(node.names).items()
        operations = " + ".join(name if n == 1 else f"{n} x {name}" for name, n in counts)
        spec = node.output.spec
        layout = " NHWC" if spec.channels_last and len(spec.shape) > 3 else ""
        return cls(operations, f"{spec.dtype} {spec.shape}{layout}", node.line)


def explanation(
    program: Program, origins: Sequence[Origin], refusals: Iterable[str], traced: int
) -> str:
    """Return a table of the steps, then what was not fused, and the totals."""
    rows, notes = [list(_HEADINGS)], [f"not fused: {each}" for each in refusals]
    for number, (step, origin) in enumerate(zip(program.steps, origins, strict=True), 1):
        executable = step.executable
        cells = number, executable.launches, *origin[:2], executable.engine, origin.line
        rows.append(list(map(str, cells)))
        if executable.launches > 1:
            kinds = "route", "tuning"
            notes += (f"step {number}, {n}" for n in executable.explain() if n.startswith(kinds))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    launches = sum(step.executable.launches for step in program.steps)
    totals = (
        f"launches: {launches} on {program.backend.device}, for {traced} traced operations",
        f"memory: {program.memory_bytes:,} bytes of scratch, "
        f"{program.constant_bytes:,} bytes of constants",
    )
    return "\n".join([*lines, *notes, *totals])
