"""The rules for an ``out=`` argument."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnbind._core.problems.base import Problem, Scalars
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind._dispatch.schema import Operation
from dnnbind._tensor.output import check_matches

#: The positions of an output and an input; the range, both ends exclusive, in which the difference
#: of their addresses means overlap; and whether the two may be the same memory. It is a plain tuple
#: because that unpacks faster.
Hazard = tuple[int, int, int, int, bool]


def hazards(inputs: Sequence[Spec], outputs: Sequence[Spec], works_in_place: bool) -> list[Hazard]:
    """Return the pairs to check among a call's arrays."""
    found = []
    for (i, out), (j, source) in itertools.product(enumerate(outputs), enumerate(inputs)):
        alike = (out.shape, out.dtype) == (source.shape, source.dtype)
        may_coincide = works_in_place and alike and out.has_strides(source.strides)
        low, high = source.reach[0] - out.reach[1], source.reach[1] - out.reach[0]
        found.append((i, j, low, high, may_coincide))
    return found


def writing_to(operation: Operation, problem: Problem, out_specs: Sequence[Spec]) -> Problem:
    """Check the specs of `out`. Return the problem that writes those, or what is downloaded."""
    if not out_specs:
        return problem
    if operation.finish:
        raise TypeError(f"{operation.name} takes no out")
    if len(out_specs) != len(problem.results):
        raise _wrong_form(problem.returns)
    written = tuple(map(_written_for, out_specs, problem.results))
    return problem if written == problem.results else problem.writing_to(written)


def check_form(returns: tuple[bool, ...], out: Any) -> None:
    """Raise unless `out` looks like the call's value: an array, or a tuple with the same gaps."""
    given = tuple([each is not None for each in out]) if isinstance(out, tuple) else None
    if given != (returns if len(returns) > 1 else None):
        raise _wrong_form(returns)


def check_apart(outputs: Sequence[View]) -> None:
    """Raise if two of the arrays share an element. Fields of one record array do not."""
    for first, second in itertools.combinations(outputs, 2):
        # NumPy compares addresses and reads nothing, so they may be a GPU's.
        if first.overlaps(second) and np.shares_memory(first.numpy(), second.numpy()):
            raise ValueError("the arrays of out share memory; pass one for each result")


def missing_out(operation: Operation, scalars: Scalars) -> str:
    """Return the message for a call that has a beta, and no `out`."""
    beta = dict(zip(operation.scalars, scalars, strict=True))["beta"]
    return f"beta={beta} scales the old content of out; pass out, or leave beta at 0"


def _written_for(out: Spec, result: Spec) -> Spec:
    check_matches(out, result)
    same = out.alignment == result.alignment and out.has_strides(result.strides)
    return result if same or out.on_gpu != result.on_gpu else out.on(result.device)


def _wrong_form(returns: tuple[bool, ...]) -> TypeError:
    if len(returns) == 1:
        return TypeError("out must be an array, not a tuple")
    if all(returns):
        return TypeError(f"out must be a tuple of {len(returns)} arrays, one for each result")
    places = ", ".join("array" if is_there else "None" for is_there in returns)
    return TypeError(f"out must be a tuple like the call's value: ({places})")
