"""Sequences of tensors, which exporters use inside a model for splits and for loops' results."""

from __future__ import annotations

from typing import Any

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import axis_of, sliced, stacked
from dnnbind.onnx._operators.table import Host, Like, Number, operator
from dnnbind.onnx._values import INT64, DType


@operator("SequenceEmpty")
def _empty(*, dtype: DType | None = None) -> Any:
    return []


@operator("SequenceConstruct")
def _construct(*tensors: Tensor) -> Any:
    return list(tensors)


@operator("SequenceLength")
def _length(sequence: Like) -> Any:
    return np.array(len(sequence), INT64)


@operator("SequenceAt")
def _at(sequence: list[Tensor], position: Number) -> Any:
    return sequence[position]


@operator("SequenceInsert")
def _insert(sequence: list[Tensor], x: Tensor, position: Number = None) -> Any:
    position = len(sequence) if position is None else position
    if abs(position) > len(sequence):
        raise IndexError(f"position {position} is out of range for {len(sequence)} tensors")
    return [*sequence[:position], x, *sequence[position:]]


@operator("SequenceErase")
def _erase(sequence: list[Tensor], position: Number = None) -> Any:
    rest = list(sequence)
    del rest[-1 if position is None else position]
    return rest


@operator("SplitToSequence")
def _split(x: Tensor, split: Host | None = None, *, axis: int, keepdims: int) -> Any:
    length = x.shape[axis := axis_of(axis, x.ndim)]
    if split is not None and split.ndim:
        return list(db.split(x, sizes=split.tolist(), axis=axis))
    if split is None and not keepdims:
        return [sliced(x, axis, i) for i in range(length)]
    size = 1 if split is None else int(split)
    return [sliced(x, axis, slice(i, i + size)) for i in range(0, length, size)]


@operator("ConcatFromSequence")
def _concat(sequence: list[Tensor], *, axis: int, new_axis: int) -> Any:
    return stacked(sequence, axis) if new_axis else db.concat(sequence, axis)
