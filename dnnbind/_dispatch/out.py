"""Checking the arrays of an ``out=`` argument against a plan's results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind._tensor.output import check_matches


def check_form(out: Any, results: Sequence[Spec]) -> None:
    """Raise unless `out` is an array for one result, or a tuple for several."""
    if len(results) == 1:
        if isinstance(out, tuple):
            raise TypeError("out must be an array, not a tuple")
    elif not isinstance(out, tuple) or len(out) != len(results):
        raise TypeError(f"out must be a tuple of {len(results)} arrays, one for each result")


def check_apart(targets: Sequence[View]) -> None:
    """Raise if two of the arrays share an element. Fields of one record array do not."""
    for first, second in itertools.combinations(targets, 2):
        # NumPy compares addresses and reads nothing, so they may be a GPU's.
        if first.overlaps(second) and np.shares_memory(first.numpy(), second.numpy()):
            raise ValueError("the arrays of out share memory; pass one for each result")


def planned_for(out: Spec, result: Spec) -> Spec:
    """Return the spec that a route writes for `out`: its own, unless a download fills it."""
    check_matches(out, result)
    same = out.alignment == result.alignment and out.has_strides(result.strides)
    return result if same or out.on_gpu != result.on_gpu else out.on(result.device)
