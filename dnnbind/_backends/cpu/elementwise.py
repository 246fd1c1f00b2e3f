"""Evaluating an expression tree with NumPy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dnnbind._core.dtypes import Array, convert, widen
from dnnbind._core.elementwise.activations import Activation, activate
from dnnbind._core.elementwise.expression import (
    Apply,
    Constant,
    Convert,
    Expression,
    Input,
    Scalar,
    evaluation_order,
)
from dnnbind._core.elementwise.table import TABLE
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.elementwise import ElementwiseBatchProblem, ElementwiseProblem
from dnnbind._core.spec import Spec
from dnnbind._core.view import View

# The temporaries of this many values stay in the cache.
VALUES_AT_ONCE = 1 << 16

_order = functools.lru_cache(256)(evaluation_order)


def elementwise(problem: ElementwiseProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Evaluate a box at a time, unless NumPy can do it all without temporaries."""
    *inputs, result = (view.numpy() for view in views)
    root = problem.expression
    if problem.is_copy and inputs[0].dtype == result.dtype:
        result[...] = inputs[0]
    elif problem.is_copy:
        for box in _boxes(problem.result):
            result[box] = convert(_without_repeats(inputs[0][box]), result.dtype)
    elif isinstance(root, Apply) and _is_one_ufunc(root, result):
        arguments = (
            inputs[leaf.position] if isinstance(leaf, Input) else _value(leaf, {}, [], scalars)
            for leaf in root.arguments
        )
        signature = tuple(node.dtype for node in (*root.arguments, root))
        TABLE[root.name].numpy(*arguments, out=result, signature=signature, casting="unsafe")
    else:
        for box in _boxes(problem.result):
            parts = [widen(_without_repeats(each[box])) for each in inputs]
            result[box] = convert(evaluate(root, parts, scalars), result.dtype)


def batch(problem: ElementwiseBatchProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Evaluate one part after another."""
    for part, slots, own in problem.placed():
        elementwise(part, [views[i] for i in slots], scalars[own.start : own.stop])


def evaluate(root: Expression, inputs: list[Array], scalars: Scalars = ()) -> Array:
    """Return the value of an expression for widened inputs."""
    values: dict[Expression, Array] = {}
    for node in _order(root):
        values[node] = _value(node, values, inputs, scalars)
    return values[root]


def activated(activation: Activation | None, x: Array) -> Array:
    """Return the activation of float32 or float64 values; without one, `x` itself."""
    return evaluate(activate(activation, Input(0, x.dtype)), [x]) if activation else x


def _is_one_ufunc(root: Apply, result: Array) -> bool:
    has_leaves = not any(isinstance(each, Apply | Convert) for each in root.arguments)
    # NumPy's casts to integers and to float8 do not saturate.
    rounds_alike = root.dtype.kind == "f" and result.dtype.kind not in "iu" and result.itemsize > 1
    is_ufunc = isinstance(TABLE[root.name].numpy, np.ufunc)
    return has_leaves and is_ufunc and (rounds_alike or root.dtype == result.dtype)


def _value(
    node: Expression, values: dict[Expression, Array], inputs: list[Array], scalars: Scalars
) -> Array:
    match node:
        case Input(position):
            return inputs[position]
        case Scalar(position, dtype):
            return np.asarray(scalars[position], dtype)
        case Constant(value, dtype):
            return np.asarray(value, dtype)
        case Convert(argument, dtype):
            return convert(values[argument], dtype)
    return np.asarray(TABLE[node.name].numpy(*map(values.get, node.arguments)), node.dtype)


def _without_repeats(values: Array) -> Array:
    """Shrink broadcast axes back to size 1, so that work on a broadcast input is done once."""
    return values[*(slice(None if stride else 1) for stride in values.strides), ...]


def _boxes(spec: Spec) -> Iterator[Any]:
    """Yield indices that cover an array in small boxes, innermost axes first."""
    cuts, room = [[slice(None)] for _ in spec.shape], VALUES_AT_ONCE
    for axis in reversed(spec.order):
        size, step = spec.shape[axis], max(room, 1)
        cuts[axis] = [slice(start, start + step) for start in range(0, size, step)]
        room //= size
    return ((*box, ...) for box in itertools.product(*cuts))
