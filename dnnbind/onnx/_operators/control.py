"""Branches, loops, and a graph's outputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import axis_of, moved, sliced, stacked
from dnnbind.onnx._operators.table import Either, Number, Operator, Own, operator
from dnnbind.onnx._values import INT64, MIXED, DType, Shape


class Body(Protocol):
    """A loop's subgraph, which is compiled once for all iterations of one size."""

    #: How many of its last inputs are values of the graph around it.
    captured: int

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        """Return its outputs."""

    def no_results(self, output: int) -> Tensor:
        """Return an empty stack of one output, as it is declared."""


def _merge(condition: Number, if_true: Either = None, if_false: Either = None) -> Any:
    return if_true if condition else if_false


def _output(x: Own, *, dtype: DType | None) -> Any:
    if dtype is not None and x.dtype != dtype and not (x.dtype in MIXED and dtype in MIXED):
        raise TypeError(f"it is declared as {dtype}, but the model computes {x.dtype}")
    return x if dtype is None else x.to(dtype=dtype)


#: An output of an `If`, whose branches are guarded nodes of the graph around it.
MERGE = Operator("If", _merge)
#: An output of a graph, in its declared dtype.
OUTPUT = Operator("Output", _output)


@operator("Loop", outputs=None, waits=True)
def _loop(
    count: Number = None, condition: Own | None = None, *values: Own, body: Body, outputs: int
) -> Any:
    state, captured = _cut(values, len(values) - body.captured)
    goes_on, steps = db.full((), True, dtype=bool) if condition is None else condition, []
    for i in itertools.count() if count is None else range(count):
        # ONNX Runtime heeds the body's condition even if the node has none.
        if not goes_on:
            break
        goes_on, *results = body(db.full((), i, dtype=INT64), goes_on, *state, *captured)
        state, scanned = _cut(results, len(state))
        steps.append(scanned)
    stacks = (_stack(body, steps, i, 1 + len(state), 0) for i in range(outputs - len(state)))
    return *state, *stacks


@operator("Scan", outputs=None, waits=True)
def _scan(
    *values: Own,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Shape = (),
    scan_input_directions: Shape = (),
    scan_output_axes: Shape = (),
    scan_output_directions: Shape = (),
    outputs: int,
) -> Any:
    own, captured = _cut(values, len(values) - body.captured)
    state, scanned = _cut(own, len(own) - num_scan_inputs)
    slices, steps = [], []
    for x, axis, back in itertools.zip_longest(scanned, scan_input_axes, scan_input_directions):
        along = axis_of(axis or 0, x.ndim)
        slices.append([sliced(x, along, i) for i in range(x.shape[along])[:: -1 if back else 1]])
    for inputs in zip(*slices, strict=True):
        # The copies are all aligned alike, so that one program serves them.
        results = body(*state, *(x.clone() for x in inputs), *captured)
        state, found = _cut(results, len(state))
        steps.append(found)
    rows = itertools.zip_longest(
        range(outputs - len(state)), scan_output_axes, scan_output_directions
    )
    stacks = (
        _stack(body, steps[:: -1 if back else 1], i, len(state), a or 0) for i, a, back in rows
    )
    return *state, *stacks


def _cut(values: Sequence[Any], count: int) -> tuple[Sequence[Any], Sequence[Any]]:
    return values[:count], values[count:]


def _stack(body: Body, steps: Sequence[Sequence[Tensor]], i: int, first: int, axis: int) -> Any:
    """Join the scan output `i` of all steps. `first` is the body's first such output."""
    if not steps:
        return moved(body.no_results(first + i), 0, axis)
    return stacked([step[i].to(dtype=steps[0][i].dtype) for step in steps], axis)
